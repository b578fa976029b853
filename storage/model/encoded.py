"""This module holds arrays that are kept as codes and decoded on reading, and the bases that they may need."""

import copy
import hashlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Values, view_of
from nirflow.storage.arrays.frames import Frame, frames_of, frames_per_read, read_frames
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.errors import DataError, NirflowError, UsageError
from nirflow.storage.limits import MIB
from nirflow.storage.model import encoded_frames, stage_registry
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.observables import Events, Observable
from nirflow.storage.model.padding import unpadded

WORKING_BYTES = 5 * MIB
"""Encoding or decoding one frame takes twice this many bytes."""


class Encoded(Array):
    """Row n of `codes` is the blob of frame n. `steps` are the encodings in order: name, version and options.

    `fresh` marks one that a pipeline has just made. Any other is decoded when it is written again.
    """

    def __init__(
        self, shape: Shape, dtype: Any, codes: Array, steps: list[dict[str, Any]], path: str, fresh: bool = False
    ) -> None:
        self.frames = frames_of(tuple(shape))
        has_row_per_frame = codes.ndim == 2 and codes.shape[0] == len(self.frames)
        if codes.dtype != np.uint8 or not has_row_per_frame or np.dtype(dtype).hasobject:
            raise DataError(f"the codes of {path} do not fit its shape")
        block = self.frames.block
        if shape and fresh and len(self.frames) == self.frames.grid[0]:
            block = (block[0] * codes.block[0], *block[1:])
        super().__init__(shape, dtype, block, codes.min_read_bytes + WORKING_BYTES)
        self.codes, self.steps, self.path, self.fresh = codes, steps, path, fresh
        self.base: Array | None = None
        self.original: Array | None = None
        """A fresh one was made from this, which serves a format that has its own codes for the same encoding."""
        self._decoders: list[Any] | None = None

    @property
    def base_hash(self) -> str | None:
        return next((step["options"]["base"] for step in self.steps if step["name"] == "delta"), None)

    def read_into(self, region: Region, out: Values) -> None:
        steps = regions.strides(self.frames.grid)
        touched = regions.cells(region, self.frames.block)
        cells = [(sum(map(operator.mul, index, steps)), in_frame, within) for index, in_frame, within in touched]
        held, first, width = np.empty((0, 0), np.uint8), 0, self.codes.shape[1]
        for number, in_frame, within in cells:
            if number >= first + len(held):
                stop = min(cells[-1][0] + 1, number + self.codes.block[0])
                held, first = self.codes.read((slice(number, stop), slice(0, width))), number
            view_of(out, within)[...] = view_of(self.decode(number, held[number - first]), in_frame)

    def decode(self, number: int, blob: Any) -> Values:
        frame = Frame(number, self.frames.region(number), self.path, self.base)
        if self.base_hash and self.base is None:
            cause = f"{self.path} is a difference from a base document, {self.base_hash[:16]}"
            raise DataError(f"{cause}; give that as base")
        if self._decoders is None:
            self._decoders = [_load_decoder(step, self.path) for step in self.steps]
        try:
            data, metadata = encoded_frames.unpack(blob)
            for stage, noted in reversed(list(zip(self._decoders, metadata, strict=True))):
                data = (stage.at(frame) if hasattr(stage, "at") else stage).backward(data, noted)
            return np.asarray(data).reshape(regions.extent(frame.region or ())).astype(self.dtype, copy=False)
        except NirflowError:
            raise
        except Exception as error:
            raise DataError(f"{self.path} cannot be decoded: {type(error).__name__}: {error}") from error


def _load_decoder(step: dict[str, Any], path: str) -> Any:
    try:
        kind = stage_registry.load(step["name"])
    except UsageError:
        remedy = "install or register that to read it"
        raise DataError(f"{path} is encoded by the stage {step['name']!r}; {remedy}") from None
    if not getattr(kind, "stored", hasattr(kind, "backward")):
        raise DataError(f"{path} claims to be encoded by {step['name']}, which is no encoding")
    if step["version"] > getattr(kind, "version", 1):
        raise DataError(f"{path} is encoded by version {step['version']} of {step['name']}; upgrade that to read it")
    try:
        return getattr(kind, "from_record", lambda options: kind(**options))(step["options"])
    except (TypeError, ValueError) as error:
        raise DataError(f"{path} has options that {step['name']} does not take: {error}") from None


def values_of(leaf: Array | Observable) -> Array | None:
    """Return the array that holds a leaf's values, as against its indices and times."""
    return leaf if isinstance(leaf, Array) else leaf.value_array


def with_values(leaf: Array | Observable, values: Array) -> Array | Observable:
    if isinstance(leaf, Array):
        return values
    if isinstance(leaf, Events) and leaf.grid_dtype:
        leaf = replace(leaf, grid_dtype=values.dtype.name if values.dtype.kind in "biufc" else None)
    return leaf.with_value_array(values)


def _numeric_arrays(document: Document) -> Iterator[tuple[str, Array]]:
    for path, leaf in document.leaves():
        values = None if values_of(leaf) is None else values_of(unpadded(leaf))
        if values is not None and not values.is_text and path[0] in document.tree:
            yield show_path(path), values


class BaseDocument:
    """A Base is a document that differences are taken from. A hash of its arrays pins it, in any format."""

    def __init__(self, document: Document, address: str | None = None) -> None:
        self.address = address
        self.arrays = dict(_numeric_arrays(document))
        digest = hashlib.sha256()
        for path, array in sorted(self.arrays.items()):
            digest.update(repr((path, array.shape, str(array.dtype))).encode())
            count, step = len(frames_of(array.shape)), frames_per_read(array, 16 * MIB)
            for start in range(0, count, step):
                for _, _, values in read_frames(array, range(start, min(start + step, count))):
                    digest.update(values.tobytes())
        self.hash = digest.hexdigest()


def with_bases(document: Document, bases: Sequence[BaseDocument]) -> Document:
    """Give each array that is a difference its base. A base that is not the pinned one is refused."""

    def change(_: Path, leaf: Array | Observable) -> Array | Observable:
        values = values_of(leaf)
        if not isinstance(values, Encoded) or values.base_hash is None:
            return leaf
        base = next((base for base in bases if base.hash == values.base_hash), None)
        if base is None:
            cause = f"this was made against the base {values.base_hash[:16]}"
            raise DataError(f"{cause}, but {bases[0].hash[:16]} was given")
        values = copy.copy(values)
        values.base = base.arrays.get(values.path)
        return with_values(leaf, values)

    return document.mapped(change) if bases else document
