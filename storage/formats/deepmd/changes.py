"""This module finds what DeePMD-kit has changed in a model that it rebuilt."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array
from nirflow.storage.model.deepmd_tree import walk
from nirflow.storage.model.document import Path, show_path

ABSENT = object()
_PRECISIONS = {"default": "float64", "double": "float64", "single": "float32", "half": "float16"}


@dataclass(frozen=True)
class Change:
    path: Path
    before: Any
    after: Any

    @property
    def is_of_weights(self) -> bool:
        return _has_arrays(self.before)

    def __str__(self) -> str:
        before, after = _describe(self.before), _describe(self.after)
        what = "has other values" if before == after else f"goes from {before} to {after}"
        return f"{show_path(self.path)} {what}"


def find_changes(before: Any, after: Any, path: Path = ()) -> Iterator[Change]:
    """Yield the differences. Other spellings of the same thing, and the versions of classes, do not count."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if key != "@version":
                yield from find_changes(before.get(key, ABSENT), after.get(key, ABSENT), (*path, key))
    elif isinstance(before, list | tuple) and isinstance(after, list | tuple) and len(before) == len(after):
        for position, pair in enumerate(zip(before, after)):
            yield from find_changes(*pair, (*path, position))
    elif not _means_the_same(before, after, path[-1]):
        yield Change(path, before, after)


def _is_array(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray)


def _has_arrays(value: Any) -> bool:
    return any(_is_array(item) for _, item in walk(value))


def _is_nothing(value: Any) -> bool:
    return value is None or value is ABSENT or (isinstance(value, dict | list | tuple) and not value)


def _means_the_same(before: Any, after: Any, key: Any) -> bool:
    if _is_nothing(before) or _is_nothing(after):
        return _is_nothing(before) and _is_nothing(after)
    if _is_array(before) and _is_array(after):
        return before.shape == after.shape and np.array_equal(before, after, equal_nan=True)
    if _has_arrays(before) or _has_arrays(after):
        return False
    if key == "precision":
        return _PRECISIONS.get(str(before), str(before)) == _PRECISIONS.get(str(after), str(after))
    if key == "trainable":  # one flag, or one for each layer
        return set(np.ravel(before)) == set(np.ravel(after))
    return bool(before == after)


def _describe(value: Any) -> str:
    if _has_arrays(value):
        return f"an array of shape {value.shape}" if _is_array(value) else "arrays"
    return "nothing" if value is ABSENT else reprlib.repr(value)
