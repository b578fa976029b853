"""This module counts events at float16 times. There are only 65,536 such times, so a table replaces the arithmetic."""

import functools

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays import buffers
from nirflow.storage.arrays.base import Values
from nirflow.storage.model.time import Steps
from nirflow.storage.views import event_batches
from nirflow.storage.views.event_batches import EventBatch
from nirflow.storage.views.kernels import count_into

_WORTH_A_TABLE = 1024  # events


def count(batch: EventBatch, steps: Steps, t_max: float, shape: tuple[int, int], out: Values, blank: slice) -> bool:
    """Do `count_into` for samples of `shape` (steps, neurons). If any event is unusual, do nothing and return False."""
    idx, times = batch.columns["idx"], batch.columns["time"]
    if times.dtype != np.float16 or len(times) < _WORTH_A_TABLE or not np.can_cast(idx.dtype, np.int64):
        return False
    bits, (table, usual) = times.view(np.uint16), _table(steps, float(t_max), *shape)
    if bits.min() < usual.start or bits.max() >= usual.stop or idx.min() < 0 or idx.max() >= shape[1]:
        return False
    with buffers.borrowed((2, event_batches.AT_ONCE), np.dtype(np.int64)) as scratch:
        wide, cells = scratch[:, : len(bits)]
        wide[:] = bits
        table.take(wide, out=cells, mode="wrap")
        cells += idx
        batch.shift_by_row(cells, shape[0] * shape[1])
        count_into(out, cells, blank)
    return True


@functools.lru_cache(4)
def _table(steps: Steps, t_max: float, length: int, width: int) -> tuple[NDArray[np.int64], range]:
    """Return a step's first cell by the bits of each finite, unsigned time, and the bits that lie in the recording."""
    times = np.arange(np.float16(np.inf).view(np.uint16), dtype=np.uint16).view(np.float16).astype(np.float64)
    usual = range(int(np.searchsorted(times, steps.t0)), int(np.searchsorted(times, t_max, "right")))
    return steps.of(times).clip(0, length - 1) * width, usual
