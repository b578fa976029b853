"""A file or folder being read, pinned to the version that was there when it was opened."""

import errno
import io
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from nirflow.storage.errors import BusyError
from nirflow.storage.files.atomic_file import drop_draft, new_draft
from nirflow.storage.files.local import LocalVolume
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Bytes, Stat
from nirflow.storage.limits import MIB
from nirflow.storage.model.encoded import Base
from nirflow.storage.model.hints import Hints

if TYPE_CHECKING:
    from nirflow.storage.files.remote import RemoteVolume

_FETCH_WHOLE = 2 * MIB


class Source:
    """`parsed` lets formats that share a container, such as HDF5, parse it once between them."""

    def __init__(self, location: Location, stat: Stat, hints: Hints | None = None, bases: Sequence[Base] = ()) -> None:
        self.location, self.stat, self.hints = location, stat, replace(hints or Hints())
        self.bases = bases
        """Arrays that are stored as differences may have been taken against these."""
        self.keep_lazy = False
        """Set by a caller that will keep thousands open: even small arrays are then left in the file."""
        self.plain = False
        """Set by a caller that verifies: values are then read by the format's own library, with no fast path."""
        self.token = os.urandom(8).hex()
        """Names this opening of the file in caches."""
        self.parsed: dict[str, Any] = {}
        self.content: bytes | None = None
        """All of a small remote file, which costs one request in place of many."""
        self.bytes_at = location
        self.checked_later = False
        """Set by a caller that will `check_unchanged` when it is done, which spares each read that."""
        if location.volume.remote and not stat.is_folder:
            volume = cast("RemoteVolume", location.volume)
            if stat.size <= _FETCH_WHOLE:
                self.content = volume.read(location.path)
            elif not volume.serves_ranges(location.path):
                self._download(volume)

    def ranges(self, spans: Sequence[tuple[int, int]]) -> Iterator[Bytes]:
        """The bytes from each start to its stop; fewer where the file ends."""
        if self.content is not None:
            view = memoryview(self.content)
            return (view[start:stop] for start, stop in spans)
        size, path = self.stat.size, self.bytes_at.path
        return self.bytes_at.volume.ranges([(path, min(start, size), min(stop, size)) for start, stop in spans])

    def read(self, start: int, stop: int) -> bytes:
        (data,) = self.ranges([(start, stop)])
        return bytes(data)

    def check_unchanged(self) -> None:
        if self.stat.is_folder:  # a store's record already ties every chunk to the version that was opened
            return
        now = self.location.stat()
        if now is None or (now.size, now.version) != (self.stat.size, self.stat.version):
            cause = "the file changed while it was being read; try again once it is finished"
            raise BusyError(cause, self.location)

    @contextmanager
    def checking_unchanged(self) -> Iterator[None]:
        """Around reads that rely on what was parsed earlier. A change also explains any error in them."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise
        if self.content is None and self.bytes_at is self.location and not self.checked_later:
            self.check_unchanged()

    def _download(self, volume: "RemoteVolume") -> None:
        path = new_draft(self.location)
        weakref.finalize(self, _remove, path, os.getpid())
        volume.download(self.location.path, path)
        self.bytes_at = Location(LocalVolume(), path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"parsed": {}}


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        drop_draft(path)


class SourceFile(io.RawIOBase):
    """A source as a file object, for libraries that parse one."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self.position, self.source.stat.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "seek before the start of the file")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self.source.read(self.position, self.position + len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
