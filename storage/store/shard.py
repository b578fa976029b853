"""This module lays out the bytes of one stored object: a single chunk, or a Zarr shard of many.

Blosc and CRC-32C come from libraries. The shard around them is laid out here, so that it can carry each
chunk's checksum once more in its trailer. The manifest has the trailer's digest, and so a reader knows
of every chunk not only that it is intact, but that it is this store's.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Values
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.arrays.tiling import chunks_of, fastest_adequate
from nirflow.storage.files.volume import Bytes
from nirflow.storage.store import blosc

_ABSENT = 2**64 - 1


class Trailer(NamedTuple):
    """A Trailer gives for each chunk, row-major, where it starts, its size, and its checksum."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    checksums: Sequence[int]


def encode(
    block: Values, shard: Shape, chunk: Shape, typesize: int, codecs: Sequence[blosc.Codec]
) -> tuple[list[Bytes], str]:
    """Return an object's bytes, in parts, and its digest."""
    compress = functools.partial(blosc.compress, typesize=typesize)
    codec = fastest_adequate(codecs, compress, block, slack=0.03) if codecs else None
    parts: list[Bytes] = []
    if shard == chunk:
        ((_, _, data),) = chunks_of(block, chunk)
        parts = _checksummed(compress(data, codec) if codec else bytes(data))
        return parts, digest(parts[1])
    grid = regions.count(shard, chunk)
    index, checksums = np.full((*grid, 2), _ABSENT, "<u8"), np.zeros(grid, "<u4")
    offset = 0
    for at, _, data in chunks_of(block, chunk):
        packed, checksum = _checksummed(compress(data, codec) if codec else bytes(data))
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
    if compressed:
        blosc.decompress(memoryview(data)[:-4], out)
    else:
        out[:] = np.frombuffer(memoryview(data)[:-4], np.uint8).reshape(out.shape)


def _checksummed(data: Bytes) -> list[Bytes]:
    return [data, _crc(data).to_bytes(4, "little")]


def _crc(data: Bytes) -> int:
    return google_crc32c.value(data if isinstance(data, bytes) else np.frombuffer(data, np.uint8))  # type: ignore[no-any-return]
