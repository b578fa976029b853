"""This module keeps what is downloaded, unpacked or parsed from a source in a file of the temporary folder."""

import collections
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedRandom
from typing import Any

from nirflow.storage.files.atomic_file import clear_drafts, drop_draft, new_draft
from nirflow.storage.files.local import LocalVolume
from nirflow.storage.files.location import Location
from nirflow.storage.limits import MIB


class ScratchFile:
    """A ScratchFile is removed with the object that made it. A pickled copy that misses the file makes it again.

    If it `is_shared`, a copy in another process reads the same file for as long as that is there.
    """

    def __init__(self, is_shared: bool = True) -> None:
        _clear_once(tempfile.gettempdir())
        self.path = self._key = new_draft(None)
        self._is_shared = is_shared
        self._replacement: ScratchFile | None = None
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())
        _by_key[self._key] = self

    @contextmanager
    def filling(self) -> Iterator[BufferedRandom]:
        """Open the file for writing. Remove it after a failure, whose traceback would keep it alive."""
        try:
            with open(self.path, "r+b") as file:
                yield file
        except BaseException:
            self.remove()
            raise

    def find_or_remake(self, remake: Callable[[], "ScratchFile"]) -> Location:
        """Return where the bytes are. If they are gone, call `remake`, which must refuse a source that has changed."""
        if not os.path.exists(self.path):
            with _locks.setdefault(self._key, threading.Lock()):
                found = _by_key.get(self._key)
                if found is None or not os.path.exists(found.path):
                    found = _by_key[self._key] = remake()
                    if os.path.getsize(found.path) > MIB:
                        _recently_remade.append(found)
                self._replacement, self.path = found, found.path
        return Location(LocalVolume(), self.path)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path if self._is_shared else "", "_key": self._key, "_is_shared": self._is_shared}


_locks = weakref.WeakValueDictionary[str, Any]()
_by_key = weakref.WeakValueDictionary[str, ScratchFile]()
_recently_remade = collections.deque[ScratchFile](maxlen=4)
"""A worker is sent a new copy with each task, and must not remake a large file for each."""


@functools.cache
def _clear_once(_folder: str) -> None:
    """Clear away what killed runs have left in the temporary folder."""
    clear_drafts(None)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        drop_draft(path)
