"""One frame's codes and metadata as bytes: a length, a description in JSON, and then each array's bytes."""

import json
import math
import struct
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.model.document import mapped, to_model_value
from nirflow.storage.store import tree_json


def pack(data: Any, metadata: list[Any]) -> bytes:
    is_bytes = isinstance(data, bytes | bytearray | memoryview)
    describer = tree_json.Describer()
    described = describer.describe(
        to_model_value([np.frombuffer(data, np.uint8) if is_bytes else data, metadata]), (), ""
    )
    arrays = [(values := placed.array.read(), *_compact(values)) for placed in describer.placed]
    listed = [[dtypes.to_json(values.dtype), values.shape, count] for values, count, _ in arrays]
    header = json.dumps([is_bytes, described, listed], separators=(",", ":")).encode()
    return b"".join([struct.pack("<I", len(header)), header, *(body for _, _, body in arrays)])


def unpack(blob: Any) -> tuple[Any, list[Any]]:
    view = memoryview(blob)
    at = 4 + struct.unpack_from("<I", view)[0]
    is_bytes, described, listed = json.loads(bytes(view[4:at]))
    arrays: list[Array] = []
    for named, shape, count in listed:
        dtype, size = dtypes.from_json(named), math.prod(shape)
        limits.check(size * dtype.itemsize, 8 * dtype.itemsize * len(view), "the size of an array among the codes")
        items = np.zeros((size, dtype.itemsize), np.uint8)
        mask = None if count is None else np.frombuffer(view[at : (at := at + -(-size // 8))], np.uint8)
        planes = np.frombuffer(view[at : (at := at + (size if count is None else count) * dtype.itemsize)], np.uint8)
        kept = np.s_[:] if mask is None else np.flatnonzero(np.unpackbits(mask, count=size).view(bool))
        for number, plane in enumerate(planes.reshape(dtype.itemsize, -1)):
            items[kept, number] = plane
        arrays.append(InMemory(items.reshape(-1).view(dtype).reshape(shape)))
    data, metadata = mapped(tree_json.restore(described, arrays), lambda _, array: array.read())
    return data.tobytes() if is_bytes else data, metadata


def _compact(values: Values) -> tuple[int | None, bytes]:
    """Byte planes, which compress far better. A mostly zero array is a bit mask and the rest of its items."""
    flat, count, mask = values.reshape(-1), None, b""
    if flat.itemsize in (2, 4, 8) and 2 * np.count_nonzero(used := flat.view(f"u{flat.itemsize}") != 0) < flat.size:
        flat, mask = flat[used], np.packbits(used).tobytes()
        count = flat.size
    return count, mask + flat.view(np.uint8).reshape(-1, flat.itemsize).T.tobytes()
