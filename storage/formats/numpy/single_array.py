"""One saved array without a name, as a recording: a grid, or tonic's events."""

from nirflow.storage.arrays.base import Array, is_numeric
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.numpy import names, tonic
from nirflow.storage.formats.numpy.archive import Archive
from nirflow.storage.formats.numpy.assembly import Assembly
from nirflow.storage.model import axes
from nirflow.storage.model.document import Document, show_path
from nirflow.storage.model.numpy_notes import NODE
from nirflow.storage.model.observables import Grid
from nirflow.storage.views.spike_counts import pulses_in


def read_lone(archive: Archive, source: Source, origin: str) -> Document:
    ((member, array),) = archive.arrays.items()
    assembly, hints = Assembly(origin, archive.left_out), source.hints
    if tonic.is_events(array):
        assembly.add_events(member, (NODE, "spikes"), array, hints)
        return assembly.finished([member])
    _check_activity(array)
    names.refuse_spike_list(source.location.name.removesuffix(".npy").removesuffix(".npz"), array)
    hints.need(f"an array of shape {array.shape}", "dt", "axes")
    assert hints.dt
    if (roles := axes.roles(given := hints.use("axes"), array.ndim)) is None:
        raise axes.mismatch(given, f"the array has the shape {array.shape}")
    data = axes.as_grid(array, roles)
    pulses = pulses_in(data, hints.dt)
    path = NODE, names.lone_name(data, pulses)
    kind = names.lone_kind(path[1], hints)
    assembly.add_grid(member, path, Grid(data, hints.dt, hints.t0 or 0.0, kind), roles)
    if kind != "unknown":
        assembly.document.declared[show_path(path)] = {"kind": "unknown"}
    if pulses and kind == "spikes":
        assembly.count_pulses(member, pulses, hints.dt)
    return assembly.finished([member])


def _check_activity(array: Array) -> None:
    if array.dtype.names:
        found = f"the fields {', '.join(array.dtype.names)} in the shape {array.shape}"
        raise DataError(f"it has {found}; events need one axis, and the fields t and x")
    if not array.shape:
        raise DataError("it holds a single value, so it lacks the time axis that activity has")
    if not is_numeric(array.dtype):
        raise DataError(f"it holds {array.dtype}; activity has to be numbers")
