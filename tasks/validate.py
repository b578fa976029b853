"""This module is `nirflow validate`: it reports everything that is wrong with documents, their values included."""

from collections.abc import Sequence

from nirflow.storage.errors import DataError
from nirflow.storage.files.location import Location
from nirflow.storage.model.document import Document
from nirflow.tasks.checks.values import check_values
from nirflow.tasks.driver import Driver
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, each_pending
from nirflow.tasks.steps.discover import are_many, discover
from nirflow.tasks.steps.ingest import ingest
from nirflow.tasks.steps.validate import count_errors, validate


def validate_all(sources: Sequence[Location | Document], driver: Driver) -> Report:
    """Validate the sources one by one. A document with errors fails."""
    items = discover(sources, None)
    run = driver.run.with_options(hints=driver.run.options.hints.shared(are_many(sources, items)))
    for item in driver.register(items):
        driver.finish(driver.perform([ingest, validate, _validate_values], [item], run))
    report = driver.report()
    if all(result.outcome == "skipped" for result in report.results):
        raise DataError("there is nothing to validate here", sources[0] if sources else None)
    return report


def _validate_values(batch: Batch, run: Run) -> Batch:
    def check(item: WorkItem, run: Run) -> WorkItem:
        item.result.kind = item.document.kind
        item.result.findings += check_values(item.document, run.engine, run.engine.largest_block)
        if errors := count_errors(item.result.findings):
            raise DataError(errors)
        item.result.outcome = "valid"
        return item

    return each_pending(check, batch, run)
