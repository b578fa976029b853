"""Writes a tree as an HDF5 file. Workers compress the chunks, and h5py only places them."""

import functools
import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from imagecodecs import deflate_encode

from nirflow.storage import regions
from nirflow.storage.array import Array, Values
from nirflow.storage.chunks import chunks_of, fastest_adequate
from nirflow.storage.document import Path
from nirflow.storage.files.local import start_writeback
from nirflow.storage.findings import Finding
from nirflow.storage.hdf5.compression import Compression
from nirflow.storage.hdf5.layout import EMPTY, FLAG, Tree, child
from nirflow.storage.hdf5.values import storable
from nirflow.storage.limits import MIB
from nirflow.storage.observables import Observable
from nirflow.storage.writing import Block, FileDraft, Piece, WriteOptions, Writing, bundled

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
                self.pieces.append(Piece.of(where, array, options.largest_block, observable, column))
                self.paths.append(path)

    def write(self, path: str, writing: Writing) -> None:
        findings: list[Finding] = []
        front = self.tree.user_block
        settings = {"track_order": True, "rdcc_nbytes": 0, "userblock_size": 0 if front is None else front.size}
        with _Disk(path, "r+") as disk, h5py.File(disk, "w", **settings) as file:
            self._lay_out(file, self.tree.root, "/", dict(zip(self.paths, self.pieces)))
            dataset = functools.lru_cache(1)(lambda position: file[_raw(self.paths[position])])

            def place(blocks: list[_Encoded]) -> None:
                for block in blocks:
                    for region, part in block.parts:
                        if isinstance(part, np.ndarray):
                            dataset(block.position)[region] = part.view(_for_h5py(part.dtype))
                        else:
                            dataset(block.position).id.write_direct_chunk([axis.start for axis in region], part)
                        disk.check()
                    findings.extend(block.findings)
                    writing.advance(block.nbytes, False)

            own_chunks = {position for position, where in enumerate(self.paths) if where in self.tree.chunking}
            work = functools.partial(_encode, self.compression, own_chunks)
            writing.runner.each(work, bundled(writing.blocks(self.pieces)), place, self.cost)
        disk.check()
        if front is not None:
            with open(path, "r+b") as start:
                start.writelines(front.read(box).data for box, _ in front.slabs(regions.whole(front.shape)))
        writing.approve(findings)

    def _lay_out(self, group: Any, members: dict[str, Any], path: str, pieces: dict[str, Piece]) -> None:
        self._annotate(group, path)
        for name, item in members.items():
            where, raw = child(path, name), name if name.isprintable() else _raw(name)
            if isinstance(item, dict):
                self._lay_out(group.create_group(raw, track_order=True), item, where, pieces)
                continue
            # Only a dataset that tracks the order of its attributes keeps that, and can have one of over 64 KiB.
            settings: dict[str, Any] = {"track_order": where in self.tree.attributes}
            if where in self.tree.fill_values:
                settings["fillvalue"] = self.tree.fill_values[where].read()[0]
            if where in self.tree.chunking:
                chunk, largest = self.tree.chunking[where]
                settings |= {"chunks": tuple(chunk), "maxshape": tuple(None if most < 0 else most for most in largest)}
            if piece := pieces.get(where):
                settings |= _filters(self.compression, settings.get("chunks", piece.tiling.chunk), item.dtype)
                settings |= {"shape": item.shape, "dtype": _for_h5py(item.dtype)}
            else:
                settings["data"] = as_written(item)
            self._annotate(group.create_dataset(raw, **settings), where)

    def _annotate(self, item: Any, path: str) -> None:
        for name, value in self.tree.attributes.get(path, {}).items():
            key = name if name.isprintable() else _raw(name)
            if not isinstance(value, dict):
                item.attrs.create(key, as_written(value))
            elif EMPTY in value:
                item.attrs.create(key, h5py.Empty(as_written(value[EMPTY]).dtype))
            else:
                bits, scalar = h5py.h5t.STD_B8LE, h5py.h5s.create(h5py.h5s.SCALAR)
                h5py.h5a.create(item.id, _raw(name), bits, scalar).write(np.array(value[FLAG], np.uint8), bits)


def _datasets(group: dict[str, Any], path: str) -> Iterator[tuple[str, Array]]:
    for name, item in group.items():
        yield from (_datasets(item, child(path, name)) if isinstance(item, dict) else [(child(path, name), item)])


def _raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def as_written(array: Array) -> Values:
    """Reads an array as it is handed to h5py, which takes text as bytes."""
    values = array.read()
    if not array.is_text:
        return np.asarray(values.view(_for_h5py(values.dtype)))
    noted: dict[str, Any] = dict(array.dtype.metadata or {})
    is_str = isinstance(values.flat[0], str) if values.size else noted.get("vlen") is not bytes
    items = [_raw(item) if is_str else item for item in values.flat]
    return np.array(items, h5py.string_dtype("utf-8" if is_str else "ascii")).reshape(values.shape)


def _for_h5py(dtype: np.dtype[Any]) -> Any:
    """HDF5 has no dates or durations, so h5py keeps them as opaque values that are tagged with their dtype."""
    if dtype.names and dtype.fields:
        formats = [_for_h5py(dtype[name]) for name in dtype.names]
        offsets = [dtype.fields[name][1] for name in dtype.names]
        return np.dtype({"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})
    if dtype.subdtype:
        return np.dtype((_for_h5py(dtype.base), dtype.shape))
    return h5py.opaque_dtype(dtype) if dtype.kind in "Mm" else dtype


def _filters(compression: Compression, chunk: regions.Shape, dtype: np.dtype[Any]) -> dict[str, Any]:
    # szip works on blocks of 8 numbers of up to 64 bits.
    unfit = compression.name == "szip" and (math.prod(chunk) < 8 or dtype.kind not in "biuf" or dtype.itemsize > 8)
    if compression.name == "none" or not chunk or unfit:
        return {}
    return {"chunks": chunk, "compression": compression.name, "compression_opts": compression.level}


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
