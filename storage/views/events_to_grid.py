"""This module shows events as a lazy grid."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.observables import AnyEvents
from nirflow.storage.model.time import MOST_STEPS, Steps, seconds
from nirflow.storage.views import event_batches, float16_bins
from nirflow.storage.views.event_batches import EventBatch, Interval
from nirflow.storage.views.infer_kind import UnknownKindError
from nirflow.storage.views.kernels import Reduction, count_into, reduced_dtype, renumbering

ALONE = "alone"
"""This stands in for the rule where the kind of events is unknown. It asks for the kind only if two share a step."""


def outside(events: AnyEvents, times: Values, dt: float | None = None) -> NDArray[np.bool_]:
    """Mark the times that are before the start or after the end, or are no times at all. Both ends count as edges."""
    end, tick = np.atleast_1d(events.t_max)[0], events.time_unit
    dt = dt or float(end - events.t0) or 1.0
    slack = min(2 * float(np.spacing(end)), dt / 16) if end.dtype == np.float32 else 0.0  # t_max was rounded too
    negated = -times.astype(times.dtype if times.dtype.kind == "f" else np.int64)
    late = Steps(dt, -(float(end) + slack)).of(negated, tick) < 0
    return (Steps(dt, seconds(events.t0)).of(times, tick) < 0) | late | np.isnan(times)


class Timeline:
    """A Timeline puts the events of a list into steps."""

    def __init__(self, events: AnyEvents, dt: float) -> None:
        self.events = events
        self.steps = Steps(dt, seconds(events.t0))
        self.tick = events.time_unit
        if not self.steps.t0 <= events.t_max < math.inf or events.n_neurons < 0:
            raise DataError(f"events need a t_max and a number of neurons, found {events.t_max} and {events.n_neurons}")
        if events.idx.dtype.kind not in "iu" or events.time.dtype.kind not in "iuf":
            found = f"{events.idx.dtype}, {events.time.dtype}"
            raise DataError(f"events need integer indices and real times, found {found}")
        self.count = self.steps.until(events.t_max)
        if self.count > MOST_STEPS:
            raise UsageError(f"dt {dt} s would cut {events.t_max} s into more than {MOST_STEPS:,} steps")

    def locate(self, batch: EventBatch, clip: bool) -> tuple[NDArray[np.int64], NDArray[np.bool_] | None]:
        """Return each event's step, and a mask of the entries that are events and count, or None if all are."""
        idx, times = batch.columns["idx"], batch.columns["time"]
        keep = None
        if idx.min() < 0 or idx.max() >= self.events.n_neurons:
            keep = idx != self.events.no_event
            if (wrong := keep & ((idx < 0) | (idx >= self.events.n_neurons))).any():
                raise batch.error_at(wrong, "idx", f"but there are {self.events.n_neurons} neurons")
            times = np.where(keep, times, times[keep.argmax()])  # padding has no time to speak of
        steps = self.steps.of(times, self.tick)
        if (keep is not None and not keep.any()) or (steps.min() >= 0 and steps.max() < self.count - 1):
            return steps, keep
        suspects = np.flatnonzero((steps < 0) | (steps >= self.count - 1))
        lost = np.zeros(len(steps), bool)
        lost[suspects] = outside(self.events, times[suspects], self.steps.dt) if self.count else True
        steps[suspects] = self.count - 1  # an event at exactly t_max is in the last step
        if keep is not None:
            lost &= keep
        if not lost.any():
            return steps, keep
        if (unreal := lost & np.isnan(times)).any():
            raise batch.error_at(unreal, "time", "which is in no step")
        if not clip:
            span = f"{self.steps.t0} to {self.events.t_max} s"
            raise batch.error_at(lost, "time", f"outside the recording's {span}; clip=true leaves such events out")
        return steps, ~lost if keep is None else keep & ~lost

    def window(self, steps: slice) -> Interval:
        """Return the steps' times, widened for any tolerance, and open at the recording's ends to see past them."""
        dt, t0 = self.steps.dt, self.steps.t0
        start = t0 + (steps.start - 1) * dt if steps.start else -math.inf
        return start, t0 + (steps.stop + 1) * dt if steps.stop < self.count else math.inf


class BinnedEvents(Array):
    """This grid has the number of events in each step, or what `rule` makes of their values."""

    def __init__(self, events: AnyEvents, dt: float, rule: str, clip: bool, counts: DTypeLike) -> None:
        self.events, self.rule, self.clip = events, rule, clip
        self.timeline = Timeline(events, dt)
        neurons = events.neuron_shape
        dtype = np.dtype(counts) if events.value is None else reduced_dtype(events.value.dtype, rule)
        self.is_own_grid = bool(events.grid_dtype and dt == events.dt)
        """This is true of the grid that the events came from, in which no values share a step."""
        if self.is_own_grid:
            dtype = np.dtype(events.grid_dtype) if events.value is None else events.value.dtype
        min_read_bytes = 24 * event_batches.AT_ONCE + events.min_read_bytes
        super().__init__((events.n_samples, self.timeline.count, *neurons), dtype, (1, 1, *neurons), min_read_bytes)

    def read_into(self, region: Region, out: Values) -> None:
        whole = out.shape[2:] == self.shape[2:]
        picked = None if whole else np.arange(math.prod(self.shape[2:])).reshape(self.shape[2:])[region[2:]].ravel()
        cells = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        self.fill(range(region[0].start, region[0].stop), region[1], picked, cells)
        if cells is not out:
            out[...] = cells

    def fill(self, samples: Sequence[int], steps: slice, neurons: NDArray[Any] | None, out: Values) -> None:
        """Bin into contiguous `out`. `neurons` are flat indices, each given once; None is all."""
        flat = out.reshape(-1)
        if self.events.value is None:
            self._count(samples, steps, neurons, flat)
        else:
            self._reduce(samples, steps, neurons, flat)

    def _count(self, samples: Sequence[int], steps: slice, neurons: NDArray[Any] | None, flat: Values) -> None:
        zeroed, timeline, shape = 0, self.timeline, (self.shape[1], int(self.events.n_neurons))
        places = None if neurons is None else renumbering(neurons, self.events.n_neurons)
        whole = neurons is None and steps.stop - steps.start == self.shape[1] > 0
        for batch in event_batches.event_batches(self.events, samples, timeline.window(steps)):
            blank = slice(zeroed, (batch.spans[-1].row + 1) * (flat.size // len(samples)))
            zeroed = blank.stop
            if not (whole and float16_bins.count(batch, timeline.steps, self.events.t_max, shape, flat, blank)):
                count_into(flat, self._cells(batch, steps, neurons, places)[0], blank)
        flat[zeroed:] = 0

    def _reduce(self, samples: Sequence[int], steps: slice, neurons: NDArray[Any] | None, flat: Values) -> None:
        flat[:] = 0
        reduction = Reduction(flat, "sum" if self.is_own_grid or self.rule == ALONE else self.rule)
        seen = np.zeros(flat.size if self.rule == ALONE else 0, bool)
        for batch, cells, keep in self.cells(samples, steps, neurons):
            values = batch.columns["value"] if keep is None else batch.columns["value"][keep]
            if self.rule == ALONE:
                if seen[cells].any() or len(np.unique(cells)) < len(cells):
                    raise UnknownKindError.about_steps()
                flat[cells], seen[cells] = values, True
            elif self.is_own_grid and self.events.kind == "signal":
                flat[cells] = values  # which keeps every bit, as adding -0.0 to 0.0 would not
            else:
                reduction.add(cells, values)
        reduction.finish()

    def cells(
        self, samples: Sequence[int], steps: slice, neurons: NDArray[Any] | None
    ) -> Iterator[tuple[EventBatch, NDArray[np.int64], NDArray[np.bool_] | None]]:
        """Yield each batch, the flat places of its events that are in the selection, and a mask of those events."""
        places = None if neurons is None else renumbering(neurons, self.events.n_neurons)
        for batch in event_batches.event_batches(self.events, samples, self.timeline.window(steps)):
            yield batch, *self._cells(batch, steps, neurons, places)

    def _cells(
        self, batch: EventBatch, steps: slice, neurons: NDArray[Any] | None, places: NDArray[np.int64] | None
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_] | None]:
        length, width = steps.stop - steps.start, math.prod(self.shape[2:]) if neurons is None else len(neurons)
        cells, keep = self.timeline.locate(batch, self.clip)
        idx = batch.columns["idx"]
        if places is not None:
            idx = places.take(idx.astype(np.int64), mode="clip")
            keep = idx >= 0 if keep is None else keep & (idx >= 0)
        if length != self.shape[1]:
            inside = (cells >= steps.start) & (cells < steps.stop)
            keep = inside if keep is None else keep & inside
        cells *= width
        cells += idx.astype(np.int64) if idx.dtype.kind == "u" else idx
        batch.shift_by_row(cells, length * width, steps.start * width)
        return cells if keep is None else cells[keep], keep
