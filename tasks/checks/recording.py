"""This module checks what can be said of a recording without reading its values."""

import collections
import difflib
import math
from collections.abc import Iterator
from typing import Any

from nirflow.storage.arrays.base import Array
from nirflow.storage.model.document import Document, Path, is_subrecording, leaves, show_path
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.observables import Grid, Observable
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.checks.graph import Outline

GRAPH_CODES = ("not-in-graph", "neuron-mismatch")
"""These findings are of the graph that a run is given, and not of the recording alone."""


def check_recording(tree: dict[Any, Any], graph: Outline | None) -> list[Finding]:
    observables = [(path, leaf) for path, leaf in leaves(tree) if not isinstance(leaf, Array)]
    findings = [found for path, item in observables for found in check_observable(item, path)]
    counts = collections.Counter(item.n_samples for _, item in observables)
    for usual, _ in counts.most_common(1):
        example = next(path for path, item in observables if item.n_samples == usual)
        for path, item in observables:
            if item.n_samples != usual:
                message = f"{item.n_samples} samples, but {show_path(example)} has {usual}"
                findings.append(finding("sample-count", path, message))
    return findings + (list(_check_against_graph(tree, graph, ())) if graph else [])


def check_observable(item: Observable, path: Path) -> Iterator[Finding]:
    if isinstance(item, Grid):
        if not 0 < item.dt < math.inf:
            yield finding("bad-dt", path, f"dt is {item.dt}; expected a positive number of seconds")
        if not math.isfinite(item.t0):
            yield finding("bad-duration", path, f"t0 is {item.t0}")
        return
    if not -math.inf < item.t0 <= item.t_max < math.inf:
        yield finding("bad-duration", path, f"the recording lasts from {item.t0} to t_max {item.t_max}")
    if not 0 <= item.n_neurons < math.inf or item.n_neurons % 1:
        yield finding("bad-neuron-count", path, f"n_neurons is {item.n_neurons}")
    for name, kinds in (("idx", "iu"), ("time", "iuf")):
        if item.per_event[name].dtype.kind not in kinds:
            yield finding("bad-dtype", (*path, name), f"the dtype is {item.per_event[name].dtype}")


def _check_against_graph(tree: dict[Any, Any], graph: Outline, path: Path) -> Iterator[Finding]:
    nodes = graph.nodes or {}
    for name, recorded in tree.items():
        here = (*path, name)
        if not isinstance(recorded, dict):
            continue
        if name not in nodes:
            matches = difflib.get_close_matches(str(name), list(map(str, nodes)), 1)
            near = f"; the nearest is {matches[0]}" if matches else ""
            yield finding("not-in-graph", here, f"the graph has no node {name!r}{near}")
        elif not is_subrecording(recorded):
            yield from _check_neuron_counts(recorded, nodes[name], here)
        elif nodes[name].nodes is None:
            message = f"this is the recording of a subgraph, but the node is a {nodes[name].kind}"
            yield finding("not-in-graph", here, message)
        else:
            yield from _check_against_graph(recorded, nodes[name], here)


def _check_neuron_counts(observables: dict[Any, Any], node: Outline, path: Path) -> Iterator[Finding]:
    for name, item in observables.items():
        if node.gives is None or not isinstance(item, Observable):
            continue
        shape = item.neuron_shape
        axes_differ = min(len(shape), len(node.gives)) > 1 and shape != node.gives
        if axes_differ or item.n_neurons != math.prod(node.gives):
            found = shape if len(shape) > 1 else item.n_neurons
            yield finding("neuron-mismatch", (*path, name), f"{found} neurons, but the {node.kind} has {node.gives}")


def check_columns(document: Document) -> list[Finding]:
    observables = {path: leaf for path, leaf in document.leaves() if isinstance(leaf, Observable)}
    tables: list[tuple[Path, dict[str, Any], set[int]]]
    tables = [(("sample_columns",), document.sample_columns, {item.n_samples for item in observables.values()})]
    for node, columns in document.neuron_columns.items():
        sizes = {int(item.n_neurons) for path, item in observables.items() if path[:-1] == (node,)}
        tables.append((("neuron_columns", node), columns, sizes))
    findings = []
    for path, columns, sizes in tables:
        for name, column in columns.items():
            if sizes and not (column.shape and column.shape[0] in sizes):
                message = f"it has the shape {column.shape}; expected {min(sizes)} rows"
                findings.append(finding("column-length", (*path, name), message))
    return findings
