"""This module parses and writes the header of one `.npy` array, and opens its values where they lie."""

import io
import math
import struct
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.arrays.transposed import transpose
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.numpy.numpy_read import HEADER_ERRORS, LONGEST_HEADER, PICKLED

MAGIC = b"\x93NUMPY"
_FIRST_READ = 512
_SPARE_DIGITS = 21  # digits that the first length may grow to


class PickledError(DataError):
    """The values are Python objects."""


def open_array(source: Source) -> tuple[Array, int]:
    """Return the array at the start of `source`, and how many bytes follow it. Only its header is read."""
    shape, is_fortran, dtype, offset = _parse(source)
    if dtype.hasobject:
        raise PickledError(f"it holds {PICKLED}; save it as an array of numbers")
    declared, found = math.prod(shape) * dtype.itemsize, source.stat.size - offset
    if found < declared:
        raise DataError(f"it is truncated: {dtype} of shape {shape} takes {declared:,} bytes, but {found:,} are there")
    if not declared:
        limits.check(math.prod(filter(None, shape)) * max(1, dtype.itemsize), limits.DECLARED_BYTES, "its shape")
        array: Array = InMemory(np.ndarray(shape, dtype))
    elif is_fortran:
        array = transpose(Contiguous(source, offset, shape[::-1], dtype), range(len(shape))[::-1])
    else:
        array = Contiguous(source, offset, shape, dtype)
    return array, found - declared


def header_of(array: Array, name: str) -> bytes:
    """Return the bytes that stand before the array's values in row-major order."""
    if array.dtype.isbuiltin == 2:
        raise DataError(f"NumPy's files cannot hold {name}, which is {array.dtype}; widen it with the stage cast")
    descr = np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(array.dtype))
    text = ascii({"descr": descr, "fortran_order": False, "shape": tuple(map(int, array.shape))}).encode()
    # Spelt and padded as by NumPy, so that an array which goes back to its file gives the same bytes.
    text = text[:-1] + b", }" + b" " * (_SPARE_DIGITS - len(str(array.shape[0])) if array.shape else 0)
    text += b" " * (64 - (len(text) + 11) % 64) + b"\n"
    limits.check(len(text), LONGEST_HEADER - 1, f"the length of the header of {name}")
    return MAGIC + struct.pack("<BBH", 1, 0, len(text)) + text


def _parse(source: Source) -> tuple[Shape, bool, np.dtype[Any], int]:
    """Return the shape, whether the order is Fortran's, the dtype, and where the values start."""
    head = source.read(0, _FIRST_READ)
    if not head.startswith(MAGIC) or len(head) < 12:
        raise DataError("it is truncated or damaged: it does not start with a whole .npy header")
    if (version := head[6]) not in (1, 2, 3):
        raise DataError(f"it has version {version} of the .npy format; expected 1, 2 or 3")
    start = 10 if version == 1 else 12
    stop = start + int.from_bytes(head[8:start], "little")
    limits.check(stop - start, LONGEST_HEADER, "the length of its header")
    text = head[start:stop] if stop <= len(head) else source.read(start, stop)
    if len(text) < stop - start:
        raise DataError("it is truncated: it ends within its header")
    try:
        if version == 3:  # differs from 2 only in its encoding, and NumPy has no public reader for it
            text = text.decode().encode("ascii", "backslashreplace")
        stream = io.BytesIO(struct.pack("<I", len(text)) + text)
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream, max_header_size=len(text))
    except HEADER_ERRORS as error:
        raise DataError(f"its header is damaged: {' '.join(str(error).split())[:100]}") from None
    if min(shape, default=0) < 0 or len(shape) > 32 or dtype.subdtype:
        raise DataError(f"its header is damaged: it declares {dtype} of shape {shape}")
    return tuple(map(int, shape)), is_fortran, dtype, stop
