"""This module reads any observable as a grid."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Flattened, Values
from nirflow.storage.arrays.tiling import choose_tiling
from nirflow.storage.errors import UsageError
from nirflow.storage.limits import MIB
from nirflow.storage.model.observables import AnyEvents, Events, Grid, Observable, Pick, Window
from nirflow.storage.model.padding import unpadded
from nirflow.storage.model.time import Seconds, Steps, seconds, seconds_for
from nirflow.storage.options import spell
from nirflow.storage.views.event_clock import drift_warning
from nirflow.storage.views.events_to_grid import ALONE, BinnedEvents
from nirflow.storage.views.indexing import map_in_threads, runs, steps_in_window, to_indices
from nirflow.storage.views.infer_kind import UnknownKindError, kind_of, pulses_to_counts
from nirflow.storage.views.kernels import CountOverflow, check_rule, count_dtype
from nirflow.storage.views.readings_to_grid import HeldReadings
from nirflow.storage.views.resample_signal import ResampledSignal
from nirflow.storage.views.resample_spikes import ResampledSpikes, own_steps

_WORTH_THREADS = MIB // 8  # with smaller samples and chunks, they would mostly hand each other Python's lock


def as_grid(
    item: Observable, dt: Seconds | None, rule: str | None, clip: bool, counts: DTypeLike
) -> tuple[Array, Steps]:
    """Return the whole observable as a lazy (sample, time, neuron...) array, and its steps.

    With no `rule`, spikes are counted and a signal is averaged.
    """
    check_rule(rule)
    own = None if item.dt is None else seconds(item.dt)
    step = own if dt is None else seconds_for("dt", dt)
    if step is None:
        raise UsageError("events have no steps of their own; give dt")
    item = pulses_to_counts(item) if rule is None and step != own else item
    if isinstance(item, Grid):
        steps = Steps(t0=own_steps(item).t0, dt=step)
        return item.data if step == own else _resampled(item, step, rule or _usual_rule(item)), steps
    binned = BinnedEvents(item, step, "sum", clip, counts)
    if item.value is None or binned.is_own_grid:
        return binned, binned.timeline.steps
    is_nirs = item.are_rows and not item.dt  # NIR's rows stand for a grid, but do not say its step
    if rule is None and kind_of(item) == "unknown" and (step == own or is_nirs):
        return BinnedEvents(item, step, ALONE, clip, counts), binned.timeline.steps
    rule = rule or _usual_rule(item)
    return binned if rule == "sum" else _reduced(item, step, rule, clip), binned.timeline.steps


def _usual_rule(item: Observable) -> str:
    if (kind := kind_of(item)) == "unknown":
        raise UnknownKindError.about_steps()
    return "sum" if kind == "spikes" else "mean"


def _resampled(grid: Grid, dt: float, rule: str) -> Array:
    """Give a grid another dt. A spike happens at the start of its step, and any other value lasts for all of it."""
    if rule == "sum" or Steps(dt).spans_whole(own_steps(grid).dt) or kind_of(grid) == "spikes":
        return ResampledSpikes(grid, dt, rule)
    return ResampledSignal(grid, Steps(dt), rule)


def _reduced(events: AnyEvents, dt: float, rule: str, clip: bool) -> Array:
    """Bin values by `rule`. A step that a grid's cells, or NIR's rows, leave out is 0. A signal's other values hold."""
    if events.dt and events.are_cells and kind_of(events) != "spikes":
        cells = BinnedEvents(events, seconds(events.dt), rule, clip, np.uint32)
        return _resampled(Grid(cells, events.dt, events.t0, "signal"), dt, rule)
    if events.holds:
        return HeldReadings(unpadded(events), dt, rule, clip)
    return BinnedEvents(events, dt, rule, clip, np.uint32)


def takes_rule(item: Observable, rule: str | None) -> bool:
    """Tell whether `rule` applies. Events without values are always counted."""
    return rule in (None, "sum") or item.value_array is not None


def refuse_unused_rule(items: Sequence[Observable], rule: str | None) -> None:
    check_rule(rule)
    if items and not any(takes_rule(item, rule) for item in items):
        raise UsageError(f"reduce={rule} cannot apply: events without values are always counted")


def timing_warnings(item: Observable, steps: Steps) -> dict[str, str]:
    """Return, by the code of their finding, the reasons why an event may be a step off."""
    if isinstance(item, Grid):
        return {}
    if not steps.resolves(item.time.dtype, max(abs(item.t_max), abs(steps.t0))):
        return {"coarse-time": f"{item.time.dtype} times up to {item.t_max} s are too coarse for steps of {steps.dt} s"}
    return {"clock-drift": message} if (message := drift_warning(item, steps.dt)) else {}


def grid(
    item: Observable, dt: Seconds | None, samples: Pick, time: Window, neurons: Pick, rule: str | None, clip: bool
) -> Values:
    def read(counts: DTypeLike) -> Values:
        array, steps = as_grid(item, dt, rule, clip, counts)
        for message in timing_warnings(item, steps).values():
            warnings.warn(spell(message), stacklevel=5)
        picked = to_indices(samples, item.n_samples, "sample")
        return _read(array, picked, steps_in_window(steps, time, array.shape[1]), neurons)

    try:
        return read(np.uint8)
    except CountOverflow:
        return read(np.uint32)


def to_dask(
    item: Observable, dt: Seconds | None, samples: Pick, time: Window, neurons: Pick, rule: str | None, clip: bool
) -> Any:
    import dask.array

    most = 0 if isinstance(item, Grid) else item.longest if isinstance(item, Events) else item.idx.shape[1]
    array, steps = as_grid(item, dt, rule, clip, count_dtype(most))
    for message in timing_warnings(item, steps).values():
        warnings.warn(spell(message), stacklevel=4)
    array = array if neurons is None else Flattened(array)
    chunks = choose_tiling(array, 64 * MIB, "sample").block
    lazy = dask.array.from_array(array, chunks, name=False, fancy=False, meta=np.empty((0,) * array.ndim, array.dtype))
    lazy = lazy[:, steps_in_window(steps, time, array.shape[1])]
    for axis, pick, name in ((0, samples, "sample"), (2, neurons, "neuron")):
        if pick is not None:
            index = pick if isinstance(pick, slice) else np.array(to_indices(pick, array.shape[axis], name), int)
            lazy = lazy[(slice(None),) * axis + (index,)]
    return lazy


def _read(array: Array, samples: Sequence[int], steps: slice, neurons: Pick) -> Values:
    length = steps.stop - steps.start
    wanted = order = None
    if neurons is not None:
        indices = to_indices(neurons, math.prod(array.shape[2:]), "neuron")
        wanted, order = np.unique(np.array(indices, int), return_inverse=True)
    out = np.empty((len(samples), length, *(array.shape[2:] if wanted is None else wanted.shape)), array.dtype)

    def fill(rows: slice, part: slice) -> None:
        taken = slice(steps.start + part.start, steps.start + part.stop)
        if isinstance(array, BinnedEvents):
            array.fill(samples[rows], taken, wanted, out[rows, part])
        else:
            gather(array, samples[rows], taken, wanted, out[rows, part])

    if not out.size:
        return out if order is None else out[:, :, order]
    can_seek = not isinstance(array, BinnedEvents | HeldReadings) or getattr(array.events, "bounds", None)
    if len(samples) == 1 and can_seek:
        map_in_threads(lambda part: fill(slice(0, 1), part), length, out.nbytes // length)
    elif isinstance(array, BinnedEvents) and max(out[0].nbytes, array.events.time.min_read_bytes) < _WORTH_THREADS:
        fill(slice(0, len(samples)), slice(0, length))
    else:
        map_in_threads(lambda rows: fill(rows, slice(0, length)), len(samples), out.nbytes // len(samples))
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
