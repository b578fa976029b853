"""Step 1, ingest, opens each source lazily, and gives it its target."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from nirflow.storage import part_list
from nirflow.storage.errors import DataError, TargetError, UnknownFormatError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import registry
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.open import Opened, open_location
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import BaseDocument
from nirflow.storage.model.hints import Hints
from nirflow.storage.proof import turn_back
from nirflow.storage.store import audit
from nirflow.storage.views.apply_hints import apply_hints, with_bare_arrays
from nirflow.tasks.run.destination import Destination, Target
from nirflow.tasks.run.dispatch import map_files
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.search import Found, contains
from nirflow.tasks.run.work_item import Batch, WorkItem, each_pending, pending

NO_STORE = "not a store"


def ingest(batch: Batch, run: Run) -> Batch:
    """Return the items with their documents, and with their targets if the run has a destination."""
    if run.destination is None:
        return map_files(open_source, batch, run)
    batch = map_files(_open_for_writing, batch, run)
    for item in pending(batch):
        run.meter.resize(item.number, item.result.source_bytes)
    return each_pending(resolve_target, batch, run)


def read_document(source: Location | Document, hints: Hints, bases: Sequence[BaseDocument]) -> Document:
    """Return the document at a location, or the one that is given, as the hints describe it."""
    return open_location(source, hints, bases).document if isinstance(source, Location) else apply_hints(source, hints)


def open_source(
    item: WorkItem, run: Run, keep_lazy: bool = False, plain: bool = False, hash_parts: bool = False
) -> WorkItem:
    """Return the item with its document, or skipped if a search found it and it is no document.

    `keep_lazy` leaves even small arrays in the file, and `plain` has the format's own library read the values. An
    export's part is checked against its list by samples of its bytes, or with `hash_parts` by all of them.
    """
    found, hints = item.found, run.options.hints
    if found is None:
        return replace(item, document=apply_hints(with_bare_arrays(item.document, hints), hints))
    opened = _open_or_reason_to_skip(found, run, keep_lazy, plain)
    if isinstance(opened, str):
        return item.skipped(opened)
    goes_back = run.destination is not None and run.destination.format is None
    if goes_back and found.searched and not opened.format.is_store:
        return item.skipped(NO_STORE)
    part_list.check_part(found.location, thorough=hash_parts)
    document = opened.document
    if opened.store:
        document.left_out += audit.additions(opened.store)
    item.result.source_bytes = opened.nbytes
    return replace(item, opened=opened, document=document, identity=opened.identity)


def skip_other_file(item: WorkItem, run: Run) -> WorkItem:
    """Return the item as skipped if `open_source` would skip it, without reading its structure."""
    if item.found and (item.found.is_hidden or item.found.may_skip_if_unknown):
        opened = _open_or_reason_to_skip(item.found, run)
        return item.skipped(opened) if isinstance(opened, str) else item
    return item


def _open_or_reason_to_skip(found: Found, run: Run, keep_lazy: bool = False, plain: bool = False) -> Opened | str:
    if found.exclusion and (found.is_hidden or found.may_skip_if_unknown):
        return found.exclusion
    if found.exclusion:
        raise DataError(f"this is named like a recording or a model, but is {found.exclusion}")
    if found.flaw:
        raise DataError(found.flaw)
    hints, bases = run.options.hints, run.options.source_bases
    try:
        return open_location(found.location, hints, bases, stat=found.stat, keep_lazy=keep_lazy, plain=plain)
    except UnknownFormatError as error:
        if not found.may_skip_if_unknown:
            raise
        return error.cause


def _open_for_writing(item: WorkItem, run: Run) -> WorkItem:
    item = open_source(item, run)
    if item.opened:
        item.opened.source.checked_later = True  # `write` checks before it commits
    return item


def resolve_target(item: WorkItem, run: Run) -> WorkItem:
    """Return the item with its target, and refuse one that would harm a source or another result."""
    destination, document, found = run.destination, item.document, item.found
    assert destination is not None
    goes_back = destination.format is None
    if goes_back and document.origin is None:
        raise DataError("this store was not made from a file, so it has no format to go back to; name one with --to")
    format = registry.for_kind(destination.format or registry.named(document.origin or ""), document.kind)
    if goes_back:
        _check_goes_back(document, format, destination.location)
        document = turn_back.as_source(document, run.engine)
    original = document.provenance.source if goes_back else None
    location = destination.location_for(found.name, format, original) if found else destination.location
    item.result.target, item.result.kind = str(location), document.kind
    registry.check_holds(format, document.kind)
    if any(base.address == location.address for base in run.options.target_bases):
        raise TargetError("this is the base, without which the result could not be read", location)
    target = Target(location, format, goes_back, destination.is_folder, destination.has_unseen_rivals)
    item = replace(item, document=document, target=target)
    return _claim_target(item, found, destination) if found else item


def _claim_target(item: WorkItem, found: Found, destination: Destination) -> WorkItem:
    target, source = item.target.location, item.result.source
    source_address, target_address = found.location.address, target.address
    if found.searched and source_address == target_address:
        return item.skipped("already a result in this folder")
    if contains(source_address, target_address) or contains(target_address, source_address):
        raise TargetError("the target is the source, or one holds the other; sources are never changed", target)
    rival = destination.taken.setdefault(target.path, source)
    if rival == source:
        return item
    if source.startswith(rival) and item.document.provenance.source == posixpath.basename(rival):
        return item.skipped(f"made from {rival}, which is converted itself")
    raise TargetError(f"this is already the target of {rival}", target)


def _check_goes_back(document: Document, format: Format, target: Location) -> None:
    """Refuse `--to source` for a table, and for a target whose name asks for another format."""
    if format.lost_layout:
        raise DataError(f"a table is not given back in its own layout; `--to {format.name}` writes that of an export")
    named, is_as_before = registry.by_suffix(target.name), target.name == document.provenance.source
    if named and format.kinds and not (is_as_before or format.suffix.endswith(named.suffixes)):
        raise DataError(f"this name asks for the format {named.name}, but the source was {document.origin}")
