"""Turns a stored document back into the form that its source had, as far as its stages allow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nirflow.storage.arrays.base import Flattened
from nirflow.storage.model.document import Document, Path, show
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.views.grid_to_events import grid_of

StageRecord = dict[str, Any]


def stages_of(document: Document) -> list[StageRecord]:
    """Gives the stages that a store has gone through since its original file."""
    return [*document.provenance.get("earlier_stages", []), *document.provenance.get("stages", [])]


def with_grids(document: Document, stages: Sequence[StageRecord], runner: Runner) -> Document:
    """Makes grids again of the events that `to-events` made of a source's grids."""
    first_change: dict[str, str] = {}
    for stage in stages:
        for path in stage.get("applied", ()) if stage["name"] in ("to-events", "to-grid") else ():
            first_change.setdefault(path, stage["name"])

    def turn(path: Path, leaf: Any) -> Any:
        was_grid = first_change.get(show(path)) == "to-events" and isinstance(leaf, Events) and leaf.dt
        return grid_of(leaf, runner) if was_grid else leaf

    return document.mapped(turn) if first_change else document


def without_additions(document: Document, stages: Sequence[StageRecord]) -> Document:
    """Takes out what a function has put beside its input."""
    added = {
        f"{path.rpartition('/')[0]}/{stage['options']['into']}"
        for stage in stages
        if stage["name"] == "function" and "into" in stage["options"]
        for path in stage.get("applied", ())
    }

    def pruned(tree: dict[Any, Any], path: Path) -> dict[Any, Any]:
        kept = ((name, item) for name, item in tree.items() if show((*path, name)) not in added)
        return type(tree)(
            (name, pruned(item, (*path, name)) if isinstance(item, dict) else item) for name, item in kept
        )

    return replace(document, tree=pruned(document.tree, ())) if added else document


def undeclared(document: Document, declared: dict[str, dict[str, Any]]) -> Document:
    """Takes back what options such as --spikes said, which the source did not. See `Document.declared`."""

    def restore(path: Path, leaf: Any) -> Any:
        before = dict(declared.get(show(path), {}))
        if "neuron_shape" in before and isinstance(leaf, Grid):
            leaf = replace(leaf, data=Flattened(leaf.data))
        own = {name: value for name, value in before.items() if name in getattr(leaf, "__dataclass_fields__", ())}
        return replace(leaf, **own) if own else leaf

    return document.mapped(restore) if declared else document


def as_source(document: Document, runner: Runner) -> Document:
    """Gives a store's document as `--to source` writes it."""
    stages = stages_of(document)
    document = without_additions(with_grids(document, stages, runner), stages)
    return undeclared(document, document.provenance.get("declared", {}))
