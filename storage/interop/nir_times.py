"""This module gives a recording's times as NIR has them: in floating-point seconds, and from a start of 0."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from nirflow.storage.arrays.base import SLAB, Elementwise, Values
from nirflow.storage.errors import DataError
from nirflow.storage.model.document import Path, show_path
from nirflow.storage.model.observables import Events, PaddedEvents
from nirflow.storage.model.padding import pad
from nirflow.storage.model.time import seconds


def start_time(starts: Iterable[float]) -> float:
    """Return the time that `nir`, which knows no start, is to see as 0."""
    return min((start for start in map(seconds, starts) if math.isfinite(start)), default=0.0)


def to_padded_rows(events: Events | PaddedEvents, path: Path) -> PaddedEvents:
    """Pad flat events. Ticks are refused if they lie too close for float64 seconds to keep them apart."""
    if isinstance(events, PaddedEvents):
        return events
    furthest = max(abs(seconds(events.t0)), abs(seconds(events.t_max)))
    if events.time_unit and 4 * np.spacing(furthest) > events.time_unit:
        cause = f"NIR's float64 seconds cannot hold the ticks of {events.time_unit:g} s that {show_path(path)} has"
        raise DataError(f"{cause} near {furthest:.6g} s; a Zarr, Parquet or .npz target keeps them")
    return pad(events)


def shift_start(start: float, events: PaddedEvents) -> PaddedEvents:
    """Return the events on a clock that is 0 at `start` seconds."""
    if not start:
        return events
    t0, t_max = _since(start, np.array([seconds(events.t0), seconds(events.t_max)])).tolist()
    time = Elementwise(events.time, np.float64, functools.partial(_since, start), 8 * SLAB)
    return replace(events, time=time, t0=t0, t_max=t_max)


def _since(start: float, times: Values) -> Values:
    """Subtract `start`, and round away the larger numbers' error: 0.15 - 0.1 must not fall short of 0.05."""
    own = np.float32 if (times.dtype.kind, times.itemsize) == ("f", 4) else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        since = times.astype(np.float64) - start
        error = 2 * np.spacing(np.maximum(np.abs(times.astype(own)), own(abs(start)))).astype(np.float64)
        scale = 10.0 ** np.floor(-np.log10(2 * error))
        rounded = np.rint(since * scale) / scale
        return np.where(np.abs(rounded - since) <= error, rounded, since)
