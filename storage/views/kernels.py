"""This module counts or reduces the events that share a step. It works on NumPy arrays only."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError, UsageError

_STRIP = 2**19
_DENSE = 128  # cells for each event, up to which passes over the cells cost less than sorting the events

RULES: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


class CountOverflow(DataError):
    """More events share a step than the grid's dtype can count."""


def check_rule(rule: str | None) -> None:
    if rule not in (None, *RULES):
        known = ", ".join(RULES)
        raise UsageError(f"reduce: unknown rule {rule!r} for values that share a step; the rules are {known}")


def reduced_dtype(dtype: np.dtype[Any], rule: str) -> np.dtype[Any]:
    """Return a dtype that is wide enough for the result of `rule`, whatever the values."""
    if rule in ("max", "min"):
        return dtype.newbyteorder("=")
    if dtype.kind in "biu":
        return np.dtype(np.float64 if rule == "mean" else np.uint64 if dtype == np.uint64 else np.int64)
    return np.result_type(dtype, np.float32)


def count_dtype(most: int) -> np.dtype[Any]:
    return np.min_scalar_type(max(most, 1))


def largest_count(dtype: np.dtype[Any]) -> int:
    """Return the largest count that `dtype` holds exactly."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).max)
    return 1 if dtype.kind == "b" else 1 << int(np.finfo(dtype).nmant) + 1


def renumbering(neurons: NDArray[Any], n_neurons: int) -> NDArray[np.int64]:
    """Return each neuron's place in the selection `neurons`, or -1."""
    places = np.full(max(1, int(n_neurons)), -1)
    places[neurons] = np.arange(len(neurons))
    return places


def count_into(out: Values, cells: NDArray[np.int64], blank: slice) -> None:
    """Set the part `blank` of flat `out` to zero, then add one for each of `cells`."""
    if cells.size and cells[0] >= blank.start and _rises(cells[:64]) and _rises(cells):
        # Strip by strip, so that the ones go where the zeros have just brought `out` into the cache.
        edges = [*range(blank.start, blank.stop, _STRIP // out.itemsize), blank.stop]
        for (start, stop), (low, high) in zip(pairwise(edges), pairwise(np.searchsorted(cells, edges).tolist())):
            out[start:stop] = 0
            out[cells[low:high]] = 1
        return
    out[blank] = 0
    if out.dtype == np.uint8 and out[blank].size < _DENSE * cells.size and cells.min() >= blank.start:
        np.add.at(out, cells, np.uint8(1))
        if _sum_bytes(out[blank]) == cells.size:  # else a count has wrapped round
            return
        out[blank] = 0
    cells, counts = np.unique(cells, return_counts=True)
    counts += out[cells].real.astype(np.int64)
    if (most := int(counts.max(initial=0))) > largest_count(out.dtype):
        raise CountOverflow(f"{most:,} events share a step, which {out.dtype} cannot count; ask for a wider dtype")
    out[cells] = counts


def _rises(cells: Values) -> bool:
    return bool((cells[1:] > cells[:-1]).all())


def _sum_bytes(counts: Values) -> int:
    """Sum bytes. Widening is slow, so they are first added as bytes, as far as no sum can overflow."""
    rows = min(32, 255 // max(1, int(counts.max())))
    whole = counts.size - counts.size % rows
    partial_sums = counts[:whole].reshape(rows, -1).sum(0, np.uint8)
    return int(partial_sums.sum(dtype=np.int64) + counts[whole:].sum(dtype=np.int64))


class Reduction:
    """A Reduction fills flat `out`, which starts at zero, in order, so the result is the same for any batching."""

    def __init__(self, out: Values, rule: str) -> None:
        self.out, self.rule = out, rule
        self.seen = None if rule == "sum" else np.zeros(out.size, np.uint32 if rule == "mean" else bool)

    def add(self, cells: NDArray[np.int64], values: Values) -> None:
        values = values.astype(self.out.dtype, copy=False)
        if self.seen is not None and self.rule == "mean":
            np.add.at(self.seen, cells, np.uint32(1))
        elif self.seen is not None:
            new = ~self.seen[cells]
            self.out[cells[new]], self.seen[cells] = values[new], True
        with np.errstate(invalid="ignore"):
            RULES[self.rule].at(self.out, cells, values)

    def finish(self) -> None:
        if self.seen is not None and self.rule == "mean":
            np.divide(self.out, self.seen, out=self.out, where=self.seen > 0)
