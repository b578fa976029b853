"""This module reads one observable's spikes on the steps that it shares with another."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import cast

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Flattened, Values
from nirflow.storage.errors import DataError, naming
from nirflow.storage.model.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.views import event_batches
from nirflow.storage.views.events_to_grid import Timeline
from nirflow.storage.views.grid_to_events import occupied
from nirflow.storage.views.infer_kind import are_counts, kind_of, pulses_to_counts, values_are_counts
from nirflow.storage.views.resample_spikes import own_steps

Spikes = tuple[NDArray[np.int64], Values, NDArray[np.int64]]
"""These give each spike's sample, counted from the first that was asked for, its neuron and its step."""


def end_of(item: Observable) -> float:
    return float(own_steps(item).start(item.n_steps)) if isinstance(item, Grid) else seconds(item.t_max)


def on_steps(grid: Grid, steps: Steps) -> Steps:
    """Return the common steps with their `t0` counted from a grid's own start, which is no earlier.

    Subtracting the two starts would round, and could so put every cell just under its edge.
    """
    own = own_steps(grid)
    for unit in (own.dt, steps.dt):
        if (late := Steps(unit, steps.t0).edge_at(own.t0)) is not None:
            return Steps(steps.dt, float(-late * Fraction(repr(unit))))
    return Steps(steps.dt, float(Fraction(repr(steps.t0)) - Fraction(repr(own.t0))))


class SpikeSource:
    """A SpikeSource reads an observable as spikes, whatever that says of itself. `name` is for errors."""

    def __init__(self, item: Observable, steps: Steps, name: str) -> None:
        self.item, self.name = item, name
        with naming(name):
            if isinstance(item, Grid):
                self.steps, self.tick = on_steps(item, steps), own_steps(item).dt
                self.n_steps = self.steps.until_tick(item.n_steps, self.tick)
                self.first = int(self.steps.of(np.zeros(1, np.int64), self.tick)[0])
                self.is_borrowed = kind_of(item) != "spikes"
                """This says whether only the other recording says that these are spikes."""
                stated = replace(item, kind="spikes") if self.is_borrowed else item
                self.item = grid = cast(Grid, pulses_to_counts(stated))
                self.are_counts = are_counts(grid)
            else:
                self.item = item = cast("Events | PaddedEvents", pulses_to_counts(item))
                self.timeline = Timeline(replace(item, t0=steps.t0), steps.dt)
                self.first, self.n_steps = int(steps.of(np.array([seconds(item.t0)]))[0]), self.timeline.count
                self.are_counts = item.value is None or values_are_counts(item.value)
        self.min_read_bytes = max(column.min_read_bytes for column in item.columns.values())
        self.samples_per_read = 1 if isinstance(item, Events) else next(iter(item.columns.values())).block[0]

    def covers(self, steps: Values) -> NDArray[np.bool_]:
        return (steps >= self.first) & (steps < self.n_steps)

    def weights(self) -> NDArray[np.int64]:
        """Estimate how much work each sample is, in events."""
        item = self.item
        if isinstance(item, Events):
            return np.diff(item.starts)
        each = item.n_steps * item.n_neurons // 16 if isinstance(item, Grid) else item.idx.shape[1]
        return np.full(item.n_samples, each)

    def spikes(self, samples: range) -> Iterator[Spikes]:
        """Yield the spikes of some samples in any order, a bounded number at a time."""
        with naming(self.name):
            if isinstance(self.item, Grid):
                yield from self._grid_spikes(self.item, samples)
                return
            for batch in event_batches.event_batches(self.item, samples):
                steps, keep = self.timeline.locate(batch, clip=False)
                rows, neurons = batch.rows(), batch.columns["idx"]
                if (values := batch.columns.get("value")) is not None:
                    values = np.where(True if keep is None else keep, values, 0)
                    yield from self._repeat_events((rows, neurons, steps), values)
                else:
                    yield (rows, neurons, steps) if keep is None else (rows[keep], neurons[keep], steps[keep])

    def _repeat_events(self, events: Spikes, values: Values) -> Iterator[Spikes]:
        """Turn an event with a value into as many spikes as a cell with that value is."""
        counts = values.real.astype(np.int64) if self.are_counts else (values != 0).astype(np.int64)
        for part in np.array_split(np.arange(len(counts)), max(1, math.ceil(counts.sum() / event_batches.AT_ONCE))):
            taken = part.repeat(counts[part])
            if taken.size:
                yield events[0][taken], events[1][taken], events[2][taken]

    def _grid_spikes(self, grid: Grid, samples: range) -> Iterator[Spikes]:
        data = Flattened(grid.data)
        for box, within in data.slabs((slice(samples.start, samples.stop), *regions.whole(data.shape[1:]))):
            values = data.read(box).reshape(-1)
            steps = self.steps.of(np.arange(box[1].start, box[1].stop), self.tick)
            _, length, width = regions.extent(box)
            # Dense activity is taken in smaller bites, so that counts cannot swell it past the bound.
            total = np.count_nonzero(values) if values.dtype.kind == "b" else self._counts(values[values != 0]).sum()
            size = -(-len(values) // max(1, math.ceil(total / event_batches.AT_ONCE)))
            for start in range(0, len(values), size):
                cells, heights = occupied(values[start : start + size])
                cells = start + (cells if heights is None else cells.repeat(self._counts(heights)))
                lines = cells // width
                rows = lines // length
                yield rows + within[0].start, cells - lines * width + box[2].start, steps[lines - rows * length]

    def _counts(self, heights: Values) -> NDArray[np.int64]:
        """Return the spikes in each cell. A cell that is no count is one spike, as it is one event for `events`."""
        if self.is_borrowed and (heights.real < 0).any():
            raise DataError("it has negative values, and the other has spikes; --spikes or --signal says what they are")
        return heights.real.astype(np.int64) if self.are_counts else np.ones(len(heights), np.int64)
