"""This module cuts an array into blocks, the unit of writing, and those into chunks, the unit of reading."""

import math
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.limits import KIB, MIB

_WHOLE = MIB  # a sample, or an array, up to this size is one chunk
_PIECE = 256 * KIB  # a larger one is cut into chunks of about this size
_BLOCKS = 32  # enough to share the work, and to lose little of it in a crash
_BANDS = 8
_MANY_BLOCKS = 2**14  # past this they grow as far as memory allows, because each has to be accounted for


@dataclass(frozen=True)
class Tiling:
    shape: Shape
    block: Shape
    chunk: Shape
    """It divides `block` on every axis."""

    grid: Shape = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid", regions.count(self.shape, self.block))

    def __len__(self) -> int:
        return math.prod(self.grid)

    def index(self, number: int) -> Shape:
        index = []
        for size in reversed(self.grid):
            number, position = divmod(number, size)
            index.append(position)
        return tuple(reversed(index))

    def region(self, number: int) -> Region:
        if self.block == self.shape:
            return regions.whole(self.shape)
        spans = zip(self.index(number), self.block, self.shape)
        return tuple(slice(i * step, min((i + 1) * step, size)) for i, step, size in spans)


def choose_tiling(array: Array, largest: int, leading: str = "") -> Tiling:
    """Choose blocks that decode each source chunk once, of at most `largest` bytes if the source allows.

    `leading` names the first axis, if it is "sample" or "event".
    """
    # Samples and events are read at random, so their chunks are small. Wide types compress badly in small ones.
    events = (2**15 if array.dtype.itemsize > 4 else 2**14) * array.dtype.itemsize
    first = {"sample": 64 * KIB, "event": events}.get(leading, _PIECE)
    shape = tuple(max(1, size) for size in array.shape)
    if array.nbytes <= (first if leading else _WHOLE) or not shape:
        return Tiling(array.shape, shape, shape)
    tiling = _cut_into_chunks(array, _choose_block(array, max(largest, array.min_read_bytes), 1), first)
    if any(step % unit and step < size for step, unit, size in zip(tiling.block, array.block, shape)):
        # The source chunks on a block's edge are decoded for both sides, so it should have many more inside.
        return _cut_into_chunks(array, _choose_block(array, max(largest, array.min_read_bytes), _BANDS), first)
    return tiling


def _cut_into_chunks(array: Array, block: list[int], first: int) -> Tiling:
    """Cut a block into chunks. `first` is the size in bytes for chunks that are cut along the first axis."""
    chunk = list(block)
    for axis in range(len(block)):
        rest = math.prod(block[axis + 1 :]) * array.dtype.itemsize
        if axis and rest * block[axis] <= _WHOLE:
            break
        wanted = max(1, (_PIECE if axis else first) // rest)
        if wanted < block[axis]:
            chunk[axis], block[axis] = _divide(block[axis], wanted, free=block[axis] == array.shape[axis])
        if rest <= _PIECE:
            break
    return Tiling(array.shape, tuple(block), tuple(chunk))


def _choose_block(array: Array, largest: int, bands: int) -> list[int]:
    """Return the shape of a block with at least so many `bands` of source chunks, if those fit."""
    block = [min(step, size) for step, size in zip(array.block, array.shape)]

    def nbytes() -> int:
        return math.prod(block) * array.dtype.itemsize

    for axis in range(len(block)):
        while nbytes() > largest and block[axis] > 1:
            block[axis] = -(-block[axis] // 2)
    usual = min(max(array.nbytes // _BLOCKS, 2 * MIB), max(16 * MIB, array.nbytes // _MANY_BLOCKS))
    for axis in reversed(range(len(block))):
        # Growing the last axes first, and further, keeps a sample in few pieces.
        wanted = max(usual, bands * nbytes(), block[0] * _WHOLE if axis else 0)
        room = max(1, min(largest, wanted) // nbytes())
        if room * block[axis] < array.shape[axis]:
            block[axis] *= room if room < 16 else room - room % 16  # round, so that `_divide` finds a divisor
            break
        block[axis] = array.shape[axis]
    return block


def _divide(size: int, wanted: int, free: bool) -> tuple[int, int]:
    """Return a chunk length near `wanted`, and a block length that it divides: `size`, unless `free` or hopeless."""
    parts = -(-size // wanted)
    if not free:
        near = range(max(1, parts // 2), min(size, parts * 4) + 1)
        parts = min((n for n in near if size % n == 0), key=lambda n: abs(n - parts), default=parts)
    step = -(-size // parts)
    return step, step * -(-size // step)


Setting = TypeVar("Setting")

_SAMPLE = 64 * KIB


def chunks_of(block: Values, chunk: Shape) -> Iterator[tuple[Shape, Region, memoryview]]:
    """Yield each chunk's index, its place in `block`, and its bytes, filled up with zeros at the edges."""
    if block.shape == chunk:
        yield (0,) * len(chunk), regions.whole(chunk), _as_bytes(block)
        return
    for index, in_chunk, within in regions.cells(regions.whole(block.shape), chunk):
        values = block[within]
        if values.shape != chunk:
            values = np.zeros(chunk, block.dtype)
            values[in_chunk] = block[within]
        yield index, within, _as_bytes(values)


def fastest_adequate(
    settings: Sequence[Setting], compress: Callable[[memoryview, Setting], Sized], block: Values, slack: float
) -> Setting:
    """Return the first of `settings` that packs a sample from the middle of `block` within `slack` of the best.

    They are ordered from fast to thorough. A small block is not worth a trial, and gets the last.
    """
    if len(settings) == 1 or block.nbytes < 4 * _SAMPLE:
        return settings[-1]
    middle = block.size // 2 * block.itemsize
    sample = _as_bytes(block)[middle : middle + _SAMPLE]
    sizes = [len(compress(sample, setting)) for setting in settings]
    return next(setting for setting, size in zip(settings, sizes) if size <= min(sizes) * (1 + slack))


def _as_bytes(values: Values) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
