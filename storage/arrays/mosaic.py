"""An array that grows by boxes: each has some rows and, in a grid, a stretch of their steps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region, Shape


class Tile(NamedTuple):
    row: int
    step: int
    values: Array


def merged(tiles: Sequence[Tile]) -> list[Tile]:
    """Tiles in the order of their arrival as a few large ones: joined along time, and then along the rows."""
    batches = [_joined(list(same), 1) for _, same in itertools.groupby(tiles, lambda tile: tile.row)]
    alike = itertools.groupby(batches, lambda tile: (tile.step, tile.values.shape[1:]))
    return [_joined(list(same), 0) for _, same in alike]


def _joined(tiles: list[Tile], axis: int) -> Tile:
    if len(tiles) == 1:
        return tiles[0]
    values = np.concatenate([tile.values.read() for tile in tiles], axis, dtype=tiles[0].values.dtype)
    return tiles[0]._replace(values=InMemory(values))


class Mosaic(Array):
    """The rows from `first` on, in this shape, which the tiles cover."""

    def __init__(self, tiles: Sequence[Tile], first: int, shape: Shape) -> None:
        min_read_bytes = max(tile.values.min_read_bytes for tile in tiles)
        super().__init__(shape, tiles[0].values.dtype, tiles[0].values.block, min_read_bytes)
        self.parts = [tile.values for tile in tiles]
        self.axes = min(2, len(shape))
        self.starts = np.array([(tile.row - first, tile.step)[: self.axes] for tile in tiles])
        self.stops = self.starts + [part.shape[: self.axes] for part in self.parts]

    def read_into(self, region: Region, out: Values) -> None:
        box, rest = region[: self.axes], region[self.axes :]
        corner = np.array([span.start for span in box])
        lows, highs = np.maximum(self.starts, corner), np.minimum(self.stops, [span.stop for span in box])
        for number in np.flatnonzero((lows < highs).all(axis=1)):
            in_part, in_out = (
                tuple(map(slice, (lows[number] - origin).tolist(), (highs[number] - origin).tolist()))
                for origin in (self.starts[number], corner)
            )
            self.parts[number].read_into((*in_part, *rest), out[in_out])
