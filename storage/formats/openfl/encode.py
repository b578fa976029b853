"""This module turns an array into the metadata and bytes of one of OpenFL's pipelines.

The stages have already chosen what is kept and the levels. This only lays their result out as OpenFL does.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.flat import FlatArray, copy_overlap
from nirflow.storage.errors import DataError
from nirflow.storage.formats.openfl import eden_layout, protos
from nirflow.storage.formats.openfl.decode import EDEN, FLOAT, KC, RAW, SHIFT, SPARSE, WireTensor
from nirflow.storage.formats.tensors import sets
from nirflow.storage.limits import MIB
from nirflow.storage.model.encoded import Encoded

_LAYOUTS = {
    ("kmeans",): KC,
    ("top-k", "kmeans"): SPARSE,
    ("top-k", "ternary"): SPARSE,
    ("eden",): EDEN,
    ("random-shift",): SHIFT,
}
_MOST_LEVELS = 2**12  # OpenFL goes through the whole tensor once for each


@dataclass(frozen=True)
class OpenFLPipeline:
    layout: str = RAW
    bits: int = 0
    seed: int = 0

    @property
    def lossy(self) -> bool:
        return self.layout not in (RAW, SHIFT)


def requested_pipeline(array: Array) -> OpenFLPipeline | None:
    """Return the pipeline that stands for the encodings just applied. Those that OpenFL lacks are undone."""
    if not (isinstance(array, Encoded) and array.fresh):
        return None
    steps = [step for step in array.steps if step["name"] not in ("gzip", "bytes")]
    if (layout := _LAYOUTS.get(tuple(step["name"] for step in steps))) is None:
        return OpenFLPipeline()
    return OpenFLPipeline(layout, steps[0]["options"].get("bits", 0), steps[0]["options"].get("seed", 0))


def raw_metadata(name: str, array: Array) -> Array:
    if max(array.shape, default=0) >= 2**31:
        raise DataError(f"OpenFL cannot hold {name}, whose shape {array.shape} does not fit in int32")
    return _metadata({"int_list": array.shape})


def pack(name: str, array: Array, pipeline: OpenFLPipeline) -> WireTensor | None:
    """Pack float32 values, or return None if they go raw. Every layout but EDEN holds them exactly."""
    raw, shape = raw_metadata(name, array), {"int_list": array.shape}
    if pipeline.layout == SHIFT:
        length = sum(map(len, _shifts(name, array, pipeline.seed)))
        before, after = protos.field_prefix(protos.METADATA, length), raw.read().tobytes()
        metadata = functools.partial(_shifts, name, array, pipeline.seed, before, after)
        data = functools.partial(_shifted, name, array, pipeline.seed)
        size = len(before) + length + len(after)
        return WireTensor(_GeneratedBytes(metadata, array, size), _GeneratedBytes(data, array, array.nbytes))
    if pipeline.layout in (KC, SPARSE):
        bits, keys = _levels(name, array)
        levels = {"int_to_float": dict(zip(keys.tolist(), bits.view(FLOAT).tolist()))}
        entries = [shape | levels, {}] if pipeline.layout == KC else [shape, levels, {}]
        make = functools.partial(_gzipped, array, bits, keys.astype(FLOAT))
        return WireTensor(_metadata(*entries), _GeneratedBytes(make, array, sum(map(len, make()))))
    if pipeline.layout == EDEN and array.size >= eden_layout.SMALLEST:
        encoder = eden_layout.EdenEncoder(name, array, pipeline.bits, pipeline.seed)
        planes = _GeneratedBytes(encoder.planes, array, encoder.nbytes)
        planes.min_read_bytes += array.size
        return WireTensor(_metadata(shape | {"int_to_float": encoder.metadata()}), planes)
    return None


def _metadata(*entries: Any) -> Array:
    bodies = [protos.serialise("MetadataProto", **entry) for entry in entries]
    return InMemory(np.frombuffer(b"".join(protos.field_prefix(protos.METADATA, len(b)) + b for b in bodies), np.uint8))


def _levels(name: str, array: Array) -> tuple[Values, Values]:
    """Return the bits of the array's distinct values, and a key for each.

    OpenFL replaces keys by levels one after another, in place, so no key may equal a level.
    """
    bits = np.empty(0, np.uint32)
    for run in sets.flat_frames(array):
        bits = np.union1d(bits, run.view(np.uint32))
        if bits.size > _MOST_LEVELS:
            raise unencoded_error(name)
    with np.errstate(invalid="ignore"):
        return bits, np.setdiff1d(np.arange(2 * bits.size), bits.view(FLOAT))[: bits.size]


def unencoded_error(name: str) -> DataError:
    return DataError(f"OpenFL decodes a whole file by one pipeline, but the stage leaves {name} alone; give it on=*")


def _gzipped(array: Array, bits: Values, keys: Values) -> Iterator[bytes]:
    stream = zlib.compressobj(4, wbits=31)
    for run in sets.flat_frames(array):
        yield stream.compress(keys[np.searchsorted(bits, run.view(np.uint32))].tobytes())
    yield stream.flush()


def _noise(name: str, array: Array, seed: int) -> Iterator[tuple[Values, Values]]:
    """Yield shifted values and their shifts. None is over half its value, so that subtracting it is exact."""
    random = np.random.PCG64([seed, *name.encode()])
    for run in sets.flat_frames(array):
        factors = (1 - (random.random_raw(run.size) >> 41) / 2**24).astype(FLOAT)
        usable = np.isfinite(run)
        shifted = np.multiply(run, factors, out=run.copy(), where=usable)
        yield shifted, np.subtract(shifted, run, out=np.zeros_like(run), where=usable)


def _shifted(name: str, array: Array, seed: int) -> Iterator[bytes]:
    return (shifted.tobytes() for shifted, _ in _noise(name, array, seed))


def _shifts(name: str, array: Array, seed: int, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """Yield the metadata entry that has the shifts, between `before` and `after`."""
    yield before
    keys = itertools.count()
    for _, shifts in _noise(name, array, seed):
        for at in range(0, shifts.size, 2**14):
            noted = {key: shift for shift, key in zip(shifts[at : at + 2**14].tolist(), keys)}
            yield protos.serialise("MetadataProto", int_to_float=noted)
    yield protos.serialise("MetadataProto", int_list=array.shape)
    yield after


class _GeneratedBytes(FlatArray):
    """These bytes are made from an array again whenever they are read, so that none have to be kept."""

    def __init__(self, make: Callable[[], Iterator[bytes]], source: Array, length: int) -> None:
        held = source.min_read_bytes + min(4 * source.nbytes, 4 * MIB)
        super().__init__((length,), np.uint8, (max(1, length),), held)
        self.make = make

    def fill(self, start: int, out: Values) -> None:
        at = 0
        for data in self.make():
            copy_overlap(out, start, np.frombuffer(data, np.uint8), at)
            at += len(data)
            if start + out.size <= at < self.size:
                return
        if at != self.size:
            raise DataError("the stages gave another result than while planning")
