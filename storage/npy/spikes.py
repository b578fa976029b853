"""Whether a grid's cells are spikes, and counts from spikes that are stored as pulses of some height."""

from typing import Any

import numpy as np

from nirflow.storage.array import Array, Values, is_numeric
from nirflow.storage.errors import DataError
from nirflow.storage.npy.views import pieces
from nirflow.storage.regions import Region
from nirflow.storage.timing.sparse import Tally, occupied

NODE = "neurons"
"""Stands in where a file names none."""

_LEAST_HEIGHT = 10  # a lower pulse could as well be a count


def name_for(data: Array) -> str:
    """Goes by the first stretch of the array in which anything happens."""
    if not is_numeric(data.dtype):
        raise DataError(f"it holds {data.dtype}; activity has to be numbers")
    for piece in pieces(data) if data.dtype.kind != "b" else ():
        if (values := occupied(piece)[1]) is not None and values.size:
            (tally := Tally()).add(values)
            return "spikes" if tally.are_counts(None, data.dtype, values.size) else "values"
    return "spikes"


def pulses_counted(data: Array, dt: float) -> Array | None:
    """Counts, if all values are whole multiples of 1/dt and some are 1/dt itself, as Nengo's spikes are."""
    if data.dtype.kind != "f" or 1 / dt < _LEAST_HEIGHT:
        return None
    least, most = np.inf, 0.0
    for piece in pieces(data):
        if (counts := multiples(piece[piece != 0], 1 / dt)) is None:
            return None
        least, most = min(least, counts.min(initial=np.inf)), max(most, counts.max(initial=0))
    return _Counts(data, 1 / dt, np.min_scalar_type(int(most))) if least == 1 else None


def multiples(values: Values, height: float) -> Values | None:
    """How many times each value holds `height`, if that is whole for all, to float32's rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        exact = values.astype(np.float64) / height
        counts: Values = np.rint(exact)
        return counts if ((np.abs(exact - counts) <= 1e-6 * np.abs(counts)) & (np.abs(counts) < 2**15)).all() else None


class _Counts(Array):
    def __init__(self, pulses: Array, height: float, dtype: np.dtype[Any]) -> None:
        super().__init__(pulses.shape, dtype, pulses.block, pulses.atom)
        self.pulses, self.height = pulses, height

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.pulses.slabs(region):
            out[within] = np.rint(self.pulses.read(box) / self.height)
