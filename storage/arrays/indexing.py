"""Indexes a lazy array as NumPy would, and reads only what the index picks."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.limits import KIB

if TYPE_CHECKING:
    from nirflow.storage.arrays.base import Array

Wanted = range | NDArray[np.intp]
"""The rising positions that are needed of one axis."""

_WORTH_SKIPPING = KIB
"""Reading through a smaller gap is quicker than starting another read."""


def indexed(array: "Array", key: Any) -> Any:
    """Reads the positions that `key` needs of each axis, and lets NumPy apply the same key to those."""
    items = [_plain(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = array.ndim - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices for an array of {array.ndim} axes")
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
    return _gathered(array, wanted)[tuple(within)]


def _plain(item: Any) -> Any:
    """Gives an integer, a slice, None, an ellipsis, or a NumPy array of integers or booleans."""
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
    """A mask stands for an array of positions along each of its axes."""
    if not _is_mask(item):
        return (item,)
    if item.shape != sizes[: item.ndim]:
        raise IndexError(f"the mask has the shape {item.shape}, but its axes have {sizes[: item.ndim]}")
    return np.nonzero(item)


def _positions(item: Any, size: int) -> tuple[Wanted, Any]:
    """Gives the positions that one axis's index needs, and the index that picks the same from those."""
    if isinstance(item, slice):
        picked = range(size)[item]
        order = slice(None, None, 1 if picked.step > 0 else -1)
        return picked[order], order
    for extreme in [item] if isinstance(item, int) else (int(item.min()), int(item.max())) if item.size else ():
        if not -size <= extreme < size:
            raise IndexError(f"the index {extreme} is out of bounds for an axis of size {size}")
    if isinstance(item, int):
        return range(item % size, item % size + 1), 0
    positions, places = np.unique(item.astype(np.intp) % max(1, size), return_inverse=True)
    return positions, places.reshape(item.shape)


def _gathered(array: "Array", wanted: list[Wanted]) -> NDArray[Any]:
    """Reads every combination of the wanted positions, in bounded pieces."""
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
        spans.append(_spans(along, array.block[axis], nbytes))
    for region in itertools.product(*spans):
        for box, _ in array.slabs(region):
            places = [slice(*along.searchsorted([span.start, span.stop])) for along, span in zip(positions, box)]
            inside = [along[place] - span.start for along, place, span in zip(positions, places, box)]
            if all(map(len, inside)):
                out[tuple(places)] = array.read(box)[np.ix_(*inside)]
    return out


def _spans(positions: NDArray[np.intp], block: int, nbytes: int) -> list[slice]:
    """Cuts an axis wherever a whole block lies between two positions. `nbytes` are read for each position."""
    skips_block = np.diff(positions // max(1, block)) > 1
    breaks = np.flatnonzero(skips_block & ((np.diff(positions) - 1) * nbytes >= _WORTH_SKIPPING)) + 1
    return [slice(int(group[0]), int(group[-1]) + 1) for group in np.split(positions, breaks)]
