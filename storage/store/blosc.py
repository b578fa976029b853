"""This module makes and reads Blosc frames, with settings that suit the data and a short cut for spikes.

Bit shuffle turns bytes that are all 0 or 1 into their packed bits and seven planes of zeros. NumPy unpacks bits faster
than Blosc unshuffles them, so to read such a chunk we clear the frame's flag for the shuffle, and do that part.
"""

import struct
from typing import NamedTuple

import numpy as np
from numcodecs import blosc

from nirflow.storage.arrays.base import Values
from nirflow.storage.files.volume import Bytes
from nirflow.storage.limits import KIB

# Blosc's own threads order its output by chance, and sit behind a lock. zarr-python turns them off too.
blosc.use_threads = False

BLOCK = 256 * KIB
_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_HEADER = struct.Struct("<2xBBIII")  # flags, type size, and the sizes of the data, a block and the frame
_BITSHUFFLED = 0x04


class Codec(NamedTuple):
    cname: str
    clevel: int
    shuffle: str


FOR_CODES = Codec("zstd", 1, "noshuffle")


def codecs_for(column: str, dtype: np.dtype[np.generic], chunk_bytes: int) -> tuple[Codec, ...]:
    """List the settings worth trying on this kind of data, from fast to thorough."""
    if chunk_bytes < 512:
        return ()
    if column == "codes":
        return (FOR_CODES,)
    # Times on a grid repeat whole; others share their high bytes.
    if column == "time" and dtype.kind == "f" and dtype.itemsize > 2:
        return Codec("zstd", 2, "noshuffle"), Codec("zstd", 1, "shuffle")
    if column in ("idx", "time") and dtype.itemsize <= 2:  # small already, and read at random for training
        return (Codec("lz4", 9, "shuffle"),)
    if column in ("idx", "time", "offsets"):
        return Codec("lz4", 5, "shuffle"), Codec("zstd", 1, "shuffle")
    if dtype.itemsize == 1:
        return (Codec("zstd", 1, "bitshuffle"),)
    return Codec("lz4", 9, "bitshuffle"), Codec("zstd", 1, "bitshuffle")


def compress(data: memoryview, codec: Codec, typesize: int) -> Bytes:
    return bytes(blosc.compress(data, codec.cname.encode(), codec.clevel, _SHUFFLES[codec.shuffle], BLOCK, typesize))


def decompress(frame: memoryview, out: Values) -> None:
    """Decompress a frame into the bytes `out`."""
    flags, typesize, size, block, length = _HEADER.unpack(bytes(frame[:16]).ljust(16))
    if (size, length) != (out.size, len(frame)):
        raise ValueError("the sizes in the Blosc header are wrong")  # Blosc itself would trust them
    if typesize != 1 or flags & 0x07 != _BITSHUFFLED or size % 8 or block % 8 or block < min(size, BLOCK):
        blosc.decompress(frame, out)
        return
    unshuffled = bytearray(frame)
    unshuffled[2] &= ~_BITSHUFFLED
    blosc.decompress(unshuffled, shuffled := np.empty_like(out))  # unlike `out`, this is likely in the cache
    for start in range(0, size, block):
        planes = shuffled[start : start + block]
        if planes[len(planes) // 8 :].max():  # counts or signals, not spikes
            blosc.decompress(frame, out)
            return
        out[start : start + block] = np.unpackbits(planes[: len(planes) // 8], bitorder="little")
