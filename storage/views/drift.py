"""Notices times that come from a clock which drifts about the edges of the steps, where no `--dt` has said so."""

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.model.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.views.event_clock import on_clock

_PROBED = 4096  # events


def drift(item: Observable, dt: float) -> str | None:
    """Says so if all times lie near edges of steps of `dt`, and some of them just under."""
    if isinstance(item, Grid) or item.time.dtype.kind != "f" or item.time.dtype.itemsize < 4:
        return None
    if ("drifts", dt) not in item.learnt:
        item.learnt["drifts", dt] = _may_drift(item, dt) and getattr(on_clock(item, dt), "time_unit", None) == dt
    if not item.learnt["drifts", dt]:
        return None
    return (
        f"all times lie near edges of steps of {dt:.12g} s, but some just under theirs, which puts them a step early; "
        f"if a simulator's clock made them, --dt {dt:.12g} (dt= on opening) takes them for its ticks"
    )


def _may_drift(events: Events | PaddedEvents, dt: float) -> bool:
    """Looks at both ends only, so that times which are free, or exactly on their edges, cost no pass."""
    times = _probed(events)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = times.astype(np.float64)
        distance = np.abs(wide - np.rint(wide / dt) * dt)
        return bool((distance <= dt / 16).all() and (distance > 2 * np.spacing(np.abs(times))).any())


def _probed(events: Events | PaddedEvents) -> Values:
    ends = [slice(_PROBED)] + [slice(-_PROBED, None)] * (events.idx.size > _PROBED)
    keys = ends if isinstance(events, Events) else [(slice(1), ends[0]), (slice(-1, None), ends[0])]
    times = np.concatenate([events.time[key].ravel() for key in keys])
    return np.asarray(times[np.isfinite(times)])
