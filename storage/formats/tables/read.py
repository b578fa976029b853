"""This module reads a table as a recording, in the layout that its columns show."""

from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.events import read_events
from nirflow.storage.formats.tables.roles import Roles, find_roles
from nirflow.storage.formats.tables.row_kinds import TraceRows, classify_rows
from nirflow.storage.formats.tables.spill import Spill
from nirflow.storage.formats.tables.table import Table
from nirflow.storage.formats.tables.traces import read_long_traces, read_wide_traces
from nirflow.storage.model.document import Document
from nirflow.storage.model.hints import Hints


def read_recording(table: Table, hints: Hints, spill: Spill, origin: str) -> Document:
    found = find_roles(table, hints)
    if table.listed not in (None, found.at.get("time")):
        raise DataError(f"column {(table.listed or 0) + 1} holds lists, which only times may; name it with --columns")
    table.needed = max((at for role, at in found.at.items() if role != found.rest), default=0) + 1
    if not _is_long(table, found):
        document = read_wide_traces(table, found, hints, spill)
    elif isinstance(rows := classify_rows(table, found, hints), TraceRows):
        document = read_long_traces(table, found, rows, hints, spill)
    else:
        document = read_events(table, found, rows, hints, spill)
    document.origin, document.extras = origin, document.extras | table.extras
    document.left_out = list(dict.fromkeys(table.left_out + found.left_out + document.left_out))
    document.assumed = list(dict.fromkeys(table.assumed + document.assumed))
    return document


def _is_long(table: Table, found: Roles) -> bool:
    """Tell whether the rows are about single neurons. A table of nothing but times has the spikes of one."""
    if "neuron" in found.at or found.rest == "time" or table.listed is not None:
        return True
    has_values = found.rest or "value" in found.at or found.others.keys() - set(table.index)
    return bool(found.at.keys() & {"time", "step"}) and not has_values
