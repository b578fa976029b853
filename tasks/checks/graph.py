"""This module checks a graph's structure, infers its shapes through cycles and subgraphs, and checks every edge."""

import collections
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage.arrays.regions import Shape
from nirflow.storage.errors import UsageError
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.nir_nodes import NODE_TYPES, edges_of
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.checks.shapes import RULES, Node, Ports, ShapeError
from nirflow.tasks.checks.topology import depth_first, successors, type_of
from nirflow.tasks.checks.values import check_number


@dataclass
class Outline:
    """An Outline is a node as far as it could be worked out.

    Its `repr` goes into stored keys, so the names of the class and of its fields must not change.
    """

    kind: str | None = None
    takes: Shape | None = None
    gives: Shape | None = None
    nodes: dict[Any, "Outline"] | None = None
    ports: Ports | None = field(default=None, repr=False, compare=False)
    """This is set while its shapes wait for an edge."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ports": None}


def check_graph(root: dict[Any, Any]) -> tuple[Outline, list[Finding]]:
    checker = _GraphChecker()
    return checker.check_node(root, ()), checker.findings


def outline_of(document: Document) -> Outline:
    if document.kind != "graph":
        raise UsageError(f"what was given as the graph is a {document.kind}")
    return check_graph(document.tree)[0]


class _GraphChecker:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def report(self, code: str, path: Path, message: str) -> None:
        self.findings.append(finding(code, path, message))

    def report_error(self, error: ShapeError, path: Path) -> None:
        self.report(error.code, (*path, error.field) if error.field else path, error.message)

    def check_node(self, node: Any, path: Path) -> Outline:
        kind = type_of(node)
        if not kind:
            self.report("missing-type", path, "this node has no type")
            return Outline()
        if kind not in NODE_TYPES:
            self.report("unknown-type", path, f"NIR has no node type {kind!r}")
            return Outline()
        rules, outline = NODE_TYPES[kind], Outline(kind)
        for name in node:
            if not rules.knows(name):
                self.report("unknown-field", (*path, name), f"a {kind} has no such field")
        missing = [name for name in rules.required if name not in node]
        for name in missing:
            self.report("missing-field", (*path, name), f"this {kind} has no {name}")
        if kind == "NIRGraph":
            return self.check_nodes_and_edges(node, path) if "nodes" in node else outline
        try:
            outline.ports = None if missing else RULES[kind](node, kind)
        except ShapeError as error:
            self.report_error(error, path)
        if outline.ports:
            for name in (*rules.required, *rules.optional):
                if isinstance(node.get(name), int | float | list | tuple | np.number):
                    self.findings += check_number((*path, name), node[name])
            for fault in outline.ports.faults:
                self.report_error(fault, path)
            if outline.ports.takes is not None:
                self.fix_shapes(outline, outline.ports.takes, path)
        return outline

    def fix_shapes(self, outline: Outline, arriving: Shape, path: Path) -> None:
        """Fix a node's shapes. Extra leading axes are reported at the edge, and carried, not squeezed."""
        ports, outline.ports = outline.ports, None
        assert ports is not None
        expects = ports.expects or (None,) * len(arriving)
        extra = len(arriving) - len(expects)
        if extra < 0:
            message = f"a {outline.kind} takes {len(expects)} axes, but it is given {arriving}"
            self.report("shape-mismatch", path, message)
            return
        outline.takes = tuple(size if wanted is None else wanted for size, wanted in zip(arriving[extra:], expects))
        try:
            outline.gives = (*arriving[:extra], *ports.gives(outline.takes))
        except ShapeError as error:
            self.report_error(error, path)

    def check_nodes_and_edges(self, graph: dict[Any, Any], path: Path) -> Outline:
        if not isinstance(graph["nodes"], dict):
            self.report("bad-field", (*path, "nodes"), "expected a mapping of names to nodes")
            return Outline("NIRGraph")
        nodes = {name: self.check_node(node, (*path, "nodes", name)) for name, node in graph["nodes"].items()}
        edges, complete = self.sound_edges(graph, nodes, path)
        after, before = successors(edges), successors((target, source) for source, target in edges)
        known = collections.deque(name for name, node in nodes.items() if node.gives is not None)
        while known:
            source = known.popleft()
            for target in after[source]:
                if nodes[target].ports and (arriving := nodes[source].gives) is not None:
                    self.fix_shapes(nodes[target], arriving, (*path, "nodes", target))
                    known.append(target)
        for source, target in edges:
            self.check_edge(source, target, nodes, path)
        inputs = [name for name, node in nodes.items() if node.kind == "Input"]
        outputs = [name for name, node in nodes.items() if node.kind == "Output"]
        sides = [(inputs, after, "input", "unreachable-node"), (outputs, before, "output", "dead-end")]
        for ends, links, side, code in sides:
            if not ends:
                self.report(f"no-{side}", path, f"this graph has no {side.title()} node")
            elif complete:  # otherwise these would only echo the broken edges
                reached = depth_first(ends, links)
                for name in nodes:
                    if name not in reached:
                        self.report(code, (*path, "nodes", name), f"no path joins this node and an {side}")
        for name, node in nodes.items():
            if node.ports and complete and not any(nodes[source].kind is None for source in before[name]):
                self.report("unknown-shape", (*path, "nodes", name), f"nothing says what size this {node.kind} has")
        if path and (len(inputs) > 1 or len(outputs) > 1):
            message = f"edges cannot say which of {len(inputs)} inputs and {len(outputs)} outputs they mean"
            self.report("ambiguous-port", path, message)
        takes, gives = (nodes[ends[0]].takes if len(ends) == 1 else None for ends in (inputs, outputs))
        return Outline("NIRGraph", takes, gives, nodes)

    def sound_edges(self, graph: Node, nodes: dict[Any, Outline], path: Path) -> tuple[list[tuple[Any, Any]], bool]:
        """Return the edges between nodes that exist, and whether that is all of them."""
        listed, where = edges_of(graph), (*path, "edges")
        if listed is None:
            if "edges" in graph:
                self.report("bad-edges", where, "these are not pairs of names")
            return [], False
        sound, owner = [], f"the subgraph {show_path(path[1::2])}" if path else "the graph"
        for (source, target), times in collections.Counter(listed).items():
            edge_path = (*where, f"{source}->{target}")
            if times > 1:
                self.report("duplicate-edge", edge_path, f"{owner} has this edge {times} times")
            missing = " and ".join(repr(end) for end in dict.fromkeys((source, target)) if end not in nodes)
            if missing:
                some = ", ".join(map(str, itertools.islice(nodes, 8))) + ", ..." * (len(nodes) > 8)
                message = f"in {owner}, the edge {source} -> {target} names the missing node {missing}"
                self.report("dangling-edge", edge_path, f"{message}; there are {some}")
            else:
                sound.append((source, target))
        return sound, len(sound) == len(set(listed))

    def check_edge(self, source: Any, target: Any, nodes: dict[Any, Outline], path: Path) -> None:
        where, gives, takes = (*path, "edges", f"{source}->{target}"), nodes[source].gives, nodes[target].takes
        if nodes[target].kind == "Input" or nodes[source].kind == "Output":
            self.report("backward-edge", where, "this edge leads into an Input, or out of an Output")
        if gives is None or takes is None or gives == takes:
            return
        message = f"{source} gives {gives}, but {target} takes {takes}"
        (short, _), (long, name) = sorted([(gives, source), (takes, target)], key=lambda side: len(side[0]))
        if short and long[len(long) - len(short) :] == short:
            extra = long[: -len(short)]
            self.report("extra-axis", where, f"{message}: {name} has the extra leading batch axis {extra}")
        else:
            self.report("shape-mismatch", where, message)
