"""This module finds the events in a table that lists times: long, ragged, or with a column for each neuron."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.roles import SKIP, Roles
from nirflow.storage.formats.tables.row_keys import GroupCounter, NeuronKeys
from nirflow.storage.formats.tables.table import Numbering, Table, TableRows
from nirflow.storage.formats.tables.times import TimeReader
from nirflow.storage.model.hints import Hints

_BY_ROW, _BY_COLUMN = ("neuron", "time"), ("time", "neuron")


@dataclass(frozen=True)
class EventEntries:
    """Each entry is an event, a silent neuron (which is not `timed`) or a silent sample (nor `named`)."""

    rows: TableRows
    key: Values
    """This is the neuron's key, as `NeuronKeys` gives it."""
    time: Values
    timed: Values
    named: Values
    origin: Values | slice
    """This is the row of each entry."""


class LongLayout:
    """In this layout, a row is an event."""

    def __init__(self, table: Table, roles: Roles, times: TimeReader, neurons: NeuronKeys) -> None:
        self.table, self.roles, self.times, self.neurons = table, roles, times, neurons
        self.is_complete = neurons.column is None
        """If true, the table shows all its neurons, the silent ones too."""
        self.fewest_neurons = len(roles.rest_columns) or int(table.listed is None)
        """A complete table without rows has this many neurons."""

    def __iter__(self) -> Iterator[EventEntries]:
        for rows in self.table.rows():
            time, missing = self.times.read(rows)
            named = np.ones(len(rows), bool)
            if missing.any() and self.neurons.column is not None:
                named = self.neurons.are_named(rows)
                rows.refuse(missing & named, self.times.column, "a time")
            named |= ~missing
            yield EventEntries(rows, self.neurons.of(rows, named), time, ~missing, named, slice(None))

    def neuron_columns(self) -> dict[str, Array]:
        return {}


class RaggedLayout(LongLayout):
    """A row has all times of a neuron. If no column names it, it is the next neuron of its sample and node."""

    def __init__(self, table: Table, roles: Roles, times: TimeReader, neurons: NeuronKeys) -> None:
        super().__init__(table, roles, times, neurons)
        self.is_complete = self.is_complete and table.listed is not None
        self.owners = [roles.at[role] for role in ("sample", "node", "observable") if role in roles.at]
        self.labels: dict[int, list[str]] = {}
        """These are the cells of the other columns, if each row is another neuron."""
        if self.is_complete and not self.owners:
            unnamed = [column for column in table.index if not roles.names[column]]
            self.labels = {column: [] for column in (*roles.others, *unnamed) if roles.names[column] != SKIP}
            kept = {f"column {at + 1}" for at in unnamed}
            roles.left_out = [what for what in roles.left_out if what not in kept]
            roles.others = {}

    def __iter__(self) -> Iterator[EventEntries]:
        is_numbered = self.neurons.column is None
        counter = self.table.width if self.table.listed is not None else self.times.column + 1
        owners, neurons_by_owner, last, last_key = Numbering(), GroupCounter(), -1, 0
        for rows in self.table.unrolled(self.times.column, is_numbered):
            time, missing = self.times.read(rows)
            named = self.neurons.are_named(rows) | ~missing if missing.any() else ~missing
            if not is_numbered:
                yield EventEntries(rows, self.neurons.of(rows, named), time, ~missing, named, slice(None))
                continue
            key = rows.numbers(counter).astype(np.int64)
            is_new, last = np.diff(key, prepend=last) > 0, key[-1]
            if self.owners or self.labels:
                new = rows.take(np.flatnonzero(is_new))
                for column, cells in self.labels.items():
                    cells += new.texts(column)
                if self.owners:
                    key = np.append(last_key, neurons_by_owner.add(owners.of(zip(*map(new.texts, self.owners))))[1])
                    key = key[is_new.cumsum()]
            last_key = key[-1]
            yield EventEntries(rows, key.astype(np.uint64), time, ~missing, named, slice(None))

    def neuron_columns(self) -> dict[str, Array]:
        names = self.roles.names
        return {names[at] or "index": InMemory(self.table.typed(at, cells)) for at, cells in self.labels.items()}


class ColumnLayout(LongLayout):
    """A column has all times of a neuron, and is empty below its last."""

    def __iter__(self) -> Iterator[EventEntries]:
        columns = self.roles.rest_columns
        for rows in self.table.rows():
            values, missing = zip(*(self.times.read(rows, column) for column in columns))
            time = np.stack([self.times.stored(one) for one in values] if self.times.has_large else values, 1).ravel()
            origin, key = np.divmod(np.arange(len(time)), len(columns))
            timed = ~np.stack(missing, 1).ravel()
            yield EventEntries(rows, key.astype(np.uint64), time, timed, np.ones(len(time), bool), origin)

    def neuron_columns(self) -> dict[str, Array]:
        names = [self.roles.names[column] for column in self.roles.rest_columns]
        return {"name": InMemory(np.array(names, object))} if self.table.header else {}


def choose_layout(table: Table, roles: Roles, hints: Hints, times: TimeReader, neurons: NeuronKeys) -> LongLayout:
    """Choose the layout. Under `--columns time...`, --axes says whether the rows or the columns are the neurons."""
    if table.listed is not None:
        return RaggedLayout(table, roles, times, neurons)
    if roles.rest != "time":
        return LongLayout(table, roles, times, neurons)
    if neurons.column is None and hints.axes == _BY_COLUMN:
        hints.use("axes")
        return ColumnLayout(table, roles, times, neurons)
    if neurons.column is None and table.header and hints.axes is None:
        raise DataError(
            "this table of spike times has a header, so its columns may be the neurons; give --axes time,neuron if "
            "they are, or --axes neuron,time if its rows are"
        )
    hints.use("axes", _BY_ROW)
    return RaggedLayout(table, roles, times, neurons)
