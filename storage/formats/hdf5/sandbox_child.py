"""This module opens HDF5 files under a cap on memory and time. It runs in a helper process."""

import collections
import errno
import functools
import io
import os
import pkgutil
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from h5py import h5f, h5fd, h5p

from nirflow.storage.errors import BusyError, DataError, NirflowError, StorageError
from nirflow.storage.formats.hdf5 import scan
from nirflow.storage.limits import GIB, KIB, MIB
from nirflow.storage.parallel.processes import ask_caller

_STALL_SECONDS = 3.0  # seconds of processor time without progress; the timer's signal ends the process
_PAGE = 64 * KIB
_MOST_PAGES = 64

_process = functools.cache(psutil.Process)


def run(
    operation: str, file: str | tuple[str, int], arguments: tuple[Any, ...], nbytes: int, known: dict[int, bytes]
) -> Any:
    """Run an operation on `file`, which is a local path, or the token and size of a remote file."""

    def tick() -> None:
        signal.setitimer(signal.ITIMER_PROF, _STALL_SECONDS + nbytes / (10 * MIB))

    function = pkgutil.resolve_name(operation) if ":" in operation else getattr(scan, operation)
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fclose_degree(h5f.CLOSE_STRONG)
    access.set_cache(0, 1, 0, 1.0)  # no chunk is read twice
    if not isinstance(file, str):
        remote = _remote_file(*file)
        remote.known, remote.walks_index = known, operation == "chunks"
        remote.reads_ahead = operation in ("values", "lengths", "joined") and not known
        access.set_fileobj_driver(h5fd.fileobj_driver, remote)
    try:
        with _memory_cap(GIB + 4 * nbytes):
            tick()
            opened = h5f.open(os.fsencode(file) if isinstance(file, str) else b"remote", h5f.ACC_RDONLY, access)
            try:
                return function(opened, tick, *arguments)
            finally:
                opened.close()
    except NirflowError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.EACCES, errno.EIO):
            raise StorageError(os.strerror(error.errno)) from None
        raise (BusyError if "unable to lock file" in str(error) else DataError)(_explain(error)) from None


@contextmanager
def _memory_cap(nbytes: int) -> Iterator[None]:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    before = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        cap = _process().memory_info().vms + nbytes
        resource.setrlimit(resource.RLIMIT_AS, (cap if soft < 0 else min(cap, soft), hard))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _explain(error: Exception) -> str:
    text = str(error.args[-1] if error.args else type(error).__name__)
    if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", text):
        return f"the file is truncated: it has {int(sizes[1]):,} of its {int(sizes[2]):,} bytes"
    if "unable to lock file" in text or "already open for write" in text:
        return "another program has the file open for writing, or was killed while it had"
    if isinstance(error, MemoryError):
        return "the HDF5 file is damaged: reading it asks for far more memory than it can need"
    return f"the HDF5 file is damaged or half-written: {text}"


class _RemoteFile(io.RawIOBase):
    """A _RemoteFile has the parent fetch its bytes, so that credentials never come here."""

    def __init__(self, token: str, size: int) -> None:
        self.size = size
        self.position = 0
        self.walks_index = self.reads_ahead = False
        self.pages = collections.OrderedDict[int, bytes]()
        self.known: dict[int, bytes] = {}
        """These bytes were fetched ahead, and are kept by their offset."""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        start, stop = self.position, min(self.position + len(buffer), self.size)
        data = self.known.pop(start, b"")[: stop - start]
        if len(data) < stop - start:
            is_short = stop - start <= (_MOST_PAGES // 4 * _PAGE if self.reads_ahead else _PAGE)
            data = self._read_pages(start, stop) if is_short else ask_caller([(start, stop)])[0]
        memoryview(buffer)[: len(data)] = data
        self.position += len(data)
        if self.walks_index:
            self._fetch_branches(data)
        return len(data)

    def _read_pages(self, start: int, stop: int) -> bytes:
        numbers = range(start // _PAGE, (stop - 1) // _PAGE + 1)
        if missing := [n for n in numbers if n not in self.pages]:
            if self.reads_ahead:
                missing += self._pages_ahead(missing[0], numbers.stop)
            self.pages.update(zip(missing, ask_caller([(n * _PAGE, (n + 1) * _PAGE) for n in missing])))
        for n in numbers:
            self.pages.move_to_end(n)
        data = b"".join(self.pages[n] for n in numbers)
        while len(self.pages) > _MOST_PAGES:
            self.pages.popitem(last=False)
        return data[start % _PAGE :][: stop - start]

    def _pages_ahead(self, first: int, stop: int) -> list[int]:
        """Return as many pages after a read as were read in a row before it. HDF5 asks for chunks one by one."""
        run = 0
        while run < _MOST_PAGES // 2 and first - run - 1 in self.pages:
            run += 1
        return [n for n in range(stop, stop + run) if n not in self.pages and n * _PAGE < self.size]

    def _fetch_branches(self, node: bytes) -> None:
        """Fetch the children of a chunk index's node, which lie scattered and which HDF5 would ask for one by one.

        A node of a version 1 B-tree has a 24-byte header, then 65 keys around 64 addresses of 8 bytes.
        """
        key, odd = divmod(len(node) - 24 - 64 * 8, 65)
        if node[:5] == b"TREE\x01" and key > 0 and not odd and node[5] > 0:
            used = min(64, int.from_bytes(node[6:8], "little"))
            places = (24 + key + i * (key + 8) for i in range(used))
            children = [int.from_bytes(node[at : at + 8], "little") for at in places]
            self.known.update(zip(children, ask_caller([(at, at + len(node)) for at in children])))


_remote_file = functools.lru_cache(1)(_RemoteFile)
