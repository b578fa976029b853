"""A CSV that nirflow exported, as the grids and events that it was made from."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.base import InMemory, Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.formats.tables import about_column as about
from nirflow.storage.formats.tables.cells import unguarded, value_of
from nirflow.storage.formats.tables.parquet_read import put_cells, span_of
from nirflow.storage.formats.tables.spill import Spill, Spilled, Tape, tape
from nirflow.storage.formats.tables.text import TextTable
from nirflow.storage.formats.tables.text_rows import TextRows
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document
from nirflow.storage.model.observables import Events, Grid


class _Edited(Exception):
    """The rows are not as they were exported."""


@dataclass
class _Observable:
    about: about.About
    counts: Values
    """Of its events or cells in each sample."""
    last: int = -1
    """The position of its last cell, or the sample of its last event."""
    parts: list[int] = field(default_factory=list)
    """The number of rows in each of its parts on the tape."""


def read_exported(table: TextTable, spill: Spill) -> Document | None:
    """Gives None for another table, and for one whose rows have been sorted or picked, so that `about` does not fit."""
    header = table.header or []
    if (
        header[len(table.index) :][:1] != ["sample"]
        or header[-1] != about.COLUMN
        or not {"node", "observable", "neuron"} <= set(header)
    ):
        return None
    with tape() as parts:
        reader = _Reader(header, parts)
        try:
            for rows in table.rows():
                for _, run in itertools.groupby(range(len(rows)), list(reader.paths(rows)).__getitem__):
                    own = np.fromiter(run, np.int64)
                    reader.take(rows if len(own) == len(rows) else rows.take(own))
            return reader.document(spill, table.left_out)
        except (_Edited, ValueError, LookupError, TypeError, OverflowError):
            return None


class _Reader:
    def __init__(self, header: list[str], parts: Tape) -> None:
        self.at, self.parts = {name: column for column, name in enumerate(header)}, parts
        self.label_names = header[self.at["sample"] + 1 : self.at["node"]]
        self.labels: dict[int, tuple[str, ...]] = {}
        self.observables: dict[tuple[str, str], _Observable] = {}

    def paths(self, rows: TextRows) -> Iterator[tuple[str, str]]:
        return zip(rows.written(self.at["node"]), rows.written(self.at["observable"]))

    def take(self, rows: TextRows) -> None:
        """Takes rows of one observable."""
        path, (first, *others) = next(self.paths(rows)), rows.written(self.at[about.COLUMN])
        if path not in self.observables:
            described = about.parse(first)
            limits.check(described.samples, limits.SOURCE_CHUNKS, "the samples of a table")
            self.observables[path] = _Observable(described, np.zeros(described.samples, np.int64))
        elif first != about.SAME or path != next(reversed(self.observables)):
            raise _Edited
        if set(others) - {about.SAME}:
            raise _Edited
        item = self.observables[path]
        samples = self._column(rows, "sample", np.dtype(np.int64))
        columns = map(rows.written, range(self.at["sample"] + 1, self.at["node"]))
        for sample, *cells in set(zip(samples.tolist(), *columns)):
            if self.labels.setdefault(sample, tuple(cells)) != tuple(cells):
                raise _Edited
        if (heard := np.flatnonzero(np.array(rows.written(self.at["neuron"]), object) != "")).size:
            self._add(item, rows if len(heard) == len(rows) else rows.take(heard), samples[heard])

    def _add(self, item: _Observable, rows: TextRows, samples: Values) -> None:
        dtypes, steps = item.about.dtypes, item.about.steps
        if steps is None:
            names = {"idx": "neuron", "time": "time_s" if dtypes["time"].kind == "f" else "tick", "value": "value"}
            columns = {name: self._column(rows, names[name], dtype) for name, dtype in dtypes.items()}
            order, least_gap = samples, 0
        else:
            index = [samples, *(self._column(rows, name, np.dtype(np.int64)) for name in ("step", "neuron"))]
            t0, dt = (item.about.fields[name] for name in ("t0", "dt"))
            if not np.allclose(rows.numbers(self.at["time_s"]), t0 + index[1] * dt, rtol=1e-15, atol=dt / 16):
                raise _Edited
            order = np.ravel_multi_index(index, (item.about.samples, steps, math.prod(item.about.neurons)))
            columns, least_gap = {"position": order, "data": self._column(rows, "value", dtypes["data"])}, 1
        if samples.min() < 0 or np.diff(order, prepend=item.last).min() < least_gap:
            raise _Edited
        np.add.at(item.counts, samples, 1)
        item.last = int(order[-1])
        item.parts.append(len(rows))
        self.parts.add(**columns)

    def _column(self, rows: TextRows, name: str, dtype: np.dtype[Any]) -> Values:
        values = rows.numbers(self.at[name])
        with np.errstate(invalid="ignore", over="ignore"):
            result = values.astype(dtype)
        if dtype.kind != "f" and (result != values).any():
            raise _Edited
        return result

    def document(self, spill: Spill, left_out: list[str]) -> Document:
        items = list(self.observables.values())
        count = max(item.about.samples for item in items)
        if sorted(self.labels) != list(range(count)) or len(items[0].about.labels) != len(self.label_names):
            raise _Edited
        document, parts = Document("recording", {}, origin="csv", left_out=left_out), iter(self.parts)
        for (node, name), item in self.observables.items():
            observable = _observable(item, itertools.islice(parts, len(item.parts)), spill)
            document.tree.setdefault(unguarded(node), {})[unguarded(name)] = observable
        limits.check(document.nbytes, limits.DECLARED_BYTES, "the bytes that it declares")
        for at, (name, kind) in enumerate(zip(self.label_names, items[0].about.labels)):
            cells = [self.labels[sample][at] for sample in range(count)]
            read = unguarded if kind == about.TEXT else int if np.dtype(kind).kind in "iu" else value_of
            values = np.array(list(map(read, cells)), object if kind == about.TEXT else kind)
            document.extras.setdefault(SAMPLE_COLUMNS, {})[name] = InMemory(values)
        return document


def _observable(item: _Observable, parts: Iterator[dict[str, Values]], spill: Spill) -> Grid | Events:
    described, starts, firsts = item.about, [0, *itertools.accumulate(item.parts)], list[int]()
    dtypes = described.dtypes | ({} if described.steps is None else {"position": np.dtype(np.int64)})
    columns: dict[str, Any] = {name: spill.allot((starts[-1],), dtype) for name, dtype in dtypes.items()}
    for start, part in zip(starts, parts):
        firsts += part["position"][:1].tolist() if "position" in part else []
        for name, array in columns.items():
            spill.put(array, start, part[name])
    if described.steps is not None:
        shape = (described.samples, described.steps, *described.neurons)
        return Grid(_Cells(shape, columns["position"], columns["data"], firsts, starts), **described.fields)
    offsets, neurons = InMemory(np.append(0, item.counts.cumsum())), described.neurons
    return Events(**columns, offsets=offsets, n_neurons=math.prod(neurons), neuron_shape=neurons, **described.fields)


class _Cells(Spilled):
    """A grid of which only the cells that are not zero are kept, by their rising row-major positions.

    They lie in parts from each of `starts` on, and `firsts` has the first position in each part.
    """

    def __init__(self, shape: Shape, positions: Spilled, values: Spilled, firsts: list[int], starts: list[int]) -> None:
        super().__init__(values.spill, values.offset, shape, values.dtype)
        self.positions, self.values, self.firsts, self.starts = positions, values, firsts, starts

    def read_into(self, region: Region, out: Values) -> None:
        first, last = span_of(region, self.shape)
        out[...] = 0
        for part in range(max(0, bisect.bisect(self.firsts, first) - 1), bisect.bisect(self.firsts, last)):
            span = (slice(self.starts[part], self.starts[part + 1]),)
            put_cells(out, region, np.unravel_index(self.positions.read(span), self.shape), self.values.read(span))
