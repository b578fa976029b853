"""This module keeps a table's columns in a scratch file, because a table can only be parsed from its start."""

import itertools
import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region, Shape, grown
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.errors import BusyError, StorageError, naming
from nirflow.storage.files.scratch import ScratchFile
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats.tables.table import check_held
from nirflow.storage.limits import KIB, MIB
from nirflow.storage.model.document import Document, mapped

Parse = Callable[[Source, "Spill"], Document]
"""It must allot the same arrays in the same order each time that it is given the same source."""

_WIDEST_GAP = 2**10  # in values, between those that are written at once
_LONGEST_WRITE = 2**17  # in values, gaps included
_parsing_again = threading.Lock()  # one table at a time, since no memory is set aside for that


def parse_into_spill(source: Source, parse: Parse) -> Document:
    """Parse a table into a document. A small one is held in memory, unless the source is `keep_lazy`."""
    spill = Spill(source, parse)
    document = spill.fill()
    if source.keep_lazy or document.nbytes > min(MIB, 64 * KIB + source.stat.size):
        return document

    def load(_: object, item: Any) -> Any:
        if isinstance(item, Array):
            return InMemory(item.read())
        return replace(item, **{name: InMemory(column.read()) for name, column in item.columns.items()})

    document.tree, document.extras = mapped(document.tree, load), mapped(document.extras, load)
    return document


class Spill:
    """A Spill lays arrays out in a scratch file. A pickled copy that misses the file parses the source again."""

    def __init__(self, source: Source, parse: Parse) -> None:
        self.source, self.parse, self.size = source, parse, 0
        self.min_read_bytes = 0
        """Its arrays get this, for a `parse` that holds more than its parts."""
        self.scratch = ScratchFile()

    def fill(self) -> Document:
        with self.source.checking_unchanged(), self.scratch.filling() as self._writer:
            try:
                return self.parse(self.source, self)
            finally:
                vars(self).pop("_writer").flush()

    def allot(self, shape: Shape, dtype: DTypeLike) -> "SpilledArray":
        array = SpilledArray(self, self.size, shape, dtype)
        self.size += array.nbytes
        return array

    def put(self, array: "SpilledArray", position: int, values: Values) -> None:
        """Write `values` from a row-major position on."""
        with naming(self.scratch.path):
            self._writer.seek(array.offset + position * array.dtype.itemsize)
            self._writer.write(np.ascontiguousarray(values, array.dtype).data)

    def scatter(self, positions: Values, columns: dict["SpilledArray", Values]) -> None:
        """Write values at row-major positions in any order. Those that lie close together are written at once."""
        order = np.argsort(positions, kind="stable")
        positions = positions[order]
        breaks = np.flatnonzero((np.diff(positions) > _WIDEST_GAP) | (np.diff(positions // _LONGEST_WRITE) > 0)) + 1
        for start, stop in itertools.pairwise([0, *breaks.tolist(), len(order)] if len(order) else []):
            first, length = int(positions[start]), int(positions[stop - 1] - positions[start]) + 1
            for array, values in columns.items():
                padded = run = values[order[start:stop]]
                if length > len(run):
                    padded = np.zeros(length, array.dtype)
                    with naming(self.scratch.path):
                        self._writer.seek(array.offset + first * array.dtype.itemsize)
                        self._writer.readinto(padded.data)
                    padded[positions[start:stop] - first] = run
                self.put(array, first, padded)

    def read_into(self, array: "SpilledArray", region: Region, out: Values) -> None:
        while True:
            with naming(self.source.location):
                location = self.scratch.find_or_remake(self._parse_again)
            file = Source(location, Stat(False, self.size))
            file.checked_later = True
            try:
                return Contiguous(file, array.offset, array.shape, array.dtype).read_into(region, out)
            except (BusyError, StorageError) as error:
                if not os.path.exists(location.path):  # the process that made it has just removed it
                    continue
                if isinstance(error, StorageError):
                    raise
                raise StorageError("the temporary file of a table is gone or cut short", location.path) from None

    def _parse_again(self) -> ScratchFile:
        spill = Spill(self.source, self.parse)
        with _parsing_again:
            spill.fill()
        self.source.check_unchanged()
        return spill.scratch


class SpilledArray(Array):
    is_on_own_disk = True

    def __init__(self, spill: Spill, offset: int, shape: Shape, dtype: DTypeLike) -> None:
        super().__init__(shape, dtype, grown((1,) * len(shape), shape, 8 * KIB), spill.min_read_bytes)
        self.spill, self.offset = spill, offset

    def read_into(self, region: Region, out: Values) -> None:
        self.spill.read_into(self, region, out)

    def section(self, start: int, shape: Shape) -> "SpilledArray":
        """Return the values from a row-major position on as an array of their own."""
        return SpilledArray(self.spill, self.offset + start * self.dtype.itemsize, shape, self.dtype)


class Tape:
    """A Tape holds parsed parts until it is known where they belong."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.parts: list[dict[str, tuple[Shape, np.dtype[Any]]]] = []

    def add(self, **columns: Values) -> None:
        self.parts.append({name: (values.shape, values.dtype) for name, values in columns.items()})
        with naming(tempfile.gettempdir()):
            for values in columns.values():
                self.file.write(values.tobytes())

    def __iter__(self) -> Iterator[dict[str, Values]]:
        position = 0
        for part in self.parts:
            self.file.seek(position)
            columns = {
                name: np.frombuffer(self.file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
                for name, (shape, dtype) in part.items()
            }
            position = self.file.tell()
            yield columns

    def dtype(self, name: str) -> np.dtype[Any]:
        """Return the type that holds a column of all parts. Integers are floats in parts where some are missing."""
        dtypes = {part[name][1] for part in self.parts} or {np.dtype(np.float64)}
        dtype = np.result_type(*dtypes)
        if dtype.kind == "f" and len(dtypes) > 1:
            for part in self:
                check_held(part[name], dtype)
        return dtype


@contextmanager
def open_tape() -> Iterator[Tape]:
    with tempfile.SpooledTemporaryFile(MIB) as file:
        yield Tape(file)
