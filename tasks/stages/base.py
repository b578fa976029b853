"""What a stage is. docs/stages.md shows how to write one."""

import dataclasses
import fnmatch
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from nirflow.storage.arrays.base import ByteBudget, Values
from nirflow.storage.arrays.frames import Frame
from nirflow.storage.errors import DataError
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.encoded import Base
from nirflow.storage.model.findings import Finding
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.stages.fingerprint import of_plug_in

INTERNAL = {"internal": True}
"""Marks a field that is no option."""

Scan = Callable[[Callable[[Values], Any], Callable[[Any], object]], None]
"""One pass over an array: a function to run on each frame, and one that takes the results in order."""

_FORMS = ("{}", "*/{}", "{}/*", "*/{}/*")


@dataclass
class Context:
    """What stages have to work with, and where they report."""

    engine: Engine
    room: ByteBudget
    """For keeping what a planning pass has found, so that writing need not find it again."""
    thorough: bool = False
    """Whether the result is to be verified, which is worth another pass."""
    findings: list[Finding] = field(default_factory=list)


Applied = dict[str, dict[str, Any]]
"""By path, the figures for the report on what a stage did."""


@dataclass(frozen=True, kw_only=True)
class Stage(ABC):
    """A dataclass whose fields are its options. `on` is a pattern for the paths that it applies to."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Raised whenever the same options would give another result."""
    lossy: ClassVar[bool]
    stored: ClassVar[bool] = False
    """Whether it is an encoding: recorded in the store, and undone on reading."""
    on: str | None = None

    @abstractmethod
    def run(self, document: Document, context: Context, applied: Applied) -> Document:
        """The new document. It is lazy, though this may read the data to plan."""

    @property
    def keeps_source(self) -> bool:
        """Tells whether its input can be had back from its result."""
        return not self.lossy

    @property
    def needs_base(self) -> Base | None:
        """Its result can be read only beside this document, if it has one."""
        return None

    def applies_to(self, path: Path) -> bool:
        """A pattern may match the whole path, or any run of its parts; `+` joins several."""
        patterns = (form.format(one) for one in (self.on or "*").split("+") for form in _FORMS)
        return any(fnmatch.fnmatchcase(show_path(path), pattern) for pattern in patterns)

    def options(self) -> dict[str, Any]:
        """As JSON values."""
        named = ((item.name, getattr(self, item.name)) for item in dataclasses.fields(self) if not item.metadata)
        return {name: value for name, value in named if value is not None}

    def to_json(self) -> dict[str, Any]:
        """That of a plug-in has a hash of its methods too, so that a rerun notices an edit."""
        record = {"name": self.name, "version": self.version, "options": self.options()}
        return record | ({"state": state} if (state := of_plug_in(type(self))) else {})

    @classmethod
    def from_record(cls, options: dict[str, Any]) -> Self:
        """From options that a store names. These must cause no import, and open no file."""
        return cls(**options)


@dataclass(frozen=True, kw_only=True)
class LeafStage(Stage):
    """Changes arrays or observables one by one."""

    @abstractmethod
    def takes(self, leaf: Any) -> bool:
        """Whether it applies to this sort of leaf."""

    @abstractmethod
    def apply(self, leaf: Any, path: Path, context: Context, figures: dict[str, Any]) -> Any: ...

    def run(self, document: Document, context: Context, applied: Applied) -> Document:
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
    """Works on a NumPy array, or on the frames of a larger one. By default it is an encoding."""

    stored: ClassVar[bool] = True
    gives_values: ClassVar[bool] = False
    """Whether its output still approximates its input, so that a lossy stage may follow."""
    statistics: Any = field(default=None, repr=False, compare=False, metadata=INTERNAL)
    frame: Frame = field(default=Frame(), repr=False, compare=False, metadata=INTERNAL)

    @abstractmethod
    def forward(self, data: Any) -> tuple[Any, Any]:
        """The output, an array or bytes, and the metadata that `backward` needs. Leaves `data` unchanged."""

    @abstractmethod
    def backward(self, data: Any, metadata: Any) -> Any:
        """Leaves both unchanged."""

    def gather(self, scan: Scan) -> Any:
        """What every frame needs to know of the whole array, in bounded memory. `gathered` gives it back."""

    def gathered(self, data: Values) -> Any:
        """In `forward`: the statistics of the array that `data` is a frame of, or else of `data` itself."""
        return (
            self.gather(lambda work, take: _nothing(take(work(data)))) if self.statistics is None else self.statistics
        )

    def at(self, frame: Frame) -> Self:
        return replace(self, frame=frame)

    def parts(self, before_loss: bool) -> list["ArrayStage"]:
        """The stages that it stands for, given whether a lossy one comes later."""
        return [self]

    def random(self, seed: int) -> np.random.PCG64:
        """Bits for this frame of this array. Their raw stream is the same in every NumPy."""
        return np.random.PCG64([seed, self.frame.number, *self.frame.path.encode("utf-8", "replace")])

    def run(self, document: Document, context: Context, applied: Applied) -> Document:
        from nirflow.tasks.stages.apply import run_chain

        return run_chain([self], document, context, [applied])


def _nothing(_: object) -> None:
    return None


@contextmanager
def blaming(stage: str, path: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise error if error.where else DataError(f"{stage} on {path}: {error.cause}") from error.__cause__
