"""A table with a row for each event, or for each neuron, as events. Rows keep their order within a sample."""

import collections
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage.array import InMemory, Values
from nirflow.storage.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document
from nirflow.storage.errors import DataError
from nirflow.storage.hints import Hints
from nirflow.storage.observables import Events
from nirflow.storage.tables.roles import Roles
from nirflow.storage.tables.samples import Samples, natural
from nirflow.storage.tables.spill import Spill, Spilled, Tape, tape
from nirflow.storage.tables.table import NODE, Codes, Rows, Table
from nirflow.storage.timing.steps import just_past
from nirflow.storage.timing.units import in_seconds


@dataclass
class _Observable:
    node: str
    name: str
    counts: collections.Counter[int] = field(default_factory=collections.Counter)
    """Of events, by the code of their sample."""
    has_values: bool = False
    dt: float | None = None
    columns: dict[str, Spilled] = field(default_factory=dict)


def read_long(table: Table, roles: Roles, hints: Hints, spill: Spill) -> Document:
    reader = _Reader(table, roles, hints)
    with tape() as parts:
        for rows in reader.rows:
            reader.take(rows, parts)
        return reader.document(parts, spill)


class _Reader:
    def __init__(self, table: Table, roles: Roles, hints: Hints) -> None:
        self.table, self.hints, self.at = table, hints, dict(roles.at)
        self.is_ragged = roles.rest == "time" or table.listed is not None
        self.in_steps = "time" not in self.at
        if self.in_steps:
            hints.need("this table of steps", "dt")
        self.unit = (hints.dt or 1.0) if self.in_steps else roles.time_unit(hints)
        self.clock = self.at["step" if self.in_steps else "time"]
        self.names = None if "neuron" not in self.at or table.is_numeric(self.at["neuron"]) else Codes()
        self.rows = table.unrolled(self.clock, "neuron" not in self.at) if self.is_ragged else table.rows()
        self.at.setdefault("neuron", table.width if table.listed is not None else self.clock + 1)
        self.samples = Samples(table, self.at.get("sample"), roles.others)
        self.left_out = roles.skipped + ["the column of steps"] * ("step" in self.at and not self.in_steps)
        self.nodes, self.kinds = Codes(), Codes()
        self.observables: dict[int, _Observable] = {}
        """By the codes of its node and its name, in one number."""
        self.neurons: dict[str, set[int]] = collections.defaultdict(set)
        """By node: the codes of their names, or the highest index."""
        self.dtypes: dict[str, Any] = {"idx": np.int64, "time": np.float64, "value": np.float64}
        self.latest = self.past = -np.inf

    def take(self, rows: Rows, parts: Tape) -> None:
        times = rows.numbers(self.clock)
        timed, named = ~np.isnan(times), np.ones(len(rows), bool)
        if not timed.all():  # a row with neither a time nor a neuron stands for a silent sample
            named = np.array(rows.texts(self.at["neuron"]), object) != ""
            empty = np.array(rows.texts(self.clock), object) == ""
            rows.refuse(~timed & ~(empty if self.is_ragged else empty & ~named), self.clock, "a time")
        rows.refuse(np.isinf(times), self.clock, "a time")
        columns = {"idx": self._neurons(rows, named), "time": self._times(rows, times, timed)}
        if "value" in self.at:
            columns["value"] = rows.numbers(self.at["value"])
        self.dtypes |= {name: values.dtype for name, values in columns.items()}
        samples = self.samples.of(rows)
        keys = self._codes(rows, "node", self.nodes) << 32 | self._codes(rows, "observable", self.kinds)
        valued = np.zeros(len(rows), bool) if "value" not in self.at else ~np.isnan(columns["value"])
        if "value" in self.at and not valued.all():
            valued = np.array(rows.texts(self.at["value"]), object) != ""
        steps = rows.numbers(self.at["dt"]) if "dt" in self.at else None
        for key in dict.fromkeys(keys.tolist()):
            own, item = keys == key, self._observable(key)
            found, counts = np.unique(samples[own & timed], return_counts=True)
            item.counts.update(dict(zip(found.tolist(), counts.tolist())))
            item.has_values |= bool(valued[own].any())
            if steps is not None and not np.isnan(steps[own]).all():
                item.dt = item.dt or float(steps[own][0])
                rows.refuse(own & ~((steps == item.dt) & (steps > 0)), self.at["dt"], "one positive dt in all rows")
            if (idx := columns["idx"][own & named]).size:
                known = self.neurons[item.node]
                self.neurons[item.node] = (
                    {max(int(idx.max()), *known, 0)} if self.names is None else known | {*idx.tolist()}
                )
        parts.add(key=keys[timed], sample=samples[timed], **{name: values[timed] for name, values in columns.items()})

    def _neurons(self, rows: Rows, named: Values) -> Values:
        column = self.at["neuron"]
        if self.names is not None:
            idx = self.names.of(rows.texts(column))
            rows.refuse(named & (idx == self.names.get("", -1)), column, "a neuron")
            return idx
        idx = rows.counts(column, named, "a neuron's number")
        if self.hints.neurons:
            rows.refuse(idx >= self.hints.neurons, column, f"a number below --neurons {self.hints.neurons}")
        return idx

    def _times(self, rows: Rows, times: Values, timed: Values) -> Values:
        """In seconds, unless they are whole numbers by their type: those stay ticks."""
        if self.in_steps:
            times = rows.counts(self.clock, timed, "a step")
        elif times.dtype.kind == "f":
            times = in_seconds(times, self.unit)
        if timed.any():
            end = times[timed].max(keepdims=True)
            end = end if times.dtype.kind == "f" else in_seconds(end + self.in_steps, self.unit)
            self.latest = max(self.latest, float(end[0]))
            self.past = just_past(self.latest, end.dtype)
        return times

    def _codes(self, rows: Rows, role: str, codes: Codes) -> Values:
        if role not in self.at:
            return np.zeros(len(rows), np.int64)
        found = codes.of(rows.texts(self.at[role]))
        rows.refuse(found == codes.get("", -1), self.at[role], f"the name of its {role}")
        return found

    def _observable(self, key: int) -> _Observable:
        if key not in self.observables:
            node = list(self.nodes)[key >> 32] if self.nodes else NODE
            name = list(self.kinds)[key % 2**32] if self.kinds else "values" if "value" in self.at else "spikes"
            self.observables[key] = _Observable(node, name)
        return self.observables[key]

    def document(self, parts: Tape, spill: Spill) -> Document:
        if not self.observables:
            self._observable(0)
        document = Document("recording", {}, assumed=list(self.table.assumed))
        t0, t_max = self._span(document.assumed)
        order, ranks, places = self.samples.order(), {}, {}
        sizes = {item.node: 0 for item in self.observables.values()}
        for node in sizes:
            sizes[node], ranks[node] = self._size(node, document)
        for key, item in self.observables.items():
            offsets = np.array([0, *itertools.accumulate(item.counts[code] for code in order.tolist())], np.int64)
            places[key] = offsets[:-1][np.argsort(order)]
            names = ("idx", "time", "value")[: 2 + item.has_values]
            item.columns = {name: spill.allot((int(offsets[-1]),), self.dtypes[name]) for name in names}
            columns: dict[str, Any] = item.columns
            document.tree.setdefault(item.node, {})[item.name] = Events(
                **columns,
                offsets=InMemory(offsets),
                n_neurons=sizes[item.node],
                t0=t0,
                t_max=t_max,
                time_unit=None if columns["time"].dtype.kind == "f" else self.unit,
                dt=item.dt or (self.unit if self.in_steps else None),
            )
        for part in parts:
            for key in np.unique(part["key"]).tolist():
                item = self.observables[key]
                own = {name: values[part["key"] == key] for name, values in part.items()}
                if (rank := ranks[item.node]) is not None:
                    own["idx"] = rank[own["idx"]]
                _scatter(own, item.columns, places[key], spill)
        if labels := self.samples.columns():
            document.extras[SAMPLE_COLUMNS] = labels
        document.left_out = self.table.left_out + self.left_out + self.samples.left_out()
        return document

    def _span(self, assumed: list[str]) -> tuple[float, float]:
        t0, t_max = self.hints.t0, self.hints.t_max
        if t0 is None:
            t0 = 0.0
            assumed.append("--t0 is 0 s")
        if t_max is None:
            step = max(item.dt or 0.0 for item in self.observables.values())  # a time with a dt starts a step
            end = float(f"{self.latest + step:.15g}") if step else self.past
            t_max = max(t0, self.latest if self.in_steps else end)
            assumed.append(f"--t-max is {t_max} s, where the data ends")
        return t0, t_max

    def _size(self, node: str, document: Document) -> tuple[int, Values | None]:
        """How many neurons a node has, and if they have names, the index of each name's code."""
        if self.names is None:
            if not self.hints.neurons:
                size = max(self.neurons[node], default=-1) + 1
                document.assumed.append(f"--neurons is {size} for {node}, by its highest index")
            return self.hints.neurons or size, None
        names = list(self.names)
        codes = sorted(self.neurons[node], key=lambda code: natural(names[code]))
        if self.hints.neurons not in (None, len(codes)):
            raise DataError(f"--neurons is {self.hints.neurons}, but the table names {len(codes)} neurons of {node}")
        rank = np.zeros(len(names), np.int64)
        rank[codes] = np.arange(len(codes))
        column = InMemory(np.array([names[code] for code in codes], object))
        document.extras.setdefault(NEURON_COLUMNS, {})[node] = {"name": column}
        return len(codes), rank


def _scatter(part: dict[str, Values], columns: dict[str, Spilled], places: Values, spill: Spill) -> None:
    """Write each sample's rows at its entry of `places`, and move that on."""
    order = np.argsort(part["sample"], kind="stable")
    samples, firsts, counts = np.unique(part["sample"][order], return_index=True, return_counts=True)
    starts = places[samples]
    places[samples] += counts
    apart = np.append(True, starts[1:] != starts[:-1] + counts[:-1])
    for name, column in columns.items():
        for start, values in zip(starts[apart].tolist(), np.split(part[name][order], firsts[apart][1:])):
            spill.put(column, start, values)
