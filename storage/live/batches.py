"""This module takes a recording's batches, holds each against the first, and hands them on as segments."""

import collections
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values, as_array
from nirflow.storage.arrays.concat import Tile
from nirflow.storage.errors import DataError
from nirflow.storage.limits import KIB
from nirflow.storage.model.document import Document, Path, leaves, show_path
from nirflow.storage.model.hints import agrees
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Events, Grid, Observable, stored_fields
from nirflow.storage.model.padding import unpadded
from nirflow.storage.model.signature import Agreement, mismatch, signature
from nirflow.storage.views.concat import unjoinable_extras

Observed = dict[Path, Grid | Events]
Key = tuple[Path, str]
"""A Key is an observable's path and one of its columns, or the empty path and a label's name."""

_PER_TILE = KIB  # what Python takes to keep one


class BatchBuffer:
    """`append` and `extend` take all of a batch or, if they raise, nothing of it."""

    def __init__(self, dt: float | None, t0: float) -> None:
        self.dt, self.t0 = dt, t0
        self.forms: dict[Path, dict[str, Any]] = {}
        """This has what every batch has in common, which is each observable's fields other than arrays."""
        self.agreements: dict[Path, Agreement] = collections.defaultdict(Agreement)
        self.widths: dict[Path, int] = {}
        """These are the widths of the signals that came as NIR's rows, and so are 0 between their values."""
        self.left_out: dict[str, None] = {}
        """This lists in order what batches have held that the recording does not."""
        self.types: dict[Key, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        """This has each column's dtype, and the axes along which it does not grow."""
        self.first = self.samples = 0
        """The latest batch is the samples from `first` up to `samples`."""
        self.steps: dict[Path, int] = {}
        self.full: dict[Path, int] = {}
        """`steps` counts each grid's steps in the latest batch, and `full` in those before it, if there are any."""
        self.rows: dict[Key, int] = {}
        self.held: dict[Key, list[Tile]] = {}
        self.nbytes = 0

    def append(self, batch: Document, labels: Mapping[str, Any]) -> None:
        self.check_whole()
        observed, count = self._observables(batch)
        steps = {path: item.n_steps for path, item in observed.items() if isinstance(item, Grid)}
        columns = self._copy_columns(observed) | _labels(batch.sample_columns | dict(labels), count)
        forms = {path: _form(item) for path, item in observed.items()}
        if self.forms:
            self._check_fit(observed, ignoring=["steps"])
            _check_forms(forms, self.forms)
            _check_names("labels", _label_names(columns), _label_names(self.types))
            columns = self._cast_to_first(columns)
            _check_steps(steps, self.steps, exactly=len(steps) < len(observed))
        else:
            self._check_options(observed)
            self.forms = forms
            self.types = {key: (values.dtype, values.shape[_growing_axes(key) :]) for key, values in columns.items()}
        self._take_note(batch, observed)
        for path in observed.keys() - steps.keys():  # offsets count from the start of the recording
            offsets = columns[path, "offsets"] + self.rows.get((path, "idx"), 0)
            columns[path, "offsets"] = offsets[1:] if self.samples else offsets
        for key, values in columns.items():
            self._hold(key, self.rows.get(key, 0), 0, values)
        rows = {key: self.rows.get(key, 0) + len(values) for key, values in columns.items()}
        # In one step, because Ctrl-C is followed by a flush.
        vars(self).update(rows=rows, first=self.samples, samples=self.samples + count, full=self.steps, steps=steps)

    def extend(self, batch: Document) -> None:
        observed, count = self._observables(batch)
        grids = {path: item for path, item in observed.items() if isinstance(item, Grid)}
        if len(grids) < len(observed) or len(self.steps) < len(self.forms):
            raise DataError("events are appended in whole samples; extend grids, and give the stage to-events")
        if not self.forms:
            return self.append(batch, {})
        self._check_fit(observed, ignoring=["steps", "start"])
        if count != self.samples - self.first:
            raise DataError(f"these steps are of {count} samples, but the latest batch has {self.samples - self.first}")
        for path, item in leaves(batch.tree):
            dt, t0 = (self.forms[path][name] for name in ("dt", "t0"))
            due = t0 + self.steps[path] * dt
            if isinstance(item, Grid) and not math.isclose(item.t0, due, abs_tol=dt / 16):
                cause = f"{show_path(path)} has the t0 {item.t0:g}, but its next step is at {due:g} s"
                raise DataError(f"{cause}; in Nengo, call clear_probes() after each batch")
        steps = {path: self.steps[path] + grid.n_steps for path, grid in grids.items()}
        _check_steps(steps, self.full, exactly=False)
        columns = self._cast_to_first(self._copy_columns(observed))
        self._take_note(batch, observed)
        self.left_out |= {f"the label {name} of further steps": None for name in batch.sample_columns}
        for key, values in columns.items():
            self._hold(key, self.first, self.steps[key[0]], values)
        self.steps = steps

    def check_whole(self) -> None:
        """Refuse a latest batch that is not as long as those before it."""
        _check_steps(self.steps, self.full, exactly=True)

    def segment(self) -> Document:
        """Return what is held, with enough about the whole that the last segment describes the recording."""
        tiles = [[key, [list(tile) for tile in _merge_tiles(held)]] for key, held in self.held.items()]
        forms = {path: form | {"kind": self.agreements[path].kind} for path, form in self.forms.items()}
        for path, width in self.widths.items():
            forms[path]["width"] = width
        state = {"forms": forms, "rows": self.rows, "first": self.first, "steps": self.steps, "full": self.full}
        state["left_out"] = list(self.left_out)
        return Document("tensors", {"tiles": tiles, "state": state})

    def release(self) -> None:
        self.held, self.nbytes = {}, 0

    def _check_fit(self, observed: Observed, ignoring: list[str]) -> None:
        _check_names("observables", set(map(show_path, observed)), set(map(show_path, self.forms)))
        for path, item in observed.items():
            agreed = self.agreements[path]
            if wrong := mismatch(signature(item), agreed.known, ignoring) or agreed.other_gaps(item):
                what = "neuron shape" if wrong.what == "neurons" else wrong.what
                raise DataError(f"{show_path(path)} has the {what} {wrong.found}, but had {wrong.expected} before")

    def _check_options(self, observed: Observed) -> None:
        """Refuse a dt or a t0 that the first batch contradicts throughout."""
        for name, given in (("dt", self.dt), ("t0", self.t0)):
            stated = [value for item in observed.values() if (value := getattr(item, name)) is not None]
            if given and stated and not any(agrees(given, value) for value in stated):
                raise DataError(f"record was given the {name} {given:g} s, but this batch has {stated[0]:g} s")

    def _take_note(self, batch: Document, observed: Observed) -> None:
        for path, item in observed.items():
            self.agreements[path].add(item)
            if isinstance(item, Events) and item.width is not None and not self.agreements[path].are_spikes:
                self.widths[path] = max(item.width, self.widths.get(path, 0))
        by_neuron = [f"the neuron columns of {node}" for node in batch.neuron_columns]
        self.left_out |= dict.fromkeys([*batch.left_out, *by_neuron, *unjoinable_extras(batch)])

    def _hold(self, key: Key, row: int, step: int, values: Values) -> None:
        if len(values) or key not in self.rows:
            self.held.setdefault(key, []).append(Tile(row, step, InMemory(values)))
            self.nbytes += values.nbytes + _PER_TILE

    def _observables(self, batch: Document) -> tuple[Observed, int]:
        """Return a batch's observables by path, and its number of samples."""
        observed: Observed = {}
        for path, item in _batch_leaves(batch.tree, ()):
            if isinstance(item, Array):
                if self.dt is None:
                    raise DataError(f"{show_path(path)} is a bare array; give record a dt, or make it a nirflow.Grid")
                try:
                    item = Grid(item, self.dt, self.t0)
                except DataError as error:
                    raise DataError(f"{show_path(path)}: {error.cause}") from None
            if item.kind is None and (kind := kind_by_name(path[-1])):
                item = replace(item, kind=kind)
            observed[path] = unpadded(item)
        counts = {show_path(path): item.n_samples for path, item in observed.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise DataError(f"a batch needs observables with one number of samples, at least 1; found {counts}")
        return observed, max(counts.values())

    def _copy_columns(self, observed: Observed) -> dict[Key, Values]:
        """Return copies of the columns, because a simulator may use its arrays again."""
        return {
            (path, name): item.starts if isinstance(item, Events) and name == "offsets" else column.read()
            for path, item in observed.items()
            for name, column in item.columns.items()
        }

    def _cast_to_first(self, columns: dict[Key, Values]) -> dict[Key, Values]:
        """Return the columns in the dtypes of the first batch, and refuse any that does not fit."""
        fitted = {}
        for key, values in columns.items():
            (dtype, shape), name = self.types[key], show_path(key[0]) or f"the label {key[1]}"
            if (found := values.shape[_growing_axes(key) :]) != shape:
                raise DataError(f"{name} has the shape {found} for each step or sample, but had {shape} before")
            if values.size and (not np.can_cast(values.dtype, dtype) or dtype.hasobject != values.dtype.hasobject):
                raise DataError(f"{name} is {values.dtype}, which does not fit the {dtype} that it was before")
            fitted[key] = values.astype(dtype, copy=False)
            is_rounded = values.dtype.kind in "iu" and dtype.kind in "fc" and values.size
            if is_rounded and max(int(values.max()), -int(values.min())) > 2**53:  # which NumPy calls a safe cast
                raise DataError(f"{name} has integers that the {dtype} which it was before would round")
        return fitted


def _merge_tiles(tiles: list[Tile]) -> list[Tile]:
    """Join tiles, given in the order of their arrival, into a few large ones: along time, and then along the rows."""
    batches = [_join_tiles(list(same), 1) for _, same in itertools.groupby(tiles, lambda tile: tile.row)]
    alike = itertools.groupby(batches, lambda tile: (tile.step, tile.values.shape[1:]))
    return [_join_tiles(list(same), 0) for _, same in alike]


def _join_tiles(tiles: list[Tile], axis: int) -> Tile:
    if len(tiles) == 1:
        return tiles[0]
    values = np.concatenate([tile.values.read() for tile in tiles], axis, dtype=tiles[0].values.dtype)
    return tiles[0]._replace(values=InMemory(values))


def _batch_leaves(tree: dict[Any, Any], path: Path) -> list[tuple[Path, Any]]:
    found = []
    for name, item in tree.items():
        if isinstance(item, dict):
            found += _batch_leaves(item, (*path, name))
        elif path and isinstance(item, Array | Observable):
            found.append(((*path, name), item))
        else:
            expected = "arrays, grids or events under their node, as in {'lif': {'spikes': array}}"
            raise DataError(f"{show_path((*path, name))} is out of place; expected {expected}")
    return found


def _labels(labels: Mapping[str, Any], count: int) -> dict[Key, Values]:
    columns = {name: as_array(given, f"the label {name}").read() for name, given in labels.items()}
    for name, values in columns.items():
        if values.shape[:1] != (count,):
            expected = f"a row for each of {count} samples"
            raise DataError(f"the label {name} has the shape {values.shape}; expected {expected}")
        if values.dtype.kind in "US":  # text of a fixed width would be as wide as the first batch happens to need
            columns[name] = values.astype(object)
    return {((), name): values for name, values in columns.items()}


def _label_names(keys: Iterable[Key]) -> set[str]:
    return {name for path, name in keys if not path}


def _growing_axes(key: Key) -> int:
    """Return how many leading axes of this column grow."""
    return 2 if key[0] and key[1] == "data" else 1


def _form(item: Grid | Events) -> dict[str, Any]:
    """Return the fields that all batches must share. How rows were padded varies, and says nothing of the events."""
    own = (*item.columns, "width", "fills", "kind")
    fields = {name: value for name, value in stored_fields(item).items() if name not in own}
    return fields | {"t0": item.t0, "columns": list(item.columns)}


def _check_names(what: str, found: set[str], expected: set[str]) -> None:
    if found != expected:
        raise DataError(f"this batch has the {what} {sorted(found)}, but the first had {sorted(expected)}")


def _check_forms(found: dict[Path, dict[str, Any]], expected: dict[Path, dict[str, Any]]) -> None:
    """Refuse another end or clock than the first batch's. A recording has one of each, which signatures do not ask."""
    for path, form in found.items():
        for name in form | expected[path]:
            if (now := form.get(name)) != (before := expected[path].get(name)):
                raise DataError(f"{show_path(path)} has the {name} {now}, but had {before} before")


def _check_steps(steps: dict[Path, int], full: dict[Path, int], exactly: bool) -> None:
    for path, most in full.items():
        if steps[path] > most or (exactly and steps[path] < most):
            found = f"{show_path(path)} has {steps[path]} steps in the latest batch"
            raise DataError(f"{found}, but {most} in those before")
