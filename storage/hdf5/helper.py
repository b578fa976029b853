"""The helper process: opens HDF5 files under a cap on memory and time, and answers over its pipes."""

import collections
import io
import os
import pickle
import re
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import psutil
from h5py import h5f, h5fd, h5p

from nirflow.storage.errors import DataError, NirflowError
from nirflow.storage.hdf5 import scan
from nirflow.storage.limits import GIB, KIB, MIB

_STALL = 3.0  # seconds of processor time without progress; the timer's signal ends the process
_PAGE = 64 * KIB
_PAGES = 64
_OPERATIONS: dict[str, Callable[..., Any]] = {"structure": scan.structure, "chunks": scan.chunks, "values": scan.values}


def serve() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resting = psutil.Process().memory_info().vms
    borrowed = None
    _send(replies, "ready")
    while True:
        try:
            operation, file, arguments, nbytes, known = pickle.load(requests)
        except EOFError:
            return
        _cap_memory(resting + GIB + 4 * nbytes)
        if not isinstance(file, str):
            if borrowed is None or borrowed.identity != file:
                borrowed = _Borrowed(file, requests, replies)
            borrowed.known = known
        try:
            reply = ("result", _run(operation, file if isinstance(file, str) else borrowed, arguments, nbytes))
        except NirflowError as error:
            reply = ("error", error)
        except Exception as error:
            reply = ("error", DataError(_explained(error)))
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(replies, reply)
        del reply, known


def _run(operation: str, file: Any, arguments: tuple[Any, ...], nbytes: int) -> Any:
    def tick() -> None:
        signal.setitimer(signal.ITIMER_PROF, _STALL + nbytes / (10 * MIB))

    tick()
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fclose_degree(h5f.CLOSE_STRONG)
    access.set_cache(0, 1, 0, 1.0)  # no chunk is read twice
    if not isinstance(file, str):
        access.set_fileobj_driver(h5fd.fileobj_driver, file)
    opened = h5f.open(os.fsencode(file) if isinstance(file, str) else b"remote", h5f.ACC_RDONLY, access)
    try:
        return _OPERATIONS[operation](opened, tick, *arguments)
    finally:
        opened.close()


def _cap_memory(nbytes: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (nbytes if hard < 0 else min(nbytes, hard), hard))


def _explained(error: Exception) -> str:
    text = str(error.args[-1] if error.args else type(error).__name__)
    if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", text):
        return f"the file is truncated: it has {int(sizes[1]):,} of its {int(sizes[2]):,} bytes"
    if "unable to lock file" in text or "already open for write" in text:
        return "another program has the file open for writing, or was killed while it had"
    if isinstance(error, MemoryError):
        return "the HDF5 file is damaged: reading it asks for far more memory than it can need"
    return f"the HDF5 file is damaged or half-written: {text}"


def _send(stream: BinaryIO, message: object) -> None:
    pickle.dump(message, stream, protocol=5)
    stream.flush()


class _Borrowed(io.RawIOBase):
    """A remote file, whose bytes the parent fetches. Credentials therefore never come here."""

    def __init__(self, identity: tuple[str, int], requests: BinaryIO, replies: BinaryIO) -> None:
        self.identity, self.requests, self.replies = identity, requests, replies
        self.size = identity[1]
        self.position = 0
        self.pages = collections.OrderedDict[int, bytes]()
        self.known: dict[int, bytes] = {}
        """Bytes fetched ahead, by their offset."""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        start, stop = self.position, min(self.position + len(buffer), self.size)
        data = self.known.pop(start, b"")[: stop - start]
        if len(data) < stop - start:
            data = self._paged(start, stop) if stop - start <= _PAGE else self._fetch([(start, stop)])[0]
        memoryview(buffer)[: len(data)] = data
        self.position += len(data)
        self._fetch_branches(data)
        return len(data)

    def _paged(self, start: int, stop: int) -> bytes:
        numbers = range(start // _PAGE, (stop - 1) // _PAGE + 1)
        if missing := [n for n in numbers if n not in self.pages]:
            self.pages.update(zip(missing, self._fetch([(n * _PAGE, (n + 1) * _PAGE) for n in missing])))
        data = b"".join(self.pages[n] for n in numbers)
        while len(self.pages) > _PAGES:
            self.pages.popitem(last=False)
        return data[start % _PAGE :][: stop - start]

    def _fetch_branches(self, node: bytes) -> None:
        """The nodes of a chunk index lie scattered among the data, and HDF5 would ask for them one by one.

        A node of a version 1 B-tree has a 24-byte header, then 65 keys around 64 addresses of 8 bytes.
        """
        key, odd = divmod(len(node) - 24 - 64 * 8, 65)
        if node[:5] == b"TREE\x01" and key > 0 and not odd and node[5] > 0:
            used = min(64, int.from_bytes(node[6:8], "little"))
            places = (24 + key + i * (key + 8) for i in range(used))
            children = [int.from_bytes(node[at : at + 8], "little") for at in places]
            self.known.update(zip(children, self._fetch([(at, at + len(node)) for at in children])))

    def _fetch(self, spans: list[tuple[int, int]]) -> list[bytes]:
        _send(self.replies, ("fetch", spans))
        fetched: list[bytes] = pickle.load(self.requests)
        return fetched
