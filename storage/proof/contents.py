"""This module lists the contents of an HDF5 or NumPy file, as its own library finds them and as a draft has them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.files.source import Source
from nirflow.storage.formats.hdf5 import sandbox
from nirflow.storage.formats.hdf5.chunked import Hdf5Array
from nirflow.storage.formats.hdf5.layout import FLAG, MOST_TEXT, Hdf5Contents, child
from nirflow.storage.formats.hdf5.values import text_as_bytes
from nirflow.storage.proof.listing import Listing
from nirflow.storage.writing import Draft

_USER_BLOCK = "the user block"


@dataclass
class Contents:
    """Each key is a phrase that names a thing in the file, such as "/v" or "the attribute unit of /v"."""

    library: str
    arrays: dict[str, Array] = field(default_factory=dict)
    groups: dict[str, list[str]] = field(default_factory=dict)
    """This has the names in each group, in order."""
    others: list[str] = field(default_factory=list)
    """These are neither arrays nor groups, and so cannot be in a copy."""


def list_draft(draft: Draft) -> Contents | None:
    """Return what the file would hold, or None if it is of a format that has no such library."""
    from nirflow.storage.formats.numpy.write import NpyDraft

    if isinstance(draft, NpyDraft):
        return Contents("NumPy", {_member_key(name): output.array for name, output in zip(draft.names, draft.outputs)})
    tree = getattr(draft, "tree", None)
    return _of_tree(tree) if isinstance(tree, Hdf5Contents) else None


def list_file(source: Source, library: str) -> Contents:
    """Return what `library` finds in the file. Large arrays are read by it on demand."""
    if library == "h5py":
        return _list_with_h5py(source)
    from nirflow.storage.formats.numpy.numpy_read import inventory

    found = inventory(source)
    return Contents(library, {_member_key(name): array for name, array in found.arrays.items()}, others=found.others)


def _of_tree(tree: Hdf5Contents) -> Contents:
    contents = Contents("h5py")
    waiting: list[tuple[str, Any]] = [("/", tree.root)]
    while waiting:
        path, item = waiting.pop()
        if isinstance(item, dict):
            contents.groups[path] = list(item)
            waiting += [(child(path, name), member) for name, member in item.items()]
        else:
            contents.arrays[path] = _as_written(item)
        for name, value in tree.attributes.get(path, {}).items():
            ((form, array),) = value.items() if isinstance(value, dict) else [("", value)]
            array = InMemory(np.array(array, np.uint8)) if form == FLAG else _as_written(array)
            contents.arrays[_attribute_key(path, name, form)] = array
    contents.arrays |= {_fill_value_key(path): fill for path, fill in tree.fill_values.items()}
    contents.arrays |= _chunking_arrays(tree.chunking)
    if tree.user_block is not None:
        contents.arrays[_USER_BLOCK] = tree.user_block
    return contents


def _as_written(array: Array) -> Array:
    return InMemory(text_as_bytes(array)) if array.is_text else array


def _list_with_h5py(source: Source) -> Contents:
    with source.checking_unchanged():
        operation = "nirflow.storage.proof.h5py_listing:list_file"
        found: Listing = sandbox.call(source, operation, nbytes=min(source.stat.size, MOST_TEXT))
    contents = Contents("h5py", groups=found.groups, others=found.others)
    for path, item in found.datasets.items():
        is_read = isinstance(item, np.ndarray)
        contents.arrays[path] = InMemory(item) if is_read else Hdf5Array(source, item, None, plain=True)
    contents.arrays |= {_attribute_key(*key): InMemory(values) for key, values in found.attributes.items()}
    contents.arrays |= {_fill_value_key(path): InMemory(fill) for path, fill in found.fill_values.items()}
    contents.arrays |= _chunking_arrays(found.chunking)
    if found.user_block:
        contents.arrays[_USER_BLOCK] = _FirstBytes(source, found.user_block)
    return contents


class _FirstBytes(Array):
    """This array reads the first bytes of a file."""

    def __init__(self, source: Source, size: int) -> None:
        super().__init__((size,), np.uint8)
        self.source = source

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = np.frombuffer(self.source.read(region[0].start, region[0].stop), np.uint8)


def _attribute_key(path: str, name: str, form: str) -> str:
    return f"the {form} attribute {name} of {path}" if form else f"the attribute {name} of {path}"


def _fill_value_key(path: str) -> str:
    return f"the fill value of {path}"


def _chunking_arrays(by_path: dict[str, list[list[int]]]) -> dict[str, Array]:
    return {f"the chunking of {path}": InMemory(np.array(shapes)) for path, shapes in by_path.items()}


def _member_key(name: str) -> str:
    return name or "the array"
