"""An HDF5 file inside a gzip or zip file. HDF5 is read out of order, so it is unpacked to the temporary folder."""

import collections
import functools
import gzip
import io
import os
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

from nirflow.storage import limits
from nirflow.storage.errors import DataError
from nirflow.storage.files.atomic_file import clear_drafts, drop_draft, new_draft
from nirflow.storage.files.local import LocalVolume
from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.formats.hdf5.read import SIGNATURE

_GZIP, _ZIP = b"\x1f\x8b\x08", b"PK\x03"
_BROKEN = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, ValueError)


def holds_hdf5(source: Source) -> bool:
    if source.stat.is_folder or source.read(0, 3) not in (_GZIP, _ZIP):
        return False
    try:
        with _content(source, 16 * limits.KIB) as content:
            return content is not None and content.read(len(SIGNATURE)) == SIGNATURE
    except DataError:  # what is wrong with it is for the format of its name to say
        return source.location.name.lower().endswith((".h5.gz", ".h5.zip"))


@contextmanager
def _content(source: Source, buffer: int) -> Iterator[IO[bytes] | gzip.GzipFile | None]:
    """None for a zip file that is anything but one file, stored or deflated."""
    file = io.BufferedReader(SourceFile(source), buffer)
    try:
        if source.read(0, 3) == _GZIP:
            yield gzip.GzipFile(fileobj=file)
            return
        archive = zipfile.ZipFile(file)
        members = [m for m in archive.infolist() if not m.filename.endswith("/") and "__MACOSX/" not in m.filename]
        plain = len(members) == 1 and members[0].compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if plain and (members[0].flag_bits & 1 or not 0 <= members[0].header_offset < source.stat.size):
            raise ValueError("its file is encrypted, or lies outside it")
        yield archive.open(members[0]) if plain else None
    except _BROKEN as error:
        raise DataError(f"the archive is truncated or damaged: {str(error) or 'it ends too early'}") from None


class _Copy:
    """The unpacked file, which lasts as long as this object."""

    def __init__(self, packed: Source) -> None:
        path = new_draft(_scratch(tempfile.gettempdir()))
        self.remove = weakref.finalize(self, _remove, path, os.getpid())
        try:
            os.chmod(path, 0o600)
            with packed.checking_unchanged(), _content(packed, 4 * limits.MIB) as content, open(path, "wb") as file:
                while content and (data := content.read(limits.MIB)):
                    file.write(data)
                self.location, self.size = Location(LocalVolume(), path), file.tell()
        except BaseException:
            self.remove()
            raise


@functools.cache
def _scratch(folder: str) -> Location:
    """The place whose drafts the copies are, cleared of what killed runs left."""
    clear_drafts(place := Location(LocalVolume(), f"{folder}/unpacked-{os.getuid()}"))
    return place


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        drop_draft(path)


_lock = threading.Lock()
_copies = weakref.WeakValueDictionary[str, _Copy]()
_recent = collections.deque[_Copy](maxlen=2)
"""A worker is sent the source anew with each task, and must not unpack a large file for each."""


class Unpacked(Source):
    """The file within `packed`. Another process that is sent this unpacks its own copy when it first reads."""

    def __init__(self, packed: Source) -> None:
        self.packed, self.location, self.hints, self.keep_lazy = packed, packed.location, packed.hints, packed.keep_lazy
        self.plain = packed.plain
        self.token, self.parsed, self.content, self.checked_later = f"{packed.token}-unpacked", {}, None, True
        copy = _copies[self.token] = _Copy(packed)
        self.copy: _Copy | None = copy
        self.stat = replace(packed.stat, size=copy.size)

    @property
    def bytes_at(self) -> Location:  # type: ignore[override]
        if self.copy is None:
            with _lock:
                if (copy := _copies.get(self.token)) is None:
                    copy = _copies[self.token] = _Copy(self.packed)
                    _recent.extend([copy] if copy.size > 4 * limits.MIB else [])
                self.copy = copy
        return self.copy.location

    def discard(self) -> None:
        """After a failure, whose traceback would keep the copy for as long as the error is kept."""
        if self.copy:
            self.copy.remove()

    def check_unchanged(self) -> None:
        self.packed.check_unchanged()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"copy": None}
