"""This module remembers which large zip members have been read through, and keeps the bytes of unpacked ones.

Their files are nameless, unlike a `ScratchFile`, so that a worker which is killed leaves none of them behind.
"""

import collections
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import IO

_MOST_ENTRIES = 32


class _Entry:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_done = False
        self.file: IO[bytes] | None = None

    def __del__(self) -> None:
        if self.file:
            self.file.close()


_entries = collections.OrderedDict[tuple[int, bytes], _Entry]()
"""They are kept by process and name, and so outlast the copies of an array that a worker is sent."""


class MemberCache:
    """A MemberCache reads a member through once in each process, however many threads and pickled copies ask."""

    def __init__(self, keeps_bytes: bool) -> None:
        self.name, self.keeps_bytes, self.is_done = os.urandom(8), keeps_bytes, False
        weakref.finalize(self, _entries.pop, (os.getpid(), self.name), None)

    def load(self, read_all: Callable[[], Iterable[bytes]]) -> _Entry:
        """Return an entry whose `file` has the bytes, if they are kept. The file is open while the entry is held."""
        if self.is_done and not self.keeps_bytes:
            return _Entry()
        entry = _entries.setdefault((os.getpid(), self.name), _Entry())
        while len(_entries) > _MOST_ENTRIES:
            _entries.popitem(last=False)
        with entry.lock:
            if not entry.is_done and self.keeps_bytes:
                entry.file = entry.file or tempfile.TemporaryFile(prefix="nirflow-")  # noqa: SIM115
                entry.file.seek(0)
                entry.file.writelines(read_all())
                entry.file.flush()
            elif not entry.is_done:
                for _ in read_all():
                    pass
            entry.is_done = self.is_done = True
        return entry
