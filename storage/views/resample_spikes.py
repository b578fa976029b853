"""This module gives a grid another dt. Each of its cells counts as an event at the start of its step."""

import math
from collections.abc import Iterator

import numpy as np

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.observables import Grid
from nirflow.storage.model.time import MOST_STEPS, Steps, seconds
from nirflow.storage.views.kernels import RULES, count_dtype, largest_count, reduced_dtype


def own_steps(grid: Grid) -> Steps:
    try:
        return Steps(seconds(grid.dt), seconds(grid.t0))
    except UsageError as error:
        raise DataError(error.cause) from None


def count_steps(grid: Grid, steps: Steps) -> int:
    """Return how many of these steps it takes to cover a grid. Their `t0` counts from its start."""
    count = steps.until_tick(grid.n_steps, own_steps(grid).dt)
    if count > MOST_STEPS:
        raise UsageError(f"dt {steps.dt} s would make more than {MOST_STEPS:,} steps")
    return max(0, count)


class ResampledSpikes(Array):
    def __init__(self, grid: Grid, dt: float, rule: str) -> None:
        self.data, self.rule, self.steps, self.tick = grid.data, rule, Steps(dt), own_steps(grid).dt
        count = count_steps(grid, self.steps)
        dtype = reduced_dtype(self.data.dtype, rule)
        if rule == "sum" and self.data.dtype.kind in "bu" and self.data.dtype.itemsize < 4:
            dtype = count_dtype(largest_count(self.data.dtype) * min(grid.n_steps, self.steps.first_tick(1, self.tick)))
        samples, length, *neurons = self.data.block
        block = (samples, max(1, math.ceil(length * self.tick / dt)), *neurons)
        super().__init__((grid.n_samples, count, *grid.neuron_shape), dtype, block, self.data.min_read_bytes + 2**22)

    def groups(self, region: Region) -> Iterator[tuple[Values, Values, Values, Region]]:
        """Yield the original's cells that fall in `region`, slab by slab: their values, where along time each new
        step's group starts, those steps within `region`, and the slab's place in all these cells."""
        start = min(self.steps.first_tick(region[1].start, self.tick), self.data.shape[1])
        stop = min(self.steps.first_tick(region[1].stop, self.tick), self.data.shape[1])
        for box, within in self.data.slabs((region[0], slice(start, stop), *region[2:])):
            steps = self.steps.of(np.arange(box[1].start, box[1].stop), self.tick) - region[1].start
            starts = np.flatnonzero(np.diff(steps, prepend=-1))
            yield self.data.read(box), starts, steps[starts], within

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = 0
        combine, origin = RULES[self.rule], self.steps.first_tick(region[1].start, self.tick)
        sizes = np.zeros(out.shape[1], np.int64)
        for values, starts, steps, (samples, along, *neurons) in self.groups(region):
            target = out[samples, :, *neurons]
            with np.errstate(invalid="ignore"):
                reduced = combine.reduceat(values, starts, axis=1, dtype=self.dtype)
                if origin + along.start > self.steps.first_tick(region[1].start + int(steps[0]), self.tick):
                    reduced[:, 0] = combine(target[:, steps[0]], reduced[:, 0])  # an earlier slab began this step
            target[:, steps] = reduced
            if not any(part.start for part in (samples, *neurons)):
                sizes[steps] += np.diff(starts, append=values.shape[1])
        if self.rule == "mean":
            out /= np.maximum(sizes, 1).reshape(-1, *(1,) * (out.ndim - 2)).astype(out.dtype)
