"""A job that compares its two sources, and writes the page as its target."""

from collections.abc import Sequence

from nirflow.flows.dashboard.markdown import code
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.location import Location
from nirflow.storage.formats.parts.format import open_dataset
from nirflow.storage.model.document import Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.views.apply_hints import refuse_unused
from nirflow.tasks import pipeline
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.compare import page, run
from nirflow.tasks.compare.results import Comparison
from nirflow.tasks.compare.tables import remarks, tables
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.discover import LEDGER
from nirflow.tasks.run.ledger import Ledger
from nirflow.tasks.run.options import Settings
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.work_item import Batch, Conversion, Progress, Run

_ROWS = 100


def compare_job(
    sources: Sequence[Location],
    only_b: Hints,
    target: Location,
    terms: run.Terms,
    graph: Location | None,
    settings: Settings,
    engine: Engine,
    progress: Progress,
    perform: pipeline.Perform,
) -> Report:
    """Its one result fails if the score is under the job's limit. `only_b` are the hints that differ for B."""
    if settings.only:
        raise UsageError("a job that compares has two sources, and `only` cannot leave one out")
    item = Conversion(None, " against ".join(place.name for place in sources))
    item.result.target = str(target)

    def opened(place: Location, hints: Hints) -> Document:
        return open_dataset(place, [settings.base] if settings.base else [], hints.shared())

    def compare(_: Batch, __: Run) -> None:
        from nirflow.tasks.compare.overlays import overlays

        with item.attempt():
            page.check_place(target)
            sides = zip(sources, (settings.hints, Hints(**settings.hints.given() | only_b.given())))
            a, b = ((str(place), opened(place, hints)) for place, hints in sides)
            refuse_unused([a[1], b[1]], settings.hints)
            refuse_unused([b[1]], only_b)
            for name, document in (a, b):
                item.result.findings += [
                    finding("option-unused", (), f"in {name}, {why}") for why in document.unused.values()
                ]
            found = run.compare(
                a, b, terms, opened(graph, Hints()) if graph else None, settings.hints.dt, engine, progress
            )
            pictures = overlays(found, a[1], b[1])
            progress.show("comparison", _markdown(found, pictures))
            if not settings.dry_run:
                page.save(found, pictures, target)
            if not found.ok:
                raise DataError(". ".join(remarks(found)[:2]))
            item.result.outcome, item.result.reason = "compared", ". ".join(remarks(found)[:2])

    shared = Run(settings, engine, target, None, False, Ledger(target.parent / LEDGER), progress)
    progress.expect(1, 0)
    with pipeline.session(shared, []):
        perform(compare, [item], shared)
    progress.finish(item.result)
    return Report([item.result], item.result.seconds)


def _markdown(comparison: Comparison, pictures: Sequence[str]) -> str:
    """What the page has, since the dashboard shows no HTML."""
    parts = [f"**A** {code(comparison.a)}", f"**B** {code(comparison.b)}"]
    parts.append("\n".join(f"- {code(line)}" for line in remarks(comparison)[:_ROWS]))
    for header, *rows in tables(comparison):
        # In a table, even a code span ends at a bar.
        cells = [[code(name.replace("|", "¦")), *rest] for name, *rest in rows[:_ROWS]]
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells)))
    return "\n\n".join([*parts, *(f"![overlay]({url})" for url in pictures)])
