"""This module finds how a text file lays out its table: the separator, and what stands above the data."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables.cells import is_integer, is_meant_as_value, is_missing, is_number, is_value
from nirflow.storage.formats.tables.compressed import open_decompressed
from nirflow.storage.formats.tables.roles import REST, role_of
from nirflow.storage.limits import KIB, MIB
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.time import Steps

_SEPARATORS = "\t;,| "
_UNIT = re.compile(r"-?|\(.*\)|\[.*\]|[kmµμunp]?(s|V|A|S|Hz)")
_LONGEST_LINE = 4 * MIB
_FIRST_CELLS = 50
_HEAD_LINES, _HEAD_CHARACTERS = 60, 64 * KIB

Line = tuple[int, list[str]]
"""A Line is a line's number, from 1, and its cells."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    header: list[str] | None
    titles: dict[int, str]
    """These are the other lines above the data that are not empty, by their numbers."""
    above: int
    """This is the number of the last title or header line, or 0."""
    body: list[list[str]]
    """These are the first rows of data."""
    raw: list[str]
    """These are the first lines below the titles and the header, as they are written."""
    is_nested: bool = False
    """If true, a bracket opens the data, as it does a list in YAML or in a program."""
    is_indented: bool = False
    """If true, blanks separate the cells, and the header starts with one while the rows do not."""


def read_lines(source: Source) -> Iterator[str]:
    with open_decompressed(source) as content, io.TextIOWrapper(content, "utf-8-sig", newline="") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    raise DataError(f"line {number} is over {_LONGEST_LINE // MIB} MiB long; write a row a spike")
                yield line
        except UnicodeDecodeError:
            raise DataError("this table is not UTF-8 text; save it as CSV UTF-8") from None


def split_rows(text: Iterable[str], separator: str, strict: bool = True, padded: bool = True) -> Iterator[Line]:
    """Yield all rows. An empty line has no cells, and a space as the separator stands for any run of blanks.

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
    """Strip the cells, and drop the empty ones at the end, with which spreadsheets fill up a row."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return [cell.strip() for cell in cells[:end]]


def is_comment(cells: list[str]) -> bool:
    first = cells[0].rstrip()
    return first.startswith("#") and not first.endswith(("!", "?")) and not is_value(first)  # a spreadsheet's errors


def detect_dialect(source: Source) -> Dialect:
    passed, head = _read_head(source)
    if not passed and head and head[0].startswith("sample,") and ",node,observable," in head[0]:  # one of our own
        (_, names), *own = _filled_rows(head, ",")
        return Dialect(",", names, {}, 1, [cells for _, cells in own], head[1:])
    separator = max(_SEPARATORS, key=lambda separator: _score_separator(head[-4 * _HEAD_LINES :], separator))
    rows = _filled_rows(head, separator)
    start = _find_data(rows, head, separator)
    body = [cells for _, cells in rows[start:] if not is_comment(cells)]
    number, header = _find_header(rows[:start], {len(cells) for cells in body}, head, separator) or (0, None)
    last = max([number, *(line for line, cells in rows[:start] if not header or not is_comment(cells))])
    titles = {line + passed: head[line - 1].strip() for line, _ in rows[:start] if line != number and line <= last}
    is_nested = any(cells[-1].endswith(("[", "(", "{")) for _, cells in rows[:start] if not is_comment(cells))
    is_indented = bool(header) and separator == " " and _is_indented(head, number)
    return Dialect(separator, header, titles, last + passed, body, head[last:], is_nested, is_indented)


def _find_data(rows: list[Line], head: list[str], separator: str) -> int:
    """Return the position of the first row of data."""
    is_indented = separator == " " and len(rows) > 1 and _is_indented(head, rows[0][0])
    if is_indented and counts_up(rows[0][1]) and len(rows[0][1]) + 1 == len(rows[1][1]):
        return 1  # below pandas' numbers, which stand above all but the index
    data = [cells for _, cells in rows if not is_comment(cells) and any(map(is_value, cells))]
    last = data[-1] if data else []
    return next((at for at in range(len(rows)) if _is_data(rows[at : at + _HEAD_LINES], last)), len(rows))


def _find_header(rows: list[Line], widths: set[int], head: list[str], separator: str) -> Line | None:
    """Pick from the rows above the data the last with known names, or else the last of all if it fits the data."""
    comments = {number for number, cells in rows if is_comment(cells)}
    above = _with_units([(number, _uncommented(cells, separator)) for number, cells in rows])
    named = [row for row in above if _has_roles(row[1]) and len(row[1]) >= min(widths, default=0)]
    # A comment that mentions the time names no columns.
    named = [row for row in named if row[0] not in comments or _is_mostly_roles(row[1]) or len(row[1]) in widths]
    named = [row for row in above if is_spike_header(row[1])] or named
    fitting = [row for row in above[-1:] if row[0] not in comments and _names_all_columns(row, head, widths, separator)]
    return next(reversed(named or fitting), None)


def _read_head(source: Source) -> tuple[int, list[str]]:
    """Return how many lines were passed over, and the first ones. Of very many comments, only the last are kept."""
    passed, head, held = 0, list[str](), 0
    for line in read_lines(source):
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
    return [(number, trimmed(cells)) for number, cells in split_rows(head, separator, strict=False) if is_filled(cells)]


def _score_separator(head: list[str], separator: str) -> tuple[bool, bool, bool, int, bool]:
    """Score a separator: the right one leaves numbers and known names in cells of their own. The first wins a tie."""
    try:
        rows = [cells[:_FIRST_CELLS] for _, cells in split_rows(head, separator, strict=False) if is_filled(cells)]
    except DataError:
        return False, False, False, 0, False
    data = [cells for cells in rows if not is_comment(cells)]
    numbers = sum(is_value(cell) for cells in data for cell in cells)
    above = itertools.takewhile(lambda cells: not all(map(is_value, cells)), rows)
    # A comma may be a decimal mark, and a space may be part of a label, so those two also split what they should not.
    splits_all = separator not in ", " and all(len(cells) > 1 for cells in data)
    splits_last = bool(data) and len(data[-1]) > 1
    return numbers > 0, any(map(is_spike_header, above)), splits_all, numbers, splits_last


def _with_units(above: list[Line]) -> list[Line]:
    """Take a row of units from under the header, and add the unit of the times to their name."""
    if len(above) < 2 or len(above[-1][1]) > len(above[-2][1]) or not all(map(_UNIT.fullmatch, above[-1][1])):
        return above
    (number, names), (_, units) = above[-2:]
    if not _has_roles(names) and all(len(unit) < 2 and unit != "-" for unit in units):  # V may be a name
        return above
    for column, (name, unit) in enumerate(zip(names, units)):
        if role_of(name) == ("time", None) and role_of(f"{name} {unit}")[1]:
            names[column] = f"{name} {unit}"
    return [*above[:-2], (number, names)]


def _names_all_columns(row: Line, head: list[str], widths: set[int], separator: str) -> bool:
    """Tell whether a row has a name for each column but an index. The last columns of the data may be empty."""
    number, names = row
    has_index = "".join(head[number:]).startswith('"') or (separator == " " and _is_indented(head, number))
    if has_index and len(names) + 1 in widths:
        return True
    below = {len(cells) for _, cells in split_rows(head[number:], separator, strict=False)}
    return len(names) in widths or (len(names) in below and len(names) >= max(widths, default=0))


def _is_indented(head: list[str], header: int) -> bool:
    return head[header - 1].startswith((" ", '"" ')) and not any(line.startswith(" ") for line in head[header:])


def is_spike_header(cells: list[str]) -> bool:
    """Tell whether a row names the times or steps and the neurons, and is no sentence that only mentions them."""
    roles = [role_of(cell)[0] for cell in cells]
    return "neuron" in roles and ("time" in roles or "step" in roles) and _is_mostly_roles(cells)


def _is_mostly_roles(cells: list[str]) -> bool:
    return 2 * sum(role_of(cell)[0] is None for cell in cells) <= len(cells)


def _is_data(rows: list[Line], last: list[str]) -> bool:
    """Tell whether the first of `rows` is like the `last` row. One with a bad cell is, and fails when it is read."""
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
    """Tell whether the first row is a header of numbers as pandas writes it, with an empty cell above the index."""
    (corner, *names), labels = rows[0], [cells[0] for cells in rows[1:]]
    if corner or not all(map(is_integer, names)) or len(set(names)) < len(names) or any(map(is_missing, labels)):
        return False
    if counts_up(names):
        return counts_up(labels) if len(names) == 1 else len(set(labels)) == len(labels)
    return len(labels) > 1 and counts_up(labels)


def counts_up(cells: list[str]) -> bool:
    """Tell whether the cells are 0, 1, 2 and so on, as in the header that pandas gives to columns without names."""
    return all(cell == str(number) for cell, number in zip(cells, itertools.count()))


def _has_roles(cells: list[str]) -> bool:
    return any(role_of(cell)[0] for cell in cells[:_FIRST_CELLS] if not is_number(cell))


def _uncommented(cells: list[str], separator: str) -> list[str]:
    cells = [cells[0].lstrip("# "), *cells[1:]]
    if separator != " ":
        return cells
    joined: list[str] = []
    for cell in filter(None, cells):  # "time (ms)" is one name
        if joined and cell[0] in "([":
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined


def is_numbered_header(found: Dialect, hints: Hints, count_rows: Callable[[], int], assumed: list[str]) -> bool:
    """Decide by how the row is written beside the others, and by the options. Refuse a row that may be either."""
    (first, *body), columns = found.body, hints.columns or ()
    if columns[-1:] == (REST,):
        return tuple(first[: len(columns) - 1]) == columns[:-1]
    if found.above or not body or not all(map(is_integer, first)) or len(set(first)) < len(first):
        return False
    if len(first) < max(map(len, body)) or not found.raw[0].strip(f'"{found.separator}\r\n'):
        return False
    if found.raw[0].startswith('"') and found.raw[0].count('"') > max(line.count('"') for line in found.raw[1:]):
        return True
    is_wide = not columns or (len(columns) == 1 and columns[0].endswith(REST) and role_of(columns[0])[0] == "neuron")
    cells = [cell for row in body for cell in row if not is_missing(cell)]
    stands_out = bool(cells) and not any(map(is_integer, cells))  # the others are written as 1.0 or True
    if counts_up(first) and stands_out and len(first) > 2:
        if steps_given(hints) and steps_given(hints) == count_rows():
            return False
        assumed.append("line 1 counts up from 0 among rows of decimals, and is taken as the header")
        return True
    if not ((counts_up(first) and stands_out) or (is_wide and len(first) > 2 and (counts_up(first) or stands_out))):
        if counts_up(first):
            assumed.append("line 1 is data, and no header that numbers the columns")
        return False
    rows, shown = count_rows(), ",".join(first[:2])
    if steps_given(hints) in (rows - 1, rows):
        return steps_given(hints) == rows - 1
    header = f"give --columns {shown},{REST}" if is_wide else "remove the line"
    data = f"give --t-max {t_max_for(rows, hints)} or " if hints.dt else ""
    raise DataError(
        f"line 1 starts with {shown}, and may number the columns or be data; if it is a header, {header}; if it is "
        f"data, {data}write its first number as {first[0]}.0"
    )


def steps_given(hints: Hints) -> int | None:
    """Return the number of steps that --t-max and --dt say."""
    return Steps(hints.dt, hints.t0 or 0.0).until(hints.t_max) if hints.dt and hints.t_max is not None else None


def t_max_for(steps: int, hints: Hints) -> str:
    """Spell the --t-max that says so many steps."""
    return f"{(hints.t0 or 0.0) + steps * (hints.dt or 0.0):.14g}s"
