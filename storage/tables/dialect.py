"""How a text file lays out its table: the separator, and what stands above the first row of data."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.limits import KIB, MIB
from nirflow.storage.tables.cells import is_number
from nirflow.storage.tables.roles import role_of

_LONGEST_LINE = 4 * MIB
_FIRST_CELLS = 50
_HEAD_LINES, _HEAD_CHARACTERS = 60, 64 * KIB

Line = tuple[int, list[str]]
"""A line's number, from 1, and its cells."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    header: list[str] | None
    titles: list[int]
    """The other lines above the data that are not empty."""
    above: int
    """The number of the last title or header line, or 0."""
    body: list[list[str]]
    """The first rows of data."""
    is_nested: bool
    """Whether a bracket opens the data, as it does a list in YAML or in a program."""


def lines(source: Source) -> Iterator[str]:
    with io.TextIOWrapper(
        io.BufferedReader(SourceFile(source), MIB if source.location.volume.remote else 16 * KIB), "utf-8-sig"
    ) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    raise DataError(f"line {number} is over {_LONGEST_LINE // MIB} MiB long; write a row a spike")
                yield line
        except UnicodeDecodeError:
            raise DataError("this table is not UTF-8 text; save it as CSV UTF-8") from None


def split(text: Iterable[str], separator: str, strict: bool = True) -> Iterator[Line]:
    """The rows that are not empty. A space as the separator stands for any run of blanks."""
    if separator == " ":
        text = (line.strip().replace("\t", " ") for line in text)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"line {reader.line_num} cannot be split into cells: {error}") from None


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end, with which spreadsheets fill up a row."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return [cell.strip() for cell in cells[:end]]


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not cells[0].rstrip().endswith(("!", "?", "#N/A"))  # a spreadsheet's errors


def dialect(source: Source) -> Dialect:
    head, held = list[str](), 0
    for line in filter(None, lines(source)):
        head.append(line)
        held += len(line) + (_HEAD_CHARACTERS // _HEAD_LINES if line[0].isdigit() else 0)
        if held > _HEAD_CHARACTERS and len(head) > 3:
            break
    separator = max("\t;, ", key=lambda separator: _fit(head[-4 * _HEAD_LINES :], separator))
    rows = [(number, trimmed(cells)) for number, cells in split(head, separator, strict=False)]
    data = [cells for _, cells in rows if not is_comment(cells) and any(map(is_number, cells))]
    last = data[-1] if data else []
    start = next((i for i in range(len(rows)) if _is_data(rows[i : i + 2], last)), len(rows))
    body = [cells for _, cells in rows[start:] if not is_comment(cells)]
    above = [(number, _uncommented(cells, separator)) for number, cells in rows[:start]]
    widths = {len(cells) for cells in body}
    named = [row for row in above if _has_roles(row[1]) and len(row[1]) >= min(widths, default=0)]
    named = [row for row in above if names_spikes(row[1])] or named
    fitting = [row for row in above[-1:] if len(row[1]) in widths and not is_comment(rows[start - 1][1])]
    number, header = (named or fitting)[-1] if named or fitting else (0, None)
    titles = [line for line, _ in above if line != number]
    is_nested = any(cells[-1].endswith(("[", "(", "{")) for _, cells in above)
    return Dialect(separator, header, titles, above[-1][0] if above else 0, body, is_nested)


def _fit(head: list[str], separator: str) -> tuple[bool, bool, int]:
    """The right separator leaves numbers and known names in cells of their own. Of equals, the first one counts."""
    try:
        rows = [cells[:_FIRST_CELLS] for _, cells in split(head, separator, strict=False)]
    except DataError:
        return False, False, 0
    numbers = sum(is_number(cell) for cells in rows if not is_comment(cells) for cell in cells)
    above = itertools.takewhile(lambda cells: not all(map(is_number, cells)), rows)
    return numbers > 0, any(map(names_spikes, above)), numbers


def names_spikes(cells: list[str]) -> bool:
    roles = [role_of(cell)[0] for cell in cells]
    return {"time", "neuron"} <= set(roles) and 2 * roles.count(None) <= len(roles)


def _is_data(rows: list[Line], last: list[str]) -> bool:
    """Whether the first of `rows` is like the `last` row. One with a bad cell is, and fails when it is read."""
    cells = rows[0][1]
    if is_comment(cells) or not any(map(is_number, cells)):
        return False
    odd = [cell for cell, below in zip(cells, last) if is_number(below) and not is_number(cell)]
    if _has_roles(odd) or (odd == [""] and len(cells) > 2 and counts_up(cells[1:])):
        return False
    before_header = len(rows) > 1 and _has_roles(rows[1][1]) and not _is_data(rows[1:], last)
    return not (before_header or (odd[:1] == cells[:1] and cells[0][:1].isalpha() and len(cells) != len(last)))


def counts_up(cells: list[str]) -> bool:
    """As the header that pandas gives to columns without names."""
    return all(cell == str(number) for cell, number in zip(cells, itertools.count()))


def _has_roles(cells: list[str]) -> bool:
    return any(role_of(cell)[0] for cell in cells[:_FIRST_CELLS])


def _uncommented(cells: list[str], separator: str) -> list[str]:
    cells = [cells[0].lstrip("# "), *cells[1:]]
    if separator != " ":
        return cells
    joined: list[str] = []
    for cell in filter(None, cells):  # "time (ms)" is one name
        joined.append(f"{joined.pop()} {cell}" if joined and cell[0] in "([" else cell)
    return joined
