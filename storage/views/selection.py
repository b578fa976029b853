"""Part of an observable as a lazy observable: some samples, a window of time, some neurons."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.views import event_batches, indexing, read_events, read_grid
from nirflow.storage.views.resample_spikes import own_steps


def select_grid(grid: Grid, samples: Sequence[int], time: indexing.Window, neurons: Sequence[int] | None) -> Grid:
    steps = indexing.within(own_steps(grid), time, grid.n_steps)
    return Grid(
        _Cells(grid.data, samples, steps, neurons),
        grid.dt,
        own_steps(grid).start(steps.start) if steps.start else grid.t0,
        grid.kind,
    )


class _Cells(Array):
    def __init__(self, data: Array, samples: Sequence[int], steps: slice, neurons: Sequence[int] | None) -> None:
        rest = data.shape[2:] if neurons is None else (len(neurons),)
        super().__init__(
            (len(samples), steps.stop - steps.start, *rest),
            data.dtype,
            data.block[:2] + (data.block[2:] if neurons is None else rest),
            data.min_read_bytes,
        )
        self.block = tuple(max(1, size) for size in self.block)
        self.data, self.samples, self.first, self.neurons = data, samples, steps.start, neurons

    def read_into(self, region: Region, out: Values) -> None:
        samples, steps = self.samples[region[0]], slice(region[1].start + self.first, region[1].stop + self.first)
        if self.neurons is None:
            self.data.read_each([((taken, steps, *region[2:]), out[rows]) for rows, taken in indexing.runs(samples)])
            return
        wanted, order = np.unique(self.neurons[region[2]], return_inverse=True)
        read_grid.gather(self.data, samples, steps, wanted, held := np.empty((*out.shape[:2], len(wanted)), self.dtype))
        out[...] = held[:, :, order]


@dataclass(frozen=True)
class _Filter:
    events: Events
    window: event_batches.Window
    column: NDArray[np.int64] | None
    """Each neuron's new index, or -1."""

    def __call__(self, group: list[event_batches.Span], name: str) -> tuple[NDArray[np.int64], Values]:
        """How many events of each span stay, and one of their columns."""
        is_cut = self.window[0] > -math.inf or self.window[1] < self.events.t_max
        stretch = event_batches.read(self.events, group, {name, "idx", *(["time"] if is_cut else [])})
        keep, columns = read_events.in_window(self.events, stretch, self.window), stretch.columns
        if self.column is not None:
            if (wrong := keep & ((columns["idx"] < 0) | (columns["idx"] >= len(self.column)))).any():
                raise stretch.fault(wrong, "idx", f"but there are {len(self.column)} neurons")
            idx = self.column.take(columns["idx"].astype(np.int64), mode="clip")
            columns["idx"], keep = idx, keep & (idx >= 0)
        counts = np.diff(np.append(0, keep.cumsum())[np.cumsum([0, *stretch.lengths])])
        return counts, columns[name][keep]


def _count(keep: _Filter, group: list[event_batches.Span]) -> NDArray[np.int64]:
    return keep(group, "idx")[0]


def select_events(
    events: Events, samples: Sequence[int], time: indexing.Window, neurons: Sequence[int] | None, executor: Executor
) -> Events:
    """Reads them once to count. Neurons are numbered anew, in the order given. Times stay as they are."""
    start, stop = indexing.window_in_seconds(time)
    if events.dt and time:  # whole steps, as for the grid that they came from
        steps = Steps(events.dt, seconds(events.t0))
        touched = indexing.within(steps, time, steps.until(events.t_max))
        start, stop = steps.start(touched.start), steps.start(touched.stop)
    if events.holds and start > events.t0:
        cause = "a signal's readings hold on, so a window that starts later would lose those that came before it"
        raise DataError(f"{cause}; convert it with the stage to-grid:dt=... first")
    column = None
    if neurons is not None:
        column = np.full(max(1, int(events.n_neurons)), -1)
        column[list(neurons)] = np.arange(len(neurons))
    keep = _Filter(events, (start if start > events.t0 else -math.inf, stop), column)
    groups, counts = (
        list(event_batches.grouped(events, samples, read_events.widened(events, keep.window))),
        list[NDArray[np.int64]](),
    )
    min_read_bytes = 24 * event_batches.AT_ONCE + max(array.min_read_bytes for array in events.per_event.values())
    executor.each(functools.partial(_count, keep), groups, counts.append, 2 * min_read_bytes)
    lengths = np.zeros(len(samples), np.int64)
    for group, found in zip(groups, counts):
        np.add.at(lengths, [span.row for span in group], found)
    starts = np.cumsum([0, *(found.sum() for found in counts)])
    changed: dict[str, Any] = {name: _Column(keep, groups, starts, name, min_read_bytes) for name in events.per_event}
    changed |= {} if neurons is None else {"n_neurons": len(neurons), "neuron_shape": ()}
    t0 = max(start, events.t0)
    changed |= {"t0": t0, "t_max": max(t0, min(stop, events.t_max)), "width": None, "fills": None, "bounds": None}
    if events.width is not None and events.value is not None:  # they remain NIR's rows, which leave out zeros
        changed["width"] = int(lengths.max(initial=0))
    return replace(events, offsets=InMemory(np.append(0, lengths.cumsum())), **changed)


class _Column(Array):
    def __init__(
        self,
        keep: _Filter,
        groups: list[list[event_batches.Span]],
        starts: NDArray[np.int64],
        name: str,
        min_read_bytes: int,
    ) -> None:
        super().__init__(
            (int(starts[-1]),), keep.events.per_event[name].dtype, (event_batches.AT_ONCE,), min_read_bytes
        )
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
