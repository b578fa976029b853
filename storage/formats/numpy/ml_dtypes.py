"""This module keeps bfloat16 and the like, for which NumPy's files have no name, as raw bytes with a note."""

from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.model.document import Document, Path, show_path

_NOTE = "raw_dtypes"


def as_raw(document: Document) -> Document:
    dtype_by_path = {}

    def change(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Array) or leaf.dtype.isbuiltin != 2:
            return leaf
        dtype_by_path[show_path(path)] = dtypes.to_json(leaf.dtype)
        return _Reinterpreted(leaf, np.dtype(f"V{leaf.dtype.itemsize}"))

    raw = document.mapped(change)
    return evolve(raw, extras=document.extras | {_NOTE: dtype_by_path}) if dtype_by_path else document


def from_raw(document: Document) -> Document:
    if (dtype_by_path := document.extras.pop(_NOTE, None)) is None:
        return document

    def change(path: Path, leaf: Any) -> Any:
        try:
            if show_path(path) not in dtype_by_path:
                return leaf
            dtype = dtypes.from_json(dtype_by_path[show_path(path)])
            if dtype.isbuiltin == 2 and leaf.dtype == f"V{dtype.itemsize}":
                return _Reinterpreted(leaf, dtype)
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        raise DataError(f"the note of the dtype of {show_path(path)} is damaged")

    return document.mapped(change)


class _Reinterpreted(Array):
    def __init__(self, inner: Array, dtype: np.dtype[Any]) -> None:
        super().__init__(inner.shape, dtype, inner.block, inner.min_read_bytes)
        self.inner = inner

    def read_into(self, region: Region, out: Values) -> None:
        self.inner.read_into(region, out.view(self.inner.dtype))
