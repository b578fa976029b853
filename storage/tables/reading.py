"""A table as a recording, in the layout that its columns show."""

from nirflow.storage.document import Document
from nirflow.storage.errors import DataError
from nirflow.storage.hints import Hints
from nirflow.storage.tables.long import read_long
from nirflow.storage.tables.roles import roles
from nirflow.storage.tables.spill import Spill
from nirflow.storage.tables.table import Table
from nirflow.storage.tables.wide import read_wide


def recording(table: Table, hints: Hints, spill: Spill, origin: str) -> Document:
    found = roles(table.header, table.width, hints)
    if table.listed not in (None, found.at.get("time")):
        raise DataError(f"column {(table.listed or 0) + 1} holds lists, which only times may; name it with --columns")
    is_long = "neuron" in found.at or found.rest == "time" or table.listed is not None
    document = (read_long if is_long else read_wide)(table, found, hints, spill)
    document.origin = origin
    return document
