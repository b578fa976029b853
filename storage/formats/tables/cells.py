"""This module reads and writes the cells of a text table.

Numbers may have either decimal mark, and text is guarded so that no spreadsheet takes it for a formula.
"""

import functools
import math
import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.table import TableRows, is_large

_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d{1,99}")
_MISWRITTEN = re.compile(r"[-+−–－(]?\d[\d.,．'\s]*[-)%]?|#[A-Z/0]+[!?]")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WORDS = dict.fromkeys(("na", "n/a", "#n/a", "#na", "<na>", "null", "none"), math.nan) | {"true": 1.0, "false": 0.0}
"""pandas, R and spreadsheets write these words, here in lower case, in a column of numbers."""
# A spreadsheet that is set to another separator starts a new cell after these, even within quotes.
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?=[\s"]*[-=+@'＝＋－＠])"""


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_integer(cell: str) -> bool:
    return bool(_INTEGER.fullmatch(cell.strip()))


def is_value(cell: str) -> bool:
    """Tell whether a cell is a number, or a word that stands in the place of one."""
    return is_number(cell) or cell.strip().lower() in _WORDS


def is_meant_as_value(cell: str) -> bool:
    """Tell whether a cell is a value, or a miswritten one such as (70.5) or #DIV/0!, which must pass for no name."""
    return is_value(cell) or bool(_MISWRITTEN.fullmatch(cell.strip()))


def is_missing(cell: str) -> bool:
    return not cell.strip() or (is_value(cell) and math.isnan(value_of(cell)))


def value_of(cell: str) -> float:
    """Read a cell that is a value or is empty."""
    cell = cell.strip().lower()
    return _WORDS[cell] if cell in _WORDS else float(cell.replace(",", ".") or "nan")


def guarded(text: str) -> str:
    return re.sub(_CELL_START + _FORMULA, r"\1'", text)


def unguarded(text: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", text) if "'" in text else text


class DecimalReader:
    """A DecimalReader reads one file's numbers, which must agree on their decimal mark.

    The `doubtful` mark may also group thousands there, so some number has to show that it does not.
    """

    def __init__(self, doubtful: str) -> None:
        self.doubtful, self.is_settled = doubtful, False
        self.first_seen: dict[str, str] = {}
        """This says where each mark was first seen."""

    def read(self, cells: Sequence[str], rows: TableRows, column: int) -> Values:
        joined = "".join(cells)
        plain = [cell.replace(",", ".") for cell in cells] if "," in joined else cells
        try:
            if "_" in joined:  # which Python would pass over
                raise ValueError
            values = np.fromiter(map(float, plain), np.float64, len(plain))
        except ValueError:
            wrong = np.array([bool(cell.strip()) and not is_value(cell) for cell in cells])
            rows.refuse(wrong, column, "a number, without a unit or grouped digits")
            values = np.array(list(map(value_of, cells)))
        for mark in ".,":
            if mark in joined:
                self._note_mark(mark, cells, rows)
        return values

    def _note_mark(self, mark: str, cells: Sequence[str], rows: TableRows) -> None:
        if mark not in self.first_seen:
            row = next(row for row, cell in enumerate(cells) if mark in cell)
            self.first_seen[mark] = f"{rows.where(row)} has {cells[row].strip()!r}"
        if len(self.first_seen) > 1:
            raise DataError(f"{' and '.join(self.first_seen.values())}; use one decimal mark, and do not group digits")
        if mark == self.doubtful and not self.is_settled:
            self.is_settled = any(mark in cell and not _GROUPED.fullmatch(cell.strip()) for cell in cells)

    def finish(self) -> None:
        if self.doubtful in self.first_seen and not self.is_settled:
            raise DataError(
                f"{self.first_seen[self.doubtful]}, where {self.doubtful!r} may mark decimals or thousands; "
                "save the table with commas between cells, decimal points and no grouped digits"
            )


class TextRows(TableRows):
    """TextRows are some rows of a text table, whose cells lie in one flat list."""

    place_name = "line"

    def __init__(self, lines: Values, cells: list[str], width: int, decimals: DecimalReader) -> None:
        self.places, self.cells, self.width, self.decimals = lines, cells, width, decimals

    def raw_cells(self, column: int) -> list[str]:
        return self.cells[column :: self.width]

    def exact(self, column: int) -> tuple[Values, Values]:
        """Return float64, as text has no types, unless the numbers are integers that are too long for that."""
        cells = self.raw_cells(column)
        values = self.decimals.read(cells, self, column)
        missing = np.isnan(values)
        long = [row for row in np.flatnonzero(is_large(values)).tolist() if is_integer(cells[row])]
        if not long:
            return values, missing
        if all(absent or is_integer(cell) for cell, absent in zip(cells, missing.tolist())):
            numbers = [0 if absent else int(cell) for cell, absent in zip(cells, missing.tolist())]
            for dtype in (np.int64, np.uint64):
                if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
                    return np.array(numbers, dtype), missing
        for row in long:
            if int(cells[row]) != int(values[row]):
                raise self.error_at(row, column, "neither a float64 nor one type of integer holds this column exactly")
        return values, missing

    def check_digits(self, column: int, values: Values, suspects: Values) -> None:
        cells = self.raw_cells(column)
        for row in np.flatnonzero(suspects).tolist():
            if len(cells[row]) > 16:
                written = Decimal(cells[row].replace(",", ".")).normalize()
                if abs(written - Decimal(float(values[row]))).scaleb(-int(written.as_tuple().exponent)) >= 1:
                    raise self.error_at(row, column, "a float64 cannot hold that exactly; write whole nanoseconds")

    def texts(self, column: int) -> Sequence[str]:
        return list(map(functools.cache(lambda cell: unguarded(cell.strip())), self.raw_cells(column)))

    def take(self, rows: Values) -> "TextRows":
        cells = [cell for row in rows.tolist() for cell in self.cells[row * self.width : (row + 1) * self.width]]
        return TextRows(self.places[rows], cells, self.width, self.decimals)
