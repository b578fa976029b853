"""This module makes events of the spike columns in an HDF5 file, and infers the extent that it does not state."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.arrays.transposed import iter_values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.hdf5.layout import Hdf5Contents
from nirflow.storage.formats.hdf5.read import read_text
from nirflow.storage.model.document import Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.observables import Events
from nirflow.storage.model.time import end_after, sortable
from nirflow.storage.model.time_units import as_event_times, unit_named

NODE = "neurons"
"""The node has this name if the file names none."""

_MOST_NEURONS = 2**62


@dataclass(frozen=True)
class SpikeTrain:
    """A SpikeTrain holds one node's spikes as its file has them. Without `starts` they are one sample."""

    idx: Array
    time: Array
    unit: float = 1.0
    starts: NDArray[np.int64] | None = None
    neurons: int | None = None


def to_recording(trains: Mapping[str, SpikeTrain], hints: Hints, origin: str) -> Document:
    """Make a recording whose nodes have one duration. This reads the columns once, unless the options spare that."""
    timed = {node: as_event_times(train.time, train.unit) for node, train in trains.items()}
    t0, t_max = hints.t0 or 0.0, hints.t_max
    assumed = ["--t0 is 0 s"] if hints.t0 is None else []
    if t_max is None:
        t_max = max([t0, *(end_after(_last_time(time, tick), time.dtype) for time, tick in timed.values())])
        assumed.append(f"--t-max is {t_max} s, just past the last spike")
    tree = {}
    for node, train in trains.items():
        neurons = train.neurons
        if neurons is None:
            neurons = _count_neurons(train.idx, hints.neurons, node)
            if not hints.neurons:
                whose = f" for {node}" if len(trains) > 1 else ""
                assumed.append(f"--neurons is {neurons}{whose}, from the highest index")
        offsets = InMemory(np.array([0, train.idx.size]) if train.starts is None else train.starts)
        time, tick = timed[node]
        events = Events(
            idx=train.idx, time=time, offsets=offsets, n_neurons=neurons, t_max=t_max, t0=t0, time_unit=tick
        )
        tree[node] = {"spikes": events}
    return Document("recording", tree, origin=origin, assumed=assumed)


def find_column(file: Hdf5Contents, path: str, kinds: str) -> Array:
    """Return the flat dataset at `path`, which must hold integers if `kinds` is "iu", and real numbers if "iuf"."""
    item: Any = file.root
    for name in path.split("/")[1:]:
        item = item.get(name) if isinstance(item, dict) else None
    if item is None:
        raise DataError(f"{path} is {dict(file.unreadable).get(path, 'missing')}, so the spikes cannot be read")
    if not isinstance(item, Array) or item.ndim != 1 or (item.size and item.dtype.kind not in kinds):
        found = f"{item.dtype} of shape {item.shape}" if isinstance(item, Array) else "no array"
        raise DataError(f"{path} must be a list of {'numbers' if 'f' in kinds else 'integers'}, found {found}")
    return item if item.dtype.kind in kinds else InMemory(np.empty(0, np.int64))


def unit_of(file: Hdf5Contents, path: str, usual: float | None, hints: Hints) -> float:
    """Return the seconds in the unit of a dataset's times: as it states, or else --time-unit, or else `usual`."""
    attributes = file.attributes.get(path, {})
    name = read_text(attributes.get("units")) or read_text(attributes.get("unit")) or ""
    unit = hints.use("time_unit", unit_named(name)) or (None if name else usual)
    if unit is None:
        hints.need(f"{path}, whose unit is {name!r}," if name else path, "time_unit")
    return cast("float", unit)


class NeuronOfSpike(Array):
    """This array has each spike's neuron, where the spikes `ends[i - 1]:ends[i]` are those of `neurons[i]`."""

    def __init__(self, ends: NDArray[np.int64], neurons: NDArray[np.int64]) -> None:
        self.starts = np.append(0, ends)
        self.neurons = neurons.astype(np.promote_types(np.min_scalar_type(-int(neurons.max(initial=0)) - 1), np.int16))
        super().__init__((int(self.starts[-1]),), self.neurons.dtype, (2**14,))

    def read_into(self, region: Region, out: Values) -> None:
        for (span,), within in self.slabs(region):
            out[within] = self.neurons.repeat(np.diff(self.starts.clip(span.start, span.stop)))


def _summarise_slabs(array: Array, summary: Callable[[Values], Any]) -> list[Any]:
    limits.check(array.min_read_bytes, 256 * limits.MIB, "bytes in one chunk of spikes")
    return list(map(summary, iter_values(array)))


def _last_time(time: Array, tick: float | None) -> float:
    """Return the greatest finite time, in seconds. Validation reports the others."""

    def greatest(times: Values) -> float:
        top = times[sortable(times).argmax()]
        return float(top if np.isfinite(top) else times.max(initial=-np.inf, where=np.isfinite(times)))

    last = max(_summarise_slabs(time, greatest), default=-math.inf)
    return float(Fraction(last) * Fraction(repr(tick))) if tick and time.size else last


def _count_neurons(idx: Array, given: int | None, node: str) -> int:
    if given and idx.dtype.kind == "u" and given > np.iinfo(idx.dtype).max:
        return given
    ranges = _summarise_slabs(idx, lambda values: (int(values.min()), int(values.max())))
    least, most = min((low for low, _ in ranges), default=0), max((high for _, high in ranges), default=-1)
    # Among events, -1 and the highest value of an unsigned type would pass for padding.
    if least < 0 or most >= (given or _MOST_NEURONS):
        reason = "which no neuron can have" if least < 0 or not given else f"but --neurons is {given}"
        raise DataError(f"a spike of {node} has the index {least if least < 0 else most}, {reason}")
    return given or most + 1
