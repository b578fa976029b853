"""Finds everything in an `.npy` or `.npz` file through NumPy and `zipfile`, with none of nirflow's own parsing."""

import functools
import io
import lzma
import math
import os
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Array, Values, view_of
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DamageError, DataError, naming
from nirflow.storage.files.member_cache import OncePerProcess
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.limits import KIB, MIB

TENSORS = b"nirflow: tensors"
"""The comment of a zip file of ours whose members are the document as they stand."""
PICKLED = "pickled Python objects, which could run code"
LONGEST_HEADER = 64 * KIB
UNPARSED = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)
"""NumPy raises these for a header that is not one."""

_UNZIPPED = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, struct.error, UnicodeError)
_MAGIC = np.lib.format.MAGIC_PREFIX
_SMALL = 256 * KIB  # up to this size, an array is loaded whole for any part of it
_END_RECORD, _DESCRIPTOR = 22, 24  # the bytes that end a zip file, and the most that may follow a member


@dataclass
class Inventory:
    arrays: dict[str, Array] = field(default_factory=dict)
    """They have their members' names without `.npy`, in the file's order. That of an `.npy` file is named ""."""
    others: list[str] = field(default_factory=list)
    """Has a phrase for everything else in the file."""
    comment: bytes = b""


def inventory(source: Source) -> Inventory:
    """Reads only headers. A member's checksum is checked when the first of its values is read."""
    found = Inventory()
    with naming(source.location):
        if source.read(0, len(_MAGIC)) == _MAGIC:
            with io.BufferedReader(SourceFile(source)) as file:
                _add(found, "", _Bytes(source, None, 0), file)
            return found
        raw, starts = io.BufferedReader(SourceFile(source)), {}
        archive = open_zip(raw)
        members, found.others = members_by_name(archive)
        for name, info in members.items():
            with _unzipping(info), archive.open(info) as file:
                starts[info] = raw.tell()
                if file.read(len(_MAGIC)) == _MAGIC:
                    file.seek(0)
                    _add(found, name, _Bytes(source, info, starts[info]), file)
                else:
                    found.others.append(f"{info.filename} (no array)")
        found.others += besides_members(source, archive, starts)
        found.comment = archive.comment
    return found


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(file)
    except (*_UNZIPPED, IndexError, NotImplementedError, OSError, ValueError) as error:
        raise DataError(f"the .npz file is truncated or damaged: {error}") from None
    limits.check(len(archive.infolist()), limits.OBJECTS, "members in the file")
    return archive


def members_by_name(archive: zipfile.ZipFile) -> tuple[dict[str, zipfile.ZipInfo], list[str]]:
    """Gives the members that `np.load` reaches, and a phrase for each that a later one of its name hides."""
    members: dict[str, zipfile.ZipInfo] = {}
    hidden = []
    for info in archive.infolist():
        if info.filename.endswith("/") and not info.file_size:
            continue
        if (name := info.filename.removesuffix(".npy")) in members:
            hidden.append(f"{name} (the earlier of two members of this name)")
        members[name] = info
    return members, hidden


def besides_members(source: Source, archive: zipfile.ZipFile, starts: Mapping[zipfile.ZipInfo, int]) -> list[str]:
    """Gives phrases for comments, and for bytes that no member owns. `starts` says where members' data begins."""
    phrases = [] if archive.comment in (b"", TENSORS) else ["the zip file's comment"]
    phrases += [f"the comment of {info.filename}" for info in archive.infolist() if info.comment]
    ordered = sorted(archive.infolist(), key=lambda info: info.header_offset)
    offsets = [*(info.header_offset for info in ordered), archive.start_dir]
    stray = max(0, offsets[0])
    for info, following in zip(ordered, offsets[1:]):
        if info in starts:
            gap = following - starts[info] - info.compress_size
            stray += gap if gap > (_DESCRIPTOR if info.flag_bits & 8 else 0) else 0
    if stray:
        phrases.append(f"{stray:,} bytes outside the members (as when np.savez is called twice on one open file)")
    end = source.stat.size - _END_RECORD - len(archive.comment)
    if source.read(end, end + 4) != b"PK\x05\x06":
        phrases.append("bytes after the end of the zip file")
    return phrases


def bytes_after(name: str, count: int) -> str:
    return f"{count:,} bytes after {name or 'the array'} (as when np.save is called twice on one open file)"


def _add(found: Inventory, name: str, content: "_Bytes", file: IO[bytes]) -> None:
    subject = f"{name}.npy" if content.info else "it"
    try:
        shape, is_fortran, dtype = _header(file)
        if min(shape, default=0) < 0 or dtype.subdtype:
            raise ValueError(f"it declares {dtype} of shape {shape}")
    except (*UNPARSED, struct.error) as error:
        raise DataError(f"{subject} has a damaged header: {' '.join(str(error).split())[:100]}") from None
    if dtype.hasobject:
        found.others.append(f"{name or 'the array'} ({PICKLED})")
        return
    limits.check(math.prod(filter(None, shape)) * max(1, dtype.itemsize), limits.DECLARED_BYTES, "its shape")
    found.arrays[name] = array = _Mapped(content, file.tell(), shape, dtype, is_fortran)
    if (rest := content.size - file.tell() - array.nbytes) < 0:
        raise DataError(f"{subject} is truncated: {dtype} of shape {shape} lacks {-rest:,} bytes")
    if rest:
        found.others.append(bytes_after(name, rest))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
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
    except _UNZIPPED as error:
        raise DamageError(f"the member {info.filename} is damaged: {error}") from None
    except RuntimeError as error:
        raise DataError(f"the member {info.filename} cannot be unzipped: {error}") from None


class _Directory:
    """Stands for one opening of a zip file, whose directory is parsed once in each process."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __hash__(self) -> int:
        return hash(self.source.token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Directory) and other.source.token == self.source.token


@functools.lru_cache(4)
def _opened(directory: _Directory, pid: int) -> zipfile.ZipFile:
    return open_zip(io.BufferedReader(SourceFile(directory.source)))


class _Bytes:
    """Holds the bytes of one saved array: a whole file, or the member whose data begins at `start`."""

    def __init__(self, source: Source, info: zipfile.ZipInfo | None, start: int) -> None:
        self.source, self.info, self.start = source, info, start
        self.size = info.file_size if info else source.stat.size
        is_packed = info is not None and info.compress_type != zipfile.ZIP_STORED
        self.once = OncePerProcess(is_packed or source.bytes_at.volume.remote) if self.size > _SMALL else None

    def pieces(self) -> Iterator[bytes]:
        if self.info is None:
            yield from (self.source.read(at, at + 4 * MIB) for at in range(0, self.size, 4 * MIB))
            return
        with _unzipping(self.info), _opened(_Directory(self.source), os.getpid()).open(self.info.filename) as file:
            count = 0
            while piece := file.read(MIB):
                count += len(piece)
                yield piece
            if count != self.size:
                raise zipfile.BadZipFile(f"it has {count:,} of {self.size:,} bytes")

    @contextmanager
    def on_disk(self) -> Iterator[tuple[IO[bytes], int]]:
        """Gives a local file that has them, and their place in it."""
        assert self.once is not None
        result = self.once.run(self.pieces) if self.info or self.once.keeps_bytes else None
        with ExitStack() as stack:
            if result and result.file:
                yield result.file, 0
            else:
                yield stack.enter_context(open(self.source.bytes_at.path, "rb")), self.start


class _Mapped(Array):
    """Maps a short stretch of the file at a time, so that the pages which it has read do not stay resident."""

    def __init__(
        self, content: _Bytes, offset: int, shape: regions.Shape, dtype: np.dtype[np.generic], is_fortran: bool
    ) -> None:
        self.content, self.offset, self.order = content, offset, -1 if is_fortran else 1
        self.stored = tuple(map(int, shape))[:: self.order]
        super().__init__(self.stored[:: self.order], dtype, self._stretch(64 * KIB, dtype.itemsize)[:: self.order])

    def slabs(self, region: Region) -> Iterator[tuple[Region, Region]]:
        """Follows the order of the file."""
        cell = regions.grown(self.block[:: self.order], self.stored, SLAB // max(1, self.dtype.itemsize))
        for _, _, within in regions.cells(region[:: self.order], cell):
            yield regions.shifted(within[:: self.order], region), within[:: self.order]

    def read_into(self, region: Region, out: Values) -> None:
        source = self.content.source
        if not self.dtype.itemsize:
            return
        with naming(source.location), source.checking_unchanged():
            if self.content.size <= _SMALL:
                file = io.BytesIO(b"".join(self.content.pieces()))
                out[...] = np.load(file, allow_pickle=False, max_header_size=LONGEST_HEADER)[*region, ...]
            else:
                self._copy(region[:: self.order], out if self.order == 1 else out.T)

    def _stretch(self, nbytes: int, itemsize: int) -> regions.Shape:
        return regions.grown((1,) * len(self.stored), self.stored, nbytes // max(1, itemsize))

    def _copy(self, region: Region, out: Values) -> None:
        """Takes both with their axes in the file's order."""
        cell = self._stretch(SLAB, self.dtype.itemsize)
        with self.content.on_disk() as (file, start):
            for index, in_cell, within in regions.cells(region, cell):
                corner = [number * size for number, size in zip(index, cell)]
                shape = tuple(min(size, whole - at) for size, whole, at in zip(cell, self.stored, corner))
                first = int(np.ravel_multi_index(corner, self.stored)) if corner else 0
                offset = start + self.offset + first * self.dtype.itemsize
                view_of(out, within)[...] = view_of(np.memmap(file, self.dtype, "r", offset, shape), in_cell)
