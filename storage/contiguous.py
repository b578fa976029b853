"""This module reads an array that lies in a file in one piece."""

from typing import Any

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.errors import DataError, naming
from nirflow.storage.files.source import Source
from nirflow.storage.limits import KIB


class Contiguous(Array):
    """This array's values lie in row-major order in `source`, from the byte `offset` on."""

    def __init__(self, source: Source, offset: int, shape: Shape, dtype: np.dtype[Any]) -> None:
        single = (1,) * len(shape)
        super().__init__(shape, dtype, regions.grown(single, shape, 64 * KIB // dtype.itemsize))
        if offset + self.nbytes > source.stat.size:
            raise DataError(f"the file is truncated: it ends before byte {offset + self.nbytes:,}")
        self.source, self.offset = source, offset
        self.slab = regions.grown(single, shape, SLAB // dtype.itemsize)

    def expect_transposed_reads(self) -> None:
        self.slab = self.block  # long reads would be mostly gaps

    def read_into(self, region: Region, out: Values) -> None:
        steps = [stride * self.dtype.itemsize for stride in regions.strides(self.shape)]
        places = [within for _, _, within in regions.cells(region, self.slab)]
        spans = []
        for within in places:
            first, last = regions.flat_ends(regions.shifted(within, region), steps)
            spans.append((self.offset + first, self.offset + last + self.dtype.itemsize))
        with naming(self.source.location), self.source.checking_unchanged():
            for within, data in zip(places, self.source.ranges(spans)):
                out[within] = np.ndarray(regions.extent(within), self.dtype, data, strides=steps)
