"""This module unpacks an HDF5 file from a gzip or zip file into a scratch file, since HDF5 is read out of order."""

import gzip
import io
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

from nirflow.storage import limits
from nirflow.storage.errors import DataError
from nirflow.storage.files.scratch import ScratchFile
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.formats.hdf5.read import SIGNATURE

_GZIP, _ZIP = b"\x1f\x8b\x08", b"PK\x03"
_DAMAGE = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, ValueError)


def holds_hdf5(source: Source) -> bool:
    if source.stat.is_folder or source.read(0, 3) not in (_GZIP, _ZIP):
        return False
    try:
        with _open_inner_file(source, 16 * limits.KIB) as content:
            return content is not None and content.read(len(SIGNATURE)) == SIGNATURE
    except DataError:  # what is wrong with it is for the format of its name to say
        return source.location.name.lower().endswith((".h5.gz", ".h5.zip"))


@contextmanager
def _open_inner_file(source: Source, buffer_size: int) -> Iterator[IO[bytes] | gzip.GzipFile | None]:
    """Open the file in the archive. Yield None for a zip file that is anything but one file, stored or deflated."""
    file = io.BufferedReader(SourceFile(source), buffer_size)
    try:
        if source.read(0, 3) == _GZIP:
            yield gzip.GzipFile(fileobj=file)
            return
        archive = zipfile.ZipFile(file)
        members = [m for m in archive.infolist() if not m.filename.endswith("/") and "__MACOSX/" not in m.filename]
        is_readable = len(members) == 1 and members[0].compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if is_readable and (members[0].flag_bits & 1 or not 0 <= members[0].header_offset < source.stat.size):
            raise ValueError("its file is encrypted, or lies outside it")
        yield archive.open(members[0]) if is_readable else None
    except _DAMAGE as error:
        raise DataError(f"the archive is truncated or damaged: {str(error) or 'it ends too early'}") from None


class Unpacked(Source):
    """This source is the file within `packed`. Another process unpacks its own copy when it first reads."""

    _scratch: ScratchFile

    def __init__(self, packed: Source) -> None:
        self.packed, self.location, self.hints = packed, packed.location, packed.hints
        self.keep_lazy, self.plain, self.checked_later = packed.keep_lazy, packed.plain, True
        self.token, self.parsed, self.content = f"{packed.token}-unpacked", {}, None
        self._scratch = self._fetch()
        self.stat = replace(packed.stat, size=os.path.getsize(self._scratch.path))

    def discard(self) -> None:
        """Remove the copy after a failure, whose traceback would keep it for as long as the error is kept."""
        self._scratch.remove()

    def check_unchanged(self) -> None:
        self.packed.check_unchanged()

    def _fetch(self) -> ScratchFile:
        scratch, packed = ScratchFile(is_shared=False), self.packed
        with scratch.filling() as file, packed.checking_unchanged(), _open_inner_file(packed, 4 * limits.MIB) as inner:
            if inner:
                shutil.copyfileobj(inner, file, limits.MIB)
        return scratch
