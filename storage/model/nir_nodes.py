"""This module lists NIR's node types and their fields."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory


@dataclass(frozen=True)
class NodeType:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    """Old files lack these, and NIR has a default for each."""

    def knows(self, field: str) -> bool:
        return field in (*self.required, *self.optional, "type", "metadata")


_CONV = NodeType(("weight", "stride", "padding", "dilation", "groups", "bias"), ("input_shape",))
_POOL = NodeType(("kernel_size", "stride", "padding"))

NODE_TYPES = {
    "Affine": NodeType(("weight", "bias")),
    "AvgPool2d": _POOL,
    "Conv1d": _CONV,
    "Conv2d": _CONV,
    "CubaLI": NodeType(("tau_syn", "tau_mem", "r", "v_leak"), ("w_in",)),
    "CubaLIF": NodeType(("tau_syn", "tau_mem", "r", "v_leak", "v_threshold"), ("v_reset", "w_in")),
    "Delay": NodeType(("delay",)),
    "Flatten": NodeType((), ("input_type", "start_dim", "end_dim")),
    "I": NodeType(("r",)),
    "IF": NodeType(("r", "v_threshold"), ("v_reset",)),
    "Input": NodeType(("shape",)),
    "LI": NodeType(("tau", "r", "v_leak")),
    "LIF": NodeType(("tau", "r", "v_leak", "v_threshold"), ("v_reset",)),
    "Linear": NodeType(("weight",)),
    "NIRGraph": NodeType(("nodes", "edges")),
    "Output": NodeType(("shape",)),
    "Scale": NodeType(("scale",)),
    "SumPool2d": _POOL,
    "Threshold": NodeType(("threshold",)),
}


def as_text(value: object) -> str | None:
    """Return a name or type as text, however the file stored it."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value if isinstance(value, str) else None


def with_array_parameters(node: dict[str, Any]) -> dict[str, Any]:
    """Make an array of each parameter that is one NumPy number, so that it gets its own place in a store."""
    return {
        key: InMemory(np.asarray(item)) if isinstance(item, np.number | np.bool_) else item
        for key, item in node.items()
    }


def edges_of(graph: dict[str, Any]) -> list[tuple[Any, Any]] | None:
    """Return a graph's edges as pairs of names, or None if they are not that."""
    edges = graph.get("edges")
    if isinstance(edges, Array):
        edges = edges.read().tolist() if edges.dtype.kind in "OSU" or not edges.size else None
    if not isinstance(edges, list | tuple) or not all(isinstance(e, list | tuple) and len(e) == 2 for e in edges):
        return None
    names = [[end if (text := as_text(end)) is None else text for end in edge] for edge in edges]
    return [(a, b) for a, b in names] if all(isinstance(end, str | int) for edge in names for end in edge) else None
