"""Tells whether a first row of whole numbers is a header, as pandas writes one for columns without names, or data."""

from collections.abc import Callable

from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.cells import is_integer, is_missing
from nirflow.storage.formats.tables.dialect import Dialect, counts_up
from nirflow.storage.formats.tables.names import role_of
from nirflow.storage.formats.tables.roles import REST
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.time import Steps


def is_header(found: Dialect, hints: Hints, count_rows: Callable[[], int], assumed: list[str]) -> bool:
    """Goes by how the row is written beside the others, and by the options. It refuses a row that may be either."""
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
        assumed += ["line 1 is data, and no header that numbers the columns"] * counts_up(first)
        return False
    rows, shown = count_rows(), ",".join(first[:2])
    if steps_given(hints) in (rows - 1, rows):
        return steps_given(hints) == rows - 1
    header = f"give --columns {shown},{REST}" if is_wide else "remove the line"
    data = f"give --t-max {end_of(rows, hints)} or " * bool(hints.dt)
    raise DataError(
        f"line 1 starts with {shown}, and may number the columns or be data; if it is a header, {header}; if it is "
        f"data, {data}write its first number as {first[0]}.0"
    )


def steps_given(hints: Hints) -> int | None:
    """Gives the number of steps that --t-max and --dt say."""
    return Steps(hints.dt, hints.t0 or 0.0).until(hints.t_max) if hints.dt and hints.t_max is not None else None


def end_of(steps: int, hints: Hints) -> str:
    """Spells the --t-max that says so many steps."""
    return f"{(hints.t0 or 0.0) + steps * (hints.dt or 0.0):.14g}s"
