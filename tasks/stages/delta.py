"""This module holds the stage `delta`."""

import os
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.location import Location, locate
from nirflow.storage.formats.open import open_location
from nirflow.storage.model import stage_registry
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import BaseDocument
from nirflow.tasks.stages.base import INTERNAL, ArrayStage
from nirflow.tasks.stages.numbers import flat_floats, form_of, restore_form


def as_base(given: Any, folder: str = "") -> BaseDocument:
    """Make a base from a path or URL, from anything that `write` takes, or for a pipeline on one array, an array."""
    if isinstance(given, BaseDocument):
        return given
    if isinstance(given, str | os.PathLike | Location):
        return BaseDocument(open_location(place := locate(given, folder)).document, place.address)
    if isinstance(given, np.ndarray):
        return BaseDocument(Document("tensors", {"": InMemory(given)}))
    from nirflow.storage.interop.nir import as_document

    return BaseDocument(as_document(given))


@dataclass(frozen=True, kw_only=True)
class Delta(ArrayStage):
    """Stores the difference from the same array in a `base` document, which readers have to give again.

    It is exact, as a difference of bit patterns. Before a lossy stage it is one of values.
    """

    name = "delta"
    lossy = False
    gives_values = True
    base: Any
    folder: str = field(default="", metadata=INTERNAL)
    pinned: bool = field(default=False, metadata=INTERNAL)
    """This is set if `base` is only the hash that a store names."""

    def __post_init__(self) -> None:
        if not self.pinned:
            object.__setattr__(self, "base", as_base(self.base, self.folder))

    @classmethod
    def from_record(cls, options: dict[str, Any]) -> Self:
        return cls(base=str(options["base"]), on=options.get("on"), pinned=True)

    @property
    def needs_base(self) -> BaseDocument | None:
        return None if self.pinned else self.base

    def options(self) -> dict[str, Any]:
        return super().options() | {"base": self.base if self.pinned else self.base.hash}

    def parts(self, before_loss: bool) -> list[ArrayStage]:
        return [_ValueDelta(base=self.base, on=self.on) if before_loss else self]

    @property
    def registered_name(self) -> str | None:
        return stage_registry.name_of(Delta)  # which undoes a difference of values too

    def accepts_array(self, path: str, values: Array) -> bool:
        if self.pinned:
            raise DataError(f"this store is a difference from a base document, {self.base[:16]}; give that as base")
        other = self.base.arrays.get(path)
        return other is not None and (other.shape, other.dtype) == (values.shape, values.dtype) and other.dtype != bool

    def forward(self, data: Any) -> tuple[Values, Any]:
        change = _words(np.asarray(data)) - _words(self._base(data))
        sign = (change.view(f"i{change.itemsize}") >> 8 * change.itemsize - 1).view(change.dtype)
        return change << 1 ^ sign, {}  # small changes of either sign become small numbers

    def backward(self, data: Any, metadata: Any) -> Values:
        base = self._base()
        if metadata:
            return restore_form(flat_floats(base, finite=False) + data.reshape(-1), metadata)
        words = _words(base) + (data >> 1 ^ -(data & 1))
        return np.asarray(words).view(base.dtype).reshape(base.shape)

    def _base(self, like: Any = None) -> Values:
        array = self.frame.base
        if array is None and not self.pinned:
            array = self.base.arrays.get(self.frame.path)
        if array is None:
            raise UsageError("on one array, delta takes an array as its base")
        values = array.read(self.frame.region)
        if like is not None and (np.shape(like), getattr(like, "dtype", None)) != (values.shape, values.dtype):
            raise DataError(f"delta needs values like its base's, {values.dtype} {values.shape}; put it first")
        return values


@dataclass(frozen=True, kw_only=True)
class _ValueDelta(Delta):
    lossy = True

    def forward(self, data: Any) -> tuple[Values, Any]:
        return (flat_floats(data, finite=False) - flat_floats(self._base(data))).reshape(np.shape(data)), form_of(data)


def _words(values: Values) -> Values:
    size = values.itemsize if values.itemsize in (1, 2, 4, 8) else 1
    return np.ascontiguousarray(values).reshape(-1).view(f"u{size}")
