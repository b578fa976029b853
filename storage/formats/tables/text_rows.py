"""Some rows of a text table, and the numbers in them."""

import functools
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.formats.tables.cells import Decimals, is_integer, unguarded
from nirflow.storage.formats.tables.table import Rows, is_large


class TextRows(Rows):
    place_name = "line"

    def __init__(self, lines: Values, cells: list[str], width: int, decimals: Decimals) -> None:
        self.places, self.cells, self.width, self.decimals = lines, cells, width, decimals

    def written(self, column: int) -> list[str]:
        return self.cells[column :: self.width]

    def exact(self, column: int) -> tuple[Values, Values]:
        """Text has no types, so its numbers are float64, unless they are integers that are too long for that."""
        values = self.decimals.read(cells := self.written(column), self, column)
        missing = np.isnan(values)
        if not (long := [row for row in np.flatnonzero(is_large(values)).tolist() if is_integer(cells[row])]):
            return values, missing
        if all(absent or is_integer(cell) for cell, absent in zip(cells, missing.tolist())):
            numbers = [0 if absent else int(cell) for cell, absent in zip(cells, missing.tolist())]
            for dtype in (np.int64, np.uint64):
                if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
                    return np.array(numbers, dtype), missing
        for row in long:
            if int(cells[row]) != int(values[row]):
                raise self.fault(row, column, "neither a float64 nor one type of integer holds this column exactly")
        return values, missing

    def check_digits(self, column: int, values: Values, suspects: Values) -> None:
        cells = self.written(column)
        for row in np.flatnonzero(suspects).tolist():
            if len(cells[row]) > 16:
                written = Decimal(cells[row].replace(",", ".")).normalize()
                if abs(written - Decimal(float(values[row]))).scaleb(-int(written.as_tuple().exponent)) >= 1:
                    raise self.fault(row, column, "a float64 cannot hold that exactly; write whole nanoseconds")

    def texts(self, column: int) -> Sequence[str]:
        return list(map(functools.cache(lambda cell: unguarded(cell.strip())), self.written(column)))

    def take(self, rows: Values) -> "TextRows":
        cells = [cell for row in rows.tolist() for cell in self.cells[row * self.width : (row + 1) * self.width]]
        return TextRows(self.places[rows], cells, self.width, self.decimals)
