"""This module counts spikes that are saved as pulses of some height, as Nengo's are, and gives the pulses back."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.arrays.transposed import iter_values
from nirflow.storage.errors import DataError

LEAST_HEIGHT = 10  # a lower pulse could as well be a count


@dataclass(frozen=True)
class Pulses:
    counts: Array
    least: int
    """This is the least count other than 0."""
    heights: dict[int, float] | None
    """This has the exact value that stands for each count, unless some count is saved in two ways."""


def pulses_in(data: Array, dt: float) -> Pulses | None:
    """Count the pulses, if all values are whole multiples of 1/dt and not all are 0."""
    if data.dtype.kind != "f" or 1 / dt < LEAST_HEIGHT:
        return None
    heights: dict[int, float] = {}
    is_exact = data.dtype.itemsize <= 8
    for piece in iter_values(data):
        values = piece[(piece != 0) | np.signbit(piece)]
        if (counts := multiples(values, 1 / dt)) is None:
            return None
        distinct, at = np.unique(values, return_index=True)
        for count, value in zip(counts[at].tolist(), distinct.astype(np.float64).tolist()):
            is_exact &= heights.setdefault(int(count), value) == value and count != 0
    if not (found := heights.keys() - {0}):
        return None
    dtype = np.min_scalar_type(max(found)) if min(found) > 0 else np.dtype(np.int16)
    return Pulses(PulseCounts(data, 1 / dt, dtype), min(found), heights if is_exact else None)


def multiples(values: Values, height: float) -> Values | None:
    """Return how many times each value holds `height`, if that is whole for all, to float32's rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        exact = values.astype(np.float64) / height
        counts: Values = np.rint(exact)
        return counts if ((np.abs(exact - counts) <= 1e-6 * np.abs(counts)) & (np.abs(counts) < 2**15)).all() else None


class PulseCounts(Array):
    def __init__(self, pulses: Array, height: float, dtype: np.dtype[Any]) -> None:
        super().__init__(pulses.shape, dtype, pulses.block, pulses.min_read_bytes)
        self.pulses, self.height = pulses, height

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.pulses.slabs(region):
            out[within] = np.rint(self.pulses.read(box) / self.height)


class PulseHeights(Array):
    """This array gives the pulses back from their counts."""

    def __init__(self, counts: Array, heights: dict[int, float], dtype: np.dtype[Any]) -> None:
        super().__init__(counts.shape, dtype, counts.block, counts.min_read_bytes + 2 * SLAB)
        self.counts, self.heights = counts, heights

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = 0
        for box, within in self.slabs(region):
            counts = self.counts.read(box)
            is_spike = counts != 0
            found, which = np.unique(counts[is_spike], return_inverse=True)
            if strange := set(found.tolist()) - self.heights.keys():
                raise DataError(f"the file had no {min(strange)} spikes in one step, so they were changed since")
            out[within][is_spike] = np.array([self.heights[count] for count in found.tolist()])[which]
