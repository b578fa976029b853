"""What the helper process reports about an HDF5 file."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.regions import Shape

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3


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


@dataclass(frozen=True)
class ChunkTable:
    """The written chunks of a dataset, ordered by their row-major `position` in its grid."""

    position: NDArray[np.int64]
    offset: NDArray[np.int64]
    size: NDArray[np.int64]
    skipped: NDArray[np.int64]
    """One bit for each filter that was not applied."""


@dataclass
class Tree:
    """A whole file: groups as dicts, and the attributes of each object by its path, such as "/a/b"."""

    root: dict[str, Any]
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    unreadable: list[tuple[str, str]] = field(default_factory=list)
    """The path and the type of each object or attribute that was left out."""


def child(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}"
