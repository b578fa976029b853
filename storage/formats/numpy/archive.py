"""This module opens the arrays in an `.npy` or `.npz` file."""

import zipfile
from typing import IO, cast

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.files.zip_member import HEADER_BYTES, Member
from nirflow.storage.formats.numpy import listing, numpy_read
from nirflow.storage.formats.numpy.header import MAGIC, PickledError, open_array
from nirflow.storage.formats.numpy.listing import Inventory


def is_npz(source: Source) -> bool:
    """Tell an `.npz` file by its first member, or by its own name."""
    if source.stat.is_folder or not (head := source.read(0, 1024)).startswith(b"PK"):
        return False
    first_name = head[HEADER_BYTES : HEADER_BYTES + int.from_bytes(head[26:28], "little")]
    return first_name.endswith(b".npy") or source.location.name.lower().endswith(".npz")


def open_lone(source: Source) -> Inventory:
    """Open the array of an `.npy` file, under the name ""."""
    if source.plain and (found := numpy_read.inventory(source)).arrays:
        return found
    array, rest = open_array(source)
    return Inventory({"": array}, [listing.describe_trailing_bytes("", rest)] if rest else [])


def open_archive(source: Source) -> Inventory:
    return source.parse_once("npz", _parse)


def _parse(source: Source) -> Inventory:
    found = numpy_read.inventory(source) if source.plain else _inventory(source)
    if found.others and not found.arrays:
        raise DataError(f"it holds no array that can be read, only {', '.join(found.others[:3])}")
    if found.is_numbered and not found.is_ours:
        found.arrays = dict(sorted(found.arrays.items(), key=lambda item: int(item[0].removeprefix("arr_"))))
    return found


def _inventory(source: Source) -> Inventory:
    """Find what the library does, but with arrays that read only the bytes that they need."""
    file = listing.open_zip(cast("IO[bytes]", SourceFile(source)))
    members, hidden = listing.members_by_name(file)
    starts: dict[zipfile.ZipInfo, int] = {}

    def open_named(name: str) -> tuple[Array | None, str | None]:
        info = members[name]
        is_named = info.filename.endswith(".npy")
        try:
            if is_named or Member.can_read(info):
                member = Member(source, info)
                starts[info] = member.start
                if is_named or member.read(0, len(MAGIC)) == MAGIC:
                    array, rest = _open_member(member)
                    return array, listing.describe_trailing_bytes(name, rest) if rest else None
        except PickledError:
            return None, f"{name} ({numpy_read.PICKLED})"
        except DamageError:
            raise
        except DataError as error:
            raise DataError(f"{info.filename}: {error.cause}") from None
        return None, f"{info.filename} (no array)"

    found = Inventory(others=hidden, comment=file.comment)
    for name, (array, other) in zip(members, source.location.volume.each(open_named, list(members))):
        if array is not None:
            found.arrays[name] = array
        if other:
            found.others.append(other)
    found.others += listing.list_non_members(source, file, starts)
    return found


def _open_member(member: Member) -> tuple[Array, int]:
    """Open a member, and check it at once if something is odd about it, or if it has no values to be read."""
    try:
        array, rest = open_array(member)
    except DataError:
        member.check()
        raise
    if rest or not array.nbytes:
        member.check()
    return array, rest
