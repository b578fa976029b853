"""The order of events that makes a store folder whole or absent."""

import operator
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress

from nirflow.storage.errors import DataError, NirflowError
from nirflow.storage.files.location import Location
from nirflow.storage.store.claim import Claim, Log, Superseded, claiming, seal_in
from nirflow.storage.store.folder import check_is_store, clear_work, dismantle, has_root
from nirflow.storage.store.keys import NEW, OLD, WORK, beside
from nirflow.storage.store.layout import StoreLayout
from nirflow.storage.store.manifest import Manifest
from nirflow.storage.store.publish import mend, publish, publish_now
from nirflow.storage.store.swap import swap
from nirflow.storage.store.write_shards import check_present, fill, sweep
from nirflow.storage.writing import Commit, Writing


def create(layout: StoreLayout, target: Location, writing: Writing, cost: int) -> Commit:
    """Write a store where there is none."""

    def check_vacant() -> None:
        """Other runs may have come and gone since we looked."""
        if any(
            target.volume.each(
                operator.call, [lambda: has_root(target), lambda: seal_in(Log(beside(target, NEW)).tickets())]
            )
        ):
            raise Superseded

    try:
        record, seal = yield from _build(layout, target, writing, cost, check_vacant)
        with seal.entered():
            yield from publish(seal.folder, record, seal)
    except Superseded:
        mend(target, layout.entries, layout.groups)
        return False
    clear_work(target)
    return True


def overwrite(layout: StoreLayout, target: Location, writing: Writing, cost: int) -> Commit:
    """Complete a store beside the one at `target`, then swap it in."""
    try:
        record, _ = yield from _build(layout, beside(target, NEW), writing, cost, lambda: None)
        return swap(target) == record.root
    except Superseded:
        return False


def recover_interrupted(target: Location, may_overwrite: bool) -> bool:
    """Carry out what an interrupted run had decided, and clear away what it left. False if nothing is there."""
    staged = beside(target, NEW)
    if not any(target.volume.each(Location.stat, [staged, target])):
        return False
    if staged.stat() and (may_overwrite or not has_root(target)):
        with suppress(Superseded):
            if seal_in(Log(staged).tickets()):
                swap(target)
        # If another run did the swap, it may have missed the objects that this one was still uploading.
        tickets = Log(staged).tickets()
        can_resume = tickets and tickets[-1].action == "write"
        if not can_resume and staged.stat() and has_root(target):
            _discard(staged, lambda: None)
    with suppress(Superseded):
        if (target / WORK).stat():
            if not has_root(target) and (ticket := seal_in(tickets := Log(target).tickets())):
                with Claim(Log(target), ticket, tuple(tickets[: tickets.index(ticket)])).entered() as seal:
                    publish_now(seal.folder, Manifest.parse(ticket.root), seal)
            if has_root(target):
                clear_work(target)
    if not target.volume.remote and beside(target, OLD).stat() and has_root(target):
        dismantle(beside(target, OLD))
    return True


def _build(
    layout: StoreLayout, folder: Location, writing: Writing, cost: int, check_vacant: Callable[[], None]
) -> Generator[Sequence[str], None, tuple[Manifest, Claim]]:
    """Write the objects and seal them. After a fault in the data nothing is kept; after any other, all is."""
    try:
        with claiming(folder, writing.fingerprint) as claim:
            check_vacant()
            record = layout.record(fill(layout, claim, writing, cost), writing)
            objects = record.objects()
            yield [f"{folder.path}/{key}" for key in objects]
            if len(tickets := claim.check()) > 1:
                check_present(objects, sweep(layout, claim), claim)
            return record, claim.sealed(record.root, tickets)
    except DataError:
        _discard(folder, check_vacant)
        raise


def _discard(folder: Location, check_vacant: Callable[[], None]) -> None:
    """Remove an unsealed folder, unless another run is at work in it."""
    with suppress(Superseded, NirflowError, OSError), claiming(folder, None) as claim:
        check_vacant()
        check_is_store(folder)
        dismantle(folder, claim)
