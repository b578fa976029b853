"""Writes a tree as an HDF5 file. Workers compress the chunks, and h5py only places them."""

import functools
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from imagecodecs import deflate_encode

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array
from nirflow.storage.arrays.chunks import chunks_of, fastest_adequate
from nirflow.storage.files.local import start_writeback
from nirflow.storage.formats.compression import Compression
from nirflow.storage.formats.hdf5.layout import Tree, child
from nirflow.storage.formats.hdf5.values import raw, storable
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import Path
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.observables import Observable
from nirflow.storage.writing import Block, FileDraft, OutputArray, WriteOptions, Writing, bundle_blocks

Role = tuple[Path, Observable | None, str]
"""An array's path in the document, its observable and its column."""


@dataclass(frozen=True)
class _Encoded:
    position: int
    nbytes: int
    parts: list[tuple[regions.Region, Any]]
    """Each chunk's place and compressed bytes, or one region's values for HDF5 to compress."""
    findings: list[Finding]


class Hdf5Draft(FileDraft):
    """`tree` is all that the file will hold.

    `roles` has an entry, by HDF5 path, for each dataset that is an array of the document's tree.
    """

    def __init__(self, tree: Tree, roles: Mapping[str, Role], options: WriteOptions) -> None:
        self.tree = storable(tree)
        self.compression = Compression.parse(options.compression)
        self.pieces, self.paths = [], []
        for path, array in _datasets(self.tree.root, "/"):
            if array.size and not array.is_text:
                where, observable, column = roles.get(path, ((path,), None, ""))
                self.pieces.append(OutputArray.of(where, array, options.largest_block, observable, column))
                self.paths.append(path)

    def write(self, path: str, writing: Writing) -> None:
        # A proof only plans the file, and has no memory set aside for h5py in this process.
        from nirflow.storage.formats.hdf5.skeleton import Skeleton, for_h5py

        findings: list[Finding] = []
        chunks = {where: piece.tiling.chunk for where, piece in zip(self.paths, self.pieces)}
        with _Disk(path, "r+") as disk, Skeleton(self.tree, chunks, self.compression).created(disk) as file:
            dataset = functools.lru_cache(1)(lambda position: file[raw(self.paths[position])])

            def place(blocks: list[_Encoded]) -> None:
                for block in blocks:
                    for region, part in block.parts:
                        if isinstance(part, np.ndarray):
                            dataset(block.position)[region] = part.view(for_h5py(part.dtype))
                        else:
                            dataset(block.position).id.write_direct_chunk([axis.start for axis in region], part)
                        disk.check()
                    findings.extend(block.findings)
                    writing.advance(block.nbytes, False)

            own_chunks = {position for position, where in enumerate(self.paths) if where in self.tree.chunking}
            work = functools.partial(_encode, self.compression, own_chunks)
            writing.executor.each(work, bundle_blocks(writing.blocks(self.pieces)), place, self.cost)
        disk.check()
        if (front := self.tree.user_block) is not None:
            with open(path, "r+b") as start:
                start.writelines(front.read(box).data for box, _ in front.slabs(regions.whole(front.shape)))
        writing.approve(findings)


def _datasets(group: dict[str, Any], path: str) -> Iterator[tuple[str, Array]]:
    for name, item in group.items():
        yield from (_datasets(item, child(path, name)) if isinstance(item, dict) else [(child(path, name), item)])


def _encode(compression: Compression, own_chunks: set[int], blocks: list[Block]) -> list[_Encoded]:
    """`own_chunks` has the positions of the pieces whose dataset is not chunked as they are tiled."""
    return [_encode_block(compression, block, block.position in own_chunks) for block in blocks]


def _encode_block(compression: Compression, block: Block, has_own_chunks: bool) -> _Encoded:
    tiling, level = block.piece.tiling, compression.level
    region = tiling.region(block.number)
    with block.loaded() as (values, findings):
        if compression.name != "gzip" or not region or has_own_chunks:
            return _Encoded(block.position, values.nbytes, [(region, values.copy())], findings)
        if level is None:  # on noisy signals, trying harder gains nothing
            level = fastest_adequate((1, 4), deflate_encode, values, slack=0.01)
        chunks = chunks_of(values, tiling.chunk)
        parts = [(regions.shifted(within, region), deflate_encode(data, level)) for _, within, data in chunks]
        return _Encoded(block.position, values.nbytes, parts, findings)


class _Disk(io.FileIO):
    """Hides failed writes from HDF5, which can crash after one, until `check` reports them."""

    failure: OSError | None = None
    unflushed = 0

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        size = rest.nbytes
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        self.unflushed += size
        if self.unflushed > 8 * MIB:
            self.unflushed = 0
            start_writeback(self.fileno())
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0

    def check(self) -> None:
        if self.failure:
            raise self.failure
