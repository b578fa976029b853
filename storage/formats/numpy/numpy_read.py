"""This module reads an `.npy` or `.npz` file through NumPy and `zipfile`, with none of nirflow's own parsing."""

import functools
import io
import math
import os
import struct
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Array, Values, view_of
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DamageError, DataError, naming
from nirflow.storage.files.member_cache import MemberCache
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.formats.numpy import listing
from nirflow.storage.formats.numpy.listing import ZIP_ERRORS, Inventory, open_zip
from nirflow.storage.limits import KIB, MIB

PICKLED = "pickled Python objects, which could run code"
LONGEST_HEADER = 64 * KIB
HEADER_ERRORS = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)
"""NumPy raises these for a header that is not one."""

_MAGIC = np.lib.format.MAGIC_PREFIX
_SMALL = 256 * KIB  # up to this size, an array is loaded whole for any part of it


def inventory(source: Source) -> Inventory:
    """List the file by its headers alone. A member's checksum is checked when the first of its values is read."""
    found = Inventory()
    with naming(source.location):
        if source.read(0, len(_MAGIC)) == _MAGIC:
            with io.BufferedReader(SourceFile(source)) as file:
                _add_array(found, "", _SavedBytes(source, None, 0), file)
            return found
        raw, starts = io.BufferedReader(SourceFile(source)), {}
        archive = open_zip(raw)
        members, found.others = listing.members_by_name(archive)
        for name, info in members.items():
            with _unzipping(info), archive.open(info) as file:
                starts[info] = raw.tell()
                if file.read(len(_MAGIC)) == _MAGIC:
                    file.seek(0)
                    _add_array(found, name, _SavedBytes(source, info, starts[info]), file)
                else:
                    found.others.append(f"{info.filename} (no array)")
        found.others += listing.list_non_members(source, archive, starts)
        found.comment = archive.comment
    return found


def _add_array(found: Inventory, name: str, content: "_SavedBytes", file: IO[bytes]) -> None:
    subject = f"{name}.npy" if content.info else "it"
    try:
        shape, is_fortran, dtype = _read_header(file)
        if min(shape, default=0) < 0 or dtype.subdtype:
            raise ValueError(f"it declares {dtype} of shape {shape}")
    except (*HEADER_ERRORS, struct.error) as error:
        raise DataError(f"{subject} has a damaged header: {' '.join(str(error).split())[:100]}") from None
    if dtype.hasobject:
        found.others.append(f"{name or 'the array'} ({PICKLED})")
        return
    limits.check(math.prod(filter(None, shape)) * max(1, dtype.itemsize), limits.DECLARED_BYTES, "its shape")
    found.arrays[name] = array = _MappedArray(content, file.tell(), shape, dtype, is_fortran)
    if (rest := content.size - file.tell() - array.nbytes) < 0:
        raise DataError(f"{subject} is truncated: {dtype} of shape {shape} lacks {-rest:,} bytes")
    if rest:
        found.others.append(listing.describe_trailing_bytes(name, rest))


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(file, max_header_size=LONGEST_HEADER)
    (length,) = struct.unpack("<I", file.read(4))
    if version not in ((2, 0), (3, 0)) or length > LONGEST_HEADER:
        raise ValueError(f"it has the version {version} and the length {length}")
    text = file.read(length)
    if version == (3, 0):  # NumPy has no public reader for this header, which is that of version 2 in UTF-8
        text = text.decode().encode("ascii", "backslashreplace")
    stream = io.BytesIO(struct.pack("<I", len(text)) + text)
    return np.lib.format.read_array_header_2_0(stream, max_header_size=len(text))


@contextmanager
def _unzipping(info: zipfile.ZipInfo) -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS as error:
        raise DamageError(f"the member {info.filename} is damaged: {error}") from None
    except RuntimeError as error:
        raise DataError(f"the member {info.filename} cannot be unzipped: {error}") from None


@dataclass(frozen=True)
class _ZipKey:
    """A _ZipKey stands for one opening of a zip file in one process, in which its directory is parsed once."""

    token: str
    pid: int
    source: Source = field(compare=False)


@functools.lru_cache(4)
def _open_cached(key: _ZipKey) -> zipfile.ZipFile:
    return open_zip(io.BufferedReader(SourceFile(key.source)))


class _SavedBytes:
    """A _SavedBytes holds the bytes of one array: a whole file, or the member whose data begins at `start`."""

    def __init__(self, source: Source, info: zipfile.ZipInfo | None, start: int) -> None:
        self.source, self.info, self.start = source, info, start
        self.size = info.file_size if info else source.stat.size
        is_packed = info is not None and info.compress_type != zipfile.ZIP_STORED
        self.cache = MemberCache(is_packed or source.read_location.volume.remote) if self.size > _SMALL else None

    def read_all(self) -> Iterator[bytes]:
        if self.info is None:
            yield from (self.source.read(at, at + 4 * MIB) for at in range(0, self.size, 4 * MIB))
            return
        key = _ZipKey(self.source.token, os.getpid(), self.source)
        with _unzipping(self.info), _open_cached(key).open(self.info.filename) as file:
            count = 0
            while part := file.read(MIB):
                count += len(part)
                yield part
            if count != self.size:
                raise zipfile.BadZipFile(f"it has {count:,} of {self.size:,} bytes")

    @contextmanager
    def on_disk(self) -> Iterator[tuple[IO[bytes], int]]:
        """Yield a local file that has the bytes, and their place in it."""
        assert self.cache is not None
        entry = self.cache.load(self.read_all) if self.info or self.cache.keeps_bytes else None
        if entry and entry.file:
            yield entry.file, 0
        else:
            with open(self.source.read_location.path, "rb") as file:
                yield file, self.start


class _MappedArray(Array):
    """A _MappedArray maps a short stretch of the file at a time, so that pages once read do not stay resident."""

    def __init__(
        self, content: _SavedBytes, offset: int, shape: regions.Shape, dtype: np.dtype[np.generic], is_fortran: bool
    ) -> None:
        self.content, self.offset, self.order = content, offset, -1 if is_fortran else 1
        self.stored = tuple(map(int, shape))[:: self.order]
        super().__init__(self.stored[:: self.order], dtype, self._stretch(64 * KIB, dtype.itemsize)[:: self.order])

    def slabs(self, region: Region) -> Iterator[tuple[Region, Region]]:
        """Cut `region` into slabs in the order of the file."""
        cell = regions.grown(self.block[:: self.order], self.stored, SLAB // max(1, self.dtype.itemsize))
        for _, _, within in regions.cells(region[:: self.order], cell):
            yield regions.shifted(within[:: self.order], region), within[:: self.order]

    def read_into(self, region: Region, out: Values) -> None:
        source = self.content.source
        if not self.dtype.itemsize:
            return
        with naming(source.location), source.checking_unchanged():
            if self.content.size <= _SMALL:
                file = io.BytesIO(b"".join(self.content.read_all()))
                out[...] = np.load(file, allow_pickle=False, max_header_size=LONGEST_HEADER)[*region, ...]
            else:
                self._copy(region[:: self.order], out if self.order == 1 else out.T)

    def _stretch(self, nbytes: int, itemsize: int) -> regions.Shape:
        return regions.grown((1,) * len(self.stored), self.stored, nbytes // max(1, itemsize))

    def _copy(self, region: Region, out: Values) -> None:
        """Copy `region` into `out`, both of which have their axes in the file's order."""
        cell = self._stretch(SLAB, self.dtype.itemsize)
        with self.content.on_disk() as (file, start):
            for index, in_cell, within in regions.cells(region, cell):
                corner = [number * size for number, size in zip(index, cell)]
                shape = tuple(min(size, whole - at) for size, whole, at in zip(cell, self.stored, corner))
                first = int(np.ravel_multi_index(corner, self.stored)) if corner else 0
                offset = start + self.offset + first * self.dtype.itemsize
                view_of(out, within)[...] = view_of(np.memmap(file, self.dtype, "r", offset, shape), in_cell)
