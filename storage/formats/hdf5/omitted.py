"""What a format leaves behind of an HDF5 file, in a few phrases."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from nirflow.storage.formats.hdf5.layout import Tree, child

_NAMED = 40


def untaken(file: Tree, taken: Collection[str], understood: Collection[str] = ()) -> list[str]:
    """`taken` are paths, each with all below it. `understood` names attributes that only describe the layout."""
    taken = set(taken)
    entered = {"/"} | {above for path in taken for above in _lineage(path)}

    def beside(group: dict[str, Any], path: str) -> Iterator[str]:
        for name, item in group.items():
            if (where := child(path, name)) not in entered:
                yield where
            elif where not in taken and isinstance(item, dict):
                yield from beside(item, where)

    members = dict.fromkeys(beside(file.root, "/"))
    attributes = [(path, name) for path, named in file.attributes.items() for name in named]
    for what, _ in file.unreadable:
        if not what.startswith("/"):
            name, _, path = what.removeprefix("attribute ").partition(" of /")
            attributes.append((f"/{path}", name))
        elif what not in taken and members.keys().isdisjoint(_lineage(what)):
            members[what] = None
    owners = (path for path, name in attributes if name not in understood and members.keys().isdisjoint(_lineage(path)))
    front = [] if file.user_block is None else ["the user block"]
    return listed(members) + listed(dict.fromkeys(owners), "the attributes of ") + front + _appended(file)


def list_unsupported(file: Tree) -> list[str]:
    """Lists what even a format that takes all of a file has to leave, with the reasons."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in file.unreadable:
        by_reason.setdefault(reason, []).append(path)
    phrases = [f"{phrase} ({reason})" for reason, paths in by_reason.items() for phrase in listed(paths)]
    return phrases + _appended(file)


def _appended(file: Tree) -> list[str]:
    return [f"the {file.appended:,} bytes after the HDF5 data"] if file.appended else []


def listed(names: Iterable[str], prefix: str = "") -> list[str]:
    """One phrase, or none if there are no names."""
    names = list(names)
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return [prefix + ", ".join(names[:_NAMED]) + more] if names else []


def _lineage(path: str) -> Iterator[str]:
    return itertools.accumulate(f"/{name}" for name in path.split("/")[1:])
