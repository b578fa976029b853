"""Undoes HDF5's filters on a chunk's bytes, with the codecs that nirflow installs."""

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
    """With shuffle alone, an edge chunk that HDF5 left unfiltered could not be told from a filtered one."""
    others = [code for code in filters if code not in (SHUFFLE, FLETCHER32)]
    return len(others) <= 1 and set(others) <= set(_COMPRESSORS) and set(filters) != {SHUFFLE}


def room_for(filters: Sequence[int], nbytes: int) -> int:
    """Gives the bytes that undoing the filters of a chunk of `nbytes` needs."""
    return nbytes + 4 * (FLETCHER32 in filters)


def undone(data: Any, filters: Sequence[int], skipped: int, itemsize: int, nbytes: int, room: Values) -> Any:
    """Gives a chunk's `nbytes`, which may be in `room`. Bytes that are no such chunk raise ValueError or RuntimeError.

    `skipped` has a bit for each filter that was not applied.
    """
    for position, code in reversed(list(enumerate(filters))):
        if skipped >> position & 1:
            continue
        if code in _COMPRESSORS:
            data = _decompressed(code, data, room)
            continue
        import numcodecs

        if code == FLETCHER32 and len(data) <= 4:
            raise ValueError("no room for a checksum")
        codec = numcodecs.Fletcher32() if code == FLETCHER32 else numcodecs.Shuffle(itemsize)
        data = memoryview(codec.decode(data))
    if len(data) != nbytes:
        raise ValueError("not the size of a chunk")
    return data


def _decompressed(code: int, data: Any, room: Values) -> Any:
    if code == BLOSC:
        return _from_blosc(data, room)
    if code == LZ4:
        return _from_lz4(memoryview(data), room)
    if code == ZSTD:
        return imagecodecs.zstd_decode(data, out=room)
    return (imagecodecs.lzf_decode if code == LZF else imagecodecs.deflate_decode)(data, out=room)


def _from_blosc(data: Any, room: Values) -> Any:
    size, length = _header(_BLOSC_SIZES, data, 0)
    if size > room.size or length > len(data):  # Blosc itself would trust them
        raise ValueError("the sizes in the Blosc header are wrong")
    return imagecodecs.blosc_decode(data, numthreads=1, out=room)


def _from_lz4(data: memoryview, room: Values) -> Any:
    """The filter cuts a chunk into blocks, and stores a block as it is unless LZ4 makes it shorter."""
    size, block = _header(_LZ4_SIZES, data, 0)
    if size > room.size or not block:
        raise ValueError("the sizes in the LZ4 header are wrong")
    at = _LZ4_SIZES.size
    for start in range(0, size, block):
        out = room[start : min(start + block, size)]
        (length,) = _header(_LZ4_BLOCK, data, at)
        at += _LZ4_BLOCK.size + length
        stored = data[at - length : at]
        if length == out.size:
            out.data[:] = stored
        elif len(imagecodecs.lz4_decode(stored, out=out)) != out.size:
            raise ValueError("an LZ4 block is too short")
    return room if size == room.size else room[:size]


def _header(layout: struct.Struct, data: Any, at: int) -> tuple[int, ...]:
    if at + layout.size > len(data):
        raise ValueError("it ends within a header")
    return layout.unpack_from(data, at)
