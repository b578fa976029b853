"""This module pairs the observables of two recordings, orders the pairs, and says whether they are spikes."""

from collections.abc import Sequence
from typing import Any

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.nir_nodes import edges_of
from nirflow.storage.model.observables import Observable
from nirflow.storage.views.infer_kind import UnknownKindError, kind_of, stated_kind
from nirflow.tasks.checks.topology import children_of, depth_first, successors, type_of


def observables(document: Document, name: str) -> dict[str, Observable]:
    if document.kind != "recording":
        remedy = "`nirflow diff` compares others; for an array of activity, give --dt and --axes"
        raise DataError(f"this is of kind {document.kind}, not a recording; {remedy}", name)
    return {show_path(path): leaf for path, leaf in document.leaves() if isinstance(leaf, Observable)}


def paired(a: Sequence[str], b: Sequence[str], given: Sequence[str]) -> dict[str, str]:
    """Pair observables by path.

    Two recordings of one node are paired whatever its name, as are two lone observables.
    """
    listing = f"A has {', '.join(a[:12]) or 'none'}; B has {', '.join(b[:12]) or 'none'}"
    pairs = {path: path for path in set(a) & set(b)}
    if not pairs and len(a) == len(b) == 1:
        pairs = {a[0]: b[0]}
    elif not pairs and all(len({path.rpartition("/")[0] for path in paths}) == 1 for paths in (a, b)):
        pairs = {x: y for x in a for y in b if x.rpartition("/")[2] == y.rpartition("/")[2]}
    for text in given:
        left, _, right = (part.strip() for part in text.partition("="))
        renamed = {path: right + path.removeprefix(left) for path in a if f"{path}/".startswith(f"{left}/")}
        found = {path: partner for path, partner in renamed.items() if partner in b}
        if not found:
            raise UsageError(f"the pair {text!r} names no two nodes or observables, as in lif1=core0; {listing}")
        pairs |= found
    if not pairs:
        raise DataError(f"no observable is in both; say which go together with --pair. {listing}")
    return {path: pairs[path] for path in a if path in pairs}


def common_kind(a: Observable, b: Observable) -> ObservableKind:
    """Return the kind of a pair. What is stated of one serves for both; else one that is evidently spikes is enough."""
    kinds = [stated_kind(a), stated_kind(b)]
    if {"spikes", "signal"} <= set(kinds):
        raise DataError(f"it is of kind {kinds[0]} in A and {kinds[1]} in B; --spikes or --signal says which is right")
    if stated := [kind for kind in kinds if kind != "unknown"]:
        return stated[0]
    if kind_of(a) == "spikes" or kind_of(b) == "spikes":
        return "spikes"
    raise UnknownKindError.about("the one is matched and the other fitted")


def in_graph_order(paths: Sequence[str], graph: Document) -> list[str]:
    """Sort paths as the graph orders their nodes. Nodes that the graph lacks come last."""
    ranks = {show_path(path): rank for rank, path in enumerate(_node_order(graph.tree, ()))}
    if not any(path.rpartition("/")[0] in ranks for path in paths):
        raise DataError(f"the graph has none of the recording's nodes; its own are {', '.join(list(ranks)[:12])}")
    return sorted(paths, key=lambda path: ranks.get(path.rpartition("/")[0], len(ranks)))


def _node_order(root: Any, above: Path) -> list[Path]:
    """Return the path of each node after all that feed it, but for the edges that close a cycle."""
    if not (nodes := children_of(root)):
        return []
    after = successors((source, target) for source, target in edges_of(root) or () if target in nodes)
    inputs = [name for name, node in nodes.items() if type_of(node) == "Input"]
    ranks, paths = depth_first([*inputs, *nodes], after), []
    for name in sorted(ranks, key=lambda name: -ranks[name]):
        paths += [*_node_order(nodes[name], (*above, name)), (*above, name)]
    return paths
