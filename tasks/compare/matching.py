"""This module finds the largest one-to-one matching of two sorted lists of integers, within a tolerance."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.signedinteger[Any]]


def partners(a: Keys, b: Keys, tolerance: int) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Return which of `a` are matched, and for those the positions of their partners in `b`.

    On a line it is best to give each of `a`, in order, the first of `b` that is in reach and still free.
    """
    if not (len(a) and len(b)):
        return np.zeros(len(a), bool), np.zeros(0, np.int64)
    first, reach = _ranks(a - tolerance, b), a + tolerance
    beyond = np.append(b, np.full(2, np.iinfo(b.dtype).max, b.dtype))
    end = first + (beyond.take(first) <= reach)
    several = np.flatnonzero(beyond.take(end) <= reach)
    end[several] += 1
    several = several[beyond.take(end[several]) <= reach[several]]
    end[several] = np.searchsorted(b, reach[several], "right")
    rivals = np.zeros(len(a) + 1, bool)
    np.greater(end[:-1], first[1:], out=rivals[1:-1])
    if (chained := np.flatnonzero(rivals[:-1] | rivals[1:])).size:
        contested = np.flatnonzero(rivals[chained])
        passed = _used_up(first[chained], end[chained], contested)
        first[chained[contested]] = np.maximum(first[chained[contested]], passed[contested - 1])
    matched = first < end
    return matched, first[matched]


def _ranks(a: Keys, b: Keys) -> NDArray[np.int64]:
    """Return `searchsorted(b, a)`, which one vectorised sort of both does faster. Keys leave a bit free for it."""
    merged = np.concatenate([a, b])
    merged *= 2
    merged[len(a) :] += 1
    merged.sort()
    merged &= 1
    ranks = np.flatnonzero(merged == 0)
    ranks -= np.arange(len(a))
    return ranks


def _used_up(first: NDArray[np.int64], end: NDArray[np.int64], contested: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return how many of `b` are used up after each of `a`: p[i] = min(max(p[i-1], first[i]) + 1, end[i]).

    For p[i] - i that is a clamp of its predecessor. Clamps compose to clamps, so chains are resolved by doubling.
    """
    position = np.arange(len(first))
    low = np.minimum(first + 1, end) - position
    high = low.copy()
    high[contested] = end[contested] - contested
    unsettled, distance = contested, 1
    while (unsettled := unsettled[low[unsettled] < high[unsettled]]).size:
        earlier, bounds = unsettled - distance, (low[unsettled], high[unsettled])
        low[unsettled], high[unsettled] = low[earlier].clip(*bounds), high[earlier].clip(*bounds)
        distance *= 2
    return low + position
