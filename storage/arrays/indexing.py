"""This module indexes a lazy array as NumPy would, and reads only what the index picks."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.limits import KIB

Wanted = range | NDArray[np.intp]
"""These are the rising positions that are needed of one axis."""

_WORTH_SKIPPING = KIB
"""Reading through a smaller gap is quicker than starting another read."""


class Indexable(Protocol):
    """This is what indexing needs of an `Array`."""

    shape: Shape
    dtype: np.dtype[Any]
    block: Shape

    def read(self, region: Region) -> NDArray[Any]: ...
    def slabs(self, region: Region) -> Iterator[tuple[Region, Region]]: ...


def indexed(array: Indexable, key: Any) -> Any:
    """Read the positions that `key` needs of each axis, and let NumPy apply the same key to those."""
    items = [_normalised(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = len(array.shape) - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices for an array of {len(array.shape)} axes")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one ellipsis")
    wanted, within = list[Wanted](), list[Any]()
    for item in items:
        sizes = array.shape[len(wanted) :]
        if item is ...:
            wanted += map(range, sizes[:spare])
            within.append(item)
        elif not _axes_taken(item):
            within.append(item)
        else:
            for part, size in zip(_by_axis(item, sizes), sizes):
                positions, place = _positions(part, size)
                wanted.append(positions)
                within.append(place)
    wanted += map(range, array.shape[len(wanted) :])
    return _read_positions(array, wanted)[tuple(within)]


def _normalised(item: Any) -> Any:
    """Return an integer, a slice, None, an ellipsis, or a NumPy array of integers or booleans."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    values = np.asarray(item)
    if not values.size and isinstance(item, Sequence):
        return values.astype(np.intp)
    if values.dtype.kind not in "biu":
        raise IndexError(f"an index is an integer, a slice, ..., None, a mask or an array of integers; found {item!r}")
    return values


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if _is_mask(item) else 1


def _by_axis(item: Any, sizes: tuple[int, ...]) -> tuple[Any, ...]:
    """Turn a mask into an array of positions for each of its axes. Any other item takes one axis."""
    if not _is_mask(item):
        return (item,)
    if item.shape != sizes[: item.ndim]:
        raise IndexError(f"the mask has the shape {item.shape}, but its axes have {sizes[: item.ndim]}")
    return np.nonzero(item)


def _positions(item: Any, size: int) -> tuple[Wanted, Any]:
    """Return the positions that one axis's index needs, and the index that picks the same from those."""
    if isinstance(item, slice):
        picked = range(size)[item]
        order = slice(None, None, 1 if picked.step > 0 else -1)
        return picked[order], order
    if isinstance(item, int):
        _check_bounds([item], size)
        return range(item % size, item % size + 1), 0
    if item.size:
        _check_bounds([int(item.min()), int(item.max())], size)
    positions, places = np.unique(item.astype(np.intp) % max(1, size), return_inverse=True)
    return positions, places.reshape(item.shape)


def _check_bounds(indices: list[int], size: int) -> None:
    for index in indices:
        if not -size <= index < size:
            raise IndexError(f"the index {index} is out of bounds for an axis of size {size}")


def _read_positions(array: Indexable, wanted: list[Wanted]) -> NDArray[Any]:
    """Read every combination of the wanted positions, in bounded pieces."""
    shape = tuple(map(len, wanted))
    if 0 in shape:
        return np.empty(shape, array.dtype)
    hull = tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in wanted)
    if shape == tuple(span.stop - span.start for span in hull):
        return array.read(hull)
    out = np.zeros(shape, array.dtype)
    positions = [np.arange(axis.start, axis.stop, axis.step) if isinstance(axis, range) else axis for axis in wanted]
    spans = []
    for axis, along in enumerate(positions):
        nbytes = math.prod(span.stop - span.start for span in hull[axis + 1 :]) * array.dtype.itemsize
        spans.append(_spans_to_read(along, array.block[axis], nbytes))
    for region in itertools.product(*spans):
        for box, _ in array.slabs(region):
            places = [slice(*along.searchsorted([span.start, span.stop])) for along, span in zip(positions, box)]
            inside = [along[place] - span.start for along, place, span in zip(positions, places, box)]
            if all(map(len, inside)):
                out[tuple(places)] = array.read(box)[np.ix_(*inside)]
    return out


def _spans_to_read(positions: NDArray[np.intp], block: int, nbytes: int) -> list[slice]:
    """Cut an axis wherever a whole block lies between two positions. `nbytes` are read for each position."""
    skips_block = np.diff(positions // max(1, block)) > 1
    breaks = np.flatnonzero(skips_block & ((np.diff(positions) - 1) * nbytes >= _WORTH_SKIPPING)) + 1
    return [slice(int(group[0]), int(group[-1]) + 1) for group in np.split(positions, breaks)]
