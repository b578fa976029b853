"""A table with a row for each step as grids: its columns are the neurons of one, or a signal each."""

import re

import numpy as np

from nirflow.storage.arrays.base import InMemory, Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.even_steps import Clock, Timing
from nirflow.storage.formats.tables.names import natural
from nirflow.storage.formats.tables.roles import Roles, unclear
from nirflow.storage.formats.tables.row_counts import Tally
from nirflow.storage.formats.tables.samples import Samples
from nirflow.storage.formats.tables.spill import Spill, tape
from nirflow.storage.formats.tables.table import NODE, Rows, Table, check_held
from nirflow.storage.formats.tables.times import Times
from nirflow.storage.model.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.observables import Grid

_OWN = ("time", "step", "offset", "sample")
_VALUES = "values"
"""The name of a grid whose columns are neurons. It says nothing of its kind."""
_ADVICE = (
    "give --columns, such as time,neuron if the rows are spikes, or -,v with --dt to take them as even steps without "
    "their times"
)


def read_wide(table: Table, roles: Roles, hints: Hints, spill: Spill) -> Document:
    names = _names(table, roles)
    labels = {column: name for column, name in names.items() if not table.is_numeric(column)}
    labels |= {column: name for column, name in roles.others.items() if column in table.index}
    names = {column: name for column, name in names.items() if column not in labels}
    if not names or "node" in roles.at or "observable" in roles.at:
        raise unclear("this table has no column of neurons, and is no table of traces")
    if list(names.values()) == ["i"] and "time" in roles.at and not (hints.columns or hints.kind_of(f"{NODE}/i")):
        remedy = "give --columns time,neuron if the rows are spikes, as in Brian, or `--signal i`"
        raise DataError(f"the column i may be the neuron's index or a current; {remedy}")
    times = Times(table, roles, hints) if roles.at.keys() & {"time", "step"} else None
    if times is None and hints.dt is None:
        if not hints.columns:
            raise unclear("no column is named as the time, so traces need --dt (such as 1ms)")
        hints.need("this table", "dt")
    hints.use("axes", ("time", "neuron"))
    groups = _groups(names, together=roles.rest == "neuron")
    samples, traces = Samples(table, roles.at.get("sample"), labels), Tally()
    document = Document("recording", {})
    with tape() as parts, tape() as clocks:
        # A column that says which row it is would be filled in a row without values.
        for rows in table.rows() if times or "sample" in roles.at or table.index else table.steps():
            codes = samples.of(rows)
            rows.refuse(np.diff(codes, prepend=len(traces) - 1) < 0, samples.column or 0, "each sample's rows together")
            series, step = traces.add(codes)
            parts.add(**{str(at): _side_by_side(rows, group) for at, group in enumerate(groups.values())})
            clock = {"series": series, "step": step}
            if times:
                time, missing = times.read(rows)
                rows.refuse(missing, times.column, "a time")
                clock |= {"time": time, "place": rows.places}
            clocks.add(**clock)
        order, steps = samples.order(), _length(traces.counts)
        if times:
            timing = Clock(clocks, times, table.place_name, _ADVICE).timing(steps, hints)
        else:
            timing = Timing(hints.t0 or 0.0, hints.dt or 0.0)
            document.assumed += ["--t0 is 0 s"] * (hints.t0 is None)
        arrays = {
            str(at): spill.allot((len(order), steps, len(group)), parts.dtype(str(at)))
            for at, group in enumerate(groups.values())
        }
        if times and timing.deviation is not None:
            arrays["time"] = spill.allot((len(order), steps, 1), times.stored(next(iter(clocks))["time"]).dtype)
            timing.keep(document, {NODE: arrays["time"]}, times.tick)
        rank = np.argsort(order)
        for part, clock in zip(parts, clocks):
            part |= {"time": times.stored(clock["time"])} if times and "time" in arrays else {}
            targets = rank[clock["series"]] * steps + clock["step"]
            starts = [0, *(np.flatnonzero(np.diff(targets) != 1) + 1).tolist()]
            for start, stop in zip(starts, [*starts[1:], len(targets)]):
                for name, array in arrays.items():
                    spill.put(array, int(targets[start]) * array.shape[2], part[name][start:stop])
    document.tree[NODE] = {
        name: Grid(array, timing.dt, timing.t0, "unknown" if name == _VALUES else None)
        for name, array in zip(groups, arrays.values())
    }
    if kept := samples.columns():
        document.extras[SAMPLE_COLUMNS] = kept
    if table.header and len(groups) == 1 < len(names):
        column = InMemory(np.array([names[column] for column in groups[_VALUES]], object))
        document.extras[NEURON_COLUMNS] = {NODE: {"name": column}}
    document.left_out = samples.left_out()
    return document


def _names(table: Table, roles: Roles) -> dict[int, str]:
    """Of the columns that hold values."""
    names = {column: name for column, name in roles.others.items() if column not in table.index}
    names |= {column: _VALUES if role == "value" else role for role, column in roles.at.items() if role not in _OWN}
    if roles.rest and names:
        raise unclear(f"{next(iter(names.values()))!r} cannot stand before neuron...")
    return dict(sorted(names.items())) | {column: roles.names[column] for column in roles.rest_columns}


def _groups(names: dict[int, str], together: bool) -> dict[str, list[int]]:
    """The columns of each observable. Names that differ only by a number, as n0 and n1 do, are neurons."""
    stems = {re.sub(r"\d+", "0", name.lower()) for name in names.values()}
    if together or (len(stems) == 1 and "0" in stems.pop()):
        return {_VALUES: list(names) if together else sorted(names, key=lambda column: natural(names[column].lower()))}
    if len(set(names.values())) < len(names):
        raise unclear("two of its columns have one name")
    return {name: [column] for column, name in names.items()}


def _side_by_side(rows: Rows, columns: list[int]) -> Values:
    values = [rows.numbers(column) for column in columns]
    stacked = np.stack(values, 1)
    for one in values:
        check_held(one, stacked.dtype)
    return stacked


def _length(counts: Values) -> int:
    if not counts.size:
        raise DataError("this table has no rows of numbers")
    if counts.min() != counts.max():
        remedy = "if the rows are spikes, name the neurons' column with --columns"
        raise DataError(
            f"its samples have from {counts.min()} to {counts.max()} rows; traces need one length; {remedy}"
        )
    return int(counts[0])
