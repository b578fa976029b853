"""This module reads a table from a Parquet file that any program wrote, with the index and `attrs` of pandas."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.arrow import to_arrow, values_and_nulls
from nirflow.storage.formats.tables.roles import role_of
from nirflow.storage.formats.tables.row_batches import read_batches
from nirflow.storage.formats.tables.table import CELLS, Table, TableRows
from nirflow.storage.model.document import to_model_value

ATTRS, OTHER_KEYS = "attrs", "parquet"
"""These are keys of `Document.extras`."""
_KNOWN_KEYS = (b"ARROW:schema", b"pandas", b"PANDAS_ATTRS", b"nirflow", b"nirflow.crc32")


class ColumnarTable(Table):
    place_name = "row"

    def __init__(self, file: Any) -> None:
        super().__init__()
        self.file, self.types = file, [_value_type(field.type) for field in file.schema_arrow]
        self.range_index: tuple[str, range] | None = None
        """These are the name and the values of a RangeIndex, which is not stored. The usual one is left out."""
        index_names, names = self._read_metadata(file.metadata), file.schema_arrow.names
        self.index = [at for at, name in enumerate(names) if name in index_names or name.startswith("__index_level_")]
        names = ["" if name.startswith("__index_level_") else name for name in names]
        if self.range_index:
            self.index.append(len(names))
            names.append(self.range_index[0])
            self.types.append(pa.int64())
        has_time = any(role_of(name)[0] == "time" for name in names)
        for column, kind in enumerate(self.types):
            element = kind.value_type if _is_list(kind) else kind
            if _is_time(element) and (role_of(names[column])[0] == "time" or not (names[column] or has_time)):
                names[column] = f"time ({element.unit})"
        self.header, self.width = names, len(names)
        lists = [column for column, kind in enumerate(self.types) if _is_list(kind)]
        self.listed = next((column for column in lists if role_of(names[column])[0] == "time"), None)
        if self.listed is None and len(lists) == 1 and not has_time:
            self.listed = lists[0]

    def _read_metadata(self, metadata: Any) -> list[str]:
        """Note what the file holds beside its columns, and return the names of those that are pandas' index."""
        keys, index_names = metadata.metadata or {}, []
        try:
            described = json.loads(keys.get(b"pandas", "{}"))
            for index in described.get("index_columns", ()):
                if isinstance(index, str):
                    index_names.append(index)
                    continue
                name = "" if index["name"] is None else str(index["name"])
                values = range(index["start"], index["stop"], index["step"])
                if name or values != range(len(values)):
                    if len(values) == metadata.num_rows:
                        self.range_index = name, values
                    else:
                        self.left_out.append("the index in pandas' metadata, which has another number of rows")
            if attrs := json.loads(keys.get(b"PANDAS_ATTRS", "{}")) or described.get("attributes"):
                self.extras[ATTRS] = to_model_value(attrs)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise DataError("its metadata under the key 'pandas' is not as pandas writes it") from None
        if others := {key.decode(errors="replace"): value for key, value in keys.items() if key not in _KNOWN_KEYS}:
            self.extras[OTHER_KEYS] = others
        return index_names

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
        for batch in read_batches(self.file):
            numbers, columns = np.arange(first, first + len(batch)), batch.columns
            first += len(batch)
            if self.range_index:
                _, index = self.range_index
                columns = [*columns, to_arrow(index.start + numbers * index.step)]
            yield _ArrowRows(columns, numbers + 1)

    def unrolled(self, column: int, numbered: bool) -> Iterator[TableRows]:
        if column != self.listed:
            raise DataError("in a Parquet file, the times of a neuron are a list in one column; name that time")
        for rows in self.rows():
            lengths, absent = values_and_nulls(pc.list_value_length(rows.columns[column]))
            times, is_silent = pc.list_flatten(rows.columns[column]), absent | (lengths == 0)
            ends, silent_before = np.where(is_silent, 1, lengths).cumsum(), is_silent.cumsum()
            for start in range(0, ends[-1], CELLS):
                entries = np.arange(start, min(start + CELLS, ends[-1]))
                origins = np.searchsorted(ends, entries, "right")
                picked = times.take(to_arrow(entries - silent_before[origins], missing=is_silent[origins]))
                yield _PickedRows(rows, origins, {column: picked, self.width: to_arrow(rows.places[origins] - 1)})


class _ArrowRows(TableRows):
    place_name = "row"

    def __init__(self, columns: list[Any], places: Values) -> None:
        self.columns, self.places = columns, places

    def column(self, column: int) -> Any:
        return self.columns[column]

    def exact(self, column: int) -> tuple[Values, Values]:
        values = self.column(column)
        kind = _value_type(values.type)
        values = values.cast(kind)
        if not (_is_numeric(kind) or _is_time(kind) or pa.types.is_null(kind)):
            raise self.error_at(0, column, f"expected numbers, but the column's type is {kind}")
        if pa.types.is_decimal(kind):
            values = values.cast(pa.string()).cast(pa.float64())  # which rounds once
        elif pa.types.is_null(kind):
            values = values.cast(pa.float64())
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            values = values.cast(pa.uint8() if pa.types.is_boolean(kind) else pa.int64())
        numbers, missing = values_and_nulls(values)
        return numbers, np.isnan(numbers) if numbers.dtype.kind == "f" else missing

    def texts(self, column: int) -> Sequence[str]:
        values = self.column(column)
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.string())
        return ["" if value is None else str(value) for value in values.to_pylist()]

    def take(self, rows: Values) -> TableRows:
        return _PickedRows(self, rows, {})


class _PickedRows(_ArrowRows):
    """These rows are picked from others, or repeated. A column is copied only when it is asked for."""

    def __init__(self, rows: _ArrowRows, picks: Values, replaced: dict[int, Any]) -> None:
        self.rows, self.picks, self.replaced, self.places = rows, picks, replaced, rows.places[picks]

    def column(self, column: int) -> Any:
        return self.replaced[column] if column in self.replaced else self.rows.column(column).take(to_arrow(self.picks))

    def take(self, rows: Values) -> TableRows:
        replaced = {at: column.take(to_arrow(rows)) for at, column in self.replaced.items()}
        return _PickedRows(self.rows, self.picks[rows], replaced)


def _value_type(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_time(kind: Any) -> bool:
    return bool(pa.types.is_duration(kind) or pa.types.is_timestamp(kind))


def _is_numeric(kind: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_duration)
    return any(test(kind) for test in tests)
