"""This module reads and applies the conditions of `--where`, on a pattern's fields and on labels."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.findings import Finding
from nirflow.tasks.checks.codes import finding

_BETWEEN_VALUES = re.compile(r"(?<=[^\\])\+(?!\s*(?:\+|$))")
"""A plus with a value on either side. In `CS+`, `+1` and `CS++CS-` the other belongs to a value."""


@dataclass(frozen=True)
class Condition:
    r"""A condition reads as `chip=loihi+speck` or `label!=3`. In a value, `\+` is a plus and `\ ` a space."""

    column: str
    values: tuple[str, ...]
    negated: bool
    whole: str
    """This is all that follows the sign, which may itself be a label, as `A+B` can."""

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (match := re.fullmatch(r"\s*([^=!<>]+?)\s*(!=|==?)\s*(.*)", text, re.DOTALL)):
            raise UsageError(f"{text!r} is not a condition; write one such as chip=a, label=1+2 or label!=0")
        values = tuple(map(_unescaped, _BETWEEN_VALUES.split(match[3])))
        return cls(match[1], values, match[2] == "!=", _unescaped(match[3]))

    def holds(self, column: Values) -> NDArray[np.bool_]:
        if column.ndim != 1:
            raise DataError(f"the column {self.column} has several values for each sample, so it cannot be filtered on")
        if column.dtype.kind in "OSU":
            wanted: set[Any] = {*self.values, self.whole}
        else:
            wanted = {self._number(value, column.dtype) for value in self.values}
        return np.array([(label in wanted) != self.negated for label in labels(column)], bool)

    def check(self, seen: Collection[Any], is_field: bool) -> Iterator[Finding]:
        """Hold its values against all the `labels` that the sources have. What is likely a slip is refused."""
        texts = {label for label in seen if isinstance(label, str)}
        is_whole = self.whole in texts and texts.isdisjoint(self.values)
        values = (self.whole,) if is_whole else self.values
        for start, stop in itertools.combinations(range(len(values) + 1), 2):
            if stop - start > 1 and (label := "+".join(values[start:stop])) in texts - set(values):
                if label not in self.whole:  # spaces have set the values apart
                    continue
                remedy = f"write {_escaped(label)} for that, or {' + '.join(values[start:stop])} for each of those"
                raise DataError(f"--where is ambiguous, because there is a {self.column} {label}; {remedy}")
        alike: dict[str, list[str]] = {}
        for text in sorted(texts):
            alike.setdefault(_folded(text), []).append(text)
        if self.whole not in texts and (near := alike.get(_folded(self.whole))) and texts.isdisjoint(values):
            raise DataError(f"no sample has the {self.column} '{self.whole}'; did you mean '{_escaped(near[0])}'?")
        for value in values:
            near = [text for text in alike.get(_folded(value), []) if text != value]
            is_there = value in texts if texts else self._is_among(value, seen)
            if near and not is_there:
                raise DataError(f"no sample has the {self.column} '{value}'; did you mean '{_escaped(near[0])}'?")
            if near:
                yield finding("stage-unused", (self.column,), f"--where names '{value}', but not '{near[0]}'")
            elif not is_there:
                known = ", ".join(sorted(map(str, seen))[:10])
                message = f"no source has the {self.column} {value}; there are {known}"
                if is_field and not self.negated:
                    raise DataError(message)
                yield finding("stage-unused", (self.column,), f"--where: {message}")

    def _is_among(self, value: str, numbers: Collection[Any]) -> bool:
        return any(self._number(value, np.dtype(kind)) in numbers for kind in set(map(type, numbers)))

    def _number(self, value: str, dtype: np.dtype[Any]) -> Any:
        try:
            if dtype.kind == "f":
                return labels(np.array([float(value)], dtype))[0]
            return int({"true": "1", "false": "0"}.get(value.lower(), value))
        except ValueError:
            raise DataError(f"the column {self.column} holds {dtype}, not {value}") from None


def labels(column: Values) -> list[Any]:
    """Return a column's rows in a form that sets can hold: bytes as text, and every NaN as the same object."""
    if column.dtype.kind == "f":
        return [np.nan if np.isnan(number) else number for number in column]
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in column.tolist()]


def _unescaped(value: str) -> str:
    return re.sub(r"\\([+ ])", r"\1", re.sub(r"^\s+|(?<!\\)\s+$", "", value))


def _escaped(label: str) -> str:
    return re.sub(r"\+(?=.)|^ | $", r"\\\g<0>", label)


def _folded(text: str) -> str:
    """Take away case, spaces and leading zeros."""
    return re.sub(r"\s+|(?<![\d.])0+(?=\d)", "", unicodedata.normalize("NFKC", text).casefold())
