"""This module reads a table from a text file, a bounded number of cells at a time."""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables.cells import (
    DecimalReader,
    TextRows,
    is_integer,
    is_meant_as_value,
    is_missing,
    is_number,
    unguarded,
    value_of,
)
from nirflow.storage.formats.tables.dialect import (
    Line,
    detect_dialect,
    is_comment,
    is_filled,
    is_numbered_header,
    read_lines,
    split_rows,
    steps_given,
    t_max_for,
    trimmed,
)
from nirflow.storage.formats.tables.roles import REST
from nirflow.storage.formats.tables.table import CELLS, Table, TableRows, is_large


class TextTable(Table):
    place_name = "line"

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source, self.dialect = source, detect_dialect(source)
        self.header, self.body, self.above = self.dialect.header, self.dialect.body, self.dialect.above
        self.left_out = [f"line {number}, above the table" for number in list(self.dialect.titles)[:20]]
        self.comments, self.has_names_first = 0, False
        self.decimals = DecimalReader("." if self.dialect.separator == ";" else ",")
        self._refuse_pynn()
        if not self.body and not self.header:
            if not source.hints.columns or not all(title[0] == "#" for title in self.dialect.titles.values()):
                raise DataError("this table has no rows of numbers; if it is a run without spikes, give --columns")
            self.width = len(source.hints.columns)
            self.assumed.append("the file has no rows because its run had no spikes")
            return
        self.width = len(self.header) if self.header else self._count_columns()
        if self.header:
            self._fit_header()
        elif is_numbered_header(self.dialect, source.hints, lambda: self._count_steps()[0], self.assumed):
            self.above, self.header, self.body = next(self._lines())[0], self.body[0], self.body[1:]
            self.width = len(self.header)
        self.has_names_first = bool(self.header) and self.width > 1 and not (self.body and self.is_numeric(0))
        if not self.body:
            rows = split_rows(self.dialect.raw, self.dialect.separator, strict=False)
            self.body = [cells for _, cells in rows if self._is_named_row(cells)]

    def _count_columns(self) -> int:
        """Count the columns. A separator at the end of each line starts none, unless the options count one."""
        filled, named = max(map(len, self.body)), self.source.hints.columns or ()
        rows = split_rows(self.dialect.raw, self.dialect.separator, strict=False)
        written = {len(cells) for _, cells in rows if is_filled(cells) and not is_comment(cells)}
        has_rest = bool(named) and named[-1].endswith(REST)
        counted = len(named) - 1 + (self.source.hints.neurons or 0) if has_rest else len(named)
        if written == {counted}:
            return counted
        if has_rest and min(written) > filled:
            self.assumed.append("the separator at the end of each line starts no further column")
        return max(filled, min(written) - 1)

    def _fit_header(self) -> None:
        """Find the index. R writes no cell above it, and neither does pandas if blanks separate the cells."""
        header, raw = list(map(unguarded, self.header or ())), [line for line in self.dialect.raw if line.strip()]
        if {len(row) for row in self.body} == {len(header) + 1}:
            has_row_names = all(line.startswith('"') and not line.rstrip().endswith('"') for line in raw)
            if has_row_names or self.dialect.is_indented or len(self.source.hints.columns or ()) == len(header) + 1:
                header = ["", *header]
        self.header, self.width = header, len(header)
        self.index = [0] if header[0] == "" and len(header) > 1 else []

    def _refuse_pynn(self) -> None:
        """Refuse PyNN's rows of a value and a neuron, without a time, which would pass for spikes or two signals."""
        settings = dict(re.findall(r"^# *(\w+) = (.*)", "\n".join(self.dialect.titles.values()), re.MULTILINE))
        usual = "v" if self.source.location.name.endswith((".v", ".gsyn")) else "spikes"
        if "dt" in settings and settings.get("variable", usual).strip("'\"") != "spikes" and not self.header:
            raise DataError("this is PyNN's text format for signals, which is not read; save them as a NumPy array")

    def is_numeric(self, column: int) -> bool:
        cells = [row[column] for row in self.body if column < len(row) and not is_missing(row[column])]
        return not cells or any(map(is_meant_as_value, cells))

    def as_numbers(self, column: int, cells: Sequence[str]) -> Values | None:
        if all(map(is_missing, cells)) or not all(is_number(cell) or is_missing(cell) for cell in cells):
            return None
        if any(cell[:1] == "0" and cell[1:2].isdigit() for cell in cells):  # a code, such as 007
            return None
        if all(map(is_integer, cells)):
            numbers = list(map(int, cells))
            return np.array(numbers, np.int64) if max(map(abs, numbers)) < 2**63 else None
        values = np.array(list(map(value_of, cells)))
        return None if any(is_integer(cells[row]) for row in np.flatnonzero(is_large(values)).tolist()) else values

    def rows(self) -> Iterator[TextRows]:
        return self._batched(self._lines(), self.width)

    def steps(self) -> Iterator[TableRows]:
        def each() -> Iterator[Line]:
            counts = functools.cache(self._count_steps)
            for number, cells, is_doubtful in self._possible_steps():
                if not is_doubtful or self._are_steps(number, *counts()):
                    yield number, cells if is_filled(cells) else [""] * self.width

        return self._batched(each(), self.width)

    def _possible_steps(self) -> Iterator[tuple[int, list[str], bool]]:
        """Yield each line that may be a step, and whether that is in doubt.

        A row of empty cells is a step without values. An empty line is doubtful where such a row looks like it.
        """
        is_under_title, doubtful = bool(self.dialect.titles) and not self.header, list[int]()
        for number, cells in self._lines(empty=True):
            if not is_filled(cells):
                is_blank = bool(cells) and self.dialect.separator == " " and self.width > 1
                if len(cells) < 2 <= self.width and not is_blank:
                    continue
                if is_under_title or is_blank or (self.width == 1 and cells != [""]):
                    doubtful.append(number)
                    continue
            yield from ((line, [], True) for line in doubtful)
            is_under_title, doubtful = False, []
            yield number, cells, False
        yield from ((line, [], True) for line in doubtful if self.width > 1)

    def _count_steps(self) -> tuple[int, int]:
        """Count the rows that are steps, and the empty lines that may be."""
        counts = [0, 0]
        for _, _, is_doubtful in self._possible_steps():
            counts[is_doubtful] += 1
        return counts[0], counts[1]

    def _are_steps(self, line: int, rows: int, empty: int) -> bool:
        hints = self.source.hints
        if (steps := steps_given(hints)) not in (rows, rows + empty):
            raise DataError(
                f"line {line} is empty, and may be a step without a value; write NaN there, or give --t-max "
                f"{t_max_for(rows + empty, hints)} if empty lines are steps, or --t-max "
                f"{t_max_for(rows, hints)} if they are not"
            )
        return steps != rows

    def unrolled(self, column: int, numbered: bool) -> Iterator[TableRows]:
        skip_empty = not numbered or self._skips_empty_lines()

        def each() -> Iterator[Line]:
            for position, (number, cells) in enumerate(self._lines()):
                before = [*cells[:column], *[""] * (column - len(cells))]
                after = [str(position if skip_empty else number - self.above - 1 - self.comments)] * numbered
                for cell in [cell for cell in cells[column:] if cell.strip()] or [""]:
                    yield number, [*before, cell, *after]

        return self._batched(each(), column + 1 + numbered)

    def _skips_empty_lines(self) -> bool:
        """Tell whether to skip empty lines. Where only its place says whose a row is, they may be silent neurons."""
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

    def _lines(self, empty: bool = False) -> Iterator[Line]:
        """Yield the rows below the header that are no comments. A name in the first column may start with #."""
        self.comments = 0
        for line in split_rows(read_lines(self.source), self.dialect.separator, padded=self.width > 1):
            number, cells = line
            if number <= self.above or not (empty or is_filled(cells)):
                continue
            if cells and cells[0][:1] == "#" and is_comment(cells) and not self._is_named_row(cells):
                self.comments += 1
            else:
                yield line

    def _is_named_row(self, cells: list[str]) -> bool:
        return self.has_names_first and len(cells) == self.width and any(map(is_number, cells[1:]))

    def _batched(self, rows: Iterable[Line], width: int) -> Iterator[TextRows]:
        numbers, held = list[int](), list[str]()
        number = first_short = last_short = 0
        for number, cells in rows:
            if len(cells) != width:
                if len(cells) < width:
                    first_short, last_short = first_short or number, number
                cells = self._fit_row(number, cells, width)
            numbers.append(number)
            held += cells
            if len(held) >= CELLS:
                yield TextRows(np.array(numbers), held, width, self.decimals)
                numbers, held = [], []
        if first_short:
            self._note_short(first_short, number if last_short == number else None)
        if numbers:
            yield TextRows(np.array(numbers), held, width, self.decimals)
        self.decimals.finish()
        if self.comments:
            self.left_out.append("the lines that start with #")

    def _fit_row(self, number: int, cells: list[str], width: int) -> list[str]:
        """Pad or cut a row. Under a header it may end early, as in pandas, but among blanks nothing shows the gap."""
        least = self.needed if self.header and self.needed and self.dialect.separator != " " else width
        if len(cells) < least or len(trimmed(cells)) > width:
            found = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
            raise DataError(f"line {number} has {found}, but the table has {width} columns")
        return cells[:width] + [""] * (width - len(cells))

    def _note_short(self, first: int, last: int | None) -> None:
        """Tell of rows that end early. If the `last` of all does, and has no line end, the file was cut off."""
        if last and not collections.deque(read_lines(self.source), 1)[0].endswith(("\n", "\r")):
            raise DataError(f"line {last} has too few cells and no end, so the file seems to be cut short")
        self.assumed.append(f"the last cells of line {first}, and of any other that ends early, are empty")
