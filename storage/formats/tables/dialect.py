"""How a text file lays out its table: the separator, and what stands above the first row of data."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables.cells import is_integer, is_meant_as_value, is_missing, is_number, is_value
from nirflow.storage.formats.tables.compressed import unpacked
from nirflow.storage.formats.tables.names import role_of
from nirflow.storage.limits import KIB, MIB

_SEPARATORS = "\t;,| "
_UNIT = re.compile(r"-?|\(.*\)|\[.*\]|[kmµμunp]?(s|V|A|S|Hz)")
_LONGEST_LINE = 4 * MIB
_FIRST_CELLS = 50
_HEAD_LINES, _HEAD_CHARACTERS = 60, 64 * KIB

Line = tuple[int, list[str]]
"""A line's number, from 1, and its cells."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    header: list[str] | None
    titles: dict[int, str]
    """The other lines above the data that are not empty, by their numbers."""
    above: int
    """The number of the last title or header line, or 0."""
    body: list[list[str]]
    """The first rows of data."""
    raw: list[str]
    """The first lines below the titles and the header, as they are written."""
    is_nested: bool = False
    """Whether a bracket opens the data, as it does a list in YAML or in a program."""
    is_indented: bool = False
    """Whether blanks separate the cells, and the header starts with one while the rows do not."""


def lines(source: Source) -> Iterator[str]:
    with unpacked(source) as content, io.TextIOWrapper(content, "utf-8-sig", newline="") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    raise DataError(f"line {number} is over {_LONGEST_LINE // MIB} MiB long; write a row a spike")
                yield line
        except UnicodeDecodeError:
            raise DataError("this table is not UTF-8 text; save it as CSV UTF-8") from None


def split(text: Iterable[str], separator: str, strict: bool = True, padded: bool = True) -> Iterator[Line]:
    """Gives all rows. An empty line has no cells, and a space as the separator stands for any run of blanks.

    If the cells may be `padded`, the spaces before them are dropped.
    """
    if separator == " ":
        text = (line.strip().replace("\t", " ") or line for line in text)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=padded, strict=strict)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"line {reader.line_num} cannot be split into cells: {error}") from None


def is_filled(cells: list[str]) -> bool:
    return bool(cells and (cells[0].strip() or "".join(cells).strip()))


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end, with which spreadsheets fill up a row."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return [cell.strip() for cell in cells[:end]]


def is_comment(cells: list[str]) -> bool:
    first = cells[0].rstrip()
    return first.startswith("#") and not first.endswith(("!", "?")) and not is_value(first)  # a spreadsheet's errors


def dialect(source: Source) -> Dialect:
    passed, head = _head(source)
    if not passed and head and head[0].startswith("sample,") and ",node,observable," in head[0]:  # one of our own
        (_, names), *own = _filled_rows(head, ",")
        return Dialect(",", names, {}, 1, [cells for _, cells in own], head[1:])
    separator = max(_SEPARATORS, key=lambda separator: _fit(head[-4 * _HEAD_LINES :], separator))
    rows = _filled_rows(head, separator)
    start = _start(rows, head, separator)
    body = [cells for _, cells in rows[start:] if not is_comment(cells)]
    number, header = _header(rows[:start], {len(cells) for cells in body}, head, separator) or (0, None)
    last = max([number, *(line for line, cells in rows[:start] if not header or not is_comment(cells))])
    titles = {line + passed: head[line - 1].strip() for line, _ in rows[:start] if line != number and line <= last}
    is_nested = any(cells[-1].endswith(("[", "(", "{")) for _, cells in rows[:start] if not is_comment(cells))
    is_indented = bool(header) and separator == " " and _is_indented(head, number)
    return Dialect(separator, header, titles, last + passed, body, head[last:], is_nested, is_indented)


def _start(rows: list[Line], head: list[str], separator: str) -> int:
    """Gives the position of the first row of data."""
    is_indented = separator == " " and len(rows) > 1 and _is_indented(head, rows[0][0])
    if is_indented and counts_up(rows[0][1]) and len(rows[0][1]) + 1 == len(rows[1][1]):
        return 1  # below pandas' numbers, which stand above all but the index
    data = [cells for _, cells in rows if not is_comment(cells) and any(map(is_value, cells))]
    last = data[-1] if data else []
    return next((at for at in range(len(rows)) if _is_data(rows[at : at + _HEAD_LINES], last)), len(rows))


def _header(rows: list[Line], widths: set[int], head: list[str], separator: str) -> Line | None:
    """Picks from the rows above the data the last with known names, or else the last of all if it fits the data."""
    comments = {number for number, cells in rows if is_comment(cells)}
    above = _with_units([(number, _uncommented(cells, separator)) for number, cells in rows])
    named = [row for row in above if _has_roles(row[1]) and len(row[1]) >= min(widths, default=0)]
    # A comment that mentions the time names no columns.
    named = [row for row in named if row[0] not in comments or _is_mostly_roles(row[1]) or len(row[1]) in widths]
    named = [row for row in above if names_spikes(row[1])] or named
    fitting = [row for row in above[-1:] if row[0] not in comments and _fits(row, head, widths, separator)]
    return next(reversed(named or fitting), None)


def _head(source: Source) -> tuple[int, list[str]]:
    """Gives the first lines. Of very many comments at the start, it gives the last ones, and how many it passed."""
    passed, head, held = 0, list[str](), 0
    for line in lines(source):
        head.append(line)
        if held or (line.strip() and line[0] != "#"):
            held += len(line) + (_HEAD_CHARACTERS // _HEAD_LINES if line[0].isdigit() else 0)
        elif len(head) > 4 * _HEAD_LINES:
            passed += 1
            del head[0]
        if held > _HEAD_CHARACTERS and len(head) > 3:
            break
    return passed, head


def _filled_rows(head: list[str], separator: str) -> list[Line]:
    return [(number, trimmed(cells)) for number, cells in split(head, separator, strict=False) if is_filled(cells)]


def _fit(head: list[str], separator: str) -> tuple[bool, bool, bool, int, bool]:
    """The right separator leaves numbers and known names in cells of their own. Of equals, the first one counts."""
    try:
        rows = [cells[:_FIRST_CELLS] for _, cells in split(head, separator, strict=False) if is_filled(cells)]
    except DataError:
        return False, False, False, 0, False
    data = [cells for cells in rows if not is_comment(cells)]
    numbers = sum(is_value(cell) for cells in data for cell in cells)
    above = itertools.takewhile(lambda cells: not all(map(is_value, cells)), rows)
    # A comma may be a decimal mark, and a space may be part of a label, so those two also split what they should not.
    splits_all = separator not in ", " and all(len(cells) > 1 for cells in data)
    return numbers > 0, any(map(names_spikes, above)), splits_all, numbers, any(len(cells) > 1 for cells in data[-1:])


def _with_units(above: list[Line]) -> list[Line]:
    """Takes a row of units from under the header, and adds that of the times to their name."""
    if len(above) < 2 or len(above[-1][1]) > len(above[-2][1]) or not all(map(_UNIT.fullmatch, above[-1][1])):
        return above
    (number, names), (_, units) = above[-2:]
    if not _has_roles(names) and all(len(unit) < 2 and unit != "-" for unit in units):  # V may be a name
        return above
    for column, (name, unit) in enumerate(zip(names, units)):
        if role_of(name) == ("time", None) and role_of(f"{name} {unit}")[1]:
            names[column] = f"{name} {unit}"
    return [*above[:-2], (number, names)]


def _fits(row: Line, head: list[str], widths: set[int], separator: str) -> bool:
    """Tells whether a row has a name for each column but an index. The last columns of the data may be empty."""
    number, names = row
    if len(names) + 1 in widths and (
        "".join(head[number:]).startswith('"') or (separator == " " and _is_indented(head, number))
    ):
        return True
    below = {len(cells) for _, cells in split(head[number:], separator, strict=False)}
    return len(names) in widths or (len(names) in below and len(names) >= max(widths, default=0))


def _is_indented(head: list[str], header: int) -> bool:
    return head[header - 1].startswith((" ", '"" ')) and not any(line.startswith(" ") for line in head[header:])


def names_spikes(cells: list[str]) -> bool:
    """Tells whether a row names the times or steps and the neurons, and is no sentence that only mentions them."""
    roles = [role_of(cell)[0] for cell in cells]
    return "neuron" in roles and ("time" in roles or "step" in roles) and _is_mostly_roles(cells)


def _is_mostly_roles(cells: list[str]) -> bool:
    return 2 * sum(role_of(cell)[0] is None for cell in cells) <= len(cells)


def _is_data(rows: list[Line], last: list[str]) -> bool:
    """Whether the first of `rows` is like the `last` row. One with a bad cell is, and fails when it is read."""
    cells = rows[0][1]
    if is_comment(cells) or not any(map(is_meant_as_value, cells)):
        return False
    odd = [cell for cell, below in zip(cells, last) if is_value(below) and not is_meant_as_value(cell)]
    if _has_roles(odd) or _heads_an_index([cells for _, cells in rows]):
        return False
    if not odd and len(cells) == len(last):
        return True
    before_header = len(rows) > 1 and _has_roles(rows[1][1]) and not _is_data(rows[1:3], last)
    is_title = odd[:1] == cells[:1] and cells[0][:1].isalpha() and all(len(cells) != len(row) for _, row in rows[1:])
    return not (before_header or (is_title and len(cells) != len(last)))


def _heads_an_index(rows: list[list[str]]) -> bool:
    """Tells whether the first row is a header of numbers as pandas writes it, with an empty cell above the index."""
    (corner, *names), labels = rows[0], [cells[0] for cells in rows[1:]]
    if corner or not all(map(is_integer, names)) or len(set(names)) < len(names) or any(map(is_missing, labels)):
        return False
    if counts_up(names):
        return counts_up(labels) if len(names) == 1 else len(set(labels)) == len(labels)
    return len(labels) > 1 and counts_up(labels)


def counts_up(cells: list[str]) -> bool:
    """As the header that pandas gives to columns without names."""
    return all(cell == str(number) for cell, number in zip(cells, itertools.count()))


def _has_roles(cells: list[str]) -> bool:
    return any(role_of(cell)[0] for cell in cells[:_FIRST_CELLS] if not is_number(cell))


def _uncommented(cells: list[str], separator: str) -> list[str]:
    cells = [cells[0].lstrip("# "), *cells[1:]]
    if separator != " ":
        return cells
    joined: list[str] = []
    for cell in filter(None, cells):  # "time (ms)" is one name
        joined.append(f"{joined.pop()} {cell}" if joined and cell[0] in "([" else cell)
    return joined
