"""This module writes a file from front to back, out of fixed bytes and the values of arrays in row-major order."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array
from nirflow.storage.arrays.tiling import Tiling
from nirflow.storage.files.local import start_writeback
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import Path
from nirflow.storage.model.findings import Finding
from nirflow.storage.writing import Block, FileDraft, OutputArray, WriteOptions, Writing, bundle_blocks

Write = Callable[[bytes], object]


@dataclass(frozen=True)
class FileSegment:
    """A FileSegment is an array's place in the file. Its bytes follow `before`."""

    before: bytes
    path: Path
    array: Array

    def open(self, write: Write) -> None:
        write(self.before)

    def put(self, data: bytes, write: Write) -> None:
        write(data)

    def close(self, write: Write) -> None:
        """Write whatever follows the array's last bytes."""


class StreamDraft(FileDraft):
    def __init__(self, segments: Sequence[FileSegment], end: bytes, options: WriteOptions) -> None:
        self.segments, self.end = segments, end
        largest = options.largest_block
        self.outputs = [OutputArray(one.path, one.array, _sequential_tiling(one.array, largest)) for one in segments]

    def write(self, path: str, writing: Writing) -> None:
        findings: list[Finding] = []
        with open(path, "wb") as file:
            slots, flushed = self._slots(file.write), 0

            def take(blocks: list[tuple[bytes, list[Finding]]]) -> None:
                nonlocal flushed
                for data, found in blocks:
                    next(slots).put(data, file.write)
                    findings.extend(found)
                    writing.advance(len(data), False)
                if file.tell() > flushed + 8 * MIB:
                    flushed = file.tell()
                    start_writeback(file.fileno())

            writing.executor.each(_load, bundle_blocks(writing.blocks(self.outputs)), take, self.cost)
            next(slots, None)
        writing.approve(findings)

    def _slots(self, write: Write) -> Iterator[FileSegment]:
        """Yield the segment of each block in turn, and on the way write all that lies between them."""
        for segment, output in zip(self.segments, self.outputs):
            segment.open(write)
            yield from [segment] * len(output.tiling)
            segment.close(write)
        write(self.end)


def _sequential_tiling(array: Array, largest: int) -> Tiling:
    """Cut an array into blocks that follow one another in row-major order, and span its own where memory allows."""
    sizes, itemsize = tuple(max(1, size) for size in array.shape), array.dtype.itemsize
    thick = next((axis for axis, size in enumerate(array.block) if size > 1), None)
    band = itemsize * (1 if thick is None else array.block[thick] * math.prod(sizes[thick + 1 :]))
    cell = regions.grown((1,) * array.ndim, sizes, min(largest, band * max(1, 2 * MIB // band)) // itemsize)
    return Tiling(array.shape, cell, cell)


def _load(blocks: list[Block]) -> list[tuple[bytes, list[Finding]]]:
    loaded = []
    for block in blocks:
        with block.loaded() as (values, findings):
            loaded.append((values.reshape(-1).view(np.uint8).tobytes(), findings))
    return loaded
