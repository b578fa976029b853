"""This module writes models that are folders of another library's files: out of sight, and then put in place whole."""

import ctypes
import errno
import glob
import os
import shutil
import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from nirflow.storage.errors import TargetError
from nirflow.storage.files.atomic_file import clear_drafts, drop_draft, new_draft
from nirflow.storage.files.local import LocalVolume
from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.store.keys import NEW, beside, is_temporary
from nirflow.storage.writing import Commit, Draft, Writing

CHECKPOINT, SAVED_MODEL = "_CHECKPOINT_METADATA", "saved_model.pb"
_UNFINISHED = ".nirflow-unfinished"
"""This file is in a folder on an object store while that is being filled."""
_BODY = ".folder"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # as Linux defines them


class FolderFormat(Format):
    marker: ClassVar[str]
    """No reader takes the folder without this file."""

    is_folder = True

    def recognises(self, source: Source) -> bool:
        return source.stat.is_folder and self.matches_folder(source.location)

    def occupies(self, target: Location) -> bool:
        if (stat := target.stat()) is None or not stat.is_folder:
            return stat is not None
        names = file_sizes(target)
        return self.marker in names or (bool(names) and _UNFINISHED not in names)

    def check_replaceable(self, target: Location) -> None:
        if not self.matches_folder(target):
            raise TargetError(f"this is no {self.suffixes[0]} folder, so nirflow does not replace it with one", target)

    def recover_interrupted(self, target: Location, overwrite: bool) -> bool:
        if target.stat() and not target.volume.remote:
            with _scratch_folder(target.resolved()):
                pass
        elif target.volume.remote and (target / self.marker).stat():
            _remove(beside(target, NEW), self.marker)
            target.volume.delete((target / _UNFINISHED).path)
        return True


def file_sizes(folder: Location) -> dict[str, int]:
    """Return the size of each file below a folder."""
    return {name: stat.size for name, stat in folder.volume.files(folder.path).items() if not is_temporary(name)}


class ModelFolderDraft(Draft):
    marker: str

    @abstractmethod
    def write(self, path: str, writing: Writing) -> None:
        """Make a local folder at `path`, and call `writing.approve`."""

    def size(self, target: Location) -> int:
        return sum(file_sizes(target).values())

    def commit(self, target: Location, overwrite: bool, writing: Writing) -> Commit:
        target = target.resolved()
        with _scratch_folder(target) as path:
            self.write(path, writing)
            names = list(file_sizes(Location(LocalVolume(), path)))
            if target.volume.remote:
                return self._upload(path, names, target, overwrite)
            yield [f"{path}/{name}" for name in names]
            published = _move(path, target.path, overwrite)
            yield [target.path]
        return published

    def _upload(self, path: str, names: list[str], target: Location, overwrite: bool) -> bool:
        """Upload the files. Object stores cannot rename, so a second copy stands beside one that is being replaced."""
        if not overwrite and (target / self.marker).stat():
            return False
        volume, staged, sent = target.volume, beside(target, NEW), f"{path}/{_UNFINISHED}"
        for place in [staged, target] if overwrite else [target]:
            volume.create((place / _UNFINISHED).path, [b"unfinished"])
            _remove(place, self.marker, keep=_UNFINISHED)
            for name in sorted(names, key=self.marker.__eq__):
                shutil.copyfile(f"{path}/{name}", sent)
                volume.publish(sent, (place / name).path, True)
            volume.delete((place / _UNFINISHED).path)
        _remove(staged, self.marker)
        return True


def _remove(folder: Location, marker: str, keep: str = "") -> None:
    for name in sorted(file_sizes(folder).keys() - {keep}, key=marker.__ne__):
        folder.volume.delete((folder / name).path)


@contextmanager
def _scratch_folder(target: Location) -> Iterator[str]:
    """Yield a vacant local path. It is named after a draft file, which tells other runs whether it is still in use."""
    draft = new_draft(target)
    try:
        clear_drafts(target)
        for left in glob.glob(f"{glob.escape(os.path.dirname(draft))}/nirflow-draft-*{_BODY}"):
            if not os.path.exists(left.removesuffix(_BODY)):
                shutil.rmtree(left, ignore_errors=True)
        os.mkdir(draft + _BODY)
        yield f"{draft}{_BODY}/new"
    finally:
        shutil.rmtree(draft + _BODY, ignore_errors=True)
        drop_draft(draft)
        clear_drafts(target)


def _move(new: str, target: str, overwrite: bool) -> bool:
    """Return False if the target is taken and must stay. What the move replaces ends up beside `new`."""
    if overwrite and os.path.exists(target):
        exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
        if exchange and not exchange(_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(target), _RENAME_EXCHANGE):
            return True
        os.rename(target, f"{new}.replaced")
    try:
        os.rename(new, target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise
        return False
    return True
