"""One observable's spikes on the steps that it shares with another."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nirflow.storage import regions
from nirflow.storage.array import Flattened, Values
from nirflow.storage.errors import naming
from nirflow.storage.observables import Events, Grid, Observable
from nirflow.storage.timing import spans
from nirflow.storage.timing.binned import Timeline
from nirflow.storage.timing.rebinned import own_steps
from nirflow.storage.timing.sparse import occupied
from nirflow.storage.timing.steps import Steps

Spikes = tuple[NDArray[np.int64], Values, NDArray[np.int64]]
"""Each one's sample, counted from the first that was asked for, its neuron and its step."""

_MOST_IN_A_CELL = 256


class Side:
    """`name` is for errors."""

    def __init__(self, item: Observable, steps: Steps, name: str) -> None:
        self.item, self.name = item, name
        with naming(name):
            if isinstance(item, Grid):
                own = own_steps(item)
                self.steps, self.tick = Steps(steps.dt, steps.t0 - own.t0), own.dt
                self.n_steps = self.steps.until_tick(item.n_steps, own.dt)
            else:
                self.timeline = Timeline(replace(item, t0=steps.t0), steps.dt)
                self.n_steps = self.timeline.count
        self.atom = max(column.atom for column in item.columns.values())
        self.band = 1 if isinstance(item, Events) else next(iter(item.columns.values())).block[0]
        """Samples that are best read together."""

    def weights(self) -> NDArray[np.int64]:
        """About how much work each sample is, in events."""
        item = self.item
        if isinstance(item, Events):
            return np.diff(item.starts)
        return np.full(
            item.n_samples, item.n_steps * item.n_neurons // 16 if isinstance(item, Grid) else item.idx.shape[1]
        )

    def spikes(self, samples: range) -> Iterator[Spikes]:
        """In any order, a bounded number at a time."""
        with naming(self.name):
            if isinstance(self.item, Grid):
                yield from self._cells(self.item, samples)
                return
            for stretch in spans.stretches(self.item, samples):
                steps, keep = self.timeline.locate(stretch, clip=False)
                rows, neurons = stretch.rows(), stretch.columns["idx"]
                yield (rows, neurons, steps) if keep is None else (rows[keep], neurons[keep], steps[keep])

    def _cells(self, grid: Grid, samples: range) -> Iterator[Spikes]:
        data = Flattened(grid.data)
        for box, within in data.slabs((slice(samples.start, samples.stop), *regions.whole(data.shape[1:]))):
            values = data.read(box).reshape(-1)
            steps = self.steps.of(np.arange(box[1].start, box[1].stop), self.tick)
            _, length, width = regions.extent(box)
            # Dense activity is taken in smaller bites, so that counts cannot swell it past the bound.
            total = np.count_nonzero(values) if values.dtype.kind == "b" else self._counts(values[values != 0]).sum()
            bite = -(-len(values) // max(1, math.ceil(total / spans.AT_ONCE)))
            for start in range(0, len(values), bite):
                cells, heights = occupied(values[start : start + bite])
                cells = start + (cells if heights is None else cells.repeat(self._counts(heights)))
                lines = cells // width
                rows = lines // length
                yield rows + within[0].start, cells - lines * width + box[2].start, steps[lines - rows * length]

    def _counts(self, heights: Values) -> NDArray[np.int64]:
        """A small whole number is a count, and so is such a multiple of 1/dt. Any other height is one spike."""
        real = heights.real.astype(np.float64)
        counts = np.ones(len(real), np.int64)
        most = _MOST_IN_A_CELL if heights.dtype.kind == "f" else 2**16
        for scaled in (real * self.tick, real):
            whole = np.rint(scaled)
            with np.errstate(invalid="ignore"):
                fits = (whole >= 1) & (whole < most) & (np.abs(scaled - whole) <= 1e-5 * whole)
            counts[fits] = whole[fits]
        return counts
