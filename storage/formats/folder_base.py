"""Models that are folders of another library's files: drafted out of sight, then put in place whole."""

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
"""In a folder on an object store, while that is being filled."""
_BODY = ".folder"
_HERE, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


class FolderFormat(Format):
    marker: ClassVar[str]
    """The file without which no reader takes the folder."""

    is_folder = True

    def recognises(self, source: Source) -> bool:
        return source.stat.is_folder and self.matches_folder(source.location)

    def occupies(self, target: Location) -> bool:
        if (stat := target.stat()) is None or not stat.is_folder:
            return stat is not None
        names = content(target)
        return self.marker in names or (bool(names) and _UNFINISHED not in names)

    def check_replaceable(self, target: Location) -> None:
        if not self.matches_folder(target):
            raise TargetError(f"this is no {self.suffixes[0]} folder, so nirflow does not replace it with one", target)

    def recover_interrupted(self, target: Location, overwrite: bool) -> bool:
        if target.stat() and not target.volume.remote:
            with _workplace(target.resolved()):
                pass
        elif target.volume.remote and (target / self.marker).stat():
            _remove(beside(target, NEW), self.marker)
            target.volume.delete((target / _UNFINISHED).path)
        return True


def content(folder: Location) -> dict[str, int]:
    """The size of each file below a folder."""
    return {name: stat.size for name, stat in folder.volume.files(folder.path).items() if not is_temporary(name)}


class FolderDraft(Draft):
    marker: str

    @abstractmethod
    def write(self, path: str, writing: Writing) -> None:
        """Make a local folder at `path`, and call `writing.approve`."""

    def size(self, target: Location) -> int:
        return sum(content(target).values())

    def commit(self, target: Location, overwrite: bool, writing: Writing) -> Commit:
        target = target.resolved()
        with _workplace(target) as path:
            self.write(path, writing)
            names = list(content(Location(LocalVolume(), path)))
            if target.volume.remote:
                return self._upload(path, names, target, overwrite)
            yield [f"{path}/{name}" for name in names]
            published = _move(path, target.path, overwrite)
            yield [target.path]
        return published

    def _upload(self, path: str, names: list[str], target: Location, overwrite: bool) -> bool:
        """Object stores cannot rename, so a second copy stands beside one that is being replaced."""
        if not overwrite and (target / self.marker).stat():
            return False
        volume, staged = target.volume, beside(target, NEW)
        for place in [staged, target] if overwrite else [target]:
            volume.create((place / _UNFINISHED).path, [b"unfinished"])
            _remove(place, self.marker, keep=_UNFINISHED)
            for name in sorted(names, key=self.marker.__eq__):
                shutil.copyfile(f"{path}/{name}", sent := f"{path}/{_UNFINISHED}")
                volume.publish(sent, (place / name).path, True)
            volume.delete((place / _UNFINISHED).path)
        _remove(staged, self.marker)
        return True


def _remove(folder: Location, marker: str, keep: str = "") -> None:
    for name in sorted(content(folder).keys() - {keep}, key=marker.__ne__):
        folder.volume.delete((folder / name).path)


@contextmanager
def _workplace(target: Location) -> Iterator[str]:
    """A vacant local path. It is named after a draft file, which tells other runs whether it is still in use."""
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
    """False if the target is taken and must stay. What it replaces ends up beside `new`."""
    if overwrite and os.path.exists(target):
        exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
        if exchange and not exchange(_HERE, os.fsencode(new), _HERE, os.fsencode(target), _EXCHANGE):
            return True
        os.rename(target, f"{new}.replaced")
    try:
        os.rename(new, target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise
        return False
    return True
