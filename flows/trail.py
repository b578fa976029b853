"""This module lets a document carry its work item from task to task, and notices when a user's task has changed it.

Only an unchanged document may be called up to date by its source's version, or a full copy of that source.
"""

from dataclasses import dataclass, replace
from typing import Any

from attrs import evolve, frozen

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.location import is_place
from nirflow.storage.interop.nir import as_document
from nirflow.storage.model.document import SCALARS, Document, show_path
from nirflow.storage.model.observables import Observable
from nirflow.tasks.run.options import Options
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.search import Found
from nirflow.tasks.run.work_item import WorkItem


@frozen
class Trail:
    """The item has come this far, under these options. Its own document is never handed out."""

    item: WorkItem
    options: Options
    is_validated: bool = False

    def hand_out(self) -> Document:
        """Return a copy of the item's document that carries the trail."""
        return evolve(self.item.document.copy(), trail=self)


@dataclass
class Written(Result):
    """`write` returns this result, which also leads `verify` back to the source."""

    def __post_init__(self) -> None:
        self.trail: Trail | None = None


def pick_up(given: Any) -> Trail:
    """Return the trail of what a task is given, which may also be anything that `nirflow.write` takes."""
    if is_place(given) or isinstance(given, Found):
        raise UsageError("this task takes a document; the task ingest makes one of a source")
    trail: Trail | None = given.trail if isinstance(given, Document) else None
    if trail and _is_same(_content(given), _content(trail.item.document)):
        return trail
    document = evolve(as_document(given).copy(), trail=None)
    if trail is None:
        return Trail(WorkItem(Result(f"the {document.kind}"), document=document), Options())
    _check_observables(document, trail.item.document)
    result = replace(trail.item.result, findings=[])
    return Trail(replace(trail.item, result=result, document=document, identity=None, is_edited=True), trail.options)


def _check_observables(document: Document, before: Document) -> None:
    """Refuse a bare array in the place of an observable, which would be stored without its times."""
    observables = {path for path, leaf in before.leaves() if isinstance(leaf, Observable)}
    for path, leaf in document.leaves():
        if path in observables and not isinstance(leaf, Observable):
            raise DataError(f"{show_path(path)} has become a bare array; put it into nirflow.Grid(values, dt)")


def _content(document: Document) -> list[Any]:
    return [document.kind, document.origin, document.tree, document.extras]


def _is_same(a: Any, b: Any) -> bool:
    """Compare two trees without reading them. Pickling a document with its trail keeps their arrays shared."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, dict):
        return _is_same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) in SCALARS and repr(a) == repr(b)
