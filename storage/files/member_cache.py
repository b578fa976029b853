"""Remembers which large members have been read through once, and keeps the bytes of those that had to be unpacked."""

import collections
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any

_KEPT = 32


class _Result:
    """Its file is nameless, and goes when nothing refers to it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_done = False
        self.file: IO[bytes] | None = None

    def __del__(self) -> None:
        if self.file:
            self.file.close()


_latest = collections.OrderedDict[tuple[Any, ...], _Result]()
"""They are kept by process and name, and so outlast the copies of an array that a worker is sent."""


class OncePerProcess:
    """Goes over some bytes once in each process, however many threads and pickled copies ask for that."""

    def __init__(self, keeps_bytes: bool) -> None:
        self.name, self.keeps_bytes, self.is_done = os.urandom(8), keeps_bytes, False
        weakref.finalize(self, _latest.pop, (os.getpid(), self.name), None)

    def run(self, pieces: Callable[[], Iterable[bytes]]) -> _Result:
        """Gives a result whose `file` has the bytes, if they are kept. It is open while the result is held."""
        if self.is_done and not self.keeps_bytes:
            return _Result()
        result = _latest.setdefault((os.getpid(), self.name), _Result())
        while len(_latest) > _KEPT:
            _latest.popitem(last=False)
        with result.lock:
            if not result.is_done:
                if self.keeps_bytes:
                    result.file = result.file or tempfile.TemporaryFile(prefix="nirflow-")  # noqa: SIM115
                    result.file.seek(0)
                for piece in pieces():
                    if result.file:
                        result.file.write(piece)
                if result.file:
                    result.file.flush()
                result.is_done = True
        self.is_done = True
        return result
