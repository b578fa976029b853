"""This module lists what is in a NumPy file, for nirflow's own reader and for the one that checks it."""

import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source

DESCRIPTION = "_nirflow"
"""This member says which document the others make up."""
TENSORS = b"nirflow: tensors"
"""A zip file of ours has this comment if its members are the document as they stand."""
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, struct.error, UnicodeError)

_END_RECORD, _DESCRIPTOR = 22, 24  # the bytes that end a zip file, and the most that may follow a member


@dataclass
class Inventory:
    arrays: dict[str, Array] = field(default_factory=dict)
    """They have their members' names without `.npy`, in the file's order. That of an `.npy` file is named ""."""
    others: list[str] = field(default_factory=list)
    """This has a phrase for everything else in the file."""
    comment: bytes = b""

    @property
    def is_ours(self) -> bool:
        return self.comment == TENSORS or DESCRIPTION in self.arrays

    @property
    def is_numbered(self) -> bool:
        """This is true if the arrays were saved without names."""
        return all(re.fullmatch(r"arr_[0-9]{1,9}", name) for name in self.arrays)


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(file)
    except (*ZIP_ERRORS, IndexError, NotImplementedError, OSError, ValueError) as error:
        raise DataError(f"the .npz file is truncated or damaged: {error}") from None
    limits.check(len(archive.infolist()), limits.OBJECTS, "members in the file")
    return archive


def members_by_name(archive: zipfile.ZipFile) -> tuple[dict[str, zipfile.ZipInfo], list[str]]:
    """Return the members that `np.load` reaches, and a phrase for each that a later one of its name hides."""
    members: dict[str, zipfile.ZipInfo] = {}
    hidden = []
    for info in archive.infolist():
        if info.filename.endswith("/") and not info.file_size:
            continue
        if (name := info.filename.removesuffix(".npy")) in members:
            hidden.append(f"{name} (the earlier of two members of this name)")
        members[name] = info
    return members, hidden


def list_non_members(source: Source, archive: zipfile.ZipFile, starts: Mapping[zipfile.ZipInfo, int]) -> list[str]:
    """Return phrases for comments, and for bytes that no member owns. `starts` says where members' data begins."""
    phrases = [] if archive.comment in (b"", TENSORS) else ["the zip file's comment"]
    phrases += [f"the comment of {info.filename}" for info in archive.infolist() if info.comment]
    ordered = sorted(archive.infolist(), key=lambda info: info.header_offset)
    offsets = [*(info.header_offset for info in ordered), archive.start_dir]
    stray = max(0, offsets[0])
    for info, following in zip(ordered, offsets[1:]):
        if info in starts:
            gap = following - starts[info] - info.compress_size
            if gap > (_DESCRIPTOR if info.flag_bits & 8 else 0):
                stray += gap
    if stray:
        phrases.append(f"{stray:,} bytes outside the members (as when np.savez is called twice on one open file)")
    end = source.stat.size - _END_RECORD - len(archive.comment)
    if source.read(end, end + 4) != b"PK\x05\x06":
        phrases.append("bytes after the end of the zip file")
    return phrases


def describe_trailing_bytes(name: str, count: int) -> str:
    return f"{count:,} bytes after {name or 'the array'} (as when np.save is called twice on one open file)"
