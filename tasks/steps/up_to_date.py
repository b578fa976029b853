"""Whether a target already holds a conversion's result: by a record if there is one, else by value."""

import os
from typing import Any

from nirflow.storage.errors import DataError, TargetError
from nirflow.storage.formats import base
from nirflow.storage.formats.tables.base import TableFormat
from nirflow.storage.formats.write_only import WriteOnly
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import with_bases
from nirflow.storage.model.hints import Hints
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.store import audit
from nirflow.storage.store.reader import Store
from nirflow.storage.views.apply_hints import described
from nirflow.tasks.checks.diff import is_same
from nirflow.tasks.checks.values import check_values
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.work_item import Conversion, Run
from nirflow.tasks.steps.earlier_stores import comparable
from nirflow.tasks.steps.plan import content_key
from nirflow.tasks.steps.tables import table_difference
from nirflow.tasks.steps.validate import enforce


def is_recorded(conversion: Conversion, run: Run) -> bool:
    """Reads no value of the source, and so is not for a run that verifies. If so, the conversion has its outcome."""
    if run.settings.verify or not conversion.format.is_store or not is_occupied(conversion, run):
        return False
    return is_current(conversion, run, run.engine, by_value=False)


def is_occupied(conversion: Conversion, run: Run) -> bool:
    """Once whatever an interrupted run left has been settled."""
    format, target = conversion.format, conversion.target
    return (run.settings.dry_run or format.settle(target, run.settings.overwrite)) and format.occupies(target)


def is_current(conversion: Conversion, run: Run, runner: Runner, by_value: bool = True) -> bool:
    """For a target that is occupied. If so, the conversion has its outcome."""
    record = None
    try:
        source, format = base.find(conversion.target, hints=hints_for_target(conversion))
        if format is not conversion.format:
            return False
        if isinstance(format, TableFormat):
            same = table_difference(conversion.document, source, format, run.engine, runner) is None
        elif isinstance(format, WriteOnly):
            same = format.holds(conversion.target, conversion.document)
        elif format.is_store:
            existing = with_bases(base.read(source, format), run.settings.bases)
            record = existing.provenance
            same = _is_current_store(conversion, existing, format.store(source), run, runner, by_value)
        else:
            existing = with_bases(base.read(source, format), run.settings.bases)
            is_repacked = run.settings.overwrite and run.settings.compression
            same = not is_repacked and _has_same_values(conversion, existing, run, runner)
    except DataError as error:
        if error.where == conversion.result.source:
            raise
        return False  # whatever is there, it cannot be read
    if same and conversion.source:
        conversion.source.check_unchanged()
    if same and not format.is_store:
        conversion.result.findings += check_values(conversion.document, runner, run.engine.largest_block)
    return same and _unchanged(conversion, run, conversion.result.record() if record is None else record)


def hints_for_target(conversion: Conversion) -> Hints:
    """A NumPy file that a store went back to is read as its original was. Other targets say all themselves."""
    document = conversion.document
    goes_back = conversion.format.name == document.origin and conversion.format.name.startswith("np")
    return Hints(**document.provenance.get("hints", {}) if goes_back else {}).shared()


def _is_current_store(
    conversion: Conversion, existing: Document, store: Store, run: Run, runner: Runner, by_value: bool
) -> bool:
    key = content_key(conversion, run)
    recorded = key is not None and existing.provenance.get("key") == key
    if isinstance(place := existing.provenance.get("place"), str):
        conversion.claimed[conversion.target.path] = place
    if run.settings.overwrite and not lost_owner(conversion, run):  # which is also how a damaged store is repaired
        return recorded and not audit.check(store, runner)
    if damage := [found for found in audit.check_listing(store) if found.problem != audit.STRAY]:
        check_not_only_copy(conversion, run)
        raise TargetError(f"the store here is damaged ({damage[0]}); --overwrite replaces it", conversion.target)
    return recorded or (by_value and _has_same_values(conversion, existing, run, runner))


def _has_same_values(conversion: Conversion, existing: Document, run: Run, runner: Runner) -> bool:
    noted = Result("")
    document = described(conversion.document, hints_for_target(conversion))
    if not is_same(*comparable(document, existing, noted), run.engine, runner):
        return False
    if noted.shortfall:
        conversion.result.falls_short(noted.shortfall)
    return True


def lost_owner(conversion: Conversion, run: Run) -> str | None:
    """Names the other source that the target is a copy of, unless that is seen to be still there.

    Only in a folder of results can two sources come by one target without the user naming it.
    """
    if not (run.is_folder and conversion.found and conversion.target.path in conversion.claimed):
        return None
    place = conversion.claimed[conversion.target.path]
    if place == conversion.found.location.address or (place and os.path.isabs(place) and os.path.exists(place)):
        return None
    return place or "another source with this name"


def check_not_only_copy(conversion: Conversion, run: Run) -> None:
    """Refuses to replace what may be the only copy of another source, even with `overwrite`."""
    if owner := lost_owner(conversion, run):
        remedy = "give each source a target of its own, or replace this one by naming it in `convert --overwrite`"
        raise TargetError(f"this may be the only copy of {owner}, so it is kept; {remedy}", conversion.target)


def _unchanged(conversion: Conversion, run: Run, record: dict[str, Any]) -> bool:
    conversion.result.adopt(record)
    enforce(conversion.result.findings, run.settings.strict)
    conversion.result.outcome = "unchanged"
    return True
