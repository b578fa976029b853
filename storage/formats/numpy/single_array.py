"""This module reads one saved array without a name as a recording: a grid, or tonic's events."""

import re

import numpy as np

from nirflow.storage.arrays.base import Array, is_numeric
from nirflow.storage.arrays.transposed import iter_values
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.numpy import tonic
from nirflow.storage.formats.numpy.builder import RecordingBuilder
from nirflow.storage.formats.numpy.listing import Inventory
from nirflow.storage.model import axes
from nirflow.storage.model.document import Document, show_path
from nirflow.storage.model.hints import Hints, path_matches
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.numpy_notes import NODE
from nirflow.storage.model.observables import Grid
from nirflow.storage.views.spike_counts import Pulses, pulses_in

_LONE_NAMES = ("spikes", "values")
_SPIKE = r"(?:spike|spk)s?[\W_]?"
_SPIKE_TIMES = re.compile(rf"{_SPIKE}(?:times|timestamps?|samples|time$|time_[mun]?s(?![a-z]))")
_SPIKE_NEURONS = re.compile(rf"{_SPIKE}(?:clusters|templates|ids|idx|indices|senders)(?![a-z])")


def read_lone(archive: Inventory, source: Source, origin: str) -> Document:
    ((member, array),) = archive.arrays.items()
    builder, hints = RecordingBuilder(origin, archive.others), source.hints
    if tonic.is_events(array):
        builder.add_events(member, (NODE, "spikes"), array, hints)
        return builder.finish([member])
    _check_activity(array)
    refuse_spike_list(source.location.name.removesuffix(".npy").removesuffix(".npz"), array)
    hints.need(f"an array of shape {array.shape}", "dt", "axes")
    assert hints.dt
    given = hints.use("axes")
    if (roles := axes.roles(given, array.ndim)) is None:
        raise axes.mismatch(given, f"the array has the shape {array.shape}")
    data = axes.as_grid(array, roles)
    pulses = pulses_in(data, hints.dt)
    path = NODE, _lone_name(data, pulses)
    kind = _lone_kind(path[1], hints)
    builder.add_grid(member, path, Grid(data, hints.dt, hints.t0 or 0.0, kind), roles)
    if kind != "unknown":
        builder.document.declared[show_path(path)] = {"kind": "unknown"}
    if pulses and kind == "spikes":
        builder.count_pulses(member, pulses, hints.dt)
    return builder.finish([member])


def _check_activity(array: Array) -> None:
    if array.dtype.names:
        found = f"the fields {', '.join(array.dtype.names)} in the shape {array.shape}"
        raise DataError(f"it has {found}; events need one axis, and the fields t and x")
    if not array.shape:
        raise DataError("it holds a single value, so it lacks the time axis that activity has")
    if not is_numeric(array.dtype):
        raise DataError(f"it holds {array.dtype}; activity has to be numbers")


def _lone_name(data: Array, pulses: Pulses | None) -> str:
    """Name the array by the first stretch in which anything happens.

    Programs rely on the name, but it says nothing of a kind.
    """
    data = pulses.counts if pulses and pulses.least == 1 else data
    if data.dtype.kind == "b":
        return "spikes"
    for part in iter_values(data):
        if (values := part[part != 0]).size:
            real = values.real.astype(np.float64)
            are_whole = ((values == np.floor(real)) & (real > 0) & (real < 2**32)).all()
            are_small = are_whole and (data.dtype.kind in "iu" or real.max() < 256)
            return "spikes" if are_small and real.sum() <= 4 * values.size + 2**20 else "values"
    return "spikes"


def _lone_kind(name: str, hints: Hints) -> ObservableKind:
    """Return what `--spikes` or `--signal` says by either name, since the user cannot foresee which the array gets."""
    paths = [f"{NODE}/{other}" for other in sorted(_LONE_NAMES, key=lambda other: other != name)]
    kind = hints.kind_of(paths[0]) or hints.kind_of(paths[1])
    if kind is None:
        return "unknown"
    option = "spikes" if kind == "spikes" else "signals"
    if all(any(path_matches(pattern, path) for path in paths) for pattern in getattr(hints, option)):
        hints.use(option)
    return kind


def refuse_spike_list(name: str, array: Array) -> None:
    """Refuse an array with a row for each spike, such as Kilosort's, whose rows would be taken for steps."""
    last_name = name.rpartition("/")[2].lower()
    if array.dtype.kind != "b" and (_SPIKE_TIMES.search(last_name) or _SPIKE_NEURONS.search(last_name)):
        what = "spike times" if _SPIKE_TIMES.search(last_name) else "the neuron of each spike, beside spike times"
        raise DataError(
            f"by its name, {name} holds {what}, and no grid of steps; save the spikes as one structured array "
            "with the fields t and x, or rename it if it is a grid"
        )
