"""This module turns the model's values into those of HDF5. What HDF5 cannot hold is refused by name, not changed."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.hdf5.layout import EMPTY, FLAG, MOST_TEXT, Hdf5Contents, child, encode_text


def to_storable(tree: Hdf5Contents) -> Hdf5Contents:
    """Return the tree with nothing but dicts and `Array`s in it."""
    attributes = {
        path: {name: _attribute(item, f"attribute {name} of {path}") for name, item in named.items()}
        for path, named in tree.attributes.items()
    }
    checked = replace(tree, root=_group(tree.root, "/"), attributes=attributes, user_block=_user_block(tree.user_block))
    _check_readable(checked)
    return checked


def text_as_bytes(array: Array) -> Values:
    """Read text as h5py takes it: as bytes, with a dtype that says whether they are UTF-8."""
    values = array.read()
    metadata: dict[str, Any] = dict(array.dtype.metadata or {})
    is_str = isinstance(values.flat[0], str) if values.size else metadata.get("vlen") is not bytes
    items = [encode_text(item) if is_str else item for item in values.flat]
    return np.array(items, np.dtype(object, metadata={"vlen": str if is_str else bytes})).reshape(values.shape)


def _attribute(value: Any, what: str) -> Any:
    if isinstance(value, dict) and (isinstance(value.get(EMPTY), Array) or value.get(FLAG) in range(256)):
        return {EMPTY: _array(value[EMPTY], what)} if EMPTY in value else value
    return _array(value, what)


def _check_readable(tree: Hdf5Contents) -> None:
    """Refuse a file that would be over the limits of reading."""
    arrays = [item for named in tree.attributes.values() for item in named.values() if isinstance(item, Array)]
    objects, held = len(arrays), sum(map(_bytes_in, arrays))
    waiting = [(tree.root, 0)]
    while waiting:
        group, depth = waiting.pop()
        limits.check(depth, limits.DEPTH, "nesting in the HDF5 file")
        objects += len(group)
        held += sum(_bytes_in(item) for item in group.values() if isinstance(item, Array) and item.is_text)
        waiting += [(item, depth + 1) for item in group.values() if isinstance(item, dict)]
    limits.check(objects, limits.OBJECTS, "groups, datasets and attributes in the HDF5 file")
    limits.check(held, MOST_TEXT, "bytes of text and attributes in the HDF5 file")


def _bytes_in(array: Array) -> int:
    items = array.read().flat if array.is_text else ()
    return array.nbytes + sum(len(item.encode(errors="replace") if isinstance(item, str) else item) for item in items)


def _user_block(block: Any) -> Array | None:
    if block is None:
        return None
    is_bytes = isinstance(block, Array) and block.ndim == 1 and block.dtype == np.uint8
    if not is_bytes or block.size < 512 or block.size.bit_count() != 1:
        raise _cannot_hold("a user block other than 512, 1024, 2048 or more values of uint8, a power of two")
    return cast("Array", block)


def _group(group: dict[Any, Any], path: str) -> dict[str, Any]:
    members = {}
    for name, item in group.items():
        if not isinstance(name, str) or name in ("", ".") or "/" in name or "\0" in name:
            raise _cannot_hold(f"the name {name!r} in {path}")
        where = child(path, name)
        members[name] = _group(item, where) if isinstance(item, dict) else _array(item, where)
    return members


def _array(value: Any, path: str) -> Array:
    array = value if isinstance(value, Array) else InMemory(_to_numpy(value, path))
    dtype = array.dtype
    if array.is_text:
        if any(("\0" if isinstance(item, str) else b"\0") in item for item in array.read().flat):
            raise _cannot_hold(f"{path}, text with a NUL in it")
    elif not _is_storable(dtype):
        raise _cannot_hold(f"{path}, of dtype {dtype}")
    return array


def _is_storable(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_is_storable(dtype[name].base) for name in dtype.names)
    return (dtype.kind in "biufcSMm" or dtype.type is np.void) and dtype.itemsize > 0 and dtype.isbuiltin != 2


def _to_numpy(value: Any, path: str) -> Any:
    if isinstance(value, np.generic) and not isinstance(value, np.str_):
        return np.asarray(value)
    types = set(_types_in(value))
    try:
        if types in ({str}, {bytes}):
            items = np.array(value, object)
            if all(isinstance(item, str | bytes) for item in items.flat):
                return items
        elif len(types) <= 1 and types <= {bool, int, float, complex}:
            numbers = np.asarray(value)
            if numbers.dtype.kind != "O" and (types != {int} or numbers.dtype.kind in "iu"):
                return numbers
    except ValueError:  # rows of different lengths
        pass
    raise _cannot_hold(f"{path}, which is {repr(value)[:60]}")


def _types_in(value: Any) -> list[type]:
    if isinstance(value, list | tuple):
        return [kind for item in value for kind in _types_in(item)]
    return [type(value.item() if isinstance(value, np.generic) else value)]


def _cannot_hold(what: str) -> DataError:
    return DataError(f"HDF5 cannot hold {what}; a Zarr target can")
