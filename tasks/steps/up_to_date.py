"""This module tells whether a target already holds an item's result, and if not, what it holds instead.

A store's manifest can tell. Otherwise the values are compared.
"""

import os
from dataclasses import dataclass, replace

from nirflow.storage.errors import DamageError, DataError, TargetError
from nirflow.storage.formats.open import Opened, open_location
from nirflow.storage.model.document import Document
from nirflow.storage.model.hints import Hints, flag_of
from nirflow.storage.model.provenance import Provenance, StageRecord
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.store import audit
from nirflow.storage.store.reader import Store
from nirflow.storage.views.apply_hints import apply_hints
from nirflow.storage.writing import WriteOptions
from nirflow.tasks.checks.diff import is_same
from nirflow.tasks.checks.recording import GRAPH_CODES
from nirflow.tasks.checks.values import check_values
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import WorkItem
from nirflow.tasks.steps.earlier_stores import comparable
from nirflow.tasks.steps.plan import content_key, stored_hints
from nirflow.tasks.steps.shortfalls import EDITED
from nirflow.tasks.steps.validate import enforce_strict


@dataclass(frozen=True)
class Occupant:
    """A target holds this in place of an item's result."""

    description: str
    lost_owner: str | None = None
    """It is a copy of this other source, which is not seen to be there any more."""

    def check_replaceable(self, item: WorkItem, run: Run) -> None:
        """Refuse to replace it without `overwrite`, and even with that if it may be the only copy of another source."""
        target = item.target.location
        if self.lost_owner:
            remedy = (
                "give each source a target of its own, or name this very one to replace it, as in `convert --overwrite`"
            )
            raise TargetError(f"this may be the only copy of {self.lost_owner}, so it is kept; {remedy}", target)
        if not run.options.overwrite:
            raise TargetError(f"{self.description}; --overwrite replaces it", target)


def is_occupied(item: WorkItem, run: Run) -> bool:
    """Tell whether anything is at the target, once whatever an interrupted run left there has been dealt with."""
    format, target = item.target.format, item.target.location
    may_be_there = run.options.dry_run or format.recover_interrupted(target, run.options.overwrite)
    return may_be_there and format.occupies(target)


def mark_if_recorded(item: WorkItem, run: Run) -> bool:
    """Tell by a store's manifest alone whether the target is up to date. If it is, the result becomes unchanged."""
    if run.options.verify or not item.target.format.is_store or not is_occupied(item, run):
        return False
    return mark_unchanged_or_explain(item, run, run.engine, by_value=False) is None


def mark_unchanged_or_explain(item: WorkItem, run: Run, executor: Executor, by_value: bool = True) -> Occupant | None:
    """Say what an occupied target holds. If that is the item's result, return None and make the result unchanged."""
    owner = _lost_owner(item, None)
    try:
        existing = open_location(item.target.location, hints_for_target(item), run.options.target_bases)
        if existing.format != item.target.format:
            return Occupant(f"this holds a document in another format, {existing.format.name}", owner)
        if existing.store:
            owner = _lost_owner(item, existing.document.provenance.place)
            difference = _store_difference(item, existing, existing.store, owner, run, executor, by_value)
        else:
            difference = _file_difference(item, existing, run, executor)
    except DataError as error:
        if error.where == item.result.source:
            raise
        if error.where and not f"{error.where}/".startswith(f"{item.target.location}/"):  # as in a joined source
            return Occupant(f"this cannot be compared with its sources ({error})", owner)
        what = "the store here is damaged" if isinstance(error, DamageError) else "what is here cannot be read"
        return Occupant(f"{what} ({error.cause})", owner)
    if difference:
        return Occupant(difference, owner)
    if item.opened:
        item.opened.source.check_unchanged()
    if existing.store:
        made = existing.document.provenance
        findings = [found for found in made.findings if found.code not in GRAPH_CODES]
        findings += [found for found in item.result.findings if found.code in GRAPH_CODES]
        item.result.adopt(replace(made, findings=findings))
    else:
        item.result.findings += check_values(item.document, executor, run.engine.largest_block)
    enforce_strict(item.result.findings, run)
    item.result.outcome = "unchanged"
    return None


def hints_for_target(item: WorkItem) -> Hints:
    """Return the hints with which the target is read. A file that a store went back to needs those of its original."""
    format, document = item.target.format, item.document
    return Hints(**document.provenance.hints if format.needs_hints and format.name == document.origin else {}).shared()


def own_difference(document: Document, target: Opened, run: Run, executor: Executor) -> str | None:
    """Have a format that `compares_itself` hold a target against the document."""
    options = WriteOptions(run.engine.largest_block)
    return target.format.difference(document, target.source, options, executor, run.engine.budget.check_fits)


def _store_difference(
    item: WorkItem, existing: Opened, store: Store, lost_owner: str | None, run: Run, executor: Executor, by_value: bool
) -> str | None:
    made, key = existing.document.provenance, content_key(item, run)
    has_key = key is not None and made.key == key
    if run.options.overwrite and not lost_owner:  # which is also how a damaged store is repaired
        return None if has_key and not audit.check_store(store, executor) else "this is out of date or damaged"
    if damage := [found for found in audit.check_listing(store) if found.problem != audit.STRAY]:
        return f"the store here is damaged ({damage[0]})"
    if has_key or (by_value and _has_same_values(item, existing, run, executor)):
        return None
    return _explain_store(item, made, run)


def _explain_store(item: WorkItem, made: Provenance, run: Run) -> str:
    """Say why a sound store has other values than the item gives."""
    found = item.found
    if made.place and made.place != (found and found.location.address):
        return f"this was made from another source, {made.place}"
    if found and not made.place and made.source != (item.document.provenance.source or found.location.name):
        return f"this was made from another source, {made.source or 'which was no single file'}"
    if made.shortfall == EDITED and not item.is_edited:
        return "this was made by a flow that changed the document"
    before, now = made.all_stages, [*item.document.provenance.all_stages, *item.result.stages]
    if _settings(before, "name", "options") != _settings(now, "name", "options"):
        return f"this was made with other options: its stages are {_described(before)}, and not {_described(now)}"
    if _settings(before, "version", "state") != _settings(now, "version", "state"):
        return "the code of a stage has changed since this was made"
    then, hints = Hints(**made.hints).given(), Hints(**stored_hints(item, run)).given()
    if changed := [name for name in then | hints if then.get(name) != hints.get(name)]:
        return f"this was made with other options: {' and '.join(map(flag_of, changed))} differed"
    if item.reference:
        return "the sources of this export, or the choice among them, have changed since it was made"
    if item.is_edited or not found or not made.key:
        return "this holds other values than the document that is to be written"
    if made.is_from_earlier_readers:
        return "the source has changed since this was made, or an earlier release read it in another way"
    return "the source has changed since this was made"


def _settings(stages: list[StageRecord], *names: str) -> list[list[object]]:
    return [[stage.get(name) for name in names] for stage in stages]


def _described(stages: list[StageRecord]) -> str:
    specs = []
    for stage in stages:
        options = ",".join(f"{name}={value}" for name, value in stage.get("options", {}).items())
        specs.append(f"{stage['name']}:{options}" if options else stage["name"])
    return " then ".join(specs) or "none"


def _file_difference(item: WorkItem, existing: Opened, run: Run, executor: Executor) -> str | None:
    """Say how a single file differs, if it does. It has no manifest, so only the ledger knows what has changed."""
    if existing.format.compares_itself:
        is_equal = own_difference(item.document, existing, run, executor) is None
    else:
        is_repacked = run.options.overwrite and run.options.compression
        is_equal = not is_repacked and _has_same_values(item, existing, run, executor)
    if is_equal:
        return None
    if (path := item.target.location.path) in item.claimed:
        return f"this was made from another source, {item.claimed[path] or 'which has the same name'}"
    return item.ledger_change or "this holds other values than its source gives, and has no record of how it was made"


def _has_same_values(item: WorkItem, existing: Opened, run: Run, executor: Executor) -> bool:
    noted = Result("")
    document = apply_hints(item.document, hints_for_target(item))
    if not is_same(*comparable(document, existing.document, noted), run.engine, executor):
        return False
    if noted.shortfall:
        item.result.mark_partial(noted.shortfall)
    return True


def _lost_owner(item: WorkItem, made_from: str | None) -> str | None:
    """Name the other source that the target may be the only copy of, if there is one.

    Only in a folder of results can two sources come by one target without the user naming it. A source that is still
    there loses nothing, unless it may be part of this very run, whose report would then promise it a copy.
    """
    target = item.target
    if not (target.is_in_folder and item.found):
        return None
    place = made_from or item.claimed.get(target.location.path)
    if place == item.found.location.address:
        return None
    if not target.has_unseen_rivals:
        is_still_there = place and os.path.isabs(place) and os.path.exists(place)
        if is_still_there or not (place or target.location.path in item.claimed):
            return None
    return place or "another source with this name"
