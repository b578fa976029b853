"""This module serves arrays whose values can be worked out for any run of row-major positions."""

from abc import abstractmethod

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region


class FlatArray(Array):
    @abstractmethod
    def fill(self, start: int, out: Values) -> None:
        """Fill the flat `out` with the values from the position `start` on."""

    def read_into(self, region: Region, out: Values) -> None:
        steps = regions.strides(self.shape)
        first, last = regions.flat_ends(region, steps)
        count = last + 1 - first
        if count == out.size and out.flags.c_contiguous:
            self.fill(first, out.reshape(-1))
        else:
            span = np.empty(count, self.dtype)
            self.fill(first, span)
            out[...] = np.ndarray(out.shape, self.dtype, span, strides=[step * span.itemsize for step in steps])


def copy_overlap(out: Values, start: int, values: Values, at: int) -> None:
    """Copy what `values`, which begin at the position `at`, share with `out`, which begins at `start`."""
    low, high = max(start, at), min(start + out.size, at + values.size)
    if low < high:
        out[low - start : high - start] = values[low - at : high - at]
