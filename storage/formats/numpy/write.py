"""This module writes `.npy` and `.npz` files a block at a time."""

import itertools
import math
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Values
from nirflow.storage.formats.numpy.header import header_of
from nirflow.storage.formats.numpy.listing import DESCRIPTION, TENSORS
from nirflow.storage.model.document import show_path
from nirflow.storage.model.findings import Finding
from nirflow.storage.store.tree_json import PlacedArray
from nirflow.storage.writing import Block, FileDraft, OutputArray, Writing


class NpyDraft(FileDraft):
    def __init__(self, members: Sequence[PlacedArray], largest: int) -> None:
        self.names = [placed.key for placed in members]
        self.outputs = [OutputArray.of(p.path, p.array, largest, p.observable, p.column) for p in members]
        self.headers = [header_of(output.array, show_path(output.path)) for output in self.outputs]
        self.task_cost = self.cost

    def write(self, path: str, writing: Writing) -> None:
        with open(path, "r+b") as file:
            writing.approve(self.write_array(0, file, os.path.dirname(path), writing))

    def write_array(self, position: int, file: IO[bytes], folder: str, writing: Writing) -> list[Finding]:
        """Write one array front to back. Blocks that suit the source but not that order go through a second file."""
        output = self.outputs[position]
        file.write(self.headers[position])
        cut = max((axis for axis, count in enumerate(output.tiling.grid) if count > 1), default=0)
        if all(size == 1 for size in output.tiling.block[:cut]):
            return self._write_blocks(output, file, writing)
        with tempfile.TemporaryFile(dir=folder) as spool:
            findings = self._write_blocks(output, spool, writing)
            spool.flush()
            for values in _read_row_major(output, spool.fileno()):
                file.write(_bytes(values))
        return findings

    def _write_blocks(self, output: OutputArray, file: IO[bytes], writing: Writing) -> list[Finding]:
        """Write the array's blocks end to end."""
        findings: list[Finding] = []

        def append(loaded: tuple[Values, list[Finding]]) -> None:
            values, found = loaded
            file.write(_bytes(values))
            findings.extend(found)
            writing.advance(values.nbytes, False)

        if output.array.nbytes:
            writing.executor.each(_load, writing.blocks([output]), append, self.task_cost)
        return findings


class NpzDraft(NpyDraft):
    def __init__(self, members: Sequence[PlacedArray], largest: int, level: int | None, is_ours: bool = True) -> None:
        """Plan a file with deflate's `level`, or None for no compression. Mark it only if it `is_ours`."""
        super().__init__(members, largest)
        self.level = level
        self.comment = TENSORS if is_ours and DESCRIPTION not in self.names else b""

    def write(self, path: str, writing: Writing) -> None:
        findings: list[Finding] = []
        method = zipfile.ZIP_STORED if self.level is None else zipfile.ZIP_DEFLATED
        with open(path, "r+b") as file, zipfile.ZipFile(file, "w", method, compresslevel=self.level) as archive:
            archive.comment = self.comment
            for position, name in enumerate(self.names):
                # Opened by name, a member is dated 1980, so that the bytes depend on the content alone.
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    findings += self.write_array(position, member, os.path.dirname(path), writing)
        writing.approve(findings)


def _load(block: Block) -> tuple[Values, list[Finding]]:
    region = block.output.tiling.region(block.number)
    values = block.output.array.read(region)
    return values, block.probe(region, values) if block.probe else []


def _read_row_major(output: OutputArray, spool: int) -> Iterator[Values]:
    """Yield row-major stretches of an array whose blocks lie end to end. Each takes one run of bytes from a block."""
    tiling, dtype = output.tiling, output.array.dtype
    shapes = [regions.extent(tiling.region(number)) for number in range(len(tiling))]
    starts = [0, *itertools.accumulate(map(math.prod, shapes))]
    stretch = regions.grown((1,) * len(tiling.shape), tiling.shape, SLAB // dtype.itemsize)
    for _, _, region in regions.cells(regions.whole(tiling.shape), stretch):
        values = np.zeros(regions.extent(region), dtype)
        for index, in_block, within in regions.cells(region, tiling.block):
            number, shape = int(np.ravel_multi_index(index, tiling.grid)), regions.extent(in_block)
            first = starts[number] + int(np.ravel_multi_index([span.start for span in in_block], shapes[number]))
            data = os.pread(spool, math.prod(shape) * dtype.itemsize, first * dtype.itemsize)
            values[within] = np.ndarray(shape, dtype, data)
        yield values


def _bytes(values: Values) -> memoryview:
    return values.reshape(-1).view(np.uint8).data
