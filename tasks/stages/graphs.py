"""This module holds the edits of graphs, `flatten` and `upgrade`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.errors import DataError
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.nir_nodes import NODE_TYPES, edges_of
from nirflow.tasks.checks.graph import Outline, check_graph
from nirflow.tasks.checks.shapes import ELEMENTWISE, Node
from nirflow.tasks.checks.topology import children_of, successors, type_of
from nirflow.tasks.stages.base import Applied, DocumentStage, StageContext


def _subnodes(node: Any) -> dict[Any, Any]:
    return children_of(node) if type_of(node) == "NIRGraph" else {}


@dataclass(frozen=True, kw_only=True)
class Flatten(DocumentStage):
    """Inlines subgraphs: their nodes become `subgraph.node`, and their inputs, outputs and metadata go."""

    name = "flatten"
    lossy = True

    def run(self, document: Document, context: StageContext, applied: Applied) -> Document:
        return evolve(document, tree=self._flat(document.tree, (), applied)) if document.kind == "graph" else document

    def _flat(self, graph: Node, path: Path, applied: Applied) -> Node:
        inner = {}
        for name, node in _subnodes(graph).items():
            if _subnodes(node):
                inner[name] = self._flat(node, (*path, "nodes", name), applied)
        chosen = {name: node for name, node in inner.items() if self.applies_to((*path, "nodes", name))}
        if not chosen:
            return graph | {"nodes": graph["nodes"] | inner} if inner else graph
        nodes: dict[Any, Any] = {}
        edges, ports = _edges(graph, path), set[str]()
        entries, exits = {}, {}
        for name, node in (graph["nodes"] | inner).items():
            members = {f"{name}.{key}": item for key, item in node["nodes"].items()} if name in chosen else {name: node}
            for taken in members.keys() & (nodes.keys() | graph["nodes"].keys() - {name}):
                raise DataError(f"flatten would give two nodes the name {taken}")
            nodes |= members
            if name in chosen:
                edges += [(f"{name}.{a}", f"{name}.{b}") for a, b in _edges(node, (*path, "nodes", name))]
                entries[name] = [key for key, item in members.items() if type_of(item) == "Input"]
                exits[name] = [key for key, item in members.items() if type_of(item) == "Output"]
                ports.update(entries[name], exits[name])
                applied[show_path((*path, "nodes", name))] = {"nodes": len(members) - len(entries[name] + exits[name])}
        edges = [(_port(exits, a, "outputs"), _port(entries, b, "inputs")) for a, b in edges]
        kept = {name: node for name, node in nodes.items() if name not in ports}
        return graph | {"nodes": kept, "edges": _bridge_ports(edges, ports)}


def _edges(graph: Node, path: Path) -> list[tuple[Any, Any]]:
    if (edges := edges_of(graph)) is None:
        raise DataError(f"flatten cannot read the edges of {show_path(path) or 'the graph'}")
    return edges


def _port(ports: dict[Any, list[str]], name: Any, side: str) -> Any:
    if name in ports and len(ports[name]) != 1:
        raise DataError(f"flatten cannot tell which of the {len(ports[name])} {side} of {name} an edge means")
    return ports[name][0] if name in ports else name


def _bridge_ports(edges: list[tuple[Any, Any]], ports: set[str]) -> list[tuple[Any, Any]]:
    """Turn each path through ports into one edge."""
    after, bridged = successors(edges), []
    for source, target in edges:
        waiting, passed = [] if source in ports else [target], set()
        while waiting:
            if (name := waiting.pop()) not in ports:
                bridged.append((source, name))
            elif name in passed:
                raise DataError(f"flatten cannot make one edge of the several paths from {source} through {name}")
            else:
                passed.add(name)
                waiting += reversed(after[name])
        limits.check(len(bridged), limits.OBJECTS, "edges of the flattened graph")
    if len(bridged) - len(set(bridged)) > len(edges) - len(set(edges)):
        raise DataError("flatten would turn two paths between the same nodes into one edge twice over")
    return bridged


@dataclass(frozen=True, kw_only=True)
class Upgrade(DocumentStage):
    """Fills in absent fields and broadcasts scalar parameters, so that today's `nir.read` accepts an old graph."""

    name = "upgrade"
    lossy = False

    def run(self, document: Document, context: StageContext, applied: Applied) -> Document:
        if document.kind != "graph":
            return document
        return evolve(document, tree=self._upgraded(document.tree, check_graph(document.tree)[0], (), applied))

    def _upgraded(self, node: Any, outline: Outline, path: Path, applied: Applied) -> Any:
        if children := _subnodes(node):
            outlines, nodes = outline.nodes or {}, {}
            for name, item in children.items():
                nodes[name] = self._upgraded(item, outlines[name], (*path, "nodes", name), applied)
            return node | {"nodes": nodes}
        if outline.takes is None or not self.applies_to(path):
            return node
        changed = _explicit_fields(node, outline.kind or "", outline.takes)
        if changed:
            filled = len(changed.keys() - node.keys())
            applied[show_path(path)] = {"filled": filled, "broadcast": len(changed) - filled}
        return node | changed


def _explicit_fields(node: Node, kind: str, shape: tuple[int, ...]) -> dict[str, Array]:
    rules = NODE_TYPES[kind]
    if kind not in ELEMENTWISE:
        sizes = shape[1] if kind == "Conv1d" else shape[1:]
        usual = {"input_shape": sizes, "input_type": shape, "start_dim": 1, "end_dim": -1}
        return {name: InMemory(np.array(usual[name], np.int64)) for name in rules.optional if name not in node}
    limits.check(math.prod(shape), 2**32, "neurons to broadcast a parameter to")
    like = node[rules.required[-1]]
    dtype = like.dtype if isinstance(like, Array) else np.asarray(like).dtype
    given = {name: np.array(name == "w_in", dtype) for name in rules.optional} | node
    fields = {name: given[name] for name in (*rules.required, *rules.optional)}
    scalars = [name for name, value in fields.items() if name not in node or (shape and not np.shape(value))]
    return {name: InMemory(np.broadcast_to(np.asarray(fields[name]), shape)) for name in scalars}
