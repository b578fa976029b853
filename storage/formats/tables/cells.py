"""The text of one cell: numbers with either decimal mark, and text that no spreadsheet takes for a formula."""

import math
import re
from collections.abc import Sequence

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.table import Rows

_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d{1,99}")
_MISWRITTEN = re.compile(r"[-+−–－(]?\d[\d.,．'\s]*[-)%]?|#[A-Z/0]+[!?]")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WORDS = dict.fromkeys(("na", "n/a", "#n/a", "#na", "<na>", "null", "none"), math.nan) | {"true": 1.0, "false": 0.0}
"""What pandas, R and spreadsheets write in a column of numbers, in lower case."""
# A spreadsheet that is set to another separator starts a new cell after these, even within quotes.
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?=[\s"]*[-=+@'＝＋－＠])"""


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def is_integer(cell: str) -> bool:
    return bool(_INTEGER.fullmatch(cell.strip()))


def is_value(cell: str) -> bool:
    """Tells whether a cell is a number, or a word that stands in the place of one."""
    return is_number(cell) or cell.strip().lower() in _WORDS


def is_meant_as_value(cell: str) -> bool:
    """Also takes in what is refused when it is read, such as (70.5) or #DIV/0!, so that it passes for no name."""
    return is_value(cell) or bool(_MISWRITTEN.fullmatch(cell.strip()))


def is_missing(cell: str) -> bool:
    return not cell.strip() or (is_value(cell) and math.isnan(value_of(cell)))


def value_of(cell: str) -> float:
    """Reads a cell that is a value or is empty."""
    cell = cell.strip().lower()
    return _WORDS[cell] if cell in _WORDS else float(cell.replace(",", ".") or "nan")


def guarded(text: str) -> str:
    return re.sub(_CELL_START + _FORMULA, r"\1'", text)


def unguarded(text: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", text) if "'" in text else text


class Decimals:
    """Reads one file's numbers, which must agree on their decimal mark.

    The `doubtful` mark may also group thousands there, so some number has to show that it does not.
    """

    def __init__(self, doubtful: str) -> None:
        self.doubtful, self.settled = doubtful, False
        self.first: dict[str, str] = {}
        """Where each mark was first seen."""

    def read(self, cells: Sequence[str], rows: Rows, column: int) -> Values:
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
        for mark in (mark for mark in ".," if mark in joined):
            self._note(mark, cells, rows, column)
        return values

    def _note(self, mark: str, cells: Sequence[str], rows: Rows, column: int) -> None:
        if mark not in self.first:
            row = next(row for row, cell in enumerate(cells) if mark in cell)
            self.first[mark] = f"{rows.where(row)} has {cells[row].strip()!r}"
        if len(self.first) > 1:
            raise DataError(f"{' and '.join(self.first.values())}; use one decimal mark, and do not group digits")
        if mark == self.doubtful and not self.settled:
            self.settled = any(mark in cell and not _GROUPED.fullmatch(cell.strip()) for cell in cells)

    def finish(self) -> None:
        if self.doubtful in self.first and not self.settled:
            raise DataError(
                f"{self.first[self.doubtful]}, where {self.doubtful!r} may mark decimals or thousands; "
                "save the table with commas between cells, decimal points and no grouped digits"
            )
