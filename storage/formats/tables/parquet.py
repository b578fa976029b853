"""This module reads any program's Parquet tables, and writes ones whose metadata gives the whole recording back."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import same_bits
from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables import parquet_metadata
from nirflow.storage.formats.tables.arrow import MIN_READ_BYTES, open_parquet, to_numpy
from nirflow.storage.formats.tables.base import RecordBatchMaker, RowsDiffer, TableDraft, TableFormat
from nirflow.storage.formats.tables.layout import ROWS, Columns, ObservableRows
from nirflow.storage.formats.tables.parquet_read import GROUP, RowGroups
from nirflow.storage.formats.tables.read import read_recording
from nirflow.storage.formats.tables.spill import Spill, parse_into_spill
from nirflow.storage.model.document import Document
from nirflow.storage.model.numpy_notes import KEY as NUMPY
from nirflow.storage.model.observables import Grid
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import WriteOptions, Writing


class Parquet(TableFormat):
    name = "parquet"
    suffixes = (".parquet",)

    def recognises(self, source: Source) -> bool:
        return not source.stat.is_folder and source.read(0, 4) == b"PAR1"

    def read(self, source: Source) -> Document:
        with open_parquet(source) as file:
            found = parquet_metadata.parse(file.metadata)
        return parse_into_spill(source, _parse) if found is None else parquet_metadata.restore_document(source, found)

    def dropped(self, document: Document) -> list[str]:
        return [f"{NUMPY}/{name}" for name in document.extras.get(NUMPY, {})]

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> TableDraft:
        return ParquetDraft(document, options, executor)


def _parse(source: Source, spill: Spill) -> Document:
    from nirflow.storage.formats.tables.columnar import ColumnarTable

    spill.min_read_bytes = MIN_READ_BYTES
    with open_parquet(source) as file:
        return read_recording(ColumnarTable(file), source.hints, spill, Parquet.name)


class ParquetDraft(TableDraft):
    def __init__(self, document: Document, options: WriteOptions, executor: Executor) -> None:
        super().__init__(document, options, executor)
        self.described = parquet_metadata.describe(self.layout)

    def write(self, path: str, writing: Writing) -> None:
        import pyarrow.parquet as pq

        batches, findings, groups = RecordBatchMaker(self.layout), [], []
        schema = batches.schema(self.layout.dtypes)
        # Real values seldom repeat, so a dictionary of them would only cost time.
        repeating = [name for name in schema.names if name != "value" or self.layout.dtypes[name].kind != "f"]
        options = {"compression": "zstd", "use_dictionary": repeating, "write_page_checksum": True}
        with open(path, "wb") as file, pq.ParquetWriter(file, schema, **options) as writer:
            output = _RowGroupWriter(writer, batches)
            for observable in self.layout.observables:
                groups.append(output.begin())
                findings += observable.send(functools.partial(output.add, observable), writing.executor, writing)
                output.flush()
            writer.add_key_value_metadata(parquet_metadata.serialise(self.described, groups, output.rows))
        writing.approve(findings)

    def difference(self, target: Source, executor: Executor) -> str | None:
        batches = RecordBatchMaker(self.layout)
        with open_parquet(target) as file:
            found = parquet_metadata.parse(file.metadata) or {}
            if any(found.get(key) != value for key, value in self.described.items()):
                return "its metadata describes another recording"
            if file.schema_arrow != batches.schema(self.layout.dtypes):
                return "it has other columns"
            cursor = _RowComparer(file.iter_batches(ROWS, use_threads=False), batches)
            try:
                for observable in self.layout.observables:
                    observable.send(functools.partial(cursor.compare, observable), executor)
            except RowsDiffer as difference:
                return str(difference)
            return None if cursor.done == file.metadata.num_rows else f"it goes on after row {cursor.done:,}"


class _RowGroupWriter:
    """This gathers rows into groups. A group holds the events or cells of one observable, or its silent samples."""

    def __init__(self, writer: Any, batches: RecordBatchMaker) -> None:
        self.writer, self.batches, self.held = writer, batches, list[Any]()
        self.rows = self.written = self.position = 0
        self.groups = RowGroups(0)

    def begin(self) -> RowGroups:
        self.groups, self.position = RowGroups(self.written), 0
        return self.groups

    def add(self, observable: ObservableRows, rows: Columns) -> None:
        if "neuron" not in rows:
            self.flush()
        elif not self.held:
            if isinstance(observable.item, Grid):
                sample, step, neuron = (int(rows[name][0]) for name in ("sample", "step", "neuron"))
                self.position = (sample * observable.item.n_steps + step) * observable.item.n_neurons + neuron
            self.groups.starts.append(self.position)
        self.held.append(self.batches.make(observable, rows, self.batches.layout.dtypes))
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


class _RowComparer:
    """This steps through the rows of a file, and compares them with those that are expected."""

    def __init__(self, found: Iterator[Any], batches: RecordBatchMaker) -> None:
        self.found, self.batches, self.done = found, batches, 0
        self.left: Any = ()

    def compare(self, observable: ObservableRows, rows: Columns) -> None:
        expected = self.batches.make(observable, rows, self.batches.layout.dtypes)
        while len(expected):
            if not len(self.left):
                self.left = next(self.found, None)
                if self.left is None:
                    raise RowsDiffer(f"it ends after row {self.done:,}")
            count = min(len(expected), len(self.left))
            for name, one, other in zip(expected.schema.names, expected[:count].columns, self.left[:count].columns):
                if not _same_values(one, other):
                    row = next(at for at in range(count) if not _same_values(one[at : at + 1], other[at : at + 1]))
                    raise RowsDiffer(f"row {self.done + row + 1:,} has the {name} {other[row]} against {one[row]}")
            expected, self.left, self.done = expected[count:], self.left[count:], self.done + count


def _same_values(one: Any, other: Any) -> bool:
    import pyarrow as pa

    if not pa.types.is_floating(one.type):
        return bool(one.equals(other))
    return one.null_count == other.null_count and bool(np.all(same_bits(to_numpy(one), to_numpy(other))))
