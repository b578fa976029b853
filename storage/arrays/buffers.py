"""This module lends out block-sized buffers, because touching fresh memory is several times slower."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.limits import MIB

_free: list[Values] = []


@contextmanager
def borrowed(shape: Shape, dtype: np.dtype[Any]) -> Iterator[Values]:
    """Lend an array with arbitrary content, of which nothing may be kept afterwards."""
    nbytes, buffer = math.prod(shape) * dtype.itemsize, None
    if nbytes < MIB or dtype.kind not in "biufc":
        yield np.zeros(shape, dtype)
        return
    with suppress(IndexError):
        buffer = _free.pop()
    if buffer is None or not nbytes <= buffer.size <= 4 * nbytes:
        buffer = np.empty(nbytes, np.uint8)
    yield buffer[:nbytes].view(dtype).reshape(shape)
    _free.append(buffer)


def release() -> None:
    _free.clear()
