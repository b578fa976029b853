"""`nirflow verify`: pairs copies with their sources, and passes only if nothing is wrong or missing."""

import functools
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from nirflow.storage.arrays.base import Allowance
from nirflow.storage.errors import DataError, UnknownFormatError, UsageError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.formats.adapting import adapted
from nirflow.storage.formats.parts.part_list import check_part
from nirflow.storage.model.document import Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.proof.turn_back import stages_of
from nirflow.storage.store.manifest import damaged_record
from nirflow.storage.views.apply_hints import described, refuse_unused
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.discover import LEDGER, Found, discover, target_name
from nirflow.tasks.run.dispatch import share_files, small_limit
from nirflow.tasks.run.ledger import Ledger
from nirflow.tasks.run.options import Settings
from nirflow.tasks.run.report import Report, Result
from nirflow.tasks.run.work_item import Batch, Conversion, Progress, Run, pending
from nirflow.tasks.stages.base import Context
from nirflow.tasks.stages.delta import Delta
from nirflow.tasks.stages.specs import from_record
from nirflow.tasks.steps.earlier_stores import LACKS
from nirflow.tasks.steps.ingest import NO_STORE, open_source
from nirflow.tasks.steps.tables import note_dropped
from nirflow.tasks.steps.transform import applied
from nirflow.tasks.steps.validate import known_shortfall, unused_options
from nirflow.tasks.steps.verify import CannotReplay, Copy, check_copy, check_record

_BATCH = 300


class _Pair(Conversion):
    """A copy, its source, or both. `found` is the source if there is one."""

    def __init__(self, store: Found | None, source: Found | None) -> None:
        found = source or store
        assert found is not None
        super().__init__(found, str(found.location))
        self.store, self.has_source = store, source is not None
        if store and source:
            self.result.target = str(store.location)


def verify_archive(
    stores: Location,
    against: Location | None,
    allow_partial: bool,
    settings: Settings,
    engine: Engine,
    progress: Progress,
) -> Report:
    """With `against`, a source fails unless it has a full copy, or with `allow_partial` any verified one."""
    started = time.perf_counter()
    found = discover(stores)
    pairs = _pairs(found, discover(against, leave_out=stores)) if against else [_Pair(store, None) for store in found]
    settings = replace(settings, hints=settings.hints.shared(len(pairs) > 1))
    run = Run(settings, engine, stores, None, True, Ledger(stores / LEDGER), progress)
    progress.expect(len(pairs), sum(pair.expected for pair in pairs))
    for first in range(0, len(pairs), _BATCH):
        batch: Batch = list(pairs[first : first + _BATCH])
        for pair in batch:
            if pair.found and any(map(pair.found.matches, settings.exclude)):
                pair.skip("excluded")
        share_files(pending(batch), run, _verify_small)
        for pair in cast("list[_Pair]", batch):
            if pair.result.outcome is None:
                _verify(pair, run, engine, limit=math.inf)
            if pair.result.outcome == "verified" and against:
                _judge(pair, allow_partial)
            progress.advance(pair.expected)
            progress.finish(pair.result)
    if all(pair.result.outcome == "skipped" for pair in pairs if pair.has_source or not against):
        raise DataError("there is nothing to verify here", against or stores)
    return Report([pair.result for pair in pairs], time.perf_counter() - started)


def _pairs(stores: list[Found], sources: list[Found]) -> list[_Pair]:
    """Gives every source with each of its copies or with none, and then the copies that have no source."""
    if len(stores) == len(sources) == 1 and not stores[0].searched and not sources[0].searched:
        return [_Pair(stores[0], sources[0])]
    by_name = {store.name: store for store in stores}
    copies, writers = dict[str, list[Found]](), base.writers()
    for source in sources:
        named = (by_name.get(name) for name in dict.fromkeys(target_name(source.name, f) for f in writers))
        copies[source.name] = [store for store in named if store and store.location != source.location]
    # In a folder that was converted in place, each copy is also among the sources, and its source among the copies.
    made_from = {(copy.location, s.location) for s in sources for copy in copies[s.name] if s.name < copy.name}
    paired = {copy for copy, _ in made_from}
    pairs = []
    for source in sources:
        own = [copy for copy in copies[source.name] if (source.location, copy.location) not in made_from]
        pairs += [_Pair(copy, source) for copy in own]
        pairs += [] if own or source.location in paired else [_Pair(None, source)]
    seen = {source.location for source in sources} | {pair.store.location for pair in pairs if pair.store}
    return pairs + [_Pair(store, None) for store in stores if store.location not in seen]


def _judge(pair: _Pair, allow_partial: bool) -> None:
    result = pair.result
    if not pair.has_source:
        result.reason = "checked against its record only: it has no source"
    elif not result.full_copy and not allow_partial:
        remedy = "keep the original, or accept this with --allow-partial"
        result.fail(DataError(f"its copy is not a full copy: {result.shortfall}; {remedy}"))


def _verify_small(group: Batch, run: Run, runner: Runner) -> None:
    """Leaves pending those that are large enough to have the whole engine."""
    limit = small_limit(run.engine)
    for pair in cast("list[_Pair]", group):
        if pair.result.source_bytes <= limit:
            _verify(pair, run, runner, limit)


def _verify(pair: _Pair, run: Run, runner: Runner, limit: float) -> None:
    run.engine.check_going()
    with pair.attempt():
        assert pair.found is not None
        if pair.found.exclusion:
            pair.skip(pair.found.exclusion)
        elif flaw := pair.found.flaw or (pair.store and pair.store.flaw):
            raise DataError(flaw)
        elif pair.store is None:
            raise DataError(_why_no_copy(pair.found))
        elif pair.has_source:
            _against_source(pair, pair.store.location, run, runner, limit)
        else:
            _against_record(pair, pair.store, run, runner, limit)
    pair.release()


def _why_no_copy(source: Found) -> str:
    if source.may_be_other:
        with suppress(DataError):
            try:
                base.find(source.location, source.stat)
            except UnknownFormatError:
                return "this file is in no known format, so it has no copy; save it, and leave it out with --exclude"
    return "this source has no converted copy"


def _against_record(pair: _Pair, store: Found, run: Run, runner: Runner, limit: float) -> None:
    try:
        with damaged_record():
            copy = Copy(store.location)
    except UnknownFormatError as error:
        if not store.may_be_other:
            raise
        return pair.skip(error.cause)
    if copy.store and copy.document.nbytes > limit:
        return None
    is_listed = check_part(store.location)
    if not (copy.store or is_listed) and store.searched:
        return pair.skip(NO_STORE)
    if copy.store or not is_listed:
        check_record(copy, pair.result, runner)
    if run.settings.hints.given():
        pair.result.findings = unused_options(described(copy.document, run.settings.hints))
    _adopt(pair.result, copy)
    pair.result.outcome, pair.result.verified = "verified", True
    return None


def _against_source(pair: _Pair, place: Location, run: Run, runner: Runner, limit: float) -> None:
    assert pair.found is not None
    if pair.found.location.is_same(place):
        raise DataError("this is the source itself, so comparing them would prove nothing")
    with damaged_record():
        copy, given = Copy(place), run.settings.hints
        # The source is read as it was when the store was made.
        hints = Hints(**copy.provenance.get("hints", {}) | given.given()).shared()
    open_source(pair, run.settings.base, hints)
    if pair.result.outcome:
        raise DataError(f"it has a copy, but cannot be compared with that: {pair.result.reason}")
    if pair.document.nbytes > limit:
        return
    if not given.is_shared:
        refuse_unused([pair.document], given)
    unused = {name: why for name, why in pair.document.unused.items() if name in given.given()}
    if why := known_shortfall(pair):
        pair.result.falls_short(why)
    _adopt(pair.result, copy)
    if copy.store and pair.original and not pair.original.format.is_store:  # it may be a copy of the first store
        pair.result.stages = stages_of(copy.document)
    pair.result.findings = unused_options(replace(pair.document, unused=unused))
    if pair.document.kind in copy.format.kinds:
        note_dropped(pair.result, pair.document, copy.format)
    check_part(place)
    check_copy(pair, copy, functools.partial(_expected, pair, copy, run), run, runner)
    if (
        copy.store
        and copy.document.is_from_earlier_readers
        and pair.result.shortfall
        and not (why or pair.result.stages)
    ):
        pair.result.shortfall = LACKS
    pair.result.outcome = "verified"


def _adopt(result: Result, copy: Copy) -> None:
    with damaged_record():
        findings = result.findings
        result.adopt(copy.provenance)
        result.findings = findings


def _expected(pair: _Pair, copy: Copy, run: Run) -> Document:
    """Gives what the source's own library reads, after the stages that the copy says it went through."""
    assert pair.original is not None
    document = pair.document
    if pair.original.has_plain_reading:
        document = pair.original.read_plainly()
    document = _replayed(document, pair.result, run)
    if document.kind in copy.format.kinds:
        document = adapted(document, copy.format)
    if document.left_out:
        pair.result.falls_short(f"it lacks {document.left_out[0]}")
    return document


def _replayed(source: Document, result: Result, run: Run) -> Document:
    try:
        stages = [from_record(record) for record in result.stages]
    except (LookupError, TypeError, UsageError) as error:
        raise CannotReplay(f"its stages cannot be run again to compare it with its source: {error}") from None
    except DataError as error:
        raise CannotReplay(error.cause) from None
    if given := run.settings.base:
        stages = [Delta(base=given, on=s.on) if isinstance(s, Delta) and s.base == given.hash else s for s in stages]
    context = Context(run.engine, Allowance(run.engine.largest_block), thorough=True)
    document, records = applied(source, stages, context)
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
            raise DataError(f"it differs from its source, or the stage {then['name']} has changed: {found}")
