"""This module reads tables of traces as grids. A row is a step of all neurons, or of one."""

import itertools
import re

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.even_steps import StepFitter, Timing
from nirflow.storage.formats.tables.roles import Roles, unclear_layout
from nirflow.storage.formats.tables.row_keys import GroupCounter, NeuronKeys, SampleKeys, named_codes, natural_key
from nirflow.storage.formats.tables.row_kinds import TraceRows
from nirflow.storage.formats.tables.spill import Spill, open_tape
from nirflow.storage.formats.tables.table import NODE, Numbering, Table, TableRows, check_held
from nirflow.storage.formats.tables.times import TimeReader
from nirflow.storage.model.document import NEURON_COLUMNS, Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.observables import Grid

_ROW_ROLES = ("time", "step", "offset", "sample")
_VALUES = "values"
"""A grid whose columns are neurons has this name, which says nothing of its kind."""
_WIDE_ADVICE = (
    "give --columns, such as time,neuron if the rows are spikes, or -,v with --dt to take them as even steps without "
    "their times"
)


def read_wide_traces(table: Table, roles: Roles, hints: Hints, spill: Spill) -> Document:
    """Read a row for each step. The columns are the neurons of one grid, or a signal each."""
    names = _value_columns(table, roles)
    labels = {column: name for column, name in names.items() if not table.is_numeric(column)}
    labels |= {column: name for column, name in roles.others.items() if column in table.index}
    names = {column: name for column, name in names.items() if column not in labels}
    if not names or "node" in roles.at or "observable" in roles.at:
        raise unclear_layout("this table has no column of neurons, and is no table of traces")
    if list(names.values()) == ["i"] and "time" in roles.at and not (hints.columns or hints.kind_of(f"{NODE}/i")):
        remedy = "give --columns time,neuron if the rows are spikes, as in Brian, or `--signal i`"
        raise DataError(f"the column i may be the neuron's index or a current; {remedy}")
    times = TimeReader(table, roles, hints) if roles.at.keys() & {"time", "step"} else None
    if times is None and hints.dt is None:
        if not hints.columns:
            raise unclear_layout("no column is named as the time, so traces need --dt (such as 1ms)")
        hints.need("this table", "dt")
    hints.use("axes", ("time", "neuron"))
    groups = _group_columns(names, together=roles.rest == "neuron")
    samples, traces = SampleKeys(table, roles.at.get("sample"), labels), GroupCounter()
    document = Document("recording", {})
    with open_tape() as parts, open_tape() as clocks:
        # A column that says which row it is would be filled in a row without values.
        has_row_labels = times or "sample" in roles.at or table.index
        read_rows = table.rows if has_row_labels else table.steps
        for rows in read_rows():
            codes = samples.of(rows)
            rows.refuse(np.diff(codes, prepend=len(traces) - 1) < 0, samples.column or 0, "each sample's rows together")
            series, step = traces.add(codes)
            parts.add(**{str(at): _side_by_side(rows, group) for at, group in enumerate(groups.values())})
            clock = {"series": series, "step": step}
            if times:
                clock |= {"time": times.read_all(rows), "place": rows.places}
            clocks.add(**clock)
        order, steps = samples.order(), _common_length(traces.counts)
        if times:
            timing = StepFitter(clocks, times, table.place_name, _WIDE_ADVICE).fit(steps, hints)
        else:
            timing = Timing(hints.t0 or 0.0, hints.dt or 0.0)
            if hints.t0 is None:
                document.assumed.append("--t0 is 0 s")
        arrays = {
            str(at): spill.allot((len(order), steps, len(group)), parts.dtype(str(at)))
            for at, group in enumerate(groups.values())
        }
        if times and timing.deviation is not None:
            arrays["time"] = spill.allot((len(order), steps, 1), times.stored(next(iter(clocks))["time"]).dtype)
            timing.keep_times(document, {NODE: arrays["time"]}, times.tick)
        rank = np.argsort(order)
        for part, clock in zip(parts, clocks):
            if times and "time" in arrays:
                part["time"] = times.stored(clock["time"])
            targets = rank[clock["series"]] * steps + clock["step"]
            breaks = np.flatnonzero(np.diff(targets) != 1) + 1
            for start, stop in itertools.pairwise([0, *breaks.tolist(), len(targets)]):
                for name, array in arrays.items():
                    spill.put(array, int(targets[start]) * array.shape[2], part[name][start:stop])
    document.tree[NODE] = {
        name: Grid(array, timing.dt, timing.t0, "unknown" if name == _VALUES else None)
        for name, array in zip(groups, arrays.values())
    }
    samples.add_to(document)
    if table.header and len(groups) == 1 < len(names):
        column = InMemory(np.array([names[column] for column in groups[_VALUES]], object))
        document.extras[NEURON_COLUMNS] = {NODE: {"name": column}}
    return document


def _value_columns(table: Table, roles: Roles) -> dict[int, str]:
    """Return the names of the columns that hold values."""
    names = {column: name for column, name in roles.others.items() if column not in table.index}
    for role, column in roles.at.items():
        if role not in _ROW_ROLES:
            names[column] = _VALUES if role == "value" else role
    if roles.rest and names:
        raise unclear_layout(f"{next(iter(names.values()))!r} cannot stand before neuron...")
    return dict(sorted(names.items())) | {column: roles.names[column] for column in roles.rest_columns}


def _group_columns(names: dict[int, str], together: bool) -> dict[str, list[int]]:
    """Return the columns of each observable. Names that differ only by a number, as n0 and n1 do, are neurons."""
    stems = {re.sub(r"\d+", "0", name.lower()) for name in names.values()}
    if together:
        return {_VALUES: list(names)}
    if len(stems) == 1 and "0" in stems.pop():
        return {_VALUES: sorted(names, key=lambda column: natural_key(names[column].lower()))}
    if len(set(names.values())) < len(names):
        raise unclear_layout("two of its columns have one name")
    return {name: [column] for column, name in names.items()}


def _side_by_side(rows: TableRows, columns: list[int]) -> Values:
    values = [rows.numbers(column) for column in columns]
    stacked = np.stack(values, 1)
    for one in values:
        check_held(one, stacked.dtype)
    return stacked


def _common_length(counts: Values) -> int:
    if not counts.size:
        raise DataError("this table has no rows of numbers")
    if counts.min() != counts.max():
        remedy = "if the rows are spikes, name the neurons' column with --columns"
        raise DataError(
            f"its samples have from {counts.min()} to {counts.max()} rows; traces need one length; {remedy}"
        )
    return int(counts[0])


def read_long_traces(table: Table, roles: Roles, meaning: TraceRows, hints: Hints, spill: Spill) -> Document:
    """Read a row for each neuron and step, as NEST's multimeter writes them.

    The rows of different neurons may be mixed in any way, but those of one are in the order of time.
    """
    names = [name for name, _ in meaning.columns.values()]
    if len(set(names)) < len(names):
        raise DataError("two of its columns have one name; name each with --columns")
    advice = (
        f"its column {names[0]} is taken as a signal, with a row for each neuron and step. If the rows are spikes, "
        "give `--spikes spikes`; if they are values at any times, call that column value in --columns"
    )
    times, neurons = TimeReader(table, roles, hints), NeuronKeys(table, roles.at["neuron"])
    labels = {column: name for column, name in roles.others.items() if column not in meaning.columns}
    samples = SampleKeys(table, roles.at.get("sample"), labels)
    nodes, known, traces = Numbering(), GroupCounter(), GroupCounter()
    with open_tape() as parts, open_tape() as clocks:
        for rows in table.rows():
            time = times.read_all(rows)
            node = named_codes(rows, roles.at.get("node"), nodes, NODE)
            sample = samples.of(rows)
            neuron, _ = known.add(node, neurons.of(rows, np.ones(len(rows), bool)))
            series, step = traces.add(sample, neuron)
            clocks.add(series=series, step=step, time=time, place=rows.places)
            parts.add(**{str(column): rows.numbers(column) for column in meaning.columns})
        if not traces:  # NEST leaves such a file for each thread that has none of the neurons
            return Document("recording", {NODE: {}}, left_out=[f"the column {name}, which is empty" for name in names])
        order, steps = samples.order(), int(traces.counts.max())
        fewest = int(traces.counts.min()) if len(traces) == len(order) * len(known) else 0
        if fewest != steps:
            raise DataError(f"its neurons have from {fewest} to {steps} rows in a sample; {advice}")
        timing = StepFitter(clocks, times, table.place_name, advice).fit(steps, hints)
        dtypes = {str(column): parts.dtype(str(column)) for column in meaning.columns}
        if timing.deviation is not None:
            dtypes["time"] = times.stored(next(iter(clocks))["time"]).dtype
        arrays = {name: spill.allot((len(traces) * steps,), dtype) for name, dtype in dtypes.items()}
        # The grids of all nodes lie end to end.
        indices, columns = neurons.numbered(known)
        node, neuron = known.keys(0), traces.keys(1)
        sizes = np.bincount(node)
        starts, strides = (sizes.cumsum() - sizes) * len(order) * steps, sizes[node[neuron]]
        firsts = starts[node[neuron]] + np.argsort(order)[traces.keys(0)] * steps * strides + indices[neuron]
        for part, clock in zip(parts, clocks):
            part["time"] = times.stored(clock["time"])
            positions = firsts[clock["series"]] + clock["step"] * strides[clock["series"]]
            spill.scatter(positions, {array: part[name] for name, array in arrays.items()})

    def section(column: object, code: int) -> Array:
        return arrays[str(column)].section(int(starts[code]), (len(order), steps, int(sizes[code])))

    document = Document("recording", {}, {NEURON_COLUMNS: {name: columns[code] for name, code in nodes.items()}})
    for node_name, code in nodes.items():
        document.tree[node_name] = {
            name: Grid(section(column, code), timing.dt, timing.t0, kind)
            for column, (name, kind) in meaning.columns.items()
        }
    if timing.deviation is not None:
        timing.keep_times(document, {name: section("time", code) for name, code in nodes.items()}, times.tick)
    samples.add_to(document)
    if "dt" in roles.at:
        document.left_out.append("the column dt")
    return document
