"""This module reads an `.npz` that nirflow did not write as a recording, with its times and labels."""

import re

from nirflow.storage.arrays.base import Array, is_numeric
from nirflow.storage.files.source import Source
from nirflow.storage.formats.numpy import tonic
from nirflow.storage.formats.numpy.builder import RecordingBuilder, path_of
from nirflow.storage.formats.numpy.grid_times import GridTimes
from nirflow.storage.formats.numpy.listing import Inventory
from nirflow.storage.formats.numpy.single_array import read_lone, refuse_spike_list
from nirflow.storage.model import axes
from nirflow.storage.model.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document, Path, show_path
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Grid
from nirflow.storage.views.spike_counts import pulses_in

_NENGO_AXES = {2: ["time", "neuron"], 3: ["sample", "time", "neuron"]}
_LABELS = re.compile(r"(.*[\W_])?(labels?|targets?|class(es)?)", re.IGNORECASE)


class Activity:
    """An Activity works out which of the arrays have a time axis."""

    def __init__(self, archive: Inventory, source: Source) -> None:
        self.archive, self.source, self.hints, self.arrays = archive, source, source.hints, archive.arrays
        self.times = GridTimes(self.arrays, self.hints)
        self.given: dict[str, list[str]] = {}
        self.assumed: dict[str, list[str]] = {}
        """These have the roles of each array's axes: as --axes gives them, and as they are in Nengo's probes."""
        for name, array in self.arrays.items():
            if name not in self.times.names and is_numeric(array.dtype):
                self._find_roles(name, array)
        shapes = [self.arrays[name].shape for name in self.assumed]
        if all(shape.count(shape[-2]) > 1 for shape in shapes):  # no array shows where the file has its time axis
            self.assumed = {}
        self.roles = self.given | self.assumed

    @property
    def is_recording(self) -> bool:
        if any(map(tonic.is_events, self.arrays.values())):
            return True
        if self.archive.is_numbered and len(self.arrays) > 1:  # saved parameters, unless all have the same steps
            grids = [axes.as_grid(self.arrays[name], roles) for name, roles in self.roles.items()]
            return len(grids) == len(self.arrays) and len({grid.shape[:2] for grid in grids}) == 1
        is_asked_for = (self.hints.dt or self.hints.axes) and not self.hints.is_shared
        return bool(self.arrays) and bool(self.roles or is_asked_for)

    def document(self, origin: str) -> Document:
        if self.archive.is_numbered and len(self.arrays) == 1:
            return read_lone(self.archive, self.source, origin)
        builder = RecordingBuilder(origin, self.archive.others)
        for name, array in self.arrays.items():
            if tonic.is_events(array):
                builder.add_events(name, path_of(name), array, self.hints)
            elif name in self.roles:
                self._add_grid(builder, name, array)
        if not builder.document.tree:
            self.hints.need("an .npz file", *(() if self.times.clocks else ("dt",)), "axes")
            shapes = ", ".join(f"{name} {array.shape}" for name, array in list(self.arrays.items())[:8])
            raise axes.mismatch(self.hints.axes or (), f"the arrays are {shapes}")
        if self.given:
            self.hints.use("axes")
        if self.assumed:
            builder.document.assumed.append("--axes is time,neuron or sample,time,neuron, as in Nengo's probes")
        self.times.account_for_unit()
        builder.document.assumed += dict.fromkeys(self.times.assumed)
        self._add_rest(builder)
        return builder.finish(self.arrays)

    def _find_roles(self, name: str, array: Array) -> None:
        """Take --axes before Nengo's order, unless its time axis is not as long as the times that fit that order."""
        given = None if self.hints.axes is None else axes.roles(self.hints.axes, array.ndim)
        is_nengo = array.ndim in _NENGO_AXES and self.times.is_nengo(name, array.shape[-2])
        if given and (not is_nengo or self.times.has_clock(array.shape[given.index("time")])):
            self.given[name] = given
        elif is_nengo:
            self.assumed[name] = _NENGO_AXES[array.ndim]

    def _add_grid(self, builder: RecordingBuilder, name: str, array: Array) -> None:
        refuse_spike_list(name, array)
        data, path = axes.as_grid(array, self.roles[name]), path_of(name)
        dt, t0 = self.times.dt_and_t0(name, data.shape[1])
        builder.add_grid(name, path, Grid(data, dt, t0), self.roles[name])
        if (self.hints.kind_of(show_path(path)) or kind_by_name(path[-1])) == "spikes":
            for step in dict.fromkeys([min(dt, self.times.finest), dt]):
                if pulses := pulses_in(data, step):
                    builder.count_pulses(name, pulses, step)
                    break

    def _add_rest(self, builder: RecordingBuilder) -> None:
        """Make columns of what can only be one, and keep all else as it is."""
        tables = _tables_by_rows(builder.document)
        for name, array in self.arrays.items():
            if name in builder.notes:
                continue
            fitting = tables.get(array.size, []) if array.ndim == 1 and name not in self.times.names else []
            if self.times.is_implied(name):
                builder.add_times(name, array)
            elif _LABELS.fullmatch(name) and fitting[:1] == [(SAMPLE_COLUMNS,)]:
                builder.add_array(name, array, fitting[0])
            elif len(fitting) == 1 and fitting[0]:
                builder.add_array(name, array, fitting[0])
                row = "sample" if fitting[0] == (SAMPLE_COLUMNS,) else f"neuron of {fitting[0][1]}"
                builder.document.assumed.append(f"{name} has a row for each {row}")
            else:
                builder.add_array(name, array)


def _tables_by_rows(document: Document) -> dict[int, list[Path]]:
    """Return the tables of columns that have each number of rows, the samples' first. () means steps or events."""
    sizes: dict[Path, set[int]] = {(SAMPLE_COLUMNS,): set()}
    steps: set[int] = set()
    for node, observables in document.tree.items():
        sizes[SAMPLE_COLUMNS,].update(item.n_samples for item in observables.values())
        sizes[NEURON_COLUMNS, node] = {item.n_neurons for item in observables.values()}
        steps.update(item.n_steps if isinstance(item, Grid) else item.idx.size for item in observables.values())
    tables: dict[int, list[Path]] = {}
    for path, rows in sizes.items():
        if len(rows) == 1:
            tables.setdefault(min(rows), []).append(path)
    for count in steps:
        tables.setdefault(count, []).append(())
    return tables
