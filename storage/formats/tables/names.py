"""What the name of a table's column says of it."""

import functools
import re

from nirflow.storage.model.time_units import unit_named

_ROLES = {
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


@functools.lru_cache(1024)
def role_of(name: str) -> tuple[str | None, float | None]:
    """Gives a column's role, and the unit in a name such as "Spike time (ms)"."""
    stem, _, last = plain(name).rpartition("_")
    if re.fullmatch(_ROLES["time"], stem.removesuffix("_in")) and (unit := unit_named(last)):
        return "time", unit
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, plain(name))), None), None


def counts_spikes(name: str) -> bool:
    """Tells whether a column says how many spikes its row stands for, unlike `spike_width` or `spike_id`."""
    return bool(re.fullmatch(r"((n|num|is|has|out|output)_?)?(spike[sd]?|spks?)|(spike_?)?counts?|fired", plain(name)))


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def natural(text: str) -> list[tuple[int, str]]:
    """Sorts n2 before n10."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (0, part)
        for part in re.split(r"(\d+)", text)
    ]
