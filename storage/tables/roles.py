"""What each column of a table is, by its header or by --columns."""

import collections
import functools
import re
from dataclasses import dataclass

from nirflow.storage.errors import DataError
from nirflow.storage.hints import Hints
from nirflow.storage.timing.steps import seconds

_NAMES = {
    "time": "time|times|t|timestamps?|spike_?times?",
    "step": "step|steps|time_?steps?",
    "neuron": "neurons?|(neuron|node|unit|cell|cluster|channel)_?(ids?|idx|index)|gids?|senders?|unit|cell|channel",
    "sample": "sample|trial|(sample|trial)_?(id|idx|index)",
    "node": "node|population",
    "observable": "observable",
    "value": "value|values",
    "dt": "dt",
}
_UNITS = {"s": "s|secs?|seconds?", "ms": "ms|msec|milliseconds?", "us": "[uµμ]s|usec|microseconds?", "ns": "ns"}
SKIP, _REST = "-", "..."
_LAYOUTS = (
    "give --columns, such as time,neuron for a row a spike; neuron... for a column a neuron; "
    "time... for a row a neuron; or input,voltage for a column a signal"
)


@dataclass(frozen=True)
class Roles:
    at: dict[str, int]
    """The column of each role."""
    others: dict[int, str]
    """The names of the columns that have none."""
    skipped: list[str]
    unit: float | None
    """Of the times in seconds, if their column's name says it."""
    rest: str | None = None
    """The role of all further columns: "time" in a ragged table, and "neuron" in a wide one."""

    def time_unit(self, hints: Hints) -> float:
        if self.unit is None:
            hints.need("this table", "time_unit")
        return float(hints.use("time_unit", self.unit))


@functools.lru_cache(1024)
def role_of(name: str) -> tuple[str | None, float | None]:
    """And the unit that a name such as "Spike time (ms)" gives."""
    plain = _plain(name)
    stem, _, last = plain.rpartition("_")
    for unit, spellings in _UNITS.items():
        if re.fullmatch(spellings, last) and re.fullmatch(_NAMES["time"], stem.removesuffix("_in")):
            return "time", seconds(unit)
    return next((role for role, names in _NAMES.items() if re.fullmatch(names, plain)), None), None


def roles(header: list[str] | None, width: int, hints: Hints) -> Roles:
    """A header that names the times and the neurons has the last word on the columns that it knows."""
    given = list(hints.use("columns") or ())
    if header and (not given or _is_spike_table(header)):
        known = {role_of(name)[0] for name in header}
        if len(given) == len(header) and not given[-1].endswith(_REST):
            header = [
                new if not role_of(old)[0] and role_of(new)[0] not in known else old for old, new in zip(header, given)
            ]
        return _named(header, header, None)
    if not given:
        raise DataError(f"this table has no header that says what its columns are; {_LAYOUTS}")
    rest = role_of(given.pop())[0] or "" if given[-1].endswith(_REST) else None
    if rest not in (None, "time", "neuron"):
        raise DataError(f"only time... or neuron... can stand for the remaining columns; {_LAYOUTS}")
    if len(given) != width if rest is None else len(given) >= width:
        raise DataError(f"--columns names {len(hints.columns or ())} columns, but this table has {width}")
    found = _named(given + [(hints.columns or ())[-1]] * (rest == "time"), header, rest)
    if header and rest != "neuron" and list(map(_plain, header)) != list(map(_plain, given)):
        found.skipped.append(f"the header {','.join(header)[:60]!r}, which --columns replaces")
    return found


def _is_spike_table(header: list[str]) -> bool:
    found, plain = collections.Counter(role for role, _ in map(role_of, header)), set(map(_plain, header))
    once = {role for role, count in found.items() if count == 1 or role in plain}
    return "neuron" in once and bool(once & {"time", "step"})


def _named(names: list[str], header: list[str] | None, rest: str | None) -> Roles:
    found = [role_of(name)[0] for name in names]
    at = {}
    for role in filter(None, dict.fromkeys(found)):
        columns = [column for column, other in enumerate(found) if other == role]
        if len(best := [column for column in columns if _plain(names[column]) == role] or columns) > 1:
            both = " and ".join(repr(names[column]) for column in best[:2])
            raise DataError(f"both {both} may be the {role}; name each column with --columns, and {SKIP} to skip one")
        at[role] = best[0]
    skipped = [column for column, name in enumerate(names) if name in (SKIP, "")]
    others = {column: name for column, name in enumerate(names) if column not in {*at.values(), *skipped}}
    unit = None
    if "time" in at:
        own = header[at["time"] : at["time"] + 1] if header else []
        is_sonata = {"timestamps", "node_ids"} <= set(map(_plain, header or ()))
        units = [role_of(name)[1] for name in (*own, names[at["time"]])]
        unit = next(filter(None, units), 1e-3 if is_sonata else None)
    elif "neuron" in at and "step" not in at:
        raise DataError(f"this table has a column of neurons, but none of times; {_LAYOUTS}")
    return Roles(at, others, [f"column {column + 1}" for column in skipped], unit, rest)


def unclear(cause: str) -> DataError:
    return DataError(f"{cause}; {_LAYOUTS}")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")
