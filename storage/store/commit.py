"""This module keeps the order of events that makes a store folder whole or absent: build, seal, publish and swap."""

import operator
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from nirflow.storage.errors import DataError, NirflowError, StorageError
from nirflow.storage.files.location import Location
from nirflow.storage.store.claim import Claim, Log, Superseded, claiming, seal_in, swapping
from nirflow.storage.store.folder import check_is_store, clear_work, dismantle, has_root, in_rounds
from nirflow.storage.store.keys import METADATA, NEW, OLD, WORK, beside, join
from nirflow.storage.store.layout import StoreLayout
from nirflow.storage.store.manifest import ArrayEntry, Manifest
from nirflow.storage.store.write_shards import check_present, fill, put, sweep
from nirflow.storage.writing import Commit, Writing

if TYPE_CHECKING:
    from nirflow.storage.files.remote import RemoteVolume


def create(layout: StoreLayout, target: Location, writing: Writing, cost: int) -> Commit:
    """Write a store where there is none."""

    def check_vacant() -> None:
        """Raise Superseded if other runs have come and gone since we looked."""
        tests = [lambda: has_root(target), lambda: seal_in(Log(beside(target, NEW)).tickets())]
        if any(target.volume.each(operator.call, tests)):
            raise Superseded

    try:
        manifest, seal = yield from _build(layout, target, writing, cost, check_vacant)
        with seal.entered():
            yield from publish(seal.folder, manifest, seal)
    except Superseded:
        mend(target, layout.entries, layout.groups)
        return False
    clear_work(target)
    return True


def overwrite(layout: StoreLayout, target: Location, writing: Writing, cost: int) -> Commit:
    """Complete a store beside the one at `target`, then swap it in."""
    try:
        manifest, _ = yield from _build(layout, beside(target, NEW), writing, cost, lambda: None)
        return swap(target) == manifest.root
    except Superseded:
        return False


def recover_interrupted(target: Location, may_overwrite: bool) -> bool:
    """Carry out what an interrupted run had decided, and clear away what it left. Return False if nothing is there."""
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
            manifest = layout.make_manifest(fill(layout, claim, writing, cost), writing)
            objects = manifest.objects()
            yield [f"{folder.path}/{key}" for key in objects]
            if len(tickets := claim.check()) > 1:
                check_present(objects, sweep(layout, claim), claim)
            return manifest, claim.sealed(manifest.root, tickets)
    except DataError:
        _discard(folder, check_vacant)
        raise


def _discard(folder: Location, check_vacant: Callable[[], None]) -> None:
    """Remove an unsealed folder, unless another run is at work in it."""
    with suppress(Superseded, NirflowError, OSError), claiming(folder, None) as claim:
        check_vacant()
        check_is_store(folder)
        dismantle(folder, claim)


def publish(folder: Location, manifest: Manifest, claim: Claim) -> Generator[Sequence[str], None, None]:
    """Write a sealed store's metadata: that of arrays, then of groups, then the root.

    Yield the paths that must be flushed before it goes on. Any number of runs may do this at once, because the
    bytes are the same.
    """
    arrays, groups = manifest.metadata
    for documents in (arrays, groups):
        folder.volume.each(lambda item: put(folder, item[0], [item[1]], claim), documents.items())
    yield [f"{claim.log.folder.path}/{key}" for key in (*arrays, *groups)]
    root = folder / METADATA
    created = folder.volume.create(root.path, [manifest.root], scratch=(folder / WORK).path)
    if not created and root.read_if_there() != manifest.root:
        raise Superseded
    yield [(claim.log.folder / METADATA).path]


def publish_now(folder: Location, manifest: Manifest, claim: Claim) -> None:
    for paths in publish(folder, manifest, claim):
        folder.volume.flush(paths)


def mend(target: Location, entries: Iterable[ArrayEntry], groups: Iterable[str]) -> None:
    """After losing a claim on an object store, undo the requests that were already on their way.

    Their conditions leave two effects: an object under a key that the winner does not use, and the loss of
    metadata that the winner wrote with the very bytes that we meant to withdraw.
    """
    root = (target / METADATA).read_if_there() if target.volume.remote else None
    if root is None or seal_in(Log(beside(target, NEW)).tickets()):
        return
    ours = {join(path, METADATA) for path in groups}
    for entry in entries:
        ours |= {join(entry.path, METADATA), *map(entry.key, range(len(entry.tiling)))}
    with suppress(DataError):
        manifest, found = Manifest.parse(root), target.volume.files(target.path)
        metadata = manifest.metadata[0] | manifest.metadata[1]
        if (target / METADATA).read_if_there() == root:
            for key in ours & found.keys() - metadata.keys() - manifest.objects().keys():
                target.volume.delete((target / key).path, found[key])
            for key in metadata.keys() - found.keys():
                target.volume.create((target / key).path, [metadata[key]])


def swap(target: Location) -> bytes:
    """Replace a store with the sealed one beside it, and return the new root. One of the two is always complete."""
    staged, manifest = beside(target, NEW), None
    try:
        with swapping(staged) as (claim, seal):
            manifest = Manifest.parse(seal.root)
            try:
                check_present(manifest.objects(), staged.volume.files(staged.path), claim)
            except StorageError:
                if not has_root(target) and target.volume.files(target.path):
                    raise
                dismantle(staged, claim)  # what is left of a finished swap
                raise Superseded from None
            publish_now(claim.folder, manifest, claim)
            check_is_store(target)
            if target.volume.remote:
                _copy_in(target, manifest, claim)
            else:
                _rename_in(target, claim)
            return seal.root
    except Superseded:
        if manifest:
            mend(target, manifest.entries, manifest.groups)
        raise


def _rename_in(target: Location, claim: Claim) -> None:
    fenced = claim.folder / f"../{target.name}"
    if fenced.stat():
        dismantle(beside(fenced, OLD))
        os.rename(fenced.path, beside(fenced, OLD).path)
    os.rename(beside(fenced, NEW).path, target.path)
    target.volume.flush([target.path])
    clear_work(target)
    dismantle(beside(target, OLD))


def _copy_in(target: Location, manifest: Manifest, claim: Claim) -> None:
    """Copy the staged store in, since object stores cannot rename. It stays whole until the target is."""
    staged, volume = claim.log.folder, cast("RemoteVolume", target.volume)
    objects, versions = manifest.objects(), volume.files(staged.path)
    dismantle(target, claim)
    in_rounds(lambda key: volume.copy((staged / key).path, (target / key).path, versions[key]), list(objects), claim)
    check_present(objects, volume.files(target.path), claim)
    claim.check()
    publish_now(target, manifest, claim)
    dismantle(staged, claim)
