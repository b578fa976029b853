"""A recording as one table: a row for each event, and for each cell of a grid that is not zero."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Array, Values, same_bits
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables import about_column
from nirflow.storage.formats.tables.arrow import LIBRARY
from nirflow.storage.model.document import Document, Path, leaves, show_path
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.observables import Events, Grid, PaddedEvents
from nirflow.storage.model.padding import unpad
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.model.time_units import in_seconds
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import OutputArray, Probe

ROWS = 2**15
"""The most that are made at a time."""
OWN = ("sample", "node", "observable", "neuron", "time_s", "step", "tick", "value", "dt")
_TAKEN = (*OWN, "time", about_column.COLUMN)

Columns = dict[str, Values]


@dataclass(frozen=True, eq=False)
class Part:
    """One observable's rows. Those that stand for its silent samples come last, and have only the column `sample`."""

    path: Path
    item: Grid | Events
    pieces: list[OutputArray]
    block: tuple[int, ...]

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        """Of the columns that it fills, beside those of its samples."""
        item, whole, real = self.item, np.dtype(np.int64), np.dtype(np.float64)
        if isinstance(item, Grid):
            return {"neuron": whole, "time_s": real, "step": whole, "value": _held(item.data.dtype)}
        dtypes = {"neuron": whole, "time_s": _held(item.time.dtype) if item.time.dtype.kind == "f" else real}
        dtypes |= {} if item.time.dtype.kind == "f" else {"tick": whole}
        return dtypes | ({} if item.value is None else {"value": _held(item.value.dtype)})


class TableLayout:
    def __init__(self, document: Document, largest: int, executor: Executor) -> None:
        self.document = document.mapped(
            lambda _, item: unpad(item, executor) if isinstance(item, PaddedEvents) else item
        )
        self.parts = [
            _part(path, item, largest) for path, item in leaves(self.document.tree) if isinstance(item, Grid | Events)
        ]
        self.labels: dict[str, Values] = {}
        """The sample columns that fit in a table, by their names there."""
        self.labelled: list[str] = []
        """Their names in the document."""
        counts = {part.item.n_samples for part in self.parts}
        for name, column in document.sample_columns.items():
            if {column.shape} == {(count,) for count in counts} and (values := _label(column)) is not None:
                own = str(name)
                while own.lower() in _TAKEN or own in self.labels or (own != name and own in document.sample_columns):
                    own = f"sample_{own}"
                self.labels[own] = values
                self.labelled.append(name)
        found = [part.dtypes for part in self.parts]
        self.dtypes = {
            name: np.result_type(*each) for name in OWN if (each := [own[name] for own in found if name in own])
        }
        """Those that hold the columns of all parts."""

    @property
    def pieces(self) -> list[OutputArray]:
        return [piece for part in self.parts for piece in part.pieces]

    @property
    def cost(self) -> int:
        return LIBRARY + max(map(_cost, self.parts), default=0)

    def each(
        self,
        part: Part,
        executor: Executor,
        take: Callable[[Columns], None],
        probe: Callable[[OutputArray], Probe | None] = lambda _: None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> list[Finding]:
        """Hand on the rows of `part` in order, and give what the probes find in its values."""
        item, findings, heard = part.item, list[Finding](), np.zeros(part.item.n_samples, bool)

        def block(loaded: tuple[Region, Columns, list[Finding]]) -> None:
            region, values, found = loaded
            findings.extend(found)
            for rows in (
                _cells(item, region, values["data"]) if isinstance(item, Grid) else _events(item, region, values)
            ):
                heard[rows["sample"]] = True
                take(rows)
            advance(sum(column.nbytes for column in values.values()))

        work = functools.partial(_load, part.pieces, [probe(piece) for piece in part.pieces])
        executor.each(work, _regions(part.pieces[0].array.shape, part.block), block, _cost(part) + LIBRARY)
        silent = np.flatnonzero(~heard)
        for start in range(0, len(silent), ROWS):
            take({"sample": silent[start : start + ROWS]})
        return findings


def exactly(values: Values, dtype: np.dtype[Any], part: Part) -> Values:
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype)
        same = same_bits(result.astype(values.dtype), values) | (result != result)
    if not same.all() or (values.dtype.kind == "u" and (result < 0).any()):
        raise DataError(
            f"a column of {dtype} cannot hold all of {show_path(part.path)} exactly; cast it, or export it alone"
        )
    return result


def _held(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that every reader of tables knows."""
    if dtype.kind in "iu" or (dtype.kind == "f" and dtype.itemsize > 2):
        return dtype.newbyteorder("=")
    return np.dtype(np.uint8 if dtype.kind == "b" else np.float32)


def _label(column: Array) -> Values | None:
    values = column.read()
    if values.dtype.kind in "OSU":
        texts = [
            item.decode("utf-8", "backslashreplace") if isinstance(item, bytes) else item for item in values.tolist()
        ]
        return np.array([text.encode("utf-8", "backslashreplace").decode() for text in texts], object)
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        return None
    return values if values.dtype.kind == "b" else values.astype(_held(values.dtype))


def _part(path: Path, item: Grid | Events, largest: int) -> Part:
    columns = item.columns if isinstance(item, Grid) else item.per_event
    for name, column in columns.items():
        if column.dtype.kind == "c" or column.dtype.itemsize > 8 or (name == "idx" and column.dtype.kind not in "iu"):
            raise DataError(f"a table cannot hold {show_path(path)}, whose {name} is {column.dtype}")
    if isinstance(item, Grid) and not (0 < item.dt < math.inf and math.isfinite(item.t0)):
        raise DataError(f"a table cannot give the times of {show_path(path)}, whose dt is {item.dt} from {item.t0}")
    pieces = [OutputArray.of(path, column, largest, item, name) for name, column in columns.items()]
    first = pieces[0].array
    # Rows go out in order, so a block is as many whole samples as the source's chunks span, if there is room.
    band = max(piece.array.block[0] for piece in pieces) * math.prod(first.shape[1:])
    size = sum(column.dtype.itemsize for column in columns.values())
    return Part(
        path, item, pieces, regions.grown((1,) * first.ndim, first.shape, min(max(band, SLAB // size), largest // size))
    )


def _cost(part: Part) -> int:
    arrays = [piece.array for piece in part.pieces]
    values = math.prod(part.block) * sum(array.dtype.itemsize for array in arrays)
    return values + 2 * max(array.min_read_bytes for array in arrays) + 2 * SLAB


def _regions(shape: tuple[int, ...], block: tuple[int, ...]) -> Iterator[Region]:
    return (within for _, _, within in regions.cells(regions.whole(shape), block))


def _load(
    pieces: list[OutputArray], probes: list[Probe | None], region: Region
) -> tuple[Region, Columns, list[Finding]]:
    values = {piece.column: piece.array.read(region) for piece in pieces}
    return (
        region,
        values,
        [found for p, probe in zip(pieces, probes) if probe for found in probe(region, values[p.column])],
    )


def _cells(grid: Grid, region: Region, values: Values) -> Iterator[Columns]:
    flat, dt, t0 = values.reshape(-1), seconds(grid.dt), seconds(grid.t0)
    origin = sum(part.start * stride for part, stride in zip(region, regions.strides(grid.data.shape)))
    for begin in range(0, len(flat), 8 * ROWS):
        found = np.flatnonzero(flat[begin : begin + 8 * ROWS].view(f"u{flat.itemsize}") != 0) + begin
        for start in range(0, len(found), ROWS):
            row, neuron = np.divmod((cells := found[start : start + ROWS]) + origin, grid.n_neurons)
            sample, step = np.divmod(row, grid.n_steps)
            first = Steps(dt, t0).first
            time = in_seconds(step, dt) + t0 if first is None else in_seconds(step + first, dt)
            yield {"sample": sample, "neuron": neuron, "time_s": time, "step": step, "value": flat[cells]}


def _events(events: Events, region: Region, values: Columns) -> Iterator[Columns]:
    for start in range(0, len(values["idx"]), ROWS):
        own = {name: column[start : start + ROWS] for name, column in values.items()}
        positions = np.arange(len(own["idx"])) + region[0].start + start
        rows = {"sample": np.searchsorted(events.starts, positions, "right") - 1, "neuron": own["idx"].astype(np.int64)}
        if own["time"].dtype.kind == "f":
            rows["time_s"] = own["time"]
        else:
            rows |= {"time_s": in_seconds(own["time"], events.time_unit or 1.0), "tick": own["time"]}
        yield rows | ({"value": own["value"]} if "value" in own else {})
