"""This module writes a tree as an HDF5 file. Workers compress the chunks, and h5py only places them."""

import functools
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from imagecodecs import deflate_encode

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array
from nirflow.storage.arrays.tiling import chunks_of, fastest_adequate
from nirflow.storage.files.local import start_writeback
from nirflow.storage.formats.compression import Compression
from nirflow.storage.formats.hdf5.layout import Hdf5Contents, encode_text
from nirflow.storage.formats.hdf5.values import to_storable
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import Path, leaves, show_path
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.observables import Observable
from nirflow.storage.writing import Block, FileDraft, OutputArray, WriteOptions, Writing, bundle_blocks

Role = tuple[Path, Observable | None, str]
"""It has an array's path in the document, its observable and its column."""


@dataclass(frozen=True)
class _EncodedBlock:
    position: int
    nbytes: int
    parts: list[tuple[regions.Region, Any]]
    """This has each chunk's place and compressed bytes, or one region's values for HDF5 to compress."""
    findings: list[Finding]


class Hdf5Draft(FileDraft):
    """An Hdf5Draft plans a file that holds exactly `tree`.

    `roles` has an entry, by HDF5 path, for each dataset that is an array of the document's tree.
    """

    def __init__(self, tree: Hdf5Contents, roles: Mapping[str, Role], options: WriteOptions) -> None:
        self.tree = to_storable(tree)
        self.compression = Compression.parse(options.compression)
        self.outputs, self.paths = [], []
        for keys, array in leaves(self.tree.root):
            if isinstance(array, Array) and array.size and not array.is_text:
                path = f"/{show_path(keys)}"
                where, observable, column = roles.get(path, ((path,), None, ""))
                self.outputs.append(OutputArray.of(where, array, options.largest_block, observable, column))
                self.paths.append(path)

    def write(self, path: str, writing: Writing) -> None:
        # A proof only plans the file, and has no memory set aside for h5py in this process.
        from nirflow.storage.formats.hdf5.skeleton import Skeleton, h5py_dtype

        findings: list[Finding] = []
        chunks = {where: output.tiling.chunk for where, output in zip(self.paths, self.outputs)}
        with _GuardedFile(path, "r+") as disk, Skeleton(self.tree, chunks, self.compression).create(disk) as file:
            dataset = functools.lru_cache(1)(lambda position: file[encode_text(self.paths[position])])

            def place(blocks: list[_EncodedBlock]) -> None:
                for block in blocks:
                    for region, part in block.parts:
                        if isinstance(part, np.ndarray):
                            dataset(block.position)[region] = part.view(h5py_dtype(part.dtype))
                        else:
                            dataset(block.position).id.write_direct_chunk([axis.start for axis in region], part)
                        disk.check()
                    findings.extend(block.findings)
                    writing.advance(block.nbytes, False)

            own_chunks = {position for position, where in enumerate(self.paths) if where in self.tree.chunking}
            work = functools.partial(_encode, self.compression, own_chunks)
            writing.executor.each(work, bundle_blocks(writing.blocks(self.outputs)), place, self.cost)
        disk.check()
        if (user_block := self.tree.user_block) is not None:
            with open(path, "r+b") as start:
                start.writelines(
                    user_block.read(box).data for box, _ in user_block.slabs(regions.whole(user_block.shape))
                )
        writing.approve(findings)


def _encode(compression: Compression, own_chunks: set[int], blocks: list[Block]) -> list[_EncodedBlock]:
    """Encode blocks. `own_chunks` has the positions of the arrays whose dataset is not chunked as they are tiled."""
    return [_encode_block(compression, block, block.position in own_chunks) for block in blocks]


def _encode_block(compression: Compression, block: Block, has_own_chunks: bool) -> _EncodedBlock:
    tiling, level = block.output.tiling, compression.level
    region = tiling.region(block.number)
    with block.loaded() as (values, findings):
        if compression.name != "gzip" or not region or has_own_chunks:
            return _EncodedBlock(block.position, values.nbytes, [(region, values.copy())], findings)
        if level is None:  # on noisy signals, trying harder gains nothing
            level = fastest_adequate((1, 4), deflate_encode, values, slack=0.01)
        chunks = chunks_of(values, tiling.chunk)
        parts = [(regions.shifted(within, region), deflate_encode(data, level)) for _, within, data in chunks]
        return _EncodedBlock(block.position, values.nbytes, parts, findings)


class _GuardedFile(io.FileIO):
    """A _GuardedFile hides failed writes from HDF5, which can crash after one, until `check` reports them."""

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
