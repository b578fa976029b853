"""Parquet: any program's spike tables and traces, and nirflow's own, whose metadata gives the whole recording back."""

from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables import parquet_metadata
from nirflow.storage.formats.tables.arrow import ATOM, opened
from nirflow.storage.formats.tables.base import TableFormat
from nirflow.storage.formats.tables.layout import TableLayout
from nirflow.storage.formats.tables.parquet_write import ParquetDraft
from nirflow.storage.formats.tables.read import recording
from nirflow.storage.formats.tables.spill import Spill, parsed
from nirflow.storage.model.document import Document
from nirflow.storage.model.numpy_notes import KEY as NUMPY
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import WriteOptions


class Parquet(TableFormat):
    name = "parquet"
    suffixes = (".parquet",)

    def recognises(self, source: Source) -> bool:
        return not source.stat.is_folder and source.read(0, 4) == b"PAR1"

    def read(self, source: Source) -> Document:
        with opened(source) as file:
            found = parquet_metadata.found_in(file.metadata)
        return parsed(source, _parse) if found is None else parquet_metadata.restored(source, found)

    def dropped(self, document: Document) -> list[str]:
        return [f"{NUMPY}/{name}" for name in document.extras.get(NUMPY, {})]

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> ParquetDraft:
        return ParquetDraft(TableLayout(document, options.largest_block, executor))


def _parse(source: Source, spill: Spill) -> Document:
    from nirflow.storage.formats.tables.columnar import ColumnarTable

    spill.min_read_bytes = ATOM
    with opened(source) as file:
        return recording(ColumnarTable(file), source.hints, spill, Parquet.name)
