"""This module parses Bittensor's tensor: a dtype, a shape, and base64 of a msgpack map that ends in the values.

Only the map's head goes through msgpack, so nothing is ever unpickled and the values need not be held.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import pybase64

from nirflow.storage.arrays.regions import Shape
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tensors import sets

DTYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
TORCH = "torch."

_HEAD = 1024  # characters of a buffer that hold the head of any valid map
_LENGTHS = {0xC4: 1, 0xC5: 2, 0xC6: 4}  # msgpack's marks for binary data, and how many bytes give its length

ReadText = Callable[[int, int], Any]
"""It returns a buffer's characters from a start to a stop."""


@dataclass(frozen=True)
class Envelope:
    dtype: np.dtype[Any]
    shape: Shape
    is_torch: bool = False
    """If true, the dtype is spelled as `torch.float32`."""
    is_scalar: bool = False
    """If true, it is packed as a NumPy scalar, and not as an array with no axes."""

    def fields(self) -> dict[str, Any]:
        """Return the fields beside the buffer. Bittensor takes no empty shape."""
        return {"dtype": TORCH * self.is_torch + self.dtype.name, "shape": list(self.shape) or [0]}

    def json_around_buffer(self) -> tuple[str, str]:
        """Return the JSON before and after the buffer's characters, as Bittensor writes it."""
        return '{"buffer":"', '",' + json.dumps(self.fields(), separators=(",", ":"))[1:]

    def head(self, nbytes: int) -> bytes:
        """Return what comes before the values in the buffer."""
        mark = next((mark for mark, width in _LENGTHS.items() if nbytes < 256**width), None)
        if mark is None:
            raise DataError(f"a Bittensor tensor holds under 4 GiB, found {nbytes:,} bytes")
        form = {} if self.is_scalar else {b"kind": b"", b"shape": self.shape}
        packed: bytes = msgpack.packb({b"nd": not self.is_scalar, b"type": self.dtype.str, **form, b"data": None})
        return packed[:-1] + bytes([mark]) + nbytes.to_bytes(_LENGTHS[mark], "big")


def parse_envelope(name: str, text: ReadText, length: int, dtype: Any, shape: Any) -> tuple[Envelope, int]:
    """Return what a buffer of `length` characters holds, and at which byte the values start. Read only its ends."""
    if not isinstance(dtype, str) or dtype.removeprefix(TORCH) not in DTYPES:
        raise DataError(f"{name} has the dtype {dtype!r:.40}; expected one of {', '.join(DTYPES)}, or it after {TORCH}")
    if length % 4 or not length:
        raise DataError(f"the buffer of {name} is not base64: it has {length:,} characters")
    total = length // 4 * 3 - 3 + len(_decode(text(length - 4, length), name))
    members, start, nbytes = _parse_head(_decode(text(0, min(length, _HEAD)), name), name)
    expected = np.dtype(dtype.removeprefix(TORCH))
    if members.get(b"type") != expected.str or members.get(b"kind"):
        raise DataError(f"{name} is declared as {dtype}, but its buffer holds {members.get(b'type')!r:.40}")
    is_scalar = members.get(b"nd") is False
    inner = () if is_scalar else sets.declared_shape(members.get(b"shape"), name)
    envelope = Envelope(expected, inner, dtype.startswith(TORCH), is_scalar)
    if (outer := sets.declared_shape(shape, name)) != inner and (outer != (0,) or (inner and all(inner))):
        raise DataError(f"{name} is declared with the shape {outer}, but its buffer holds {inner}")
    sets.check_size(name, inner, expected, nbytes)
    sets.check_size(name, inner, expected, total - start)
    return envelope, start


def _parse_head(head: bytes, name: str) -> tuple[dict[Any, Any], int, int]:
    """Return the map up to its data, where that starts, and the length that it claims."""
    unpacker, members = msgpack.Unpacker(max_buffer_size=_HEAD), dict[Any, Any]()
    unpacker.feed(head)
    try:
        for _ in range(unpacker.read_map_header()):
            if (key := unpacker.unpack()) == b"data":
                break
            members[key] = unpacker.unpack()
        if members.get(b"kind") == b"O" or "O" in str(members.get(b"type")):
            raise DataError(f"{name} is a pickled array of Python objects, and loading one would run its code")
        start = unpacker.tell() + 1 + _LENGTHS[head[unpacker.tell()]]
    except (ValueError, TypeError, LookupError, msgpack.UnpackException):
        raise DataError(f"the buffer of {name} is not a NumPy array packed by msgpack") from None
    return members, start, int.from_bytes(head[unpacker.tell() + 1 : start], "big")


def _decode(text: Any, name: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        raise DataError(f"the buffer of {name} is not base64") from None


def decode_span(text: ReadText, start: int, stop: int, name: str) -> memoryview:
    """Decode a buffer's bytes from `start` to `stop`."""
    data = memoryview(_decode(text(start // 3 * 4, -(-stop // 3) * 4), name))[start % 3 :][: stop - start]
    if len(data) != stop - start:
        raise DataError(f"the buffer of {name} is not base64: it has padding before its end")
    return data
