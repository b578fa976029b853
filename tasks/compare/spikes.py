"""This module matches two observables' spikes, neuron by neuron, in time that grows with their number."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.errors import DataError
from nirflow.storage.limits import MIB
from nirflow.storage.views.event_batches import AT_ONCE
from nirflow.tasks.compare.external_sort import SortedKeys, cut_points
from nirflow.tasks.compare.matching import Keys, partners
from nirflow.tasks.compare.results import WORST, Divergence, SpikeAgreement, SpikeCounts
from nirflow.tasks.compare.spike_source import SpikeSource
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.execution.memory import HeapTrimmer

_SPIKES_FOR_LAG = 30_000  # a lag is found from this many spikes of A
_LAG_SIGMAS = 4  # a lag has to beat none by this many standard deviations
_BYTES_PER_KEY = 96  # a key takes this much at the peak of matching

_Unmatched = tuple[int, int, int, str]
"""This gives the step, sample and neuron of an unmatched spike, and which recording has it."""


class _MatchCounts(NamedTuple):
    by_neuron: NDArray[np.int64]
    """Its rows count the spikes that are matched, missing and extra."""
    first: _Unmatched | None
    n_samples: int
    outside: list[int]
    """These count the spikes of A and of B that lie outside the other recording."""


@dataclass(frozen=True)
class Matcher:
    """A Matcher makes each spike one integer key: its sample, neuron and step, spaced so that no two neurons meet."""

    a: SpikeSource
    b: SpikeSource
    tolerance: int
    lag: int
    margin: int
    most: int
    """A task may hold this many keys of each recording."""
    may_share: bool = False
    """This says whether a task may use a second thread."""

    @property
    def neurons(self) -> int:
        return max(1, int(self.a.item.n_neurons), int(self.b.item.n_neurons))

    @property
    def stride(self) -> int:
        return max(self.a.n_steps, self.b.n_steps) + 2 * self.margin + 1

    def units(self) -> Iterator[range]:
        ends = np.append(0, (self.a.weights() + self.b.weights() + 1).cumsum())
        band, fitting = max(self.a.samples_per_read, self.b.samples_per_read), 2**61 // (self.neurons * self.stride)
        if not fitting:
            raise DataError(f"{self.neurons:,} neurons of {self.stride:,} steps are too many; give a longer --step")
        start = 0
        while start < len(ends) - 1:
            stop = int(ends.searchsorted(ends[start] + max(AT_ONCE, self.neurons)))
            stop = min(-(-stop // band) * band, len(ends) - 1, start + fitting)
            yield range(start, stop)
            start = stop

    def ranges(self, samples: range) -> Iterator[tuple[Keys, Keys, int]]:
        """Yield the sorted keys of A up to some key, those of B up to the tolerance past that, and that key."""
        end = len(samples) * self.neurons * self.stride
        dtype = np.dtype(np.int32 if end + 2 * self.margin < 2**30 else np.int64)
        with ExitStack() as stack:
            keys = self._keys(self.a, samples, 0, dtype), self._keys(self.b, samples, self.lag, dtype)
            sort = functools.partial(SortedKeys, dtype=dtype, most=self.most, stack=stack)
            # One long sample is one task, which would leave other cores idle.
            helper = stack.enter_context(ThreadPoolExecutor(1)) if len(samples) == 1 and self.may_share else None
            later = helper.submit(sort, keys[1]) if helper else None
            a, b = sort(keys[0]), later.result() if later else sort(keys[1])

            def between(start: int, stop: int) -> tuple[Keys, Keys, int]:
                return a.between(start, stop), b.between(start + self.tolerance, stop + self.tolerance), stop

            bounds = list(itertools.pairwise([-self.margin - 1, *cut_points(a, b, self.most), end + self.margin]))
            ready = between(*bounds[0])
            for bound in bounds[1:]:
                ahead = helper.submit(between, *bound) if helper else None
                yield ready
                ready = ahead.result() if ahead else between(*bound)
            yield ready

    def _keys(self, side: SpikeSource, samples: range, lag: int, dtype: np.dtype[Any]) -> Iterator[Keys]:
        heap = HeapTrimmer(slack=8 * MIB)  # one long sample is one task, and the engine tidies only between tasks
        for rows, neurons, steps in side.spikes(samples):
            heap.check()
            keys = rows.astype(dtype)
            keys *= self.neurons
            keys += neurons.astype(dtype)
            keys *= self.stride
            keys += steps.astype(dtype)
            keys += self.margin - lag
            yield keys

    def count(self, samples: range) -> _MatchCounts:
        outside = [0, 0]
        counts, firsts, carried = np.zeros((3, self.neurons), np.int64), list[_Unmatched](), None
        for a, b, stop in self.ranges(samples):
            b = b if carried is None else np.concatenate([carried, b])
            matched, taken = partners(a, b, self.tolerance)
            free = np.ones(len(b), bool)
            free[taken] = False
            b = b[free]
            settled = np.count_nonzero(b < np.int64(stop - self.tolerance))
            carried = b[settled:]  # the next range of A may still reach these
            missing, only_a = self._split(a[~matched], self.b, 0, self.lag)
            extra, only_b = self._split(b[:settled], self.a, self.lag, 0)
            outside = [outside[0] + len(only_a), outside[1] + len(only_b)]
            for row, (keys, which) in enumerate([(a[matched], ""), (missing, "A"), (extra, "B")]):
                lines = keys // self.stride
                counts[row] += np.bincount(lines - lines // self.neurons * self.neurons, minlength=self.neurons)
                if which and len(keys):
                    steps = keys - lines * self.stride
                    at = steps.argmin()
                    sample, neuron = divmod(int(lines[at]), self.neurons)
                    firsts.append((int(steps[at]) - self.margin, samples[sample], neuron, which))
        return _MatchCounts(counts, min(firsts, default=None), len(samples), outside)

    def _split(self, keys: Keys, other: SpikeSource, own_lag: int, other_lag: int) -> tuple[Keys, Keys]:
        """Separate unmatched spikes from those whose partner the lag puts outside the other recording.

        A recording that is simply shorter lacks its spikes, and so do two that the lag leaves no time in common.
        """
        common = range(max(self.a.first, self.b.first - self.lag), min(self.a.n_steps, self.b.n_steps - self.lag))
        if not (self.lag and common):
            return keys, keys[:0]
        steps = keys % self.stride - self.margin
        is_outside = other.covers(steps + own_lag) & ~other.covers(steps + other_lag)
        return keys[~is_outside], keys[is_outside]

    def find_lag(self, reach: int) -> int:
        """Return the shift that matches most of the first spikes, or 0 unless that beats it by more than chance.

        An exact match counts twice, because within the tolerance several shifts match about as many.
        """
        lags, tolerances = range(-reach, reach + 1), {self.tolerance, 0}
        scores, left = np.zeros(len(lags), np.int64), _SPIKES_FOR_LAG
        for a, b, _ in itertools.chain.from_iterable(map(self.ranges, self.units())):
            a = a[:left]
            if len(a):
                b = b[: b.searchsorted(a[-1] + self.margin, "right")]
                scores += [sum(len(partners(a + lag, b, within)[1]) for within in tolerances) for lag in lags]
            left -= len(a)
            if not left:
                break
        best = max(lags, key=lambda lag: (scores[lag + reach], -abs(lag)))
        unmatched = (_SPIKES_FOR_LAG - left) * len(tolerances) - scores[best + reach]
        chance = math.sqrt(min(max(scores[reach], np.median(scores)), unmatched))
        return best if scores[best + reach] - scores[reach] > _LAG_SIGMAS * chance else 0


def match(
    sides: tuple[SpikeSource, SpikeSource],
    tolerance: int,
    lag: int | None,
    reach: int,
    engine: Engine,
    done: Callable[[int], None],
) -> SpikeAgreement:
    """Match the spikes of two sources.

    With no `lag`, one within `reach` steps is found; `done` hears of finished samples.
    """
    most = min(max(AT_ONCE // 2, engine.largest_block // 32), 2**20)
    matcher = Matcher(*sides, tolerance, 0, tolerance + (reach if lag is None else abs(lag)), most)
    cost = _BYTES_PER_KEY * most + 48 * AT_ONCE + 2 * max(side.min_read_bytes for side in sides) + 48 * matcher.neurons
    engine.budget.check_fits(cost, f"comparing {sides[0].name}")
    if sides[0].item.n_samples < engine.budget.workers and 2 * cost * sides[0].item.n_samples <= engine.budget.room:
        matcher = replace(matcher, may_share=True)
    matcher = replace(matcher, lag=matcher.find_lag(reach) if lag is None else lag)
    counts, firsts, outside = np.zeros((3, matcher.neurons), np.int64), list[_Unmatched](), np.zeros(2, np.int64)

    def take(result: _MatchCounts) -> None:
        np.add(counts, result.by_neuron, out=counts)
        np.add(outside, result.outside, out=outside)
        if result.first:
            firsts[:] = [min([*firsts, result.first])]
        done(result.n_samples)

    engine.each(functools.partial(Matcher.count, matcher), matcher.units(), take, cost)
    wrong = counts[1] + counts[2]
    worst = [int(neuron) for neuron in np.argsort(-wrong, kind="stable")[:WORST] if wrong[neuron]]
    first = next((Divergence(sample, neuron, step, which) for step, sample, neuron, which in firsts), None)
    total, by_neuron = SpikeCounts(*counts.sum(1).tolist()), {n: SpikeCounts(*counts[:, n].tolist()) for n in worst}
    return SpikeAgreement(total, matcher.lag, by_neuron, first, (int(outside[0]), int(outside[1])))
