"""A table in a text file, read a bounded number of cells at a time."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nirflow.storage.array import Values
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.tables.cells import Decimals, is_number, unguarded
from nirflow.storage.tables.dialect import Line, counts_up, dialect, is_comment, lines, split, trimmed
from nirflow.storage.tables.table import CELLS, Rows, Table


class TextTable(Table):
    def __init__(self, source: Source) -> None:
        self.source, self.dialect = source, dialect(source)
        header, self.body, self.above = self.dialect.header, self.dialect.body, self.dialect.above
        self.left_out = [f"line {number}, above the table" for number in self.dialect.titles[:20]]
        self.assumed = []
        self.comments = 0
        self.decimals = Decimals("." if self.dialect.separator == ";" else ",")
        if not self.body and not header:
            raise DataError("this table has no rows of numbers")
        may_be_wide = (source.hints.columns or ("neuron...",))[-1].lower() in ("neuron...", "neurons...")
        if not header and may_be_wide and len(self.body[0]) > 2 and counts_up(self.body[0]):
            self.above, header, self.body = next(self._lines())[0], self.body[0], self.body[1:]
            self.assumed.append(f"line {self.above} counts up from 0, and is taken as the header")
        self.header = header and list(map(unguarded, header))
        self.width = len(header) if header else max(map(len, self.body))

    def is_numeric(self, column: int) -> bool:
        cells = [row[column] for row in self.body if column < len(row) and row[column]]
        return not cells or any(map(is_number, cells))

    def as_numbers(self, column: int, cells: Sequence[str]) -> Values | None:
        if not any(cells) or not all(is_number(cell) for cell in cells if cell):
            return None
        if any(cell[:1] == "0" and cell[1:2].isdigit() for cell in cells):  # a code, such as 007
            return None
        if all(cell.removeprefix("-").isdecimal() for cell in cells):
            return np.array(list(map(int, cells)), np.int64) if max(map(len, cells)) < 19 else None
        return np.array([float(cell.replace(",", ".") or "nan") for cell in cells])

    def rows(self) -> Iterator[Rows]:
        return self._grouped(self._lines(), self.width)

    def unrolled(self, column: int, numbered: bool) -> Iterator[Rows]:
        skip_empty = not numbered or self._skips_empty_lines()

        def each() -> Iterator[Line]:
            for position, (number, cells) in enumerate(self._lines()):
                before = [*cells[:column], *[""] * (column - len(cells))]
                after = [str(position if skip_empty else number - self.above - 1 - self.comments)] * numbered
                for cell in [cell for cell in cells[column:] if cell.strip()] or [""]:
                    yield number, [*before, cell, *after]

        return self._grouped(each(), column + 1 + numbered)

    def _skips_empty_lines(self) -> bool:
        """Where only its place says whose row it is, an empty line may be a silent neuron."""
        rows, empty, gap = 0, 0, None
        for rows, (number, _) in enumerate(self._lines(), 1):
            empty = number - self.above - self.comments - rows
            gap = gap or (number - 1 if empty else None)
        neurons = self.source.hints.neurons or 0
        if empty and neurons != rows and neurons < rows + empty:
            raise DataError(
                f"line {gap} is empty, and may be a silent neuron; give --neurons {rows + empty} if empty lines are "
                f"neurons, or --neurons {rows} if they are not"
            )
        return neurons == rows

    def _lines(self) -> Iterator[Line]:
        self.comments = 0
        for line in split(lines(self.source), self.dialect.separator):
            if line[0] <= self.above:
                continue
            if line[1][0][:1] == "#" and is_comment(line[1]):
                self.comments += 1
            else:
                yield line

    def _grouped(self, rows: Iterable[Line], width: int) -> Iterator[Rows]:
        numbers, held, size = list[int](), list[str](), 0
        for number, cells in rows:
            if len(cells) != width:
                if len(cells) < width or len(trimmed(cells)) > width:
                    found = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
                    raise DataError(f"line {number} has {found}, but the table has {width} columns")
                cells = cells[:width]
            numbers.append(number)
            held += cells
            if (size := size + width) >= CELLS:
                yield _TextRows(numbers, held, self.decimals)
                numbers, held, size = [], [], 0
        if numbers:
            yield _TextRows(numbers, held, self.decimals)
        self.decimals.finish()
        if self.comments:
            self.left_out.append("the lines that start with #")


class _TextRows(Rows):
    def __init__(self, lines: list[int], cells: list[str], decimals: Decimals) -> None:
        self.lines, self.cells, self.decimals, self.width = lines, cells, decimals, len(cells) // len(lines)

    def __len__(self) -> int:
        return len(self.lines)

    def numbers(self, column: int) -> Values:
        return self.decimals.read(self.cells[column :: self.width], self, column)

    def texts(self, column: int) -> Sequence[str]:
        return list(map(functools.cache(lambda cell: unguarded(cell.strip())), self.cells[column :: self.width]))

    def where(self, row: int) -> str:
        return f"line {self.lines[row]}"
