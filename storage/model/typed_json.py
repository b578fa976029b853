"""This module writes nested values as strict JSON that keeps every type, and reads them back.

What JSON has no type for becomes an object with one key, its tag. An array of numbers is given by its place in a list.
"""

import base64
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.model.document import Subrecording

Restore = Callable[[Any], Any]
TagReaders = Mapping[str, Callable[[Any, Restore], Any]]
"""For each further tag, a function takes the tag's body and a way to restore the values in that."""


def describe(value: Any, arrays: list[Array]) -> Any:
    """Return `value` as JSON, and append its arrays to `arrays`."""
    if isinstance(value, dict):
        pairs = [[describe(name, arrays), describe(item, arrays)] for name, item in value.items()]
        return {"subrecording" if isinstance(value, Subrecording) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [describe(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Array) and not is_inline(value):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    return describe_inline(value)


def is_inline(array: Array) -> bool:
    """Tell whether the JSON itself holds an array, as it does text and items of no size."""
    return array.is_text or not array.dtype.itemsize


def describe_inline(value: Any) -> Any:
    """Return a scalar, or an array that `is_inline`, as JSON."""
    if isinstance(value, Array):
        items = [describe_inline(item) for item in value.read().flat] if value.is_text else []
        return {"text": {"dtype": dtypes.to_json(value.dtype), "shape": list(value.shape), "items": items}}
    if isinstance(value, np.generic):
        held = np.asarray(value)
        return {"numpy": [dtypes.to_json(held.dtype), _base64(held.tobytes())]}
    if isinstance(value, bytes):
        return {"bytes": _base64(value)}
    if isinstance(value, complex):
        return {"complex": [describe_inline(value.real), describe_inline(value.imag)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    if isinstance(value, int) and abs(value) > 2**53:
        return {"int": hex(value)}
    if isinstance(value, str) and not value.isascii() and any("\ud800" <= char <= "\udfff" for char in value):
        return {"str": _base64(value.encode("utf-8", "surrogatepass"))}
    return value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def restore(described: Any, arrays: Sequence[Array], readers: TagReaders, depth: int = 0) -> Any:
    """Return the value that was described. A malformed description raises one of Python's own errors."""
    limits.check(depth, limits.DEPTH + 4, "nesting in the store's description")

    def inner(item: Any) -> Any:
        return restore(item, arrays, readers, depth + 1)

    if isinstance(described, list):
        return [inner(item) for item in described]
    if not isinstance(described, dict):
        return described
    ((tag, body),) = described.items()
    match tag:
        case "dict" | "subrecording":
            return (dict if tag == "dict" else Subrecording)((inner(key), inner(item)) for key, item in body)
        case "tuple":
            return tuple(inner(item) for item in body)
        case "array":
            return arrays[body]
        case "text":
            dtype = dtypes.from_json(body["dtype"])
            items = [inner(item) for item in body["items"]]
            if not dtype.itemsize:
                return InMemory(np.ndarray(body["shape"], dtype))
            if dtype.kind != "O" or not all(isinstance(item, str | bytes) for item in items):
                raise ValueError("not an array of text")
            return InMemory(np.array(items, dtype).reshape(body["shape"]))
        case "numpy":
            return np.frombuffer(base64.b64decode(body[1]), dtypes.from_json(body[0])).copy()[0]
        case "bytes":
            return base64.b64decode(body)
        case "str":
            return base64.b64decode(body).decode("utf-8", "surrogatepass")
        case "complex":
            return complex(*map(inner, body))
        case "float":
            return struct.unpack(">d", bytes.fromhex(body))[0]
        case "int":
            return int(body, 16)
    if tag not in readers:
        raise ValueError(f"unknown tag {tag!r}")
    return readers[tag](body, inner)
