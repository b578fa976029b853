"""Tables as targets. They are compared with a recording by their rows, since a CSV does not give one back."""

from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.tables.base import TableFormat
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.writing import WriteOptions
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.report import Result


def table_difference(
    document: Document, target: Source, format: TableFormat, engine: Engine, runner: Runner
) -> str | None:
    if document.kind not in format.kinds:
        return f"a {document.kind} against a table"
    draft = format.draft(document, WriteOptions(engine.largest_block), runner)
    engine.check_fits(draft.cost, "comparing the table")
    return draft.difference(target, runner)


def note_dropped(result: Result, document: Document, format: Format) -> None:
    if isinstance(format, TableFormat) and (dropped := format.dropped(document)):
        result.falls_short(f"a {format.name} file does not hold {dropped[0]}")
        result.findings += [
            finding("left-out", (what,), f"a {format.name} file does not hold this") for what in dropped
        ]
