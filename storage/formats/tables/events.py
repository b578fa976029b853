"""This module reads a table that lists times as events. They keep the file's order within a sample."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.formats.tables.event_rows import EventEntries, choose_layout
from nirflow.storage.formats.tables.roles import Roles
from nirflow.storage.formats.tables.row_keys import GroupCounter, NeuronKeys, SampleKeys, named_codes
from nirflow.storage.formats.tables.row_kinds import EventRows
from nirflow.storage.formats.tables.spill import Spill, SpilledArray, Tape, open_tape
from nirflow.storage.formats.tables.table import EXACT_FLOAT_LIMIT, NODE, Numbering, Table, TableRows
from nirflow.storage.formats.tables.times import TimeReader
from nirflow.storage.model.document import NEURON_COLUMNS, Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.observables import Events
from nirflow.storage.model.time import end_after


def read_events(table: Table, roles: Roles, meaning: EventRows, hints: Hints, spill: Spill) -> Document:
    with open_tape() as parts:
        reader = _EventReader(table, roles, meaning, hints, parts)
        for entries in reader.layout:
            reader.take(entries)
        return reader.document(spill)


class _EventReader:
    def __init__(self, table: Table, roles: Roles, meaning: EventRows, hints: Hints, parts: Tape) -> None:
        self.roles, self.meaning, self.hints, self.parts = roles, meaning, hints, parts
        self.times = TimeReader(table, roles, hints)
        self.neurons = NeuronKeys(table, roles.at.get("neuron"), meaning.synapse)
        self.layout = choose_layout(table, roles, hints, self.times, self.neurons)
        labels = {at: name for at, name in roles.others.items() if at not in (meaning.value, *meaning.synapse)}
        self.samples = SampleKeys(table, roles.at.get("sample"), labels)
        self.nodes, self.names = Numbering(), Numbering()
        self.observables = GroupCounter()
        """Its keys are the codes of a node and of a name."""
        self.runs = GroupCounter()
        """This counts the events of each observable in each sample."""
        self.with_values: set[int] = set()
        self.dts: dict[int, float] = {}
        """These are the observables that have values, and the dt of those that state one."""
        self.highest: dict[int, int] = {}
        """This is the highest key of a neuron in each node."""
        self.step_column = roles.names.index("step") if {"observable", "time_s", "step"} <= set(roles.names) else None
        self.grid_ends: dict[int, list[tuple[float, float]]] = {}
        """For each grid in an export that has lost its metadata, this has the step and the time of a few cells."""

    def take(self, entries: EventEntries) -> None:
        rows, at = entries.rows, self.roles.at
        nodes = named_codes(rows, at.get("node"), self.nodes, NODE)
        items, _ = self.observables.add(nodes, named_codes(rows, at.get("observable"), self.names, self.meaning.name))
        columns = {"item": items.astype(np.int32), "sample": self.samples.of(rows).astype(np.int32)}
        if (column := self.meaning.value) is not None:
            columns["value"] = rows.numbers(column)
            has_value = ~np.isnan(columns["value"])
            if not has_value.all():
                has_value = rows.are_filled(column)
            self.with_values.update(np.unique(items[has_value]).tolist())
        if "dt" in at:
            self._note_dts(rows, items)
        if self.step_column is not None:
            self._note_grids(rows, items, self.step_column)
        columns = {name: values[entries.origin] for name, values in columns.items()}
        self._note_highest(entries, nodes[entries.origin])
        self.runs.add(columns["item"][entries.timed], columns["sample"][entries.timed])
        self.parts.add(**columns, key=entries.key, time=entries.time, timed=entries.timed, named=entries.named)

    def _note_dts(self, rows: TableRows, items: Values) -> None:
        steps = rows.numbers(self.roles.at["dt"])
        found, firsts, inverse = np.unique(items, return_index=True, return_inverse=True)
        pairs = zip(found.tolist(), steps[firsts].tolist())
        stated = np.array([self.dts.setdefault(item, dt) for item, dt in pairs])[inverse]
        agrees = np.where(np.isnan(stated), np.isnan(steps), (steps == stated) & (steps > 0))
        rows.refuse(~agrees, self.roles.at["dt"], "one positive dt in all rows")

    def _note_grids(self, rows: TableRows, items: Values, column: int) -> None:
        steps, times = rows.numbers(column), rows.numbers(self.roles.at["time"])
        has_step = ~np.isnan(steps)
        for item in np.unique(items[has_step]).tolist():
            own = np.flatnonzero(has_step & (items == item))
            ends = [(float(steps[row]), float(times[row])) for row in own[[steps[own].argmin(), steps[own].argmax()]]]
            known = self.grid_ends.get(item, []) + ends
            self.grid_ends[item] = [min(known), max(known)]

    def _grid_start(self) -> float | None:
        """Return the start of an export's grids, and note their dt, as their steps and times say them."""
        starts = []
        for item, ((first, early), (last, late)) in self.grid_ends.items():
            if not self.dts.get(item, 0) > 0 and last > first:
                self.dts[item] = float(f"{(late - early) / (last - first):.9g}")
            if (dt := self.dts.get(item, 0)) > 0:
                starts.append(round(early - first * dt, 12 - math.floor(math.log10(max(abs(early), dt)))))
        return min(starts, default=None)

    def _note_highest(self, entries: EventEntries, nodes: Values) -> None:
        codes, inverse = np.unique(nodes[entries.named], return_inverse=True)
        highest = np.zeros(len(codes), np.uint64)
        np.maximum.at(highest, inverse, entries.key[entries.named])
        for node, key in zip(codes.tolist(), highest.tolist()):
            self.highest[node] = max(key, self.highest.get(node, 0))
        if self.hints.neurons and self.neurons.names is None and self.neurons.column is not None:
            beyond = (entries.key >= self.hints.neurons) & (entries.key < EXACT_FLOAT_LIMIT)
            entries.rows.refuse(beyond, self.neurons.column, f"a number below --neurons {self.hints.neurons}")

    def document(self, spill: Spill) -> Document:
        if not self.observables:
            self.observables.add(np.array([self.nodes[NODE]]), np.array([self.names[self.meaning.name]]))
        document = Document("recording", {})
        order = self.samples.order()
        counts = np.zeros((len(self.observables), len(order)), np.int64)
        runs = self.runs.keys(0), np.argsort(order)[self.runs.keys(1)]
        counts[runs] = self.runs.counts
        sizes, known, indices = self._number_neurons(document)
        columns, latest = self._store(spill, counts.cumsum().reshape(counts.shape)[runs] - counts[runs], known, indices)
        t0, t_max = self._time_range(latest, document.assumed)
        nodes, names, start = list(self.nodes), list(self.names), 0
        for (node, name), item in self.observables.groups.items():
            offsets = np.append(0, counts[item].cumsum())
            own: dict[str, Any] = {part: array.section(start, (int(offsets[-1]),)) for part, array in columns.items()}
            if item not in self.with_values and "observable" in self.roles.at:
                own.pop("value", None)
            document.tree.setdefault(nodes[node], {})[names[name]] = Events(
                **own,
                offsets=InMemory(offsets),
                n_neurons=sizes[node],
                t0=t0,
                t_max=t_max,
                kind=self.meaning.kind,
                time_unit=self.times.tick,
                dt=self._dt_of(item),
                # Rows with a dt of their own are an export's, which leaves out the cells that are 0.
                grid_dtype=own["value"].dtype.name if "value" in own and self.dts.get(item, 0) > 0 else None,
                width=int(counts[item].max()) if item in self.grid_ends and self._dt_of(item) is None else None,
            )
            start += int(offsets[-1])
        self.samples.add_to(document)
        return document

    def _dt_of(self, item: int) -> float | None:
        stated = self.dts.get(item, np.nan)
        if stated > 0:
            return stated
        return self.times.unit if self.times.in_steps else None

    def _entries(self, which: str) -> Iterator[dict[str, Values]]:
        """Yield the entries that are `timed` or `named`, with the code of each one's node."""
        nodes = self.observables.keys(0)
        for part in self.parts:
            if part[which].any():
                own = {name: values[part[which]] for name, values in part.items()}
                yield own | {"node": nodes[own["item"]]}

    def _number_neurons(self, document: Document) -> tuple[list[int], GroupCounter | None, Values]:
        """Return the size of each node. If the keys are not the indices, also return them and the index of each."""
        known, columns = None, dict[int, dict[str, Array]]()
        has_long_ids = max(self.highest.values(), default=0) >= EXACT_FLOAT_LIMIT  # too long for an index
        if self.neurons.names is not None or has_long_ids:
            known = GroupCounter()
            for part in self._entries("named"):
                known.add(part["node"], part["key"])
            indices, columns = self.neurons.numbered(known)
            sizes = np.bincount(known.keys(0), minlength=len(self.nodes)).tolist()
        else:
            indices, sizes = np.zeros(0, np.int64), [self.highest.get(code, -1) + 1 for code in self.nodes.values()]
            if self.layout.is_complete:
                sizes = [size or self.layout.fewest_neurons for size in sizes]
            if labels := self.layout.neuron_columns():
                columns = dict.fromkeys(self.nodes.values(), labels)
            elif self.hints.neurons:
                sizes = [max(size, self.hints.neurons) for size in sizes]
            elif not self.layout.is_complete:
                shown = ", ".join(f"{size} for {node}" for node, size in zip(self.nodes, sizes[:10]))
                document.assumed.append(f"--neurons is {shown}, by its highest index")
        if columns:
            document.extras[NEURON_COLUMNS] = {n: columns[code] for n, code in self.nodes.items() if code in columns}
        return sizes, known, indices

    def _store(
        self, spill: Spill, starts: Values, known: GroupCounter | None, indices: Values
    ) -> tuple[dict[str, SpilledArray], Values | None]:
        """Write the events of all observables end to end, each run from its start on. Also return the last time."""
        written = np.zeros(0, self.parts.parts[0]["time"][1] if self.parts.parts else np.float64)
        dtypes = {"idx": np.dtype(np.int64), "time": self.times.stored(written).dtype}
        if self.meaning.value is not None:
            dtypes["value"] = self.parts.dtype("value")
        columns = {name: spill.allot((int(self.runs.counts.sum()),), dtype) for name, dtype in dtypes.items()}
        self.runs.restart()
        latest = None
        for part in self._entries("timed"):
            runs, before = self.runs.add(part["item"], part["sample"])
            part["idx"] = part["key"] if known is None else indices[known.add(part["node"], part["key"])[0]]
            part["time"] = self.times.stored(part["time"])
            last = part["time"].max(keepdims=True)
            latest = last if latest is None or last[0] > latest[0] else latest
            spill.scatter(starts[runs] + before, {array: part[name] for name, array in columns.items()})
        return columns, latest

    def _time_range(self, latest: Values | None, assumed: list[str]) -> tuple[float, float]:
        stated, t_max = self._grid_start(), self.hints.t_max
        t0 = self.hints.t0 if stated is None else stated
        if t0 is None:
            t0 = 0.0
            assumed.append("--t0 is 0 s")
        if t_max is None:
            t_max = t0
            if latest is not None:
                last = self.times.seconds(latest)
                step = max(self._dt_of(item) or 0.0 for item in range(len(self.observables)))
                # A time with a dt starts a step.
                t_max = max(t0, float(f"{last[0] + step:.15g}") if step else end_after(float(last[0]), last.dtype))
            assumed.append(f"--t-max is {t_max} s, where the data ends")
        return t0, t_max
