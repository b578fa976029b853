"""A store that is a folder: reading its objects, and taking it apart safely."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nirflow.storage import limits
from nirflow.storage.errors import DataError, TargetError
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Bytes, Range
from nirflow.storage.store.places import METADATA, WORK, is_metadata, is_object, is_passing, where_else
from nirflow.storage.store.reader import Store
from nirflow.storage.store.record import Record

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
        return Store(FolderObjects(folder), root, Record.parse(root))
    if reason := where_else(folder):
        raise DataError(reason)
    if (folder / WORK).stat():
        raise DataError("the store is incomplete: it is being written, or that was interrupted; a rerun finishes it")
    raise DataError(f"the store is damaged, or none at all: its root {METADATA} is missing")


def has_root(folder: Location) -> bool:
    return (folder / METADATA).stat() is not None


def check_is_store(folder: Location) -> None:
    """Only Zarr's own files are ever deleted."""
    stat = folder.stat()
    if stat and not stat.is_folder:
        raise TargetError("this is a file, and nirflow does not replace one with a store", folder)
    for key in FolderObjects(folder).sizes():
        if not (is_object(key) or is_passing(key) or _OTHER_TOOLS_CHUNK.fullmatch(key)):
            raise TargetError(f"this folder holds {key}, which is no part of a Zarr store, so it is left alone", folder)


def dismantle(folder: Location) -> None:
    """Delete a store so that no reader finds metadata without its chunks, and its claims last."""
    keys = FolderObjects(folder).sizes()
    work = [key for key in keys if key.startswith(f"{WORK}/")]
    metadata = [key for key in keys if is_metadata(key) and key != METADATA]
    for step in ([METADATA] if METADATA in keys else [], metadata, sorted(keys.keys() - {METADATA, *metadata, *work})):
        _delete(folder, step)
    for name in folder.volume.children(folder.path).keys() - {WORK}:
        folder.volume.prune((folder / name).path)
    _delete(folder, work)
    folder.volume.prune(folder.path)


def clear_work(folder: Location) -> None:
    work = folder / WORK
    _delete(work, list(folder.volume.files(work.path)))
    folder.volume.prune(work.path)


def _delete(folder: Location, keys: list[str]) -> None:
    folder.volume.each(lambda key: folder.volume.delete((folder / key).path), keys)
