"""The arrays in an `.npz` file."""

import re
import struct
import zipfile
from dataclasses import dataclass, field

from nirflow.storage import limits
from nirflow.storage.array import Array
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.npy.header import PickledError, open_array
from nirflow.storage.npy.member import Member

DESCRIPTION = "_nirflow"
"""The member that says which document the others make up."""
TENSORS = b"nirflow: tensors"
"""The zip's comment, where the members are the document as they stand."""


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


def open_archive(source: Source) -> Archive:
    if "npz" not in source.parsed:
        source.parsed["npz"] = _parse(source)
    archive: Archive = source.parsed["npz"]
    return archive


def _parse(source: Source) -> Archive:
    try:
        with zipfile.ZipFile(SourceFile(source)) as file:
            members, comment = [info for info in file.infolist() if not info.filename.endswith("/")], file.comment
    except (zipfile.BadZipFile, IndexError, NotImplementedError, OSError, ValueError, struct.error) as error:
        raise DataError(f"the .npz file is truncated or damaged: {error}") from None
    limits.check(len(members), limits.OBJECTS, "members in the file")

    def opened(info: zipfile.ZipInfo) -> Array | str:
        if not info.filename.endswith(".npy"):
            return f"{info.filename} (no array)"
        try:
            return open_array(Member(source, info))
        except PickledError:
            return f"{info.filename.removesuffix('.npy')} (pickled Python objects, which could run code)"
        except DataError as error:
            raise DataError(f"{info.filename}: {error.cause}") from None

    archive = Archive()
    for info, found in zip(members, source.location.volume.each(opened, members)):
        if isinstance(found, str):
            archive.left_out.append(found)
        elif archive.arrays.setdefault(info.filename.removesuffix(".npy"), found) is not found:
            raise DataError(f"two members have the name {info.filename}")
    if archive.left_out and not archive.arrays:
        raise DataError(f"it holds no array that can be read, only {', '.join(archive.left_out[:3])}")
    archive.is_ours = comment == TENSORS or DESCRIPTION in archive.arrays
    if archive.is_numbered and not archive.is_ours:
        archive.arrays = dict(sorted(archive.arrays.items(), key=lambda item: int(item[0][4:])))
    return archive
