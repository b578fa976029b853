"""What the helper process reports about an HDF5 file."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Array
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.limits import GIB

MOST_TEXT = GIB
"""The bytes of text and attributes that a file may have. They are read along with its structure."""

EMPTY, FLAG = "empty", "flag"
"""An attribute that is no array is a mapping with one of these keys. One without a shape has an array of no values
for its type, and a bit field of one byte, as PyTables' booleans are, has its number."""

PYTABLES_MARKS = frozenset({"CLASS", "VERSION"})
"""PyTables, and so pandas, gives its datasets these attributes. It needs those that can grow chunked as they were."""

HEAP_ENTRY = np.dtype([("length", "<u4"), ("collection", "<u8"), ("number", "<u4")])
"""What a dataset of variable-length rows stores for each: how many values it has, and where they are in the heap."""


@dataclass(frozen=True)
class Dataset:
    """A dataset too large to be read along with the structure."""

    path: bytes
    shape: Shape
    dtype: np.dtype[Any]
    chunk: Shape | None
    filters: tuple[int, ...]
    offset: int | None
    """Where the values start, if they lie in one piece."""
    direct: bool
    """Whether its bytes can be decoded without the HDF5 library."""
    fill: bytes
    """The value of unwritten chunks."""
    table: bytes | None = None
    """A `ChunkTable`, if it is short. That spares a file of many small datasets a question about each."""


@dataclass(frozen=True)
class Rows:
    """A list of rows of numbers, each of its own length."""

    dtype: np.dtype[Any]
    entries: Dataset
    """Of `HEAP_ENTRY`. It is `direct` if the rows' values can be decoded without the library too."""


@dataclass(frozen=True)
class ChunkTable:
    """The written chunks of a dataset, ordered by their row-major `position` in its grid."""

    position: NDArray[np.int64]
    offset: NDArray[np.int64]
    size: NDArray[np.int64]
    skipped: NDArray[np.int64]
    """One bit for each filter that was not applied."""

    @classmethod
    def unpack(cls, columns: bytes) -> "ChunkTable":
        return cls(*np.frombuffer(columns, np.int64).reshape(4, -1))


@dataclass
class Tree:
    """A whole file: groups as dicts, and the attributes of each object by its path, such as "/a/b"."""

    root: dict[str, Any]
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    unreadable: list[tuple[str, str]] = field(default_factory=list)
    """The path and the type of each object or attribute that was left out."""
    rows: dict[str, Rows] = field(default_factory=dict)
    """Those among `unreadable` that a format can still ask for, by path."""
    is_nwb: bool = False
    """If so, only its spikes were looked into, and no link was followed."""
    fill_values: dict[str, Any] = field(default_factory=dict)
    """By path, the value that a dataset names for what was never written, unless that is the usual zero."""
    chunking: dict[str, list[list[int]]] = field(default_factory=dict)
    """By path, the chunk's shape and the largest shape, with -1 for no limit, of each of PyTables' growing datasets."""
    user_block: Array | None = None
    """The bytes in front of the HDF5 data, such as MATLAB's header, as `uint8`."""
    appended: int = 0
    """How many bytes follow the HDF5 data, unless all are zero. No format takes them."""


def child(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}"
