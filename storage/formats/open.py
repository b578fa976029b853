"""This module opens whatever is at a location, in any installed format. Every command reads through it."""

import hashlib
from collections.abc import Sequence

from nirflow.storage.errors import DataError, UnknownFormatError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats import registry
from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import BaseDocument, with_bases
from nirflow.storage.model.hints import Hints
from nirflow.storage.store.keys import explain_missing
from nirflow.storage.store.reader import Store
from nirflow.storage.views.apply_hints import apply_hints


class Opened:
    """A file or folder whose format is known. Its structure is read when `document` is first used."""

    def __init__(self, source: Source, format: Format) -> None:
        self.source, self.format = source, format
        self._document: Document | None = None

    @property
    def document(self) -> Document:
        """This is what it holds, as the hints describe it."""
        if self._document is None:  # Python 3.11's cached_property would make all threads take turns
            self._document = self._read()
        return self._document

    def _read(self) -> Document:
        source = self.source
        with naming(source.location):
            document = apply_hints(self.format.read(source), source.hints)
        source.parsed.pop("hdf5", None)
        if source.keep_lazy:
            source.content = None
        return with_bases(document, source.bases)

    @property
    def store(self) -> Store | None:
        """This gives its manifest and objects, if it is a store."""
        return self.format.store(self.source) if self.format.is_store else None

    @property
    def nbytes(self) -> int:
        """This is its size as stored. That of a folder is known only once it has been read."""
        return self.store.manifest.nbytes if self.store and self.format.is_folder else self.source.stat.size

    @property
    def identity(self) -> str | None:
        """This changes whenever the content does. It is None if nothing says when that is."""
        if self.store:
            return hashlib.sha256(self.store.root).hexdigest()
        stat = self.source.stat
        return f"{self.source.location.identity} {stat.size} {stat.version}" if stat.version else None

    def read_plainly(self) -> Document:
        """Read the same version again, with the format's own library and none of our fast paths."""
        source = Source(self.source.location, self.source.stat, self.source.hints, self.source.bases)
        source.plain = source.checked_later = True
        return Opened(source, self.format).document


def open_location(
    location: Location,
    hints: Hints | None = None,
    bases: Sequence[BaseDocument] = (),
    *,
    stat: Stat | None = None,
    keep_lazy: bool = False,
    plain: bool = False,
) -> Opened:
    """Recognise the format of what is at `location`. A `stat` from a listing saves a request; see also `Source`."""
    with naming(location):
        stat = stat or location.stat()
        if stat is None:
            raise DataError(explain_missing(location) or "no such file or folder")
        source = Source(location, stat, hints, bases)
        source.keep_lazy, source.plain = keep_lazy, plain
        likely = registry.by_suffix(location.name)
        formats = sorted(registry.installed().values(), key=lambda format: (format.is_last_resort, format != likely))
        for format in formats:
            if format.recognises(source):
                return Opened(source, format)
        raise UnknownFormatError(_why_unknown(source))


def _why_unknown(source: Source) -> str:
    if source.stat.is_folder:
        return "this folder is not a nirflow store"
    head = source.read(0, 64)
    if not head:
        return "the file is empty"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    return f"not HDF5, and in no other known format: it starts with {head[:16]!r}"
