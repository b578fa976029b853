"""Which observable of one recording goes with which of the other, in what order, and whether they are spikes."""

import collections
from collections.abc import Sequence
from typing import Any

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.nir_nodes import as_text, edges_of
from nirflow.storage.model.observables import Observable
from nirflow.storage.views.infer_kind import UnknownKindError, kind_of, stated_kind


def observables(document: Document, name: str) -> dict[str, Observable]:
    if document.kind != "recording":
        remedy = "`nirflow diff` compares others; for an array of activity, give --dt and --axes"
        raise DataError(f"this is of kind {document.kind}, not a recording; {remedy}", name)
    return {show_path(path): leaf for path, leaf in document.leaves() if isinstance(leaf, Observable)}


def paired(a: Sequence[str], b: Sequence[str], given: Sequence[str]) -> dict[str, str]:
    """By path. Two recordings of one node are paired whatever that is called, and so are two lone observables."""
    listing = f"A has {', '.join(a[:12]) or 'none'}; B has {', '.join(b[:12]) or 'none'}"
    pairs = {path: path for path in set(a) & set(b)}
    if not pairs and len(a) == len(b) == 1:
        pairs = {a[0]: b[0]}
    elif not pairs and all(len({path.rpartition("/")[0] for path in paths}) == 1 for paths in (a, b)):
        pairs = {x: y for x in a for y in b if x.rpartition("/")[2] == y.rpartition("/")[2]}
    for text in given:
        left, _, right = (part.strip() for part in text.partition("="))
        found = {x: y for x in a if f"{x}/".startswith(f"{left}/") and (y := right + x.removeprefix(left)) in b}
        if not found:
            raise UsageError(f"the pair {text!r} names no two nodes or observables, as in lif1=core0; {listing}")
        pairs |= found
    if not pairs:
        raise DataError(f"no observable is in both; say which go together with --pair. {listing}")
    return {path: pairs[path] for path in a if path in pairs}


def common_kind(a: Observable, b: Observable) -> ObservableKind:
    """What is stated of one serves for both. Failing that, it is enough that one is spikes by its form or values."""
    kinds = [stated_kind(a), stated_kind(b)]
    if {"spikes", "signal"} <= set(kinds):
        raise DataError(f"it is of kind {kinds[0]} in A and {kinds[1]} in B; --spikes or --signal says which is right")
    if stated := [kind for kind in kinds if kind != "unknown"]:
        return stated[0]
    if kind_of(a) == "spikes" or kind_of(b) == "spikes":
        return "spikes"
    raise UnknownKindError.about("the one is matched and the other fitted")


def in_graph_order(paths: Sequence[str], graph: Document) -> list[str]:
    """Nodes that the graph lacks come last."""
    ranks = {show_path(path): rank for rank, path in enumerate(_walk(graph.tree, ()))}
    if not any(path.rpartition("/")[0] in ranks for path in paths):
        raise DataError(f"the graph has none of the recording's nodes; its own are {', '.join(list(ranks)[:12])}")
    return sorted(paths, key=lambda path: ranks.get(path.rpartition("/")[0], len(ranks)))


def _walk(root: Any, above: Path) -> list[Path]:
    """Each node after all that feed it, but for the edges that close a cycle."""
    nodes = root["nodes"] if isinstance(root, dict) and isinstance(root.get("nodes"), dict) else {}
    after: dict[Any, list[Any]] = collections.defaultdict(list)
    for source, target in (nodes and edges_of(root)) or ():
        after[source] += [target] if target in nodes else []
    inputs = [name for name, node in nodes.items() if isinstance(node, dict) and as_text(node.get("type")) == "Input"]
    finished, seen = list[Any](), set[Any]()
    trail = [(None, iter([*inputs, *nodes]))]
    while trail:
        if (name := next((name for name in trail[-1][1] if name not in seen), None)) is None:
            finished.append(trail.pop()[0])
        else:
            seen.add(name)
            trail.append((name, iter(after[name])))
    return [path for name in finished[-2::-1] for path in (*_walk(nodes[name], (*above, name)), (*above, name))]
