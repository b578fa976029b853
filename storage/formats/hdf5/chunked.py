"""This module reads large HDF5 datasets lazily. It fetches and inflates chunks outside h5py's global lock."""

import collections
import math
import os
import threading

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError, naming
from nirflow.storage.files.source import Source
from nirflow.storage.formats.hdf5 import filters, sandbox
from nirflow.storage.formats.hdf5.layout import ChunkTable, Dataset

_CHUNKS_AT_ONCE = 4096


class Hdf5Array(Array):
    """An Hdf5Array reads one dataset. If it is `plain`, or its source is, h5py undoes every filter that it can.

    `refusal` is raised on reading, for a file that may be inspected and planned but not read.
    """

    def __init__(self, source: Source, dataset: Dataset, refusal: str | None, plain: bool = False) -> None:
        chunk_bytes = math.prod(dataset.chunk or ()) * dataset.dtype.itemsize
        super().__init__(dataset.shape, dataset.dtype, dataset.chunk, chunk_bytes)
        self.source, self.dataset, self.refusal, self.chunk_bytes = source, dataset, refusal, chunk_bytes
        self.plain = plain or source.plain

    def read_into(self, region: Region, out: Values) -> None:
        with naming(self.source.location), self.source.checking_unchanged():
            if self.refusal:
                raise DataError(self.refusal)
            count = _CHUNKS_AT_ONCE * math.prod(self.block)
            if not self.dataset.direct:  # the library spends some KiB on each chunk of a read, however small it is
                slab = SLAB // self.dtype.itemsize
                count = min(count, slab) if self.dataset.chunk else slab
            for _, _, within in regions.cells(region, regions.grown(self.block, self.shape, count)):
                if self.dataset.direct:
                    self._read_chunks(regions.shifted(within, region), out[within])
                else:
                    out[within] = self._read_with_h5py(regions.shifted(within, region))

    def _read_chunks(self, region: Region, out: Values) -> None:
        cells = list(regions.cells(region, self.block))
        written, spans, skipped = self._locate([index for index, _, _ in cells])
        if len(written) < len(cells):
            out[...] = np.frombuffer(self.dataset.fill, self.dtype)
        codes = self.dataset.filters
        needed = filters.buffer_size(codes, self.chunk_bytes)
        in_place = len(cells) == 1 and out.shape == self.block and out.flags.c_contiguous and needed == out.nbytes
        buffer = out.reshape(-1).view(np.uint8) if in_place else np.empty(needed, np.uint8)
        for number, raw, mask in zip(written, self.source.ranges(spans), skipped):
            _, in_chunk, within = cells[number]
            try:
                data = filters.decode_chunk(raw, codes, mask, self.dtype.itemsize, self.chunk_bytes, buffer)
                if not (in_place and data is buffer):
                    _copy(out[within], np.ndarray(self.block, self.dtype, data)[in_chunk])
            except (RuntimeError, ValueError):
                # The library either knows a rare layout that we do not, or says what is wrong.
                out[within] = self._read_with_h5py(regions.shifted(within, region))

    def _locate(self, indices: list[regions.Shape]) -> tuple[list[int], list[tuple[int, int]], list[int]]:
        """Return which of these chunks were written, in file order, with their byte spans and skipped filters."""
        table = _chunk_table(self.source, self.dataset)
        if not table.position.size:
            return [], [], []
        wanted = np.array(indices) @ np.array(regions.strides(regions.count(self.shape, self.block)))
        rows = np.minimum(np.searchsorted(table.position, wanted), table.position.size - 1)
        (written,) = np.nonzero(table.position[rows] == wanted)
        written = written[np.argsort(table.offset[rows[written]])]
        rows = rows[written]
        spans = zip(table.offset[rows].tolist(), (table.offset[rows] + table.size[rows]).tolist())
        return written.tolist(), list(spans), table.skipped[rows].tolist()

    def _read_with_h5py(self, region: Region) -> Values:
        prefetched = {}
        # Small chunks are fetched together. A large one gains nothing from that, and would be held twice more.
        has_small_chunks = self.dataset.chunk and self.chunk_bytes <= SLAB
        if has_small_chunks and self.source.read_location.volume.remote and not self.source.plain:
            _, spans, _ = self._locate([index for index, _, _ in regions.cells(region, self.block)])
            prefetched = {start: bytes(data) for (start, _), data in zip(spans, self.source.ranges(spans))}
        nbytes = math.prod(regions.extent(region)) * self.dtype.itemsize + self.chunk_bytes
        try:
            values: Values = sandbox.call(
                self.source, "values", self.dataset, region, self.plain, nbytes=nbytes, known=prefetched
            )
        except DataError as error:
            where = self.dataset.path.decode(errors="replace") + regions.describe(region)
            raise DataError(f"{where} cannot be read; {error.cause}") from None
        return values


def _copy(out: Values, values: Values) -> None:
    """Copy a short row as one opaque item, which NumPy does much faster. h5py's chunks are narrow."""
    row = out.shape[-1] * out.itemsize
    if row <= 256 and out.strides[-1] == out.itemsize:
        out, values = out.view(f"V{row}"), values.view(f"V{row}")
    out[...] = values


class _ChunkTableCache:
    """This caches chunk indexes by file and dataset. Arrays carry no long ones, so that they stay small to send."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.tables = collections.OrderedDict[tuple[str, bytes], ChunkTable]()
        self.chunks = 0

    def __call__(self, source: Source, dataset: Dataset) -> ChunkTable:
        if dataset.table is not None:
            return ChunkTable.unpack(dataset.table)
        key = (source.token, dataset.path)
        if (table := self.tables.get(key)) is not None:
            return table
        with self.lock:
            if key not in self.tables:
                while len(self.tables) > 1024 or (len(self.tables) > 3 and self.chunks > 250_000):
                    self.chunks -= self.tables.popitem(last=False)[1].position.size
                nbytes = source.stat.size // 1000 + math.prod(dataset.chunk or ()) * dataset.dtype.itemsize
                columns = sandbox.call(source, "chunks", dataset, nbytes=nbytes)
                self.tables[key] = ChunkTable.unpack(columns)
                self.chunks += self.tables[key].position.size
            return self.tables[key]


_chunk_table = _ChunkTableCache()
