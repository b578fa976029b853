"""This module searches a file, folder or glob for the documents in it.

A search lists all that it meets, except its own target and the notes that nirflow keeps there.
"""

import fnmatch
import glob
import itertools
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from attrs import frozen

from nirflow.storage import part_list
from nirflow.storage.errors import DamageError, DataError, naming
from nirflow.storage.files import local
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats import registry
from nirflow.storage.store.keys import NEW, OLD, is_object, is_temporary
from nirflow.tasks.run.ledger import LEDGER

_COMMON = (".yaml", ".yml", ".json")
"""A format shares these suffixes with job files and all manner of settings."""

_Remainders = frozenset[tuple[str, ...]]
"""These parts of a pattern are still to be matched, one for each way in which it has matched so far."""
_ALL: _Remainders = frozenset([()])


# This is no dataclass, because Prefect would walk through each in a list of thousands.
@frozen
class Found:
    """A search has found this file, or this folder that is one document. It is safe to print."""

    location: Location
    stat: Stat | None
    name: str
    """This is its path below the folder that was searched."""
    searched: bool
    """This is true if a search found it, and false if the user named it."""
    flaw: str | None = None
    """This says why it fails without being opened, as a folder does that may not be read."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_hidden(self) -> bool:
        return self.searched and self.location.name.startswith(".")

    @property
    def exclusion(self) -> str | None:
        """This says why it is never opened, if so. It is then listed as skipped, and counts as excluded."""
        if self.is_hidden:
            return "hidden"
        if not self.searched:
            return None
        if is_temporary(self.location.name):
            return "left by a file manager"
        return self.stat.special if self.stat else None

    def matches(self, pattern: str) -> bool:
        """Tell whether a name or pattern picks it, or a folder above it.

        That may be one name, a path below the folder that was searched, or a path as reports print it.
        """
        names, pattern = self.name.split("/"), pattern.rstrip("/")
        paths = list(itertools.accumulate(names, posixpath.join))
        if any(_fits(name, pattern) for name in (*names, *paths)):
            return True
        remote = self.location.volume.remote
        top = (str(self.location) if remote else self.location.path).removesuffix(self.name)
        spelled = pattern if remote else os.path.abspath(pattern)
        if spelled in (str(self.location), top.rstrip("/")):
            return True
        return spelled.startswith(top) and any(_fits(path, spelled.removeprefix(top)) for path in paths)

    @property
    def may_skip_if_unknown(self) -> bool:
        """This is true if it is no fault that no format knows it, as with a README among graphs."""
        return self.searched and (registry.by_suffix(self.name) is None or self.name.lower().endswith(_COMMON))


def search(source: Location, leave_out: Location | None = None, joins_parts: bool = False) -> list[Found]:
    """List the documents at `source`, sorted by name. `leave_out` is a folder not to look into.

    An export's parts are listed one by one, unless `source` is their folder and `joins_parts` is set.
    """
    with naming(source):
        stat, search = source.stat(), _Search(leave_out)
        if stat is None and not source.volume.is_http and (top := _literal(source)) != source.path:
            pattern = tuple(filter(None, source.path.removeprefix(top).split("/")))
            folder = Location(source.volume, top or "/")
            found = list(search.below(folder, "", _with_skips({pattern}), frozenset()))
            if all(item.exclusion for item in found):
                raise DataError("no file matches this pattern")
        elif stat is not None and stat.is_folder and not _is_document(source, joins_parts):
            found = list(search.below(source, "", _ALL, frozenset()))
        else:
            flaw = f"this is {stat.special}, and no file" if stat and stat.special else None
            found = [Found(source, stat, source.name, searched=False, flaw=flaw)]
    return sorted(found, key=lambda item: item.name)


def apply_only(found: Sequence[Found], only: str | None) -> list[Found]:
    """Keep what `only` picks, and refuse it if that is nothing. A folder that may not be read may hide some."""
    chosen = [item for item in found if not only or item.flaw or item.matches(only)]
    if found and only and all(item.exclusion for item in chosen):
        names = ", ".join(item.name for item in found[:5]) + (", ..." if len(found) > 5 else "")
        raise DataError(f"--only is {only!r}, which picks none of the sources; they are {names}")
    return chosen


def contains(outer: str, inner: str) -> bool:
    """Tell whether the address `inner` is `outer` or lies below it, also by a hard link or in another case."""
    if f"{inner}/".startswith(f"{outer.rstrip('/')}/"):
        return True
    return os.path.isabs(outer) and os.path.isabs(inner) and local.holds(outer, inner)


@dataclass(frozen=True)
class _Search:
    leave_out: Location | None

    def below(self, folder: Location, prefix: str, rests: _Remainders, above: frozenset[str]) -> Iterator[Found]:
        """Return what the pattern matches in a folder. `above` has the addresses of the folders that led there."""
        try:
            children = folder.volume.children(folder.path)
        except PermissionError:
            if not prefix:
                raise
            yield Found(folder, None, prefix[:-1], searched=True, flaw="this folder may not be read")
            return
        if prefix and any(format.matches_listing(children) for format in registry.installed().values()):
            if () in rests:
                yield Found(folder, Stat(is_folder=True), prefix[:-1], searched=True)
            else:
                yield from _files_inside_document(folder, prefix, rests)
            return
        above |= {folder.address}
        for name, stat in _entries(folder, children).items():
            if name == part_list.UNFINISHED:
                yield Found(folder / name, None, prefix + name, searched=True, flaw=part_list.WHY_UNFINISHED)
            elif inner := _remaining_patterns(rests, name):
                yield from self._entry(Found(folder / name, stat, prefix + name, True), rests, inner, above)

    def _entry(self, found: Found, rests: _Remainders, inner: _Remainders, above: frozenset[str]) -> Iterator[Found]:
        location, stat, is_match = found.location, found.stat, () in inner
        is_spelled = any(rest and rest[0].startswith(".") and _fits(location.name, rest[0]) for rest in rests)
        is_closed = found.is_hidden and (is_match or not is_spelled)
        if stat and stat.flaw and not found.is_hidden:
            yield Found(location, None, found.name, searched=True, flaw=stat.flaw)
        elif stat is None or not stat.is_folder:
            if () in rests or any(len(rest) == 1 and _fits(location.name, rest[0]) for rest in rests):
                yield found
        elif is_closed or (is_match and location.name.lower().endswith(".zarr")):
            yield found
        elif (address := location.address) in above:
            yield Found(location, Stat(False, special="a link to a folder above it"), found.name, searched=True)
        elif not (self.leave_out and address == self.leave_out.address):
            yield from self.below(location, f"{found.name}/", inner, above)


def _entries(folder: Location, children: dict[str, Stat]) -> dict[str, Stat | None]:
    """Drop nirflow's own notes, and add what should be there: an export's parts, and stores being replaced."""
    entries: dict[str, Stat | None] = dict(children)
    try:
        if part_list.DONE in children and (listed := part_list.read_list(folder)):
            del entries[part_list.DONE]
            entries = dict.fromkeys(listed) | entries
    except DamageError as error:
        entries[part_list.DONE] = Stat(False, flaw=error.cause)
    for name in (name for name, stat in children.items() if stat.is_folder):
        if name.endswith(NEW):
            entries.setdefault(name.removesuffix(NEW), None)
        store = name.removesuffix(OLD)
        is_replaced = name != store and (store in children or store + NEW in children)
        if name == LEDGER or name.endswith(NEW) or is_replaced or fnmatch.fnmatchcase(name, ".*.nirflow-draft"):
            del entries[name]
    return entries


def _files_inside_document(folder: Location, prefix: str, rests: _Remainders) -> Iterator[Found]:
    """Return the files that a pattern matches inside a store or a model, other than a store's own."""
    for key, stat in folder.volume.files(folder.path).items():
        inner = rests
        for name in key.split("/"):
            inner = _remaining_patterns(inner, name)
        if () in inner and not (is_object(key) or is_temporary(key)):
            yield Found(folder / key, (folder / key).stat() or stat, prefix + key, searched=True)


def _remaining_patterns(rests: _Remainders, name: str) -> _Remainders:
    """Return what remains to be matched below a name. All that lies below a match is taken."""
    if () in rests:
        return _ALL
    return _with_skips({rest if rest[0] == "**" else rest[1:] for rest in rests if _fits(name, rest[0])})


def _with_skips(rests: set[tuple[str, ...]]) -> _Remainders:
    """Add the ways in which `**` stands for no folder at all."""
    return frozenset(rests | {tuple(itertools.dropwhile("**".__eq__, rest)) for rest in rests})


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _is_document(folder: Location, joins_parts: bool) -> bool:
    if joins_parts and part_list.is_export(folder):
        return True
    return any(format.matches_folder(folder) for format in registry.installed().values())


def _literal(pattern: Location) -> str:
    """Return the part before the first wildcard. A folder that really has brackets in its name is no wildcard."""
    names = pattern.path.split("/")
    for depth, name in enumerate(names):
        if glob.has_magic(name) and not pattern.volume.stat("/".join(names[: depth + 1])):
            return "/".join(names[:depth])
    return pattern.path
