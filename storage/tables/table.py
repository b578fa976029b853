"""What the readers need of a table, whatever file it is in."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from nirflow.storage.array import Values
from nirflow.storage.errors import DataError

CELLS = 2**16
"""About how many cells are held at a time."""
EXACT = 2**53
"""From here on, float64 skips whole numbers."""
NODE = "neurons"
"""Of a table that names none."""


class Rows(ABC):
    """Some consecutive rows. Columns are given by position."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def numbers(self, column: int) -> Values:
        """With NaN for empty cells."""

    @abstractmethod
    def texts(self, column: int) -> Sequence[str]: ...

    @abstractmethod
    def where(self, row: int) -> str:
        """Such as "line 7"."""

    def refuse(self, wrong: Values, column: int, expected: str) -> None:
        if wrong.any():
            raise self.fault(int(wrong.argmax()), column, f"expected {expected}")

    def fault(self, row: int, column: int, problem: str) -> DataError:
        cell = self.texts(column)[row]
        found = f"has {cell[:40]!r}" if cell else "is empty"
        return DataError(f"{self.where(row)}, column {column + 1} {found}; {problem}")

    def counts(self, column: int, wanted: Values, what: str) -> Values:
        """The whole numbers from 0 up that the `wanted` rows hold, and 0 for the others."""
        values = np.where(wanted, self.numbers(column), 0)
        self.refuse(~((values >= 0) & (values < EXACT) & (values == np.rint(values))), column, f"{what}, from 0 up")
        return values.astype(np.int64)


class Table(ABC):
    header: list[str] | None
    width: int
    left_out: list[str]
    assumed: list[str]
    listed: int | None = None
    """The column whose cells are lists, if there is one."""

    @abstractmethod
    def rows(self) -> Iterator[Rows]: ...

    @abstractmethod
    def unrolled(self, column: int, numbered: bool) -> Iterator[Rows]:
        """A row for each of the times that a row has in `column`, or one with no time if it has none.

        If `numbered`, a further column after all others counts the original rows.
        """

    @abstractmethod
    def is_numeric(self, column: int) -> bool: ...

    @abstractmethod
    def as_numbers(self, column: int, cells: Sequence[str]) -> Values | None:
        """Cells of a column, as numbers if they are."""


class Codes(dict[str, int]):
    """Numbers texts in the order in which they appear."""

    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]

    def of(self, texts: Sequence[str]) -> Values:
        return np.fromiter(map(self.__getitem__, texts), np.int64, len(texts))
