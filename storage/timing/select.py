"""Reading an observable: some samples, a window of time and some neurons, as a grid or as events."""

import functools
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nirflow.storage import regions
from nirflow.storage.array import Array, Flattened, Values
from nirflow.storage.errors import UsageError
from nirflow.storage.limits import MIB
from nirflow.storage.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.tiling import tile
from nirflow.storage.timing import spans
from nirflow.storage.timing.binned import Binned
from nirflow.storage.timing.rebinned import Rebinned, own_steps
from nirflow.storage.timing.reduce import CountOverflow, check_rule, count_dtype
from nirflow.storage.timing.sparse import Tally, occupied
from nirflow.storage.timing.steps import Seconds, Steps, seconds

R = TypeVar("R")

Pick = int | slice | Sequence[int] | NDArray[Any] | None
Window = tuple[Seconds | None, Seconds | None] | None
_Parts = tuple[NDArray[np.int64], list[tuple[Values, ...]]]
"""How many events each sample has, and in parts their neurons, times and any values."""


@dataclass(frozen=True, eq=False)
class Spikes:
    """Events in memory. It unpacks as `idx, time`, or as `idx, time, value` if they have values."""

    idx: NDArray[np.int64]
    time: NDArray[np.float64]
    value: Values | None
    offsets: NDArray[np.int64]
    """The events of the n-th sample that was asked for are `offsets[n]:offsets[n + 1]`."""

    def __iter__(self) -> Iterator[Values]:
        return iter((self.idx, self.time) if self.value is None else (self.idx, self.time, self.value))


def as_grid(item: Observable, dt: Seconds | None, rule: str, clip: bool, counts: DTypeLike) -> tuple[Array, Steps]:
    """The whole observable as a lazy (sample, time, neuron...) array, and its steps."""
    check_rule(rule)
    if isinstance(item, Grid):
        own = own_steps(item)
        steps = Steps(own.dt if dt is None else seconds(dt), own.t0)
        return item.data if steps == own else Rebinned(item, steps.dt, rule), steps
    if dt is None and (dt := item.dt if isinstance(item, Events) else None) is None:
        raise UsageError("events have no steps of their own; give dt")
    binned = Binned(item, seconds(dt), rule, clip, counts)
    return binned, binned.timeline.steps


def coarse(item: Observable, steps: Steps) -> str | None:
    """Says so if the dtype of the times cannot tell these steps apart."""
    if isinstance(item, Grid) or steps.resolves(item.time.dtype, max(abs(item.t_max), abs(steps.t0))):
        return None
    return f"{item.time.dtype} times up to {item.t_max} s are too coarse for steps of {steps.dt} s"


def grid(
    item: Observable, dt: Seconds | None, samples: Pick, time: Window, neurons: Pick, rule: str, clip: bool
) -> Values:
    def read(counts: DTypeLike) -> Values:
        array, steps = as_grid(item, dt, rule, clip, counts)
        if problem := coarse(item, steps):
            warnings.warn(problem, stacklevel=4)
        return _read(array, chosen(samples, item.n_samples, "sample"), within(steps, time, array.shape[1]), neurons)

    try:
        return read(np.uint8)
    except CountOverflow:
        return read(np.uint32)


def to_dask(
    item: Observable, dt: Seconds | None, samples: Pick, time: Window, neurons: Pick, rule: str, clip: bool
) -> Any:
    import dask.array

    most = 0 if isinstance(item, Grid) else item.longest if isinstance(item, Events) else item.idx.shape[1]
    array, steps = as_grid(item, dt, rule, clip, count_dtype(most))
    array = array if neurons is None else Flattened(array)
    chunks = tile(array, 64 * MIB, "sample").block
    lazy = dask.array.from_array(array, chunks, name=False, fancy=False, meta=np.empty((0,) * array.ndim, array.dtype))
    lazy = lazy[:, within(steps, time, array.shape[1])]
    for axis, pick, name in ((0, samples, "sample"), (2, neurons, "neuron")):
        if pick is not None:
            index = pick if isinstance(pick, slice) else np.array(chosen(pick, array.shape[axis], name), int)
            lazy = lazy[(slice(None),) * axis + (index,)]
    return lazy


def events(item: Observable, samples: Pick, time: Window, neurons: Pick, unit: Seconds, counts: bool | None) -> Spikes:
    picked = chosen(samples, item.n_samples, "sample")
    window = in_seconds(time)
    if isinstance(item, Grid):
        read = functools.partial(_cells, item, window)
        size = item.data.nbytes // max(1, item.n_samples)
    else:
        read = functools.partial(_listed, item, window)
        size = 16 * item.idx.size // max(1, item.n_samples)
    parts = _shared(lambda part: read(picked[part]), len(picked), size)
    idx, times, *value = (np.concatenate(column) for column in zip(*(part for _, some in parts for part in some)))
    offsets = np.concatenate([[0], *(lengths for lengths, _ in parts)]).cumsum()
    if isinstance(item, Grid) and value:
        (tally := Tally()).add(value[0])
        if tally.are_counts(counts, value[0].dtype, len(picked) * item.n_steps * item.n_neurons):
            repeats = value.pop().real.astype(np.int64)
            idx, times, offsets = idx.repeat(repeats), times.repeat(repeats), np.append(0, repeats.cumsum())[offsets]
    if neurons is not None:
        keep = np.isin(idx, chosen(neurons, int(item.n_neurons), "neuron"))
        offsets = np.append(0, keep.cumsum())[offsets]
        idx, times, value = idx[keep], times[keep], [column[keep] for column in value]
    if (per_second := 1 / seconds(unit)) != 1:
        times *= round(per_second) if math.isclose(per_second, round(per_second)) else per_second
    return Spikes(idx, times, value[0] if value else None, offsets)


def _read(array: Array, samples: Sequence[int], steps: slice, neurons: Pick) -> Values:
    length = steps.stop - steps.start
    wanted = order = None
    if neurons is not None:
        wanted, order = np.unique(
            np.array(chosen(neurons, math.prod(array.shape[2:]), "neuron"), int), return_inverse=True
        )
    out = np.empty((len(samples), length, *(array.shape[2:] if wanted is None else wanted.shape)), array.dtype)

    def fill(rows: slice, part: slice) -> None:
        taken = slice(steps.start + part.start, steps.start + part.stop)
        if isinstance(array, Binned):
            array.fill(samples[rows], taken, wanted, out[rows, part])
        else:
            gather(array, samples[rows], taken, wanted, out[rows, part])

    if out.size and len(samples) == 1 and (not isinstance(array, Binned) or getattr(array.events, "bounds", None)):
        _shared(lambda part: fill(slice(0, 1), part), length, out.nbytes // length)
    elif out.size:
        _shared(lambda rows: fill(rows, slice(0, length)), len(samples), out.nbytes // len(samples))
    return out if order is None or (order[1:] > order[:-1]).all() else out[:, :, order]


def gather(array: Array, samples: Sequence[int], steps: slice, neurons: NDArray[Any] | None, out: Values) -> None:
    """Read each run of samples, and of neurons each group that shares chunks."""
    groups = runs(samples)
    if neurons is None:
        array.read_each([((taken, steps, *regions.whole(array.shape[2:])), out[rows]) for rows, taken in groups])
        return
    array = Flattened(array) if array.ndim > 3 else array
    breaks = np.flatnonzero(np.diff(neurons // array.block[2]) > 1) + 1
    for columns, group in zip(np.split(np.arange(len(neurons)), breaks), np.split(neurons, breaks)):
        span = slice(int(group[0]), int(group[-1]) + 1)
        for rows, taken in groups:
            for box, place in array.slabs((taken, steps, span)):
                here = (group >= box[2].start) & (group < box[2].stop)
                out[rows][place[0], place[1], columns[here]] = array.read(box)[:, :, group[here] - box[2].start]


def _cells(item: Grid, window: spans.Window, samples: Sequence[int]) -> _Parts:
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
            cells, value = occupied(values)
            found = np.diff(np.searchsorted(cells, np.arange(len(some) + 1) * (end - begin) * width))
            lengths[start : start + at_once] += found
            rows = cells // width
            cells -= rows * width
            rows -= np.repeat(np.arange(len(some)) * (end - begin) - begin, found)
            parts.append((cells, steps.start(rows), *([] if value is None else [value])))
    return lengths, parts


def _listed(item: Events | PaddedEvents, window: spans.Window, samples: Sequence[int]) -> _Parts:
    tick = item.time_unit if isinstance(item, Events) else None
    lengths = np.zeros(len(samples), np.int64)
    values = [] if item.value is None else [np.empty(0, item.value.dtype)]
    parts: list[tuple[Values, ...]] = [(np.empty(0, np.int64), np.empty(0), *values)]
    for stretch in spans.stretches(item, samples, widened(item, window)):
        idx, times, keep = stretch.columns["idx"], stretch.columns["time"], in_window(item, stretch, window)
        lengths += np.bincount(stretch.rows()[keep], minlength=len(samples))
        wide = times[keep].astype(np.float64)
        values = [] if item.value is None else [stretch.columns["value"][keep]]
        parts.append((idx[keep].astype(np.int64), wide * tick if tick else wide, *values))
    return lengths, parts


def in_window(item: Events | PaddedEvents, stretch: spans.Stretch, window: spans.Window) -> NDArray[np.bool_]:
    """Which entries are events from the window's start up to its stop. Both are edges, as those of a step are."""
    keep, tick = stretch.columns["idx"] != item.no_event, item.time_unit if isinstance(item, Events) else None
    for edge, after in zip(_open_ended(item, window), (True, False)):
        if math.isfinite(edge):
            keep &= (Steps(_length(item, window), edge).of(stretch.columns["time"], tick) >= 0) == after
    return np.asarray(keep)


def widened(item: Events | PaddedEvents, window: spans.Window) -> spans.Window:
    """By more than any tolerance."""
    start, stop = _open_ended(item, window)
    return start - _length(item, window) / 8, stop + _length(item, window) / 8


def _open_ended(item: Events | PaddedEvents, window: spans.Window) -> spans.Window:
    """The end itself is in the recording."""
    return window[0], window[1] if window[1] < item.t_max else math.inf


def _length(item: Events | PaddedEvents, window: spans.Window) -> float:
    return max(float(min(window[1], item.t_max) - max(window[0], item.t0)), 1e-12)


def chosen(pick: Pick, size: int, name: str) -> Sequence[int]:
    if pick is None or isinstance(pick, slice):
        return range(size)[pick or slice(None)]
    indices = np.atleast_1d(pick)
    if indices.dtype.kind == "b" and indices.shape == (size,):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise UsageError(f"{name}s are picked by a number, a slice, a list of numbers or a mask; found {pick!r}")
    if (wrong := (indices < -size) | (indices >= size)).any():
        raise IndexError(f"there is no {name} {indices[wrong.argmax()]}; there are {size}")
    return [index % size for index in indices.tolist()]


def in_seconds(time: Window) -> spans.Window:
    if time is not None and (not isinstance(time, tuple | list) or len(time) != 2):
        raise UsageError(f'time is a pair of start and stop, such as (0.1, "250ms"); found {time!r}')
    start, stop = time or (None, None)
    window = -math.inf if start is None else seconds(start), math.inf if stop is None else seconds(stop)
    if not window[0] <= window[1]:
        raise UsageError(f"the time window ends before it starts: {time}")
    return window


def within(steps: Steps, time: Window, count: int) -> slice:
    """The steps that a window touches."""
    start, stop = in_seconds(time)
    first = 0 if start == -math.inf else min(max(int(steps.of(np.array([start]))[0]), 0), count)
    last = count if stop == math.inf else min(steps.until(stop), count)
    return slice(first, max(first, last) if start < stop else first)


def runs(samples: Sequence[int]) -> list[tuple[slice, slice]]:
    """Consecutive samples: their places in `samples`, and in the array."""
    found, start = [], 0
    for at in range(1, len(samples) + 1):
        if at == len(samples) or samples[at] != samples[at - 1] + 1:
            found.append((slice(start, at), slice(samples[start], samples[at - 1] + 1)))
            start = at
    return found


def _shared(work: Callable[[slice], R], count: int, nbytes: int) -> list[R]:
    """Divide `count` items of about `nbytes` among threads. A data loader's workers are parallel already."""
    cores = 1 if multiprocessing.parent_process() else min(os.cpu_count() or 1, 16)
    parts = max(1, min(cores, count, count * nbytes // MIB))
    shares = [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    others = [_pool(os.getpid()).submit(work, share) for share in shares[1:]]
    return [work(shares[0]), *(other.result() for other in others)]


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(16, thread_name_prefix="nirflow-read")
