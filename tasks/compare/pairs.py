"""Which observable of one recording goes with which of the other, in what order, and whether they are spikes."""

import collections
import fnmatch
from collections.abc import Sequence
from typing import Any

from nirflow.storage.array import Flattened
from nirflow.storage.document import Document, Path, show
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.nir_nodes import as_text, edges_of
from nirflow.storage.observables import Grid, Observable
from nirflow.storage.timing.sparse import looks_like_spikes


def observables(document: Document, name: str) -> dict[str, Observable]:
    if document.kind != "recording":
        remedy = "`nirflow diff` compares others; for an array of activity, give --dt and --axes"
        raise DataError(f"this is of kind {document.kind}, not a recording; {remedy}", name)
    return {show(path): leaf for path, leaf in document.leaves() if isinstance(leaf, Observable)}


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


def are_spikes(path: str, items: tuple[Observable, Observable], spikes: Sequence[str], signals: Sequence[str]) -> bool:
    """As the user says; else by their form, by the name, and last by how their first values look."""
    for patterns, answer in ((spikes, True), (signals, False)):
        if any(fnmatch.fnmatchcase(path, form) for pattern in patterns for form in (pattern, f"*/{pattern}")):
            return answer
    grids = [Flattened(item.data) for item in items if isinstance(item, Grid) and item.data.dtype.kind != "b"]
    name = path.rpartition("/")[2].lower()
    starts = [grid[:4, :2048, :128] for grid in grids]
    if len(grids) < 2 or "spik" in name or name == "spk":
        if any((values.real < 0).any() for values in starts):
            raise DataError(
                "one has spikes, and the other negative values; say what they are with --spikes or --signal"
            )
        return True
    if name in ("v", "u", "i") or any(word in name for word in ("volt", "mem", "curr", "potential")):
        return False
    return all(map(looks_like_spikes, starts))


def in_graph_order(paths: Sequence[str], graph: Document) -> list[str]:
    """Nodes that the graph lacks come last."""
    ranks = {show(path): rank for rank, path in enumerate(_walk(graph.tree, ()))}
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
