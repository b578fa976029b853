"""From a file, folder or glob to the documents in it, and the name that each gets in a target folder."""

import fnmatch
import glob
import itertools
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from nirflow.storage.deepmd.folders import FolderFormat
from nirflow.storage.errors import DataError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats import base
from nirflow.storage.formats.zarr_folder import is_store_folder
from nirflow.storage.store.places import METADATA, NEW, OLD, WORK, is_passing
from nirflow.tasks.parts import DONE, listed

LEDGER = ".nirflow-job"
_COMMON = (".yaml", ".yml", ".json")
"""Suffixes that a format shares with job files and all manner of settings."""


@dataclass(frozen=True)
class Found:
    location: Location
    stat: Stat | None
    name: str
    """Its path below the folder that was searched."""
    searched: bool
    """Whether a search found it, as against the user naming it."""
    flaw: str | None = None
    """Why it fails without being opened, as a folder does that may not be read."""

    @property
    def is_hidden(self) -> bool:
        return self.searched and self.location.name.startswith(".")

    def matches(self, pattern: str) -> bool:
        """By its path below the folder, or by its last part."""
        return any(fnmatch.fnmatchcase(name, pattern) for name in (self.name, self.location.name))

    @property
    def may_be_other(self) -> bool:
        """Whether it is no fault if no format knows it, as with a README among graphs."""
        return self.searched and (base.by_suffix(self.name) is None or self.name.lower().endswith(_COMMON))


def discover(source: Location, leave_out: Location | None = None) -> list[Found]:
    """The documents at `source`, by name. `leave_out` is a folder not to look into."""
    with naming(source):
        stat = source.stat()
        if stat is None and not source.volume.is_http and glob.has_magic(source.path.removeprefix(_literal(source))):
            found = list(_matches(source, leave_out))
            if not found:
                raise DataError("no file matches this pattern")
        elif stat is not None and stat.is_folder and not _is_document(source):
            found = list(_walk(source, "", leave_out, set()))
        else:
            found = [Found(source, stat, source.name, searched=False)]
    return sorted({item.name: item for item in found}.values(), key=lambda item: item.name)


def target_name(name: str, format: base.Format, original: str | None = None) -> str:
    """`a/net.nir` becomes `a/net.nir.zarr`, and that `a/net.nir` again. `original` is what a store was made from."""
    stem, own = base.split_suffix(name)
    name = stem if own and own.is_store else name
    fits = not format.is_store and (base.by_suffix(name) is format or posixpath.basename(name) == original)
    return name if fits else name + format.suffix


def contains(outer: str, inner: str) -> bool:
    """Whether the address `inner` is `outer` or lies below it."""
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def _is_document(folder: Location) -> bool:
    return is_store_folder(folder) or any(format.is_at(folder) for format in _folder_formats())


def _folder_formats() -> list[FolderFormat]:
    return [format for format in base.installed().values() if isinstance(format, FolderFormat)]


def _literal(pattern: Location) -> str:
    """The part before the first wildcard. A folder that really has brackets in its name is none."""
    parts = pattern.path.split("/")
    for depth, part in enumerate(parts):
        if glob.has_magic(part) and not pattern.volume.stat("/".join(parts[: depth + 1])):
            return "/".join(parts[:depth])
    return pattern.path


def _matches(pattern: Location, leave_out: Location | None) -> Iterator[Found]:
    top = _literal(pattern)
    paths = sorted(path.rstrip("/") for path in pattern.volume.glob(glob.escape(top) + pattern.path.removeprefix(top)))
    covered: set[str] = set()
    inside = (".zarr", *(format.suffixes[0] for format in _folder_formats()))
    if leave_out and not contains(leave_out.address, Location(pattern.volume, top or "/").address):
        covered.add(leave_out.path)
    for path, stat in zip(paths, pattern.volume.each(pattern.volume.stat, paths)):
        location, name = Location(pattern.volume, path), path.removeprefix(top).lstrip("/")
        parents = itertools.accumulate(path.split("/"), lambda above, part: f"{above}/{part}")
        if covered.intersection(parents) or any(part.endswith(inside) for part in name.split("/")[:-1]):
            continue
        covered.add(path)
        if stat and stat.is_folder and not _is_document(location):
            yield from _walk(location, name and f"{name}/", leave_out, set())
        else:
            yield from _document(location, stat, name)


def _walk(folder: Location, prefix: str, leave_out: Location | None, above: set[str]) -> Iterator[Found]:
    children = folder.volume.children(folder.path)
    is_model = any(format.is_among(set(children)) for format in _folder_formats())
    if prefix and (METADATA in children or WORK in children or is_model):
        yield from _document(folder, Stat(is_folder=True), prefix[:-1])
        return
    above = above | {folder.address}
    if DONE in children and (parts := listed(folder)):
        del children[DONE]
        yield from (Found(folder / name, None, prefix + name, searched=True) for name in parts if name not in children)
    for name, stat in children.items():
        location = folder / name
        if name == LEDGER or name.endswith(".nirflow-draft") or is_passing(name):
            continue
        if not stat.is_folder or name.startswith(".") or name.lower().endswith((".zarr", NEW, OLD)):
            yield from _document(location, stat, prefix + name)
        elif location.address not in above and not (leave_out and location.address == leave_out.address):
            yield from _walk(location, f"{prefix}{name}/", leave_out, above)


def _document(location: Location, stat: Stat | None, name: str) -> Iterator[Found]:
    """A store that is being replaced counts under its own name, even at the moment when it is not there."""
    if name.endswith(NEW):
        location = Location(location.volume, location.path.removesuffix(NEW))
        yield Found(location, location.stat(), name.removesuffix(NEW), searched=True)
    elif not name.endswith(OLD):
        yield Found(location, stat, name, searched=True)
