"""Step 5, and `nirflow verify`: check results against their own record, and against their sources."""

import time

from nirflow.storage.document import Document
from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.runner import Runner
from nirflow.storage.store import audit
from nirflow.storage.store.record import damaged_record
from nirflow.tasks.conversion import Batch, Conversion, Progress, Run
from nirflow.tasks.diff import differences
from nirflow.tasks.discover import Found, discover, target_name
from nirflow.tasks.engine import Engine
from nirflow.tasks.ingest import open_source
from nirflow.tasks.report import Report, Result
from nirflow.tasks.sharing import share
from nirflow.tasks.stages.base import make
from nirflow.tasks.transform import applied


def verify(batch: Batch, run: Run) -> None:
    """Read back what this run wrote, and compare it with the source."""
    if run.settings.verify:
        share([conversion for conversion in batch if conversion.result.outcome == "converted"], run, _read_back)


def _read_back(group: Batch, run: Run, runner: Runner) -> None:
    for conversion in group:
        with conversion.attempt():
            _check(conversion.target, conversion.document, conversion.result, run.engine, runner)


def verify_stores(stores: Location, against: Location | None, engine: Engine, progress: Progress) -> Report:
    started = time.perf_counter()
    pairs = _pairs(discover(stores), discover(against, leave_out=stores) if against else None)
    progress.expect(len(pairs), 0)
    results = []
    for store, source in pairs:
        named = store or source
        assert named is not None
        item = Conversion(None, str(named.location))
        with item.attempt():
            _verify_pair(item, store, source, against is not None, engine)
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
        names = dict.fromkeys(target_name(source.name, format) for format in base.installed().values())
        made = [by_name[name] for name in names if name in by_name and by_name[name].location != source.location]
        pairs += [(store, source) for store in made] or [(None, source)]
    paired = {store.location for store, _ in pairs if store}
    pairs = [(store, source) for store, source in pairs if store or (source and source.location not in paired)]
    if not stores or not stores[0].searched:  # one store, against its source among many
        return [pair for pair in pairs if pair[0]] or [(store, None) for store in stores] or pairs
    paired |= {source.location for _, source in pairs if source}
    return pairs + [(store, None) for store in stores if store.location not in paired]


def _verify_pair(item: Conversion, store: Found | None, source: Found | None, against: bool, engine: Engine) -> None:
    item.found = source or store
    open_source(item, Progress(), stores_only=source is None)
    if item.result.outcome:
        return
    if store is None:
        raise DataError("this source has no converted copy")
    if source:
        item.result.target, item.result.source = item.result.source, str(source.location)
    elif against and not store.searched:
        raise DataError("none of the sources has this store's name")
    _check(store.location, item.document if source else None, item.result, engine, engine, replay=True)
    item.result.outcome = "verified"
    item.result.reason = "checked against its record only: it has no source" if against and not source else None
    return


def _check(
    target: Location, source: Document | None, result: Result, engine: Engine, runner: Runner, replay: bool = False
) -> None:
    """With `replay`, the source first goes through the stages that the store says it did."""
    opened, format = base.find(target)
    written = base.read(opened, format)
    store = format.store(opened) if format.is_store or source is None else None
    if replay:
        with damaged_record():
            result.adopt(written.provenance | {"findings": []})
            stages = [make(stage["name"], stage["options"]) for stage in result.stages]
        source = source if source is None else applied(source, stages, runner, engine.largest_block)[0]
    problems: list[object] = []
    if store and (source is None or audit.check_listing(store)):
        problems += audit.check(store, runner)
    if source is not None and not problems:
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
