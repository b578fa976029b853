"""This module checks values. The checks ride on the blocks of a conversion, so large data is not read for them."""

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
from nirflow.tasks.checks.events import EventProbe, describe_position

_TIME_CONSTANTS = ("tau", "tau_mem", "tau_syn")


def probe_for(document: Document, output: OutputArray) -> Probe | None:
    item = output.observable
    if output.column == "codes":  # the values were checked while they were encoded
        return None
    if item is not None and not isinstance(item, Grid) and output.column != "value":
        return EventProbe(item, output.path, output.column) if output.column != "offsets" else None
    if output.path[:1] == (EXTRAS,) or str(output.path[0]).startswith("/"):
        return None
    if item is not None:
        return _NumberProbe(output.path, item=item)
    if document.kind != "graph":
        return _NumberProbe(output.path, code="non-finite" if document.kind == "model" else "non-finite-tensor")
    is_parameter = len(output.path) % 2 and all(part == "nodes" for part in output.path[:-1:2])
    return _NumberProbe(output.path, field=output.path[-1]) if is_parameter else None


def check_values(document: Document, executor: Executor, largest: int) -> list[Finding]:
    """Read everything once, for when nothing is being written."""
    findings: list[Finding] = []
    small = []
    for path, leaf in document.leaves():
        columns = {"": leaf} if isinstance(leaf, Array) else {k: v for k, v in leaf.columns.items() if k != "offsets"}
        item = None if isinstance(leaf, Array) else leaf
        outputs = [OutputArray.of(path, array, largest // len(columns), item, name) for name, array in columns.items()]
        probes = [probe_for(document, output) for output in outputs]
        work, tiling = functools.partial(_check_block, outputs, probes), outputs[0].tiling
        if len(tiling) == 1 and any(probes):
            small += work(tiling.region(0))
        elif any(probes):
            cells = math.prod(tiling.block)
            cost = 2 * sum(cells * array.dtype.itemsize + array.min_read_bytes for array in columns.values())
            executor.each(work, map(tiling.region, range(len(tiling))), findings.extend, cost)
    return merge_findings(small + findings)


def _check_block(outputs: list[OutputArray], probes: list[Probe | None], region: Region) -> list[Finding]:
    """Check one block of every column. Those of events are read together, as each is checked against the other."""
    loaded = {output.column: output.array.read(region) for output in outputs}
    findings = []
    for output, probe in zip(outputs, probes):
        if isinstance(probe, EventProbe):
            findings += probe(region, loaded[output.column], loaded)
        elif probe:
            findings += probe(region, loaded[output.column])
    return findings


def check_number(path: Path, value: Any) -> list[Finding]:
    """Check a parameter that a graph holds as a plain number or list, and so in no block."""
    values = InMemory(np.asarray(value))
    return _NumberProbe(path, field=path[-1])(regions.whole(values.shape), values.read())


@dataclass(frozen=True)
class _NumberProbe:
    path: Path
    item: Observable | None = None
    field: str = ""
    """This is the field's name, if the array belongs to a graph's node."""
    code: str = "non-finite"

    def __call__(self, region: Region, values: Values) -> list[Finding]:
        if not values.size or (values.dtype.kind not in "iufc" and values.dtype.isbuiltin != 2):
            return []
        findings = []
        for code, wrong, expected in self._rules(values):
            if wrong.any():
                at = np.unravel_index(wrong.argmax(), wrong.shape)
                index = tuple(int(i) + part.start for i, part in zip(at, region))
                message = f"{values[at].item()}{describe_position(self.item, index)}; expected {expected}"
                findings.append(finding(code, self.path, message, int(np.count_nonzero(wrong))))
        return findings

    def _rules(self, values: Values) -> Iterator[tuple[str, NDArray[np.bool_], str]]:
        if values.dtype.kind not in "iu" and not (finite := np.isfinite(values)).all():
            endless = np.isposinf(values.real) & self.field.endswith("threshold")
            yield self.code, np.asarray(~finite & ~endless), "a finite number"
            yield "infinite-threshold", np.asarray(endless), "a finite number"
        if values.dtype.kind != "c" and self.field in _TIME_CONSTANTS:
            yield "parameter-range", np.asarray(values <= 0), "a positive time constant"
        elif values.dtype.kind != "c" and self.field == "delay":
            yield "parameter-range", np.asarray(values < 0), "a delay of zero or more"
