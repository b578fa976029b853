"""A table in a Parquet file that any program wrote."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nirflow.storage.array import Values
from nirflow.storage.errors import DataError
from nirflow.storage.tables.arrow import arrow, numpy
from nirflow.storage.tables.roles import role_of
from nirflow.storage.tables.table import CELLS, Rows, Table

_LISTS_AT_ONCE = 16


class ColumnarTable(Table):
    def __init__(self, file: Any) -> None:
        self.file, self.types = file, [_plain(field.type) for field in file.schema_arrow]
        self.header, self.left_out, self.assumed = [], [], []
        for name, kind in zip(file.schema_arrow.names, self.types):
            name = "" if name.startswith("__index_level_") else name  # the row labels of pandas
            self.header.append(
                f"time ({kind.unit})" if pa.types.is_duration(kind) and role_of(name)[0] == "time" else name
            )
        self.width = len(self.types)
        lists = [column for column, kind in enumerate(self.types) if _is_list(kind)]
        self.listed = next((column for column in lists if role_of(self.header[column])[0] == "time"), None)
        if self.listed is None and len(lists) == 1 and not any(role_of(name)[0] == "time" for name in self.header):
            self.listed = lists[0]

    def is_numeric(self, column: int) -> bool:
        return _is_numeric(self.types[column])

    def as_numbers(self, column: int, cells: Sequence[str]) -> Values | None:
        kind = self.types[column]
        if pa.types.is_boolean(kind) and all(cells):
            return np.array([cell == "True" for cell in cells], bool)
        if pa.types.is_integer(kind) and all(cells):
            return np.array(list(map(int, cells)), kind.to_pandas_dtype())
        is_real = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        return np.array([float(cell or "nan") for cell in cells]) if is_real else None

    def rows(self) -> Iterator[Rows]:
        for first, batch in self._batches(max(16, 4 * CELLS // max(8, self.width))):
            yield _ArrowRows(batch.columns, np.arange(first, first + len(batch)))

    def unrolled(self, column: int, numbered: bool) -> Iterator[Rows]:
        if column != self.listed:
            raise DataError("in a Parquet file, the times of a neuron are a list in one column; name that time")
        for first, batch in self._batches(_LISTS_AT_ONCE):
            lengths = np.nan_to_num(numpy(pc.list_value_length(batch[column]))).astype(np.int64)
            own, times = np.arange(len(batch)).repeat(lengths), pc.list_flatten(batch[column])
            parts = [(own[start : start + CELLS], times[start : start + CELLS]) for start in range(0, len(own), CELLS)]
            silent = np.flatnonzero(lengths == 0)
            for rows, values in [*parts, *[(silent, pa.nulls(len(silent), times.type))] * bool(len(silent))]:
                columns = [
                    values if at == column else other.take(arrow(rows)) for at, other in enumerate(batch.columns)
                ]
                yield _ArrowRows(columns + [arrow(rows + first)] * numbered, rows + first)

    def _batches(self, size: int) -> Iterator[tuple[int, Any]]:
        first = 0
        for batch in self.file.iter_batches(size, use_threads=False):
            if len(batch):
                yield first, batch
            first += len(batch)


class _ArrowRows(Rows):
    def __init__(self, columns: list[Any], rows: Values) -> None:
        self.columns, self.rows = columns, rows

    def __len__(self) -> int:
        return len(self.rows)

    def numbers(self, column: int) -> Values:
        values = self.columns[column]
        values = values.cast(kind := _plain(values.type))
        if not _is_numeric(kind):
            raise self.fault(0, column, f"expected numbers, but the column's type is {kind}")
        if pa.types.is_decimal(kind):
            values = values.cast(pa.string()).cast(pa.float64())  # which rounds once
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            values = values.cast(pa.uint8() if pa.types.is_boolean(kind) else pa.int64())
        return numpy(values)

    def texts(self, column: int) -> Sequence[str]:
        values = self.columns[column]
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.string())
        return ["" if value is None else str(value) for value in values.to_pylist()]

    def where(self, row: int) -> str:
        return f"row {self.rows[row] + 1}"


def _plain(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_numeric(kind: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_duration)
    return any(test(kind) for test in tests)
