"""This module holds the stages `top-k` and `ternary`."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import UsageError
from nirflow.tasks.stages.base import ArrayStage, Scan
from nirflow.tasks.stages.numbers import flat_floats, form_of, restore_form

_BITS_PER_PASS = 16  # each pass finds this many bits of the threshold


@dataclass(frozen=True, kw_only=True)
class TopK(ArrayStage):
    """Keeps the `fraction` of values that are largest in size, the earlier of equal ones, and zeroes the rest."""

    name = "top-k"
    lossy = True
    gives_values = True
    fraction: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise UsageError(f"top-k's fraction is above 0 and at most 1, found {self.fraction}")

    def gather(self, scan: Scan) -> tuple[int, list[int] | None]:
        """Return the exact threshold as bits, and how many values equal to it each frame keeps, or None for all."""
        threshold, known, width, wanted = 0, 0, _BITS_PER_PASS, None
        while known < width:
            counts = np.zeros(2**_BITS_PER_PASS, np.int64)

            def add(result: tuple[int, Values, Values], counts: Values = counts) -> None:
                nonlocal width
                width = result[0]
                counts[result[1]] += result[2]

            scan(functools.partial(_count_digits, threshold, known), add)
            wanted = math.ceil(Fraction(str(self.fraction)) * int(counts.sum())) if wanted is None else wanted
            above = np.append(0, counts[::-1].cumsum())
            rank = max(0, int(np.searchsorted(above, wanted)) - 1)
            threshold, known = threshold << _BITS_PER_PASS | 2**_BITS_PER_PASS - 1 - rank, known + _BITS_PER_PASS
            wanted, equal = wanted - int(above[rank]), int(counts[-1 - rank])
        if wanted == equal or not threshold:
            return threshold, None
        ties: list[int] = []
        scan(functools.partial(_count_equal, threshold), ties.append)
        return threshold, np.diff(np.minimum(np.cumsum([0, *ties]), wanted or 0)).tolist()

    def forward(self, data: Any) -> tuple[Values, Any]:
        data, (threshold, quotas) = np.asarray(data), self.gathered(data)
        sizes = _magnitudes(data)
        keep = sizes >= threshold
        if quotas is not None:
            keep[np.flatnonzero(sizes == threshold)[quotas[self.frame.number] :]] = False
        output, kept = np.zeros(data.size, data.dtype), np.flatnonzero(keep)
        output[kept] = data.reshape(-1)[kept]
        return output.reshape(data.shape), {}

    def backward(self, data: Any, metadata: Any) -> Any:
        return data


def _magnitudes(data: Values) -> Values:
    """Return each value's size as an integer. The bits of a float without its sign sort as its size does."""
    values = np.abs(flat_floats(data))
    return values.view(f"u{values.itemsize}")


def _count_digits(prefix: int, known: int, data: Values) -> tuple[int, Values, Values]:
    """Return the sizes' width in bits and, of those that start with `prefix`, the next digits and their counts."""
    sizes = _magnitudes(data)
    width = 8 * sizes.itemsize
    sizes = sizes[sizes >> width - known == prefix] if known else sizes
    counts = np.bincount((sizes >> width - known - _BITS_PER_PASS).astype(np.uint16))
    digits = np.flatnonzero(counts)
    return width, digits, counts[digits]


def _count_equal(threshold: int, data: Values) -> int:
    return int(np.count_nonzero(_magnitudes(data) == threshold))


@dataclass(frozen=True, kw_only=True)
class Ternary(ArrayStage):
    """Keeps each value's sign, and one size for all: the mean of those that are not zero."""

    name = "ternary"
    lossy = True

    def gather(self, scan: Scan) -> float:
        parts: list[tuple[float, int]] = []
        scan(_mean_size, parts.append)
        total = max(1, sum(count for _, count in parts))
        return math.fsum(mean * (count / total) for mean, count in parts)

    def forward(self, data: Any) -> tuple[Values, Any]:
        values = flat_floats(data)
        return (values > 0).view(np.int8) - (values < 0).view(np.int8), form_of(data) | {"size": self.gathered(data)}

    def backward(self, data: Any, metadata: Any) -> Values:
        levels = restore_form(np.array([0, metadata["size"], -metadata["size"]]), metadata | {"shape": [3]})
        return np.asarray(levels.take(data)).reshape(metadata["shape"])


def _mean_size(data: Values) -> tuple[float, int]:
    sizes = np.abs(flat_floats(data))
    count = int(np.count_nonzero(sizes != 0))
    if sizes.itemsize == 8:  # whose sum might overflow
        return float((sizes / max(1, count)).sum()), count
    return float(sizes.sum(dtype=np.float64)) / max(1, count), count
