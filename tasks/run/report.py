"""This module holds the report, which says what happened to each file."""

import collections
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from nirflow.storage.errors import NirflowError
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.provenance import Provenance
from nirflow.storage.options import spell

Outcome = Literal["converted", "unchanged", "planned", "verified", "valid", "compared", "skipped", "waiting", "failed"]


@dataclass(frozen=True)
class Estimate:
    bytes: int
    """The values to write have so many bytes before compression."""
    objects: int
    blocks: int
    peak_memory: int


@dataclass
class Result:
    """This says what has happened to one file."""

    source: str
    target: str | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    """This says in one line why it failed, was skipped or waits."""
    kind: str | None = None
    source_bytes: int = 0
    target_bytes: int = 0
    resumed_bytes: int = 0
    """An earlier run had written so many of the plan's bytes."""
    seconds: float = 0.0
    verified: bool = False
    plan: Estimate | None = None
    findings: list[Finding] = field(default_factory=list)
    stages: list[dict[str, Any]] = field(default_factory=list)
    """This lists each stage with its options and, by path, the counts of what it did."""
    full_copy: bool = True
    """This is false if there is no copy, or one that does not give its source back. Only a `proof` makes it certain."""
    shortfall: str | None = None
    """This says why a copy is not full."""
    proof: Literal["bytes", "values", "partial"] | None = None
    """Verifying sets this: the file comes back byte for byte, or with all its values, or neither."""
    problems: list[str] = field(default_factory=list)
    """Verifying has found this damage and these differences."""
    error: Exception | None = field(default=None, repr=False)

    def copy(self) -> "Result":
        return replace(self, findings=list(self.findings))

    def adopt(self, record: Provenance) -> None:
        """Take over what an earlier run noted with the target."""
        self.findings, self.stages = list(record.findings), record.stages
        if not record.full_copy:
            self.mark_partial(str(record.shortfall or "something was dropped when it was made"))

    def spelled(self) -> "Result":
        """Return it with its messages naming options as the caller's interface does."""
        if not (self.findings or self.reason or self.shortfall):
            return self
        findings = [found.spelled() for found in self.findings]
        reason, shortfall = (text and spell(text) for text in (self.reason, self.shortfall))
        if isinstance(self.error, NirflowError):
            self.error.reword(spell)
        return replace(self, findings=findings, reason=reason, shortfall=shortfall)

    def mark_partial(self, why: str) -> None:
        """Note that the copy is not full. The first reason is kept."""
        self.full_copy, self.shortfall = False, self.shortfall or why

    @property
    def is_partial(self) -> bool:
        """This is true if there is a copy, but no full one."""
        return not self.full_copy and self.outcome not in ("failed", "skipped", "waiting")

    def fail(self, error: Exception) -> None:
        if not isinstance(error, NirflowError):
            cause = NirflowError(f"unexpected {type(error).__name__}: {error}", self.source)
            cause.__cause__, error = error, cause
        self.outcome, self.error, self.full_copy = "failed", error, False
        self.reason = error.cause if error.where in (None, self.source) else str(error)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(replace(self, error=None)).items() if name != "error"}


@dataclass
class Report:
    """This holds the results of one call or run."""

    results: list[Result]
    seconds: float = 0.0

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome == "failed"]

    @property
    def findings(self) -> list[Finding]:
        return [finding for result in self.results for finding in result.findings]

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def counts(self) -> dict[str, int]:
        return dict(collections.Counter(str(result.outcome) for result in self.results))

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in self.counts.items()) or "no files"
        partial = sum(result.is_partial for result in self.results)
        return counts + (f" ({partial:,} not a full copy)" if partial else "")

    def to_json(self) -> dict[str, Any]:
        results = [result.to_json() for result in self.results]
        return {"ok": self.ok, "counts": self.counts, "seconds": self.seconds, "results": results}

    def raise_failures(self) -> None:
        """Raise a lone file's own error, or a `BatchError` if there are several files and any has failed."""
        if len(self.results) == 1 and (error := self.results[0].error):
            raise error
        if self.failures:
            raise BatchError(self)


class BatchError(NirflowError):
    """Some files failed. The others are done, and `report` has them all."""

    def __init__(self, report: Report) -> None:
        named = "; ".join(f"{result.source}: {result.reason}" for result in report.failures[:3])
        super().__init__(f"{report}: {named}")
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchError, (self.report,)
