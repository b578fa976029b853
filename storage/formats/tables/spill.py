"""A table has to be parsed from its start, so its columns are parsed once and kept in a temporary file."""

import functools
import itertools
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region, Shape, grown
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.errors import BusyError, StorageError, naming
from nirflow.storage.files.atomic_file import clear_drafts, drop_draft, new_draft
from nirflow.storage.files.local import LocalVolume
from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats.tables.table import check_held
from nirflow.storage.limits import KIB, MIB
from nirflow.storage.model.document import Document, mapped

Parse = Callable[[Source, "Spill"], Document]
"""Allots the same arrays in the same order each time that it is given one source."""

_CLOSE, _SPAN = 2**10, 2**17
"""The widest gap between values that are written at once, and the most values that such a write covers."""
_KEPT = 4
_again: dict[str, "_File"] = {}
"""The last few that this process had to parse again, by their source's token."""
_lock = threading.Lock()


def parsed(source: Source, parse: Parse) -> Document:
    """A small table is held in memory, unless the source is `keep_lazy`."""
    spill = Spill(source, parse)
    document = spill.fill()
    if source.keep_lazy or document.nbytes > min(MIB, 64 * KIB + source.stat.size):
        return document

    def loaded(_: object, item: Any) -> Any:
        if isinstance(item, Array):
            return InMemory(item.read())
        return replace(item, **{name: InMemory(column.read()) for name, column in item.columns.items()})

    document.tree, document.extras = mapped(document.tree, loaded), mapped(document.extras, loaded)
    return document


class Spill:
    """The file goes with the object that made it. A copy in another process that misses it parses the source again."""

    def __init__(self, source: Source, parse: Parse) -> None:
        self.source, self.parse, self.size = source, parse, 0
        self.min_read_bytes = 0
        """Of its arrays, for a `parse` that holds more than its parts."""
        self.file: _File | None = _File()
        self.path = self.file.path

    def fill(self) -> Document:
        with self.source.checking_unchanged(), open(self.path, "r+b") as self._writer:
            try:
                return self.parse(self.source, self)
            finally:
                vars(self).pop("_writer").flush()

    def allot(self, shape: Shape, dtype: DTypeLike) -> "Spilled":
        array = Spilled(self, self.size, shape, dtype)
        self.size += array.nbytes
        return array

    def put(self, array: "Spilled", position: int, values: Values) -> None:
        """Write `values` from a row-major position on."""
        with naming(self.path):
            self._writer.seek(array.offset + position * array.dtype.itemsize)
            self._writer.write(np.ascontiguousarray(values, array.dtype).data)

    def scatter(self, positions: Values, columns: dict["Spilled", Values]) -> None:
        """Writes values at row-major positions in any order. Those that lie close together are written at once."""
        order = np.argsort(positions, kind="stable")
        positions = positions[order]
        apart = np.flatnonzero((np.diff(positions) > _CLOSE) | (np.diff(positions // _SPAN) > 0)) + 1
        for start, stop in itertools.pairwise([0, *apart.tolist(), len(order)] if len(order) else []):
            first, length = int(positions[start]), int(positions[stop - 1] - positions[start]) + 1
            for array, values in columns.items():
                span = own = values[order[start:stop]]
                if length > len(own):
                    span = np.zeros(length, array.dtype)
                    with naming(self.path):
                        self._writer.seek(array.offset + first * array.dtype.itemsize)
                        self._writer.readinto(span.data)
                    span[positions[start:stop] - first] = own
                self.put(array, first, span)

    def read_into(self, array: "Spilled", region: Region, out: Values) -> None:
        try:
            return self._read_into(array, region, out)
        except StorageError:
            if self.file is not None and os.path.exists(self.path):
                raise
        with _lock, naming(self.source.location):
            if (file := _again.pop(self.source.token, None)) is None or not os.path.exists(file.path):
                (fresh := Spill(self.source, self.parse)).fill()
                self.source.check_unchanged()
                file = fresh.file
            assert file is not None
            self.file, self.path, _again[self.source.token] = file, file.path, file
            for token in list(_again)[:-_KEPT]:
                del _again[token]
        return self._read_into(array, region, out)

    def _read_into(self, array: "Spilled", region: Region, out: Values) -> None:
        file = Source(Location(LocalVolume(), self.path), Stat(False, self.size))
        file.checked_later = True
        try:
            Contiguous(file, array.offset, array.shape, array.dtype).read_into(region, out)
        except BusyError:
            raise StorageError("the temporary file of a table is gone or cut short", self.path) from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"file": None}


class Spilled(Array):
    is_on_own_disk = True

    def __init__(self, spill: Spill, offset: int, shape: Shape, dtype: DTypeLike) -> None:
        super().__init__(shape, dtype, grown((1,) * len(shape), shape, 8 * KIB), spill.min_read_bytes)
        self.spill, self.offset = spill, offset

    def read_into(self, region: Region, out: Values) -> None:
        self.spill.read_into(self, region, out)

    def section(self, start: int, shape: Shape) -> "Spilled":
        """Gives the values from a row-major position on as an array of their own."""
        return Spilled(self.spill, self.offset + start * self.dtype.itemsize, shape, self.dtype)


class Tape:
    """Holds parsed parts until it is known where they belong."""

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
        """Gives the type that holds a column of all parts. Integers are floats in the parts where some are missing."""
        dtypes = {part[name][1] for part in self.parts} or {np.dtype(np.float64)}
        dtype = np.result_type(*dtypes)
        if dtype.kind == "f" and len(dtypes) > 1:
            for part in self:
                check_held(part[name], dtype)
        return dtype


@contextmanager
def tape() -> Iterator[Tape]:
    with tempfile.SpooledTemporaryFile(MIB) as file:
        yield Tape(file)


class _File:
    def __init__(self) -> None:
        self.path = new_draft(_place(tempfile.gettempdir()))
        weakref.finalize(self, _remove, self.path, os.getpid())
        os.chmod(self.path, 0o600)


@functools.cache
def _place(folder: str) -> Location:
    """On first use, clears away what killed runs left."""
    place = Location(LocalVolume(), f"{folder}/tables-{os.getuid()}")
    clear_drafts(place)
    return place


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        drop_draft(path)
        with suppress(OSError):
            os.rmdir(os.path.dirname(path))
