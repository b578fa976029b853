"""This module finds the pipeline and the values of an OpenFL tensor from its metadata and bytes."""

import functools
import io
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.flat import FlatArray, copy_overlap
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.errors import DataError
from nirflow.storage.formats.openfl import protos
from nirflow.storage.formats.openfl.eden_layout import EdenTensor
from nirflow.storage.formats.tensors import sets
from nirflow.storage.limits import KIB, MIB

FLOAT = np.dtype("<f4")
RAW, SHIFT, KC, SPARSE, EDEN = "none", "random-shift", "kc", "skc or stc", "eden"
"""These are the layouts. Nothing in a file tells SKC from STC, and each of the two decodes the other's."""


@dataclass(frozen=True)
class WireTensor:
    """A WireTensor has two arrays of bytes: a tensor's metadata fields with their framing, and its `data_bytes`."""

    metadata: Array
    data: Array


def unpack(name: str, packed: WireTensor) -> tuple[str, Array]:
    """Return a tensor's layout and its values, which are not read yet."""
    entries, data = _entries(packed.metadata), packed.data
    if len(entries) == 2 and (last := entries[1]()).int_list:  # which spares parsing a shift for each value
        return SHIFT, _ShiftedTensor(name, sets.declared_shape(list(last.int_list), name), packed)
    if not 1 <= len(entries) <= 3:
        raise DataError(f"{name} has {len(entries)} metadata entries, as none of OpenFL's pipelines has")
    first, *rest = (entry() for entry in entries)
    shape = sets.declared_shape(list(first.int_list), name)
    if len(rest) == 2:
        return SPARSE, _QuantisedTensor(name, shape, data, dict(rest[0].int_to_float))
    if rest and not shape and data.size == FLOAT.itemsize:
        return SHIFT, _ShiftedTensor(name, shape, packed)
    if rest:
        return KC, _QuantisedTensor(name, shape, data, dict(first.int_to_float))
    if first.int_to_float:
        return EDEN, EdenTensor(name, shape, data, dict(first.int_to_float))
    return RAW, _RawTensor(name, shape, data)


def _entries(metadata: Array) -> list[Callable[[], Any]]:
    """Return a function for each metadata entry that parses it. A large one stays in the file until then."""
    held = metadata.read() if metadata.size <= MIB else metadata
    entries, at = list[Callable[[], Any]](), 0
    while at < metadata.size and len(entries) < 100:
        field = next(protos.scan_fields(io.BytesIO(held[at : at + 20].tobytes()), 0, metadata.size - at))
        entries.append(functools.partial(_parse_entry, held, slice(at + field.body, at + field.stop)))
        at += field.stop
    return entries


def _parse_entry(metadata: Array | Values, span: slice) -> Any:
    return protos.parse("MetadataProto", metadata[span].tobytes())


class _RawTensor(FlatArray):
    def __init__(self, name: str, shape: Shape, data: Array) -> None:
        sets.check_size(name, shape, FLOAT, data.size)
        super().__init__(shape, FLOAT, min_read_bytes=data.min_read_bytes)
        self.name, self.data = name, data

    def fill(self, start: int, out: Values) -> None:
        self.data.read_into((slice(4 * start, 4 * (start + out.size)),), out.view(np.uint8))


class _ShiftedTensor(_RawTensor):
    def __init__(self, name: str, shape: Shape, packed: WireTensor) -> None:
        super().__init__(name, shape, packed.data)
        self.metadata = packed.metadata
        self.block = tuple(max(1, size) for size in shape)
        self.min_read_bytes += 6 * self.metadata.size  # protobuf holds the whole map

    def fill(self, start: int, out: Values) -> None:
        super().fill(start, out)
        noted = _entries(self.metadata)[0]().int_to_float
        shifts = np.fromiter((noted.get(key, math.nan) for key in range(start, start + out.size)), FLOAT, out.size)
        if len(noted) != self.size or not np.isfinite(shifts).all():
            raise DataError(f"{self.name} does not have one shift for each of its {self.size:,} values")
        with np.errstate(all="ignore"):
            np.subtract(out, shifts, out=out, where=shifts != 0)


class _QuantisedTensor(FlatArray):
    """This reads one gzip stream of keys as float32, and looks up the level of each."""

    def __init__(self, name: str, shape: Shape, data: Array, levels: dict[int, float]) -> None:
        super().__init__(shape, FLOAT, tuple(max(1, size) for size in shape), data.min_read_bytes + 4 * MIB)
        if data.size < 18 or data[:2].tobytes() != b"\x1f\x8b":
            raise DataError(f"{name} has the metadata of a pipeline that ends in gzip, but its bytes are not gzip")
        if (claimed := int.from_bytes(data[-4:].tobytes(), "little")) != self.nbytes % 2**32:
            sets.check_size(name, shape, FLOAT, claimed)
        if self.nbytes > 1100 * data.size:
            raise DataError(f"{name} is declared as {shape}, which {data.size:,} bytes of gzip cannot hold")
        if self.size and not levels:
            raise DataError(f"{name} has no levels")
        self.name, self.data = name, data
        self.keys, self.levels = np.array(sorted(levels)), np.array([levels[key] for key in sorted(levels)], FLOAT)

    def fill(self, start: int, out: Values) -> None:
        at, stop = 0, start + out.size
        for keys in self._keys():
            if at + keys.size > start:
                with np.errstate(invalid="ignore"):
                    places = np.searchsorted(self.keys, keys).clip(max=self.keys.size - 1)
                    if (unknown := self.keys[places] != keys).any():
                        raise DataError(f"{self.name} uses the level {keys[unknown][0]}, which its metadata lacks")
                copy_overlap(out, start, self.levels[places], at)
            at += keys.size
            if stop <= at < self.size:  # the last read goes on, to the checksum
                return

    def _keys(self) -> Iterator[Values]:
        stream, total, rest = zlib.decompressobj(31), 0, b""
        for at in range(0, self.data.size, MIB):
            waiting = self.data[at : at + MIB].tobytes()
            while waiting and not stream.unused_data and total <= self.nbytes:
                try:
                    more = stream.decompress(waiting, 256 * KIB)
                except zlib.error as error:
                    raise DataError(f"the gzip data of {self.name} is damaged: {error}") from None
                waiting, total, rest = stream.unconsumed_tail, total + len(more), rest + more
                yield np.frombuffer(rest, FLOAT, len(rest) // 4)
                rest = rest[len(rest) // 4 * 4 :]
        if total != self.nbytes or not stream.eof or stream.unused_data:
            raise DataError(f"the gzip data of {self.name} is not the {self.size:,} values that its shape declares")
