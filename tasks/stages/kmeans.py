"""This module holds the stage `kmeans`."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import UsageError
from nirflow.tasks.stages.base import ArrayStage, Scan
from nirflow.tasks.stages.numbers import flat_floats, form_of, nearest_in

_GROUPS = 2048
_Points = tuple[Values, Values]
"""These are distinct values in order, and how many values each stands for."""


@dataclass(frozen=True, kw_only=True)
class KMeans(ArrayStage):
    """Replaces each value by the nearest of `levels` that suit the array. `zero` keeps one level for zeros."""

    name = "kmeans"
    lossy = True
    levels: int = 6
    zero: bool = False

    def __post_init__(self) -> None:
        if not 1 + self.zero <= self.levels <= 256:
            raise UsageError(f"kmeans takes {1 + self.zero} to 256 levels, found {self.levels}")

    def gather(self, scan: Scan) -> Values:
        held: list[_Points] = []

        def take(points: _Points) -> None:
            held.append(points)
            if len(held) == 64:
                held[:] = [_group_points(_merge_points(held), 8 * _GROUPS)]

        scan(functools.partial(_summarise, self.zero), take)
        levels = _best_levels(_merge_points(held), self.levels - self.zero)
        return np.unique(np.append(levels, 0.0)) if self.zero or not levels.size else levels

    def forward(self, data: Any) -> tuple[Values, Any]:
        values, levels = flat_floats(data), nearest_in(self.gathered(data), np.asarray(data).dtype)
        levels = levels[np.unique(levels.astype(np.float64), return_index=True)[1]]
        wide = levels.astype(np.float64)
        edges = (wide[:-1] / 2 + wide[1:] / 2).astype(values.dtype)
        edges = np.minimum(edges, np.nextafter(wide[1:].astype(values.dtype), -np.inf))  # a level is its own nearest
        if len(edges) > 24:
            codes = np.searchsorted(edges, values).astype(np.uint8)
        else:
            codes = np.zeros(values.size, np.uint8)
            for edge in edges:
                codes += (values > edge).view(np.uint8)
        return codes, form_of(data) | {"levels": levels}

    def backward(self, data: Any, metadata: Any) -> Values:
        levels = np.asarray(metadata["levels"], dtypes.from_json(metadata["dtype"]))
        return np.asarray(levels.take(data)).reshape(metadata["shape"])


def _power_of_two(size: float) -> float:
    """Return a scale such that dividing by it keeps sums and squares from overflowing, and changes no digit."""
    return math.ldexp(0.5, math.frexp(size)[1])


def _summarise(without_zeros: bool, data: Values) -> _Points:
    values = flat_floats(data)
    values = np.sort(values[values != 0] if without_zeros else values)
    return _group_points((values, None), _GROUPS)


def _merge_points(parts: list[_Points]) -> _Points:
    values, places = np.unique(np.concatenate([values for values, _ in parts]), return_inverse=True)
    return values, np.bincount(places, np.concatenate([weights for _, weights in parts]), len(values))


def _group_points(points: tuple[Values, Values | None], count: int) -> _Points:
    """Reduce sorted values to their distinct ones or, if those are too many, to the means of about `count` groups.

    Half the groups are equally full and half equally wide, so that both a dense middle and far outliers show.
    """
    values, weights = points
    changes = values[1:] != values[:-1]
    if np.count_nonzero(changes) < count:
        starts = np.append(0, np.flatnonzero(changes) + 1)[: len(values)]
        sizes = np.diff(starts, append=len(values)) if weights is None else np.add.reduceat(weights, starts)
        return values[starts].astype(np.float64), sizes.astype(np.float64)
    shares = np.linspace(0, 1, count // 2, endpoint=False)
    if weights is None:
        full = (shares * len(values)).astype(int)
    else:
        full = np.searchsorted(weights.cumsum(), shares * weights.sum())
    wide = (float(values[0]) * (1 - shares) + float(values[-1]) * shares).astype(values.dtype)
    cuts = np.searchsorted(values, np.concatenate([values[full], wide])).clip(max=len(values) - 1)
    starts = np.unique(np.append(0, cuts))
    sizes = np.diff(starts, append=len(values)) if weights is None else np.add.reduceat(weights, starts)
    scale = _power_of_two(max(-values[0], values[-1], 1.0)) if values.itemsize == 8 else 1.0
    terms = values if weights is None and scale == 1 else values / scale * (1 if weights is None else weights)
    return np.add.reduceat(terms, starts, dtype=np.float64) / sizes * scale, sizes.astype(np.float64)


def _best_levels(points: _Points, count: int) -> Values:
    """Partition a coarse summary by dynamic programming, and refine that by Lloyd's steps on the fine one."""
    if len(points[0]) <= count:
        return points[0]
    centre, scale = points[0][len(points[0]) // 2], _power_of_two(np.abs(points[0]).max())
    fine = points[0] / scale - centre / scale, points[1]
    values, weights = _group_points(fine, max(256, 4 * count))
    mass, moment, square = (np.append(0, (weights * values**power).cumsum()) for power in range(3))
    with np.errstate(divide="ignore", invalid="ignore"):
        cost = square[:, None] - square - (moment[:, None] - moment) ** 2 / (mass[:, None] - mass)
    cost[np.triu_indices_from(cost)] = np.inf  # cost[j, i] is that of one level for points i to j - 1
    best, choices, rows = cost[:, 0], [], np.arange(len(cost))
    for _ in range(min(count, len(values)) - 1):
        totals = cost + best
        choices.append(totals.argmin(axis=1))
        best = totals[rows, choices[-1]]
    ends = [len(values)]
    for choice in reversed(choices):
        ends.insert(0, int(choice[ends[0]]))
    levels = np.diff(moment[[0, *ends]]) / np.diff(mass[[0, *ends]])
    mass, moment = (np.append(0, (fine[1] * fine[0] ** power).cumsum()) for power in range(2))
    for _ in range(100):
        inner = np.searchsorted(fine[0], (levels[:-1] + levels[1:]) / 2)
        cuts = np.unique(np.concatenate([[0], inner, [len(fine[0])]]))
        levels, before = np.diff(moment[cuts]) / np.diff(mass[cuts]), levels
        if np.array_equal(levels, before):
            break
    return np.asarray((levels + centre / scale) * scale)
