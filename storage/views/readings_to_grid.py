"""This module shows a signal's list of readings as a lazy grid. Each reading holds until its neuron's next."""

import math

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.model.observables import Events
from nirflow.storage.model.time import seconds
from nirflow.storage.views import event_batches
from nirflow.storage.views.events_to_grid import Timeline
from nirflow.storage.views.kernels import RULES, reduced_dtype


class HeldReadings(Array):
    """Each step has the mean by time of what holds during it, or the max or min. Before any reading it is NaN."""

    def __init__(self, events: Events, dt: float, rule: str, clip: bool) -> None:
        assert events.value is not None
        self.events, self.rule, self.clip, self.timeline = events, rule, clip, Timeline(events, dt)
        self.end = float(self.timeline.steps.positions(np.array([seconds(events.t_max)]))[0])
        shape = (events.n_samples, self.timeline.count, *events.neuron_shape)
        min_read_bytes = 64 * event_batches.AT_ONCE + 8 * SLAB + events.min_read_bytes
        super().__init__(shape, reduced_dtype(events.value.dtype, "mean"), (1, 1, *events.neuron_shape), min_read_bytes)

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.slabs(region):
            for sample, target in zip(range(box[0].start, box[0].stop), out[within]):
                target[...] = self._steps(sample, box[1]).reshape(-1, *self.shape[2:])[:, *box[2:]]

    def _steps(self, sample: int, steps: slice) -> Values:
        """Return some steps of a sample. Look ever further back for each neuron's reading that holds at the start."""
        reach = steps.stop - steps.start
        while True:
            first = max(0, steps.start - reach) if self.events.bounds else 0
            cells = _HeldValues(steps, int(self.events.n_neurons), self.rule, np.result_type(self.dtype, np.float64))
            window = self.timeline.window(slice(first, steps.stop))
            for batch in event_batches.event_batches(self.events, [sample], window):
                numbers, keep = self.timeline.locate(batch, self.clip)
                taken = (numbers >= first) & (numbers < steps.stop)
                if keep is not None:
                    taken &= keep
                idx, times, values = (batch.columns[name][taken] for name in ("idx", "time", "value"))
                starts = self.timeline.steps.positions(times, self.timeline.tick)
                cells.add(idx.astype(np.int64), starts, values)
            if not first or cells.has_begun.all():
                return cells.finished(min(steps.stop, self.end))
            reach *= 8


class _HeldValues:
    """This gathers one sample's readings into steps, a batch at a time. Times are counted in steps."""

    def __init__(self, steps: slice, neurons: int, rule: str, dtype: np.dtype[np.generic]) -> None:
        self.steps, self.rule = steps, rule
        shape = (steps.stop - steps.start, neurons)
        self.values = np.full(shape, {"mean": 0, "max": -math.inf, "min": math.inf}[rule], dtype)
        self.covered = np.zeros(shape)
        self.has_begun = np.zeros(neurons, bool)
        self.latest_start, self.latest_value = np.full(neurons, np.nan), np.zeros(neurons, dtype)

    def add(self, idx: NDArray[np.int64], starts: Values, values: Values) -> None:
        if not idx.size:
            return
        if (late := starts < self.latest_start[idx]).any():
            raise DataError(f"neuron {idx[late.argmax()]} has readings far out of order; sort them by time")
        self.has_begun[idx[starts <= self.steps.start]] = True
        going = np.flatnonzero(~np.isnan(self.latest_start))
        idx = np.concatenate([going, idx])
        starts = np.concatenate([self.latest_start[going], starts])
        values = np.concatenate([self.latest_value[going], values])
        order = np.lexsort([starts, idx])
        idx, starts, values = idx[order], starts[order], values[order]
        is_last = np.append(idx[1:] != idx[:-1], True)
        self.latest_start[idx[is_last]], self.latest_value[idx[is_last]] = starts[is_last], values[is_last]
        ended = np.flatnonzero(~is_last)
        self._hold(idx[ended], starts[ended], starts[ended + 1], values[ended])

    def finished(self, end: float) -> Values:
        going = np.flatnonzero(~np.isnan(self.latest_start))
        self._hold(going, self.latest_start[going], np.full(len(going), end), self.latest_value[going])
        if self.rule == "mean":
            np.divide(self.values, self.covered, out=self.values, where=self.covered > 0)
        return np.where(self.covered > 0, self.values, np.nan)

    def _hold(self, idx: NDArray[np.int64], starts: Values, stops: Values, values: Values) -> None:
        starts = np.maximum(starts, self.steps.start)
        first = np.floor(starts).astype(np.int64)
        touched = np.where(stops > starts, np.ceil(stops).astype(np.int64) - first, 0)
        reading = np.repeat(np.arange(len(idx)), touched)
        step = np.arange(len(reading)) + (first - touched.cumsum() + touched)[reading]
        overlap = np.minimum(stops[reading], step + 1) - np.maximum(starts[reading], step)
        cells = step - self.steps.start, idx[reading]
        np.add.at(self.covered, cells, overlap)
        with np.errstate(invalid="ignore"):
            RULES[self.rule].at(self.values, cells, values[reading] * (overlap if self.rule == "mean" else 1))
