"""This module turns a stored document back into the form that its source had, as far as its stages allow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from attrs import evolve

from nirflow.storage.arrays.base import Flattened
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.provenance import StageRecord
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.views.grid_to_events import grid_of


def restore_grids(document: Document, stages: Sequence[StageRecord], executor: Executor) -> Document:
    """Make grids again of the events that `to-events` made of a source's grids."""
    first_change: dict[str, str] = {}
    for stage in stages:
        if stage["name"] in ("to-events", "to-grid"):
            for path in stage.get("applied", ()):
                first_change.setdefault(path, stage["name"])

    def restore(path: Path, leaf: Any) -> Any:
        was_grid = first_change.get(show_path(path)) == "to-events" and isinstance(leaf, Events) and leaf.dt
        return grid_of(leaf, executor) if was_grid else leaf

    return document.mapped(restore) if first_change else document


def without_additions(document: Document, stages: Sequence[StageRecord]) -> Document:
    """Take out what a function has put beside its input."""
    added: set[str] = set()
    for stage in stages:
        if stage["name"] == "function" and "into" in stage["options"]:
            added.update(f"{path.rpartition('/')[0]}/{stage['options']['into']}" for path in stage.get("applied", ()))

    def prune(tree: dict[Any, Any], path: Path) -> dict[Any, Any]:
        kept = type(tree)()
        for name, item in tree.items():
            if show_path((*path, name)) not in added:
                kept[name] = prune(item, (*path, name)) if isinstance(item, dict) else item
        return kept

    return evolve(document, tree=prune(document.tree, ())) if added else document


def undo_hints(document: Document, declared: dict[str, dict[str, Any]]) -> Document:
    """Take back what options such as --spikes said, which the source did not. See `Document.declared`."""

    def restore(path: Path, leaf: Any) -> Any:
        before = dict(declared.get(show_path(path), {}))
        if "neuron_shape" in before and isinstance(leaf, Grid):
            leaf = replace(leaf, data=Flattened(leaf.data))
        fields = {name: value for name, value in before.items() if name in getattr(leaf, "__dataclass_fields__", ())}
        return replace(leaf, **fields) if fields else leaf

    return document.mapped(restore) if declared else document


def as_source(document: Document, executor: Executor) -> Document:
    """Return a store's document as `--to source` writes it."""
    stages = document.provenance.all_stages
    document = without_additions(restore_grids(document, stages, executor), stages)
    return undo_hints(document, document.provenance.declared)
