"""This module gives, for each of NIR's node types, the shape that it takes and the shape that it gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, is_numeric
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.model.nir_nodes import NODE_TYPES, as_text


class ShapeError(Exception):
    """A field, or with no field the node's input, has a value that does not fit the node's shapes."""

    def __init__(self, code: str, field: str | None, message: str) -> None:
        self.code, self.field, self.message = code, field, message


@dataclass
class Ports:
    """Ports hold what a node's own fields say of its shapes. Whatever they leave open comes from its edges."""

    takes: Shape | None = None
    gives: Callable[[Shape], Shape] = lambda shape: shape
    expects: tuple[int | None, ...] | None = None
    """Without `takes`, these are the axes that it needs, with None where any size will do."""
    faults: list[ShapeError] = field(default_factory=list)
    """These faults leave the shapes known. One that does not is raised."""


Node = dict[Any, Any]


def shape_of(node: Node, name: str) -> Shape:
    value = node[name]
    if not isinstance(value, Array):
        value = _read_small(node, name)
    if not is_numeric(value.dtype):
        raise ShapeError("bad-field", name, f"expected numbers, found {value.dtype}")
    return tuple(value.shape)


def _read_small(node: Node, name: str) -> Any:
    value = node[name]
    if isinstance(value, Array) and value.size > 64:
        raise ShapeError("bad-field", name, f"expected a few numbers, found the shape {value.shape}")
    try:
        return np.asarray(None if isinstance(value, dict) else value)
    except ValueError:
        raise ShapeError("bad-field", name, "expected numbers, found rows of different lengths") from None


def _integers(node: Node, name: str, count: int | None, least: int | None) -> tuple[int, ...]:
    """Read `count` whole numbers, for which one may stand, or any number of them if `count` is None."""
    values = _read_small(node, name)
    whole = values.dtype.kind in "iuf" and np.isfinite(values).all() and (values == np.floor(values)).all()
    if not whole or values.ndim > 1 or (count is not None and values.size not in (1, count)):
        wanted = "whole numbers" if count is None else "a whole number" if count == 1 else f"1 or {count} whole numbers"
        raise ShapeError("bad-field", name, f"expected {wanted}, found {values.tolist()!r:.60}")
    if least is not None and (values < least).any():
        raise ShapeError("parameter-range", name, f"expected at least {least}, found {values.tolist()}")
    return tuple(map(int, values.flat)) * (count if count and values.size == 1 else 1)


def _port(node: Node, kind: str) -> Ports:
    return Ports(_integers(node, "shape", None, 0))


def _elementwise(node: Node, kind: str) -> Ports:
    """Return the shape that the parameters must agree on. A scalar stands for any size."""
    rules = NODE_TYPES[kind]
    shapes = {name: shape_of(node, name) for name in (*rules.required, *rules.optional) if name in node}
    sized = [shape for shape in shapes.values() if shape]
    common = max(sized, key=lambda shape: (math.prod(shape) > 1, sized.count(shape)), default=None)
    faults = []
    for name, shape in shapes.items():
        if shape not in ((), common) and not _broadcasts(name, shape, common):
            faults.append(ShapeError("parameter-shape", name, f"the shape is {shape}, but the node's is {common}"))
    return Ports(common, faults=faults)


def _broadcasts(name: str, shape: Shape, common: Shape | None) -> bool:
    """Tell whether a parameter broadcasts to the node's shape. NIR does that for w_in, and for no other."""
    pairs = zip(reversed(shape), reversed(common or ()))
    return name == "w_in" and len(shape) <= len(common or ()) and all(size in (1, other) for size, other in pairs)


def _check_bias(node: Node, allowed: list[Shape]) -> list[ShapeError]:
    if "bias" not in node or (shape := shape_of(node, "bias")) in (*allowed, ()):
        return []
    return [ShapeError("parameter-shape", "bias", f"the shape is {shape}, but there are {allowed[0]} outputs")]


def _dense(node: Node, kind: str) -> Ports:
    weight = shape_of(node, "weight")
    if len(weight) < 2:
        raise ShapeError("parameter-shape", "weight", f"expected (outputs, inputs), found the shape {weight}")
    faults = _check_bias(node, [weight[:-1], weight[-2:-1]]) if kind == "Affine" else []
    return Ports((*weight[:-2], weight[-1]), lambda _: weight[:-1], faults=faults)


def _convolution(node: Node, kind: str) -> Ports:
    axes, weight = 1 if kind == "Conv1d" else 2, shape_of(node, "weight")
    if len(weight) != axes + 2:
        raise ShapeError(
            "parameter-shape", "weight", f"a {kind}'s weight has {axes + 2} axes, found the shape {weight}"
        )
    stride, dilation = (_integers(node, name, axes, 1) for name in ("stride", "dilation"))
    (groups,), mode = _integers(node, "groups", 1, 1), as_text(node["padding"])
    if mode not in (None, "same", "valid"):
        raise ShapeError("bad-field", "padding", f"expected numbers, 'same' or 'valid', found {mode!r}")
    padding = (0,) * axes if mode else _integers(node, "padding", axes, 0)
    faults = _check_bias(node, [weight[:1]])
    if weight[0] % groups:
        faults.append(
            ShapeError("parameter-shape", "groups", f"{groups} groups do not divide {weight[0]} output channels")
        )

    def gives(shape: Shape) -> Shape:
        return weight[0], *(
            shape[1:] if mode == "same" else _window_positions(shape[1:], weight[2:], stride, padding, dilation)
        )

    sizes = _integers(node, "input_shape", axes, 1) if "input_shape" in node else None
    channels = weight[1] * groups
    return Ports((channels, *sizes) if sizes else None, gives, (channels, *(None,) * axes), faults)


def _pool(node: Node, kind: str) -> Ports:
    kernel, stride = _integers(node, "kernel_size", 2, 1), _integers(node, "stride", 2, 1)
    padding = _integers(node, "padding", 2, 0)
    return Ports(
        None, lambda shape: (shape[0], *_window_positions(shape[1:], kernel, stride, padding, (1, 1))), (None,) * 3
    )


def _window_positions(sizes: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Shape:
    axes = zip(sizes, kernel, stride, padding, dilation)
    out = tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
    if min(out) < 1:
        raise ShapeError("shape-mismatch", None, f"the kernel {kernel} does not fit in an input of {sizes}")
    return out


def _flatten(node: Node, kind: str) -> Ports:
    usual = {"start_dim": 1, "end_dim": -1}
    ends = [_integers(node, name, 1, None)[0] if name in node else usual[name] for name in usual]

    def gives(shape: Shape) -> Shape:
        first, last = (end + len(shape) * (end < 0) for end in ends)
        if not 0 <= first <= last < len(shape):
            raise ShapeError("parameter-range", "start_dim", f"the shape {shape} has no axes {ends[0]} to {ends[1]}")
        return *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]

    return Ports(_integers(node, "input_type", None, 0) if "input_type" in node else None, gives)


ELEMENTWISE = ("CubaLI", "CubaLIF", "Delay", "I", "IF", "LI", "LIF", "Scale", "Threshold")

RULES: dict[str, Callable[[Node, str], Ports]] = {
    **dict.fromkeys(("Input", "Output"), _port),
    **dict.fromkeys(("Affine", "Linear"), _dense),
    **dict.fromkeys(("Conv1d", "Conv2d"), _convolution),
    **dict.fromkeys(("AvgPool2d", "SumPool2d"), _pool),
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "Flatten": _flatten,
}
"""These cover every type but NIRGraph, whose ports are those of its Input and its Output."""
