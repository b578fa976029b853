"""This module packs one frame's codes and metadata as a length, a description in JSON, and each array's bytes."""

import json
import math
import struct
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.model import typed_json
from nirflow.storage.model.document import mapped, to_model_value


def pack(data: Any, metadata: list[Any]) -> bytes:
    """Return one frame's codes, and the metadata of each of its encodings, as one blob."""
    is_bytes = isinstance(data, bytes | bytearray | memoryview)
    arrays: list[Array] = []
    content = to_model_value([np.frombuffer(data, np.uint8) if is_bytes else data, metadata])
    described = typed_json.describe(content, arrays)
    listed, bodies = [], []
    for array in arrays:
        count, body = _compact(array.read())
        listed.append([dtypes.to_json(array.dtype), array.shape, count])
        bodies.append(body)
    header = json.dumps([is_bytes, described, listed], separators=(",", ":")).encode()
    return b"".join([struct.pack("<I", len(header)), header, *bodies])


def unpack(blob: Any) -> tuple[Any, list[Any]]:
    view = memoryview(blob)
    at = 4 + struct.unpack_from("<I", view)[0]
    is_bytes, described, listed = json.loads(bytes(view[4:at]))
    arrays: list[Array] = []
    for named, shape, count in listed:
        dtype, size = dtypes.from_json(named), math.prod(shape)
        limits.check(size * dtype.itemsize, 8 * dtype.itemsize * len(view), "the size of an array among the codes")
        items = np.zeros((size, dtype.itemsize), np.uint8)
        kept: slice | Values = slice(None)
        if count is not None:
            mask = np.frombuffer(view[at : at + -(-size // 8)], np.uint8)
            kept, at = np.flatnonzero(np.unpackbits(mask, count=size).view(bool)), at + len(mask)
        nbytes = (size if count is None else count) * dtype.itemsize
        planes, at = np.frombuffer(view[at : at + nbytes], np.uint8), at + nbytes
        for number, plane in enumerate(planes.reshape(dtype.itemsize, -1)):
            items[kept, number] = plane
        arrays.append(InMemory(items.reshape(-1).view(dtype).reshape(shape)))
    data, metadata = mapped(typed_json.restore(described, arrays, {}), lambda _, array: array.read())
    return data.tobytes() if is_bytes else data, metadata


def _compact(values: Values) -> tuple[int | None, bytes]:
    """Return byte planes, which compress far better. Of a mostly zero array, give a bit mask and the other items."""
    flat, count, mask = values.reshape(-1), None, b""
    if flat.itemsize in (2, 4, 8) and 2 * np.count_nonzero(used := flat.view(f"u{flat.itemsize}") != 0) < flat.size:
        flat, mask = flat[used], np.packbits(used).tobytes()
        count = flat.size
    return count, mask + flat.view(np.uint8).reshape(-1, flat.itemsize).T.tobytes()
