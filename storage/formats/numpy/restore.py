"""This module gives back the arrays that a recording was read from, by the notes in its extras."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Flattened, Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.numpy import tonic
from nirflow.storage.formats.tensors.sets import CastBySlab
from nirflow.storage.model import axes
from nirflow.storage.model.document import EXTRAS, ORDER, Document, Path, show_path
from nirflow.storage.model.numpy_notes import KEY, Note, notes_of, without_numpy_notes
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.time_units import in_seconds
from nirflow.storage.store.tree_json import PlacedArray
from nirflow.storage.views.spike_counts import PulseCounts, PulseHeights


def restore_lone(document: Document) -> PlacedArray:
    """Return the array of an `.npy` file. In a store without notes, the provenance has the axes of the one grid."""
    if notes_of(document) is not None:
        members = restore_members(document)
        if [placed.key for placed in members] != [""]:
            _refuse("its record is of several arrays")
        return members[0]
    given = document.provenance.hints.get("axes")
    leaves = list(document.leaves())
    path, grid = leaves[0] if len(leaves) == 1 else ((), None)
    if not given or not isinstance(grid, Grid) or any(found.code == "assumed" for found in document.findings):
        _refuse("it has no record of how the array was saved")
    if (array := axes.as_saved(grid.data, given)) is None:
        _refuse(f"the shape {grid.data.shape} no longer fits the axes {','.join(given)}")
    return PlacedArray("", path, array)


def restore_members(document: Document) -> list[PlacedArray]:
    """Return the saved arrays, and refuse a document that has lost, gained or reshaped anything since."""
    if not (notes := notes_of(document)):
        _refuse("it has no record of how the arrays were saved")
    leaves = dict(without_numpy_notes(document).leaves())
    try:
        members = [_restore_member(name, note, leaves) for name, note in notes.items()]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        _refuse(f"its record of how the arrays were saved is not valid ({error!r})")
    if leaves:
        _refuse(f"the file had no {show_path(next(iter(leaves)))}")
    return members


def _refuse(cause: str) -> NoReturn:
    raise DataError(f"this cannot go back to its NumPy file: {cause}; `--to npz` writes an .npz in nirflow's layout")


def _restore_member(name: str, note: Note, leaves: dict[Path, Any]) -> PlacedArray:
    """Return one member, and take what it is made of out of `leaves`."""
    if note["form"] == "times":
        return PlacedArray(name, (EXTRAS, ORDER, KEY, name), note["saved"])
    path = note["path"]
    if note["form"] == "array":
        array = _take(leaves, path, Array)
        _expect(path, "shape", array.shape, note["shape"])
        return PlacedArray(name, path, array)
    dtype = np.lib.format.descr_to_dtype(note["dtype"])
    if dtype.hasobject:
        raise ValueError("it names Python objects")
    if note["form"] == "grid":
        return PlacedArray(name, path, _restore_grid(_take(leaves, path, Grid), note, dtype))
    others = [field for field in dtype.names or () if field not in tonic.FIELDS]
    columns = {field: _take(leaves, (*note["others"], field), Array) for field in others}
    return PlacedArray(name, path, _restore_records(_take(leaves, path, Events), columns, note, dtype))


def _take(leaves: dict[Path, Any], path: Path, form: type) -> Any:
    if path not in leaves:
        _refuse(f"{show_path(path)} is gone")
    if not isinstance(leaves[path], form):
        _refuse(f"{show_path(path)} is no longer {'a grid' if form is Grid else 'in the form that it had'}")
    return leaves.pop(path)


def _expect(path: Path, what: str, found: Any, recorded: Any) -> None:
    if found != recorded:
        _refuse(f"{show_path(path)} has the {what} {found}, where the file had {recorded}")


def _restore_grid(grid: Grid, note: Note, dtype: np.dtype[Any]) -> Array:
    path, data = note["path"], grid.data
    if len(note["shape"]) == 3 < data.ndim:  # --sensor gave its neurons a shape
        data = Flattened(data)
    for what, found in (("shape", data.shape), ("dt", grid.dt), ("t0", grid.t0)):
        _expect(path, what, found, note[what])
    if "heights" in note:
        data = PulseHeights(data, note["heights"], dtype)
    elif "saved" in note:
        _check_values(path, data, PulseCounts(note["saved"], note["height"], data.dtype), np.array_equal)
        data = note["saved"]
    _expect(path, "dtype", data.dtype.name, dtype.name)
    array = axes.as_saved(data if data.dtype == dtype else CastBySlab(data, dtype), note["axes"].split(","))
    if array is None:
        raise ValueError("its axes do not fit its shape")
    return array


def _restore_records(events: Events, columns: dict[str, Array], note: Note, dtype: np.dtype[Any]) -> Array:
    path, unit = note["path"], note["unit"]
    _expect(path, "number of samples", events.n_samples, 1)
    _expect(path, "number of events", events.idx.size, note["count"])
    _expect(path, "number of neurons", events.n_neurons, np.prod(list(note["sizes"].values())))
    if events.value is not None:
        _refuse(f"{show_path(path)} has gained values")

    def are_same_times(found: Values, saved: Values) -> bool:
        if events.time_unit is None:
            return np.array_equal(found, in_seconds(saved, unit), equal_nan=True)
        return np.array_equal(found, np.rint(in_seconds(saved, unit).astype(np.float64) / events.time_unit))

    if "t" in note["saved"]:
        _check_values(path, events.time, note["saved"]["t"], are_same_times)
    else:
        _expect(path, "type of times", events.time.dtype.name, dtype["t"].name)
        _expect(path, "unit of time", events.time_unit or 1.0, unit)
    return tonic.Records(events.idx, {"t": events.time} | note["saved"] | columns, note, dtype)


def _check_values(path: Path, found: Array, saved: Array, are_same: Callable[[Values, Values], bool]) -> None:
    """Refuse values that no longer follow from a note's own copy, which could then not stand for them."""
    _expect(path, "shape", found.shape, saved.shape)
    for region, _ in saved.slabs(regions.whole(saved.shape)):
        if not are_same(found.read(region), saved.read(region)):
            _refuse(f"the values of {show_path(path)} have changed")
