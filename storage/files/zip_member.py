"""This module reads a member of a zip file at any position, as a source of its own."""

import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import starmap

from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.files.member_cache import MemberCache
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Bytes, Stat
from nirflow.storage.limits import KIB, MIB

HEADER_SIGNATURE, HEADER_BYTES = b"PK\x03\x04", 30

_SMALL = 256 * KIB  # up to this size, a member is read whole for any part of it
_BEST_RATIO = 1032  # deflate packs no tighter


def data_start(header_offset: int, header: Bytes) -> int:
    """Return where a member's bytes start. They follow its name and extra field, whose lengths end its header."""
    lengths = bytes(header[26:HEADER_BYTES]).ljust(4, b"\0")
    return header_offset + HEADER_BYTES + int(sum(struct.unpack("<HH", lengths)))


class Member(Source):
    """A Member is read through before its first value is given, because it has one checksum for all its bytes.

    A deflate stream has no index, so a large member is inflated once, into a nameless temporary file.
    """

    def __init__(self, archive: Source, info: zipfile.ZipInfo) -> None:
        if not self.can_read(info):
            raise DataError("it is encrypted, or compressed by a method that NumPy does not write; unzip it first")
        self.archive, self.location, self.stat = archive, archive.location, Stat(False, info.file_size)
        self.name, self.crc, self.deflated = info.filename, info.CRC, info.compress_type == zipfile.ZIP_DEFLATED
        offset = max(0, info.header_offset)
        header = archive.read(offset, offset + HEADER_BYTES)
        if len(header) < HEADER_BYTES or not header.startswith(HEADER_SIGNATURE):
            raise DataError("it is damaged: it is not where the zip file's directory says")
        self.start = data_start(offset, header)
        self.stop = self.start + info.compress_size
        if self.stop > archive.stat.size or info.file_size > info.compress_size * (_BEST_RATIO if self.deflated else 1):
            raise DataError(f"it is truncated or damaged: the file cannot hold the {info.file_size:,} bytes declared")
        self.cache = MemberCache(keeps_bytes=self.deflated) if info.file_size > _SMALL else None

    @staticmethod
    def can_read(info: zipfile.ZipInfo) -> bool:
        return not info.flag_bits & 1 and info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

    def checking_unchanged(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.archive.checking_unchanged()

    def read(self, start: int, stop: int) -> bytes:
        """Read a header. This goes no further than `stop`, and so checks nothing."""
        head = b""
        for part in self._read_checked(max(stop, 4 * KIB)):
            head += part
            if len(head) >= stop:
                break
        return head[start:stop]

    def ranges(self, spans: Sequence[tuple[int, int]]) -> Iterator[Bytes]:
        if self.cache is None:
            content = memoryview(b"".join(self._read_checked(MIB)))
            yield from (content[start:stop] for start, stop in spans)
            return
        entry = self.cache.load(lambda: self._read_checked(MIB))
        if entry.file:
            yield from (os.pread(entry.file.fileno(), stop - start, start) for start, stop in spans)
        else:
            yield from self.archive.ranges([(self.start + start, self.start + stop) for start, stop in spans])

    def check(self) -> None:
        """Refuse a member whose bytes do not match its checksum."""
        for _ in self._read_checked(MIB):
            pass

    def _read_checked(self, step: int) -> Iterator[bytes]:
        """Yield its bytes in order, at most `step` at a time, and then check its size and checksum."""
        crc = size = 0
        try:
            for part in self._inflate(step):
                size += len(part)
                if size > self.stat.size:
                    break
                crc = zlib.crc32(part, crc)
                yield part
        except zlib.error as error:
            raise DamageError(f"the member {self.name} is damaged: {error}") from None
        if (size, crc) != (self.stat.size, self.crc):
            raise DamageError(f"the member {self.name} is damaged: its bytes do not match its size and checksum")

    def _inflate(self, step: int) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        spans = ((at, min(at + step, self.stop)) for at in range(self.start, self.stop, step))
        # Only a pass over all of it is worth fetching ahead.
        stored = map(bytes, self.archive.ranges(list(spans))) if step == MIB else starmap(self.archive.read, spans)
        for data in stored:
            if not self.deflated:
                yield data
                continue
            while not inflater.eof and (part := inflater.decompress(data, step)):
                data = inflater.unconsumed_tail
                yield part
