"""Replaces a store with the sealed one beside it, so that one of the two is complete at every instant."""

import os
from typing import TYPE_CHECKING, cast

from nirflow.storage.errors import StorageError
from nirflow.storage.files.location import Location
from nirflow.storage.store.claim import Claim, Superseded, swapping
from nirflow.storage.store.folder import check_is_store, clear_work, dismantle, has_root, in_rounds
from nirflow.storage.store.keys import NEW, OLD, beside
from nirflow.storage.store.manifest import Manifest
from nirflow.storage.store.publish import mend, publish_now
from nirflow.storage.store.write_shards import check_present

if TYPE_CHECKING:
    from nirflow.storage.files.remote import RemoteVolume


def swap(target: Location) -> bytes:
    """Gives the root that it put in place."""
    staged, record = beside(target, NEW), None
    try:
        with swapping(staged) as (claim, seal):
            record = Manifest.parse(seal.root)
            try:
                check_present(record.objects(), staged.volume.files(staged.path), claim)
            except StorageError:
                if not has_root(target) and target.volume.files(target.path):
                    raise
                dismantle(staged, claim)  # what is left of a finished swap
                raise Superseded from None
            publish_now(claim.folder, record, claim)
            check_is_store(target)
            _copy_in(target, record, claim) if target.volume.remote else _rename_in(target, claim)
            return seal.root
    except Superseded:
        if record:
            mend(target, record.entries, record.groups)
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


def _copy_in(target: Location, record: Manifest, claim: Claim) -> None:
    """Object stores cannot rename. The staged store stays whole until the target is."""
    staged, volume = claim.log.folder, cast("RemoteVolume", target.volume)
    objects, versions = record.objects(), volume.files(staged.path)
    dismantle(target, claim)
    in_rounds(lambda key: volume.copy((staged / key).path, (target / key).path, versions[key]), list(objects), claim)
    check_present(objects, volume.files(target.path), claim)
    claim.check()
    publish_now(target, record, claim)
    dismantle(staged, claim)
