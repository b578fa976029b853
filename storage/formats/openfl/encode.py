"""From an array to the metadata and bytes of one of OpenFL's pipelines.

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
from nirflow.storage.formats.openfl.decode import EDEN, FLOAT, KC, RAW, SHIFT, SPARSE, Packed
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
class Pipeline:
    layout: str = RAW
    bits: int = 0
    seed: int = 0

    @property
    def lossy(self) -> bool:
        return self.layout not in (RAW, SHIFT)


def asked_for(array: Array) -> Pipeline | None:
    """The pipeline that stands for the encodings just applied to it. Those that OpenFL lacks are undone."""
    if not (isinstance(array, Encoded) and array.fresh):
        return None
    steps = [step for step in array.steps if step["name"] not in ("gzip", "bytes")]
    if (layout := _LAYOUTS.get(tuple(step["name"] for step in steps))) is None:
        return Pipeline()
    return Pipeline(layout, steps[0]["options"].get("bits", 0), steps[0]["options"].get("seed", 0))


def raw_metadata(name: str, array: Array) -> Array:
    if max(array.shape, default=0) >= 2**31:
        raise DataError(f"OpenFL cannot hold {name}, whose shape {array.shape} does not fit in int32")
    return _metadata({"int_list": array.shape})


def packed(name: str, array: Array, pipeline: Pipeline) -> Packed | None:
    """Of float32 values, or None if they go raw. Every layout but EDEN holds them exactly."""
    raw, shape = raw_metadata(name, array), {"int_list": array.shape}
    if pipeline.layout == SHIFT:
        shifts = functools.partial(_shifts, name, array, pipeline.seed)
        length = sum(map(len, shifts()))
        before, after = protos.opening(protos.METADATA, length), raw.read().tobytes()
        metadata = _Made(functools.partial(_between, before, shifts, after), array, len(before + after) + length)
        return Packed(metadata, _Made(functools.partial(_shifted, name, array, pipeline.seed), array, array.nbytes))
    if pipeline.layout in (KC, SPARSE):
        bits, keys = _levels(name, array)
        levels = {"int_to_float": dict(zip(keys.tolist(), bits.view(FLOAT).tolist()))}
        entries = [shape | levels, {}] if pipeline.layout == KC else [shape, levels, {}]
        make = functools.partial(_gzipped, array, bits, keys.astype(FLOAT))
        return Packed(_metadata(*entries), _Made(make, array, sum(map(len, make()))))
    if pipeline.layout == EDEN and array.size >= eden_layout.SMALLEST:
        rotation = eden_layout.Rotation(name, array, pipeline.bits, pipeline.seed)
        planes = _Made(rotation.planes, array, rotation.nbytes)
        planes.min_read_bytes += array.size
        return Packed(_metadata(shape | {"int_to_float": rotation.metadata()}), planes)
    return None


def _metadata(*entries: Any) -> Array:
    bodies = [protos.serialise("MetadataProto", **entry) for entry in entries]
    return InMemory(np.frombuffer(b"".join(protos.opening(protos.METADATA, len(b)) + b for b in bodies), np.uint8))


def _levels(name: str, array: Array) -> tuple[Values, Values]:
    """The bits of its distinct values, and a key for each.

    OpenFL replaces keys by levels one after another, in place, so no key may equal a level.
    """
    bits = np.empty(0, np.uint32)
    for run in sets.runs(array):
        bits = np.union1d(bits, run.view(np.uint32))
        if bits.size > _MOST_LEVELS:
            raise left_alone(name)
    with np.errstate(invalid="ignore"):
        return bits, np.setdiff1d(np.arange(2 * bits.size), bits.view(FLOAT))[: bits.size]


def left_alone(name: str) -> DataError:
    return DataError(f"OpenFL decodes a whole file by one pipeline, but the stage leaves {name} alone; give it on=*")


def _gzipped(array: Array, bits: Values, keys: Values) -> Iterator[bytes]:
    stream = zlib.compressobj(4, wbits=31)
    for run in sets.runs(array):
        yield stream.compress(keys[np.searchsorted(bits, run.view(np.uint32))].tobytes())
    yield stream.flush()


def _noise(name: str, array: Array, seed: int) -> Iterator[tuple[Values, Values]]:
    """Shifted values and their shifts. None is over half its value, so that subtracting it is exact."""
    random = np.random.PCG64([seed, *name.encode()])
    for run in sets.runs(array):
        factors = (1 - (random.random_raw(run.size) >> 41) / 2**24).astype(FLOAT)
        usable = np.isfinite(run)
        shifted = np.multiply(run, factors, out=run.copy(), where=usable)
        yield shifted, np.subtract(shifted, run, out=np.zeros_like(run), where=usable)


def _shifted(name: str, array: Array, seed: int) -> Iterator[bytes]:
    return (shifted.tobytes() for shifted, _ in _noise(name, array, seed))


def _shifts(name: str, array: Array, seed: int) -> Iterator[bytes]:
    keys = itertools.count()
    for _, shifts in _noise(name, array, seed):
        for at in range(0, shifts.size, 2**14):
            noted = {key: shift for shift, key in zip(shifts[at : at + 2**14].tolist(), keys)}
            yield protos.serialise("MetadataProto", int_to_float=noted)
    yield protos.serialise("MetadataProto", int_list=array.shape)


def _between(before: bytes, make: Callable[[], Iterator[bytes]], after: bytes) -> Iterator[bytes]:
    return itertools.chain([before], make(), [after])


class _Made(FlatArray):
    """Bytes that are made from an array again whenever they are read, so that none have to be kept."""

    def __init__(self, make: Callable[[], Iterator[bytes]], source: Array, length: int) -> None:
        super().__init__(
            (length,), np.uint8, (max(1, length),), source.min_read_bytes + min(4 * source.nbytes, 4 * MIB)
        )
        self.make = make

    def fill(self, start: int, out: Values) -> None:
        at = 0
        for data in self.make():
            copy_overlap(out, start, np.frombuffer(data, np.uint8), at)
            if start + out.size <= (at := at + len(data)) < self.size:
                return
        if at != self.size:
            raise DataError("the stages gave another result than while planning")
