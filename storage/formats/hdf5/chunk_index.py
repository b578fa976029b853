"""This module lists where a dataset's chunks are in its file. It runs in a helper process."""

import array
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from h5py import h5s
from numpy.typing import NDArray

from nirflow.storage import limits
from nirflow.storage.arrays import regions
from nirflow.storage.errors import DataError
from nirflow.storage.formats.hdf5.h5py_read import stored_chunk
from nirflow.storage.formats.hdf5.layout import Dataset

Numbers = NDArray[np.int64]


def list_chunks(dataset_id: Any, tick: Callable[[], None], dataset: Dataset) -> bytes:
    """Return the columns that `ChunkTable.unpack` takes."""
    rows = array.array("Q")

    def add_row(info: Any) -> None:
        rows.extend((*info.chunk_offset, info.byte_offset, info.size, info.filter_mask))
        if not len(rows) % 4096:
            tick()
            limits.check(len(rows) // (len(dataset.shape) + 3), limits.SOURCE_CHUNKS, "chunks in one dataset")

    dataset_id.chunk_iter(add_row)
    assert dataset.chunk is not None
    table = np.frombuffer(rows, np.int64).reshape(-1, len(dataset.shape) + 3)
    largest = 2 * math.prod(dataset.chunk) * dataset.dtype.itemsize + limits.KIB
    if (table < 0).any() or (table[:, :-3] % dataset.chunk).any() or (table[:, -2] > largest).any():
        raise _damaged(dataset)
    grid = regions.count(dataset.shape, dataset.chunk)
    cells = _correct_cells(dataset_id, table[:, :-3] // dataset.chunk, dataset)
    position = cells @ np.array(regions.strides(grid), np.int64)
    order = np.argsort(position)
    if (cells >= grid).any() or not np.diff(position[order]).all():
        raise _damaged(dataset)
    return b"".join(column[order].tobytes() for column in (position, *table.T[-3:]))


def _correct_cells(dataset_id: Any, cells: Numbers, dataset: Dataset) -> Numbers:
    """Correct the places that HDF5 lists for the chunks of an extensible array, its index for one unlimited axis.

    That index numbers the chunks as if the unlimited axis came first. HDF5 1.14 and 2.0 forget this when they list the
    chunks, though not when they read one. Their list then runs further along that axis than any chunk lies. So if its
    furthest chunk can be read, the list is right, whatever the index and the library.
    """
    assert dataset.chunk is not None
    max_shape = dataset_id.get_space().get_simple_extent_dims(True)
    unlimited = [axis for axis, size in enumerate(max_shape) if size == h5s.UNLIMITED]
    if len(unlimited) != 1 or unlimited == [0] or not len(cells):
        return cells
    axis = unlimited[0]
    furthest = cells[:, axis].argmax()
    if cells[:, :axis].any() or _is_written(dataset_id, cells[furthest], dataset):
        return cells
    grid = regions.count(max_shape, dataset.chunk)
    numbers = cells[:, axis:] @ np.array(regions.strides(grid[axis:]), np.int64)
    corrected = np.empty_like(cells)
    for other in reversed(range(len(grid))):
        if other != axis:
            numbers, corrected[:, other] = np.divmod(numbers, grid[other])
    corrected[:, axis] = numbers
    if not _is_written(dataset_id, corrected[furthest], dataset):
        raise _damaged(dataset)
    return corrected


def _is_written(dataset_id: Any, cell: Numbers, dataset: Dataset) -> bool:
    corner = cell * np.array(dataset.chunk)
    return bool((corner < dataset.shape).all()) and stored_chunk(dataset_id, tuple(corner.tolist())) is not None


def _damaged(dataset: Dataset) -> DataError:
    return DataError(f"the index of the chunks of {dataset.path.decode(errors='replace')} is damaged")
