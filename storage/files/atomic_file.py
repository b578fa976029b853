"""This module writes a single file out of sight, and then puts it in place in one step."""

import glob
import os
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress

from nirflow.storage.files import process_id
from nirflow.storage.files.local import LocalVolume
from nirflow.storage.files.location import Location

_DISK = LocalVolume(home="")
_PREFIX = "nirflow-draft-"
_FORGOTTEN = 3600.0  # seconds without a write after which another machine's draft is cleared away

_in_use: set[str] = set()


def write_single(
    target: Location, write: Callable[[str], None], overwrite: bool
) -> Generator[Sequence[str], None, bool]:
    """Have `write` make a file at a local path, and publish it. Return False if `target` appeared meanwhile.

    Yields the paths that must be flushed before it goes on.
    """
    clear_drafts(target)
    draft = new_draft(target)
    try:
        try:
            write(draft)
        except OSError as error:
            error.filename = error.filename or (draft if target.volume.remote else str(target))
            raise
        if not target.volume.remote:
            if overwrite and os.path.exists(target.path):
                os.chmod(draft, os.stat(target.path).st_mode)
            yield [draft]
        published = target.volume.publish(draft, target.path, overwrite)
    finally:
        drop_draft(draft)
        clear_drafts(target)
    yield [target.path]
    return published


def new_draft(target: Location | None) -> str:
    """Make an empty local file: beside a local target, or else in the temporary folder, where only we may read it."""
    folder = _drafts(target)
    path = f"{folder}/{_PREFIX}{process_id.me()}.{os.urandom(8).hex()}"
    _in_use.add(path)
    while True:
        try:
            _DISK.make_folder(folder, parents=True)
        except FileExistsError:  # `os.makedirs` says so too if the folder is removed between its two looks
            if os.path.isfile(folder) or os.path.islink(folder) or not os.path.isdir(os.path.dirname(folder)):
                raise
        with suppress(FileNotFoundError):  # a run that is finishing has just removed the folder
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666 if target and not target.volume.remote else 0o600))
            return path


def drop_draft(path: str) -> None:
    _in_use.discard(path)
    with suppress(OSError):
        _DISK.delete(path)


def clear_drafts(target: Location | None) -> None:
    """Remove what killed runs left."""
    folder = _drafts(target)
    for path in glob.glob(f"{glob.escape(folder)}/{_PREFIX}*"):
        whose = os.path.basename(path).removeprefix(_PREFIX).partition(".")[0]
        alive = path in _in_use if whose == process_id.me() else process_id.is_alive(whose)
        with suppress(OSError):
            if alive is False or (alive is None and time.time() - os.path.getmtime(path) > _FORGOTTEN):
                os.unlink(path)
    if target and not target.volume.remote:
        with suppress(OSError):
            os.rmdir(folder)


def _drafts(target: Location | None) -> str:
    if target is None or target.volume.remote:
        return tempfile.gettempdir()
    return f"{target.parent.path}/.{target.name[:50]}.nirflow-draft"
