"""This module opens the two sides of a comparison, and runs it as a call or as a job."""

from collections.abc import Sequence

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.location import Location
from nirflow.storage.model.document import Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.views.apply_hints import refuse_unused
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.compare import page
from nirflow.tasks.compare.options import CompareOptions
from nirflow.tasks.compare.results import Comparison
from nirflow.tasks.compare.run import NamedDocument, compare
from nirflow.tasks.compare.tables import remarks
from nirflow.tasks.driver import Driver
from nirflow.tasks.run.report import Report, Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, each_pending
from nirflow.tasks.steps.ingest import read_document


def open_sides(sources: Sequence[Location | Document], own: CompareOptions, run: Run) -> list[NamedDocument]:
    """Open A and B, and refuse a hint that neither of them takes."""
    hints, sides = run.options.hints, []
    for source, name, given in zip(sources, "AB", (hints, Hints(**hints.given() | own.b_hints.given()))):
        document = read_document(source, given.shared(), run.options.source_bases)
        sides.append((str(source) if isinstance(source, Location) else name, document))
    refuse_unused([document for _, document in sides], hints)
    refuse_unused([sides[1][1]], own.b_hints)
    return sides


def compare_sides(sides: Sequence[NamedDocument], own: CompareOptions, run: Run) -> Comparison:
    """Compare the sides, and save the page if the options ask for one."""
    options, (a, b) = run.options, sides
    if options.html:
        page.check_target(options.html)
    graph = read_document(options.graph.given, Hints(), []) if options.graph else None
    comparison = compare(a, b, own, graph, options.hints.dt, run.engine, run.progress)
    if options.html:
        from nirflow.tasks.compare.overlays import overlays

        pictures = overlays(comparison, a[1], b[1])
        run.progress.show_comparison(comparison, pictures)
        if not options.dry_run:
            page.save(comparison, pictures, options.html)
    return comparison


def compare_job(sources: Sequence[Location], target: Location, own: CompareOptions, driver: Driver) -> Report:
    """Run a comparison whose page is `target`. Its one result fails if a score is under the job's limit."""
    if driver.run.options.only:
        raise UsageError("a job that compares has two sources, and --only cannot leave one out")

    def compare_one(item: WorkItem, run: Run) -> WorkItem:
        sides, result = open_sides(sources, own, run), item.result
        for name, document in sides:
            result.findings += [finding("option-unused", (), f"in {name}, {why}") for why in document.unused.values()]
        comparison = compare_sides(sides, own, run)
        verdict = ". ".join(remarks(comparison)[:2])
        if not comparison.ok:
            raise DataError(verdict)
        result.outcome, result.reason = "compared", verdict
        return item

    def compare(batch: Batch, run: Run) -> Batch:
        return each_pending(compare_one, batch, run.with_options(html=target))

    batch = [WorkItem(Result(" against ".join(place.name for place in sources), str(target)))]
    with driver.lock_and_connect(target, is_folder=False, sources=[]):
        driver.finish(driver.perform([compare], driver.register(batch)))
    return driver.report()
