"""The name that a lone array gets, and what the name of an array says about it."""

import re

import numpy as np

from nirflow.storage.arrays.base import Array
from nirflow.storage.arrays.transposed import iter_values
from nirflow.storage.errors import DataError
from nirflow.storage.model.hints import Hints, path_matches
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.numpy_notes import NODE
from nirflow.storage.views.spike_counts import Pulses

_LONE_NAMES = ("spikes", "values")
_SPIKE = r"(?:spike|spk)s?[\W_]?"
_TIMES = re.compile(rf"{_SPIKE}(?:times|timestamps?|samples|time$|time_[mun]?s(?![a-z]))")
_NUMBERS = re.compile(rf"{_SPIKE}(?:clusters|templates|ids|idx|indices|senders)(?![a-z])")


def lone_name(data: Array, pulses: Pulses | None) -> str:
    """Goes by the first stretch in which anything happens. Programs rely on the name, but it says nothing of a kind."""
    data = pulses.counts if pulses and pulses.least == 1 else data
    for piece in iter_values(data) if data.dtype.kind != "b" else ():
        if (values := piece[piece != 0]).size:
            real = values.real.astype(np.float64)
            are_whole = ((values == np.floor(real)) & (real > 0) & (real < 2**32)).all()
            are_small = are_whole and (data.dtype.kind in "iu" or real.max() < 256)
            return "spikes" if are_small and real.sum() <= 4 * values.size + 2**20 else "values"
    return "spikes"


def lone_kind(name: str, hints: Hints) -> ObservableKind:
    """Gives what `--spikes` or `--signal` says by either name, since the user cannot foresee which the array gets."""
    paths = [f"{NODE}/{one}" for one in sorted(_LONE_NAMES, key=lambda one: one != name)]
    kind = hints.kind_of(paths[0]) or hints.kind_of(paths[1])
    if kind is None:
        return "unknown"
    option = "spikes" if kind == "spikes" else "signals"
    if all(any(path_matches(pattern, path) for path in paths) for pattern in getattr(hints, option)):
        hints.use(option)
    return kind


def refuse_spike_list(name: str, array: Array) -> None:
    """Refuses an array with a row for each spike, such as Kilosort's, whose rows would be taken for steps."""
    own = name.rpartition("/")[2].lower()
    if array.dtype.kind != "b" and (_TIMES.search(own) or _NUMBERS.search(own)):
        what = "spike times" if _TIMES.search(own) else "the neuron of each spike, beside spike times"
        raise DataError(
            f"by its name, {name} holds {what}, and no grid of steps; save the spikes as one structured array "
            "with the fields t and x, or rename it if it is a grid"
        )
