"""What a format is, and how the installed ones are found."""

import functools
from abc import ABC, abstractmethod
from importlib.metadata import entry_points
from typing import Any, ClassVar

from nirflow.storage.errors import DataError, TargetError, UnknownFormatError, UsageError, naming
from nirflow.storage.files.atomic_file import clear_drafts
from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Stat
from nirflow.storage.model.document import Document, Kind
from nirflow.storage.model.hints import Hints
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.store.keys import where_else
from nirflow.storage.store.reader import Store
from nirflow.storage.views.apply_hints import described
from nirflow.storage.writing import Draft, WriteOptions


class Format(ABC):
    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """The first is given to new files. No two formats share one, so a format that is only read may have none."""
    kinds: ClassVar[tuple[Kind, ...]] = ()
    """Those that it can be written from."""
    is_last_resort: ClassVar[bool] = False
    """Whether it is tried only after all others, because it would also recognise their files."""
    is_store: ClassVar[bool] = False
    """Whether it keeps its own record of its content, and so has a `store`."""

    @property
    def suffix(self) -> str:
        """Ends the name of a new file. A format that borrows another's suffix says so here."""
        return self.suffixes[0]

    @abstractmethod
    def recognises(self, source: Source) -> bool:
        """By content, not by name."""

    @abstractmethod
    def read(self, source: Source) -> Document:
        """Read the structure, and leave large values where they are."""

    def draft(self, document: Document, options: WriteOptions, runner: Runner) -> Draft:
        """Plan the output, refusing what the format cannot hold."""
        raise DataError(f"the format {self.name} is only read")

    def __reduce__(self) -> tuple[Any, ...]:
        """Formats are told apart by identity, so another process uses its own."""
        return named, (self.name,)

    def occupies(self, target: Location) -> bool:
        """Whether something is at `target` that a write would replace."""
        return target.stat() is not None

    def check_replaceable(self, target: Location) -> None:
        if (stat := target.stat()) and stat.is_folder:
            raise TargetError("this is a folder, and nirflow does not replace one with a file", target)

    def settle(self, target: Location, overwrite: bool) -> bool:
        """Finish or clear away what interrupted runs left at `target`. False if it is known to be vacant."""
        clear_drafts(target.resolved())
        return True

    def store(self, source: Source) -> Store:
        raise DataError("this is no store, so it has no record to check; compare it with its source by --against")


@functools.cache
def installed() -> dict[str, Format]:
    found: dict[str, Format] = {}
    for entry in entry_points(group="nirflow.formats"):
        if entry.name in found:
            raise UsageError(f"two installed packages register the format {entry.name!r}")
        found[entry.name] = entry.load()()
    return found


def writers() -> list[Format]:
    return [format for format in installed().values() if format.kinds and format.suffixes]


def named(name: str) -> Format:
    key = name.lower().removeprefix(".")
    if format := installed().get(key) or by_suffix(f".{key}", whole=True):
        return format
    raise UsageError(f"unknown format {name!r}; the formats are {', '.join(installed())}")


def split_suffix(name: str) -> tuple[str, Format | None]:
    """A file name without the longest suffix that a format has, and that format."""
    matches = [(len(s), f) for f in installed().values() for s in f.suffixes if name.lower().endswith(s)]
    length, format = max(matches, key=lambda match: match[0], default=(0, None))
    return name[: len(name) - length], format


def by_suffix(name: str, whole: bool = False) -> Format | None:
    stem, format = split_suffix(name)
    return None if whole and stem else format


def find(
    location: Location, stat: Stat | None = None, hints: Hints | None = None, frugal: bool = False, plain: bool = False
) -> tuple[Source, Format]:
    """What is at `location`, and its format."""
    with naming(location):
        stat = stat or location.stat()
        if stat is None:
            raise DataError(where_else(location) or "no such file or folder")
        source = Source(location, stat, hints)
        source.frugal, source.plain = frugal, plain
        likely = by_suffix(location.name)
        for format in sorted(installed().values(), key=lambda format: (format.is_last_resort, format is not likely)):
            if format.recognises(source):
                return source, format
        raise UnknownFormatError(_why_not(source))


def read(source: Source, format: Format) -> Document:
    with naming(source.location):
        document = described(format.read(source), source.hints)
    source.parsed.pop("hdf5", None)
    if source.frugal:
        source.content = None
    return document


def for_kind(format: Format, kind: Kind) -> Format:
    """The suffix `.h5` says only HDF5, so tensors go there as a plain tree."""
    return named("tree.h5") if (format.name, kind) == ("h5", "tensors") else format


def check_holds(format: Format, kind: Kind) -> None:
    if kind not in format.kinds:
        able = ", ".join(name for name, other in installed().items() if kind in other.kinds)
        if not format.kinds:
            raise DataError(f"the format {format.name} is only read; a document of kind {kind} can go to: {able}")
        raise DataError(f"the format {format.name} cannot hold a document of kind {kind}; these can: {able}")


def _why_not(source: Source) -> str:
    if source.stat.is_folder:
        return "this folder is not a nirflow store"
    head = source.read(0, 64)
    if not head:
        return "the file is empty"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    return f"not HDF5, and in no other known format: it starts with {head[:16]!r}"
