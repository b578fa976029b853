"""Puts events on the clock of the simulator that made them.

NEURON and others add dt to their clock at each step, so their times drift a little to either side of the edges.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from nirflow.storage import regions
from nirflow.storage.array import SLAB, Array, Values
from nirflow.storage.observables import Events, PaddedEvents
from nirflow.storage.padding import unpadded
from nirflow.storage.regions import Region
from nirflow.storage.runner import Inline
from nirflow.storage.timing.steps import MOST_STEPS, Steps, seconds


def on_clock(events: Any, dt: float) -> Events | PaddedEvents:
    """Gives times that all lie within dt/16 of an edge as ticks of `dt`. Other events are given back as they are.

    So are those that the time rule already puts on their edges, but these learn their dt if they can hold one.
    """
    steps = Steps(dt, seconds(events.t0))
    if getattr(events, "dt", None) or events.time.dtype.kind not in "iuf" or steps.first is None:
        return events  # type: ignore[no-any-return]
    flat: Events = unpadded(events, Inline()) if isinstance(events, PaddedEvents) else events
    drifts = False
    for box, _ in flat.time.slabs(regions.whole(flat.time.shape)):
        times = flat.time.read(box)
        with np.errstate(invalid="ignore", over="ignore"):
            exact = times.astype(np.float64) * ((flat.time_unit or 1.0) / dt)
            ticks = np.rint(exact)
            if not ((np.abs(exact - ticks) <= 1 / 16) & (np.abs(ticks) < MOST_STEPS * 2**10)).all():
                return events  # type: ignore[no-any-return]
        drifts = drifts or (not flat.time_unit and bool((steps.of(times) + steps.first != ticks).any()))
    if not drifts:
        return replace(events, dt=dt) if isinstance(events, Events) else events
    return replace(flat, time=_Ticks(flat.time, dt), time_unit=dt, dt=dt, width=None, fills=None, bounds=None)


class _Ticks(Array):
    def __init__(self, times: Array, dt: float) -> None:
        super().__init__(times.shape, np.int64, times.block, times.atom + 2 * SLAB)
        self.times, self.dt = times, dt

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.slabs(region):
            out[within] = np.rint(self.times.read(box).astype(np.float64) / self.dt)
