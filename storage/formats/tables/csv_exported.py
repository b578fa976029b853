"""This module reads a CSV that nirflow exported, as the grids and events that it was made from."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.base import InMemory, Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.formats.tables import about_column
from nirflow.storage.formats.tables.cells import TextRows, unguarded, value_of
from nirflow.storage.formats.tables.layout import event_column
from nirflow.storage.formats.tables.parquet_read import put_cells, runs_holding
from nirflow.storage.formats.tables.spill import Spill, SpilledArray, Tape, open_tape
from nirflow.storage.formats.tables.text import TextTable
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document
from nirflow.storage.model.observables import Events, Grid


class _RowsEdited(Exception):
    """The rows are not as they were exported."""


@dataclass
class _ExportedObservable:
    """This collects what has been read of one observable."""

    description: about_column.Description
    counts: Values
    """These count its events or cells in each sample."""
    last: int = -1
    """This is the position of its last cell, or the sample of its last event."""
    parts: list[int] = field(default_factory=list)
    """These count the rows in each of its parts on the tape."""


def read_exported(table: TextTable, spill: Spill) -> Document | None:
    """Return None for another table, and for one whose rows were sorted or picked, so that `about` does not fit."""
    header = table.header or []
    has_own_ends = header[len(table.index) :][:1] == ["sample"] and header[-1] == about_column.COLUMN
    if not has_own_ends or not {"node", "observable", "neuron"} <= set(header):
        return None
    with open_tape() as parts:
        reader = _ExportReader(header, parts)
        try:
            for rows in table.rows():
                for _, run in itertools.groupby(range(len(rows)), list(reader.paths(rows)).__getitem__):
                    own = np.fromiter(run, np.int64)
                    reader.take(rows if len(own) == len(rows) else rows.take(own))
            return reader.document(spill, table.left_out)
        except (_RowsEdited, ValueError, LookupError, TypeError, OverflowError):
            return None


class _ExportReader:
    def __init__(self, header: list[str], parts: Tape) -> None:
        self.at, self.parts = {name: column for column, name in enumerate(header)}, parts
        self.label_names = header[self.at["sample"] + 1 : self.at["node"]]
        self.labels: dict[int, tuple[str, ...]] = {}
        self.observables: dict[tuple[str, str], _ExportedObservable] = {}

    def paths(self, rows: TextRows) -> Iterator[tuple[str, str]]:
        return zip(rows.raw_cells(self.at["node"]), rows.raw_cells(self.at["observable"]))

    def take(self, rows: TextRows) -> None:
        """Take rows that all belong to one observable."""
        path = next(self.paths(rows))
        first, *others = rows.raw_cells(self.at[about_column.COLUMN])
        if path not in self.observables:
            described = about_column.parse(first)
            limits.check(described.samples, limits.SOURCE_CHUNKS, "the samples of a table")
            self.observables[path] = _ExportedObservable(described, np.zeros(described.samples, np.int64))
        elif first != about_column.SAME or path != next(reversed(self.observables)):
            raise _RowsEdited
        if set(others) - {about_column.SAME}:
            raise _RowsEdited
        item = self.observables[path]
        samples = self._column(rows, "sample", np.dtype(np.int64))
        columns = map(rows.raw_cells, range(self.at["sample"] + 1, self.at["node"]))
        for sample, *cells in set(zip(samples.tolist(), *columns)):
            if self.labels.setdefault(sample, tuple(cells)) != tuple(cells):
                raise _RowsEdited
        filled = np.flatnonzero(np.array(rows.raw_cells(self.at["neuron"]), object) != "")
        if filled.size:
            self._add(item, rows if len(filled) == len(rows) else rows.take(filled), samples[filled])

    def _add(self, item: _ExportedObservable, rows: TextRows, samples: Values) -> None:
        dtypes, steps = item.description.dtypes, item.description.steps
        if steps is None:
            columns = {name: self._column(rows, event_column(name, dtype), dtype) for name, dtype in dtypes.items()}
            order, least_gap = samples, 0
        else:
            index = [samples, *(self._column(rows, name, np.dtype(np.int64)) for name in ("step", "neuron"))]
            t0, dt = (item.description.fields[name] for name in ("t0", "dt"))
            if not np.allclose(rows.numbers(self.at["time_s"]), t0 + index[1] * dt, rtol=1e-15, atol=dt / 16):
                raise _RowsEdited
            order = np.ravel_multi_index(index, (item.description.samples, steps, math.prod(item.description.neurons)))
            columns, least_gap = {"position": order, "data": self._column(rows, "value", dtypes["data"])}, 1
        if samples.min() < 0 or np.diff(order, prepend=item.last).min() < least_gap:
            raise _RowsEdited
        np.add.at(item.counts, samples, 1)
        item.last = int(order[-1])
        item.parts.append(len(rows))
        self.parts.add(**columns)

    def _column(self, rows: TextRows, name: str, dtype: np.dtype[Any]) -> Values:
        values = rows.numbers(self.at[name])
        with np.errstate(invalid="ignore", over="ignore"):
            result = values.astype(dtype)
        if dtype.kind != "f" and (result != values).any():
            raise _RowsEdited
        return result

    def document(self, spill: Spill, left_out: list[str]) -> Document:
        items = list(self.observables.values())
        count = max(item.description.samples for item in items)
        if sorted(self.labels) != list(range(count)) or len(items[0].description.labels) != len(self.label_names):
            raise _RowsEdited
        document, parts = Document("recording", {}, origin="csv", left_out=left_out), iter(self.parts)
        for (node, name), item in self.observables.items():
            observable = _build_observable(item, itertools.islice(parts, len(item.parts)), spill)
            document.tree.setdefault(unguarded(node), {})[unguarded(name)] = observable
        limits.check(document.nbytes, limits.DECLARED_BYTES, "the bytes that it declares")
        for at, (name, kind) in enumerate(zip(self.label_names, items[0].description.labels)):
            cells = [self.labels[sample][at] for sample in range(count)]
            if kind == about_column.TEXT:
                values = np.array(list(map(unguarded, cells)), object)
            else:
                values = np.array(list(map(int if np.dtype(kind).kind in "iu" else value_of, cells)), kind)
            document.extras.setdefault(SAMPLE_COLUMNS, {})[name] = InMemory(values)
        return document


def _build_observable(item: _ExportedObservable, parts: Iterator[dict[str, Values]], spill: Spill) -> Grid | Events:
    described, starts, firsts = item.description, [0, *itertools.accumulate(item.parts)], list[int]()
    dtypes = described.dtypes | ({} if described.steps is None else {"position": np.dtype(np.int64)})
    columns: dict[str, Any] = {name: spill.allot((starts[-1],), dtype) for name, dtype in dtypes.items()}
    for start, part in zip(starts, parts):
        if "position" in part:
            firsts += part["position"][:1].tolist()
        for name, array in columns.items():
            spill.put(array, start, part[name])
    if described.steps is not None:
        shape = (described.samples, described.steps, *described.neurons)
        return Grid(_SparseGrid(shape, columns["position"], columns["data"], firsts, starts), **described.fields)
    offsets, neurons = InMemory(np.append(0, item.counts.cumsum())), described.neurons
    return Events(**columns, offsets=offsets, n_neurons=math.prod(neurons), neuron_shape=neurons, **described.fields)


class _SparseGrid(SpilledArray):
    """This grid keeps only the cells that are not zero, by their rising row-major positions.

    They lie in parts from each of `starts` on, and `firsts` has the first position in each part.
    """

    def __init__(
        self, shape: Shape, positions: SpilledArray, values: SpilledArray, firsts: list[int], starts: list[int]
    ) -> None:
        super().__init__(values.spill, values.offset, shape, values.dtype)
        self.positions, self.values, self.firsts, self.starts = positions, values, firsts, starts

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = 0
        for part in runs_holding(self.firsts, region, self.shape):
            span = (slice(self.starts[part], self.starts[part + 1]),)
            put_cells(out, region, np.unravel_index(self.positions.read(span), self.shape), self.values.read(span))
