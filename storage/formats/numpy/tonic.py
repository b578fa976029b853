"""This module reads tonic's events: one sample as a structured array with the fields t, x and often y and p."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import SLAB, Array, InMemory, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.arrays.transposed import iter_values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.numpy.sensor import Sizes, sensor_of
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.numpy_notes import Note
from nirflow.storage.model.observables import Events
from nirflow.storage.model.time import end_after
from nirflow.storage.model.time_units import as_event_times

_MICROSECOND = 1e-6
FIELDS = ("t", "p", "y", "x")


def is_events(array: Array) -> bool:
    return array.ndim == 1 and {"t", "x"} <= set(array.dtype.names or ())


def other_fields(array: Array) -> dict[str, Array]:
    return {name: _Field(array, name) for name in array.dtype.names or () if name not in FIELDS}


def read_events(array: Array, hints: Hints, assumed: list[str]) -> tuple[Events, Note]:
    """Return the events, whose neurons are (polarity, y, x) as in tonic's frames, and what it takes to undo that."""
    ranges, signed_zeros = _field_ranges(array)
    if hints.time_unit is None:
        assumed.append("--time-unit is 1us, as in tonic")
    unit = hints.use("time_unit") or _MICROSECOND
    extent = {name: int(most) + 1 for name, (_, most) in ranges.items() if name != "t"}
    off, on = map(int, ranges.get("p", (0, 1)))
    if "p" in extent:
        extent["p"] = max(2, extent["p"])
    sizes = sensor_of(extent, off == on, hints, assumed)
    t_max = hints.t_max
    if t_max is None:
        last = end_after(float(Fraction(ranges["t"][1]) * Fraction(repr(unit))), array.dtype["t"])
        t_max = max(last, hints.t0 or 0.0)
        assumed.append(f"--t-max is {t_max} s, just past the last event")
    saved_times = _Field(array, "t")
    time, tick = as_event_times(saved_times, unit)
    events = Events(
        idx=_NeuronIndices(array, sizes),
        time=time,
        offsets=InMemory(np.array([0, array.size])),
        n_neurons=math.prod(sizes.values()),
        t0=hints.t0 or 0.0,
        t_max=t_max,
        time_unit=tick,
        neuron_shape=tuple(sizes.values()),
    )
    saved: dict[str, Array] = {name: _Field(array, name) for name in signed_zeros}
    if tick is None and (unit != 1 or hints.dt):  # neither seconds nor the ticks of --dt give such times back
        saved["t"] = saved_times
    least_polarity = min(off, 0) if "p" in sizes else off
    return events, {"count": array.size, "sizes": sizes, "least_polarity": least_polarity, "unit": unit, "saved": saved}


def _field_ranges(array: Array) -> tuple[dict[str, tuple[Any, Any]], list[str]]:
    """Return the least and the greatest value of each field, and the fields with a -0.0, which no index can hold."""
    found: dict[str, list[Any]] = {name: [] for name in FIELDS if name in (array.dtype.names or ())}
    for name in found:
        if array.dtype[name].kind not in ("iuf" if name == "t" else "biuf"):
            raise DataError(f"the field {name} is {array.dtype[name]}; expected one number for each event")
    has_zero, signed_zeros = False, set()
    for records in iter_values(array):
        for name, seen in found.items():
            values = records[name]
            if values.dtype.kind == "f" and name == "t":
                values = values[np.isfinite(values)]  # validation reports other times
            elif values.dtype.kind == "f":
                if not (np.isfinite(values) & (values == np.floor(values))).all():
                    raise DataError(f"the field {name} holds values that are no whole numbers")
                if np.signbit(values[values == 0]).any():
                    signed_zeros.add(name)
            if values.size:
                number = float if values.dtype.kind == "f" else int
                seen += [number(values.min()), number(values.max())]
        has_zero = has_zero or ("p" in found and not records["p"].all())
    ranges = {name: (min(seen, default=0), max(seen, default=0)) for name, seen in found.items()}
    for name, (least, most) in ranges.items():
        is_signed_polarity = name == "p" and least == -1 and most <= 1 and not has_zero
        if name != "t" and least < 0 and not is_signed_polarity:
            raise DataError(f"the field {name} goes down to {least}; only a polarity of -1 and 1 may be negative")
    return ranges, sorted(signed_zeros)


class _Field(Array):
    def __init__(self, records: Array, name: str) -> None:
        field = records.dtype[name]
        dtype = field.base.newbyteorder("=") if name == "t" else field.base
        super().__init__(records.shape + field.shape, dtype, min_read_bytes=records.min_read_bytes)
        self.records, self.name = records, name

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.records.slabs(region[:1]):
            out[within] = self.records.read(box)[self.name][:, *region[1:]]


class _NeuronIndices(Array):
    def __init__(self, records: Array, sizes: Sizes) -> None:
        dtype = np.int32 if math.prod(sizes.values()) < 2**31 else np.int64
        super().__init__(records.shape, dtype, min_read_bytes=records.min_read_bytes)
        self.records = records
        self.sizes = {name: size for name, size in sizes.items() if name in (records.dtype.names or ())}

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = 0
        for box, within in self.records.slabs(region):
            records = self.records.read(box)
            for name, size in self.sizes.items():
                out[within] *= size
                out[within] += records[name].astype(self.dtype).clip(0)  # a polarity of -1 is the first


class Records(Array):
    """This array joins events into the structured array of their `note`. `columns` has all fields but x, y and p."""

    def __init__(self, idx: Array, columns: dict[str, Array], note: Note, dtype: np.dtype[Any]) -> None:
        largest_read = max(array.min_read_bytes for array in (idx, *columns.values()))
        super().__init__(idx.shape, dtype, min_read_bytes=largest_read + 2 * SLAB)
        self.idx, self.columns = idx, columns
        self.sizes: Sizes = note["sizes"]
        self.least_polarity: int = note["least_polarity"]

    def read_into(self, region: Region, out: Values) -> None:
        names = self.dtype.names or ()
        for box, within in self.slabs(region):
            records, rest = out[within], self.idx.read(box).astype(np.int64)
            if "p" in names and "p" not in self.sizes:
                records["p"] = self.least_polarity
            for name, size in reversed(self.sizes.items()):
                rest, coordinate = np.divmod(rest, size)
                if name in names:
                    records[name] = np.where(coordinate, coordinate, self.least_polarity) if name == "p" else coordinate
            if rest.any():
                raise DataError("some events lie outside the file's sensor, so they were changed since")
            for name, column in self.columns.items():
                records[name] = column[box[0]]
