"""This module puts events on the clock of the simulator that made them, or notices that they need it.

NEURON and others add dt to their clock at each step, so their times drift a little to either side of the edges.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import SLAB, Elementwise, Values
from nirflow.storage.model.observables import AnyEvents, Events, Grid, Observable
from nirflow.storage.model.padding import unpadded
from nirflow.storage.model.time import Steps, seconds

_MOST_TICKS = 2**47  # beyond this, float64 cannot tell a sixteenth of a tick
_PROBED = 4096  # events


def on_clock(events: AnyEvents, dt: float) -> Events | None:
    """Return events that know their dt, or None unless all their times lie within dt/16 of an edge.

    The times become ticks of `dt` if the time rule would put any of them in another step. Otherwise they stay.
    """
    steps = Steps(dt, seconds(events.t0))
    if events.dt or events.time.dtype.kind not in "iuf" or steps.first is None:
        return None
    flat, drifts = unpadded(events), False
    factor = (flat.time_unit or 1.0) / dt
    for times in flat.time.read_slabs():
        with np.errstate(invalid="ignore", over="ignore"):
            exact = times.astype(np.float64) * factor
            ticks = np.rint(exact)
            if not ((np.abs(exact - ticks) <= 1 / 16) & (np.abs(ticks) < _MOST_TICKS)).all():
                return None
        drifts = drifts or bool((steps.of(times, flat.time_unit) + steps.first != ticks).any())
    if not drifts:
        return replace(flat, dt=dt)
    time = Elementwise(flat.time, np.int64, functools.partial(_nearest_ticks, factor), 2 * SLAB)
    return replace(flat, time=time, time_unit=dt, dt=dt, width=None, fills=None, bounds=None)


def _nearest_ticks(factor: float, times: Values) -> Values:
    return np.rint(times.astype(np.float64) * factor)


def drift_warning(item: Observable, dt: float) -> str | None:
    """Return a warning if all times lie near edges of steps of `dt`, and some of them just under."""
    if isinstance(item, Grid) or item.time.dtype.kind != "f" or item.time.dtype.itemsize < 4:
        return None
    if ("drifts", dt) not in item.cache:
        item.cache["drifts", dt] = _may_drift(item, dt) and getattr(on_clock(item, dt), "time_unit", None) == dt
    if not item.cache["drifts", dt]:
        return None
    return (
        f"all times lie near edges of steps of {dt:.12g} s, but some just under theirs, which puts them a step early; "
        f"if a simulator's clock made them, --dt {dt:.12g} (dt= on opening) takes them for its ticks"
    )


def _may_drift(events: AnyEvents, dt: float) -> bool:
    """Look at both ends only, so that times which are free, or exactly on their edges, cost no pass."""
    times = _times_at_ends(events)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = times.astype(np.float64)
        distance = np.abs(wide - np.rint(wide / dt) * dt)
        return bool((distance <= dt / 16).all() and (distance > 2 * np.spacing(np.abs(times))).any())


def _times_at_ends(events: AnyEvents) -> Values:
    head = slice(_PROBED)
    keys: list[Any] = [(slice(1), head), (slice(-1, None), head)]
    if isinstance(events, Events):
        keys = [head, slice(-_PROBED, None)] if events.idx.size > _PROBED else [head]
    times = np.concatenate([events.time[key].ravel() for key in keys])
    return np.asarray(times[np.isfinite(times)])
