"""This module reads a dataset of variable-length rows as one flat array.

The rows lie in the file's global heap: collections that each hold some numbered objects. We walk those once
to find every row, and from then on read its bytes directly, which is many times faster than the library.
"""

import array
import bisect
import itertools
import operator
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from nirflow.storage import limits
from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError, naming
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Bytes
from nirflow.storage.formats.hdf5 import sandbox
from nirflow.storage.formats.hdf5.layout import RaggedRows
from nirflow.storage.formats.hdf5.read import lazy_array

Numbers = NDArray[np.int64]

_COLLECTION = struct.Struct("<5s3xQ")  # signature and version; size, with this header
_OBJECT = struct.Struct("<H6xQ")  # number, which is 0 for the free space at the end; size, without this header
_WINDOW = 64 * limits.KIB  # HDF5 makes a larger collection only for a single object
_MOST_ROWS = 2_000_000
_ROWS_AT_ONCE = 4096


class Ragged(Array):
    """Row r is `starts[r]:starts[r + 1]`. `offsets` says where each is in the file; without them, h5py reads."""

    def __init__(self, source: Source, rows: RaggedRows, lengths: Numbers, offsets: Numbers | None) -> None:
        self.starts = np.append(0, lengths.cumsum())
        min_read_bytes = 0 if offsets is not None else 2 * int(lengths.max(initial=0)) * rows.dtype.itemsize
        super().__init__((int(self.starts[-1]),), rows.dtype, (2**14,), min_read_bytes)
        self.source, self.rows, self.offsets = source, rows, offsets
        if self.nbytes > source.stat.size:
            raise _damaged(rows, "its rows are longer than the file")

    def read_into(self, region: Region, out: Values) -> None:
        self.read_each([(region, out)])

    def read_each(self, requests: Sequence[tuple[Region, Values]]) -> None:
        with naming(self.source.location), self.source.checking_unchanged():
            if self.offsets is not None and all(out.flags.c_contiguous for _, out in requests):
                self._fetch(itertools.chain.from_iterable(self._byte_runs(span, out) for (span,), out in requests))
                return
            for region, out in requests:
                for box, within in self.slabs(region):
                    out[within] = self._read_with_h5py(box[0]) if self.offsets is None else self.read(box)

    def _fetch(self, runs: Iterator[tuple[int, memoryview]]) -> None:
        while batch := sorted(itertools.islice(runs, _ROWS_AT_ONCE), key=operator.itemgetter(0)):
            spans = [(offset, offset + len(out)) for offset, out in batch]
            for (_, out), data in zip(batch, self.source.ranges(spans)):
                out[:] = data

    def _rows_in(self, span: slice) -> tuple[int, int]:
        starts = self.starts.data
        return bisect.bisect(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)

    def _byte_runs(self, span: slice, out: Values) -> Iterator[tuple[int, memoryview]]:
        """Yield runs of bytes in the file, each as its start and the part of `out` that it fills."""
        assert self.offsets is not None
        size, (first, last) = self.dtype.itemsize, self._rows_in(span)
        view, at, low = out.view(np.uint8).data, 0, span.start * size
        origin = self.starts.item(first) * size
        for offset, end in zip(self.offsets.data[first:last], self.starts.data[first + 1 : last + 1]):
            stop = min(end * size - low, len(view))
            while at < stop:
                run = view[at : min(stop, at + SLAB)]
                yield offset + low + at - origin, run
                at += len(run)
            origin = end * size

    def _read_with_h5py(self, span: slice) -> Values:
        first, last = self._rows_in(span)
        values: Values = sandbox.call(self.source, "joined", self.rows, first, last, nbytes=SLAB + self.min_read_bytes)
        return values[span.start - self.starts[first] : span.stop - self.starts[first]]


def open_ragged(source: Source, datasets: Sequence[RaggedRows]) -> list[Ragged]:
    """Open several datasets at once, because the rows of those that were written together share collections."""
    for rows in datasets:
        limits.check(rows.entries.shape[0], _MOST_ROWS, f"rows in {_name(rows)}")
    with source.checking_unchanged():
        if not all(rows.entries.direct for rows in datasets):
            return [Ragged(source, rows, sandbox.call(source, "lengths", rows), None) for rows in datasets]
        tables = [lazy_array(source, rows.entries).read() for rows in datasets]
        used = np.concatenate([table["collection"][table["length"] > 0] for table in tables])
        heap = _Heap(source, np.unique(used[used < source.stat.size]).tolist())
    return [
        Ragged(source, rows, table["length"].astype(np.int64), heap.offsets(rows, table))
        for rows, table in zip(datasets, tables)
    ]


class _Heap:
    """A _Heap indexes the objects that lie wholly within their collection, if that lies wholly within the file."""

    def __init__(self, source: Source, addresses: list[int]) -> None:
        self.source = source
        self.found = array.array("q", [-1, 0, 0])  # each object's key, place and size
        # Collections do not overlap, so no byte is walked twice.
        ends = [*addresses[1:], source.stat.size]
        windows = [(address, min(address + _WINDOW, end)) for address, end in zip(addresses, ends)]
        for address, end, data in zip(addresses, ends, source.ranges(windows)):
            self._walk(address, end, data)
        objects = np.frombuffer(self.found, np.int64).reshape(-1, 3)
        self.objects = objects[np.argsort(objects[:, 0], kind="stable")]

    def _walk(self, address: int, limit: int, data: Bytes) -> None:
        signature, size = _COLLECTION.unpack_from(data) if len(data) >= _COLLECTION.size else (b"", 0)
        if signature != b"GCOL\x01" or address + size > limit:
            return
        origin, at, end = address, address + _COLLECTION.size, address + size
        for _ in range(2**16):
            if at + _OBJECT.size > end:
                return
            if at + _OBJECT.size > origin + len(data):
                origin, data = at, self.source.read(at, min(at + _WINDOW, end))
            number, size = _OBJECT.unpack_from(data, at - origin)
            at += _OBJECT.size
            if not number or at + size > end:
                return
            self.found.extend((address << 16 | number, at, size))
            at += -(-size // 8) * 8

    def offsets(self, rows: RaggedRows, table: Values) -> Numbers:
        """Return where each row starts, and refuse a row that has no object of just its size."""
        keys = (table["collection"] << 16 | table["number"]).astype(np.int64)
        key, offset, size = self.objects[np.searchsorted(self.objects[:, 0], keys, "right").clip(1) - 1].T
        is_sound = (table["collection"] < self.source.stat.size) & (table["number"] < 2**16) & (key == keys)
        is_sound &= size == table["length"].astype(np.int64) * rows.dtype.itemsize
        if (wrong := ~is_sound & (table["length"] > 0)).any():
            raise _damaged(rows, f"row {wrong.argmax()} is not where the file says, or not of the length that it says")
        return np.array(offset)


def _name(rows: RaggedRows) -> str:
    return rows.entries.path.decode(errors="replace")


def _damaged(rows: RaggedRows, how: str) -> DataError:
    return DataError(f"{_name(rows)} is damaged: {how}")
