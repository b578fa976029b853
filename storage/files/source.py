"""This module reads a file or folder, pinned to the version that was there when it was opened."""

import errno
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from nirflow.storage.errors import BusyError
from nirflow.storage.files.location import Location
from nirflow.storage.files.scratch import ScratchFile
from nirflow.storage.files.volume import Bytes, Stat
from nirflow.storage.limits import MIB
from nirflow.storage.model.encoded import BaseDocument
from nirflow.storage.model.hints import Hints

if TYPE_CHECKING:
    from nirflow.storage.files.remote import RemoteVolume

T = TypeVar("T")

_FETCH_WHOLE = 2 * MIB


class Source:
    """A Source is one opening of a file or folder."""

    def __init__(
        self, location: Location, stat: Stat, hints: Hints | None = None, bases: Sequence[BaseDocument] = ()
    ) -> None:
        self.location, self.stat, self.hints = location, stat, replace(hints or Hints())
        self.bases = bases
        """Arrays that are stored as differences may have been taken against these."""
        self.keep_lazy = False
        """If true, even small arrays are left in the file, for a caller that keeps thousands of sources open."""
        self.plain = False
        """If true, values are read by the format's own library with no fast path, for a caller that verifies."""
        self.token = os.urandom(8).hex()
        """This names this opening of the file in caches."""
        self.parsed: dict[str, Any] = {}
        self.content: bytes | None = None
        """This holds all of a small remote file, which costs one request in place of many."""
        self._scratch: ScratchFile | None = None
        self.checked_later = False
        """If true, reads do not check for changes, because the caller will `check_unchanged` when it is done."""
        if location.volume.remote and not stat.is_folder:
            volume = cast("RemoteVolume", location.volume)
            if stat.size <= _FETCH_WHOLE:
                self.content = volume.read(location.path)
            elif not volume.serves_ranges(location.path):
                self._scratch = self._fetch()

    @property
    def read_location(self) -> Location:
        """This is where reads go: to the location itself, or to a local copy of its bytes."""
        return self._scratch.find_or_remake(self._fetch_again) if self._scratch else self.location

    def parse_once(self, key: str, parse: Callable[["Source"], T]) -> T:
        """Return what `parse` makes of the source. Formats that share a container, such as HDF5, share the result."""
        if key not in self.parsed:
            self.parsed[key] = parse(self)
        return cast("T", self.parsed[key])

    def ranges(self, spans: Sequence[tuple[int, int]]) -> Iterator[Bytes]:
        """Yield the bytes from each start to its stop, or fewer where the file ends."""
        if self.content is not None:
            view = memoryview(self.content)
            return (view[start:stop] for start, stop in spans)
        size, file = self.stat.size, self.read_location
        return file.volume.ranges([(file.path, min(start, size), min(stop, size)) for start, stop in spans])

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
        """Check for a change after reads that rely on earlier parsing. A change also explains any error in them."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise
        if self.content is None and self._scratch is None and not self.checked_later:
            self.check_unchanged()

    def _fetch(self) -> ScratchFile:
        """Make the local copy of the bytes."""
        scratch = ScratchFile()
        with scratch.filling():
            cast("RemoteVolume", self.location.volume).download(self.location.path, scratch.path)
        return scratch

    def _fetch_again(self) -> ScratchFile:
        scratch = self._fetch()
        self.check_unchanged()
        return scratch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"parsed": {}}


class SourceFile(io.RawIOBase):
    """A SourceFile presents a source as a file object, for libraries that parse one."""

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
