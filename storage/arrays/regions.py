"""Boxes within an array, and the cells of a regular grid that they touch."""

import itertools
import math
from collections.abc import Iterator

Shape = tuple[int, ...]
Region = tuple[slice, ...]
"""One slice per axis, each with an explicit start and stop inside the array and no step."""


def whole(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)


def extent(region: Region) -> Shape:
    return tuple(part.stop - part.start for part in region)


def count(shape: Shape, cell: Shape) -> Shape:
    """How many cells it takes to cover each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, cell))


def strides(shape: Shape) -> Shape:
    """The weight of each axis in a row-major position."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def cells(region: Region, cell: Shape) -> Iterator[tuple[Shape, Region, Region]]:
    """Each cell that `region` touches, row-major: its index, and the overlap in the cell and in `region`."""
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
    """A multiple of `unit` with up to `size` elements, filling the last axes of `shape` first."""
    cell = list(unit)
    for axis in reversed(range(len(cell))):
        needed = max(1, -(-shape[axis] // cell[axis]))
        room = max(1, size // math.prod(cell))
        cell[axis] *= min(needed, room)
        if room < needed:
            break
    return tuple(cell)


def shifted(inner: Region, outer: Region) -> Region:
    """`inner`, given relative to `outer`, in the coordinates of the whole array."""
    return tuple(slice(o.start + i.start, o.start + i.stop) for i, o in zip(inner, outer))


def describe(region: Region) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in region) + "]"
