"""A path or URL, with the file system that it is on."""

import os
import posixpath
import re
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from nirflow.storage import secrets
from nirflow.storage.errors import UsageError
from nirflow.storage.files.local import LocalVolume, is_same
from nirflow.storage.files.storage_options import storage_options_for
from nirflow.storage.files.volume import Stat, Volume

_SCHEMES = "s3a?|gc?s|az|abfss?|https?"
_ALMOST_A_URL = re.compile(rf"^({_SCHEMES}):|/({_SCHEMES}):/|^[a-z][\w+.@-]+:/", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    """A location is safe to print: neither `str` nor `repr` shows a credential."""

    volume: Volume
    path: str

    def __str__(self) -> str:
        return self.volume.show(self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.volume, f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.volume, posixpath.dirname(self.path))

    def stat(self) -> Stat | None:
        return self.volume.stat(self.path)

    def read_if_there(self) -> bytes | None:
        try:
            return self.volume.read(self.path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def resolved(self) -> "Location":
        """Return the place that a local link leads to."""
        return self if self.volume.remote else Location(self.volume, os.path.realpath(self.path))

    @property
    def address(self) -> str:
        """This text is the same for two spellings of one place."""
        return self.volume.address(self.path)

    def is_same(self, other: "Location") -> bool:
        """Tell whether both are one file or folder, also by a hard link or where names ignore case."""
        are_local = not (self.volume.remote or other.volume.remote)
        return self.address == other.address or (are_local and is_same(self.path, other.path))

    @property
    def identity(self) -> str:
        """This is `address`, and for a web server also the query, which may pick the file. It must never be shown."""
        return self.address + (self.volume.credentials.query if self.volume.is_http else "")  # type: ignore[attr-defined]


Place = str | os.PathLike[str] | Location


def is_place(given: object) -> TypeGuard[Place]:
    """Tell a path or URL from a document in memory."""
    return isinstance(given, str | os.PathLike | Location)


def locate(place: Place, base: str = "") -> Location:
    """Parse a path or an fsspec URL. A relative path starts at the folder `base`."""
    if isinstance(place, Location):
        volume: Any = place.volume
        if volume.remote and (options := storage_options_for(str(place))):
            return replace(place, volume=replace(volume, credentials=replace(volume.credentials, options=options)))
        return place
    text = os.fspath(place)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path or URL")
    text = text.removeprefix("file://").removeprefix("local://")
    if "://" not in text:
        if _ALMOST_A_URL.search(text):  # it may hold a credential, so it is not shown
            remedy = "write two slashes, as in s3://bucket/key, and give URLs as text, because pathlib drops one"
            raise UsageError(f"a path looks like a URL, but would be a folder on this machine; {remedy}")
        return Location(LocalVolume(), os.path.abspath(os.path.join(base, os.path.expanduser(text))))
    from nirflow.storage.files.remote import RemoteVolume

    url, credentials = secrets.split(text)
    volume = RemoteVolume(url, replace(credentials, options=storage_options_for(url)))
    return Location(volume, volume.root)
