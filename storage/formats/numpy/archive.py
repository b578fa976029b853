"""The arrays in an `.npz` file."""

import re
import zipfile
from dataclasses import dataclass, field
from typing import IO, cast

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.files.zip_member import Member
from nirflow.storage.formats.numpy import numpy_read
from nirflow.storage.formats.numpy.header import MAGIC, PickledError, open_array

DESCRIPTION = "_nirflow"
"""The member that says which document the others make up."""


@dataclass
class Archive:
    arrays: dict[str, Array] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    is_ours: bool = False

    @property
    def is_numbered(self) -> bool:
        """Whether the arrays were saved without names."""
        return all(re.fullmatch(r"arr_[0-9]{1,9}", name) for name in self.arrays)


def is_npz(source: Source) -> bool:
    """By its first member."""
    if source.stat.is_folder or not (head := source.read(0, 1024)).startswith(b"PK"):
        return False
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return first.endswith(b".npy") or source.location.name.lower().endswith(".npz")


def open_lone(source: Source) -> Archive:
    """Gives the array of an `.npy` file, under the name ""."""
    if source.plain and (found := numpy_read.inventory(source)).arrays:
        return Archive(found.arrays, found.others)
    array, rest = open_array(source)
    return Archive({"": array}, [numpy_read.bytes_after("", rest)] if rest else [])


def open_archive(source: Source) -> Archive:
    if "npz" not in source.parsed:
        source.parsed["npz"] = _parse(source)
    archive: Archive = source.parsed["npz"]
    return archive


def _parse(source: Source) -> Archive:
    found = numpy_read.inventory(source) if source.plain else _inventory(source)
    if found.others and not found.arrays:
        raise DataError(f"it holds no array that can be read, only {', '.join(found.others[:3])}")
    archive = Archive(found.arrays, found.others, found.comment == numpy_read.TENSORS or DESCRIPTION in found.arrays)
    if archive.is_numbered and not archive.is_ours:
        archive.arrays = dict(sorted(archive.arrays.items(), key=lambda item: int(item[0][4:])))
    return archive


def _inventory(source: Source) -> numpy_read.Inventory:
    """Finds what the library does, but with arrays that read only the bytes that they need."""
    file = numpy_read.open_zip(cast("IO[bytes]", SourceFile(source)))
    members, hidden = numpy_read.members_by_name(file)
    starts: dict[zipfile.ZipInfo, int] = {}

    def opened(name: str) -> tuple[Array | None, str | None]:
        info = members[name]
        is_named = info.filename.endswith(".npy")
        try:
            if is_named or Member.can_read(info):
                member = Member(source, info)
                starts[info] = member.start
                if is_named or member.read(0, len(MAGIC)) == MAGIC:
                    array, rest = _open_member(member)
                    return array, numpy_read.bytes_after(name, rest) if rest else None
        except PickledError:
            return None, f"{name} ({numpy_read.PICKLED})"
        except DamageError:
            raise
        except DataError as error:
            raise DataError(f"{info.filename}: {error.cause}") from None
        return None, f"{info.filename} (no array)"

    found = numpy_read.Inventory(others=hidden, comment=file.comment)
    for name, (array, other) in zip(members, source.location.volume.each(opened, list(members))):
        if array is not None:
            found.arrays[name] = array
        if other:
            found.others.append(other)
    found.others += numpy_read.besides_members(source, file, starts)
    return found


def _open_member(member: Member) -> tuple[Array, int]:
    """Checks a member at once if something is odd about it, or if it has no values whose reading would."""
    try:
        array, rest = open_array(member)
    except DataError:
        member.check()
        raise
    if rest or not array.nbytes:
        member.check()
    return array, rest
