"""Step 5, and `nirflow verify`: check results against their own record, and against their sources."""

import math
import time
from contextlib import suppress
from typing import Any

from nirflow.storage.array import Allowance
from nirflow.storage.document import Document
from nirflow.storage.encoded import Base, with_bases
from nirflow.storage.errors import DamageError, DataError, UsageError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.formats.adapting import adapted
from nirflow.storage.formats.write_only import WriteOnly
from nirflow.storage.hints import Hints
from nirflow.storage.runner import Runner
from nirflow.storage.store import audit
from nirflow.storage.store.record import damaged_record
from nirflow.storage.tables.target import TableFormat
from nirflow.tasks.conversion import Batch, Conversion, Progress, Run
from nirflow.tasks.diff import differences
from nirflow.tasks.discover import Found, discover, target_name
from nirflow.tasks.engine import Engine
from nirflow.tasks.ingest import open_source
from nirflow.tasks.report import Report, Result
from nirflow.tasks.sharing import share
from nirflow.tasks.stages.base import Context
from nirflow.tasks.stages.delta import Delta
from nirflow.tasks.stages.specs import from_record
from nirflow.tasks.tables import note_dropped, table_difference
from nirflow.tasks.transform import applied


class _Copy:
    """A result, opened once. A format that says too little is read with the hints of its `source`."""

    def __init__(self, location: Location, source: Document | None = None) -> None:
        hints = Hints(**source.provenance.get("hints", {})).shared() if source else None
        self.opened, self.format = base.find(location, hints=hints)
        is_read = not isinstance(self.format, TableFormat | WriteOnly)
        self.document = base.read(self.opened, self.format) if is_read else None
        self.provenance = {} if self.document is None else self.document.provenance


def verify(batch: Batch, run: Run) -> None:
    """Read back each result, and compare it with its source. An earlier run may have been stopped before this."""
    if run.settings.verify and not run.settings.dry_run:
        share([item for item in batch if item.result.outcome in ("converted", "unchanged")], run, _read_back)


def _read_back(group: Batch, run: Run, runner: Runner) -> None:
    for conversion in group:
        run.engine.check_going()
        with conversion.attempt():
            source = conversion.document
            _check(_Copy(conversion.target, source), source, conversion.result, run.settings.bases, run.engine, runner)


def verify_stores(
    stores: Location, against: Location | None, bases: list[Base], hints: Hints, engine: Engine, progress: Progress
) -> Report:
    started = time.perf_counter()
    pairs = _pairs(discover(stores), discover(against, leave_out=stores) if against else None)
    progress.expect(len(pairs), 0)
    results = []
    for store, source in pairs:
        named = store or source
        assert named is not None
        item = Conversion(None, str(named.location))
        with item.attempt():
            _verify_pair(item, store, source, against is not None, bases, hints, engine)
        results.append(item.result)
        progress.finish(item.result)
    if all(result.outcome == "skipped" for result in results):
        raise DataError("there is nothing to verify here", stores)
    return Report(results, time.perf_counter() - started)


def _pairs(stores: list[Found], sources: list[Found] | None) -> list[tuple[Found | None, Found | None]]:
    if sources is None:
        return [(store, None) for store in stores]
    if len(stores) == len(sources) == 1 and not stores[0].searched and not sources[0].searched:
        return [(stores[0], sources[0])]
    by_name = {store.name: store for store in stores}
    pairs: list[tuple[Found | None, Found | None]] = []
    for source in sources:
        names = dict.fromkeys(target_name(source.name, format) for format in base.writers())
        made = [by_name[name] for name in names if name in by_name and by_name[name].location != source.location]
        pairs += [(store, source) for store in made] or [(None, source)]
    # In a folder that was converted in place, each pair is found both ways round.
    made_from = {
        (store.location, source.location) for store, source in pairs if store and source and source.name < store.name
    }
    pairs = [pair for pair in pairs if not (pair[0] and pair[1] and (pair[1].location, pair[0].location) in made_from)]
    paired = {store.location for store, _ in pairs if store}
    pairs = [(store, source) for store, source in pairs if store or (source and source.location not in paired)]
    if not stores or not stores[0].searched:  # one store, against its source among many
        return [pair for pair in pairs if pair[0]] or [(store, None) for store in stores] or pairs
    paired |= {source.location for _, source in pairs if source}
    return pairs + [(store, None) for store in stores if store.location not in paired]


def _verify_pair(
    item: Conversion,
    store: Found | None,
    source: Found | None,
    against: bool,
    bases: list[Base],
    hints: Hints,
    engine: Engine,
) -> None:
    item.found = source or store
    copy = None
    if store and source:  # the source is read as it was when the store was made
        with suppress(DataError), damaged_record():  # which is reported below
            copy = _Copy(store.location)
            hints = Hints(**copy.provenance.get("hints", {}) | hints.given()).shared()
    open_source(item, None, hints, stores_only=source is None)
    if item.result.outcome:
        return
    if store is None:
        raise DataError("this source has no converted copy")
    if source and source.location.address == store.location.address:
        raise DataError("this is the source itself, so comparing them would prove nothing")
    if source:
        item.result.target, item.result.source = item.result.source, str(source.location)
    elif against and not store.searched:
        raise DataError("none of the sources has this store's name")
    with damaged_record():
        copy = copy or _Copy(store.location)
        item.result.adopt(copy.provenance | {"findings": []})
    item.result.full_copy &= not item.document.left_out
    document = _replayed(item.document, item.result, bases, engine) if source else None
    if document is not None:
        note_dropped(item.result, document, copy.format)
        document = adapted(document, copy.format) if document.kind in copy.format.kinds else document
        item.result.full_copy &= not document.left_out
    _check(copy, document, item.result, bases, engine, engine)
    item.result.outcome = "verified"
    item.result.reason = "checked against its record only: it has no source" if against and not source else None
    return


def _check(
    copy: _Copy, source: Document | None, result: Result, bases: list[Base], engine: Engine, runner: Runner
) -> None:
    opened, format, target = copy.opened, copy.format, copy.opened.location
    written = None if copy.document is None else with_bases(copy.document, bases)
    store = format.store(opened) if format.is_store or source is None else None
    problems: list[object] = []
    if store and (source is None or audit.check_listing(store)):
        problems += audit.check(store, runner)
    if source is not None and isinstance(format, TableFormat):
        problems += filter(None, [table_difference(source, opened, format, engine, runner)])
    elif source is not None and isinstance(format, WriteOnly):
        problems += [] if format.holds(target, source) else ["it was made from another, or has changed since"]
    elif source is not None and written is not None and not problems:
        try:  # this reads every chunk, and so checks them too
            problems += differences(source, written, engine, runner, order=True)
        except DamageError:
            if not store or not (damage := audit.check(store, runner)):
                raise
            problems += damage
    result.problems = [str(problem) for problem in problems]
    if problems:
        what = "is damaged" if isinstance(problems[0], audit.Damage) else "differs from its source"
        more = f", and {len(problems) - 1:,} more" if len(problems) > 1 else ""
        raise DamageError(f"it {what}: {problems[0]}{more}", target)
    result.verified = True


def _replayed(source: Document, result: Result, bases: list[Base], engine: Engine) -> Document:
    """The source after the stages that its store says it went through."""
    try:
        stages = [from_record(record) for record in result.stages]
    except (LookupError, TypeError, UsageError) as error:
        raise DataError(f"its stages cannot be run again to compare it with its source: {error}") from None
    given = {base.hash: base for base in bases}
    stages = [Delta(base=given[s.base], on=s.on) if isinstance(s, Delta) and s.base in given else s for s in stages]
    document, records = applied(source, stages, Context(engine, Allowance(engine.largest_block), thorough=True))
    with damaged_record():
        for then, now in zip(result.stages, records):
            _check_error(then, now)
    return document


def _check_error(then: dict[str, Any], now: dict[str, Any]) -> None:
    """Both sides of the comparison are decoded by today's stage, so only its measured error shows a change in that."""
    for path, figures in now["applied"].items():
        error, recorded = figures.get("max error", 0), then["applied"].get(path, {}).get("max error", math.inf)
        if error > recorded * (1 + 1e-6):
            found = f"it reads {path} with an error of {error:.3g}, where the store records {recorded:.3g}"
            raise DataError(f"the stage {then['name']} has changed: {found}")
