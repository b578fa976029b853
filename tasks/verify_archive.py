"""This module is `nirflow verify`: it pairs copies with sources, and passes only if nothing is wrong or missing."""

import functools
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nirflow.storage.errors import DataError, UnknownFormatError, UsageError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import registry
from nirflow.storage.formats.open import Opened, open_location
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import BaseDocument
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.provenance import Provenance
from nirflow.storage.parallel.executor import Executor, InlineExecutor
from nirflow.storage.part_list import check_part
from nirflow.storage.store.manifest import trusting_manifest
from nirflow.storage.views.apply_hints import apply_hints, refuse_unused
from nirflow.tasks.driver import Driver, in_batches
from nirflow.tasks.run.destination import target_name
from nirflow.tasks.run.dispatch import map_files, small_limit
from nirflow.tasks.run.report import Report, Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.search import Found, search
from nirflow.tasks.run.work_item import WorkItem, attempt
from nirflow.tasks.stages.apply import apply_stages
from nirflow.tasks.stages.delta import Delta
from nirflow.tasks.stages.specs import from_record
from nirflow.tasks.steps.discover import apply_only_and_exclude
from nirflow.tasks.steps.earlier_stores import LACKS
from nirflow.tasks.steps.ingest import NO_STORE, open_source
from nirflow.tasks.steps.shortfalls import EDITED, note_dropped, source_shortfall
from nirflow.tasks.steps.validate import unused_options
from nirflow.tasks.steps.verify import CannotReplay, check_copy, check_manifest

_BATCH = 300


@dataclass(frozen=True, eq=False)
class _Pair(WorkItem):
    """This is a copy, a source, or both. `found` is the source if there is one, and else the copy."""

    copy_found: Found | None = None
    has_source: bool = False


def verify_archive(copies: Location, driver: Driver) -> Report:
    """Verify the copies. With `against`, a source fails unless it has a full copy, or with `allow_partial` any."""
    options = driver.run.options
    found = search(copies)
    if options.against:
        is_one_copy = len(found) == 1 and not found[0].searched
        pairs = _pairs(found, search(options.against, copies, joins_parts=is_one_copy))
    else:
        pairs = [_pair(copy, None) for copy in found]
    run = driver.run.with_options(hints=options.hints.shared(len(pairs) > 1))
    for batch in in_batches(driver.register(apply_only_and_exclude(list(pairs), options)), _BATCH):
        for item in map_files(_verify_small, batch, run):
            driver.finish([attempt(_verify_large, item, run) if item.is_pending else item])
    report = driver.report()
    asked_for = [result for pair, result in zip(pairs, report.results) if pair.has_source or not options.against]
    if all(result.outcome == "skipped" for result in asked_for):
        raise DataError("there is nothing to verify here", options.against or copies)
    return report


def _pair(copy: Found | None, source: Found | None) -> _Pair:
    found = source or copy
    assert found is not None
    pair = replace(_Pair.of(found), copy_found=copy, has_source=source is not None)
    pair.result.target = str(copy.location) if copy and source else None
    return pair


def _pairs(stores: list[Found], sources: list[Found]) -> list[_Pair]:
    """Return every source with each of its copies or with none, and then the copies that have no source."""
    if len(stores) == len(sources) == 1 and not stores[0].searched and not sources[0].searched:
        return [_pair(stores[0], sources[0])]
    by_name = {store.name: store for store in stores}
    copies, writers = dict[str, list[Found]](), registry.writers()
    for source in sources:
        named = (by_name.get(name) for name in dict.fromkeys(target_name(source.name, f) for f in writers))
        copies[source.name] = [store for store in named if store and store.location != source.location]
    # In a folder that was converted in place, each copy is also among the sources, and its source among the copies.
    made_from = {(copy.location, s.location) for s in sources for copy in copies[s.name] if s.name < copy.name}
    paired = {copy for copy, _ in made_from}
    pairs = []
    for source in sources:
        own = [copy for copy in copies[source.name] if (source.location, copy.location) not in made_from]
        pairs += [_pair(copy, source) for copy in own]
        pairs += [] if own or source.location in paired else [_pair(None, source)]
    seen = {source.location for source in sources} | {pair.copy_found.location for pair in pairs if pair.copy_found}
    return pairs + [_pair(store, None) for store in stores if store.location not in seen]


def _verify_small(item: WorkItem, run: Run) -> WorkItem:
    """Verify a pair within one task, or leave it pending if it is large enough to have the whole engine."""
    limit = small_limit(run.engine)
    return _verify(item, run, InlineExecutor(), limit) if item.result.source_bytes <= limit else item


def _verify_large(item: WorkItem, run: Run) -> WorkItem:
    return _verify(item, run, run.engine, math.inf)


def _verify(pair: WorkItem, run: Run, executor: Executor, limit: float) -> WorkItem:
    assert isinstance(pair, _Pair) and pair.found is not None
    copy = pair.copy_found
    if pair.found.exclusion:
        return pair.skipped(pair.found.exclusion)
    if flaw := pair.found.flaw or (copy and copy.flaw):
        raise DataError(flaw)
    if copy is None:
        raise DataError(_why_no_copy(pair.found))
    if not pair.has_source:
        return _against_manifest(pair, copy, run, executor, limit)
    _against_source(pair, copy.location, run, executor, limit)
    if not (pair.is_pending or pair.result.full_copy or run.options.allow_partial):
        remedy = "keep the original, or accept this with --allow-partial"
        raise DataError(f"its copy is not a full copy: {pair.result.shortfall}; {remedy}")
    return pair


def _why_no_copy(source: Found) -> str:
    if source.may_skip_if_unknown:
        with suppress(DataError):
            try:
                open_location(source.location, stat=source.stat)
            except UnknownFormatError:
                return "this file is in no known format, so it has no copy; save it, and leave it out with --exclude"
    return "this source has no converted copy"


def _against_manifest(pair: WorkItem, found: Found, run: Run, executor: Executor, limit: float) -> WorkItem:
    result = pair.result
    try:
        copy, made = _open_copy(found.location, [])
    except UnknownFormatError as error:
        if not found.may_skip_if_unknown:
            raise
        return pair.skipped(error.cause)
    if copy.store and copy.document.nbytes > limit:
        return pair
    is_listed = check_part(found.location)
    if not (copy.store or is_listed) and found.searched:
        return pair.skipped(NO_STORE)
    if copy.store or not is_listed:
        check_manifest(copy, result, executor)
    result.adopt(replace(made, findings=[]))
    if run.options.hints.given():
        result.findings = unused_options(apply_hints(copy.document, run.options.hints).unused)
    result.outcome, result.verified = "verified", True
    result.reason = "checked against its record only: it has no source" if run.options.against else None
    return pair


def _against_source(pair: WorkItem, place: Location, run: Run, executor: Executor, limit: float) -> None:
    result, given = pair.result, run.options.hints
    if pair.found and pair.found.location.is_same(place):
        raise DataError("this is the source itself, so comparing them would prove nothing")
    copy, made = _open_copy(place, run.options.source_bases)
    if made.shortfall == EDITED:
        raise DataError("a flow changed the document before it wrote this copy, so the two cannot be compared")
    as_when_made = Hints(**made.hints | given.given()).shared()
    item = open_source(pair, run.with_options(hints=as_when_made))
    if item.opened is None:
        raise DataError(f"it has a copy, but cannot be compared with that: {item.result.reason}")
    if item.document.nbytes > limit:
        return
    if not given.is_shared:
        refuse_unused([item.document], given)
    if why := source_shortfall(item):
        result.mark_partial(why)
    result.adopt(made)
    if not item.opened.format.is_store:  # the copy may have been made from the first store
        result.stages = made.all_stages
    result.findings = unused_options({name: why for name, why in item.document.unused.items() if name in given.given()})
    if item.document.kind in copy.format.kinds:
        note_dropped(copy.format, item.document, result)
    check_part(place)
    check_copy(item, copy, functools.partial(_expected, item.opened, copy, result, run), run, executor)
    if made.is_from_earlier_readers and result.shortfall and not (why or result.stages):
        result.shortfall = LACKS
    result.outcome = "verified"


def _open_copy(place: Location, bases: list[BaseDocument]) -> tuple[Opened, Provenance]:
    with trusting_manifest():
        copy = open_location(place, bases=bases)
        return copy, copy.document.provenance if copy.store else Provenance()


def _expected(source: Opened, copy: Opened, result: Result, run: Run) -> Document:
    """Return what the source's own library reads, after the stages that the copy says it went through."""
    document = source.read_plainly() if source.format.has_plain_reading else source.document
    document = _replay_stages(document, result, run)
    if document.kind in copy.format.kinds:
        document = copy.format.adapt(document)
    if document.left_out:
        result.mark_partial(f"it lacks {document.left_out[0]}")
    return document


def _replay_stages(source: Document, result: Result, run: Run) -> Document:
    try:
        stages = [from_record(record) for record in result.stages]
    except (LookupError, TypeError, UsageError) as error:
        raise CannotReplay(f"its stages cannot be run again to compare it with its source: {error}") from None
    except DataError as error:
        raise CannotReplay(error.cause) from None
    if given := run.options.base:
        stages = [Delta(base=given, on=s.on) if isinstance(s, Delta) and s.base == given.hash else s for s in stages]
    document, records = apply_stages(source, stages, run.stage_context(thorough=True))
    with trusting_manifest():
        for then, now in zip(result.stages, records):
            _check_error(then, now)
    return document


def _check_error(then: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuse a stage whose error has grown. Today's stage decodes both sides, so nothing else shows a change in it."""
    for path, figures in now["applied"].items():
        error, recorded = figures.get("max error", 0), then["applied"].get(path, {}).get("max error", math.inf)
        if error > recorded * (1 + 1e-6):
            found = f"it reads {path} with an error of {error:.3g}, where the store records {recorded:.3g}"
            raise DataError(f"it differs from its source, or the stage {then['name']} has changed: {found}")
