"""Spike tables and traces as text, with commas, semicolons, tabs or spaces between the cells."""

from nirflow.storage.array import Array
from nirflow.storage.document import SAMPLE_COLUMNS, Document, leaves, show
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.runner import Runner
from nirflow.storage.tables.cells import is_number
from nirflow.storage.tables.csv_draft import CsvDraft
from nirflow.storage.tables.dialect import dialect, names_spikes
from nirflow.storage.tables.layout import Layout
from nirflow.storage.tables.reading import recording
from nirflow.storage.tables.roles import role_of
from nirflow.storage.tables.spill import Spill, parsed
from nirflow.storage.tables.target import TableFormat
from nirflow.storage.tables.text import TextTable
from nirflow.storage.writing import WriteOptions

_MOST_TITLES = 10
_OTHERS = (b"version https://git-lfs", b"{", b"<")


class Csv(TableFormat):
    name = "csv"
    suffixes = (".csv",)
    is_last_resort = True

    def recognises(self, source: Source) -> bool:
        """Text has no signature. Under another name than .csv, it takes rows of numbers to be a table."""
        if source.stat.is_folder or not (head := source.read(0, 512)) or head.lstrip().startswith(_OTHERS):
            return False
        if source.location.name.lower().endswith(self.suffixes):
            return True
        try:
            found = None if b"\0" in head or head.lstrip().startswith(b"[") else dialect(source)
        except DataError:
            return False
        if not found or not found.body:
            return False
        header = found.header or []
        if {"time", "neuron"} <= {role_of(name)[0] for name in header}:
            rows = found.body[:5]
            return names_spikes(header) or (len(rows) > 1 and all(len(row) == len(header) for row in rows))
        numeric = [all(is_number(cell) for cell in row[:50] if cell) for row in found.body[:20]]
        is_plain = len(found.body) > 1 and sum(numeric) > 0.8 * len(numeric)
        return is_plain and len(found.titles) <= _MOST_TITLES and not found.is_nested

    def read(self, source: Source) -> Document:
        return parsed(source, _parse)

    def draft(self, document: Document, options: WriteOptions, runner: Runner) -> CsvDraft:
        return CsvDraft(Layout(document, options.largest_block, runner))

    def dropped(self, document: Document) -> list[str]:
        unfit = [
            name
            for name, column in document.sample_columns.items()
            if column.ndim != 1 or column.dtype.kind not in "biufOSU"
        ]
        return [
            "the shapes, types and durations of the observables",
            *(show(path) for path, leaf in leaves(document.tree) if isinstance(leaf, Array)),
            *(f"{SAMPLE_COLUMNS}/{name}" for name in unfit),
            *(name for name in document.extras if name not in (SAMPLE_COLUMNS, "order")),
        ]


def _parse(source: Source, spill: Spill) -> Document:
    return recording(TextTable(source), source.hints, spill, Csv.name)
