"""This module says what the readers need of a table, whatever file it is in."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError

CELLS = 2**16
"""About this many cells are held at a time."""
EXACT_FLOAT_LIMIT = 2**53
"""From here on, float64 skips whole numbers."""
NODE = "neurons"
"""This is the node of a table that names none."""


class TableRows(ABC):
    """TableRows are some consecutive rows. Columns are given by position."""

    places: Values
    """This is the number of each row in its file, from 1."""
    place_name: str
    """This says what those numbers count: "line" or "row"."""

    def __len__(self) -> int:
        return len(self.places)

    @abstractmethod
    def exact(self, column: int) -> tuple[Values, Values]:
        """Return a column's numbers unrounded, and which are missing. Those are NaN, or 0 among integers."""

    @abstractmethod
    def texts(self, column: int) -> Sequence[str]: ...

    @abstractmethod
    def take(self, rows: Values) -> "TableRows":
        """Return the rows at these positions."""

    def numbers(self, column: int) -> Values:
        """Return a column's numbers, with NaN for those that are missing."""
        values, missing = self.exact(column)
        if values.dtype.kind == "f" or not missing.any():
            return values
        self.refuse(is_large(values), column, "an integer that a float64 holds exactly, as the column has empty cells")
        return np.where(missing, np.nan, values)

    def are_filled(self, column: int) -> Values:
        return np.asarray(np.array(self.texts(column), object) != "")

    def check_digits(self, column: int, values: Values, suspects: Values) -> None:  # noqa: B027
        """Refuse the first of the `suspects` whose cell says more than its float in `values`. Only text can."""

    def where(self, row: int) -> str:
        return f"{self.place_name} {self.places[row]}"

    def refuse(self, wrong: Values, column: int, expected: str) -> None:
        if wrong.any():
            raise self.error_at(int(wrong.argmax()), column, f"expected {expected}")

    def error_at(self, row: int, column: int, problem: str) -> DataError:
        cell = self.texts(column)[row]
        found = f"has {cell[:40]!r}" if cell else "is empty"
        return DataError(f"{self.where(row)}, column {column + 1} {found}; {problem}")


class Table(ABC):
    header: list[str] | None
    width: int
    place_name: str
    listed: int | None = None
    """This is the column whose cells are lists, if there is one."""
    needed: int | None = None
    """A row must have this many cells, if a reader can do without the last ones."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self.assumed: list[str] = []
        self.extras: dict[str, Any] = {}
        """This is what the file holds beside its rows."""
        self.index: list[int] = []
        """These columns only label the rows, as the index of a pandas frame does."""

    @abstractmethod
    def rows(self) -> Iterator[TableRows]:
        """Yield the rows. Those of a text that have nothing in them are passed over."""

    def steps(self) -> Iterator[TableRows]:
        """Yield the rows where only its place says which step a row is, so that the empty ones count too."""
        return self.rows()

    @abstractmethod
    def unrolled(self, column: int, numbered: bool) -> Iterator[TableRows]:
        """Yield a row for each of the times that a row has in `column`, or one with no time if it has none.

        If `numbered`, a further column after all others counts the original rows.
        """

    @abstractmethod
    def is_numeric(self, column: int) -> bool: ...

    @abstractmethod
    def as_numbers(self, column: int, cells: Sequence[str]) -> Values | None:
        """Return cells of a column as numbers, or None if they are none."""

    def typed(self, column: int, cells: Sequence[str]) -> Values:
        """Return cells of a column as numbers if they are, and else as text."""
        numbers = self.as_numbers(column, cells)
        return np.array(cells, object) if numbers is None else numbers


class Numbering(dict[Any, int]):
    """A Numbering numbers texts, or other keys, in the order in which they appear."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]

    def of(self, keys: Iterable[Hashable]) -> Values:
        return np.fromiter(map(self.__getitem__, keys), np.int64)


def is_large(values: Values) -> Values:
    """Tell which numbers lie where a float64 no longer holds every integer."""
    return np.abs(values.astype(np.float64, copy=False)) >= EXACT_FLOAT_LIMIT


def check_held(values: Values, dtype: np.dtype[Any]) -> None:
    """Refuse integers that would be rounded by sharing an array with floats or empty cells."""
    if dtype.kind == "f" and values.dtype.kind != "f" and (large := values[is_large(values)]).size:
        raise DataError(f"the integer {large[0]} stands among floats or empty cells, and no float64 holds it exactly")
