"""A table with a row for each neuron and step, as NEST's multimeter writes it, as grids."""

import numpy as np

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.even_steps import Clock
from nirflow.storage.formats.tables.neurons import Neurons, named_codes
from nirflow.storage.formats.tables.roles import Roles
from nirflow.storage.formats.tables.row_counts import Tally
from nirflow.storage.formats.tables.row_kinds import TraceRows
from nirflow.storage.formats.tables.samples import Samples
from nirflow.storage.formats.tables.spill import Spill, tape
from nirflow.storage.formats.tables.table import NODE, Codes, Table
from nirflow.storage.formats.tables.times import Times
from nirflow.storage.model.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.observables import Grid


def read_long_traces(table: Table, roles: Roles, meaning: TraceRows, hints: Hints, spill: Spill) -> Document:
    """The rows of different neurons may be mixed in any way, but those of one are in the order of time."""
    names = [name for name, _ in meaning.columns.values()]
    if len(set(names)) < len(names):
        raise DataError("two of its columns have one name; name each with --columns")
    advice = (
        f"its column {names[0]} is taken as a signal, with a row for each neuron and step. If the rows are spikes, "
        "give `--spikes spikes`; if they are values at any times, call that column value in --columns"
    )
    times, neurons = Times(table, roles, hints), Neurons(table, roles.at["neuron"])
    labels = {column: name for column, name in roles.others.items() if column not in meaning.columns}
    samples, nodes, known, traces = Samples(table, roles.at.get("sample"), labels), Codes(), Tally(), Tally()
    with tape() as parts, tape() as clocks:
        for rows in table.rows():
            time, missing = times.read(rows)
            rows.refuse(missing, times.column, "a time")
            node = named_codes(rows, roles.at.get("node"), nodes, NODE)
            series, step = traces.add(samples.of(rows), known.add(node, neurons.of(rows, ~missing))[0])
            clocks.add(series=series, step=step, time=time, place=rows.places)
            parts.add(**{str(column): rows.numbers(column) for column in meaning.columns})
        if not traces:  # NEST leaves such a file for each thread that has none of the neurons
            return Document("recording", {NODE: {}}, left_out=[f"the column {name}, which is empty" for name in names])
        order, steps = samples.order(), int(traces.counts.max())
        fewest = int(traces.counts.min()) if len(traces) == len(order) * len(known) else 0
        if fewest != steps:
            raise DataError(f"its neurons have from {fewest} to {steps} rows in a sample; {advice}")
        timing = Clock(clocks, times, table.place_name, advice).timing(steps, hints)
        dtypes = {str(column): parts.dtype(str(column)) for column in meaning.columns}
        if timing.deviation is not None:
            dtypes["time"] = times.stored(next(iter(clocks))["time"]).dtype
        arrays = {name: spill.allot((len(traces) * steps,), dtype) for name, dtype in dtypes.items()}
        # The grids of all nodes lie end to end.
        (indices, columns), node, neuron = neurons.numbered(known), known.keys(0), traces.keys(1)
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
        timing.keep(document, {name: section("time", code) for name, code in nodes.items()}, times.tick)
    if kept := samples.columns():
        document.extras[SAMPLE_COLUMNS] = kept
    document.left_out = samples.left_out() + ["the column dt"] * ("dt" in roles.at)
    return document
