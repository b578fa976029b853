"""This module reads and writes tables as text, with commas, semicolons, tabs, bars or spaces between the cells."""

import csv
import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.formats.tables import about_column, compressed
from nirflow.storage.formats.tables.arrow import to_arrow
from nirflow.storage.formats.tables.base import RecordBatchMaker, RowsDiffer, TableDraft, TableFormat
from nirflow.storage.formats.tables.cells import guarded, is_value
from nirflow.storage.formats.tables.csv_exported import read_exported
from nirflow.storage.formats.tables.dialect import Dialect, detect_dialect, is_spike_header
from nirflow.storage.formats.tables.layout import Columns, ObservableRows
from nirflow.storage.formats.tables.read import read_recording
from nirflow.storage.formats.tables.roles import role_of
from nirflow.storage.formats.tables.spill import Spill, parse_into_spill
from nirflow.storage.formats.tables.text import TextTable
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document, leaves, show_path
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.time import seconds
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import WriteOptions, Writing

_MOST_TITLES = 10
_NEST_SPIKES = ".gdf"
"""NEST 2 gives this suffix to files of spikes, which are empty if there were none."""
_OTHER_FORMATS = (b"version https://git-lfs", b"{", b"<")


class Csv(TableFormat):
    name = "csv"
    suffixes = (".csv",)
    is_last_resort = True

    def recognises(self, source: Source) -> bool:
        """Go by the name .csv, as text has no signature. Under another name, look for rows of numbers or a header."""
        if source.stat.is_folder:
            return False
        name = source.location.name.lower()
        name = name.rpartition(".")[0] if name.endswith(compressed.SUFFIXES) else name
        is_named = name.endswith((".csv", _NEST_SPIKES))
        try:
            with compressed.open_decompressed(source) as file:
                head = file.read(512)
            if not head:  # a run without spikes, if the table has no header
                return name.endswith(_NEST_SPIKES) or (is_named and bool(source.hints.columns))
            if head.lstrip().startswith(_OTHER_FORMATS) and not head.startswith(b"<NA>"):
                return False
            if is_named or b"\0" in head or head.lstrip().startswith(b"["):
                return is_named
            return _is_table(detect_dialect(source), source.hints.columns or ())
        except DataError:
            return is_named

    def read(self, source: Source) -> Document:
        return parse_into_spill(source, _parse)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> TableDraft:
        return CsvDraft(document, options, executor)

    def dropped(self, document: Document) -> list[str]:
        labels = document.sample_columns
        unfit = [name for name, column in labels.items() if column.ndim != 1 or column.dtype.kind not in "biufOSU"]
        return [
            "the nesting of nodes, and how the arrays were laid out",
            *(show_path(path) for path, leaf in leaves(document.tree) if isinstance(leaf, Array)),
            *(f"{SAMPLE_COLUMNS}/{name}" for name in unfit),
            *(name for name in document.extras if name not in (SAMPLE_COLUMNS, "order")),
        ]


def _is_table(found: Dialect, columns: tuple[str, ...]) -> bool:
    header, titles = found.header or [], [title for title in found.titles.values() if not title.startswith("#")]
    if not found.body:
        is_from_nest = any(title.startswith("# NEST") for title in found.titles.values())
        return is_from_nest or (is_spike_header(header) and not titles)
    roles = {role_of(name)[0] for name in header}
    if "neuron" in roles and roles & {"time", "step"}:
        return is_spike_header(header) or all(len(row) == len(header) for row in found.body[:5])
    numeric = [all(is_value(cell) for cell in row[:50] if cell) for row in found.body[:20]]
    # A lone row of numbers may be part of any text, unless it is all of it and --columns fits it.
    is_enough = len(found.body) > 1 or (not titles and len(columns) == len(found.body[0]))
    return is_enough and sum(numeric) > 0.8 * len(numeric) and len(titles) <= _MOST_TITLES and not found.is_nested


def _parse(source: Source, spill: Spill) -> Document:
    table = TextTable(source)
    exported = read_exported(table, spill)
    return read_recording(table, source.hints, spill, Csv.name) if exported is None else exported


class CsvDraft(TableDraft):
    def __init__(self, document: Document, options: WriteOptions, executor: Executor) -> None:
        super().__init__(document, options, executor)
        has_dt = any(observable.item.dt for observable in self.layout.observables)
        self.dtypes = self.layout.dtypes | ({"dt": np.dtype(float)} if has_dt else {})

    def write(self, path: str, writing: Writing) -> None:
        with open(path, "wb") as file:
            findings = self._print(file.write, True, writing.executor, writing)
        writing.approve(findings)

    def difference(self, target: Source, executor: Executor) -> str | None:
        file, line = io.BufferedReader(SourceFile(target), MIB), 1

        def compare(expected: bytes) -> None:
            nonlocal line
            if (found := file.read(len(expected))) != expected:
                at = next((at for at, (a, b) in enumerate(zip(found, expected)) if a != b), len(found))
                raise RowsDiffer(line + expected[:at].count(b"\n"))
            line += expected.count(b"\n")

        # A table without the column `about`, as older releases wrote it, holds the same rows.
        has_about = target.read(0, len(self._header(False))) != self._header(False)
        try:
            self._print(compare, has_about, executor)
        except RowsDiffer as where:
            return f"line {where} is not what the recording gives"
        return f"it goes on after line {line - 1}" if file.read(1) else None

    def _header(self, has_about: bool) -> bytes:
        names = ["sample", *map(guarded, self.layout.labels), "node", "observable", *self.dtypes]
        text = io.StringIO()
        csv.writer(text).writerow([*names, about_column.COLUMN] if has_about else names)
        return text.getvalue().removesuffix("\r\n").encode() + b"\n"

    def _print(
        self, emit: Callable[[bytes], object], has_about: bool, executor: Executor, writing: Writing | None = None
    ) -> list[Finding]:
        """Emit the whole table. A number is the shortest text that gives it back in its observable's own type."""
        import pyarrow.csv

        batches, findings, described = RecordBatchMaker(self.layout, guarded), [], set()

        def take(observable: ObservableRows, abouts: Any, rows: Columns) -> None:
            if observable.item.dt:
                rows = rows | {"dt": np.full(len(rows["sample"]), seconds(observable.item.dt))}
            batch, text = batches.make(observable, rows, self.dtypes | observable.dtypes), io.BytesIO()
            if has_about:
                picks = np.zeros(len(batch), np.int8)
                picks[0] = observable not in described
                described.add(observable)
                batch = batch.append_column(about_column.COLUMN, abouts.take(to_arrow(picks)))
            pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False))
            emit(text.getvalue())

        emit(self._header(has_about))
        for observable in self.layout.observables:
            about = about_column.describe(observable.item, self.layout.labels)
            abouts = to_arrow(np.array([about_column.SAME, about], object))
            findings += observable.send(functools.partial(take, observable, abouts), executor, writing)
        return findings
