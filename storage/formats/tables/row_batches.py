"""This module reads any Parquet file in batches whose size does not grow with its lists or its number of columns."""

import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from nirflow.storage.errors import naming
from nirflow.storage.formats.tables.table import CELLS

_VALUES = 4 * CELLS
"""A batch holds about this many values."""
_COLUMNS_AT_ONCE = 16
"""Arrow holds a page and a dictionary, of about 1 MiB each, for each column that it is reading."""
_SMALL = 8 * 2**20
"""A row group of up to this many bytes may be held whole."""


def read_batches(file: Any) -> Iterator[Any]:
    names = file.schema_arrow.names
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        values = sum(group.column(column).num_values for column in range(group.num_columns))
        size = max(16, _VALUES // max(8, group.num_columns))
        if values > max(_VALUES, group.num_rows * group.num_columns):
            yield from _gather(file.iter_batches(1, [number], use_threads=False))
        elif len(set(names)) == len(names) > _COLUMNS_AT_ONCE and group.total_byte_size > _SMALL:
            yield from _read_in_bands(file, number, size)
        else:
            yield from filter(len, file.iter_batches(size, [number], use_threads=False))


def _gather(rows: Iterator[Any]) -> Iterator[Any]:
    """Gather single rows into batches. Rows with lists are read singly, as nothing says how long a list is."""
    held, size = [], 0
    for row in rows:
        held.append(row)
        size += row.get_total_buffer_size() + 256 * row.num_columns
        if size >= 4 * _VALUES:
            batch, held, size = _join(held), [], 0
            yield batch
    if held:
        yield _join(held)


def _join(rows: list[Any]) -> Any:
    return rows[0] if len(rows) == 1 else pa.Table.from_batches(rows).combine_chunks().to_batches()[0]


def _read_in_bands(file: Any, group: int, size: int) -> Iterator[Any]:
    """Read a few columns at a time into a temporary file, and put the rows together from that."""
    names, bands = file.schema_arrow.names, []
    with tempfile.TemporaryFile() as scratch:
        for start in range(0, len(names), _COLUMNS_AT_ONCE):
            spans = []
            for batch in file.iter_batches(size, [group], names[start : start + _COLUMNS_AT_ONCE], use_threads=False):
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, batch.schema) as stream:
                    stream.write_batch(batch)
                with naming(tempfile.gettempdir()):
                    spans.append((scratch.tell(), scratch.write(sink.getvalue())))
            bands.append(spans)
        for parts in zip(*bands, strict=True):
            columns = []
            for start, length in parts:
                scratch.seek(start)
                columns += pa.ipc.open_stream(scratch.read(length)).read_next_batch().columns
            yield pa.RecordBatch.from_arrays(columns, names)
