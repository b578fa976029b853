"""Saved arrays as a recording: a lone one, or those of an `.npz` with their times and labels."""

from typing import Any

from nirflow.storage.array import Array, is_numeric
from nirflow.storage.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document
from nirflow.storage.errors import DataError
from nirflow.storage.hints import Hints
from nirflow.storage.npy import axes, tonic
from nirflow.storage.npy.archive import Archive
from nirflow.storage.npy.clocks import Clock, clocks_in
from nirflow.storage.npy.spikes import NODE, name_for, pulses_counted
from nirflow.storage.observables import Grid, Observable
from nirflow.storage.timing.steps import seconds

_NENGO_AXES = {2: ["time", "neuron"], 3: ["sample", "time", "neuron"]}


def read_lone(array: Array, hints: Hints, origin: str) -> Document:
    document = Document("recording", {}, origin=origin)
    if tonic.is_events(array):
        _add_events(document, "", array, hints)
        return document
    if array.dtype.names:
        found = f"the fields {', '.join(array.dtype.names)} in the shape {array.shape}"
        raise DataError(f"it has {found}; events need one axis, and the fields t and x")
    if not array.shape:
        raise DataError("it holds a single value, so it lacks the time axis that activity has")
    hints.need(f"an array of shape {array.shape}", "dt", "axes")
    assert hints.dt
    assert hints.axes is not None
    if (roles := axes.roles(hints.use("axes"), array.ndim)) is None:
        raise axes.mismatch(hints.axes, f"the array has the shape {array.shape}")
    _add_grid(document, "", axes.as_grid(array, roles), hints.dt, hints.t0 or 0.0, hints.dt)
    return document


class Activity:
    """What the arrays of an `.npz` that nirflow did not write have to do with time."""

    def __init__(self, archive: Archive, hints: Hints) -> None:
        self.archive, self.hints, self.arrays = archive, hints, dict(archive.arrays)
        self.clocks = clocks_in(self.arrays, hints.time_unit or 1.0)
        self.dt = None
        if (dt := self.arrays.get("dt")) is not None and dt.size == 1 and dt.dtype.kind == "f":
            self.dt = seconds(dt.read().flat[0]) * (hints.time_unit or 1.0)
        self.roles = {name: roles for name, array in self.arrays.items() if (roles := self._roles(name, array))}

    @property
    def is_recording(self) -> bool:
        if any(map(tonic.is_events, self.arrays.values())):
            return True
        if self.archive.is_numbered and len(self.arrays) > 1:  # saved parameters, unless all have the same steps
            grids = [axes.as_grid(self.arrays[name], roles) for name, roles in self.roles.items()]
            return len(grids) == len(self.arrays) and len({grid.shape[:2] for grid in grids}) == 1
        return bool(self.arrays) and bool(self.roles or self.hints.dt or self.hints.axes)

    def document(self, origin: str) -> Document:
        if self.archive.is_numbered and len(self.arrays) == 1:
            document = read_lone(next(iter(self.arrays.values())), self.hints, origin)
            document.left_out += self.archive.left_out
            return document
        document = Document("recording", {}, origin=origin, left_out=list(self.archive.left_out))
        taken = set(self.roles)
        if self.roles:
            self.hints.use("axes")
        for name, array in self.arrays.items():
            if tonic.is_events(array):
                _add_events(document, name, array, self.hints)
                taken.add(name)
            elif name in self.roles:
                taken |= self._take(document, name, axes.as_grid(array, self.roles[name]))
        if not document.tree:
            self.hints.need("an .npz file", *(() if self.dt or self.clocks else ("dt",)), "axes")
            shapes = ", ".join(f"{name} {array.shape}" for name, array in list(self.arrays.items())[:8])
            raise axes.mismatch(self.hints.axes or (), f"the arrays are {shapes}")
        if self.roles and self.hints.axes is None:
            document.assumed.append("--axes is time,neuron or sample,time,neuron, as in Nengo's probes")
        if taken & {"dt", *self.clocks} and self.hints.use("time_unit") is None:
            document.assumed.append("--time-unit is 1s for the times in the file")
        for name, array in self.arrays.items():
            if name not in taken and not _add_column(document, name, array):
                document.left_out.append(name)
        return document

    def _roles(self, name: str, array: Array) -> list[str] | None:
        if name in self.clocks or (name == "dt" and self.dt is not None) or not is_numeric(array.dtype):
            return None
        fits = array.ndim in _NENGO_AXES and any(
            clock.is_nengo for clock in self._clocks_of(name, array.shape[-2]).values()
        )
        if fits:  # the file's own word, which holds even where --axes is given for the other files of a folder
            return _NENGO_AXES[array.ndim]
        return None if self.hints.axes is None else axes.roles(self.hints.axes, array.ndim)

    def _clocks_of(self, name: str, steps: int) -> dict[str, Clock]:
        """Those with so many steps, and of these the one named after the array, if there is one."""
        fitting = {key: clock for key, clock in self.clocks.items() if clock.steps == steps}
        named = {key: clock for key, clock in fitting.items() if "_" in key and name.endswith(key.partition("_")[2])}
        return named or fitting

    def _take(self, document: Document, name: str, data: Array) -> set[str]:
        """Adds a grid, and gives the names of the arrays that say its times."""
        clocks = self._clocks_of(name, data.shape[1])
        timings = {(clock.dt, clock.t0) for clock in clocks.values()}
        if len(timings) > 1:
            raise DataError(f"{name} has as many steps as each of {', '.join(clocks)}, whose times differ")
        if self.dt is not None and not self.dt > 0:
            raise DataError(f"the file's dt is {self.dt}; expected a positive time")
        if not timings and not self.dt:
            self.hints.need(f"the array {name}", "dt")
        dt, t0 = timings.pop() if timings else (self.dt or self.hints.dt or 0.0, self.hints.t0 or 0.0)
        # A probe that skips steps still has the pulses of the simulator's own step.
        _add_grid(document, name, data, dt, t0, self.dt or min([dt, *(clock.dt for clock in self.clocks.values())]))
        return {*clocks, *(["dt"] if self.dt else [])}


def _add_grid(document: Document, name: str, data: Array, dt: float, t0: float, pulse: float) -> None:
    """`pulse` is the dt for which a spike may have the height 1/dt."""
    if (counts := pulses_counted(data, pulse)) is not None:
        skipped = "" if pulse >= dt / 1.5 else f", and has only one step in {dt / pulse:.0f}"
        document.assumed.append(f"{name or 'the array'} has a spike for each {1 / pulse:g}, which is 1/dt{skipped}")
        data = counts
    _add(document, name or name_for(data), Grid(data, dt, t0))


def _add_events(document: Document, name: str, array: Array, hints: Hints) -> None:
    events, assumed = tonic.read_events(array, hints)
    document.assumed += [f"{name}: {phrase}" if name else phrase for phrase in assumed]
    document.left_out += [f"the field {field}{name and f' of {name}'}" for field in tonic.other_fields(array)]
    _add(document, name or "spikes", events)


def _add(document: Document, name: str, observable: Observable) -> None:
    """`lif/v` is the observable v of the node lif."""
    node, _, own = name.rpartition("/")
    if document.tree.setdefault(node or NODE, {}).setdefault(own, observable) is not observable:
        raise DataError(f"two arrays would both be {node or NODE}/{own}")


def _add_column(document: Document, name: str, array: Array) -> bool:
    """If it has a row for each sample or for each neuron of one node, and only one of these."""
    sizes: dict[tuple[Any, ...], set[int]] = {}
    for node, observables in document.tree.items():
        sizes.setdefault((SAMPLE_COLUMNS,), set()).update(item.n_samples for item in observables.values())
        sizes[NEURON_COLUMNS, node] = {item.n_neurons for item in observables.values()}
    homes = [path for path, rows in sizes.items() if array.ndim == 1 and rows == {array.size}]
    if len(homes) != 1:
        return False
    table = document.extras
    for key in homes[0]:
        table = table.setdefault(key, {})
    table[name] = array
    return True
