"""This module is the local disk. fsspec's own truncates in place and never flushes, so this calls the system."""

import collections
import ctypes
import errno
import itertools
import operator
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath

from nirflow.storage.files.volume import Bytes, R, Range, Stat, T
from nirflow.storage.limits import GIB, MIB

_FLUSH_SINGLY = 100  # past this many files and folders, flushing their whole file system is quicker
_PARTS_AT_ONCE = 512
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)  # how exFAT and some network mounts refuse a link
_SPECIAL = {stat.S_IFIFO: "a named pipe", stat.S_IFSOCK: "a socket", stat.S_IFCHR: "a device", stat.S_IFBLK: "a device"}

_cached = collections.deque[tuple[str, int]]()


@dataclass(frozen=True)
class LocalVolume:
    home: str = field(default_factory=lambda: os.path.join(os.getcwd(), ""), compare=False)
    """Paths below this folder are shown relative to it."""
    remote = False
    is_http = False

    def show(self, path: str) -> str:
        return path.removeprefix(self.home)

    def address(self, path: str) -> str:
        return os.path.realpath(path)

    def stat(self, path: str) -> Stat | None:
        try:
            return stat_of(os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def children(self, path: str) -> dict[str, Stat]:
        found = {}
        for entry in _entries(path):
            try:
                found[entry.name] = stat_of(entry.stat())
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    found[entry.name] = Stat(is_folder=False, flaw=error.strerror)
                elif entry.is_symlink():
                    found[entry.name] = Stat(is_folder=False, special="a link that leads nowhere")
        return found

    def files(self, path: str) -> dict[str, Stat]:
        found: dict[str, Stat] = {}
        for entry in _entries(path):
            if entry.is_dir(follow_symlinks=False):
                found |= {f"{entry.name}/{name}": info for name, info in self.files(entry.path).items()}
            else:
                with suppress(FileNotFoundError):
                    found[entry.name] = stat_of(entry.stat(follow_symlinks=False))
        return found

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0, opener=_without_waiting) as file:
            return file.read(os.fstat(file.fileno()).st_size) or b""

    def ranges(self, wanted: Sequence[Range]) -> Iterator[Bytes]:
        for path, group in itertools.groupby(wanted, operator.itemgetter(0)):
            descriptor = _without_waiting(path, os.O_RDONLY)
            try:
                for _, start, stop in group:
                    if stop - start <= GIB:
                        yield os.pread(descriptor, stop - start, start)
                    else:  # one call reads under 2 GiB
                        steps = range(start, stop, GIB)
                        yield b"".join(os.pread(descriptor, min(GIB, stop - at), at) for at in steps)
            finally:
                os.close(descriptor)

    def create(self, path: str, parts: Sequence[Bytes], scratch: str | None = None) -> bool:
        if scratch is not None:
            return self.publish(_draft(scratch, parts), path, overwrite=False)
        try:
            _write_new(path, parts)
        except FileExistsError:
            return False
        return True

    def replace(self, path: str, parts: Sequence[Bytes], scratch: str, seen: Stat | None = None) -> None:
        os.replace(_draft(scratch, parts), path)

    def publish(self, local: str, path: str, overwrite: bool) -> bool:
        if overwrite:
            os.replace(local, path)
            return True
        try:
            os.link(local, path)
        except OSError as error:
            if error.errno != errno.EEXIST and error.errno not in _NO_LINKS:
                raise
            return not os.path.lexists(path) and self.publish(local, path, overwrite=True)
        finally:
            self.delete(local)
        return True

    def make_folder(self, path: str, parents: bool = False) -> None:
        if parents:
            return os.makedirs(path, exist_ok=True)
        with suppress(FileExistsError):
            os.mkdir(path)

    def delete(self, path: str, seen: Stat | None = None) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def prune(self, path: str) -> None:
        for entry in _entries(path):
            if entry.is_dir(follow_symlinks=False):
                self.prune(entry.path)
        self.remove_folder(path)

    def remove_folder(self, path: str) -> None:
        with suppress(OSError):
            os.rmdir(path)

    def flush(self, paths: Sequence[str]) -> None:
        folders = set(map(os.path.dirname, paths))
        at_once = sys.platform == "linux" and len(paths) + len(folders) > _FLUSH_SINGLY
        tops = [folder for folder in folders if os.path.dirname(folder) not in folders]
        devices = set()
        for path in tops if at_once else [*paths, *folders, *set(map(os.path.dirname, tops))]:
            # Another run may have finished and moved a store; one may write below a folder that one may not read.
            with suppress(FileNotFoundError, PermissionError):
                if not at_once:
                    _with_descriptor(path, os.fsync)
                elif (device := os.stat(path).st_dev) not in devices:
                    _with_descriptor(path, _syncfs)
                    devices.add(device)

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(map(request, items))


def stat_of(info: os.stat_result) -> Stat:
    # The change time and inode catch a replacement that kept its size and modification time.
    version = f"{info.st_mtime_ns}-{info.st_ctime_ns}-{info.st_ino}"
    special = _SPECIAL.get(stat.S_IFMT(info.st_mode))
    return Stat(stat.S_ISDIR(info.st_mode), info.st_size, version, info.st_mtime, special)


def is_same(one: str, other: str) -> bool:
    """Tell whether two paths are one file, also through hard links, second mounts and names that ignore case."""
    return (inode := _inode(one)) is not None and inode == _inode(other)


def holds(outer: str, inner: str) -> bool:
    """Tell whether `inner`, which need not exist and has no links in it, is `outer` or lies below it."""
    if (inode := _inode(outer)) is None:
        return False
    places = [inner, *map(str, PurePath(inner).parents)] if os.path.isdir(outer) else [inner]
    return any(_inode(place) == inode for place in places)


def _inode(path: str) -> tuple[int, int] | None:
    """Return a file's device and inode, or None where a network mount gives all files the number 0."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    return (info.st_dev, info.st_ino) if info.st_ino else None


def start_writeback(descriptor: int) -> None:
    """Have the disk work while we compute, so that the final flush finds little to do."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _entries(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _without_waiting(path: str, flags: int) -> int:
    """Open a path without waiting, since a named pipe would otherwise block for ever."""
    return os.open(path, flags | os.O_NONBLOCK)


def _write_new(path: str, parts: Sequence[Bytes]) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        size = sum(map(len, parts))
        for start in range(0, len(parts), _PARTS_AT_ONCE):
            some = parts[start : start + _PARTS_AT_ONCE]
            written = os.writev(descriptor, some)
            rest = memoryview(b"".join(some))[written:] if written < sum(map(len, some)) else b""
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        if size > MIB // 4:
            start_writeback(descriptor)
            _recycle(path, size)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def _recycle(path: str, size: int) -> None:
    """Free the cached pages of files written a moment ago, which are on the disk by now.

    Reusing pages is several times faster than touching fresh ones, and spares other programs' cache.
    """
    _cached.append((path, size))
    with suppress(OSError, IndexError):
        while len(_cached) > 2 and sum(size for _, size in list(_cached)) > 64 * MIB:
            _with_descriptor(_cached.popleft()[0], start_writeback)


def _draft(scratch: str, parts: Sequence[Bytes]) -> str:
    path = f"{scratch}/draft-{os.urandom(8).hex()}"
    _write_new(path, parts)
    return path


def _with_descriptor(path: str, call: Callable[[int], None]) -> None:
    descriptor = _without_waiting(path, os.O_RDONLY)
    try:
        call(descriptor)
    finally:
        os.close(descriptor)


def _syncfs(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
