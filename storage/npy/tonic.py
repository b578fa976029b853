"""tonic's events: one sample as a structured array with the fields t, x and often y and p."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from nirflow.storage.array import Array, InMemory, Values
from nirflow.storage.errors import DataError
from nirflow.storage.hints import Hints
from nirflow.storage.npy.views import pieces
from nirflow.storage.observables import Events
from nirflow.storage.regions import Region, Shape
from nirflow.storage.timing.steps import just_past
from nirflow.storage.timing.units import as_event_times

_MICROSECOND = 1e-6
_FIELDS = ("t", "x", "y", "p")


def is_events(array: Array) -> bool:
    return array.ndim == 1 and {"t", "x"} <= set(array.dtype.names or ())


def other_fields(array: Array) -> list[str]:
    return [name for name in array.dtype.names or () if name not in _FIELDS]


def read_events(array: Array, hints: Hints) -> tuple[Events, list[str]]:
    """The events, whose neurons are (polarity, y, x) as in tonic's frames, and what was assumed."""
    ranges, assumed = _ranges(array), list[str]()
    if hints.time_unit is None:
        assumed.append("--time-unit is 1us, as in tonic")
    unit = hints.use("time_unit") or _MICROSECOND
    sizes = _sensor(ranges, hints.neurons, assumed)
    t_max = hints.t_max
    if t_max is None:
        t_max = max(
            just_past(float(Fraction(ranges["t"][1]) * Fraction(repr(unit))), array.dtype["t"]), hints.t0 or 0.0
        )
        assumed.append(f"--t-max is {t_max} s, just past the last event")
    time, tick = as_event_times(_Field(array, "t"), unit)
    events = Events(
        idx=_Neurons(array, sizes),
        time=time,
        offsets=InMemory(np.array([0, array.size])),
        n_neurons=math.prod(sizes.values()),
        t0=hints.t0 or 0.0,
        t_max=t_max,
        time_unit=tick,
        neuron_shape=tuple(sizes.values()),
    )
    return events, assumed


def _ranges(array: Array) -> dict[str, tuple[Any, Any]]:
    """The least and the greatest value of each field."""
    found: dict[str, list[Any]] = {name: [] for name in _FIELDS if name in (array.dtype.names or ())}
    for name in found:
        if array.dtype[name].kind not in ("iuf" if name == "t" else "biuf"):
            raise DataError(f"the field {name} is {array.dtype[name]}; expected one number for each event")
    has_zero = False
    for piece in pieces(array):
        for name, seen in found.items():
            values = piece[name]
            if values.dtype.kind == "f":
                if name != "t" and not (np.isfinite(values) & (values == np.floor(values))).all():
                    raise DataError(f"the field {name} holds values that are no whole numbers")
                values = values[np.isfinite(values)]  # validation reports such times
            seen += [values.min().item(), values.max().item()] if values.size else []
        has_zero = has_zero or ("p" in found and not piece["p"].all())
    ranges = {name: (min(seen, default=0), max(seen, default=0)) for name, seen in found.items()}
    if "p" in ranges and ranges["p"][0] == -1 and ranges["p"][1] <= 1 and not has_zero:
        ranges["p"] = (0, 1)
    for name, (least, _) in ranges.items():
        if name != "t" and least < 0:
            raise DataError(f"the field {name} goes down to {least}; only a polarity of -1 and 1 may be negative")
    return ranges


def _sensor(ranges: dict[str, tuple[Any, Any]], neurons: int | None, assumed: list[str]) -> dict[str, int]:
    """The length of each neuron axis, by its field."""
    sizes: dict[str, int] = {name: int(ranges[name][1]) + 1 for name in ("p", "y", "x") if name in ranges}
    if "p" in sizes and "y" not in sizes and ranges["p"] in ((0, 0), (1, 1)):  # as in tonic's audio datasets
        assumed.append(f"p is {ranges['p'][0]:.0f} throughout, so it is no axis")
        del sizes["p"]
    elif "p" in sizes:
        sizes["p"] = max(2, sizes["p"])
    least = math.prod(sizes.values())
    if least >= 2**62:
        raise DataError(f"the events span {_shown(sizes)}, which is too many neurons to number")
    if neurons is None:
        assumed.append(f"--neurons is {least}, the extent of the events: {_shown(sizes)}")
    elif neurons != least:
        pixels = neurons // sizes.get("p", 1)
        given = sizes | (dict.fromkeys("yx", math.isqrt(pixels)) if "y" in sizes else {"x": pixels})
        if math.prod(given.values()) != neurons or any(given[name] < size for name, size in sizes.items()):
            sensor = "a square sensor" if "y" in sizes else "a sensor"
            raise DataError(f"--neurons {neurons} is not the size of {sensor} that holds {_shown(sizes)}")
        sizes = given
    return sizes


def _shown(sizes: dict[str, int]) -> str:
    shape: Shape = tuple(sizes.values())
    return f"({', '.join(sizes)}) = {shape}" if len(sizes) > 1 else f"{shape[0]} in x"


class _Field(Array):
    def __init__(self, records: Array, name: str) -> None:
        super().__init__(records.shape, records.dtype[name].newbyteorder("="), atom=records.atom)
        self.records, self.name = records, name

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.records.slabs(region):
            out[within] = self.records.read(box)[self.name]


class _Neurons(Array):
    def __init__(self, records: Array, sizes: dict[str, int]) -> None:
        dtype = np.int32 if math.prod(sizes.values()) < 2**31 else np.int64
        super().__init__(records.shape, dtype, atom=records.atom)
        self.records, self.sizes = records, sizes

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = 0
        for box, within in self.records.slabs(region):
            records = self.records.read(box)
            for name, size in self.sizes.items():
                out[within] *= size
                out[within] += records[name].astype(self.dtype).clip(0)  # a polarity of -1 is the first
