"""This module reads a store's arrays with zarr-python, to check a copy of that store without our own decoder."""

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store as ZarrStore, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype

from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DamageError, naming
from nirflow.storage.store.keys import METADATA, join
from nirflow.storage.store.manifest import ArrayEntry
from nirflow.storage.store.stored_array import Objects, StoredArray


class ZarrPythonArray(StoredArray):
    def __init__(self, objects: Objects, entry: ArrayEntry) -> None:
        super().__init__(objects, entry)
        self.min_read_bytes *= 2  # the library holds a chunk both packed and decoded

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "opened"}

    @functools.cached_property
    def opened(self) -> Any:
        return zarr.open_array(
            _ZarrStoreAdapter(self.objects, self.entry), path=self.entry.path, mode="r", zarr_format=3
        )

    def read_each(self, requests: Iterable[tuple[Region, Values]]) -> None:
        with naming(self.objects.location):
            for region, out in requests:
                for box, within in self.slabs(region):
                    out[within] = self._slab(box).reshape(out[within].shape)

    def _slab(self, box: Region) -> Values:
        try:
            held = np.ascontiguousarray(self.opened[(*box, ...)])
        except (RuntimeError, ValueError) as error:
            raise DamageError(f"zarr-python cannot read {self.entry.path}: {error}") from None
        return dtypes.from_stored(held.reshape(-1).view(np.uint8), self.dtype)


class _ZarrStoreAdapter(ZarrStore):
    """This lends zarr-python the bytes of one array, from any URL and from a zip file."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, objects: Objects, entry: ArrayEntry) -> None:
        super().__init__(read_only=True)
        self.objects, self.metadata = objects, join(entry.path, METADATA)
        self.sizes = {entry.key(number): size for number, (size, _) in enumerate(entry.objects)}

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        if key not in self.sizes:
            data = self.objects.read(key) if key == self.metadata else None
            return None if data is None else prototype.buffer.from_bytes(data)
        start, stop = 0, self.sizes[key]
        if isinstance(byte_range, RangeByteRequest):
            start, stop = byte_range.start, byte_range.end
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
        elif isinstance(byte_range, SuffixByteRequest):
            start = max(0, stop - byte_range.suffix)
        (part,) = self.objects.ranges([(key, start, stop)])
        return prototype.buffer.from_bytes(bytes(part))

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self.sizes or key == self.metadata

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError("this store only gives the objects that it is asked for")

    set = delete = list = list_prefix = list_dir = _refuse
