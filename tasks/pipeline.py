"""Takes sources through the five steps, in batches. `convert` and the Prefect flow both run exactly this."""

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from nirflow.storage.errors import DataError, UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.model.document import Document
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.incremental.job_lock import turn
from nirflow.tasks.incremental.settling import excuse, hold_back
from nirflow.tasks.incremental.skip_unchanged import Memory
from nirflow.tasks.run.discover import LEDGER, picked
from nirflow.tasks.run.ledger import Ledger
from nirflow.tasks.run.options import SOURCE, Settings
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.work_item import Batch, Progress, Run, Step, pending
from nirflow.tasks.steps.ingest import NO_STORE, gather, ingest
from nirflow.tasks.steps.plan import digest
from nirflow.tasks.steps.transform import transform
from nirflow.tasks.steps.validate import validate
from nirflow.tasks.steps.verify import verify
from nirflow.tasks.steps.write import write

STEPS: tuple[Step, ...] = (ingest, validate, transform, write, verify)

Perform = Callable[[Step, Batch, Run], None]
"""Calls a step. A flow does so as a Prefect task."""

_BATCH = 300
_BATCH_ON_CLUSTER = 2000


def convert(
    sources: Sequence[Location | Document],
    target: Location,
    settings: Settings,
    engine: Engine,
    progress: Progress,
    perform: Perform = operator.call,
) -> Report:
    """A failure of one source is in its result. Only a wrong call raises."""
    started = time.perf_counter()
    if engine.scheduler and any(isinstance(source, Document) for source in sources):
        raise UsageError("a cluster converts files, which its workers read themselves; this is a document in Python")
    conversions, many = gather(sources, target)
    if settings.only:
        chosen = set(map(id, picked([item.found for item in conversions if item.found], settings.only)))
        conversions = [item for item in conversions if not item.found or id(item.found) in chosen]
    for item in conversions:
        if item.found and any(map(item.found.matches, settings.exclude)):
            item.skip("excluded")
    settings = replace(settings, hints=settings.hints.shared(many))
    with naming(target):
        run = start(target, many, not isinstance(sources[0], Document), settings, engine, progress)
    with session(run, conversions):
        _convert(conversions, run, perform)
    is_idle = all(item.result.outcome == "skipped" for item in conversions)
    if run.format is None and is_idle and any(item.result.reason == NO_STORE for item in conversions):
        raise DataError("only stores go back to their sources, and there is none here", sources[0])
    return Report([conversion.result for conversion in conversions], time.perf_counter() - started)


@contextmanager
def session(run: Run, conversions: Batch) -> Iterator[None]:
    """What a run holds from start to end: its job's turn, its cluster, and the ledger's unsaved entries."""
    settings, state = run.settings, run.ledger.folder
    with ExitStack() as stack:
        with naming(run.target):
            if settings.job and not settings.dry_run:
                stack.enter_context(turn(state / digest(settings.job, run.target.name)))
            found = [item.found for item in conversions if item.found and item.found.stat]
            probes = {item.location.path.removesuffix(item.name): item.location for item in found}
            stack.enter_context(run.engine.connected(None if settings.dry_run else state, list(probes.values())[:100]))
        stack.callback(run.ledger.save)
        yield


def _convert(conversions: Batch, run: Run, perform: Perform) -> None:
    def finish(batch: Batch) -> None:
        if run.settings.job:
            excuse(batch)
        memory.note(batch)
        for conversion in batch:
            run.progress.advance(conversion.expected - conversion.reported)
            run.progress.finish(conversion.result)
            conversion.release()

    memory = Memory(run)
    memory.recall(conversions)
    if run.settings.job:
        hold_back(conversions, run)
    waiting = pending(conversions)
    run.progress.expect(len(conversions), sum(conversion.expected for conversion in waiting))
    for conversion in conversions:
        if conversion.result.outcome:
            run.progress.finish(conversion.result)
    memory.stamp(waiting)
    for first in range(0, len(waiting), _BATCH_ON_CLUSTER) if run.engine.cluster else ():
        perform(distribute, batch := waiting[first : first + _BATCH_ON_CLUSTER], run)
        finish([conversion for conversion in batch if conversion.result.outcome])
    for batch in _batches(pending(waiting), run.engine.largest_block // 3):
        for step in STEPS:
            run.engine.check_going()
            perform(step, batch, run)
        finish(batch)


def distribute(batch: Batch, run: Run) -> None:
    """All five steps, on the cluster's workers."""
    from nirflow.tasks.steps.distribute import spread

    spread(STEPS, batch, run)


def start(target: Location, many: bool, named: bool, settings: Settings, engine: Engine, progress: Progress) -> Run:
    """Decide whether `target` is one document or a folder of them, and the format."""
    if target.volume.is_http:
        raise UsageError("HTTP can be a source, but not a target")
    by_suffix = base.by_suffix(target.name)
    chosen = base.named(settings.to) if settings.to not in (None, SOURCE) else None
    suffixes = ", ".join(format.suffixes[0] for format in base.writers())
    if by_suffix and many:
        raise UsageError(
            "this names one document, but the source is a folder or a pattern; give a folder, or use export"
        )
    if by_suffix and chosen and chosen is not by_suffix:
        raise UsageError(f"this name asks for the format {by_suffix.name}, but `to` says {chosen.name}")
    stat = None if by_suffix else target.stat()
    is_folder = named and not by_suffix and (many or (stat.is_folder if stat else "." not in target.name))
    if is_folder and stat and not stat.is_folder:
        raise UsageError("this is a file, but the source is a folder or a pattern; give a folder")
    if not (by_suffix or is_folder or settings.to):
        raise UsageError(f"the suffix names no format; use one of {suffixes}, or say which with `to`")
    format = None if settings.to == SOURCE else by_suffix or chosen or base.named("zarr")
    if format and not format.kinds:
        raise UsageError(f"the format {format.name} is only read; these are written: {suffixes}")
    if format:
        settings.check_fits(format)
    ledger = Ledger((target if is_folder else target.parent) / LEDGER)
    return Run(settings, engine, target, format, is_folder, ledger, progress)


def _batches(waiting: Batch, limit: int) -> Iterator[Batch]:
    """Small files together and large ones alone."""
    batch: Batch = []
    held = 0
    for conversion in waiting:
        if batch and (len(batch) == _BATCH or held + conversion.expected > limit):
            yield batch
            batch, held = [], 0
        batch.append(conversion)
        held += conversion.expected
    if batch:
        yield batch
