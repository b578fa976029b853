"""This module says what the rest of nirflow needs from a file system."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Bytes = bytes | bytearray | memoryview
Range = tuple[str, int, int]
"""A path, and the start and stop of some bytes in it."""


@dataclass(frozen=True)
class Stat:
    is_folder: bool
    size: int = 0
    version: str = ""
    """This changes whenever the content does. It is empty if the file system cannot tell."""
    modified: float | None = None
    special: str | None = None
    """This says what it is, as in "a named pipe", if it is neither a file nor a folder."""
    flaw: str | None = None
    """This says why a listing cannot tell what it is."""


class Volume(Protocol):
    """This is a local disk or an fsspec file system. A missing file is `FileNotFoundError` unless said otherwise."""

    @property
    def remote(self) -> bool: ...

    @property
    def is_http(self) -> bool:
        """A web server can be read, but neither listed nor written."""

    def show(self, path: str) -> str:
        """Return the path as users know it, without credentials."""

    def address(self, path: str) -> str:
        """Return a text that is the same for two spellings of one place."""

    def stat(self, path: str) -> Stat | None: ...

    def children(self, path: str) -> dict[str, Stat]:
        """List what is directly in a folder, by name. A missing folder is empty."""

    def files(self, path: str) -> dict[str, Stat]:
        """List every file below a folder, by relative path. Links are not followed."""

    def read(self, path: str) -> bytes: ...

    def ranges(self, wanted: Sequence[Range]) -> Iterator[Bytes]:
        """Yield the bytes of each range in turn, holding little at a time. They end early where the file does."""

    def create(self, path: str, parts: Sequence[Bytes], scratch: str | None = None) -> bool:
        """Write a file unless it exists, and say whether it was written.

        Given a `scratch` folder, no reader sees the file unfinished.
        """

    def replace(self, path: str, parts: Sequence[Bytes], scratch: str, seen: Stat | None = None) -> None:
        """Write a file in one step. Raise `FileExistsError` if it is an object that is no longer as `seen`."""

    def publish(self, local: str, path: str, overwrite: bool) -> bool:
        """Make a finished local file appear at `path` in one step; False if that exists and must stay."""

    def make_folder(self, path: str, parents: bool = False) -> None:
        """Make sure of a folder, where there are such."""

    def delete(self, path: str, seen: Stat | None = None) -> None:
        """Remove a file if it is there, unless it is an object that is no longer as `seen`."""

    def remove_folder(self, path: str) -> None:
        """Remove a folder if it is empty."""

    def prune(self, path: str) -> None:
        """Remove the empty folders at and below `path`."""

    def flush(self, paths: Sequence[str]) -> None:
        """Make these files, and their names, survive a power cut."""

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Make many small requests, at once where that helps."""
