"""What a stage is, and how one is made from a specification such as "to-grid:dt=100us,on=*/spikes"."""

import dataclasses
import difflib
import fnmatch
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from typing import Any, ClassVar

from nirflow.storage.document import Path, show
from nirflow.storage.errors import UsageError
from nirflow.storage.findings import Finding
from nirflow.storage.runner import Runner


@dataclass
class Context:
    """What a stage has to work with on one array or observable, and where it reports."""

    path: str
    runner: Runner
    largest: int
    """The most bytes that a stage should take at a time, or keep."""
    counts: dict[str, int] = field(default_factory=dict)
    """What the report should say of it, such as how many events were merged."""
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Stage(ABC):
    """A dataclass whose fields are its options. `on` is a pattern for the paths that it applies to."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Raised whenever the same options would give another result."""
    lossy: ClassVar[bool]
    on: str | None = None

    @abstractmethod
    def takes(self, leaf: Any) -> bool:
        """Whether it applies to this sort of array or observable."""

    @abstractmethod
    def apply(self, leaf: Any, context: Context) -> Any:
        """What takes its place: lazy, though this may read the data once to plan."""

    def aims_at(self, path: Path) -> bool:
        """A pattern may also name a node, or the end of a path."""
        return self.on is None or any(fnmatch.fnmatchcase(show(path), form.format(self.on)) for form in _FORMS)

    def to_json(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if value is not None}
        return {"name": self.name, "version": self.version, "options": options}


_FORMS = ("{}", "*/{}", "{}/*")


@functools.cache
def installed() -> dict[str, EntryPoint]:
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group="nirflow.stages"):
        if found.setdefault(entry.name, entry) is not entry:
            raise UsageError(f"two installed packages register the stage {entry.name!r}")
    return found


def make(name: str, options: Mapping[str, Any]) -> Stage:
    """Only an installed stage can be named, so a name from a file never causes an import of its choosing."""
    if name not in installed():
        raise UsageError(f"unknown stage {name!r}; the stages are {', '.join(installed())}")
    kind = installed()[name].load()
    known = [item.name for item in dataclasses.fields(kind)]
    for option in options.keys() - set(known):
        near = "".join(f"did you mean {match}? " for match in difflib.get_close_matches(option, known, 1))
        raise UsageError(f"the stage {name} has no option {option!r}; {near}its options are {', '.join(known)}")
    stage: Stage = kind(**options)
    return stage


def parse(spec: str | Stage) -> Stage:
    if isinstance(spec, Stage):
        return spec
    name, _, rest = (part.strip() for part in spec.partition(":"))
    options: dict[str, str] = {}
    for pair in filter(str.strip, rest.split(",")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or key.lower() in options:
            raise UsageError(f"in the stage {spec!r}, {pair!r} is not a new key=value; decimals take a point")
        options[key.lower()] = value
    return make(name.lower(), options)


def flag(value: Any, option: str) -> bool:
    """An option that is true or false, however it was typed."""
    spelled = str(value).lower()
    if spelled not in ("true", "yes", "1", "false", "no", "0"):
        raise UsageError(f"{option} is true or false, found {value!r}")
    return spelled in ("true", "yes", "1")
