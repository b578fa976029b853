"""How far two signals, such as voltages, are apart: as they are, and after fitting a gain and an offset."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Flattened, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.arrays.tiling import tile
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


class Overlap(Array):
    """The steps of A that B has too, `lag` steps later, as float64: A's values, or with `is_b` B's."""

    def __init__(self, items: tuple[Observable, Observable], steps: Steps, lag: int, is_b: bool) -> None:
        grids = [_averaged(item, steps) for item in items]
        origins = [first - shift for (_, first), shift in zip(grids, (0, lag))]
        self.start = max(origins)
        stop = min(origin + grid.shape[1] for origin, (grid, _) in zip(origins, grids))
        ends = steps.positions(np.array([end_of(item) for item in items])) - (0, lag)
        if not math.isclose(*ends):  # a step in which only one of them ends would be averaged over two spans
            stop = min(stop, math.floor(ends.min()))
        length = max(0, stop - self.start)
        self.data, self.skipped = Flattened(grids[is_b][0]), self.start - origins[is_b]
        block = tuple(map(max, *(Flattened(grid).block for grid, _ in grids)))
        super().__init__((self.data.shape[0], length, self.data.shape[2]), np.float64, block, self.data.min_read_bytes)

    def read_into(self, region: Region, out: Values) -> None:
        steps = slice(region[1].start + self.skipped, region[1].stop + self.skipped)
        out[...] = self.data.read((region[0], steps, region[2])).real


def _averaged(item: Observable, steps: Steps) -> tuple[Array, int]:
    """Gives a signal on the common steps from the first edge that it reaches, and the number of that step."""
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


@dataclass(frozen=True)
class _Summer:
    """Sums are taken about `centres`, so that a large offset costs no precision."""

    a: Array
    b: Array
    centres: tuple[float, float]

    def __call__(self, region: Region) -> tuple[Region, Values, float]:
        """For each neuron the count and the sums of a, b, aa, bb, ab and (a - b)², and the largest difference."""
        a, b = (x.read(region).reshape(-1, region[2].stop - region[2].start) for x in (self.a, self.b))
        with np.errstate(all="ignore"):
            gap = a - b
            a -= self.centres[0]
            b -= self.centres[1]
            if not (real := np.isfinite(gap)).all():
                a[~real] = b[~real] = gap[~real] = 0
            products = [np.einsum("ij,ij->j", x, y) for x, y in ((a, a), (b, b), (a, b), (gap, gap))]
        return region, np.stack([real.sum(0), a.sum(0), b.sum(0), *products]), float(max(gap.max(), -gap.min()))


def fit(
    items: tuple[Observable, Observable],
    steps: Steps,
    lag: int | None,
    reach: int,
    engine: Engine,
    done: Callable[[float], None],
) -> SignalAgreement | None:
    """None if no cell is finite in both. The arguments are as for `spikes.match`."""
    a, b = (Overlap(items, steps, 0, is_b) for is_b in (False, True))
    engine.budget.check_fits(4 * max(a.min_read_bytes, b.min_read_bytes), "one source chunk")
    starts = [x.read(tuple(slice(0, min(size, most)) for size, most in zip(x.shape, (1, 4096, 64)))) for x in (a, b)]
    lag = _found_lag(starts[0], starts[1], reach) if lag is None else lag
    a, b = (Overlap(items, steps, lag, is_b) for is_b in (False, True))
    centres = [float(finite.mean()) if (finite := x[np.isfinite(x)]).size else 0.0 for x in starts]
    sums, largest = np.zeros((7, a.shape[2])), [0.0]

    def take(result: tuple[Region, Values, float]) -> None:
        region, found, gap = result
        sums[:, region[2]] += found
        largest[0] = max(largest[0], gap)
        done(math.prod(regions.extent(region)) / math.prod(a.shape[1:]))

    tiling = tile(a, 8 * _CELLS)
    cost = 36 * math.prod(tiling.block) + 2 * max(a.min_read_bytes, b.min_read_bytes)
    engine.budget.check_fits(cost, "comparing signals")
    engine.each(_Summer(a, b, (centres[0], centres[1])), map(tiling.region, range(len(tiling))), take, cost)
    if not sums[0].sum():
        return None
    return replace(_fitted(sums, centres), lag=lag, largest=largest[0], not_finite=a.size - int(sums[0].sum()))


def _fitted(sums: Values, centres: list[float]) -> SignalAgreement:
    """The line is the one that brings B closest to A, so the error is in A's unit, and no larger than before."""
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


def _found_lag(a: Values, b: Values, reach: int) -> int:
    """The shift with the strongest correlation."""
    length = a.shape[1]

    def strength(lag: int) -> tuple[float, int]:
        x, y = a[:, max(0, -lag) : length - max(0, lag)], b[:, max(0, lag) : length - max(0, -lag)]
        x, y = x[real := np.isfinite(x) & np.isfinite(y)], y[real]
        is_flat = x.size < 2 or not (x.std() and y.std())
        return 0.0 if is_flat else round(abs(float(np.corrcoef(x, y)[0, 1])), 9), -abs(lag)

    reach = min(reach, length // 2)
    return max(range(-reach, reach + 1), key=strength)
