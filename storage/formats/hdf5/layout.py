"""This module defines what the helper process reports about an HDF5 file."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Array
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.limits import GIB

MOST_TEXT = GIB
"""A file may have this many bytes of text and attributes. They are read along with its structure."""

EMPTY, FLAG = "empty", "flag"
"""An attribute that is no array is a mapping with one of these keys. One without a shape has an array of no values
for its type, and a bit field of one byte, as PyTables' booleans are, has its number."""

PYTABLES_MARKS = frozenset({"CLASS", "VERSION"})
"""PyTables, and so pandas, gives its datasets these attributes. It needs those that can grow chunked as they were."""

HEAP_ENTRY = np.dtype([("length", "<u4"), ("collection", "<u8"), ("number", "<u4")])
"""A dataset of variable-length rows stores this for each row: its length, and where its values are in the heap."""


@dataclass(frozen=True)
class Dataset:
    """A Dataset describes a dataset that is too large to be read along with the structure."""

    path: bytes
    shape: Shape
    dtype: np.dtype[Any]
    chunk: Shape | None
    filters: tuple[int, ...]
    offset: int | None
    """The values start here, if they lie in one piece."""
    direct: bool
    """If true, its bytes can be decoded without the HDF5 library."""
    fill: bytes
    """Unwritten chunks have this value."""
    table: bytes | None = None
    """This is its `ChunkTable`, if that is short, which spares a file of many small datasets a call for each."""


@dataclass(frozen=True)
class RaggedRows:
    """This describes a dataset of rows of numbers, each of its own length."""

    dtype: np.dtype[Any]
    entries: Dataset
    """This has a `HEAP_ENTRY` for each row. It is `direct` if the rows' values need no library either."""


@dataclass(frozen=True)
class ChunkTable:
    """A ChunkTable lists the written chunks of a dataset, ordered by their row-major `position` in its grid."""

    position: NDArray[np.int64]
    offset: NDArray[np.int64]
    size: NDArray[np.int64]
    skipped: NDArray[np.int64]
    """This has one bit for each filter that was not applied."""

    @classmethod
    def unpack(cls, columns: bytes) -> "ChunkTable":
        return cls(*np.frombuffer(columns, np.int64).reshape(4, -1))


@dataclass
class Hdf5Contents:
    """A Tree holds a whole file: groups as dicts, and the attributes of each object by its path, such as "/a/b"."""

    root: dict[str, Any]
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    unreadable: list[tuple[str, str]] = field(default_factory=list)
    """This has the path and the type of each object or attribute that was left out."""
    rows: dict[str, RaggedRows] = field(default_factory=dict)
    """A format can still ask for these among the `unreadable`, by path."""
    is_nwb: bool = False
    """If true, only its spikes were looked into, and no link was followed."""
    fill_values: dict[str, Any] = field(default_factory=dict)
    """This has, by path, the value that a dataset names for what was never written, unless that is zero."""
    chunking: dict[str, list[list[int]]] = field(default_factory=dict)
    """This has, by path, the chunk's shape and the largest shape (-1 for no limit) of PyTables' growing datasets."""
    user_block: Array | None = None
    """These are the bytes in front of the HDF5 data, such as MATLAB's header, as `uint8`."""
    appended: int = 0
    """This many bytes follow the HDF5 data, unless all are zero. No format takes them."""


def child(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}"


def encode_text(text: str) -> bytes:
    """Return the bytes that a name or a string has in the file, even if they are no UTF-8."""
    return text.encode("utf-8", "surrogateescape")
