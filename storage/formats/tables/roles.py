"""What each column of a table is, by its header or by --columns."""

import collections
from dataclasses import dataclass, field

from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.names import plain, role_of
from nirflow.storage.formats.tables.table import Table
from nirflow.storage.model.hints import Hints

SKIP, REST = "-", "..."
_LAYOUTS = (
    "give --columns, such as time,neuron for a row a spike; time for one neuron's spikes; neuron... for a column a "
    "neuron; time... for a row of spike times a neuron; or input,voltage for a column a signal"
)


@dataclass
class Roles:
    names: list[str]
    """Of all columns. Those that `rest` stands for have the header's."""
    at: dict[str, int]
    """The column of each role."""
    others: dict[int, str]
    """The names of the columns that have none."""
    left_out: list[str]
    rest: str | None = None
    """The role of the columns in `rest_columns`: "time" in a ragged table, and "neuron" in a wide one."""
    rest_columns: list[int] = field(default_factory=list)
    chosen: set[int] = field(default_factory=set)
    """The columns whose names come from --columns."""


def roles(table: Table, hints: Hints) -> Roles:
    """Goes by --columns, unless that contradicts the header. The option is then left unused."""
    header = table.header
    if hints.columns and hints.columns[-1] == REST:  # which points out a header of numbers
        shown = hints.columns[:-1]
        hints.use("columns", None if header and tuple(header[: len(shown)]) == shown else _stated(header))
    elif hints.columns:
        names, rest, rest_columns = _spread(table, list(hints.columns))
        if not (header and _contradicts(header, names, rest, rest_columns)):
            hints.use("columns")
            return _given(table, names, rest, rest_columns)
        hints.use("columns", _stated(header))
    if not header:
        raise unclear("this table has no header that says what its columns are")
    return _named(table, header)


def unclear(cause: str) -> DataError:
    return DataError(f"{cause}; {_LAYOUTS}")


def _stated(header: list[str] | None) -> tuple[str, ...]:
    return (*header[:12], *[REST] * (len(header) > 12)) if header else ()


def _spread(table: Table, given: list[str]) -> tuple[list[str], str | None, list[int]]:
    """Gives a name for each column, the role of the rest, and their columns. An index need not be named."""
    names = list(table.header or map(str, range(table.width)))
    count, rest = len(given), role_of(given.pop())[0] or "" if given[-1].endswith(REST) else None
    if rest not in (None, "time", "neuron"):
        raise unclear("only time... or neuron... can stand for the remaining columns")
    columns = list(range(table.width))
    if len(given) < table.width and not (rest and given and 0 in table.index):
        columns = [column for column in columns if column not in table.index]
    if len(given) >= len(columns) if rest else len(given) != len(columns):
        if table.header and _is_spike_table(table.header):
            return [], rest, []
        raise DataError(f"--columns names {count} columns, but this table has {table.width}")
    for column, name in zip(columns, given):
        names[column] = name
    return names, rest, columns[len(given) :]


def _contradicts(header: list[str], names: list[str], rest: str | None, rest_columns: list[int]) -> bool:
    """A header states which column has the times, and their unit. That of a spike table states all its roles."""
    if not names or any(role_of(header[column])[0] not in (None, rest, "value") for column in rest_columns):
        return True
    is_spike_table = _is_spike_table(header)
    for role, columns in _candidates(header).items():
        if len(columns) > 1 or names[columns[0]] == SKIP or (role != "time" and not is_spike_table):
            continue
        unit, (new_role, new_unit) = role_of(header[columns[0]])[1], role_of(names[columns[0]])
        if new_role != role and (is_spike_table or unit or new_role != "step"):
            return True
        if unit and new_unit not in (None, unit):
            return True
    return is_spike_table and rest is not None


def _given(table: Table, names: list[str], rest: str | None, rest_columns: list[int]) -> Roles:
    header = table.header
    found = _named(table, names, rest, rest_columns)
    found.chosen = {column for column, name in enumerate(names) if not header or name != header[column]}
    renamed = [column for column in found.chosen if header and header[column] and names[column] != SKIP]
    if header and any(_meaning(header[column]) != _meaning(names[column]) for column in renamed):
        found.left_out.append(f"the header {','.join(header)[:60]!r}, which --columns replaces")
    return found


def _meaning(name: str) -> str:
    return role_of(name)[0] or plain(name)


def _is_spike_table(header: list[str]) -> bool:
    once = {role for role, columns in _candidates(header).items() if len(columns) == 1}
    return "neuron" in once and bool(once & {"time", "step"})


def _candidates(names: list[str]) -> dict[str, list[int]]:
    """Gives the columns that may have each role. One that has the role's own name outranks the others."""
    found = collections.defaultdict(list)
    for column, name in enumerate(names):
        if role := role_of(name)[0]:
            found[role].append(column)
    return {role: [at for at in columns if plain(names[at]) == role] or columns for role, columns in found.items()}


def _named(table: Table, names: list[str], rest: str | None = None, rest_columns: list[int] | None = None) -> Roles:
    within = set(rest_columns or ())
    own, at = ["" if column in within else name for column, name in enumerate(names)], {}
    for role, columns in _candidates(own).items():
        if len(columns) > 1:
            both = " and ".join(repr(names[column]) for column in columns[:2])
            raise DataError(f"both {both} may be the {role}; name each column with --columns, and {SKIP} to skip one")
        at[role] = columns[0]
    if rest == "time":
        at["time"] = min(within)
    if "step" not in at or "time" in at:
        at.pop("offset", None)
    if "neuron" in at and not at.keys() & {"time", "step"}:
        raise DataError(
            "this table has a column of neurons, but none of times; if it has one, name it as in --columns time,neuron"
        )
    taken = within | set(at.values())
    free = {column: name for column, name in enumerate(names) if column not in taken}
    others = {column: name for column, name in free.items() if name not in (SKIP, "")}
    left_out = [f"column {column + 1}" for column in free if column not in others]
    left_out += ["the column of steps"] * ({"time", "step"} <= at.keys())
    return Roles(names, at, others, left_out, rest, rest_columns or [])
