"""This module reads an NWB file's units table, or the spike trains that the Allen Institute wrote for NWB 1."""

import re
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.arrays.concat import Concatenated
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.hdf5.layout import Hdf5Contents
from nirflow.storage.formats.hdf5.omitted import list_untaken
from nirflow.storage.formats.hdf5.read import read_tree
from nirflow.storage.formats.spikes import columns
from nirflow.storage.model.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document
from nirflow.storage.model.hints import Hints

_TIMES, _ENDS = "/units/spike_times", "/units/spike_times_index"
_LAYOUT_ATTRIBUTES = ("namespace", "neurodata_type", "nwb_version", "object_id", "colnames", "target", ".specloc")
_MOST_UNITS = 2_000_000


class Nwb(Format):
    name = "nwb"
    suffixes = (".nwb",)

    def recognises(self, source: Source) -> bool:
        file = read_tree(source)
        return file is not None and bool(file.is_nwb or _has_table(file) or _find_trials(file))

    def read(self, source: Source) -> Document:
        file = read_tree(source)
        assert file is not None
        if isinstance(file.root.get("units"), dict):
            return _read_table(file, source.hints)
        if trials := _find_trials(file):
            return _read_trials(file, trials, source.hints)
        raise DataError("this NWB file has no units table (/units), so it has no spike times to take")


def _has_table(file: Hdf5Contents) -> bool:
    units = file.root.get("units")
    is_nir = "node" in file.root or "__type__" in file.attributes.get("/", {})
    return isinstance(units, dict) and "spike_times" in units and "spike_times_index" in units and not is_nir


def _read_table(file: Hdf5Contents, hints: Hints) -> Document:
    """Read the units table, in which each row is a neuron."""
    time, index = columns.find_column(file, _TIMES, "iuf"), columns.find_column(file, _ENDS, "iu")
    limits.check(index.size, _MOST_UNITS, "rows in the units table")
    ends = index.read().astype(np.int64)
    if (np.diff(ends, prepend=0) < 0).any() or ends.min(initial=0) < 0 or ends.max(initial=0) != time.size:
        raise DataError(f"{_ENDS} must rise to the number of spikes, {time.size:,}; it ends with {ends[-3:].tolist()}")
    unit = columns.unit_of(file, _TIMES, 1.0, hints)
    train = columns.SpikeTrain(columns.NeuronOfSpike(ends, np.arange(len(ends))), time, unit, neurons=len(ends))
    document = columns.to_recording({columns.NODE: train}, hints, Nwb.name)
    table = file.root["units"]
    neuron_columns, taken = {}, [_TIMES, _ENDS]
    for name in sorted(table, key=lambda name: name != "id"):
        is_index = name.endswith("_index") and name.removesuffix("_index") in table
        if name != "spike_times" and not is_index and _is_per_unit(table, name, len(ends)):
            neuron_columns[name] = table[name]
            taken += [f"/units/{name}", f"/units/{name}_index"]
    if "id" in table and "id" not in neuron_columns:
        raise DataError(f"/units/id does not have one entry for each of the {len(ends):,} rows of {_ENDS}")
    document.extras = {NEURON_COLUMNS: {columns.NODE: neuron_columns}} if neuron_columns else {}
    document.left_out = list_untaken(file, taken, _LAYOUT_ATTRIBUTES)
    return document


def _is_per_unit(table: dict[str, Any], name: str, units: int) -> bool:
    """Tell whether a column has one value for each unit. One with an index has lists, which will do if of length 1."""
    item, index = table[name], table.get(f"{name}_index")
    if not isinstance(item, Array) or item.shape[:1] != (units,) or f"{name}_index_index" in table:
        return False
    if index is None:
        return True
    fits = isinstance(index, Array) and index.shape == (units,) and index.dtype.kind in "iu"
    return fits and np.array_equal(index.read(), np.arange(1, units + 1))


def _find_trials(file: Hdf5Contents) -> dict[int, dict[str, Any]]:
    """Return each /processing/trial_N/spike_train by its number, in order. It has a group for each neuron."""
    modules = file.root.get("processing")
    if not isinstance(modules, dict):
        return {}
    found = {}
    for name, module in modules.items():
        is_trial = re.fullmatch(r"trial_(0|[1-9][0-9]{0,8})", name) and isinstance(module, dict)
        if is_trial and isinstance(module.get("spike_train"), dict):
            found[int(name.removeprefix("trial_"))] = module["spike_train"]
    return dict(sorted(found.items()))


def _read_trials(file: Hdf5Contents, trials: dict[int, dict[str, Any]], hints: Hints) -> Document:
    """Read each trial as a sample. A group's name is the index of its neuron."""
    paths, neurons, groups = [], [], [0]
    for number, trial in trials.items():
        if misnamed := [name for name in trial if not re.fullmatch(r"[0-9]{1,18}", name)]:
            raise DataError(f"/processing/trial_{number}/spike_train has {misnamed[0]!r}; expected a neuron's number")
        for name in sorted(trial, key=int):
            paths.append(f"/processing/trial_{number}/spike_train/{name}/data")
            neurons.append(int(name))
        groups.append(len(paths))
    if not paths:
        raise DataError("this NWB file has no units table (/units), and its trials have no spike trains")
    parts = [columns.find_column(file, path, "iuf") for path in paths]
    filled = {path: part for path, part in zip(paths, parts) if part.size} or {paths[0]: parts[0]}
    kinds = {(part.dtype.name, columns.unit_of(file, path, None, hints)) for path, part in filled.items()}
    if len(kinds) > 1:
        raise DataError(f"the spike trains must share one dtype and one unit in seconds, found {sorted(kinds)}")
    ends = np.cumsum([part.size for part in parts])
    idx, time = columns.NeuronOfSpike(ends, np.array(neurons)), Concatenated(list(filled.values()))
    count = max(max(neurons) + 1, hints.neurons or 0)
    train = columns.SpikeTrain(idx, time, kinds.pop()[1], np.append(0, ends)[groups], count)
    document = columns.to_recording({columns.NODE: train}, hints, Nwb.name)
    if not hints.neurons:
        document.assumed.append(f"--neurons is {count}, from the highest index")
    document.extras = {SAMPLE_COLUMNS: {"trial": InMemory(np.array(list(trials)))}}
    document.left_out = list_untaken(file, paths, ("unit", "dimension"))
    return document
