"""The order of events that makes a store folder whole or absent, and replaces one without a gap."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from nirflow.storage.errors import DataError, NirflowError, StorageError
from nirflow.storage.files.location import Location
from nirflow.storage.store.claim import Claim, Log, Superseded, Ticket, claiming, swapping
from nirflow.storage.store.draft import Layout
from nirflow.storage.store.fill import fill, put, sweep
from nirflow.storage.store.folder import FolderObjects, check_is_store, clear_work, dismantle, has_root
from nirflow.storage.store.places import METADATA, NEW, OLD, WORK, beside
from nirflow.storage.store.record import Record
from nirflow.storage.writing import Commit, Writing

if TYPE_CHECKING:
    from nirflow.storage.files.remote import RemoteVolume

Steps = Generator[Sequence[str], None, None]


def create(layout: Layout, target: Location, writing: Writing, cost: int) -> Commit:
    """Write a store where there is none."""

    def check_vacant() -> None:
        if has_root(target):  # another run finished after we looked, and its claims are gone
            raise Superseded

    try:
        record, seal = yield from _build(layout, target, writing, cost, check_vacant)
        yield from _publish(target, record, seal)
    except Superseded:
        return False
    clear_work(target)
    return True


def overwrite(layout: Layout, target: Location, writing: Writing, cost: int) -> Commit:
    """Complete a store beside the one at `target`, then swap it in."""
    try:
        yield from _build(layout, beside(target, NEW), writing, cost, lambda: None)
        _swap(target)
    except Superseded:
        return False
    return True


def settle(target: Location, may_overwrite: bool) -> None:
    """Carry out whatever an interrupted run had already decided."""
    staged = beside(target, NEW)
    with suppress(Superseded):
        if staged.stat() and (may_overwrite or not has_root(target)):
            if Log(staged).seal():
                _swap(target)
            elif not any(ticket.action == "write" for ticket in Log(staged).tickets()[-1:]):
                _discard(staged)  # nothing to resume: the rest of a swap, or a late write
        if (target / WORK).stat():
            if not has_root(target) and (seal := Log(target).seal()):
                _flushing(target, _publish(target, Record.parse(seal.root), seal))
            if has_root(target):
                clear_work(target)
    if not target.volume.remote and beside(target, OLD).stat() and has_root(target):
        dismantle(beside(target, OLD))


def _build(
    layout: Layout, folder: Location, writing: Writing, cost: int, check_vacant: Callable[[], None]
) -> Generator[Sequence[str], None, tuple[Record, Ticket]]:
    """Write the objects and seal them. After a fault in the data nothing is kept; after any other, all is."""
    try:
        with claiming(folder, writing.fingerprint) as claim:
            check_vacant()
            try:
                receipts = fill(layout, claim, writing, cost)
                record = layout.record(receipts, writing)
                objects = record.objects()
                yield [(folder / key).path for key in objects]
            except (OSError, NirflowError):
                if not folder.volume.remote:
                    claim.check()  # our folder may have been finished and moved
                raise
            if not claim.is_first or claim.check() != claim.ticket:
                _check_present(objects, sweep(layout, claim), folder)
            seal = claim.seal(record.root)
            check_vacant()
            return record, seal
    except DataError:
        _discard(folder, check_vacant)
        raise


def _check_present(objects: dict[str, int], sizes: dict[str, int], folder: Location) -> None:
    for key, size in objects.items():
        if sizes.get(key) != size:
            raise StorageError(f"{key} was changed by something else while the store was being written", folder)


def _discard(folder: Location, check_vacant: Callable[[], None] = lambda: None) -> None:
    """Remove an unsealed folder, unless another run is at work in it."""
    with suppress(Superseded, NirflowError, OSError), claiming(folder, None):
        check_vacant()
        check_is_store(folder)
        dismantle(folder)


def _publish(folder: Location, record: Record, seal: Ticket, check: Callable[[], object] | None = None) -> Steps:
    """Write the metadata from the leaves up. Any number of runs may do this at once: the bytes are the same."""
    volume = folder.volume

    def check_unpublished() -> None:
        if has_root(folder) or Log(folder).ticket(seal.number) != seal:
            raise Superseded

    arrays, groups = record.metadata
    for documents in (arrays, groups):
        volume.each(lambda item: put(folder, item[0], [item[1]], check or check_unpublished), documents.items())
    yield [(folder / key).path for key in (*arrays, *groups)]
    root = folder / METADATA
    with suppress(FileNotFoundError):  # another run has published and cleared the work area
        if volume.create(root.path, [seal.root], scratch=(folder / WORK).path):
            yield [root.path]
            return
    if root.read_if_there() != seal.root:
        raise Superseded
    yield [root.path]


def _swap(target: Location) -> None:
    staged = beside(target, NEW)
    with swapping(staged) as claim:
        seal = claim and claim.log.seal()
        if not claim or not seal:
            raise Superseded
        record = Record.parse(seal.root)
        _flushing(staged, _publish(staged, record, seal))
        check_is_store(target)
        claim.check()
        if target.volume.remote:
            _copy_in(target, record, seal, claim)
        else:
            _rename_in(target)


def _rename_in(target: Location) -> None:
    staged, old = beside(target, NEW), beside(target, OLD)
    if target.stat():
        dismantle(old)
        os.rename(target.path, old.path)
    os.rename(staged.path, target.path)
    target.volume.flush([target.path])
    clear_work(target)
    dismantle(old)


def _copy_in(target: Location, record: Record, seal: Ticket, claim: Claim) -> None:
    """Object stores cannot rename. The staged store stays whole until the target is."""
    staged, volume = claim.log.folder, cast("RemoteVolume", target.volume)
    dismantle(target)
    keys = list(objects := record.objects())
    for start in range(0, len(keys), 256):
        claim.check()
        volume.each(lambda key: volume.copy((staged / key).path, (target / key).path), keys[start : start + 256])
    _check_present(objects, FolderObjects(target).sizes(), target)
    claim.check()
    _flushing(target, _publish(target, record, seal, claim.check))
    claim.check()
    volume.delete(claim.log.place(seal.number).path)
    dismantle(staged)


def _flushing(folder: Location, steps: Steps) -> None:
    for paths in steps:
        folder.volume.flush(paths)
