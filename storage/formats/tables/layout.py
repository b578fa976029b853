"""This module lays a recording out as one table, with a row for each event and for each cell that is not zero."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables import about_column
from nirflow.storage.formats.tables.arrow import PYARROW_BYTES
from nirflow.storage.model.document import Document, Path, leaves, show_path
from nirflow.storage.model.findings import Finding, merge_findings
from nirflow.storage.model.observables import Events, Grid, PaddedEvents
from nirflow.storage.model.padding import unpad
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.model.time_units import in_seconds
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import OutputArray, Probe, Writing

ROWS = 2**15
"""At most this many rows are made at a time."""
_OWN_COLUMNS = ("sample", "node", "observable", "neuron", "time_s", "step", "tick", "value", "dt")
_TAKEN = (*_OWN_COLUMNS, "time", about_column.COLUMN)

Columns = dict[str, Values]


class ObservableRows:
    """This makes the rows of one observable. Those of its silent samples come last, and have only a `sample`."""

    def __init__(self, path: Path, item: Grid | Events, largest: int) -> None:
        arrays = item.columns if isinstance(item, Grid) else item.per_event
        for name, array in arrays.items():
            if array.dtype.kind == "c" or array.dtype.itemsize > 8 or (name == "idx" and array.dtype.kind not in "iu"):
                raise DataError(f"a table cannot hold {show_path(path)}, whose {name} is {array.dtype}")
        if isinstance(item, Grid) and not (0 < item.dt < math.inf and math.isfinite(item.t0)):
            raise DataError(f"a table cannot give the times of {show_path(path)}, whose dt is {item.dt} from {item.t0}")
        self.path, self.item = path, item
        self.outputs = [OutputArray.of(path, array, largest, item, name) for name, array in arrays.items()]
        self.shape = self.outputs[0].array.shape
        # Rows go out in order, so a block is as many whole samples as the source's chunks span, if there is room.
        band = max(array.block[0] for array in arrays.values()) * math.prod(self.shape[1:])
        size = sum(array.dtype.itemsize for array in arrays.values())
        self.block = regions.grown((1,) * len(self.shape), self.shape, min(max(band, SLAB // size), largest // size))
        read_bytes = max(array.min_read_bytes for array in arrays.values())
        self.cost = PYARROW_BYTES + math.prod(self.block) * size + 2 * read_bytes + 2 * SLAB

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        """These are the types of the columns that it fills, beside those of its samples."""
        item, whole, real = self.item, np.dtype(np.int64), np.dtype(np.float64)
        if isinstance(item, Grid):
            return {"neuron": whole, "time_s": real, "step": whole, "value": _portable_dtype(item.data.dtype)}
        if item.time.dtype.kind == "f":
            dtypes = {"neuron": whole, "time_s": _portable_dtype(item.time.dtype)}
        else:
            dtypes = {"neuron": whole, "time_s": real, "tick": whole}
        return dtypes | ({} if item.value is None else {"value": _portable_dtype(item.value.dtype)})

    def send(
        self, take: Callable[[Columns], None], executor: Executor, writing: Writing | None = None
    ) -> list[Finding]:
        """Hand the rows to `take` in order. While `writing`, report progress and return what the probes find."""
        item, findings = self.item, list[Finding]()
        has_rows = np.zeros(item.n_samples, bool)

        def take_block(loaded: tuple[Region, Columns, list[Finding]]) -> None:
            region, values, found = loaded
            findings.extend(found)
            made = _cell_rows(item, region, values) if isinstance(item, Grid) else _event_rows(item, region, values)
            for rows in made:
                has_rows[rows["sample"]] = True
                take(rows)
            if writing:
                writing.advance(sum(column.nbytes for column in values.values()), False)

        probes = [writing.probe(output) if writing else None for output in self.outputs]
        blocks = (within for _, _, within in regions.cells(regions.whole(self.shape), self.block))
        executor.each(functools.partial(_load, self.outputs, probes), blocks, take_block, self.cost)
        silent = np.flatnonzero(~has_rows)
        for start in range(0, len(silent), ROWS):
            take({"sample": silent[start : start + ROWS]})
        return merge_findings(findings)


class TableLayout:
    """A TableLayout holds the observables of a recording, and the columns that they share."""

    def __init__(self, document: Document, largest: int, executor: Executor) -> None:
        self.document = document.mapped(
            lambda _, item: unpad(item, executor) if isinstance(item, PaddedEvents) else item
        )
        items = [(path, item) for path, item in leaves(self.document.tree) if isinstance(item, Grid | Events)]
        self.observables = [ObservableRows(path, item, largest) for path, item in items]
        self.labels: dict[str, Values] = {}
        """These are the sample columns that fit in a table, by their names there."""
        shapes = {(observable.item.n_samples,) for observable in self.observables}
        for name, column in document.sample_columns.items():
            if shapes == {column.shape} and (values := _read_labels(column)) is not None:
                own = str(name)
                while own.lower() in _TAKEN or own in self.labels or (own != name and own in document.sample_columns):
                    own = f"sample_{own}"
                self.labels[own] = values
        self.dtypes: dict[str, np.dtype[Any]] = {}
        """These types hold the columns of all observables."""
        all_dtypes = [observable.dtypes for observable in self.observables]
        for name in _OWN_COLUMNS:
            if found := [dtypes[name] for dtypes in all_dtypes if name in dtypes]:
                self.dtypes[name] = np.result_type(*found)


def event_column(field: str, dtype: np.dtype[Any]) -> str:
    """Name the column that holds one of the arrays of events."""
    return {"idx": "neuron", "time": "time_s" if dtype.kind == "f" else "tick", "value": "value"}[field]


def _load(
    outputs: list[OutputArray], probes: list[Probe | None], region: Region
) -> tuple[Region, Columns, list[Finding]]:
    values, findings = {output.column: output.array.read(region) for output in outputs}, []
    for output, probe in zip(outputs, probes):
        if probe:
            findings += probe(region, values[output.column])
    return region, values, findings


def _portable_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the nearest type that every reader of tables knows."""
    if dtype.kind in "iu" or (dtype.kind == "f" and dtype.itemsize > 2):
        return dtype.newbyteorder("=")
    return np.dtype(np.uint8 if dtype.kind == "b" else np.float32)


def _read_labels(column: Array) -> Values | None:
    """Read a sample column as text or numbers, or return None if no table can hold it."""
    values = column.read()
    if values.dtype.kind in "OSU":
        texts = [one.decode("utf-8", "backslashreplace") if isinstance(one, bytes) else one for one in values.tolist()]
        return np.array([text.encode("utf-8", "backslashreplace").decode() for text in texts], object)
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        return None
    return values if values.dtype.kind == "b" else values.astype(_portable_dtype(values.dtype))


def _cell_rows(grid: Grid, region: Region, values: Columns) -> Iterator[Columns]:
    flat, dt, t0 = values["data"].reshape(-1), seconds(grid.dt), seconds(grid.t0)
    origin = sum(part.start * stride for part, stride in zip(region, regions.strides(grid.data.shape)))
    for begin in range(0, len(flat), 8 * ROWS):
        found = np.flatnonzero(flat[begin : begin + 8 * ROWS].view(f"u{flat.itemsize}") != 0) + begin
        for start in range(0, len(found), ROWS):
            cells = found[start : start + ROWS]
            row, neuron = np.divmod(cells + origin, grid.n_neurons)
            sample, step = np.divmod(row, grid.n_steps)
            first = Steps(dt, t0).first
            time = in_seconds(step, dt) + t0 if first is None else in_seconds(step + first, dt)
            yield {"sample": sample, "neuron": neuron, "time_s": time, "step": step, "value": flat[cells]}


def _event_rows(events: Events, region: Region, values: Columns) -> Iterator[Columns]:
    for start in range(0, len(values["idx"]), ROWS):
        own = {name: column[start : start + ROWS] for name, column in values.items()}
        positions = np.arange(len(own["idx"])) + region[0].start + start
        rows = {"sample": np.searchsorted(events.starts, positions, "right") - 1, "neuron": own["idx"].astype(np.int64)}
        if own["time"].dtype.kind == "f":
            rows["time_s"] = own["time"]
        else:
            rows |= {"time_s": in_seconds(own["time"], events.time_unit or 1.0), "tick": own["time"]}
        yield rows | ({"value": own["value"]} if "value" in own else {})
