"""This module joins arrays lazily into one."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import DTypeLike

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region, Shape


class Tile(NamedTuple):
    """A Tile is a part of a `Mosaic`. It starts at `row` on the first axis, and at `step` on the second, if any."""

    row: int
    step: int
    values: Array


class Mosaic(Array):
    """A Mosaic is an array that tiles of one dtype cover. Where two overlap, the later one counts."""

    def __init__(self, tiles: Sequence[Tile], shape: Shape, block: Shape) -> None:
        super().__init__(shape, tiles[0].values.dtype, block, max(tile.values.min_read_bytes for tile in tiles))
        self.tiles = list(tiles)
        # Both lists rise, so that bisection rules out the tiles that lie before and after a region.
        self.starts = list(itertools.accumulate((tile.row for tile in reversed(tiles)), min))[::-1]
        self.stops = list(itertools.accumulate((tile.row + tile.values.shape[0] for tile in tiles), max))

    def read_into(self, region: Region, out: Values) -> None:
        first, last = bisect.bisect(self.stops, region[0].start), bisect.bisect_left(self.starts, region[0].stop)
        for row, step, values in self.tiles[first:last]:
            in_tile, in_out = [], []
            for origin, size, span in zip((row, step), values.shape, region):
                start, stop = max(origin, span.start), min(origin + size, span.stop)
                in_tile.append(slice(start - origin, stop - origin))
                in_out.append(slice(start - span.start, stop - span.start))
            if all(span.start < span.stop for span in in_tile):
                values.read_into((*in_tile, *region[2:]), out[tuple(in_out)])


class Concatenated(Mosaic):
    """This array is its `parts` end to end. They have one dtype, and one shape but for the first axis."""

    def __init__(self, parts: Sequence[Array]) -> None:
        starts = [0, *itertools.accumulate(part.shape[0] for part in parts)]
        tiles = [Tile(start, 0, part) for start, part in zip(starts, parts)]
        block = tuple(map(max, zip(*(part.block for part in parts))))
        super().__init__(tiles, (starts[-1], *parts[0].shape[1:]), block)


class Ones(Array):
    """This array holds the number 1, `count` times."""

    def __init__(self, count: int, dtype: DTypeLike) -> None:
        super().__init__((count,), dtype)

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = 1
