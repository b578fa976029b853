"""Step 5: check each result against its own record, and against a second, independent reading of its source."""

import functools
from collections.abc import Callable

from nirflow.storage.arrays.base import Allowance
from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.formats.adapting import adapted
from nirflow.storage.formats.tables.base import TableFormat
from nirflow.storage.formats.write_only import WriteOnly
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import with_bases
from nirflow.storage.model.hints import Hints
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.proof import turn_back
from nirflow.storage.store import audit
from nirflow.storage.views.apply_hints import described
from nirflow.tasks.checks.diff import differences
from nirflow.tasks.run.dispatch import share
from nirflow.tasks.run.proof import Proof, Unproven, prove
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.work_item import Batch, Conversion, Run
from nirflow.tasks.stages.base import Context
from nirflow.tasks.steps.earlier_stores import comparable
from nirflow.tasks.steps.tables import table_difference
from nirflow.tasks.steps.transform import applied
from nirflow.tasks.steps.up_to_date import hints_for_target


class CannotReplay(DataError):
    """A store names a stage that cannot be run from its record, such as a user's function."""


class Copy:
    """A result, opened once. `hints` are for a format that says too little, as `.npy` does."""

    def __init__(self, location: Location, hints: Hints | None = None) -> None:
        self.opened, self.format = base.find(location, hints=hints)
        self.store = self.format.store(self.opened) if self.format.is_store else None
        self.provenance = self.document.provenance if self.store else {}

    @functools.cached_property
    def document(self) -> Document:
        return base.read(self.opened, self.format)


def verify(batch: Batch, run: Run) -> None:
    """Reads back each result. An earlier run may have been stopped before this, so unchanged ones count too."""
    if run.settings.verify and not run.settings.dry_run:
        share([item for item in batch if item.result.outcome in ("converted", "unchanged")], run, _read_back)


def _read_back(group: Batch, run: Run, runner: Runner) -> None:
    for conversion in group:
        run.engine.check_going()
        with conversion.attempt():
            hints = hints_for_target(conversion)
            expected = functools.partial(_expected, conversion, run)
            check_copy(conversion, Copy(conversion.target, hints), expected, run, runner)


def _expected(conversion: Conversion, run: Run) -> Document:
    """Makes the document again that was written, now from what the source's own library reads."""
    original = conversion.original
    if conversion.reference:
        document = conversion.reference()
    elif original and original.has_plain_reading:
        document = original.read_plainly()
    else:
        return conversion.document
    if run.format is None:
        document = turn_back.as_source(document, run.engine)
    stages = run.settings.stages
    document, _ = applied(document, stages, Context(run.engine, Allowance(run.engine.largest_block)))
    return adapted(described(document, hints_for_target(conversion)), conversion.format)


def check_copy(item: Conversion, copy: Copy, expected: Callable[[], Document], run: Run, runner: Runner) -> None:
    """Raises if the copy is damaged or wrong. Otherwise the result is verified, and says whether the copy is full.

    `expected` gives what the copy should hold. It is not called if a proof already covers every value.
    """
    result, proof = item.result, None
    if copy.store and audit.check_listing(copy.store):
        check_record(copy, result, runner)
    try:  # this reads every chunk, and so checks them too
        proof = _try_proof(item, copy, run, runner)
        if not (proof and proof.covers_copy):
            _report(_compare(expected(), copy, result, run, runner), "differs from its source", copy, result)
    except CannotReplay:
        if proof is None:
            raise
        check_record(copy, result, runner)  # for what a function has added beside the source
    except DamageError:
        if copy.store and not result.problems:
            check_record(copy, result, runner)
        raise
    if item.original:
        item.original.source.check_unchanged()
        result.proof = "partial" if not result.full_copy else proof.how if proof else "values"
    result.verified = True


def check_record(copy: Copy, result: Result, runner: Runner) -> None:
    """Raises unless every object of a store is as its record says."""
    _report(list(audit.check(copy.format.store(copy.opened), runner)), "is damaged", copy, result)


def _try_proof(item: Conversion, copy: Copy, run: Run, runner: Runner) -> Proof | None:
    original, result = item.original, item.result
    if original is None or not result.full_copy:
        return None
    if isinstance(copy.format, WriteOnly):
        result.falls_short(f"a {copy.format.name} cannot be read back")
        return None
    if original.format.is_store and not result.stages:
        return None  # `_compare` is the proof: it holds the copy as it is against what zarr-python reads
    try:
        document = with_bases(copy.document, run.settings.bases)
        return prove(original, document, result.stages, run.engine, runner)
    except Unproven as why:
        result.falls_short(str(why))
        return None


def _compare(expected: Document, copy: Copy, result: Result, run: Run, runner: Runner) -> list[object]:
    if isinstance(copy.format, TableFormat):
        difference = table_difference(expected, copy.opened, copy.format, run.engine, runner)
        return [difference] if difference else []
    if isinstance(copy.format, WriteOnly):
        is_same = copy.format.holds(copy.opened.location, expected)
        return [] if is_same else ["it was made from another, or has changed since"]
    source, written = comparable(expected, with_bases(copy.document, run.settings.bases), result)
    return list(differences(source, written, run.engine, runner, order=True))


def _report(problems: list[object], what: str, copy: Copy, result: Result) -> None:
    result.problems = [str(problem) for problem in problems]
    if problems:
        more = f", and {len(problems) - 1:,} more" if len(problems) > 1 else ""
        raise DamageError(f"it {what}: {problems[0]}{more}", copy.opened.location)
