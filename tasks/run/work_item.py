"""This module holds the value that the steps pass on: one document on its way from a source to a target."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nirflow.storage.errors import naming
from nirflow.storage.formats.open import Opened
from nirflow.storage.model.document import Document
from nirflow.tasks.run.destination import Target
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.search import Found

_NOT_YET: Any = None


@dataclass(frozen=True, eq=False)
class WorkItem:
    """A step returns new items, and leaves those that it was given as they are. It can therefore be run again."""

    result: Result
    """This says what has happened so far. Once it has an outcome, only `verify` still works on the item."""
    found: Found | None = None
    """A search found its file here. It is None for a document that was given in Python, or joined by an export."""
    number: int = field(default_factory=itertools.count().__next__)
    """All versions of one item have this number."""

    opened: Opened | None = None
    """`ingest` sets this to its file as it was opened, before any stage."""
    document: Document = _NOT_YET
    """`ingest` sets this, and the later steps replace it."""
    target: Target = _NOT_YET
    """`ingest` sets this once the run has a destination."""
    identity: str | None = None
    """This changes whenever the source's content does. It is None if nothing says when that is."""
    is_edited: bool = False
    """If true, a user's own task has changed the document, which therefore no longer follows from `opened`."""

    ledger_key: str | None = None
    """The ledger will note its outcome under this version of its source and options."""
    ledger_change: str | None = None
    """The ledger knows an earlier result of this source, and this says what has changed since."""
    claimed: Mapping[str, str | None] = field(default_factory=dict)
    """Other sources of its name were written to these paths, says the ledger. Each has that source, if known."""

    joined_from: tuple[int, ...] = ()
    """An export has joined its document from the items with these numbers."""
    reference: Callable[[], Document] | None = None
    """This joins that document again, from what its sources' own libraries read."""

    @classmethod
    def of(cls, found: Found) -> Self:
        size = found.stat.size if found.stat and not found.stat.is_folder else 0
        return cls(Result(str(found.location), source_bytes=size), found)

    @property
    def is_pending(self) -> bool:
        return self.result.outcome is None

    def copy(self) -> Self:
        """Return the item with a result of its own, which a step may then fill in."""
        return replace(self, result=self.result.copy())

    def skipped(self, reason: str) -> Self:
        return replace(self, result=replace(self.result, outcome="skipped", reason=reason, full_copy=False))

    def waiting(self, reason: str) -> Self:
        return replace(self, result=replace(self.result, outcome="waiting", reason=reason, error=None, full_copy=False))

    def failed(self, error: Exception) -> Self:
        item = self.copy()
        item.result.fail(error)
        return item

    def closed(self) -> Self:
        """Return the item without what was opened for it, so that this can be freed."""
        return replace(self, opened=None, document=_NOT_YET, reference=None)


Batch = list[WorkItem]
Step = Callable[[Batch, Run], Batch]
"""A step returns one item for each that it is given, in the same order."""
Work = Callable[[WorkItem, Run], WorkItem]
"""This is a step's work on one item. It may fill in the item's result, because `attempt` gives it a copy."""


def pending(batch: Batch) -> Batch:
    return [item for item in batch if item.is_pending]


def updated(batch: Batch, changed: Batch) -> Batch:
    """Return the batch with each of the `changed` items in the place of its earlier version."""
    by_number = {item.number: item for item in changed}
    return [by_number.get(item.number, item) for item in batch]


def each_pending(work: Work, batch: Batch, run: Run) -> Batch:
    """Attempt `work` on each item that has no outcome yet, one after the other."""
    return [attempt(work, item, run) if item.is_pending else item for item in batch]


def attempt(work: Work, item: WorkItem, run: Run) -> WorkItem:
    """Return what `work` makes of a copy of the item. If it raises, return that copy as failed."""
    run.engine.raise_if_cancelled()
    done = own = item.copy()
    with recording_failure(own.result):
        done = work(own, run)
    done.result.seconds = own.result.seconds
    return done


@contextmanager
def recording_failure(result: Result) -> Iterator[None]:
    """Time the block, and put any error in it into `result`, so that one bad file stops no other."""
    started = time.perf_counter()
    try:
        with naming(result.source):
            yield
    except Exception as error:
        result.fail(error)
    finally:
        result.seconds += time.perf_counter() - started
