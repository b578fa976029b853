"""The arrays of a Parquet file that nirflow wrote, read from just the row groups that hold a region."""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.errors import DataError, naming
from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables.arrow import ATOM, numpy, opened

GROUP = 2**17
"""The rows at which a row group is closed."""


@dataclass
class Groups:
    """An observable's row groups, from number `first` on."""

    first: int
    starts: list[int] = field(default_factory=list)
    """For each, the row-major position of its first event or cell."""


class _Stored(Array):
    def __init__(self, source: Source, groups: Groups, shape: Shape, dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype, regions.grown((1,) * len(shape), shape, GROUP), min_read_bytes=ATOM)
        self.source, self.groups = source, groups

    def _tables(self, first: int, last: int, names: list[str]) -> Iterator[tuple[int, list[Values]]]:
        """The start and the columns of each group that may hold something from position `first` to `last`."""
        starts = self.groups.starts
        with naming(self.source.location), opened(self.source, _footer(self.source)) as file:
            for number in range(max(0, bisect.bisect(starts, first) - 1), bisect.bisect(starts, last)):
                table = file.read_row_group(self.groups.first + number, names, use_threads=False)
                if table.column_names != names or any(column.null_count for column in table.columns):
                    raise misfit()
                yield starts[number], list(map(numpy, table.columns))


class StoredColumn(_Stored):
    def __init__(self, source: Source, groups: Groups, shape: Shape, dtype: np.dtype[Any], name: str) -> None:
        super().__init__(source, groups, shape, dtype)
        self.name = name

    def read_into(self, region: Region, out: Values) -> None:
        (span,), done = region, 0
        for start, (values,) in self._tables(span.start, span.stop - 1, [self.name]):
            part = values[max(0, span.start - start) : span.stop - start]
            out[done : done + len(part)] = part[: len(out) - done].astype(self.dtype)
            done += len(part)
        if done != len(out):
            raise misfit()


class StoredCells(_Stored):
    def read_into(self, region: Region, out: Values) -> None:
        first, last = span_of(region, self.shape)
        out[...] = 0
        for _, (sample, neuron, step, values) in self._tables(first, last, ["sample", "neuron", "step", "value"]):
            if not 0 <= neuron.min() <= neuron.max() < math.prod(self.shape[2:]):
                raise misfit()
            put_cells(out, region, (sample, step, *np.unravel_index(neuron, self.shape[2:])), values)


def span_of(region: Region, shape: Shape) -> tuple[int, int]:
    """Gives the row-major positions of the first and the last cell of a region."""
    strides = regions.strides(shape)
    first = sum(part.start * stride for part, stride in zip(region, strides))
    return first, sum((part.stop - 1) * stride for part, stride in zip(region, strides))


def put_cells(out: Values, region: Region, index: tuple[Values, ...], values: Values) -> None:
    """Writes those of the cells at `index` that lie in `region`, which `out` covers."""
    inside = np.logical_and.reduce([(at >= part.start) & (at < part.stop) for at, part in zip(index, region)])
    out[tuple(at[inside] - part.start for at, part in zip(index, region))] = values[inside].astype(out.dtype)


@functools.lru_cache(4)
def _footer(source: Source) -> Any:
    with opened(source) as file:
        return file.metadata


def misfit() -> DataError:
    return DataError("its rows are not those that its metadata describes")
