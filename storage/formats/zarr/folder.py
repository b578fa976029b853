"""This module offers the store as a folder (`.zarr`), on a disk or in an object store."""

from collections.abc import Collection

from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.store import commit
from nirflow.storage.store.folder import check_is_store, open_folder
from nirflow.storage.store.keys import METADATA, WORK, is_temporary
from nirflow.storage.store.layout import StoreLayout
from nirflow.storage.store.reader import Store
from nirflow.storage.writing import Commit, Draft, WriteOptions, Writing


class ZarrFolder(Format):
    name = "zarr"
    suffixes = (".zarr",)
    kinds = ("graph", "recording", "model", "tensors")
    is_folder = is_store = True

    def recognises(self, source: Source) -> bool:
        return source.stat.is_folder and self.matches_folder(source.location)

    def matches_listing(self, names: Collection[str]) -> bool:
        return METADATA in names or WORK in names

    def matches_folder(self, folder: Location) -> bool:
        return folder.name.lower().endswith(".zarr") or any((folder / name).stat() for name in (METADATA, WORK))

    def store(self, source: Source) -> Store:
        return source.parse_once("store", lambda source: open_folder(source.location))

    def read(self, source: Source) -> Document:
        return self.store(source).document(source.plain)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        return _FolderDraft(StoreLayout(document, options, executor))

    def occupies(self, target: Location) -> bool:
        if (stat := target.stat()) is None or not stat.is_folder:
            return stat is not None
        names = target.volume.children(target.path)
        if METADATA in names or (WORK in names and not target.volume.remote):
            return METADATA in names
        keys = target.volume.files(target.path)  # some object stores go on listing folders that are empty
        return not any(key.startswith(f"{WORK}/") for key in keys) and not all(map(is_temporary, keys))

    def check_replaceable(self, target: Location) -> None:
        check_is_store(target)

    def recover_interrupted(self, target: Location, overwrite: bool) -> bool:
        return commit.recover_interrupted(target.resolved(), overwrite)


class _FolderDraft(Draft):
    def __init__(self, layout: StoreLayout) -> None:
        self.layout, self.outputs, self.objects = layout, layout.outputs, layout.objects

    def commit(self, target: Location, overwrite: bool, writing: Writing) -> Commit:
        write = commit.overwrite if overwrite else commit.create
        return write(self.layout, target.resolved(), writing, self.cost)

    def size(self, target: Location) -> int:
        return self.layout.manifest.nbytes
