"""This module reads paths with fields, as in runs/{chip}/{run}.h5."""

import re

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.location import Location

_FIELD = r"\{([A-Za-z_]\w*)(:\d*d)?\}"
_WILD = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class Pattern:
    """A field stands for one or more characters of one name, or with `:d` for a number. `glob` finds the files."""

    def __init__(self, source: Location) -> None:
        fields = re.findall(_FIELD, source.path)
        self.names, self.numbers = [name for name, _ in fields], {name for name, is_number in fields if is_number}
        if self.names and source.stat():  # a folder that really has braces in its name
            self.names = []
        if len(set(self.names)) < len(self.names):
            raise UsageError("a field is named twice in this pattern", source)
        if taken := {"source_file", "source_index"}.intersection(self.names):
            raise UsageError(f"every export has a column {min(taken)}; give the field another name", source)
        self.glob = source
        self.alike: Location | None = None
        """This finds the files that only the form of their names keeps out."""
        if self.names:
            self.glob = Location(source.volume, re.sub(_FIELD, "?*", source.path))
            if re.search(_FIELD, source.name) and not re.fullmatch(rf"{_FIELD}(\.\w+)*", source.name):
                _, dot, suffix = source.name.rpartition("}")[2].partition(".")
                self.alike = self.glob.parent / f"*{dot}{suffix}"
        self.expression = re.sub(rf"{_FIELD}|\*\*/?|\[!?[^]/]+\]|.", _translated, source.path.lstrip("/")) + "(?:/.*)?"

    def fields(self, found: Location) -> dict[str, str | int]:
        if not self.names:
            return {}
        if not (match := re.fullmatch(self.expression, found.path.lstrip("/"), re.DOTALL)):
            raise DataError("the pattern's fields cannot be read from this path", found)
        for name in self.numbers:
            if not re.fullmatch(r"-?[0-9]{1,18}", match[name]):
                raise DataError(f"the field {name} is to be a whole number, but here it is {match[name]!r}", found)
        return {name: int(text) if name in self.numbers else text for name, text in match.groupdict().items()}


def repeated(field: str | int, count: int) -> Values:
    """Return a field's value as a column."""
    return np.array([field] * count, object if isinstance(field, str) else np.int64)


def _translated(token: re.Match[str]) -> str:
    if token[1]:
        return f"(?P<{token[1]}>[^/]+)"
    return "[^/]" if len(token[0]) > 2 and token[0][0] == "[" else _WILD.get(token[0], re.escape(token[0]))
