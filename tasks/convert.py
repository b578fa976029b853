"""This module is `nirflow convert`: it takes sources through the five steps, in batches. A job runs it too."""

from collections.abc import Sequence
from dataclasses import replace

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import registry
from nirflow.storage.model.document import Document
from nirflow.tasks.driver import Driver, in_batches
from nirflow.tasks.incremental.settling import defer_if_changed, defer_unsettled
from nirflow.tasks.incremental.skip_unchanged import UnchangedSources
from nirflow.tasks.run.destination import Destination
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, pending
from nirflow.tasks.steps.discover import apply_only_and_exclude, are_many, discover
from nirflow.tasks.steps.ingest import NO_STORE
from nirflow.tasks.steps.order import STEPS

_BATCH = 300
_BATCH_ON_CLUSTER = 2000


def convert(sources: Sequence[Location | Document], target: Location, driver: Driver) -> Report:
    """Convert the sources. The failure of one is in its result; only what stops the whole run is raised."""
    options = driver.run.options
    if options.scheduler and any(isinstance(source, Document) for source in sources):
        raise UsageError("a cluster converts files, which its workers read themselves; this is a document in Python")
    is_one_document = registry.by_suffix(target.name) is not None
    items = driver.discover(lambda: discover(sources, target, joins_parts=is_one_document))
    many = are_many(sources, items)
    items = apply_only_and_exclude(items, options)
    destination = Destination.choose(target, options, many, may_be_folder=not isinstance(sources[0], Document))
    run = replace(driver.run.with_options(hints=options.hints.shared(many)), destination=destination)
    with driver.lock_and_connect(target, destination.is_folder, items), UnchangedSources(run, destination) as unchanged:
        _convert(items, run, driver, unchanged)
    report = driver.report()
    is_idle = all(result.outcome == "skipped" for result in report.results)
    if is_idle and any(result.reason == NO_STORE for result in report.results):
        raise DataError("only stores go back to their sources, and there is none here", sources[0])
    return report


def _convert(items: Batch, run: Run, driver: Driver, unchanged: UnchangedSources) -> None:
    def finish(batch: Batch) -> None:
        batch = defer_if_changed(batch, run)
        unchanged.remember(batch)
        driver.finish(batch)

    items = defer_unsettled(unchanged.recall(items), run)
    waiting = unchanged.stamp(driver.register(items))
    if run.engine.cluster:
        from nirflow.tasks.steps.distribute import distribute

        batches, waiting = list(in_batches(waiting, _BATCH_ON_CLUSTER)), []
        for batch in batches:
            returned = driver.perform([distribute], batch, run)
            finish([item for item in returned if not item.is_pending])
            waiting += pending(returned)
    for batch in in_batches(waiting, _BATCH, run.engine.largest_block // 3):
        finish(driver.perform(STEPS, batch, run))
