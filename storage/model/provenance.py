"""This module holds what a store's manifest says of how the store was made."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self, get_args

from nirflow.storage.model.findings import Finding, Severity
from nirflow.storage.model.hints import Hints

READERS = 2
"""This counts the generations of the readers. It is raised when a fix changes what is read from a file, so that no
rerun takes an earlier result on trust. The first generation made no note of itself."""

StageRecord = dict[str, Any]
"""It has a stage's name, version and options, and under "applied" the figures of what it did, by path."""

_REQUIRED: dict[str, Any] = {"source": str | None, "stages": list, "earlier_stages": list, "full_copy": bool}


@dataclass(frozen=True)
class Provenance:
    """A document that no store has held has the defaults. docs/store-format.md describes the JSON."""

    nirflow: str | None = None
    """This version of nirflow wrote the store."""
    readers: int | None = None
    source: str | None = None
    """The first file in its line had this name."""
    place: str | None = None
    """What it was made from had this address."""
    key: str | None = None
    """This is equal for conversions that give the same document."""
    hints: dict[str, Any] = field(default_factory=dict)
    declared: dict[str, dict[str, Any]] = field(default_factory=dict)
    """See `Document.declared`."""
    earlier_stages: list[StageRecord] = field(default_factory=list)
    """These stages made the store that this one was made from."""
    findings: list[Finding] = field(default_factory=list)
    stages: list[StageRecord] = field(default_factory=list)
    full_copy: bool = True
    shortfall: str | None = None
    """This says why the copy is not full."""
    cast: str | None = None
    """A stage of this run has cast all values to this dtype. It is not stored."""

    @property
    def all_stages(self) -> list[StageRecord]:
        """The document has gone through these stages since its original file."""
        return [*self.earlier_stages, *self.stages]

    @property
    def is_from_earlier_readers(self) -> bool:
        """This is true of a store that an earlier generation of the readers made."""
        return self.nirflow is not None and self.readers != READERS

    def to_json(self) -> dict[str, Any]:
        """Return it as the manifest keeps it."""
        body = vars(self) | {"findings": list(map(asdict, self.findings))}
        del body["cast"]
        if not self.shortfall:
            del body["shortfall"]
        return body

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        """Read it from a manifest. A damaged one raises Python's own errors, such as ValueError."""
        for name, kind in _REQUIRED.items():
            if not isinstance(body[name], kind):
                raise ValueError(f"its {name} has the wrong type")
        findings = [Finding(**finding) for finding in body.get("findings", ())]
        if any(finding.severity not in get_args(Severity) for finding in findings):
            raise ValueError("it has a finding of no known severity")
        Hints(**body.get("hints", {}))
        if not all(isinstance(fields, dict) for fields in body.get("declared", {}).values()):
            raise ValueError("what it says was declared has the wrong type")
        known = {name: body[name] for name in cls.__dataclass_fields__.keys() & body.keys() - {"cast"}}
        known["findings"] = findings
        return cls(**known)
