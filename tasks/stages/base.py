"""This module says what a stage is. docs/stages.md shows how to write one."""

import dataclasses
import fnmatch
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from nirflow.storage.arrays.base import Array, ByteBudget, Values
from nirflow.storage.arrays.frames import Frame
from nirflow.storage.errors import DataError, NirflowError
from nirflow.storage.model import stage_registry
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.encoded import BaseDocument
from nirflow.storage.model.findings import Finding
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.stages.fingerprint import of_plug_in

INTERNAL = {"internal": True}
"""This metadata marks a field that is no option."""

Scan = Callable[[Callable[[Values], Any], Callable[[Any], object]], object]
"""A Scan makes one pass over an array. It takes a function to run on each frame, and one for the results in order."""

_PATTERN_FORMS = ("{}", "*/{}", "{}/*", "*/{}/*")


@dataclass
class StageContext:
    """A StageContext holds what stages have to work with, and where they report."""

    engine: Engine
    room: ByteBudget
    """This is the room for keeping what a planning pass has found, so that writing need not find it again."""
    thorough: bool = False
    """This says whether the result is to be verified, which is worth another pass."""
    findings: list[Finding] = field(default_factory=list)


Applied = dict[str, dict[str, Any]]
"""This holds, by path, the figures for the report on what a stage did."""


@dataclass(frozen=True, kw_only=True)
class Stage(ABC):
    """A Stage is a dataclass whose fields are its options. `on` is a pattern for the paths that it applies to."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """The version is raised whenever the same options would give another result."""
    lossy: ClassVar[bool]
    stored: ClassVar[bool] = False
    """This says whether it is an encoding, which is recorded in the store and undone on reading."""
    on: str | None = None

    @property
    def keeps_source(self) -> bool:
        """This says whether its input can be had back from its result."""
        return not self.lossy

    @property
    def needs_base(self) -> BaseDocument | None:
        """This is the document beside which alone its result can be read, if there is one."""
        return None

    def applies_to(self, path: Path) -> bool:
        """Tell whether `on` matches the whole path, or any run of its parts. `+` joins several patterns."""
        patterns = (form.format(one) for one in (self.on or "*").split("+") for form in _PATTERN_FORMS)
        return any(fnmatch.fnmatchcase(show_path(path), pattern) for pattern in patterns)

    def options(self) -> dict[str, Any]:
        """Return the options as JSON values."""
        named = ((item.name, getattr(self, item.name)) for item in dataclasses.fields(self) if not item.metadata)
        return {name: value for name, value in named if value is not None}

    def to_json(self) -> dict[str, Any]:
        """Return its record. That of a plug-in has a hash of its methods too, so that a rerun notices an edit."""
        record = {"name": self.name, "version": self.version, "options": self.options()}
        return record | ({"state": state} if (state := of_plug_in(type(self))) else {})

    @classmethod
    def from_record(cls, options: dict[str, Any]) -> Self:
        """Make the stage from options that a store names. These must cause no import, and open no file."""
        return cls(**options)


@dataclass(frozen=True, kw_only=True)
class DocumentStage(Stage):
    """A DocumentStage works on a whole document. Every stage is either this or an ArrayStage."""

    @abstractmethod
    def run(self, document: Document, context: StageContext, applied: Applied) -> Document:
        """Return the new document. It is lazy, though this may read the data to plan."""


@dataclass(frozen=True, kw_only=True)
class LeafStage(DocumentStage):
    """A LeafStage changes arrays or observables one by one."""

    @abstractmethod
    def takes(self, leaf: Any) -> bool:
        """Tell whether it applies to this sort of leaf."""

    @abstractmethod
    def apply(self, leaf: Any, path: Path, context: StageContext, figures: dict[str, Any]) -> Any:
        """Return the new leaf, which should be lazy, and put what the report is to show into `figures`."""

    def run(self, document: Document, context: StageContext, applied: Applied) -> Document:
        def change(path: Path, leaf: Any) -> Any:
            if not (self.takes(leaf) and self.applies_to(path)):
                return leaf
            figures: dict[str, Any] = {}
            with blaming(self.name, show_path(path)):
                changed = self.apply(leaf, path, context, figures)
            if changed is not leaf:
                applied[show_path(path)] = figures
            return changed

        return document.mapped(change)


@dataclass(frozen=True, kw_only=True)
class ArrayStage(Stage):
    """An ArrayStage works on a NumPy array, or on the frames of a larger one. By default it is an encoding."""

    stored: ClassVar[bool] = True
    gives_values: ClassVar[bool] = False
    """This says whether its output still approximates its input, so that a lossy stage may follow."""
    size_may_vary: ClassVar[bool] = False
    """This says whether its bytes may vary a little from call to call, as gzip's do with the clock."""
    statistics: Any = field(default=None, repr=False, compare=False, metadata=INTERNAL)
    frame: Frame = field(default=Frame(), repr=False, compare=False, metadata=INTERNAL)

    @abstractmethod
    def forward(self, data: Any) -> tuple[Any, Any]:
        """Return the output, an array or bytes, and the metadata that `backward` needs. Leave `data` unchanged."""

    @abstractmethod
    def backward(self, data: Any, metadata: Any) -> Any:
        """Undo `forward`, and leave both arguments unchanged."""

    def gather(self, scan: Scan) -> Any:
        """Return what every frame needs to know of the whole array, in bounded memory. `gathered` gives it back."""

    def gathered(self, data: Values) -> Any:
        """Return, in `forward`, the statistics of the array that `data` is a frame of, or else of `data` itself."""
        return self.gather(lambda work, take: take(work(data))) if self.statistics is None else self.statistics

    def at(self, frame: Frame) -> Self:
        return replace(self, frame=frame)

    def parts(self, before_loss: bool) -> list["ArrayStage"]:
        """Return the stages that it stands for, given whether a lossy one comes later."""
        return [self]

    def random(self, seed: int) -> np.random.PCG64:
        """Return random bits for this frame of this array. Their raw stream is the same in every NumPy."""
        return np.random.PCG64([seed, self.frame.number, *self.frame.path.encode("utf-8", "replace")])

    def accepts_array(self, path: str, values: Array) -> bool:
        """Tell whether a lossless stage applies to an array of numbers that `on` matches."""
        return True

    def check_leaf(self, leaf: Any) -> None:
        """Refuse an array or observable that would come out wrong. Only the first stage of a chain is asked."""

    @property
    def casts_all_to(self) -> str | None:
        """This is the dtype that it rounds the whole document to, if it does. The provenance notes it."""
        return None

    @property
    def registered_name(self) -> str | None:
        """This is the name under which readers find the class that undoes it."""
        return stage_registry.name_of(type(self))


@contextmanager
def blaming(stage: str, path: str) -> Iterator[None]:
    """Name the stage and the path in a DataError that does not say where it arose."""
    try:
        yield
    except DataError as error:
        raise error if error.where else DataError(f"{stage} on {path}: {error.cause}") from error.__cause__


@contextmanager
def calling_user_code(name: str) -> Iterator[None]:
    """Turn whatever the user's code raises into a DataError."""
    try:
        yield
    except NirflowError:
        raise
    except Exception as error:
        raise DataError(f"{name} raised {type(error).__name__}: {error}") from error
