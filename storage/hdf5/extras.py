"""What an HDF5 file holds beyond its format's model, so that nothing in it is dropped.

A format says what it would write for a document. Whatever else the file has goes into the document's
`extras`: further `members` and `attributes` by path, and the `order` of groups that would differ.
"""

from typing import Any

from nirflow.storage.errors import DataError
from nirflow.storage.hdf5.layout import Tree, child


def beyond(found: Tree, modelled: Tree) -> dict[str, Any]:
    if found.unreadable:
        path, what = found.unreadable[0]
        raise DataError(f"{path} is {what}, which nirflow cannot carry")
    members: dict[str, Any] = {}
    order: dict[str, list[str]] = {}

    def compare(path: str, group: dict[str, Any], model: dict[str, Any]) -> None:
        others = [name for name in group if name not in model]
        members.update((child(path, name), group[name]) for name in others)
        if list(group) != [*model, *others]:
            order[path] = list(group)
        for name, item in model.items():
            if isinstance(item, dict) and item is not group[name]:
                compare(child(path, name), group[name], item)

    compare("/", found.root, modelled.root)
    attributes = {
        path: rest
        for path, named in found.attributes.items()
        if (rest := {name: item for name, item in named.items() if name not in modelled.attributes.get(path, {})})
    }
    parts: dict[str, Any] = {"members": members, "attributes": attributes, "order": order}
    return {name: part for name, part in parts.items() if part}


def restored(modelled: Tree, extras: dict[str, Any]) -> Tree:
    """Add `extras` to a tree, wherever the object that they belong to is still in it."""
    further: dict[str, dict[str, Any]] = {}
    for path, item in extras.get("members", {}).items():
        parent, _, name = path.rpartition("/")
        further.setdefault(parent or "/", {})[name] = item
    attributes = {}

    def rebuild(path: str, item: Any) -> Any:
        own = modelled.attributes.get(path, {})
        if named := own | extras.get("attributes", {}).get(path, {}) | own:
            attributes[path] = named
        if not isinstance(item, dict):
            return item
        group = item | further.get(path, {}) | item
        group = {name: group[name] for name in extras.get("order", {}).get(path, ()) if name in group} | group
        return {name: rebuild(child(path, name), member) for name, member in group.items()}

    return Tree(rebuild("/", modelled.root), attributes)
