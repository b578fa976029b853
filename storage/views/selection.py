"""This module selects part of an observable lazily: some samples, a window of time, some neurons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.model.observables import Events, Grid, Window
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.views import event_batches, indexing, read_events, read_grid
from nirflow.storage.views.event_batches import Interval, Span
from nirflow.storage.views.kernels import renumbering
from nirflow.storage.views.resample_spikes import own_steps


def select_grid(grid: Grid, samples: Sequence[int], time: Window, neurons: Sequence[int] | None) -> Grid:
    steps = indexing.steps_in_window(own_steps(grid), time, grid.n_steps)
    t0 = own_steps(grid).start(steps.start) if steps.start else grid.t0
    return Grid(_SelectedCells(grid.data, samples, steps, neurons), grid.dt, t0, grid.kind)


class _SelectedCells(Array):
    def __init__(self, data: Array, samples: Sequence[int], steps: slice, neurons: Sequence[int] | None) -> None:
        rest = data.shape[2:] if neurons is None else (len(neurons),)
        block = data.block if neurons is None else (*data.block[:2], *rest)
        shape = (len(samples), steps.stop - steps.start, *rest)
        super().__init__(shape, data.dtype, tuple(max(1, size) for size in block), data.min_read_bytes)
        self.data, self.samples, self.first, self.neurons = data, samples, steps.start, neurons

    def read_into(self, region: Region, out: Values) -> None:
        samples, steps = self.samples[region[0]], slice(region[1].start + self.first, region[1].stop + self.first)
        if self.neurons is None:
            self.data.read_each([((taken, steps, *region[2:]), out[rows]) for rows, taken in indexing.runs(samples)])
            return
        wanted, order = np.unique(self.neurons[region[2]], return_inverse=True)
        held = np.empty((*out.shape[:2], len(wanted)), self.dtype)
        read_grid.gather(self.data, samples, steps, wanted, held)
        out[...] = held[:, :, order]


@dataclass(frozen=True)
class _EventFilter:
    events: Events
    window: Interval
    places: NDArray[np.int64] | None
    """This has each neuron's new index, or -1."""

    @property
    def min_read_bytes(self) -> int:
        return 24 * event_batches.AT_ONCE + self.events.min_read_bytes

    def __call__(self, group: list[Span], name: str) -> tuple[NDArray[np.int64], Values]:
        """Return how many events of each span stay, and one of their columns."""
        is_cut = self.window[0] > -math.inf or self.window[1] < self.events.t_max
        batch = event_batches.read(self.events, group, {name, "idx", *(["time"] if is_cut else [])})
        keep, columns = read_events.in_window(self.events, batch, self.window), batch.columns
        if self.places is not None:
            if (wrong := keep & ((columns["idx"] < 0) | (columns["idx"] >= len(self.places)))).any():
                raise batch.error_at(wrong, "idx", f"but there are {len(self.places)} neurons")
            idx = self.places.take(columns["idx"].astype(np.int64), mode="clip")
            columns["idx"], keep = idx, keep & (idx >= 0)
        counts = np.diff(np.append(0, keep.cumsum())[np.cumsum([0, *batch.lengths])])
        return counts, columns[name][keep]

    def count(self, group: list[Span]) -> NDArray[np.int64]:
        return self(group, "idx")[0]


def select_events(
    events: Events, samples: Sequence[int], time: Window, neurons: Sequence[int] | None, executor: Executor
) -> Events:
    """Select events, reading them once to count. Neurons are numbered anew, in the order given. Times stay the same."""
    start, stop = indexing.window_in_seconds(time)
    if events.dt and time:  # whole steps, as for the grid that they came from
        steps = Steps(events.dt, seconds(events.t0))
        touched = indexing.steps_in_window(steps, time, steps.until(events.t_max))
        start, stop = steps.start(touched.start), steps.start(touched.stop)
    if events.holds and start > events.t0:
        cause = "a signal's readings hold on, so a window that starts later would lose those that came before it"
        raise DataError(f"{cause}; convert it with the stage to-grid:dt=... first")
    places = None if neurons is None else renumbering(np.array(neurons, int), events.n_neurons)
    keep = _EventFilter(events, (start if start > events.t0 else -math.inf, stop), places)
    groups = list(event_batches.grouped(events, samples, read_events.widened(events, keep.window)))
    counts: list[NDArray[np.int64]] = []
    executor.each(keep.count, groups, counts.append, 2 * keep.min_read_bytes)
    lengths = np.zeros(len(samples), np.int64)
    for group, found in zip(groups, counts):
        np.add.at(lengths, [span.row for span in group], found)
    starts = np.cumsum([0, *(found.sum() for found in counts)])
    changed: dict[str, Any] = {name: _SelectedColumn(keep, groups, starts, name) for name in events.per_event}
    if neurons is not None:
        changed |= {"n_neurons": len(neurons), "neuron_shape": ()}
    t0 = max(start, events.t0)
    changed |= {"t0": t0, "t_max": max(t0, min(stop, events.t_max)), "width": None, "fills": None, "bounds": None}
    if events.are_rows and events.value is not None:  # they remain NIR's rows, which leave out zeros
        changed["width"] = int(lengths.max(initial=0))
    return replace(events, offsets=InMemory(np.append(0, lengths.cumsum())), **changed)


class _SelectedColumn(Array):
    def __init__(self, keep: _EventFilter, groups: list[list[Span]], starts: NDArray[np.int64], name: str) -> None:
        dtype = keep.events.per_event[name].dtype
        super().__init__((int(starts[-1]),), dtype, (event_batches.AT_ONCE,), keep.min_read_bytes)
        self.keep, self.groups, self.starts, self.name = keep, groups, starts, name

    def read_into(self, region: Region, out: Values) -> None:
        (span,) = region
        first, last = np.searchsorted(self.starts, [span.start, span.stop - 1], "right") - 1
        for number in range(first, last + 1):
            origin = int(self.starts[number])
            start, stop = max(origin, span.start), min(int(self.starts[number + 1]), span.stop)
            if start < stop:
                _, values = self.keep(self.groups[number], self.name)
                out[start - span.start : stop - span.start] = values[start - origin : stop - origin]
