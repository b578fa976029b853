"""This module works with boxes within an array, and the cells of a regular grid that they touch."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

Shape = tuple[int, ...]
Region = tuple[slice, ...]
"""A Region has one slice per axis, each with an explicit start and stop inside the array and no step."""


def whole(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)


def extent(region: Region) -> Shape:
    return tuple(part.stop - part.start for part in region)


def count(shape: Shape, cell: Shape) -> Shape:
    """Return how many cells it takes to cover each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, cell))


def strides(shape: Shape) -> Shape:
    """Return the weight of each axis in a row-major position."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_ends(region: Region, steps: Sequence[int]) -> tuple[int, int]:
    """Return the flat positions of the first and the last element of `region`, given each axis's stride."""
    first = sum(part.start * step for part, step in zip(region, steps))
    return first, sum((part.stop - 1) * step for part, step in zip(region, steps))


def split(flat: NDArray[Any], boxes: Iterable[Region]) -> Iterator[NDArray[Any]]:
    """Cut `flat` into consecutive views that have the shapes of `boxes`."""
    start = 0
    for shape in map(extent, boxes):
        stop = start + math.prod(shape)
        yield flat[start:stop].reshape(shape)
        start = stop


def cells(region: Region, cell: Shape) -> Iterator[tuple[Shape, Region, Region]]:
    """Yield each cell that `region` touches, row-major: its index, and the overlap in the cell and in `region`."""
    if not region:
        return iter([((), (), ())])
    indices, in_cell, in_region = [], [], []
    for part, step in zip(region, cell):
        start, stop = part.start, part.stop
        touched = range(start // step, -(-stop // step) if stop > start else 0)
        inner, outer, at = [], [], start
        for index in touched:
            origin = index * step
            end = origin + step if origin + step < stop else stop
            inner.append(slice(at - origin, end - origin))
            outer.append(slice(at - start, end - start))
            at = end
        indices.append(touched)
        in_cell.append(inner)
        in_region.append(outer)
    return zip(itertools.product(*indices), itertools.product(*in_cell), itertools.product(*in_region))


def grown(unit: Shape, shape: Shape, size: int) -> Shape:
    """Return a multiple of `unit` with up to `size` elements, filling the last axes of `shape` first."""
    cell = list(unit)
    for axis in reversed(range(len(cell))):
        needed = max(1, -(-shape[axis] // cell[axis]))
        room = max(1, size // math.prod(cell))
        cell[axis] *= min(needed, room)
        if room < needed:
            break
    return tuple(cell)


def shifted(inner: Region, outer: Region) -> Region:
    """Return `inner`, which is relative to `outer`, in the coordinates of the whole array."""
    return tuple(slice(o.start + i.start, o.start + i.stop) for i, o in zip(inner, outer))


def describe(region: Region) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in region) + "]"
