"""A member of a zip file as a source of its own, to be read at any position."""

import collections
import os
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Bytes, Stat
from nirflow.storage.limits import KIB, MIB

_SMALL = 256 * KIB  # up to this size, a member is read whole for any part of it
_KEPT = 32
_DENSEST = 1032  # deflate packs no tighter


@dataclass
class _Pass:
    """One pass over a member. `file` has its bytes if they were compressed, and goes when nothing refers to it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    done: bool = False
    file: IO[bytes] | None = None

    def __del__(self) -> None:
        if self.file:
            self.file.close()


_passes = collections.OrderedDict[tuple[int, str, int], _Pass]()
"""The latest, by process, source and position. They outlast the copies of a member that a worker is sent."""


class Member(Source):
    """A deflate stream has no index, so a large member is inflated once, into a nameless temporary file.

    The checksum is checked wherever all of a member is read: if it is small or compressed, or converted from a disk.
    """

    def __init__(self, archive: Source, info: zipfile.ZipInfo) -> None:
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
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
        if info.file_size > _SMALL:
            weakref.finalize(self, _passes.pop, self._key, None)

    def steady(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.archive.steady()

    def read(self, start: int, stop: int) -> bytes:
        """For headers: reads no further than `stop`, and so checks nothing."""
        head = b""
        for piece in self._pieces(max(stop, 4 * KIB)):
            if len(head := head + piece) >= stop:
                break
        return head[start:stop]

    def ranges(self, spans: Sequence[tuple[int, int]]) -> Iterator[Bytes]:
        if self.stat.size <= _SMALL:
            content = memoryview(b"".join(self._pieces(MIB)))
            yield from (content[start:stop] for start, stop in spans)
        elif self.deflated:
            held = self._passed()
            assert held.file is not None
            yield from (os.pread(held.file.fileno(), stop - start, start) for start, stop in spans)
        else:
            if self.archive.checked_later and not self.location.volume.remote:
                self._passed()
            yield from self.archive.ranges([(self.start + start, self.start + stop) for start, stop in spans])

    @property
    def _key(self) -> tuple[int, str, int]:
        return os.getpid(), self.archive.token, self.start

    def _passed(self) -> _Pass:
        held = _passes.setdefault(self._key, _Pass())
        while len(_passes) > _KEPT:
            _passes.popitem(last=False)
        with held.lock:
            if not held.done:
                if self.deflated:
                    held.file = held.file or tempfile.TemporaryFile(prefix="nirflow-")  # noqa: SIM115
                    held.file.seek(0)
                for piece in self._pieces(MIB):
                    if held.file:
                        held.file.write(piece)
                if held.file:
                    held.file.flush()
                held.done = True
        return held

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
            raise DataError(f"the member {self.name} is damaged: {error}") from None
        if (size, crc) != (self.stat.size, self.crc):
            raise DataError(f"the member {self.name} is damaged: its bytes do not match its size and checksum")

    def _inflated(self, step: int) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        for at in range(self.start, self.stop, step):
            data = self.archive.read(at, min(at + step, self.stop))
            if not self.deflated:
                yield data
                continue
            while not inflater.eof and (piece := inflater.decompress(data, step)):
                data = inflater.unconsumed_tail
                yield piece
