"""This module makes grids of the plain arrays in a mapping, when the caller says their dt and axes."""

from typing import Any

from attrs import evolve

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError
from nirflow.storage.model import axes
from nirflow.storage.model.document import Document, Path, leaves, show_path
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.observables import Grid

_NODE = "neurons"


def with_bare_arrays(document: Document, hints: Hints) -> Document:
    """Make grids of a mapping's arrays, those at its top under the node `neurons`. A file's document is not changed."""
    has_arrays = any(isinstance(leaf, Array) for _, leaf in leaves(document.tree))
    is_mapping = document.origin is None and document.kind in ("tensors", "recording")
    if not (is_mapping and has_arrays and (hints.dt or hints.axes)):
        return document
    hints.need("a plain array", "dt", "axes")
    names = hints.use("axes")

    def as_grid(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        if (roles := axes.roles(names, leaf.ndim)) is None:
            raise axes.mismatch(names, f"{show_path(path)} has the shape {leaf.shape}")
        return Grid(axes.as_grid(leaf, roles), hints.dt or 0.0, hints.t0 or 0.0)

    tree = document.mapped(as_grid).tree
    loose = {name: tree.pop(name) for name in list(tree) if isinstance(tree[name], Grid)}
    if loose and tree.setdefault(_NODE, loose) is not loose:
        raise DataError(f"{next(iter(loose))} is under no node, and the name {_NODE} is taken; give it one")
    return evolve(document, kind="recording", tree=tree)
