"""This module undoes HDF5's filters on a chunk's bytes, with the codecs that nirflow installs."""

import struct
from collections.abc import Sequence
from typing import Any

import imagecodecs

from nirflow.storage.arrays.base import Values

DEFLATE, SHUFFLE, FLETCHER32, LZF = 1, 2, 3, 32000
NOT_IN_H5PY = BLOSC, LZ4, ZSTD = 32001, 32004, 32015

_COMPRESSORS = (DEFLATE, LZF, *NOT_IN_H5PY)
_BLOSC_SIZES = struct.Struct("<4xI4xI")  # of the data, and of the frame
_LZ4_SIZES = struct.Struct(">QI")  # of the data, and of a block
_LZ4_BLOCK = struct.Struct(">I")  # the stored size of one block


def can_undo(filters: Sequence[int]) -> bool:
    """Tell whether our codecs can undo these filters.

    With shuffle alone, an edge chunk that HDF5 left unfiltered could not be told from a filtered one.
    """
    others = [code for code in filters if code not in (SHUFFLE, FLETCHER32)]
    return len(others) <= 1 and set(others) <= set(_COMPRESSORS) and set(filters) != {SHUFFLE}


def buffer_size(filters: Sequence[int], nbytes: int) -> int:
    """Return the bytes that it takes to undo the filters of a chunk of `nbytes`."""
    return nbytes + 4 * (FLETCHER32 in filters)


def decode_chunk(data: Any, filters: Sequence[int], skipped: int, itemsize: int, nbytes: int, buffer: Values) -> Any:
    """Return a chunk's `nbytes`, which may lie in `buffer`. Raise ValueError or RuntimeError if `data` is no chunk.

    `skipped` has a bit for each filter that was not applied.
    """
    for position, code in reversed(list(enumerate(filters))):
        if skipped >> position & 1:
            continue
        if code in _COMPRESSORS:
            data = _decompress(code, data, buffer)
            continue
        import numcodecs

        if code == FLETCHER32 and len(data) <= 4:
            raise ValueError("no room for a checksum")
        codec = numcodecs.Fletcher32() if code == FLETCHER32 else numcodecs.Shuffle(itemsize)
        data = memoryview(codec.decode(data))
    if len(data) != nbytes:
        raise ValueError("not the size of a chunk")
    return data


def _decompress(code: int, data: Any, buffer: Values) -> Any:
    if code == BLOSC:
        return _decode_blosc(data, buffer)
    if code == LZ4:
        return _decode_lz4(memoryview(data), buffer)
    if code == ZSTD:
        return imagecodecs.zstd_decode(data, out=buffer)
    return (imagecodecs.lzf_decode if code == LZF else imagecodecs.deflate_decode)(data, out=buffer)


def _decode_blosc(data: Any, buffer: Values) -> Any:
    size, length = _unpack_header(_BLOSC_SIZES, data, 0)
    if size > buffer.size or length > len(data):  # Blosc itself would trust them
        raise ValueError("the sizes in the Blosc header are wrong")
    return imagecodecs.blosc_decode(data, numthreads=1, out=buffer)


def _decode_lz4(data: memoryview, buffer: Values) -> Any:
    """Undo the filter, which cuts a chunk into blocks and stores each as it is unless LZ4 makes it shorter."""
    size, block = _unpack_header(_LZ4_SIZES, data, 0)
    if size > buffer.size or not block:
        raise ValueError("the sizes in the LZ4 header are wrong")
    at = _LZ4_SIZES.size
    for start in range(0, size, block):
        out = buffer[start : min(start + block, size)]
        (length,) = _unpack_header(_LZ4_BLOCK, data, at)
        at += _LZ4_BLOCK.size + length
        stored = data[at - length : at]
        if length == out.size:
            out.data[:] = stored
        elif len(imagecodecs.lz4_decode(stored, out=out)) != out.size:
            raise ValueError("an LZ4 block is too short")
    return buffer if size == buffer.size else buffer[:size]


def _unpack_header(layout: struct.Struct, data: Any, at: int) -> tuple[int, ...]:
    if at + layout.size > len(data):
        raise ValueError("it ends within a header")
    return layout.unpack_from(data, at)
