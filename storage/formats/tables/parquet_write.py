"""Writes a recording's table as Parquet."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import same_bits
from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables import parquet_metadata
from nirflow.storage.formats.tables.arrow import numpy, opened
from nirflow.storage.formats.tables.base import Differs, RecordBatchMaker, TableDraft
from nirflow.storage.formats.tables.layout import ROWS, Columns, Part, TableLayout
from nirflow.storage.formats.tables.parquet_read import GROUP, Groups
from nirflow.storage.model.observables import Grid
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Writing


class ParquetDraft(TableDraft):
    def __init__(self, layout: TableLayout) -> None:
        super().__init__(layout)
        self.described = parquet_metadata.describe(layout)

    def write(self, path: str, writing: Writing) -> None:
        import pyarrow.parquet as pq

        batches, findings, parts = RecordBatchMaker(self.layout), [], []
        schema = batches.schema(self.layout.dtypes)
        # Real values seldom repeat, so a dictionary of them would only cost time.
        repeating = [name for name in schema.names if name != "value" or self.layout.dtypes[name].kind != "f"]
        options = {"compression": "zstd", "use_dictionary": repeating, "write_page_checksum": True}
        with open(path, "wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
            output = _Output(writer, batches)
            for part in self.layout.parts:
                parts.append(output.begin())
                findings += self.send(part, functools.partial(output.add, part), writing)
                output.flush()
            writer.add_key_value_metadata(parquet_metadata.with_groups(self.described, parts, output.rows))
        writing.approve(findings)

    def difference(self, target: Source, executor: Executor) -> str | None:
        batches = RecordBatchMaker(self.layout)
        with opened(target) as file:
            found = parquet_metadata.found_in(file.metadata) or {}
            if any(found.get(key) != value for key, value in self.described.items()):
                return "its metadata describes another recording"
            if file.schema_arrow != batches.schema(self.layout.dtypes):
                return "it has other columns"
            cursor = _Cursor(file.iter_batches(ROWS, use_threads=False), batches)
            try:
                for part in self.layout.parts:
                    self.layout.each(part, executor, functools.partial(cursor.compare, part))
            except Differs as difference:
                return str(difference)
            return None if cursor.done == file.metadata.num_rows else f"it goes on after row {cursor.done:,}"


class _Output:
    """Gathers rows into groups. A group holds the events or cells of one observable, or its silent samples."""

    def __init__(self, writer: Any, batches: RecordBatchMaker) -> None:
        self.writer, self.batches, self.held = writer, batches, list[Any]()
        self.rows = self.written = self.position = 0
        self.groups = Groups(0)

    def begin(self) -> Groups:
        self.groups, self.position = Groups(self.written), 0
        return self.groups

    def add(self, part: Part, rows: Columns) -> None:
        if "neuron" not in rows:
            self.flush()
        elif not self.held:
            if isinstance(part.item, Grid):
                sample, step, neuron = (int(rows[name][0]) for name in ("sample", "step", "neuron"))
                self.position = (sample * part.item.n_steps + step) * part.item.n_neurons + neuron
            self.groups.starts.append(self.position)
        self.held.append(self.batches.of(part, rows, self.batches.layout.dtypes))
        self.position += len(rows["sample"])
        # Labels are repeated in every row, and may be long.
        if sum(map(len, self.held)) >= GROUP or sum(batch.nbytes for batch in self.held) > 96 * GROUP:
            self.flush()

    def flush(self) -> None:
        import pyarrow as pa

        if self.held:
            table, self.held = pa.Table.from_batches(self.held), []
            self.writer.write_table(table, row_group_size=len(table))
            self.rows, self.written = self.rows + len(table), self.written + 1


class _Cursor:
    def __init__(self, found: Iterator[Any], batches: RecordBatchMaker) -> None:
        self.found, self.batches, self.done = found, batches, 0
        self.left: Any = ()

    def compare(self, part: Part, rows: Columns) -> None:
        expected = self.batches.of(part, rows, self.batches.layout.dtypes)
        while len(expected):
            if not len(self.left):
                self.left = next(self.found, None)
                if self.left is None:
                    raise Differs(f"it ends after row {self.done:,}")
            count = min(len(expected), len(self.left))
            for name, one, other in zip(expected.schema.names, expected[:count].columns, self.left[:count].columns):
                if not _same(one, other):
                    row = next(row for row in range(count) if not _same(one[row : row + 1], other[row : row + 1]))
                    raise Differs(f"row {self.done + row + 1:,} has the {name} {other[row]} against {one[row]}")
            expected, self.left, self.done = expected[count:], self.left[count:], self.done + count


def _same(one: Any, other: Any) -> bool:
    import pyarrow as pa

    if not pa.types.is_floating(one.type):
        return bool(one.equals(other))
    return one.null_count == other.null_count and bool(np.all(same_bits(numpy(one), numpy(other))))
