"""This module cuts an array into frames, the pieces in which stages see it.

Frames follow from its shape alone, so results never depend on memory or on workers.
"""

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
    """A Frame says where a stage's data lies. The default is a whole array on its own."""

    number: int = 0
    region: Region | None = None
    path: str = ""
    base: Array | None = None
    """This is the same array in the base document, if there is one."""


def frames_of(shape: Shape) -> Tiling:
    """Cut a shape into frames, each of which is one run of values in row-major order."""
    sizes = tuple(max(1, size) for size in shape)
    cell = regions.grown((1,) * len(shape), sizes, VALUES)
    return Tiling(shape, cell, cell)


def frames_per_read(array: Array, largest: int) -> int:
    """Return how many frames to read at once, so that a source chunk is not decoded for each."""
    frame = math.prod(frames_of(array.shape).block)
    thick = next((axis for axis, size in enumerate(array.block) if size > 1), None)
    band = 1 if thick is None else array.block[thick] * math.prod(array.shape[thick + 1 :])
    return max(1, min(-(-band // frame), largest // 2 // (frame * array.dtype.itemsize)))


def read_frames(array: Array, numbers: range) -> Iterator[tuple[int, Region, Values]]:
    """Read consecutive frames at once, and yield the number, the region and the values of each."""
    frames = frames_of(array.shape)
    places = [frames.region(number) for number in numbers]
    flat = np.zeros(sum(math.prod(regions.extent(place)) for place in places), array.dtype)
    first, _ = regions.flat_ends(places[0], regions.strides(array.shape))
    boxes = list(_boxes(array.shape, first, first + len(flat)))
    for box, out in zip(boxes, regions.split(flat, boxes)):
        array.read_into(box, out)
    yield from zip(numbers, places, regions.split(flat, places))


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """Yield the few regions that make up a run of row-major positions."""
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
