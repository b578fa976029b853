"""A member of a zip file as a source of its own, to be read at any position."""

import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import starmap

from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.files.member_cache import OncePerProcess
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Bytes, Stat
from nirflow.storage.limits import KIB, MIB

_SMALL = 256 * KIB  # up to this size, a member is read whole for any part of it
_DENSEST = 1032  # deflate packs no tighter


class Member(Source):
    """A deflate stream has no index, so a large member is inflated once, into a nameless temporary file.

    A member has one checksum for all its bytes, so it is read through before the first of its values is given.
    """

    def __init__(self, archive: Source, info: zipfile.ZipInfo) -> None:
        if not self.can_read(info):
            raise DataError("it is encrypted, or compressed by a method that NumPy does not write; unzip it first")
        self.archive, self.location, self.stat = archive, archive.location, Stat(False, info.file_size)
        self.name, self.crc, self.deflated = info.filename, info.CRC, info.compress_type == zipfile.ZIP_DEFLATED
        local = archive.read(at := max(0, info.header_offset), at + 30)
        if len(local) < 30 or not local.startswith(b"PK\x03\x04"):
            raise DataError("it is damaged: it is not where the zip file's directory says")
        self.start: int = at + 30 + sum(struct.unpack("<HH", local[26:]))
        self.stop = self.start + info.compress_size
        if self.stop > archive.stat.size or info.file_size > info.compress_size * (_DENSEST if self.deflated else 1):
            raise DataError(f"it is truncated or damaged: the file cannot hold the {info.file_size:,} bytes declared")
        self.once = OncePerProcess(keeps_bytes=self.deflated) if info.file_size > _SMALL else None

    @staticmethod
    def can_read(info: zipfile.ZipInfo) -> bool:
        return not info.flag_bits & 1 and info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

    def checking_unchanged(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.archive.checking_unchanged()

    def read(self, start: int, stop: int) -> bytes:
        """For headers: reads no further than `stop`, and so checks nothing."""
        head = b""
        for piece in self._pieces(max(stop, 4 * KIB)):
            if len(head := head + piece) >= stop:
                break
        return head[start:stop]

    def ranges(self, spans: Sequence[tuple[int, int]]) -> Iterator[Bytes]:
        if self.once is None:
            content = memoryview(b"".join(self._pieces(MIB)))
            yield from (content[start:stop] for start, stop in spans)
            return
        result = self.once.run(lambda: self._pieces(MIB))
        if result.file:
            yield from (os.pread(result.file.fileno(), stop - start, start) for start, stop in spans)
        else:
            yield from self.archive.ranges([(self.start + start, self.start + stop) for start, stop in spans])

    def check(self) -> None:
        """Raises if its bytes do not match its checksum."""
        for _ in self._pieces(MIB):
            pass

    def _pieces(self, step: int) -> Iterator[bytes]:
        """Its bytes in order, at most `step` at a time, and then the check of them all."""
        crc = size = 0
        try:
            for piece in self._inflated(step):
                if (size := size + len(piece)) > self.stat.size:
                    break
                crc = zlib.crc32(piece, crc)
                yield piece
        except zlib.error as error:
            raise DamageError(f"the member {self.name} is damaged: {error}") from None
        if (size, crc) != (self.stat.size, self.crc):
            raise DamageError(f"the member {self.name} is damaged: its bytes do not match its size and checksum")

    def _inflated(self, step: int) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        spans = ((at, min(at + step, self.stop)) for at in range(self.start, self.stop, step))
        # Only a pass over all of it is worth fetching ahead.
        for data in map(bytes, self.archive.ranges(list(spans))) if step == MIB else starmap(self.archive.read, spans):
            if not self.deflated:
                yield data
                continue
            while not inflater.eof and (piece := inflater.decompress(data, step)):
                data = inflater.unconsumed_tail
                yield piece
