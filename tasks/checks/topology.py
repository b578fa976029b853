"""This module reads and walks a graph's nodes and edges, however malformed they are."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

from nirflow.storage.model.nir_nodes import as_text


def type_of(node: Any) -> str | None:
    return as_text(node.get("type")) if isinstance(node, dict) else None


def children_of(node: Any) -> dict[Any, Any]:
    return node["nodes"] if isinstance(node, dict) and isinstance(node.get("nodes"), dict) else {}


def successors(edges: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    """Return the targets of each node's edges, in order. Any other name gives an empty list."""
    after = collections.defaultdict(list)
    for source, target in edges:
        after[source].append(target)
    return after


def depth_first(starts: Iterable[Any], after: Mapping[Any, list[Any]], most: float = math.inf) -> dict[Any, int]:
    """Return up to `most` nodes that `starts` lead to, in the order of visiting, each with its rank in finishing.

    A node ranks above all that it feeds, but for the edges that close a cycle.
    """
    ranks: dict[Any, int] = {}
    trail, finished = [(None, iter(starts))], 0
    while trail:
        for name in trail[-1][1]:
            if name not in ranks and len(ranks) < most:
                ranks[name] = 0
                trail.append((name, iter(after[name])))
                break
        else:
            name, _ = trail.pop()
            if trail:
                ranks[name], finished = finished, finished + 1
    return ranks
