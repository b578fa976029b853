"""This module draws a graph, with its nodes in layers along the flow of spikes."""

from typing import Any

from matplotlib.figure import Figure

from nirflow.storage.arrays.base import Array
from nirflow.storage.model.nir_nodes import edges_of
from nirflow.tasks.checks.topology import depth_first, successors, type_of
from nirflow.tasks.plots.labels import counted, printable

Point = tuple[float, float]

_MOST_NODES, _MOST_EDGES, _NODES_PER_LAYER, _LAYERS_PER_ROW, _GAP = 60, 200, 6, 6, 0.3
_NEURONS = ("CubaLI", "CubaLIF", "I", "IF", "LI", "LIF", "Threshold")
_COLOURS = {"Input": "#e5e7eb", "Output": "#e5e7eb", "NIRGraph": "#dcfce7"} | dict.fromkeys(_NEURONS, "#fde68a")


def draw_graph(figure: Figure, root: dict[str, Any]) -> str:
    """Draw a graph, and return a remark for the title. A subgraph is one box."""
    nodes = root["nodes"] if isinstance(root.get("nodes"), dict) else {"": root}
    nodes = {name: node if isinstance(node, dict) else {} for name, node in nodes.items()}
    edges = [(a, b) for a, b in edges_of(root) or () if a in nodes and b in nodes]
    layers = _layers(nodes, edges)
    places, height = _places(layers)
    depths = {name: depth for depth, names in enumerate(layers) for name in names}
    width = min(max(1, len(layers)), _LAYERS_PER_ROW)
    figure.set_size_inches(max(6, 1.6 * width), 0.4 + 0.8 * (height + 1))
    axes = figure.add_subplot()
    axes.set_axis_off()
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height + 0.5, -0.5))
    boxes = {}
    for name, place in places.items():
        colour = _COLOURS.get(type_of(nodes[name]) or "", "#dbeafe")
        style = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": "#6b7280"}
        text = f"{printable(name, 18)}\n{printable(_describe_node(nodes[name]), 22)}".strip()
        boxes[name] = axes.text(place[0], place[1], text, ha="center", va="center", size=8, bbox=style).get_bbox_patch()
    for a, b in [edge for edge in edges if edge[0] in places and edge[1] in places][:_MOST_EDGES]:
        if a == b:
            axes.annotate("↻", places[a], xytext=(0, 16), textcoords="offset points", ha="center", size=12)
            continue
        bend = 0 if depths[b] == depths[a] + 1 else _bend(places[a], places[b], height / 2)
        arrow = {"arrowstyle": "-|>", "color": "#374151", "connectionstyle": f"arc3,rad={bend}"}
        axes.annotate("", places[b], places[a], arrowprops=arrow | {"patchA": boxes[a], "patchB": boxes[b]}, zorder=2)
    shown = f"the first {len(places)} of " if len(places) < len(nodes) else ""
    return f"{shown}{counted(len(nodes), 'node')}, {counted(len(edges), 'edge')}"


def _layers(nodes: dict[Any, Any], edges: list[tuple[Any, Any]]) -> list[list[Any]]:
    """Put each node in a layer after all that feed it, unless the edge closes a loop."""
    after, fed = successors(edges), {b for _, b in edges}
    ranks = depth_first(
        sorted(nodes, key=lambda name: (type_of(nodes[name]) != "Input", name in fed)), after, _MOST_NODES
    )
    depths = dict.fromkeys(ranks, 0)
    for name in sorted(ranks, key=lambda name: -ranks[name]):
        for other in after[name]:
            if other in ranks and ranks[other] < ranks[name]:
                depths[other] = max(depths[other], depths[name] + 1)
    levels = [[name for name in depths if depths[name] == depth] for depth in sorted(set(depths.values()))]
    return [
        level[start : start + _NODES_PER_LAYER] for level in levels for start in range(0, len(level), _NODES_PER_LAYER)
    ]


def _places(layers: list[list[Any]]) -> tuple[dict[Any, Point], float]:
    """Return each node's place, and the height. Layers run left to right, and wind back and forth down the page."""
    places, top = dict[Any, Point](), 0.0
    for turn, start in enumerate(range(0, len(layers), _LAYERS_PER_ROW)):
        band = layers[start : start + _LAYERS_PER_ROW]
        breadth = max(map(len, band))
        for column, names in enumerate(band):
            for row, name in enumerate(names):
                x = _LAYERS_PER_ROW - 1 - column if turn % 2 else column
                places[name] = (x, top + (breadth - len(names) + 1) / 2 + row)
        top += breadth + _GAP
    return places, max(1, top - _GAP)


def _bend(a: Point, b: Point, middle: float) -> float:
    """Return the bend of an arc that clears the boxes between its ends, on the side that is away from the middle."""
    is_above = a[1] + b[1] <= 2 * middle
    return min(0.45, 0.6 / max(1, abs(b[0] - a[0]))) * (1 if is_above == (b[0] < a[0]) else -1)


def _describe_node(node: dict[str, Any]) -> str:
    if isinstance(node.get("nodes"), dict):
        return f"{len(node['nodes'])} nodes"
    shape = node.get("shape")
    if isinstance(shape, Array) and shape.size <= 8:
        sizes = shape.read().ravel().tolist()
    else:
        arrays = [item for item in node.values() if isinstance(item, Array) and item.dtype.kind == "f"]
        sizes = list(max(arrays, key=lambda array: array.size).shape) if arrays else []
    return f"{type_of(node) or '?'} {'×'.join(map(str, sizes))}".strip()
