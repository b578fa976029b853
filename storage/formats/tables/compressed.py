"""This module opens a text table, which may be compressed in any of the ways that pandas compresses one."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.limits import KIB, MIB

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
_DAMAGE_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, struct.error, NotImplementedError)


def _open_zstandard(file: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


def _open_only_member(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    members = [member for member in archive.infolist() if not member.is_dir() and "__MACOSX/" not in member.filename]
    if len(members) != 1 or members[0].flag_bits & 1:
        raise DataError("a zip file is read as a table only if it holds one file, without a password; unpack it")
    return archive.open(members[0])


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstandard,
    b"PK\x03\x04": _open_only_member,
}


@contextmanager
def open_decompressed(source: Source) -> Iterator[Any]:
    """Open the decompressed text as a binary file."""
    with io.BufferedReader(SourceFile(source), MIB if source.location.volume.remote else 16 * KIB) as file:
        start = file.peek(8)
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
        try:
            yield opener(file) if opener else file
        except _DAMAGE_ERRORS as error:
            if not opener or getattr(error, "errno", None):
                raise
            raise DataError(f"this compressed file is cut short or damaged: {error}") from None
