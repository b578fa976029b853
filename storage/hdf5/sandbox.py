"""Keeps the HDF5 library out of this process.

A damaged file can make that library crash, loop or allocate without end, so helper processes do all
parsing, and such a file costs one of them. Each also has its own copy of h5py's global lock. The pickles
here pass between our own processes; none comes from a file.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any, cast

from nirflow.storage.errors import DataError, StorageError
from nirflow.storage.files.source import Source
from nirflow.storage.limits import MIB

HELPER_BYTES = 48 * MIB
"""The resident size of one helper."""


class _Died(Exception):
    pass


class _Helper:
    def __init__(self) -> None:
        # Our own import path, and not the working folder, which may hold anybody's files.
        path = os.pathsep.join(entry for entry in sys.path if entry)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from nirflow.storage.hdf5.helper import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for us; a helper ends when its pipe closes
        )
        self.requests = cast("IO[bytes]", self.process.stdin)
        self.replies = cast("IO[bytes]", self.process.stdout)
        self.used = False

    def ask(self, source: Source, request: tuple[Any, ...]) -> tuple[str, Any]:
        if not self.used and self._receive() != "ready":
            raise StorageError("the process that reads HDF5 did not start")
        self.used = True
        self._send(request)
        while (reply := self._receive()) and reply[0] == "fetch":
            self._send([bytes(data) for data in source.ranges(reply[1])])
        if reply is None:
            raise _Died
        return cast("tuple[str, Any]", reply)

    def stop(self) -> int:
        self.process.kill()
        for pipe in (self.requests, self.replies):
            with suppress(OSError):
                pipe.close()
        return self.process.wait()

    def _send(self, message: object) -> None:
        with suppress(BrokenPipeError):  # the missing reply will tell
            pickle.dump(message, self.requests, protocol=5)
            self.requests.flush()

    def _receive(self) -> Any:
        try:
            return pickle.load(self.replies)
        except (EOFError, pickle.UnpicklingError):
            return None


class _Pool:
    def __init__(self) -> None:
        self.capacity = 1
        self.idle: list[_Helper] = []
        self.busy = 0
        self.changed = threading.Condition()

    def take(self) -> _Helper:
        with self.changed:
            self.changed.wait_for(lambda: self.busy < self.capacity)
            helper = self.idle.pop() if self.idle else _Helper()
            self.busy += 1
            return helper

    def give_back(self, helper: _Helper | None) -> None:
        with self.changed:
            self.busy -= 1
            self.idle += [helper] if helper else []
            self.resize(self.capacity)

    def resize(self, capacity: int) -> None:
        with self.changed:
            self.capacity = capacity
            while self.idle and len(self.idle) + self.busy > capacity:
                self.idle.pop().stop()
            self.changed.notify_all()


_pool = _Pool()
_inherited: list[_Pool] = []


def allow(helpers: int) -> None:
    """Set how many helpers may be alive at once."""
    _pool.resize(helpers)


def call(
    source: Source, operation: str, *arguments: Any, nbytes: int = 0, known: dict[int, bytes] | None = None
) -> Any:
    """Run a function of `scan` on the file. It may handle `nbytes` of values, and be given bytes by offset."""
    local = not source.bytes_at.volume.remote
    file = source.bytes_at.path if local else (source.token, source.stat.size)
    while True:
        helper = _pool.take()
        fresh, healthy = not helper.used, False
        try:
            outcome, value = helper.ask(source, (operation, file, arguments, nbytes, known or {}))
            healthy = True
        except _Died:
            if fresh:
                how = "hang" if helper.stop() == -signal.SIGPROF else "crash"
                raise DataError(f"the HDF5 file is damaged: it made the HDF5 library {how}") from None
            _stop_idle()  # an earlier file may be to blame, so this one gets a fresh helper
            continue
        finally:
            if not healthy:
                helper.stop()
            _pool.give_back(helper if healthy else None)
        if outcome == "error":
            raise value
        return value


def _stop_idle() -> None:
    with _pool.changed:
        while _pool.idle:
            _pool.idle.pop().stop()


def _after_fork() -> None:
    global _pool
    _inherited.append(_pool)  # its helpers are the parent's: neither use them nor finalise them
    _pool = _Pool()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_stop_idle)
