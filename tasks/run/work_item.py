"""One document on its way through the steps, and what all documents of a run share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from nirflow.storage.errors import naming
from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.discover import Found
from nirflow.tasks.run.ledger import Ledger
from nirflow.tasks.run.options import Settings
from nirflow.tasks.run.proof import Original
from nirflow.tasks.run.report import Result


class Progress:
    """Told how a run is going, from any thread. Bytes are those of the sources as stored."""

    def expect(self, files: int, nbytes: int) -> None:
        """There is this much more to do."""

    def advance(self, nbytes: float) -> None:
        """This much more is done."""

    def finish(self, result: Result) -> None:
        """One file has its outcome."""

    def show(self, name: str, markdown: str) -> None:
        """The run has a page for its dashboard."""


@dataclass
class Run:
    settings: Settings
    engine: Engine
    target: Location
    format: Format | None
    """None when each store goes back to the format it came from."""
    is_folder: bool
    """Whether `target` is a folder of results."""
    ledger: Ledger
    progress: Progress
    targets: dict[str, str] = field(default_factory=dict)
    """The source that each target has been given to, by its path."""


class Conversion:
    """`ingest` sets the attributes that start unset. `found` is None for a document given in Python."""

    document: Document
    target: Location
    format: Format
    """Of the target."""

    def __init__(self, found: Found | None, name: str) -> None:
        self.found = found
        self.result = Result(name)
        if found and found.stat and not found.stat.is_folder:
            self.result.source_bytes = found.stat.size
        self.expected = self.result.source_bytes
        """The source bytes that `Progress` has been told to expect."""
        self.listed: str | None = None
        """Its key in the ledger."""
        self.source: Source | None = None
        self.original: Original | None = None
        """Its file as it was opened, before any stage."""
        self.claimed: dict[str, str | None] = {}
        """By path, the results that the ledger has for other sources of its name, each with that source if known."""
        self.identity: str | None = None
        """Changes whenever the source's content does; None if nothing says when that is."""
        self.reference: Callable[[], Document] | None = None
        """For a document that was joined from files: makes it again, from what their own libraries read."""
        self.reported = 0.0
        """The source bytes that `Progress` has been told of."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Time a piece of work, and make its failure this document's alone."""
        started = time.perf_counter()
        try:
            with naming(self.result.source):
                yield
        except Exception as error:
            self.result.fail(error)
        finally:
            self.result.seconds += time.perf_counter() - started

    def skip(self, reason: str) -> None:
        self.result.outcome, self.result.reason, self.result.full_copy = "skipped", reason, False

    def wait(self, reason: str) -> None:
        self.result.outcome, self.result.reason, self.result.error = "waiting", reason, None
        self.result.full_copy = False

    def release(self) -> None:
        """Let go of what was opened."""
        self.source = self.original = self.reference = None
        vars(self).pop("document", None)


Batch = list[Conversion]
Step = Callable[[Batch, Run], None]


def pending(batch: Batch) -> Batch:
    return [conversion for conversion in batch if conversion.result.outcome is None]
