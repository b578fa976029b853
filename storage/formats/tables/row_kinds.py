"""This module tells what the rows of a long table are, by its further columns. Without any, they are spikes."""

import re
from dataclasses import dataclass, field

from nirflow.storage.formats.tables.roles import Roles, normalise_name
from nirflow.storage.formats.tables.table import NODE, Table
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.kinds import ObservableKind, kind_by_name

_SYNAPSE = ("target", "receptor", "port", "rport")
"""With the sender, these tell the synapses of NEST's weight recorder apart."""
_SPIKE_COUNT = re.compile(r"((n|num|is|has|out|output)_?)?(spike[sd]?|spks?)|(spike_?)?counts?|fired")
_TOTAL = re.compile(r"^(n|num)_?s|count")
"""Of the names that count spikes, these may also be a whole trial's."""
_STIMULUS = re.compile(r"^i(_|$)|curr|rate")
"""Of the signals, these may also be what a trial is set to."""


@dataclass(frozen=True)
class EventRows:
    """Each row is an event."""

    name: str = "spikes"
    kind: ObservableKind | None = "spikes"
    value: int | None = None
    """This is the column of their values."""
    synapse: dict[int, str] = field(default_factory=dict)
    """These columns say, with that of the neurons, whose value it is."""


@dataclass(frozen=True)
class TraceRows:
    """Each row is a step of one neuron."""

    columns: dict[int, tuple[str, ObservableKind | None]]
    """These are the name and the kind of the observable in each column."""


def classify_rows(table: Table, roles: Roles, hints: Hints) -> EventRows | TraceRows:
    value = roles.at.get("value")
    usual = EventRows() if value is None else EventRows("values", "unknown", value)
    if "observable" in roles.at:  # the other columns of an exported table are labels
        return EventRows(kind=None, value=value)
    may_label = "sample" in roles.at
    numeric = {
        column: name
        for column, name in roles.others.items()
        if column not in table.index and (table.is_numeric(column) or (_is_signal(name) and not may_label))
    }
    if roles.rest or table.listed is not None or not numeric:
        return usual
    singular = {normalise_name(name).removesuffix("s"): column for column, name in numeric.items()}
    if {"weight", "target"} <= singular.keys():
        synapse = {singular[name]: name for name in _SYNAPSE if name in singular}
        return EventRows(numeric[singular["weight"]], "signal", singular["weight"], synapse)
    is_nest = _is_nest(table, roles)
    if is_nest and list(numeric.values()) == ["state"]:  # a spin detector notes only the changes
        return EventRows("state", "signal", singular["state"])
    kinds: dict[int, ObservableKind | None] = {}
    are_spikes = _are_spikes(roles, hints)
    for column, name in numeric.items():
        said = hints.kind_of(f"{NODE}/{name}")
        if said == "signal" or (said and not hints.kind_of(NODE)):
            kinds[column] = said
        elif are_spikes or (may_label and _labels_samples(table, roles.at["sample"], column, name)):
            continue
        elif _counts_spikes(name):
            if normalise_name(name) == "spike":
                _refuse_serial_numbers(table, column, name)
            kinds[column] = "spikes"
        elif is_nest or _is_signal(name):
            kinds[column] = "signal"
        elif column in roles.chosen and not may_label:
            kinds[column] = None
    if not kinds:
        return usual
    if list(kinds.values()) == ["spikes"] and value is None:
        return EventRows(value=next(iter(kinds)), name=numeric[next(iter(kinds))])
    # Beside a signal, the other numbers of a row were measured too, unless they may label its sample.
    columns = {at: (name, kinds.get(at)) for at, name in numeric.items() if at in kinds or not may_label}
    return TraceRows(columns | ({} if value is None else {value: ("values", "unknown")}))


def _labels_samples(table: Table, samples: int, column: int, name: str) -> bool:
    """Tell whether a column such as `current` or `spike_count` describes each sample, by having one value in it."""
    is_total = _counts_spikes(name) and bool(_TOTAL.search(normalise_name(name)))
    if not (is_total or (_is_signal(name) and _STIMULUS.search(normalise_name(name)))):
        return False
    first: dict[str, float] = {}
    for rows in table.rows():
        for sample, value in set(zip(rows.texts(samples), rows.numbers(column).tolist())):
            if first.setdefault(sample, value) != value or (is_total and not value):
                return False
    table.assumed.append(f"{name} has one value in each sample, so it is a label, and each row is a spike")
    return True


def _refuse_serial_numbers(table: Table, column: int, name: str) -> None:
    """Refuse a column `spike` with values above 1, as it may count the spikes or number them."""
    for rows in table.rows():
        if (wrong := rows.numbers(column) > 1).any():
            remedy = f"give `--spikes {name}` if it counts them, or `--spikes spikes` if each row is one"
            raise rows.error_at(int(wrong.argmax()), column, f"{name} may count the spikes or number them; {remedy}")


def _is_signal(name: str) -> bool:
    return kind_by_name(name) == "signal"


def _is_nest(table: Table, roles: Roles) -> bool:
    """Tell whether the header is that of NEST's ASCII backend, whose further columns are what a device recorded."""
    names = [normalise_name(name) for name in (table.header or ())[:2]]
    return names in (["sender", "time_ms"], ["sender", "time_step"]) and "sample" not in roles.at


def _are_spikes(roles: Roles, hints: Hints) -> bool:
    """Tell whether the name of the times, or `--spikes spikes`, says that the rows are spikes in any case."""
    is_said = hints.kind_of(f"{NODE}/spikes") == "spikes" and "spikes" not in roles.others.values()
    return is_said or ("time" in roles.at and "spike" in normalise_name(roles.names[roles.at["time"]]))


def _counts_spikes(name: str) -> bool:
    """Tell whether a column says how many spikes its row stands for, unlike `spike_width` or `spike_id`."""
    return bool(_SPIKE_COUNT.fullmatch(normalise_name(name)))
