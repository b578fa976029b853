"""This module puts saved arrays into a recording, and notes for each what it takes to give it back."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError
from nirflow.storage.formats.numpy import tonic
from nirflow.storage.model.document import EXTRAS, ORDER, Document, Path, show_path
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.numpy_notes import KEY, NODE, Note
from nirflow.storage.model.observables import Grid, Observable
from nirflow.storage.views.spike_counts import Pulses


def path_of(name: str) -> Path:
    """Return an array's path in the recording: `lif/v` becomes the observable v of the node lif."""
    node, _, observable_name = name.rpartition("/")
    return node or NODE, observable_name


class RecordingBuilder:
    def __init__(self, origin: str, left_out: Iterable[str]) -> None:
        self.document = Document("recording", {}, origin=origin, left_out=list(left_out))
        self.notes: dict[str, Note] = {}

    def finish(self, members: Iterable[str]) -> Document:
        self.document.extras[ORDER] = {KEY: {member: self.notes[member] for member in members}}
        return self.document

    def add_grid(self, member: str, path: Path, grid: Grid, roles: Sequence[str]) -> None:
        """Add a grid of the saved values, whose axes had these `roles`."""
        self._put_in_tree(path, grid)
        self.notes[member] = {"form": "grid", "path": path, "dtype": _dtype_descr(grid.data), "axes": ",".join(roles)}
        self.notes[member] |= {"shape": grid.data.shape, "dt": grid.dt, "t0": grid.t0}

    def count_pulses(self, member: str, pulses: Pulses, step: float) -> None:
        """Make counts of a grid that was added, whose spikes have the height 1/`step`."""
        note = self.notes[member]
        node, name = note["path"]
        grid: Grid = self.document.tree[node][name]
        self.document.tree[node][name] = Grid(pulses.counts, grid.dt, grid.t0, grid.kind)
        note |= {"heights": pulses.heights} if pulses.heights else {"height": 1 / step, "saved": grid.data}
        skipped = "" if step >= grid.dt / 1.5 else f", and has only one step in {grid.dt / step:.0f}"
        self.document.assumed.append(
            f"{member or 'the array'} has a spike for each {1 / step:g}, which is 1/dt{skipped}"
        )

    def add_events(self, member: str, path: Path, array: Array, hints: Hints) -> None:
        assumed: list[str] = []
        events, note = tonic.read_events(array, hints, assumed)
        self.document.assumed += [f"{member}: {phrase}" if member else phrase for phrase in assumed]
        self._put_in_tree(path, events)
        self.notes[member] = {"form": "events", "path": path, "dtype": _dtype_descr(array)} | note
        if others := tonic.other_fields(array):
            self.notes[member]["others"] = self._put_in_extras((KEY, member or path[-1]), others)

    def add_array(self, member: str, array: Array, table: Path = (KEY,)) -> None:
        """Keep an array as it is, in a `table` of the extras."""
        path = self._put_in_extras((*table, member), array)
        self.notes[member] = {"form": "array", "path": path, "shape": array.shape}

    def add_times(self, member: str, array: Array) -> None:
        """Keep times that the grids' dt and t0 already say, and which are therefore no content."""
        self.notes[member] = {"form": "times", "saved": array}

    def _put_in_extras(self, path: Path, value: Any) -> Path:
        table = self.document.extras
        for key in path[:-1]:
            table = table.setdefault(key, {})
        table[path[-1]] = value
        return EXTRAS, *path

    def _put_in_tree(self, path: Path, observable: Observable) -> None:
        node, name = path
        if self.document.tree.setdefault(node, {}).setdefault(name, observable) is not observable:
            raise DataError(f"two arrays would both be {show_path(path)}")


def _dtype_descr(array: Array) -> Any:
    return np.lib.format.dtype_to_descr(array.dtype)
