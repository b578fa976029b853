"""This module reads any observable as events."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Flattened, Values
from nirflow.storage.errors import UsageError
from nirflow.storage.limits import MIB
from nirflow.storage.model.observables import AnyEvents, Grid, Observable, Pick, Window
from nirflow.storage.model.time import Seconds, Steps, seconds_for
from nirflow.storage.views import event_batches
from nirflow.storage.views.event_batches import EventBatch, Interval
from nirflow.storage.views.grid_to_events import occupied, occupied_by_signal
from nirflow.storage.views.indexing import map_in_threads, to_indices, window_in_seconds
from nirflow.storage.views.infer_kind import CountCheck, are_counts
from nirflow.storage.views.read_grid import gather
from nirflow.storage.views.resample_spikes import own_steps

_Parts = tuple[NDArray[np.int64], list[tuple[Values, ...]]]
"""This has the number of events of each sample, and in parts their neurons, times and any values."""


@dataclass(frozen=True, eq=False)
class Spikes:
    """These events are in memory. They unpack as `idx, time`, or as `idx, time, value` if they have values."""

    idx: NDArray[np.int64]
    time: NDArray[np.float64]
    value: Values | None
    offsets: NDArray[np.int64]
    """The events of the n-th sample that was asked for are `offsets[n]:offsets[n + 1]`."""

    def __iter__(self) -> Iterator[Values]:
        return iter((self.idx, self.time) if self.value is None else (self.idx, self.time, self.value))


def events(item: Observable, samples: Pick, time: Window, neurons: Pick, unit: Seconds, counts: bool | None) -> Spikes:
    picked = to_indices(samples, item.n_samples, "sample")
    window, unit_length = window_in_seconds(time), seconds_for("unit", unit)
    if not 0 < unit_length < math.inf:
        raise UsageError(f"unit must be a positive time, found {unit!r}")
    if counts not in (None, True, False):
        raise UsageError(f"counts is True, False or None, found {counts!r}")
    if isinstance(item, Grid):
        counts = are_counts(item, counts)
        read = functools.partial(_read_cells, item, window, counts)
        size = item.data.nbytes // max(1, item.n_samples)
    else:
        factor = float(item.time_unit or 1)
        if item.time_unit and not item.grid_dtype:
            # By way of seconds, whole microseconds would no longer be whole.
            factor, unit_length = float(Fraction(repr(factor)) / Fraction(repr(unit_length))), 1.0
        read = functools.partial(_read_listed, item, window, factor)
        size = 16 * item.idx.size // max(1, item.n_samples)
    parts = map_in_threads(lambda part: read(picked[part]), len(picked), size)
    pieces = [piece for _, some in parts for piece in some]
    idx, times, *value = map(np.concatenate, zip(*pieces))
    offsets = np.concatenate([[0], *(lengths for lengths, _ in parts)]).cumsum()
    if counts and value:
        check = CountCheck()
        check.add(value[0][value[0] != 0])
        check.require_counts()
        repeats = value.pop().real.astype(np.int64)
        idx, times, offsets = idx.repeat(repeats), times.repeat(repeats), np.append(0, repeats.cumsum())[offsets]
    if neurons is not None:
        keep = np.isin(idx, to_indices(neurons, int(item.n_neurons), "neuron"))
        offsets = np.append(0, keep.cumsum())[offsets]
        idx, times, value = idx[keep], times[keep], [column[keep] for column in value]
    if (per_second := 1 / unit_length) != 1:
        times *= round(per_second) if math.isclose(per_second, round(per_second)) else per_second
    return Spikes(idx, times, value[0] if value else None, offsets)


def _read_cells(item: Grid, window: Interval, counts: bool, samples: Sequence[int]) -> _Parts:
    steps, array, width = own_steps(item), Flattened(item.data), max(1, item.n_neurons)
    first, last = (min(max(steps.until(edge), 0), item.n_steps) for edge in window)
    length = max(0, last - first)
    at_once = max(1, 8 * MIB // max(1, length * width * array.dtype.itemsize))
    stretch = max(1, 8 * MIB // (width * array.dtype.itemsize))
    lengths, parts = np.zeros(len(samples), np.int64), []
    for start in range(0, max(1, len(samples)), at_once):
        some = samples[start : start + at_once]
        for begin in range(first, first + max(1, length), stretch):
            end = min(begin + stretch, first + length)
            values = np.empty((len(some), end - begin, item.n_neurons), array.dtype)
            if values.size:
                gather(array, some, slice(begin, end), None, values)
            cells, value = (occupied_by_signal if item.kind == "signal" and not counts else occupied)(values)
            found = np.diff(np.searchsorted(cells, np.arange(len(some) + 1) * (end - begin) * width))
            lengths[start : start + at_once] += found
            rows = cells // width
            cells -= rows * width
            rows -= np.repeat(np.arange(len(some)) * (end - begin) - begin, found)
            parts.append((cells, steps.start(rows), *([] if value is None else [value])))
    return lengths, parts


def _read_listed(item: AnyEvents, window: Interval, factor: float, samples: Sequence[int]) -> _Parts:
    lengths = np.zeros(len(samples), np.int64)
    values = [] if item.value is None else [np.empty(0, item.value.dtype)]
    parts: list[tuple[Values, ...]] = [(np.empty(0, np.int64), np.empty(0), *values)]
    for batch in event_batches.event_batches(item, samples, widened(item, window)):
        idx, times, keep = batch.columns["idx"], batch.columns["time"], in_window(item, batch, window)
        lengths += np.bincount(batch.rows()[keep], minlength=len(samples))
        wide = times[keep].astype(np.float64)
        values = [] if item.value is None else [batch.columns["value"][keep]]
        parts.append((idx[keep].astype(np.int64), wide if factor == 1 else wide * factor, *values))
    return lengths, parts


def in_window(item: AnyEvents, batch: EventBatch, window: Interval) -> NDArray[np.bool_]:
    """Mark the entries that are events from the window's start up to its stop. Both are edges, as a step's are."""
    keep, tick = batch.columns["idx"] != item.no_event, item.time_unit
    for edge, after in zip(_open_ended(item, window), (True, False)):
        if math.isfinite(edge):
            keep &= (Steps(_length(item, window), edge).of(batch.columns["time"], tick) >= 0) == after
    return np.asarray(keep)


def widened(item: AnyEvents, window: Interval) -> Interval:
    """Widen a window by more than any tolerance."""
    start, stop = _open_ended(item, window)
    return start - _length(item, window) / 8, stop + _length(item, window) / 8


def _open_ended(item: AnyEvents, window: Interval) -> Interval:
    """Open a window that reaches the recording's end, because the end itself is in the recording."""
    return window[0], window[1] if window[1] < item.t_max else math.inf


def _length(item: AnyEvents, window: Interval) -> float:
    return max(float(min(window[1], item.t_max) - max(window[0], item.t0)), 1e-12)
