"""The bytes of one stored object: a single chunk, or a Zarr shard of many.

Blosc and CRC-32C come from libraries. The shard around them is laid out here, so that it can carry each
chunk's checksum once more in its trailer. The record has the trailer's digest, and so a reader knows
of every chunk not only that it is intact, but that it is this store's.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
from numcodecs import blosc

from nirflow.storage import regions
from nirflow.storage.array import Values
from nirflow.storage.chunks import chunks_of, fastest_adequate
from nirflow.storage.files.volume import Bytes
from nirflow.storage.limits import KIB
from nirflow.storage.regions import Shape

# Blosc's own threads order its output by chance, and sit behind a lock. zarr-python turns them off too.
blosc.use_threads = False

BLOSC_BLOCK = 256 * KIB
_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_ABSENT = 2**64 - 1


class Codec(NamedTuple):
    cname: str
    clevel: int
    shuffle: str


def codecs_for(column: str, dtype: np.dtype[np.generic], chunk_bytes: int) -> tuple[Codec, ...]:
    """The Blosc settings worth trying on this kind of data, from fast to thorough."""
    if chunk_bytes < 256:
        return ()
    if column == "time":  # times on a grid repeat whole; free-running ones share their high bytes
        return Codec("zstd", 1, "noshuffle"), Codec("zstd", 1, "shuffle")
    if column in ("idx", "offsets"):
        return Codec("lz4", 5, "shuffle"), Codec("zstd", 1, "shuffle")
    if dtype.itemsize == 1:
        return (Codec("zstd", 1, "bitshuffle"),)
    return Codec("lz4", 9, "bitshuffle"), Codec("zstd", 1, "bitshuffle")


class Trailer(NamedTuple):
    """Per chunk, row-major: where it starts, its size, and its checksum."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    checksums: Sequence[int]


def encode(
    block: Values, shard: Shape, chunk: Shape, typesize: int, codecs: Sequence[Codec]
) -> tuple[list[Bytes], str]:
    """An object's bytes, in parts, and its digest."""

    def compress(data: memoryview, codec: Codec) -> bytes:
        arguments = (codec.cname.encode(), codec.clevel, _SHUFFLES[codec.shuffle], BLOSC_BLOCK, typesize)
        return blosc.compress(data, *arguments)  # type: ignore[no-any-return]

    codec = fastest_adequate(codecs, compress, block, slack=0.03) if codecs else None
    parts: list[Bytes] = []
    if shard == chunk:
        ((_, _, data),) = chunks_of(block, chunk)
        parts = _checksummed(compress(data, codec) if codec else data)
        return parts, digest(parts[1])
    grid = regions.count(shard, chunk)
    index, checksums = np.full((*grid, 2), _ABSENT, "<u8"), np.zeros(grid, "<u4")
    offset = 0
    for at, _, data in chunks_of(block, chunk):
        packed, checksum = _checksummed(compress(data, codec) if codec else data)
        index[at] = offset, len(packed) + 4
        checksums[at] = int.from_bytes(checksum, "little")
        parts += packed, checksum
        offset += len(packed) + 4
    trailer = b"".join([checksums.tobytes(), *_checksummed(index.tobytes())])
    return [*parts, trailer], digest(trailer)


def trailer_size(shard: Shape, chunk: Shape) -> int:
    return 4 if shard == chunk else 20 * math.prod(regions.count(shard, chunk)) + 4


def digest(trailer: Bytes) -> str:
    return hashlib.sha256(trailer).hexdigest()[:16]


def parse_trailer(data: Bytes, object_size: int) -> Trailer:
    if len(data) == 4:
        return Trailer([0], [object_size], [int.from_bytes(data, "little")])
    count = len(data) // 20
    index = np.frombuffer(data, "<u8", 2 * count, 4 * count).reshape(count, 2).astype(np.uint64)
    index = np.minimum(index, object_size)
    checksums = np.frombuffer(data, "<u4", count).astype(np.uint32)
    return Trailer(index[:, 0].copy().data, index[:, 1].copy().data, checksums.data)


def is_intact(data: Bytes, checksum: int) -> bool:
    view = memoryview(data)
    return len(view) >= 4 and int.from_bytes(view[-4:], "little") == checksum == _crc(view[:-4])


def decode(data: Bytes, compressed: bool, out: Values) -> None:
    """Fill the bytes `out` from an intact chunk."""
    packed = memoryview(data)[:-4]
    if not compressed:
        out[:] = np.frombuffer(packed, np.uint8).reshape(out.shape)
    elif len(packed) < 16 or struct.unpack_from("<I4xI", packed, 4) != (out.size, len(packed)):
        raise ValueError("the sizes in the Blosc header are wrong")  # Blosc itself would trust them
    else:
        blosc.decompress(packed, out)


def _checksummed(data: Bytes) -> list[Bytes]:
    return [data, _crc(data).to_bytes(4, "little")]


def _crc(data: Bytes) -> int:
    return google_crc32c.value(data if isinstance(data, bytes) else np.frombuffer(data, np.uint8))  # type: ignore[no-any-return]
