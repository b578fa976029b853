"""A table in a Parquet file that any program wrote."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.arrow import arrow, masked
from nirflow.storage.formats.tables.names import role_of
from nirflow.storage.formats.tables.pandas_metadata import frame_of
from nirflow.storage.formats.tables.row_batches import batches
from nirflow.storage.formats.tables.table import CELLS, Rows, Table


class ColumnarTable(Table):
    place_name = "row"

    def __init__(self, file: Any) -> None:
        self.file, self.types = file, [_plain(field.type) for field in file.schema_arrow]
        frame, names = frame_of(file.metadata), file.schema_arrow.names
        self.counted = frame.counted[1] if frame.counted else None
        self.left_out, self.assumed, self.extras = frame.left_out, [], frame.extras
        self.index = [at for at, name in enumerate(names) if name in frame.index or name.startswith("__index_level_")]
        names = ["" if name.startswith("__index_level_") else name for name in names]
        if frame.counted:
            self.index.append(len(names))
            names, self.types = [*names, frame.counted[0]], [*self.types, pa.int64()]
        has_time = any(role_of(name)[0] == "time" for name in names)
        for column, kind in enumerate(self.types):
            own = kind.value_type if _is_list(kind) else kind
            if _is_time(own) and (role_of(names[column])[0] == "time" or not (names[column] or has_time)):
                names[column] = f"time ({own.unit})"
        self.header, self.width = names, len(names)
        lists = [column for column, kind in enumerate(self.types) if _is_list(kind)]
        self.listed = next((column for column in lists if role_of(names[column])[0] == "time"), None)
        if self.listed is None and len(lists) == 1 and not has_time:
            self.listed = lists[0]

    def is_numeric(self, column: int) -> bool:
        return _is_numeric(self.types[column])

    def as_numbers(self, column: int, cells: Sequence[str]) -> Values | None:
        kind = self.types[column]
        if pa.types.is_boolean(kind) and all(cells):
            return np.array([cell == "True" for cell in cells], bool)
        if pa.types.is_integer(kind) and all(cells):
            return np.array(list(map(int, cells)), kind.to_pandas_dtype())
        is_real = pa.types.is_floating(kind) or (pa.types.is_integer(kind) and max(map(len, cells)) < 16)
        return np.array([float(cell or "nan") for cell in cells]) if is_real else None

    def rows(self) -> Iterator["_ArrowRows"]:
        first = 0
        for batch in batches(self.file):
            numbers = np.arange(first, first := first + len(batch))
            index = [arrow(self.counted.start + numbers * self.counted.step)] if self.counted is not None else []
            yield _ArrowRows(batch.columns + index, numbers + 1)

    def unrolled(self, column: int, numbered: bool) -> Iterator[Rows]:
        if column != self.listed:
            raise DataError("in a Parquet file, the times of a neuron are a list in one column; name that time")
        for rows in self.rows():
            lengths, absent = masked(pc.list_value_length(rows.columns[column]))
            times, is_silent = pc.list_flatten(rows.columns[column]), absent | (lengths == 0)
            ends, silent_before = np.where(is_silent, 1, lengths).cumsum(), is_silent.cumsum()
            for start in range(0, ends[-1], CELLS):
                entries = np.arange(start, min(start + CELLS, ends[-1]))
                own = np.searchsorted(ends, entries, "right")
                picked = times.take(arrow(entries - silent_before[own], missing=is_silent[own]))
                yield _Unrolled(rows, own, {column: picked, self.width: arrow(rows.places[own] - 1)})


class _ArrowRows(Rows):
    place_name = "row"

    def __init__(self, columns: list[Any], places: Values) -> None:
        self.columns, self.places = columns, places

    def column(self, column: int) -> Any:
        return self.columns[column]

    def exact(self, column: int) -> tuple[Values, Values]:
        values = self.column(column)
        values = values.cast(kind := _plain(values.type))
        if not (_is_numeric(kind) or _is_time(kind) or pa.types.is_null(kind)):
            raise self.fault(0, column, f"expected numbers, but the column's type is {kind}")
        if pa.types.is_decimal(kind):
            values = values.cast(pa.string()).cast(pa.float64())  # which rounds once
        elif pa.types.is_null(kind):
            values = values.cast(pa.float64())
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            values = values.cast(pa.uint8() if pa.types.is_boolean(kind) else pa.int64())
        numbers, missing = masked(values)
        return numbers, np.isnan(numbers) if numbers.dtype.kind == "f" else missing

    def texts(self, column: int) -> Sequence[str]:
        values = self.column(column)
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.string())
        return ["" if value is None else str(value) for value in values.to_pylist()]

    def take(self, rows: Values) -> Rows:
        return _Unrolled(self, rows, {})


class _Unrolled(_ArrowRows):
    """Rows that are picked from others, or repeated. A column is copied only when it is asked for."""

    def __init__(self, rows: _ArrowRows, picks: Values, own: dict[int, Any]) -> None:
        self.rows, self.picks, self.own, self.places = rows, picks, own, rows.places[picks]

    def column(self, column: int) -> Any:
        return self.own[column] if column in self.own else self.rows.column(column).take(arrow(self.picks))

    def take(self, rows: Values) -> Rows:
        return _Unrolled(self.rows, self.picks[rows], {at: own.take(arrow(rows)) for at, own in self.own.items()})


def _plain(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_time(kind: Any) -> bool:
    return bool(pa.types.is_duration(kind) or pa.types.is_timestamp(kind))


def _is_numeric(kind: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_duration)
    return any(test(kind) for test in tests)
