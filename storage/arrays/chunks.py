"""This module cuts a block into chunks and chooses how hard to compress them, for Zarr and HDF5 alike."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TypeVar

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.limits import KIB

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
