"""This module reads a stored array. Every chunk is checked against the manifest, so damage is never a value."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes, regions
from nirflow.storage.arrays.base import Array, Values, view_of
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DamageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Bytes, Range
from nirflow.storage.store import shard
from nirflow.storage.store.manifest import ArrayEntry

_CHUNKS_AT_ONCE = 4096
_TRAILER_BYTES = 8 * limits.MIB


class Objects(Protocol):
    """Objects gives a store's objects, from a folder or from a zip file."""

    @property
    def location(self) -> Location: ...

    def read(self, key: str) -> bytes | None: ...

    def ranges(self, wanted: Sequence[Range]) -> Iterator[Bytes]:
        """Read as `Volume.ranges` does, by key."""

    def sizes(self, expected: Sequence[str] = ()) -> dict[str, int]:
        """Return the size of every object, or of the `expected` ones where there is no way to list them."""

    def flaw(self) -> str | None:
        """Say what is wrong with the container itself, if anything is."""


class StoredArray(Array):
    def __init__(self, objects: Objects, entry: ArrayEntry) -> None:
        super().__init__(entry.tiling.shape, entry.dtype, entry.tiling.chunk, entry.chunk_bytes)
        self.objects, self.entry = objects, entry
        self._trailers: dict[int, shard.Trailer] = {}
        self._as_stored = entry.held[0] == entry.dtype

    @property
    def bounds(self) -> tuple[int, Values] | None:
        """These are the bounds that `Events.bounds` describes."""
        pairs = [pair or (-np.inf, np.inf) for pair in self.entry.bounds]
        return (self.block[0], np.array(pairs, float).reshape(-(-self.size // self.block[0]), 2)) if pairs else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trailers": {}}

    def read_into(self, region: Region, out: Values) -> None:
        self.read_each([(region, out)])

    def read_each(self, requests: Sequence[tuple[Region, Values]]) -> None:
        wanted = (
            (index, in_chunk, view_of(out, within))
            for region, out in requests
            for index, in_chunk, within in regions.cells(region, self.block)
        )
        with naming(self.objects.location):
            while batch := list(itertools.islice(wanted, _CHUNKS_AT_ONCE)):
                self._read_chunks(batch)

    def chunks(self, indices: Sequence[regions.Shape]) -> Iterator[Bytes | None]:
        """Yield the checked bytes of each chunk in turn, or None for a damaged one."""
        places = [self._place(index) for index in indices]
        number = -1
        try:
            trailers = self._load_trailers(list(dict.fromkeys(number for number, _ in places)))
            keys = {number: self.entry.key(number) for number in trailers}
            spans = []
            for number, position in places:
                start = trailers[number].offsets[position]
                size = min(trailers[number].sizes[position], 2 * self.min_read_bytes + limits.KIB)
                spans.append((keys[number], start, start + size))
            for (number, position), data in zip(places, self.objects.ranges(spans)):
                yield data if shard.is_intact(data, trailers[number].checksums[position]) else None
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            number = next((n for n, _ in places if str(error.filename).endswith(self.entry.key(n))), places[0][0])
            raise self._damage(number, "is missing") from None

    def _read_chunks(self, batch: list[tuple[regions.Shape, Region, Values]]) -> None:
        """Fetch and decode each chunk once, however many of the requests touch it."""
        uses: dict[regions.Shape, list[tuple[Region, Values]]] = {}
        for index, in_chunk, out in batch:
            uses.setdefault(index, []).append((in_chunk, out))
        held, indices = np.empty(self.min_read_bytes, np.uint8), sorted(uses)
        compressed, values = self.entry.codec is not None, held.view(self.dtype) if self._as_stored else held
        for index, data in zip(indices, self.chunks(indices)):
            out = uses[index][0][1]
            direct = self._as_stored and len(uses[index]) == 1 and out.shape == self.block and out.flags.c_contiguous
            try:
                if data is None:
                    raise ValueError
                shard.decode(data, compressed, out.reshape(-1).view(np.uint8) if direct else held)
            except (RuntimeError, ValueError):
                raise self._damage(self._place(index)[0], "fails its checksum") from None
            if not direct:
                chunk = (values if self._as_stored else dtypes.from_stored(held, self.dtype)).reshape(self.block)
                for in_chunk, out in uses[index]:
                    out[...] = view_of(chunk, in_chunk)

    def _place(self, index: regions.Shape) -> tuple[int, int]:
        """Return the number of a chunk's shard, and its position in that."""
        tiling = self.entry.tiling
        number = position = 0
        for i, shards, block, chunk in zip(index, tiling.grid, tiling.block, tiling.chunk):
            outer, inner = divmod(i, block // chunk)
            number, position = number * shards + outer, position * (block // chunk) + inner
        return number, position

    def _load_trailers(self, numbers: list[int]) -> dict[int, shard.Trailer]:
        size = shard.trailer_size(self.entry.tiling.block, self.block)
        if len(self._trailers) * (size + 500) > _TRAILER_BYTES:
            self._trailers = {}
        kept = self._trailers
        missing = [(number, *self.entry.objects[number]) for number in numbers if number not in kept]
        spans = [(self.entry.key(number), max(0, end - size), end) for number, end, _ in missing]
        for (number, end, digest), data in zip(missing, self.objects.ranges(spans)):
            if len(data) != size or shard.digest(data) != digest:
                raise self._damage(number, "is truncated" if len(data) != size else "fails its checksum")
            kept[number] = shard.parse_trailer(data, end)
        return {number: kept[number] for number in numbers}

    def _damage(self, number: int, what: str) -> DamageError:
        where = self.entry.path + regions.describe(self.entry.tiling.region(number))
        return DamageError(f"{where} is damaged, or was replaced since it was opened: {self.entry.key(number)} {what}")
