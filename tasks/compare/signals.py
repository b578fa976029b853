"""This module measures how far apart two signals are: as they are, and after fitting a gain and an offset."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Flattened, Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.arrays.tiling import choose_tiling
from nirflow.storage.model.observables import Events, Grid, Observable
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.parallel.executor import InlineExecutor
from nirflow.storage.views.grid_to_events import grid_of
from nirflow.storage.views.read_grid import as_grid
from nirflow.storage.views.resample_signal import ResampledSignal
from nirflow.tasks.compare.results import WORST, SignalAgreement
from nirflow.tasks.compare.spike_source import end_of, on_steps
from nirflow.tasks.execution.engine import Engine

_CELLS = 2**18


class SignalOverlap(Array):
    """This is `length` steps of a grid as float64, after `skipped` ones. `start` is the first's number on A's clock."""

    def __init__(self, data: Array, start: int, skipped: int, length: int, block: Shape) -> None:
        super().__init__((data.shape[0], length, data.shape[2]), np.float64, block, data.min_read_bytes)
        self.data, self.start, self.skipped = data, start, skipped

    def read_into(self, region: Region, out: Values) -> None:
        steps = slice(region[1].start + self.skipped, region[1].stop + self.skipped)
        out[...] = self.data.read((region[0], steps, region[2])).real


def overlaps(items: tuple[Observable, Observable], steps: Steps, lag: int) -> tuple[SignalOverlap, SignalOverlap]:
    """Return the values of A and of B in the steps of A that B has too, `lag` steps later."""
    (grid_a, first_a), (grid_b, first_b) = (_on_common_steps(item, steps) for item in items)
    a, b, first_b = Flattened(grid_a), Flattened(grid_b), first_b - lag
    start, stop = max(first_a, first_b), min(first_a + a.shape[1], first_b + b.shape[1])
    ends = steps.positions(np.array([end_of(item) for item in items])) - (0, lag)
    if not math.isclose(*ends):  # a step in which only one of them ends would be averaged over two spans
        stop = min(stop, math.floor(ends.min()))
    length, block = max(0, stop - start), tuple(map(max, a.block, b.block))
    return SignalOverlap(a, start, start - first_a, length, block), SignalOverlap(
        b, start, start - first_b, length, block
    )


def _on_common_steps(item: Observable, steps: Steps) -> tuple[Array, int]:
    """Return a signal on the common steps from the first edge that it reaches, and the number of that step."""
    item = replace(item, kind="signal")
    if isinstance(item, Events) and item.are_cells:
        item = grid_of(item, InlineExecutor())
    first = steps.until(seconds(item.t0))
    if steps.edge_at(seconds(item.t0)) is not None:
        return as_grid(item, steps.dt, "mean", False, np.uint32)[0], first
    if isinstance(item, Grid):
        skipped = first * Fraction(repr(steps.dt)) + Fraction(repr(on_steps(item, steps).t0))
        return ResampledSignal(item, Steps(steps.dt, float(skipped)), "mean"), first
    return as_grid(replace(item, t0=steps.start(first - 1)), steps.dt, "mean", False, np.uint32)[0], first - 1


def _sum_region(arrays: tuple[Array, Array], centres: list[float], region: Region) -> tuple[Region, Values, float]:
    """Return for each neuron the count and the sums of a, b, aa, bb, ab and (a - b)², and the largest difference.

    The sums are taken about `centres`, so that a large offset costs no precision.
    """
    a, b = (x.read(region).reshape(-1, region[2].stop - region[2].start) for x in arrays)
    with np.errstate(all="ignore"):
        gap = a - b
        a -= centres[0]
        b -= centres[1]
        if not (finite := np.isfinite(gap)).all():
            a[~finite] = b[~finite] = gap[~finite] = 0
        products = [np.einsum("ij,ij->j", x, y) for x, y in ((a, a), (b, b), (a, b), (gap, gap))]
    return region, np.stack([finite.sum(0), a.sum(0), b.sum(0), *products]), float(max(gap.max(), -gap.min()))


def fit(
    items: tuple[Observable, Observable],
    steps: Steps,
    lag: int | None,
    reach: int,
    engine: Engine,
    done: Callable[[float], None],
) -> SignalAgreement | None:
    """Fit B to A, or return None if no cell is finite in both. The arguments are as for `spikes.match`."""
    a, b = overlaps(items, steps, 0)
    engine.budget.check_fits(4 * max(a.min_read_bytes, b.min_read_bytes), "one source chunk")
    starts = [x.read(tuple(slice(0, min(size, most)) for size, most in zip(x.shape, (1, 4096, 64)))) for x in (a, b)]
    lag = _find_lag(starts[0], starts[1], reach) if lag is None else lag
    a, b = overlaps(items, steps, lag)
    centres = [float(finite.mean()) if (finite := x[np.isfinite(x)]).size else 0.0 for x in starts]
    sums, largest = np.zeros((7, a.shape[2])), 0.0

    def take(result: tuple[Region, Values, float]) -> None:
        nonlocal largest
        region, found, gap = result
        sums[:, region[2]] += found
        largest = max(largest, gap)
        done(math.prod(regions.extent(region)) / math.prod(a.shape[1:]))

    tiling = choose_tiling(a, 8 * _CELLS)
    cost = 36 * math.prod(tiling.block) + 2 * max(a.min_read_bytes, b.min_read_bytes)
    engine.budget.check_fits(cost, "comparing signals")
    engine.each(functools.partial(_sum_region, (a, b), centres), map(tiling.region, range(len(tiling))), take, cost)
    if not sums[0].sum():
        return None
    return replace(_fit_line(sums, centres), lag=lag, largest=largest, not_finite=a.size - int(sums[0].sum()))


def _fit_line(sums: Values, centres: list[float]) -> SignalAgreement:
    """Fit the line that brings B closest to A, so that the error is in A's unit, and no larger than before."""
    count, *totals = sums.sum(axis=1).tolist()
    mean_a, mean_b, _, square_b, product, gap = (total / count for total in totals)
    spread = square_b - mean_b**2
    slope = (product - mean_a * mean_b) / spread if spread > 1e-12 * square_b else 0.0
    shift = mean_a - slope * mean_b
    n, a, b, aa, bb, ab, _ = sums
    left = (aa + slope**2 * bb + shift**2 * n - 2 * slope * ab - 2 * shift * a + 2 * slope * shift * b).clip(0)
    errors = np.sqrt(left / np.maximum(n, 1))
    worst = {int(i): float(errors[i]) for i in np.argsort(-errors, kind="stable")[:WORST] if errors[i] and gap}
    gain = 1 / slope if slope else None
    offset = None if gain is None else centres[1] - gain * (centres[0] + shift)
    return SignalAgreement(math.sqrt(gap), math.sqrt(min(gap, left.sum() / count)), gain, offset, worst)


def _find_lag(a: Values, b: Values, reach: int) -> int:
    """Return the shift with the strongest correlation."""
    length = a.shape[1]

    def strength(lag: int) -> tuple[float, int]:
        x, y = a[:, max(0, -lag) : length - max(0, lag)], b[:, max(0, lag) : length - max(0, -lag)]
        finite = np.isfinite(x) & np.isfinite(y)
        x, y = x[finite], y[finite]
        is_flat = x.size < 2 or not (x.std() and y.std())
        return 0.0 if is_flat else round(abs(float(np.corrcoef(x, y)[0, 1])), 9), -abs(lag)

    reach = min(reach, length // 2)
    return max(range(-reach, reach + 1), key=strength)
