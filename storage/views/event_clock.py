"""Puts events on the clock of the simulator that made them.

NEURON and others add dt to their clock at each step, so their times drift a little to either side of the edges.
"""

from dataclasses import replace

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.model.observables import Events, PaddedEvents
from nirflow.storage.model.padding import unpad
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.parallel.executor import InlineExecutor

_MOST_TICKS = 2**47  # beyond this, float64 cannot tell a sixteenth of a tick


def on_clock(events: Events | PaddedEvents, dt: float) -> Events | None:
    """Gives events that know their dt, or None unless all their times lie within dt/16 of an edge.

    The times become ticks of `dt` if the time rule would put any of them in another step. Otherwise they stay.
    """
    steps = Steps(dt, seconds(events.t0))
    if events.dt or events.time.dtype.kind not in "iuf" or steps.first is None:
        return None
    flat = unpad(events, InlineExecutor()) if isinstance(events, PaddedEvents) else events
    drifts = False
    for box, _ in flat.time.slabs(regions.whole(flat.time.shape)):
        times = flat.time.read(box)
        with np.errstate(invalid="ignore", over="ignore"):
            exact = times.astype(np.float64) * ((flat.time_unit or 1.0) / dt)
            ticks = np.rint(exact)
            if not ((np.abs(exact - ticks) <= 1 / 16) & (np.abs(ticks) < _MOST_TICKS)).all():
                return None
        drifts = drifts or bool((steps.of(times, flat.time_unit) + steps.first != ticks).any())
    if not drifts:
        return replace(flat, dt=dt)
    time = _Ticks(flat.time, (flat.time_unit or 1.0) / dt)
    return replace(flat, time=time, time_unit=dt, dt=dt, width=None, fills=None, bounds=None)


class _Ticks(Array):
    def __init__(self, times: Array, factor: float) -> None:
        super().__init__(times.shape, np.int64, times.block, times.min_read_bytes + 2 * SLAB)
        self.times, self.factor = times, factor

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.slabs(region):
            out[within] = np.rint(self.times.read(box).astype(np.float64) * self.factor)
