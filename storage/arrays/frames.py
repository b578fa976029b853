"""Frames: the pieces in which stages see an array. They follow from its shape alone, so results never
depend on memory or on workers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.arrays.tiling import Tiling

VALUES = 2**18


@dataclass(frozen=True)
class Frame:
    """Where a stage's data lies. The default is a whole array on its own."""

    number: int = 0
    region: Region | None = None
    path: str = ""
    base: Array | None = None
    """The same array in the base document, if there is one."""


def frames_of(shape: Shape) -> Tiling:
    """Each is one run of the array's values in row-major order."""
    sizes = tuple(max(1, size) for size in shape)
    cell = regions.grown((1,) * len(shape), sizes, VALUES)
    return Tiling(shape, cell, cell)


def frames_per_read(array: Array, largest: int) -> int:
    """How many frames to read at once, so that a source chunk is not decoded for each."""
    frame = math.prod(frames_of(array.shape).block)
    thick = next((axis for axis, size in enumerate(array.block) if size > 1), None)
    band = 1 if thick is None else array.block[thick] * math.prod(array.shape[thick + 1 :])
    return max(1, min(-(-band // frame), largest // 2 // (frame * array.dtype.itemsize)))


def read_frames(array: Array, numbers: range) -> Iterator[tuple[int, Region, Values]]:
    frames, steps = frames_of(array.shape), regions.strides(array.shape)
    places = [frames.region(number) for number in numbers]
    sizes = [math.prod(regions.extent(place)) for place in places]
    flat, at = np.zeros(sum(sizes), array.dtype), 0
    first = sum(part.start * step for part, step in zip(places[0], steps))
    for box in _boxes(array.shape, first, first + len(flat)):
        shape = regions.extent(box)
        array.read_into(box, flat[at : (at := at + math.prod(shape))].reshape(shape))
    at = 0
    for number, place, size in zip(numbers, places, sizes):
        yield number, place, flat[at : (at := at + size)].reshape(regions.extent(place))


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """The few regions that make up a run of row-major positions."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and stop - start >= row:
            yield (slice(index, stop // row), *regions.whole(shape[1:]))
            start = stop // row * row
        else:
            end = min(stop - index * row, row)
            yield from ((slice(index, index + 1), *box) for box in _boxes(shape[1:], within, end))
            start = index * row + end
