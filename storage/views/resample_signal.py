"""This module gives a signal's grid another dt. Each of its cells lasts for the whole of its step."""

import math

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.model.observables import Grid
from nirflow.storage.model.time import Steps
from nirflow.storage.views.kernels import RULES, reduced_dtype
from nirflow.storage.views.resample_spikes import count_steps, own_steps


class ResampledSignal(Array):
    """Each new step has the mean of the cells that it overlaps, weighted by the overlap, or their max or min.

    `steps.t0` counts from the grid's own start.
    """

    def __init__(self, grid: Grid, steps: Steps, rule: str) -> None:
        self.data, self.rule, self.steps, self.tick = grid.data, rule, steps, own_steps(grid).dt
        samples, length, *neurons = self.data.block
        block = (samples, min(length, math.ceil(length * self.tick / steps.dt)), *neurons)
        shape = (grid.n_samples, count_steps(grid, steps), *grid.neuron_shape)
        min_read_bytes = self.data.min_read_bytes + 8 * max(SLAB, self.data.min_read_bytes)
        super().__init__(shape, reduced_dtype(self.data.dtype, rule), block, min_read_bytes)

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.slabs(region):
            with np.errstate(invalid="ignore"):
                out[within] = self._reduced(box)

    def _reduced(self, region: Region) -> Values:
        """Compute a region. Positions along time are counted in the grid's own steps here."""
        edges = self.steps.in_ticks(np.arange(region[1].start, region[1].stop + 1), self.tick)
        edges = edges.clip(0, self.data.shape[1])
        lengths, combine = np.diff(edges), RULES[self.rule]
        units = np.minimum(lengths, 1)  # so that a value that is held has the weight 1, and stays exact
        dtype = np.result_type(self.dtype, np.float64) if self.rule == "mean" else self.dtype
        out = np.zeros([part.stop - part.start for part in region], dtype)
        source = (region[0], slice(math.floor(edges[0]), math.ceil(edges[-1])), *region[2:])
        for box, (samples, _, *neurons) in self.data.slabs(source):
            cuts = _cuts(edges, box[1])
            steps = np.searchsorted(edges, cuts[:-1], "right") - 1
            pieces = self.data.read(box)[:, cuts[:-1].astype(np.int64) - box[1].start].astype(dtype, copy=False)
            if self.rule == "mean":
                pieces *= self._along_time(np.diff(cuts) / units[steps])
            reduced = combine.reduceat(pieces, np.flatnonzero(np.diff(steps, prepend=-1)), axis=1)
            target = out[samples, steps[0] : steps[-1] + 1, *neurons]
            if cuts[0] > edges[steps[0]]:  # an earlier slab began this step
                reduced[:, 0] = combine(target[:, 0], reduced[:, 0])
            target[...] = reduced
        return out / self._along_time(lengths / units) if self.rule == "mean" else out

    def _along_time(self, factors: Values) -> Values:
        return factors.reshape(-1, *(1,) * (self.ndim - 2))


def _cuts(edges: NDArray[np.float64], own: slice) -> NDArray[np.float64]:
    """Return the ends of the pieces into which the edges of both sorts of steps cut the time that both cover."""
    start, stop = max(edges[0], own.start), min(edges[-1], own.stop)
    inner = edges[slice(*edges.searchsorted([start, stop]))]
    return np.union1d(inner, np.arange(own.start, own.stop + 1).clip(start, stop))
