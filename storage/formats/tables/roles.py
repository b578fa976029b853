"""This module finds the role of each column of a table, by its name in the header or in --columns."""

import collections
import functools
import re
from dataclasses import dataclass, field

from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.table import Table
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.time_units import unit_named

SKIP, REST = "-", "..."
_ROLE_NAMES = {
    "time": "time|times|t|timestamps?|spike_?times?",
    "step": "step|steps|time_?steps?",
    "offset": "time_offsets?",
    "neuron": "neurons?|(neuron|node|unit|cell|cluster|channel)_?(ids?|idx|index)|gids?|senders?|unit|cell|channel",
    "sample": "sample|trial|(sample|trial)_?(id|idx|index)",
    "node": "node|population",
    "observable": "observable",
    "value": "value|values",
    "dt": "dt",
}
_LAYOUTS = (
    "give --columns, such as time,neuron for a row a spike; time for one neuron's spikes; neuron... for a column a "
    "neuron; time... for a row of spike times a neuron; or input,voltage for a column a signal"
)


@dataclass
class Roles:
    names: list[str]
    """These name all columns. Those that `rest` stands for have the header's names."""
    at: dict[str, int]
    """This is the column of each role."""
    others: dict[int, str]
    """These are the names of the columns that have no role."""
    left_out: list[str]
    rest: str | None = None
    """This is the role of the `rest_columns`: "time" in a ragged table, and "neuron" in a wide one."""
    rest_columns: list[int] = field(default_factory=list)
    chosen: set[int] = field(default_factory=set)
    """These columns have their names from --columns."""


def find_roles(table: Table, hints: Hints) -> Roles:
    """Go by --columns, unless that contradicts the header. The option is then left unused."""
    header = table.header
    if hints.columns and hints.columns[-1] == REST:  # which points out a header of numbers
        shown = hints.columns[:-1]
        hints.use("columns", None if header and tuple(header[: len(shown)]) == shown else _as_option(header))
    elif hints.columns:
        names, rest, rest_columns = _apply_option(table, list(hints.columns))
        if not (header and _contradicts(header, names, rest, rest_columns)):
            hints.use("columns")
            return _roles_from_option(header, names, rest, rest_columns)
        hints.use("columns", _as_option(header))
    if not header:
        raise unclear_layout("this table has no header that says what its columns are")
    return _roles_from_names(header)


def unclear_layout(cause: str) -> DataError:
    return DataError(f"{cause}; {_LAYOUTS}")


def _as_option(header: list[str] | None) -> tuple[str, ...]:
    """Return the start of the header as a value of --columns."""
    names = header or []
    return tuple(names) if len(names) <= 12 else (*names[:12], REST)


def _apply_option(table: Table, given: list[str]) -> tuple[list[str], str | None, list[int]]:
    """Return a name for each column, the role of the rest, and their columns. An index need not be named."""
    names = list(table.header or map(str, range(table.width)))
    count, rest = len(given), None
    if given[-1].endswith(REST):
        rest = role_of(given.pop())[0] or ""
    if rest not in (None, "time", "neuron"):
        raise unclear_layout("only time... or neuron... can stand for the remaining columns")
    columns = list(range(table.width))
    if len(given) < table.width and not (rest and given and 0 in table.index):
        columns = [column for column in columns if column not in table.index]
    fits = len(given) < len(columns) if rest else len(given) == len(columns)
    if not fits:
        if table.header and _is_spike_table(table.header):
            return [], rest, []
        raise DataError(f"--columns names {count} columns, but this table has {table.width}")
    for column, name in zip(columns, given):
        names[column] = name
    return names, rest, columns[len(given) :]


def _contradicts(header: list[str], names: list[str], rest: str | None, rest_columns: list[int]) -> bool:
    """Tell whether the names contradict the header, which states the times and their unit, or all roles of spikes."""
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


def _roles_from_option(header: list[str] | None, names: list[str], rest: str | None, rest_columns: list[int]) -> Roles:
    found = _roles_from_names(names, rest, rest_columns)
    found.chosen = {column for column, name in enumerate(names) if not header or name != header[column]}
    renamed = [column for column in found.chosen if header and header[column] and names[column] != SKIP]
    if header and any(_meaning(header[column]) != _meaning(names[column]) for column in renamed):
        found.left_out.append(f"the header {','.join(header)[:60]!r}, which --columns replaces")
    return found


def _meaning(name: str) -> str:
    return role_of(name)[0] or normalise_name(name)


def _is_spike_table(header: list[str]) -> bool:
    once = {role for role, columns in _candidates(header).items() if len(columns) == 1}
    return "neuron" in once and bool(once & {"time", "step"})


def _candidates(names: list[str]) -> dict[str, list[int]]:
    """Return the columns that may have each role. One that has the role's own name outranks the others."""
    found = collections.defaultdict(list)
    for column, name in enumerate(names):
        if role := role_of(name)[0]:
            found[role].append(column)
    for role, columns in found.items():
        found[role] = [at for at in columns if normalise_name(names[at]) == role] or columns
    return found


def _roles_from_names(names: list[str], rest: str | None = None, rest_columns: list[int] | None = None) -> Roles:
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
    if "time" in at and "step" in at:
        left_out.append("the column of steps")
    return Roles(names, at, others, left_out, rest, rest_columns or [])


@functools.lru_cache(1024)
def role_of(name: str) -> tuple[str | None, float | None]:
    """Return a column's role, and the unit in a name such as "Spike time (ms)"."""
    stem, _, last = normalise_name(name).rpartition("_")
    if re.fullmatch(_ROLE_NAMES["time"], stem.removesuffix("_in")) and (unit := unit_named(last)):
        return "time", unit
    return next((role for role, names in _ROLE_NAMES.items() if re.fullmatch(names, normalise_name(name))), None), None


def normalise_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")
