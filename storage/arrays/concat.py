"""What joining recordings needs: arrays end to end, along their first axis."""

import bisect
import itertools
from collections.abc import Sequence

from numpy.typing import DTypeLike

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region


class Concatenated(Array):
    """The `parts` have one dtype, and one shape but for the first axis."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts = list(parts)
        self.starts = [0, *itertools.accumulate(part.shape[0] for part in parts)]
        block = tuple(map(max, zip(*(part.block for part in parts))))
        super().__init__(
            (self.starts[-1], *parts[0].shape[1:]), parts[0].dtype, block, max(p.min_read_bytes for p in parts)
        )

    def read_into(self, region: Region, out: Values) -> None:
        span, rest = region[0], region[1:]
        for number in range(bisect.bisect(self.starts, span.start) - 1, bisect.bisect_left(self.starts, span.stop)):
            origin = self.starts[number]
            start, stop = max(origin, span.start), min(self.starts[number + 1], span.stop)
            if start < stop:
                within = slice(start - origin, stop - origin)
                self.parts[number].read_into((within, *rest), out[start - span.start : stop - span.start])


class Repeated(Array):
    """One number, `count` times."""

    def __init__(self, number: int, count: int, dtype: DTypeLike) -> None:
        super().__init__((count,), dtype)
        self.number = number

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = self.number
