"""Whether a target already holds a conversion's result: by a record if there is one, else by value."""

from typing import Any

from nirflow.storage.encoded import with_bases
from nirflow.storage.errors import DataError, TargetError
from nirflow.storage.formats import base
from nirflow.storage.formats.write_only import WriteOnly
from nirflow.storage.hints import Hints
from nirflow.storage.runner import Runner
from nirflow.storage.store import audit
from nirflow.storage.tables.target import TableFormat
from nirflow.tasks.checks.values import check_values
from nirflow.tasks.conversion import Conversion, Run
from nirflow.tasks.diff import is_same
from nirflow.tasks.plan import content_key
from nirflow.tasks.tables import table_difference
from nirflow.tasks.validate import enforce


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
    settings, target = run.settings, conversion.target
    try:
        source, format = base.find(target, hints=Hints(**conversion.document.provenance.get("hints", {})).shared())
        if format is not conversion.format:
            return False
        record = None
        if isinstance(format, TableFormat):
            same = table_difference(conversion.document, source, format, run.engine, runner) is None
        elif isinstance(format, WriteOnly):
            same = format.holds(target, conversion.document)
        elif format.is_store:
            existing = with_bases(base.read(source, format), settings.bases)
            record = existing.provenance
            store, key = format.store(source), content_key(conversion, run)
            recorded = key is not None and existing.provenance.get("key") == key
            if settings.overwrite:  # which is also how a damaged store is repaired
                same = recorded and not audit.check(store, runner)
            elif damage := [found for found in audit.check_listing(store) if found.problem != audit.STRAY]:
                raise TargetError(f"the store here is damaged ({damage[0]}); --overwrite replaces it", target)
            else:
                same = recorded or (by_value and is_same(conversion.document, existing, run.engine, runner))
        else:
            existing = with_bases(base.read(source, format), settings.bases)
            same = not (settings.overwrite and settings.compression) and is_same(
                conversion.document, existing, run.engine, runner
            )
    except DataError as error:
        if error.where == conversion.result.source:
            raise
        return False  # whatever is there, it cannot be read
    if same and conversion.source:
        conversion.source.check_unchanged()
    if same and not format.is_store:
        conversion.result.findings += check_values(conversion.document, runner, run.engine.largest_block)
    return same and _unchanged(conversion, run, conversion.result.record() if record is None else record)


def _unchanged(conversion: Conversion, run: Run, record: dict[str, Any]) -> bool:
    conversion.result.adopt(record)
    enforce(conversion.result.findings, run.settings.strict)
    conversion.result.outcome = "unchanged"
    return True
