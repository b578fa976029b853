"""Writes a recording's table as CSV."""

import csv
import io
from collections.abc import Callable

import numpy as np

from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.formats.tables import about_column
from nirflow.storage.formats.tables.arrow import arrow
from nirflow.storage.formats.tables.base import Differs, RecordBatchMaker, TableDraft
from nirflow.storage.formats.tables.cells import guarded
from nirflow.storage.formats.tables.layout import Columns, Part, TableLayout
from nirflow.storage.limits import MIB
from nirflow.storage.model.time import seconds
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Writing


class CsvDraft(TableDraft):
    def __init__(self, layout: TableLayout) -> None:
        super().__init__(layout)
        self.dtypes = layout.dtypes | ({"dt": np.dtype(float)} if any(part.item.dt for part in layout.parts) else {})

    def write(self, path: str, writing: Writing) -> None:
        findings, batches = [], RecordBatchMaker(self.layout, guarded)
        with open(path, "wb") as file:
            file.write(self._header())
            for part in self.layout.parts:
                findings += self.send(part, self._printer(batches, part, file.write), writing)
        writing.approve(findings)

    def difference(self, target: Source, executor: Executor) -> str | None:
        file, batches, line = io.BufferedReader(SourceFile(target), MIB), RecordBatchMaker(self.layout, guarded), 1

        def compare(expected: bytes) -> None:
            nonlocal line
            if (found := file.read(len(expected))) != expected:
                at = next((at for at, (a, b) in enumerate(zip(found, expected)) if a != b), len(found))
                raise Differs(line + expected[:at].count(b"\n"))
            line += expected.count(b"\n")

        # A table from before there was a column `about` holds the same rows.
        has_about = target.read(0, len(self._header(False))) != self._header(False)
        try:
            compare(self._header(has_about))
            for part in self.layout.parts:
                self.layout.each(part, executor, self._printer(batches, part, compare, has_about))
        except Differs as where:
            return f"line {where} is not what the recording gives"
        return f"it goes on after line {line - 1}" if file.read(1) else None

    def _header(self, has_about: bool = True) -> bytes:
        names = ["sample", *map(guarded, self.layout.labels), "node", "observable", *self.dtypes]
        names += [about_column.COLUMN] * has_about
        csv.writer(text := io.StringIO()).writerow(names)
        return text.getvalue().removesuffix("\r\n").encode() + b"\n"

    def _printer(
        self, batches: RecordBatchMaker, part: Part, emit: Callable[[bytes], object], has_about: bool = True
    ) -> Callable[[Columns], None]:
        """Each number is the shortest text that gives it back in its observable's own type."""
        import pyarrow.csv

        texts, is_first = (
            arrow(np.array([about_column.SAME, about_column.describe(part.item, self.layout.labels)], object)),
            True,
        )

        def take(rows: Columns) -> None:
            nonlocal is_first
            if part.item.dt:
                rows = rows | {"dt": np.full(len(rows["sample"]), seconds(part.item.dt))}
            batch, text = batches.of(part, rows, self.dtypes | part.dtypes), io.BytesIO()
            if has_about:
                picks = np.zeros(len(batch), np.int8)
                picks[0], is_first = is_first, False
                batch = batch.append_column(about_column.COLUMN, texts.take(arrow(picks)))
            pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False))
            emit(text.getvalue())

        return take
