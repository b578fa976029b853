"""This module decides where a run's results go, and in which format."""

import posixpath
from dataclasses import dataclass, field
from typing import Self

from nirflow.storage.errors import UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.formats import registry
from nirflow.storage.formats.base import Format
from nirflow.tasks.run.options import SOURCE, Options


@dataclass(frozen=True)
class Target:
    """One result goes here."""

    location: Location
    format: Format
    goes_back: bool = False
    """If true, a store is being turned back into its source."""
    is_in_folder: bool = False
    """If true, its name was made from that of its source, and not given by the user."""
    has_unseen_rivals: bool = False
    """If true, other tasks of a user's flow may be giving the same name to other sources."""


@dataclass(frozen=True)
class Destination:
    """This is the target that the user named: one document, or a folder of results."""

    location: Location
    format: Format | None
    """This is None when each store goes back to the format that it came from."""
    is_folder: bool
    taken: dict[str, str] = field(default_factory=dict)
    """This names the source that each target has been given to, by the target's path."""
    has_unseen_rivals: bool = False
    """If true, `taken` is not complete, because each task of a user's flow has a destination of its own."""

    @classmethod
    def choose(cls, location: Location, options: Options, many: bool, may_be_folder: bool = True) -> Self:
        """Read the target's name and the option `to`. `many` says that there are several sources."""
        with naming(location):
            if location.volume.is_http:
                raise UsageError("HTTP can be a source, but not a target")
            by_suffix = registry.by_suffix(location.name)
            chosen = registry.named(options.to) if options.to not in (None, SOURCE) else None
            suffixes = ", ".join(format.suffixes[0] for format in registry.writers())
            if by_suffix and many:
                remedy = "give a folder, or use export"
                raise UsageError(f"this names one document, but the source is a folder or a pattern; {remedy}")
            if by_suffix and chosen and chosen != by_suffix:
                raise UsageError(f"this name asks for the format {by_suffix.name}, but --to says {chosen.name}")
            stat = None if by_suffix else location.stat()
            looks_like_folder = stat.is_folder if stat else "." not in location.name
            is_folder = may_be_folder and not by_suffix and (many or looks_like_folder)
            if is_folder and stat and not stat.is_folder:
                raise UsageError("this is a file, but the source is a folder or a pattern; give a folder")
            if not (by_suffix or is_folder or options.to):
                raise UsageError(f"the suffix names no format; use one of {suffixes}, or say which with --to")
            format = None if options.to == SOURCE else by_suffix or chosen or registry.named("zarr")
            if format and not format.kinds:
                raise UsageError(f"the format {format.name} is only read; these are written: {suffixes}")
            if format and format.is_store and options.compression:
                raise UsageError(
                    "compression is a choice for HDF5 targets; a store picks its codecs by the kind of data"
                )
        return cls(location, format, is_folder)

    def location_for(self, name: str, format: Format, original: str | None = None) -> Location:
        """Return where the source of this name goes. See `target_name`."""
        return self.location / target_name(name, format, original) if self.is_folder else self.location


def target_name(name: str, format: Format, original: str | None = None) -> str:
    """Turn `a/net.nir` into `a/net.nir.zarr`, and that back. `original` names what a store was made from."""
    stem, own = registry.split_suffix(name)
    name = stem if own and own.is_store else name
    fits = not format.is_store and (registry.by_suffix(name) == format or posixpath.basename(name) == original)
    return name if fits else name + format.suffix
