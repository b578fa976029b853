"""Step 5, verify, holds each result against its manifest, and against a second, independent reading of its source."""

import functools
from collections.abc import Callable, Sequence

from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.formats.open import Opened, open_location
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.proof import turn_back
from nirflow.storage.store import audit
from nirflow.storage.views.apply_hints import apply_hints
from nirflow.tasks.checks.diff import differences, first_difference
from nirflow.tasks.run.dispatch import map_documents
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, attempt, updated
from nirflow.tasks.stages.apply import apply_stages
from nirflow.tasks.steps.earlier_stores import comparable
from nirflow.tasks.steps.proof import Proof, Unproven, prove
from nirflow.tasks.steps.up_to_date import hints_for_target, own_difference


class CannotReplay(DataError):
    """A store names a stage that cannot be run from its record, such as a user's function."""


def verify(batch: Batch, run: Run) -> Batch:
    """Return the items as verified. Unchanged ones count too, since an earlier run may have stopped before this."""
    if not run.options.verify or run.options.dry_run:
        return batch
    written = [item for item in batch if item.result.outcome in ("converted", "unchanged")]
    return updated(batch, map_documents(_verify_group, written, run))


def _verify_group(group: Batch, run: Run, executor: Executor) -> list[Result]:
    def read_back(item: WorkItem, run: Run) -> WorkItem:
        copy = open_location(item.target.location, hints_for_target(item), run.options.target_bases)
        check_copy(item, copy, functools.partial(_expected, item, run, executor), run, executor)
        return item

    return [attempt(read_back, item, run).result for item in group]


def _expected(item: WorkItem, run: Run, executor: Executor) -> Document:
    """Make the document again that was written, now from what the source's own library reads."""
    if item.reference:
        document = item.reference()
    elif item.opened and item.opened.format.has_plain_reading:
        document = item.opened.read_plainly()
        if item.is_edited:  # the user's task cannot be run again, but what it was given can be checked
            if difference := first_difference(document, item.opened.document, run.engine, executor):
                raise DamageError(f"a second reading of the source differs from the first: {difference}")
            return item.document
    else:
        return item.document
    if item.target.goes_back:
        document = turn_back.as_source(document, run.engine)
    document, _ = apply_stages(document, run.options.stages, run.stage_context())
    return item.target.format.adapt(apply_hints(document, hints_for_target(item)))


def check_copy(item: WorkItem, copy: Opened, expected: Callable[[], Document], run: Run, executor: Executor) -> None:
    """Raise if the copy is damaged or wrong. Otherwise mark the result verified, and say whether the copy is full.

    `expected` gives what the copy should hold. It is not called if a proof already covers every value.
    """
    result, proof = item.result, None
    if copy.store and audit.check_listing(copy.store):
        check_manifest(copy, result, executor)
    try:  # this reads every chunk, and so checks them too
        proof = _try_proof(item, copy, run, executor)
        if not (proof and proof.covers_copy):
            _raise_problems(_compare(expected(), copy, result, run, executor), "differs from its source", copy, result)
    except CannotReplay:
        if proof is None:
            raise
        check_manifest(copy, result, executor)  # for what a function has added beside the source
    except DamageError:
        if copy.store and not result.problems:
            check_manifest(copy, result, executor)
        raise
    if item.opened:
        item.opened.source.check_unchanged()
        result.proof = "partial" if not result.full_copy else proof.how if proof else "values"
    result.verified = True


def check_manifest(copy: Opened, result: Result, executor: Executor) -> None:
    """Raise unless every object of a store is as its manifest says."""
    _raise_problems(audit.check_store(copy.format.store(copy.source), executor), "is damaged", copy, result)


def _try_proof(item: WorkItem, copy: Opened, run: Run, executor: Executor) -> Proof | None:
    original, result = item.opened, item.result
    if original is None or not result.full_copy:
        return None
    if copy.format.is_write_only:
        result.mark_partial(f"a {copy.format.name} cannot be read back")
        return None
    if original.format.is_store and not result.stages:
        return None  # `_compare` is the proof: it holds the copy as it is against what zarr-python reads
    try:
        return prove(original, copy.document, result.stages, run.engine, executor)
    except Unproven as why:
        result.mark_partial(str(why))
        return None


def _compare(expected: Document, copy: Opened, result: Result, run: Run, executor: Executor) -> Sequence[object]:
    if copy.format.compares_itself:
        difference = own_difference(expected, copy, run, executor)
        return [difference] if difference else []
    return differences(*comparable(expected, copy.document, result), run.engine, executor, order=True)


def _raise_problems(problems: Sequence[object], what: str, copy: Opened, result: Result) -> None:
    result.problems = [str(problem) for problem in problems]
    if problems:
        more = f", and {len(problems) - 1:,} more" if len(problems) > 1 else ""
        raise DamageError(f"it {what}: {problems[0]}{more}", copy.source.location)
