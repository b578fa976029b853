"""This module tells spikes from signals, such as voltages, by what an observable is called. No value is looked at."""

import re
from typing import Literal

ObservableKind = Literal["spikes", "signal", "unknown"]
"""Spikes are counted, and a signal is averaged by time. "unknown" says that not even the name tells which it is."""

_SPIKES = re.compile(r"spikes?|spks?|spike(train|count)s?|raster")
_SIGNAL = re.compile(
    r"vm|v?mem|[iv]?syn|membranes?|volt(age)?s?|potentials?|curr?|currents?|conductances?|lfp|traces?|signals?|rates?"
)
_CONDUCTANCE = re.compile(r"g_?(ex|exc|in|inh|ampa|nmda|gaba)")
_SINGLE_LETTERS = ("v", "u", "i")


def kind_by_name(name: object) -> ObservableKind | None:
    """Judge by the words of a name such as `out_spikes` or `V_m`. A name with words of both kinds says nothing."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", str(name)).lower()
    words = re.findall(r"[^\W\d_]+", spaced)
    is_spikes = any(_SPIKES.fullmatch(word) for word in words)
    # A lone letter is often an index, as in `spikes_i`, so it counts only in front and where nothing else does.
    is_signal = any(_SIGNAL.fullmatch(word) for word in words if word not in _SINGLE_LETTERS)
    is_signal = is_signal or bool(_CONDUCTANCE.fullmatch("_".join(words[:2])))
    if is_spikes != is_signal:
        return "spikes" if is_spikes else "signal"
    return "signal" if words and words[0] in _SINGLE_LETTERS and not is_spikes else None
