"""This module finds, in one pass before a grid is written, what will be merged or clipped, and how high counts go."""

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
from nirflow.storage.arrays.tiling import choose_tiling
from nirflow.storage.model.observables import Events
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.views import event_batches
from nirflow.storage.views.events_to_grid import BinnedEvents
from nirflow.storage.views.kernels import count_dtype
from nirflow.storage.views.resample_spikes import ResampledSpikes

_RUN = 2**13  # events per entry of `bounds`
_BYTE = 255
_BINS = 2**16  # neurons beyond these share a bin, which only loosens the bound


@dataclass
class BinStats:
    events: int = 0
    merged: int = 0
    """So many events share their cell with an earlier one."""
    clipped: int = 0
    most: int = 0
    """This is the most events in one cell."""
    bounds: tuple[int, NDArray[np.float64]] | None = None

    def add(self, other: "BinStats") -> None:
        self.events += other.events
        self.merged += other.merged
        self.clipped += other.clipped
        self.most = max(self.most, other.most)


def count_binned_events(events: Events, dt: float, clip: bool, executor: Executor) -> BinStats:
    """Count what binning would do. Short samples are counted several at a time, and a long one window by window."""
    total = BinStats(bounds=bounds_of(events, executor))
    binned = BinnedEvents(replace(events, bounds=total.bounds, value=None), dt, "sum", clip, "u1")
    work, first = [], 0
    while first < events.n_samples:
        fitting = int(np.searchsorted(events.starts, events.starts[first] + event_batches.AT_ONCE, "right")) - 1
        last = max(first + 1, fitting)
        length = int(events.starts[first + 1] - events.starts[first])
        work += [(range(first, last), steps) for steps in _windows(length, binned.shape[1])]
        first = last
    executor.each(functools.partial(_count_window, binned), work, total.add, 2 * binned.min_read_bytes)
    total.clipped -= total.events
    return total


def counts_dtype(events: Events, dt: float, executor: Executor) -> np.dtype[Any]:
    """Return the least unsigned type that holds every count.

    Only a sample in which one neuron has more events than fit in a byte needs its times read.
    """
    lengths = np.diff(events.starts)
    suspects = [sample for sample in np.flatnonzero(lengths > _BYTE).tolist() if _has_busy_neuron(events, sample)]
    total = BinStats()
    if suspects:
        binned = BinnedEvents(replace(events, bounds=bounds_of(events, executor)), dt, "sum", True, "u1")
        work = [(range(s, s + 1), steps) for s in suspects for steps in _windows(int(lengths[s]), binned.shape[1])]
        executor.each(functools.partial(_count_window, binned), work, total.add, 2 * binned.min_read_bytes)
    return count_dtype(total.most)


def _has_busy_neuron(events: Events, sample: int) -> bool:
    totals = np.zeros(min(max(1, int(events.n_neurons)), _BINS), np.int64)
    for group in event_batches.grouped(events, [sample], None):
        idx = event_batches.read(events, group, ["idx"]).columns["idx"]
        totals += np.bincount(idx.astype(np.int64) % len(totals), minlength=len(totals))
    return bool(totals.max() > _BYTE)


def _windows(n_events: int, n_steps: int) -> list[slice]:
    """Cut a sample's steps into windows that each have about as many events as are read at once."""
    parts = max(1, min(-(-n_events // event_batches.AT_ONCE), n_steps))
    edges = [n_steps * part // parts for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _count_window(binned: BinnedEvents, work: tuple[range, slice]) -> BinStats:
    """Count one window. For a sample's first, `clipped` is the number of all its entries that are no padding."""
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
        for batch in event_batches.event_batches(binned.events, samples):
            listed += int((batch.columns["idx"] != binned.events.no_event).sum())
    return BinStats(events, events - len(cells), listed, int(counts.max(initial=0)))


def bounds_of(events: Events, executor: Executor) -> tuple[int, NDArray[np.float64]] | None:
    """Return `Events.bounds`. Read the times if there are none yet and a sample is too long to read at once."""
    if events.bounds is not None or events.longest <= event_batches.AT_ONCE:
        return events.bounds
    found: list[NDArray[np.float64]] = []
    step = -(-max(events.time.block[0] // 4, event_batches.AT_ONCE) // _RUN) * _RUN
    step = min(step, 8 * event_batches.AT_ONCE)
    parts = (slice(start, min(start + step, events.time.size)) for start in range(0, events.time.size, step))
    cost = 16 * step + 2 * events.time.min_read_bytes + 2 * SLAB
    executor.each(functools.partial(_extremes, events), parts, found.append, cost)
    return _RUN, np.concatenate(found)


def _extremes(events: Events, part: slice) -> NDArray[np.float64]:
    return event_batches.extremes(events.time.read((part,)), _RUN)


def count_merged_cells(resampled: ResampledSpikes, executor: Executor, largest: int) -> int:
    """Count the cells that are not zero and share their new step with an earlier one."""
    if resampled.steps.dt <= resampled.tick:
        return 0
    tiling, merged = choose_tiling(resampled, largest, "sample"), list[int]()
    cost = math.prod(tiling.block) + 2 * resampled.min_read_bytes
    blocks = map(tiling.region, range(len(tiling)))
    executor.each(functools.partial(_count_merged, resampled), blocks, merged.append, cost)
    return sum(merged)


def _count_merged(resampled: ResampledSpikes, region: Region) -> int:
    taken, cells = np.zeros(regions.extent(region), bool), 0
    for values, starts, steps, (samples, _, *neurons) in resampled.groups(region):
        occupied = values != 0
        cells += int(np.count_nonzero(occupied))
        taken[samples, :, *neurons][:, steps] |= np.logical_or.reduceat(occupied, starts, axis=1)
    return cells - int(np.count_nonzero(taken))
