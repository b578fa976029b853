"""Writes `.npy` and `.npz` files a block at a time."""

import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from typing import IO

import numpy as np

from nirflow.storage import regions
from nirflow.storage.array import Values
from nirflow.storage.document import show
from nirflow.storage.findings import Finding
from nirflow.storage.limits import MIB
from nirflow.storage.npy.archive import DESCRIPTION, TENSORS
from nirflow.storage.npy.header import header_of
from nirflow.storage.regions import Region
from nirflow.storage.store.description import Placed
from nirflow.storage.writing import Block, FileDraft, Piece, Writing


class NpyDraft(FileDraft):
    def __init__(self, members: Sequence[Placed], largest: int) -> None:
        self.names = [placed.key for placed in members]
        self.pieces = [Piece.of(p.path, p.array, largest, p.observable, p.column) for p in members]
        self.headers = [header_of(piece.array, show(piece.path)) for piece in self.pieces]

    def write(self, path: str, writing: Writing) -> None:
        with open(path, "r+b") as file:
            writing.approve(self.pour(0, file, os.path.dirname(path), writing))

    def pour(self, position: int, file: IO[bytes], scratch: str, writing: Writing) -> list[Finding]:
        """One array, front to back. Blocks that suit the source but not that order are first put together."""
        piece = self.pieces[position]
        file.write(self.headers[position])
        if all(size == 1 for size in piece.tiling.block[: _last_cut(piece)]):
            return self._each(piece, lambda _, values: file.write(_bytes(values)), writing)
        with tempfile.TemporaryFile(dir=scratch) as spool:
            findings = self._each(piece, lambda region, values: _scatter(piece, region, values, spool), writing)
            spool.seek(0)
            shutil.copyfileobj(spool, file, MIB)
        return findings

    def _each(self, piece: Piece, put: Callable[[Region, Values], object], writing: Writing) -> list[Finding]:
        findings: list[Finding] = []

        def take(loaded: tuple[int, Values, list[Finding]]) -> None:
            number, values, found = loaded
            put(piece.tiling.region(number), values)
            findings.extend(found)
            writing.advance(values.nbytes, False)

        if piece.array.nbytes:
            writing.runner.each(_load, writing.blocks([piece]), take, self.cost)
        return findings


class NpzDraft(NpyDraft):
    def __init__(self, members: Sequence[Placed], largest: int, level: int | None) -> None:
        """`level` is deflate's, or None for no compression."""
        super().__init__(members, largest)
        self.level = level

    def write(self, path: str, writing: Writing) -> None:
        findings: list[Finding] = []
        method = zipfile.ZIP_STORED if self.level is None else zipfile.ZIP_DEFLATED
        with open(path, "r+b") as file, zipfile.ZipFile(file, "w", method, compresslevel=self.level) as archive:
            archive.comment = b"" if DESCRIPTION in self.names else TENSORS
            for position, name in enumerate(self.names):
                # Opened by name, a member is dated 1980, so that the bytes depend on the content alone.
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    findings += self.pour(position, member, os.path.dirname(path), writing)
        writing.approve(findings)


def _load(block: Block) -> tuple[int, Values, list[Finding]]:
    region = block.piece.tiling.region(block.number)
    values = block.piece.array.read(region)
    return block.number, values, block.probe(region, values) if block.probe else []


def _last_cut(piece: Piece) -> int:
    """The last axis along which there are several blocks."""
    return max((axis for axis, count in enumerate(piece.tiling.grid) if count > 1), default=0)


def _scatter(piece: Piece, region: Region, values: Values, file: IO[bytes]) -> None:
    axis, strides = _last_cut(piece), regions.strides(piece.array.shape)
    first = sum(part.start * stride for part, stride in zip(region, strides))
    runs = values.reshape(math.prod(values.shape[:axis]), -1)
    for index, run in zip(np.ndindex(values.shape[:axis]), runs):
        file.seek((first + sum(i * stride for i, stride in zip(index, strides))) * values.itemsize)
        file.write(_bytes(run))


def _bytes(values: Values) -> memoryview:
    return values.reshape(-1).view(np.uint8).data
