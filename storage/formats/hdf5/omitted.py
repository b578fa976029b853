"""This module says in a few phrases what a format leaves behind of an HDF5 file."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from nirflow.storage.formats.hdf5.layout import Hdf5Contents, child

_MOST_NAMES = 40


def list_untaken(file: Hdf5Contents, taken: Collection[str], understood: Collection[str] = ()) -> list[str]:
    """List what a format leaves that takes only the paths in `taken`, each with all below it.

    `understood` names attributes that only describe the layout.
    """
    taken = set(taken)
    entered = {"/"} | {above for path in taken for above in _path_and_parents(path)}

    def unentered(group: dict[str, Any], path: str) -> Iterator[str]:
        for name, item in group.items():
            if (where := child(path, name)) not in entered:
                yield where
            elif where not in taken and isinstance(item, dict):
                yield from unentered(item, where)

    members = dict.fromkeys(unentered(file.root, "/"))
    attributes = [(path, name) for path, named in file.attributes.items() for name in named]
    for what, _ in file.unreadable:
        if not what.startswith("/"):
            name, _, path = what.removeprefix("attribute ").partition(" of /")
            attributes.append((f"/{path}", name))
        elif what not in taken and members.keys().isdisjoint(_path_and_parents(what)):
            members[what] = None
    owners: dict[str, None] = {}
    for path, name in attributes:
        if name not in understood and members.keys().isdisjoint(_path_and_parents(path)):
            owners[path] = None
    user_block = [] if file.user_block is None else ["the user block"]
    return _phrase(members) + _phrase(owners, "the attributes of ") + user_block + _appended(file)


def list_unsupported(file: Hdf5Contents) -> list[str]:
    """List what even a format that takes all of a file has to leave, with the reasons."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in file.unreadable:
        by_reason.setdefault(reason, []).append(path)
    phrases = [f"{phrase} ({reason})" for reason, paths in by_reason.items() for phrase in _phrase(paths)]
    return phrases + _appended(file)


def _appended(file: Hdf5Contents) -> list[str]:
    return [f"the {file.appended:,} bytes after the HDF5 data"] if file.appended else []


def _phrase(names: Iterable[str], prefix: str = "") -> list[str]:
    """Join the names into one phrase, or return no phrase if there are none."""
    names = list(names)
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return [prefix + ", ".join(names[:_MOST_NAMES]) + more] if names else []


def _path_and_parents(path: str) -> Iterator[str]:
    return itertools.accumulate(f"/{name}" for name in path.split("/")[1:])
