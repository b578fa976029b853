"""This module drives every kind of run: a conversion, an export, a comparison, a validation and a verification."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from nirflow.storage.errors import naming
from nirflow.storage.files.location import Location
from nirflow.tasks.incremental.job_lock import job_lock
from nirflow.tasks.run.ledger import state_folder
from nirflow.tasks.run.report import Report, Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, Step, pending
from nirflow.tasks.steps.plan import digest

CallStep = Callable[[Step, Batch, Run], Batch]
"""This calls a step. A job's flow does so as a Prefect task."""


class Driver:
    """It takes batches through steps, tells the run's `Progress` of each result, and collects the report."""

    def __init__(self, run: Run, call_step: CallStep = operator.call) -> None:
        self.run, self._call_step = run, call_step
        self._started = time.perf_counter()
        self._results: dict[int, Result] = {}

    def discover(self, find: Callable[[], Batch]) -> Batch:
        """Find the run's items, as its first step."""

        def discover(_batch: Batch, _run: Run) -> Batch:
            return find()

        return self.perform([discover], [])

    @contextmanager
    def lock_and_connect(self, target: Location, is_folder: bool, sources: Batch) -> Iterator[None]:
        """Hold what a run that writes needs from start to end: its job's lock, and its cluster."""
        options, state = self.run.options, state_folder(target, is_folder)
        found = [item.found for item in sources if item.found and item.found.stat and self.run.engine.scheduler]
        one_per_folder = {file.location.path.removesuffix(file.name): file.location for file in found}
        with ExitStack() as stack:
            with naming(target):
                if options.job and not options.dry_run:
                    stack.enter_context(job_lock(state / digest(options.job, target.name)))
                probes = list(one_per_folder.values())[:100]
                stack.enter_context(self.run.engine.connected(None if options.dry_run else state, probes))
            yield

    def register(self, items: Batch) -> Batch:
        """Put the items into the report in this order, finish those with an outcome, and return the others."""
        self._results |= {item.number: item.result for item in items}
        waiting = pending(items)
        self.run.meter.expect(len(items), {item.number: item.result.source_bytes for item in waiting})
        self.finish([item for item in items if not item.is_pending])
        return waiting

    def perform(self, steps: Iterable[Step], batch: Batch, run: Run | None = None) -> Batch:
        """Pass the batch from each step to the next. They get `run`, if that differs from the driver's own."""
        for step in steps:
            self.run.engine.raise_if_cancelled()
            batch = self._call_step(step, batch, run or self.run)
        return batch

    def finish(self, batch: Batch) -> None:
        """Take the final results of registered items."""
        for item in batch:
            result = self._results[item.number] = item.result.spelled()
            self.run.meter.finish(item.number, result)

    def report(self) -> Report:
        """Return the results of all finished items."""
        finished = [result for result in self._results.values() if result.outcome]
        return Report(finished, time.perf_counter() - self._started)


def in_batches(items: Batch, count: int, nbytes: float = float("inf")) -> Iterator[Batch]:
    """Group up to `count` items with up to `nbytes` between them, so that small files go together and large alone."""
    batch: Batch = []
    held = 0
    for item in items:
        if batch and (len(batch) == count or held + item.result.source_bytes > nbytes):
            yield batch
            batch, held = [], 0
        batch.append(item)
        held += item.result.source_bytes
    if batch:
        yield batch
