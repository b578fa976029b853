"""This module reads the arrays of a Parquet file that nirflow wrote, from just the row groups that hold a region."""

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
from nirflow.storage.formats.tables.arrow import MIN_READ_BYTES, open_parquet, to_numpy

GROUP = 2**17
"""A row group is closed once it has this many rows."""


@dataclass
class RowGroups:
    """RowGroups are those of one observable, from number `first` on."""

    first: int
    starts: list[int] = field(default_factory=list)
    """This is the row-major position of the first event or cell of each."""


class _ParquetArray(Array):
    def __init__(self, source: Source, groups: RowGroups, shape: Shape, dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype, regions.grown((1,) * len(shape), shape, GROUP), min_read_bytes=MIN_READ_BYTES)
        self.source, self.groups = source, groups

    def _read_groups(self, region: Region, names: list[str]) -> Iterator[tuple[int, list[Values]]]:
        """Yield the start and the columns of each row group that may hold something of `region`."""
        starts = self.groups.starts
        with naming(self.source.location), open_parquet(self.source, _footer(self.source)) as file:
            for number in runs_holding(starts, region, self.shape):
                table = file.read_row_group(self.groups.first + number, names, use_threads=False)
                if table.column_names != names or any(column.null_count for column in table.columns):
                    raise _rows_mismatch()
                yield starts[number], list(map(to_numpy, table.columns))


class ParquetColumn(_ParquetArray):
    def __init__(self, source: Source, groups: RowGroups, shape: Shape, dtype: np.dtype[Any], name: str) -> None:
        super().__init__(source, groups, shape, dtype)
        self.name = name

    def read_into(self, region: Region, out: Values) -> None:
        (span,), done = region, 0
        for start, (values,) in self._read_groups(region, [self.name]):
            part = values[max(0, span.start - start) : span.stop - start]
            out[done : done + len(part)] = part[: len(out) - done].astype(self.dtype)
            done += len(part)
        if done != len(out):
            raise _rows_mismatch()


class ParquetGrid(_ParquetArray):
    def read_into(self, region: Region, out: Values) -> None:
        out[...] = 0
        for _, (sample, neuron, step, values) in self._read_groups(region, ["sample", "neuron", "step", "value"]):
            if not 0 <= neuron.min() <= neuron.max() < math.prod(self.shape[2:]):
                raise _rows_mismatch()
            put_cells(out, region, (sample, step, *np.unravel_index(neuron, self.shape[2:])), values)


def runs_holding(starts: list[int], region: Region, shape: Shape) -> range:
    """Return the numbers of the runs that may hold cells of `region`. They begin at the row-major `starts`."""
    strides = regions.strides(shape)
    first = sum(part.start * stride for part, stride in zip(region, strides))
    last = sum((part.stop - 1) * stride for part, stride in zip(region, strides))
    return range(max(0, bisect.bisect(starts, first) - 1), bisect.bisect(starts, last))


def put_cells(out: Values, region: Region, index: tuple[Values, ...], values: Values) -> None:
    """Write those of the cells at `index` that lie in `region`, which `out` covers."""
    inside = np.logical_and.reduce([(at >= part.start) & (at < part.stop) for at, part in zip(index, region)])
    out[tuple(at[inside] - part.start for at, part in zip(index, region))] = values[inside].astype(out.dtype)


@functools.lru_cache(4)
def _footer(source: Source) -> Any:
    with open_parquet(source) as file:
        return file.metadata


def _rows_mismatch() -> DataError:
    return DataError("its rows are not those that its metadata describes")
