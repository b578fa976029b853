"""This module flattens any document into a set of named arrays, and has what the formats for such sets share."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import DTypeLike

from nirflow.storage import limits
from nirflow.storage.arrays.base import SLAB, Array, InMemory, Values, is_numeric, view_of
from nirflow.storage.arrays.frames import frames_of, frames_per_read, read_frames
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.errors import DataError
from nirflow.storage.model.document import ORDER, Document, Kind, Path, show_path

KINDS: tuple[Kind, ...] = ("tensors", "graph", "model")
"""The arrays of these kinds make sense without the rest. A recording's do not: they would lose their time axis."""
FORMATS = ("safetensors", "bittensor", "openfl")
"""These formats hold nothing but a tensor set."""
_AXES = 32


def tensor_set(document: Document, format: str) -> Document:
    """Name each array by its path. Of the extras, only those under the name of the `format` stay."""
    tree: dict[str, Array] = {}
    others, nested = [], False
    for path, value in _members(document.tree, (), document.kind == "tensors"):
        if not isinstance(value, Array) or value.is_text or not (is_numeric(value.dtype) or document.kind == "tensors"):
            others.append(show_path(path))
        elif (name := show_path(path)) in tree:
            raise DataError(f"two arrays would both be named {name!r} in a tensor set; rename one")
        elif any("\ud800" <= char <= "\udfff" for char in name):
            raise DataError(f"{format} cannot hold the name {name!r}, which is not valid Unicode")
        else:
            tree[name] = value
            nested |= path != (name,)
    if document.kind == "tensors":
        lost = [*others, "the nesting and the types of keys, which the names now spell out"] if nested else others
        lost += [f"the source's {key} metadata" for key in document.extras if key not in (format, ORDER)]
    else:
        lost = [f"all of the {document.kind} but its arrays of numbers"]
    extras = {format: document.extras[format]} if format in document.extras else {}
    return evolve(document, kind="tensors", tree=tree, extras=extras, left_out=document.left_out + lost)


def _members(value: Any, path: Path, numbers: bool) -> Iterator[tuple[Path, Any]]:
    """Yield the leaves. With `numbers`, plain numbers and lists of them count as arrays, and else as settings."""
    if isinstance(value, np.generic) or (numbers and _is_numbers(value)):
        try:
            values = np.asarray(value)
        except ValueError:
            raise DataError(f"{show_path(path)} is a list whose rows differ in length") from None
        yield path, InMemory(values) if is_numeric(values.dtype) else value
    elif isinstance(value, dict | list | tuple) and (value or not path):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(item, (*path, key), numbers)
    else:
        yield path, value


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | complex)


def with_dtypes(document: Document, format: str, holds: Callable[[np.dtype[Any]], bool]) -> Document:
    """Return a tensor set in little-endian order, and refuse a dtype that the `format` lacks."""
    tree, swapped = dict(document.tree), []
    for name, array in document.tree.items():
        if array.dtype.byteorder == ">":
            tree[name] = CastBySlab(array, array.dtype.newbyteorder("<"))
            swapped.append(f"the byte order of {name}")
        if not holds(tree[name].dtype):
            remedy = f"; convert it, as with the stage cast:dtype=float32,on={name}" if is_real(array.dtype) else ""
            raise DataError(f"{format} cannot hold {name}, which is {array.dtype}{remedy}")
    return evolve(document, tree=tree, left_out=document.left_out + swapped)


def is_real(dtype: np.dtype[Any]) -> bool:
    return is_numeric(dtype) and dtype.kind != "c"


class CastBySlab(Array):
    """This has another array's values in another dtype."""

    def __init__(self, inner: Array, dtype: DTypeLike) -> None:
        super().__init__(inner.shape, dtype, inner.block, inner.min_read_bytes + 2 * SLAB)
        self.inner = inner

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.inner.slabs(region):
            view_of(out, within)[...] = self.inner.read(box)


def declared_shape(shape: Any, name: str) -> Shape:
    """Return the shape that a file gives for a tensor, and refuse what is no shape."""
    if not isinstance(shape, list) or len(shape) > _AXES or not all(type(n) is int and n >= 0 for n in shape):
        raise DataError(f"{name} has the shape {shape!r:.60}; expected up to {_AXES} whole numbers of zero or more")
    if math.prod(filter(None, shape)) > limits.DECLARED_BYTES:
        raise DataError(f"{name} has the shape {shape!r:.60}, which is larger than any file")
    return tuple(shape)


def check_size(name: str, shape: Shape, dtype: np.dtype[Any], nbytes: int) -> None:
    if (needed := math.prod(shape) * dtype.itemsize) != nbytes:
        raise DataError(f"{name} is declared as {dtype} {shape}, which takes {needed:,} bytes, but it has {nbytes:,}")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse two members with one name, of which `json.loads` would keep only the last."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise DataError(f"the name {key!r:.80} occurs twice")
        members[key] = value
    return members


def flat_frames(array: Array) -> Iterator[Values]:
    """Yield all values in row-major order, a frame at a time."""
    count = len(frames_of(array.shape))
    step = frames_per_read(array, 32 * limits.MIB)
    for start in range(0, count, step):
        yield from (values.reshape(-1) for _, _, values in read_frames(array, range(start, min(start + step, count))))
