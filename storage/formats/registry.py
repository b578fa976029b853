"""This module finds the installed formats, which register under the entry point group `nirflow.formats`."""

import functools
from importlib.metadata import entry_points

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Kind


@functools.cache
def installed() -> dict[str, Format]:
    """Return every format by its name."""
    found: dict[str, Format] = {}
    for entry in entry_points(group="nirflow.formats"):
        if entry.name in found:
            raise UsageError(f"two installed packages register the format {entry.name!r}")
        found[entry.name] = entry.load()()
    return found


def writers() -> list[Format]:
    """Return the formats that a target's suffix can ask for."""
    return [format for format in installed().values() if format.kinds and format.suffixes]


def named(name: str) -> Format:
    """Return the format with this name or suffix."""
    key = name.lower().removeprefix(".")
    stem, of_suffix = split_suffix(f".{key}")
    if format := installed().get(key) or (None if stem else of_suffix):
        return format
    raise UsageError(f"unknown format {name!r}; the formats are {', '.join(installed())}")


def split_suffix(name: str) -> tuple[str, Format | None]:
    """Return a file name without the longest suffix that a format has, and that format."""
    matches = [(len(s), f) for f in installed().values() for s in f.suffixes if name.lower().endswith(s)]
    length, format = max(matches, key=lambda match: match[0], default=(0, None))
    return name[: len(name) - length], format


def by_suffix(name: str) -> Format | None:
    """Return the format that a file name asks for, if any."""
    return split_suffix(name)[1]


def for_kind(format: Format, kind: Kind) -> Format:
    """Return the format that takes this kind. The suffix `.h5` says only HDF5, so tensors go there as a plain tree."""
    return named("tree.h5") if (format.name, kind) == ("h5", "tensors") else format


def check_holds(format: Format, kind: Kind) -> None:
    """Refuse a format that cannot be written from this kind of document, and name those that can."""
    if kind not in format.kinds:
        able = ", ".join(name for name, other in installed().items() if kind in other.kinds)
        if not format.kinds:
            raise DataError(f"the format {format.name} is only read; a document of kind {kind} can go to: {able}")
        raise DataError(f"the format {format.name} cannot hold a document of kind {kind}; these can: {able}")
