"""Checks on values. They ride on the blocks of a conversion, so large data is not read for them."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.model.document import EXTRAS, Document, Path
from nirflow.storage.model.findings import Finding, merge_findings
from nirflow.storage.model.observables import Grid, Observable
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import OutputArray, Probe
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.checks.events import EventProbe, place

_POSITIVE = ("tau", "tau_mem", "tau_syn")


def probe_for(document: Document, piece: OutputArray) -> Probe | None:
    item = piece.observable
    if piece.column == "codes":  # the values were checked while they were encoded
        return None
    if item is not None and not isinstance(item, Grid) and piece.column != "value":
        return EventProbe(item, piece.path, piece.column) if piece.column != "offsets" else None
    if piece.path[:1] == (EXTRAS,) or str(piece.path[0]).startswith("/"):
        return None
    if item is not None:
        return _Numbers(piece.path, item=item)
    if document.kind != "graph":
        return _Numbers(piece.path, code="non-finite" if document.kind == "model" else "non-finite-tensor")
    is_parameter = len(piece.path) % 2 and all(part == "nodes" for part in piece.path[:-1:2])
    return _Numbers(piece.path, field=piece.path[-1]) if is_parameter else None


def check_values(document: Document, executor: Executor, largest: int) -> list[Finding]:
    """Read everything once, for when nothing is being written."""
    findings: list[Finding] = []
    small = []
    for path, leaf in document.leaves():
        columns = {"": leaf} if isinstance(leaf, Array) else {k: v for k, v in leaf.columns.items() if k != "offsets"}
        item = None if isinstance(leaf, Array) else leaf
        pieces = [OutputArray.of(path, array, largest // len(columns), item, name) for name, array in columns.items()]
        probes = [probe_for(document, piece) for piece in pieces]
        work, tiling = functools.partial(_check_block, pieces, probes), pieces[0].tiling
        if len(tiling) == 1 and any(probes):
            small += work(tiling.region(0))
        elif any(probes):
            cost = sum(
                math.prod(tiling.block) * piece.array.dtype.itemsize * 2 + 2 * piece.array.min_read_bytes
                for piece in pieces
            )
            executor.each(work, map(tiling.region, range(len(tiling))), findings.extend, cost)
    return merge_findings(small + findings)


def _check_block(pieces: list[OutputArray], probes: list[Probe | None], region: Region) -> list[Finding]:
    """The columns of events are read together, because each is checked against the other."""
    loaded = {piece.column: piece.array.read(region) for piece in pieces}
    findings = []
    for piece, probe in zip(pieces, probes):
        if isinstance(probe, EventProbe):
            findings += probe(region, loaded[piece.column], loaded)
        elif probe:
            findings += probe(region, loaded[piece.column])
    return findings


def check_number(path: Path, value: Any) -> list[Finding]:
    """For a parameter that a graph holds as a plain number or list, and so in no block."""
    values = InMemory(np.asarray(value))
    return _Numbers(path, field=path[-1])(regions.whole(values.shape), values.read())


@dataclass(frozen=True)
class _Numbers:
    path: Path
    item: Observable | None = None
    field: str = ""
    """Of a graph's node."""
    code: str = "non-finite"

    def __call__(self, region: Region, values: Values) -> list[Finding]:
        if not values.size or (values.dtype.kind not in "iufc" and values.dtype.isbuiltin != 2):
            return []
        findings = []
        for code, wrong, expected in self._rules(values):
            if wrong.any():
                at = np.unravel_index(wrong.argmax(), wrong.shape)
                index = tuple(int(i) + part.start for i, part in zip(at, region))
                message = f"{values[at].item()}{place(self.item, index)}; expected {expected}"
                findings.append(finding(code, self.path, message, int(np.count_nonzero(wrong))))
        return findings

    def _rules(self, values: Values) -> Iterator[tuple[str, NDArray[np.bool_], str]]:
        if values.dtype.kind not in "iu" and not (finite := np.isfinite(values)).all():
            endless = np.isposinf(values.real) & self.field.endswith("threshold")
            yield self.code, np.asarray(~finite & ~endless), "a finite number"
            yield "infinite-threshold", np.asarray(endless), "a finite number"
        if values.dtype.kind != "c" and self.field in _POSITIVE:
            yield "parameter-range", np.asarray(values <= 0), "a positive time constant"
        elif values.dtype.kind != "c" and self.field == "delay":
            yield "parameter-range", np.asarray(values < 0), "a delay of zero or more"
