"""A graph's diagram: its nodes in layers along the flow of spikes."""

import collections
from typing import Any

from matplotlib.figure import Figure

from nirflow.storage.array import Array
from nirflow.storage.nir_nodes import as_text, edges_of
from nirflow.tasks.pictures.labels import label

_NODES, _EDGES, _ABREAST, _ACROSS = 60, 200, 6, 7
_NEURONS = ("CubaLI", "CubaLIF", "I", "IF", "LI", "LIF", "Threshold")
_COLOURS = {"Input": "#e5e7eb", "Output": "#e5e7eb", "NIRGraph": "#dcfce7"} | dict.fromkeys(_NEURONS, "#fde68a")


def draw_graph(figure: Figure, root: dict[str, Any]) -> str:
    """Gives a remark for the title. A subgraph is one box."""
    nodes = root["nodes"] if isinstance(root.get("nodes"), dict) else {"": root}
    nodes = {name: node if isinstance(node, dict) else {} for name, node in nodes.items()}
    edges = [(a, b) for a, b in edges_of(root) or () if a in nodes and b in nodes]
    layers = _layers(nodes, edges)
    breadth, sideways = max(map(len, layers), default=1), len(layers) <= _ACROSS
    places = {}
    for depth, names in enumerate(layers):
        for position, name in enumerate(names):
            offset = position - (len(names) - 1) / 2
            places[name] = (depth, offset) if sideways else (offset, depth)
    columns, rows = (len(layers), breadth) if sideways else (breadth, len(layers))
    figure.set_size_inches(max(6, 1.7 * columns), 1.2 + 0.8 * rows)
    axes = figure.add_subplot()
    axes.set_axis_off()
    along, across = (-0.5, max(1, len(layers)) - 0.5), (-breadth / 2 - 0.2, breadth / 2 + 0.2)
    axes.set(xlim=along if sideways else across, ylim=(across if sideways else along)[::-1])
    boxes = {}
    for name, place in places.items():
        style = {
            "boxstyle": "round,pad=0.4",
            "facecolor": _COLOURS.get(_type(nodes[name]), "#dbeafe"),
            "edgecolor": "#6b7280",
        }
        text = f"{label(name, 18)}\n{label(_described(nodes[name]), 22)}".strip()
        boxes[name] = axes.text(place[0], place[1], text, ha="center", va="center", size=8, bbox=style).get_bbox_patch()
    for a, b in [edge for edge in edges if edge[0] in places and edge[1] in places][:_EDGES]:
        if a == b:
            axes.annotate("↻", places[a], xytext=(0, 16), textcoords="offset points", ha="center", size=12)
            continue
        bend = 0 if places[b][not sideways] - places[a][not sideways] == 1 else 0.45
        arrow = {"arrowstyle": "-|>", "color": "#374151", "connectionstyle": f"arc3,rad={bend}"}
        axes.annotate("", places[b], places[a], arrowprops=arrow | {"patchA": boxes[a], "patchB": boxes[b]}, zorder=4)
    shown = f"the first {len(places)} of " if len(places) < len(nodes) else ""
    return f"{shown}{len(nodes):,} node{'s' * (len(nodes) != 1)}, {len(edges):,} edges"


def _layers(nodes: dict[Any, Any], edges: list[tuple[Any, Any]]) -> list[list[Any]]:
    """By their distance from an input; nodes that none leads to start paths of their own."""
    after, fed = collections.defaultdict(list), {b for _, b in edges}
    for a, b in edges:
        after[a].append(b)
    depths: dict[Any, int] = {}
    for start in sorted(nodes, key=lambda name: (_type(nodes[name]) != "Input", name in fed)):
        queue = collections.deque([(start, 0)])
        while queue and len(depths) < _NODES:
            name, depth = queue.popleft()
            if name not in depths:
                depths[name] = depth
                queue.extend((other, depth + 1) for other in after[name])
    levels = [[name for name in depths if depths[name] == depth] for depth in sorted(set(depths.values()))]
    return [level[start : start + _ABREAST] for level in levels for start in range(0, len(level), _ABREAST)]


def _type(node: dict[str, Any]) -> str:
    return as_text(node.get("type")) or "?"


def _described(node: dict[str, Any]) -> str:
    if isinstance(node.get("nodes"), dict):
        return f"{len(node['nodes'])} nodes"
    shape = node.get("shape")
    if isinstance(shape, Array) and shape.size <= 8:
        sizes = shape.read().ravel().tolist()
    else:
        arrays = [item for item in node.values() if isinstance(item, Array) and item.dtype.kind == "f"]
        sizes = list(max(arrays, key=lambda array: array.size).shape) if arrays else []
    return f"{_type(node)} {'×'.join(map(str, sizes))}".strip()
