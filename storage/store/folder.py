"""This module reads the objects of a store that is a folder, and takes such a store apart safely."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nirflow.storage import limits
from nirflow.storage.errors import BusyError, DataError, TargetError
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Bytes, Range, Stat
from nirflow.storage.store.claim import Claim, Log
from nirflow.storage.store.keys import (
    FIRST_TICKET,
    METADATA,
    WORK,
    explain_missing,
    is_metadata,
    is_object,
    is_temporary,
)
from nirflow.storage.store.manifest import Manifest
from nirflow.storage.store.reader import Store

_OTHER_TOOLS_CHUNK = re.compile(r"(.*/)?c(/\d+)+")


@dataclass(frozen=True)
class FolderObjects:
    location: Location

    def read(self, key: str) -> bytes | None:
        return (self.location / key).read_if_there()

    def ranges(self, wanted: Sequence[Range]) -> Iterator[Bytes]:
        folder = self.location.path
        return self.location.volume.ranges([(f"{folder}/{key}", start, stop) for key, start, stop in wanted])

    def sizes(self, expected: Sequence[str] = ()) -> dict[str, int]:
        if self.location.volume.is_http:
            stats = self.location.volume.each(lambda key: (self.location / key).stat(), expected)
            return {key: stat.size for key, stat in zip(expected, stats) if stat}
        return {key: stat.size for key, stat in self.location.volume.files(self.location.path).items()}

    def flaw(self) -> str | None:
        return None


def open_folder(folder: Location) -> Store:
    stat = (folder / METADATA).stat()
    limits.check(stat.size if stat else 0, limits.RECORD_BYTES, f"the size of {METADATA}")
    root = (folder / METADATA).read_if_there()
    if root is not None:
        return Store(FolderObjects(folder), root, Manifest.parse(root))
    if reason := explain_missing(folder):
        raise DataError(reason)
    if (folder / WORK).stat():
        kind = BusyError if any(map(Log(folder).is_live, Log(folder).tickets())) else DataError
        raise kind("the store is incomplete: it is being written, or that was interrupted; a rerun finishes it")
    raise DataError(f"the store is damaged, or none at all: its root {METADATA} is missing")


def has_root(folder: Location) -> bool:
    try:  # one request, where asking after a missing object takes two
        return bool(list(FolderObjects(folder).ranges([(METADATA, 0, 1)])))
    except (FileNotFoundError, NotADirectoryError):
        return False


def check_is_store(folder: Location) -> None:
    """Refuse a folder that holds anything but Zarr's own files, since only those are ever deleted."""
    stat = folder.stat()
    if stat and not stat.is_folder:
        raise TargetError("this is a file, and nirflow does not replace one with a store", folder)
    for key in FolderObjects(folder).sizes():
        if not (is_object(key) or is_temporary(key) or _OTHER_TOOLS_CHUNK.fullmatch(key)):
            raise TargetError(f"this folder holds {key}, which is no part of a Zarr store, so it is left alone", folder)


def dismantle(folder: Location, claim: Claim | None = None) -> None:
    """Delete a store so that no reader finds metadata without its chunks, and its claims last."""
    inside = claim.folder if claim and claim.log.folder == folder else folder
    found = folder.volume.files(inside.path)
    content = [key for key in found if not key.startswith(f"{WORK}/")]
    for is_next in (METADATA.__eq__, is_metadata, bool):
        delete(inside, {key: found.pop(key) for key in content if key in found and is_next(key)}, claim)
    for name in folder.volume.children(inside.path).keys() - {WORK}:
        folder.volume.prune((inside / name).path)
    clear_work(folder, claim)
    folder.volume.remove_folder(folder.path)


def clear_work(folder: Location, claim: Claim | None = None) -> None:
    work = folder / WORK
    found = work.volume.files(work.path)
    names = {} if work.volume.remote else work.volume.children(work.path)  # for the fences
    if FIRST_TICKET in found:  # with that gone, the other tickets are void, and the folder is free
        inside = claim.folder if claim and claim.log.folder == folder else folder
        delete(inside / WORK, {FIRST_TICKET: found.pop(FIRST_TICKET)}, claim)
    delete(work, found, None)
    for name, stat in names.items():
        if stat.is_folder:
            work.volume.remove_folder((work / name).path)
    work.volume.remove_folder(work.path)


def delete(folder: Location, found: dict[str, Stat], claim: Claim | None) -> None:
    """Delete files, each only if it is still as it was found."""

    def one(key: str) -> None:
        folder.volume.delete((folder / key).path, found[key])

    if claim:
        in_rounds(one, list(found), claim)
    else:
        folder.volume.each(one, found)


def in_rounds(request: Callable[[str], object], keys: list[str], claim: Claim) -> None:
    """Make a request for each key, and stop soon after the claim is lost."""
    for start in range(0, len(keys), 128):
        claim.check()
        claim.log.folder.volume.each(request, keys[start : start + 128])
