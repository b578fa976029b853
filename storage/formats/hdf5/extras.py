"""This module keeps what an HDF5 file holds beyond its format's model, so that nothing in it is dropped.

A format says what it would write for a document. Whatever else the file has goes into the document's
`extras`: further `members` and `attributes` by path, the `order` of groups that would differ,
`fill_values`, PyTables' `chunking` and the `user_block`. What cannot be carried is listed.
"""

from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage.arrays.base import Array
from nirflow.storage.formats.hdf5.layout import Hdf5Contents, child
from nirflow.storage.model.document import Document

USER_BLOCK = "user_block"
EXTRA_KEYS = ("members", "attributes", "order", "fill_values", "chunking", USER_BLOCK)


def collect_extras(found: Hdf5Contents, modelled: Hdf5Contents) -> dict[str, Any]:
    """Return what the file that was `found` has beyond what its format would write."""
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
    attributes = {}
    for path, named in found.attributes.items():
        rest = {name: item for name, item in named.items() if name not in modelled.attributes.get(path, {})}
        if rest and path not in found.rows:
            attributes[path] = rest
    parts: dict[str, Any] = {"members": members, "attributes": attributes, "order": order}
    parts |= {"fill_values": found.fill_values, "chunking": found.chunking}
    extras = {name: part for name, part in parts.items() if part}
    return extras if found.user_block is None else extras | {USER_BLOCK: found.user_block}


def restore_extras(modelled: Hdf5Contents, extras: dict[str, Any]) -> Hdf5Contents:
    """Add `extras` to a tree, wherever the object that they belong to is still in it."""
    further: dict[str, dict[str, Any]] = {}
    for path, item in extras.get("members", {}).items():
        parent, _, name = path.rpartition("/")
        further.setdefault(parent or "/", {})[name] = item
    attributes, fill_values, chunking = {}, {}, {}

    def rebuild(path: str, item: Any) -> Any:
        own = modelled.attributes.get(path, {})
        if named := own | extras.get("attributes", {}).get(path, {}) | own:
            attributes[path] = named
        fill = extras.get("fill_values", {}).get(path)
        has_dtype = isinstance(item, Array | np.generic)
        if has_dtype and isinstance(fill, Array) and (fill.shape, fill.dtype) == ((1,), item.dtype):
            fill_values[path] = fill
        if (shapes := extras.get("chunking", {}).get(path)) and _chunking_fits(item, *shapes):
            chunking[path] = shapes
        if not isinstance(item, dict):
            return item
        group = item | further.get(path, {}) | item
        group = {name: group[name] for name in extras.get("order", {}).get(path, ()) if name in group} | group
        return {name: rebuild(child(path, name), member) for name, member in group.items()}

    root = rebuild("/", modelled.root)
    return Hdf5Contents(root, attributes, fill_values=fill_values, chunking=chunking, user_block=extras.get(USER_BLOCK))


def _chunking_fits(item: Any, chunk: list[int], largest: list[int]) -> bool:
    """Tell whether the chunking still fits the array, to which a stage may have given another shape."""
    if not isinstance(item, Array) or not item.ndim == len(chunk) == len(largest):
        return False
    return all(most == -1 or size <= most for size, most in zip(item.shape, largest))


def fit_extras(document: Document, modelled: Hdf5Contents, own: dict[str, Any] | None = None) -> Document:
    """Return the document with the extras that its file will have, and list the others as left out.

    `own` are those that the format has put into `modelled` itself.
    """
    own = own or {}
    kept = collect_extras(restore_extras(modelled, document.extras), modelled)
    lost = [f"the source's {key} metadata" for key in document.extras if key not in (*EXTRA_KEYS, *own)]
    lost += [path for path in document.extras.get("members", {}) if path not in kept.get("members", {})]
    for path, named in document.extras.get("attributes", {}).items():
        kept_names = kept.get("attributes", {}).get(path, {})
        lost += [f"attribute {name} of {path}" for name in named if name not in kept_names]
    return evolve(document, extras=own | kept, left_out=[*document.left_out, *lost])
