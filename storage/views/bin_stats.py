"""One pass before a grid is written: what will be merged or clipped, and how high the counts go."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB
from nirflow.storage.arrays.regions import Region
from nirflow.storage.arrays.tiling import tile
from nirflow.storage.model.observables import Events
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.views import event_batches
from nirflow.storage.views.events_to_grid import Binned
from nirflow.storage.views.kernels import count_dtype
from nirflow.storage.views.resample_spikes import ResampledSpikes

_RUN = 2**13  # events per entry of `bounds`
_BYTE = 255
_BINS = 2**16  # neurons beyond these share a bin, which only loosens the bound


@dataclass
class Survey:
    events: int = 0
    merged: int = 0
    """Events that share their cell with an earlier one."""
    clipped: int = 0
    most: int = 0
    """The most in one cell."""
    bounds: tuple[int, NDArray[np.float64]] | None = None

    def add(self, other: "Survey") -> None:
        self.events += other.events
        self.merged += other.merged
        self.clipped += other.clipped
        self.most = max(self.most, other.most)


def survey_events(events: Events, dt: float, clip: bool, executor: Executor) -> Survey:
    """Short samples are counted several at a time. A long one is counted window by window."""
    total = Survey(bounds=bounds_of(events, executor))
    binned = Binned(replace(events, bounds=total.bounds, value=None), dt, "sum", clip, "u1")
    work, first = [], 0
    while first < events.n_samples:
        last = max(
            first + 1, int(np.searchsorted(events.starts, events.starts[first] + event_batches.AT_ONCE, "right")) - 1
        )
        length = int(events.starts[first + 1] - events.starts[first])
        work += [(range(first, last), steps) for steps in _windows(length, binned.shape[1])]
        first = last
    executor.each(functools.partial(_count, binned), work, total.add, 2 * binned.min_read_bytes)
    total.clipped -= total.events
    return total


def counts_dtype(events: Events, dt: float, executor: Executor) -> np.dtype[Any]:
    """Gives the least unsigned type that holds every count.

    Only a sample in which one neuron has more events than fit in a byte needs its times read.
    """
    lengths = np.diff(events.starts)
    suspects = [sample for sample in np.flatnonzero(lengths > _BYTE).tolist() if _has_busy_neuron(events, sample)]
    total = Survey()
    if suspects:
        binned = Binned(replace(events, bounds=bounds_of(events, executor)), dt, "sum", True, "u1")
        work = [(range(s, s + 1), steps) for s in suspects for steps in _windows(int(lengths[s]), binned.shape[1])]
        executor.each(functools.partial(_count, binned), work, total.add, 2 * binned.min_read_bytes)
    return count_dtype(total.most)


def _has_busy_neuron(events: Events, sample: int) -> bool:
    totals = np.zeros(min(max(1, int(events.n_neurons)), _BINS), np.int64)
    for group in event_batches.grouped(events, [sample], None):
        idx = event_batches.read(events, group, ["idx"]).columns["idx"]
        totals += np.bincount(idx.astype(np.int64) % len(totals), minlength=len(totals))
    return bool(totals.max() > _BYTE)


def _windows(n_events: int, n_steps: int) -> list[slice]:
    """Cuts a sample's steps into windows that each have about as many events as are read at once."""
    parts = max(1, min(-(-n_events // event_batches.AT_ONCE), n_steps))
    edges = [n_steps * part // parts for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _count(binned: Binned, work: tuple[range, slice]) -> Survey:
    """Gives in `clipped` the entries that are no padding, the first time that it is given a sample."""
    samples, steps = work
    cells, counts = np.empty(0, np.int64), np.empty(0, np.int64)
    for _, found, _ in binned.cells(samples, steps, None):
        if cells.size:
            cells, places = np.unique(np.concatenate([cells, found]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([counts, np.ones_like(found)])).astype(np.int64)
        elif (found[1:] > found[:-1]).all():
            cells, counts = found, np.ones_like(found)
        else:
            cells, counts = np.unique(found, return_counts=True)
    events, listed = int(counts.sum()), 0
    if not binned.clip:
        listed = events
    elif steps.start == 0:
        listed = sum(
            int((s.columns["idx"] != binned.events.no_event).sum())
            for s in event_batches.event_batches(binned.events, samples)
        )
    return Survey(events, events - len(cells), listed, int(counts.max(initial=0)))


def bounds_of(events: Events, executor: Executor) -> tuple[int, NDArray[np.float64]] | None:
    """Gives `Events.bounds`. It reads the times if there are none yet and a sample is too long to read at once."""
    if events.bounds is not None or events.longest <= event_batches.AT_ONCE:
        return events.bounds
    found: list[NDArray[np.float64]] = []
    step = -(-max(events.time.block[0] // 4, event_batches.AT_ONCE) // _RUN) * _RUN
    step = min(step, 8 * event_batches.AT_ONCE)
    parts = (slice(start, min(start + step, events.time.size)) for start in range(0, events.time.size, step))
    executor.each(
        functools.partial(_extremes, events), parts, found.append, 16 * step + 2 * events.time.min_read_bytes + 2 * SLAB
    )
    return _RUN, np.concatenate(found)


def _extremes(events: Events, part: slice) -> NDArray[np.float64]:
    return event_batches.extremes(events.time.read((part,)), _RUN)


def survey_grid(rebinned: ResampledSpikes, executor: Executor, largest: int) -> int:
    """How many cells that are not zero share their new step with an earlier one."""
    if rebinned.steps.dt <= rebinned.tick:
        return 0
    tiling, merged = tile(rebinned, largest, "sample"), list[int]()
    cost = math.prod(tiling.block) + 2 * rebinned.min_read_bytes
    executor.each(functools.partial(_merged, rebinned), map(tiling.region, range(len(tiling))), merged.append, cost)
    return sum(merged)


def _merged(rebinned: ResampledSpikes, region: Region) -> int:
    taken, cells = np.zeros(regions.extent(region), bool), 0
    for values, starts, steps, (samples, _, *neurons) in rebinned.groups(region):
        occupied = values != 0
        cells += int(np.count_nonzero(occupied))
        taken[samples, :, *neurons][:, steps] |= np.logical_or.reduceat(occupied, starts, axis=1)
    return cells - int(np.count_nonzero(taken))
