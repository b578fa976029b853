"""Spike tables and traces as text, with commas, semicolons, tabs, bars or spaces between the cells."""

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables import compressed
from nirflow.storage.formats.tables.base import TableFormat
from nirflow.storage.formats.tables.cells import is_value
from nirflow.storage.formats.tables.csv_exported import read_exported
from nirflow.storage.formats.tables.csv_write import CsvDraft
from nirflow.storage.formats.tables.dialect import Dialect, dialect, names_spikes
from nirflow.storage.formats.tables.layout import TableLayout
from nirflow.storage.formats.tables.names import role_of
from nirflow.storage.formats.tables.read import recording
from nirflow.storage.formats.tables.spill import Spill, parsed
from nirflow.storage.formats.tables.text import TextTable
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document, leaves, show_path
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import WriteOptions

_MOST_TITLES = 10
_NEST_SPIKES = ".gdf"
"""NEST 2 gives it to files of spikes, which are empty if there were none."""
_OTHERS = (b"version https://git-lfs", b"{", b"<")


class Csv(TableFormat):
    name = "csv"
    suffixes = (".csv",)
    is_last_resort = True

    def recognises(self, source: Source) -> bool:
        """Text has no signature. Under another name than .csv, it takes rows of numbers or a header to be a table."""
        if source.stat.is_folder:
            return False
        name = source.location.name.lower()
        name = name.rpartition(".")[0] if name.endswith(compressed.SUFFIXES) else name
        is_named = name.endswith((".csv", _NEST_SPIKES))
        try:
            with compressed.unpacked(source) as file:
                head = file.read(512)
            if not head:  # a run without spikes, if the table has no header
                return name.endswith(_NEST_SPIKES) or (is_named and bool(source.hints.columns))
            if head.lstrip().startswith(_OTHERS) and not head.startswith(b"<NA>"):
                return False
            if is_named or b"\0" in head or head.lstrip().startswith(b"["):
                return is_named
            return _is_table(dialect(source), source.hints.columns or ())
        except DataError:
            return is_named

    def read(self, source: Source) -> Document:
        return parsed(source, _parse)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> CsvDraft:
        return CsvDraft(TableLayout(document, options.largest_block, executor))

    def dropped(self, document: Document) -> list[str]:
        unfit = [
            name
            for name, column in document.sample_columns.items()
            if column.ndim != 1 or column.dtype.kind not in "biufOSU"
        ]
        return [
            "the nesting of nodes, and how the arrays were laid out",
            *(show_path(path) for path, leaf in leaves(document.tree) if isinstance(leaf, Array)),
            *(f"{SAMPLE_COLUMNS}/{name}" for name in unfit),
            *(name for name in document.extras if name not in (SAMPLE_COLUMNS, "order")),
        ]


def _is_table(found: Dialect, columns: tuple[str, ...]) -> bool:
    header, titles = found.header or [], [title for title in found.titles.values() if not title.startswith("#")]
    if not found.body:
        return (names_spikes(header) and not titles) or any(
            title.startswith("# NEST") for title in found.titles.values()
        )
    roles = {role_of(name)[0] for name in header}
    if "neuron" in roles and roles & {"time", "step"}:
        rows = found.body[:5]
        return names_spikes(header) or all(len(row) == len(header) for row in rows)
    numeric = [all(is_value(cell) for cell in row[:50] if cell) for row in found.body[:20]]
    # A lone row of numbers may be part of any text, unless it is all of it and --columns fits it.
    is_enough = len(found.body) > 1 or (not titles and len(columns) == len(found.body[0]))
    return is_enough and sum(numeric) > 0.8 * len(numeric) and len(titles) <= _MOST_TITLES and not found.is_nested


def _parse(source: Source, spill: Spill) -> Document:
    table = TextTable(source)
    exported = read_exported(table, spill)
    return recording(table, source.hints, spill, Csv.name) if exported is None else exported
