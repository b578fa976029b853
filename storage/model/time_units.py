"""This module converts times to seconds for every format, so that a time on the edge of a step stays on it."""

import functools
from fractions import Fraction

import numpy as np

from nirflow.storage.arrays.base import SLAB, Array, Elementwise, Values
from nirflow.storage.errors import UsageError
from nirflow.storage.model.time import seconds

_SPELLED_OUT = {"second": "s", "sec": "s", "millisecond": "ms", "msec": "ms", "microsecond": "us", "usec": "us"}
_SPELLED_OUT |= {"nanosecond": "ns", "nsec": "ns"}
_MOST_DECIMALS = 12


def unit_named(name: str) -> float | None:
    """Return the seconds in a unit such as "ms" or "Milliseconds", or None if the name is no unit of time."""
    name = name.strip().lower()
    try:
        return seconds(_SPELLED_OUT.get(name.removesuffix("s"), name)) if name.isalpha() else None
    except UsageError:
        return None


def in_seconds(times: Values, unit: float) -> Values:
    """Convert times that count in `unit` seconds. Floats that are seconds already keep their type.

    Multiplying by 0.001 rounds three times, which can take 136.6 ms out of the tolerance of 0.1366 s. So a time that
    is a whole number of nanoseconds, as far as its type can tell, is rounded once from that number.
    """
    if unit == 1:
        return times if times.dtype.kind == "f" else times.astype(np.float64)
    ratio = Fraction(repr(float(unit)))
    if (rate := round(1 / unit)) and 1 / rate == unit:
        ratio = Fraction(1, rate)
    with np.errstate(over="ignore", invalid="ignore"):
        wide = _as_decimals(times) if (times.dtype.kind, times.itemsize) == ("f", 4) else times.astype(np.float64)
        result = wide * float(ratio.numerator) / float(ratio.denominator)
        if (per_unit := ratio * 10**9).denominator == 1:
            whole = np.rint(wide * float(per_unit))
            near = np.abs(whole / float(per_unit) - wide) <= 2 * np.spacing(np.abs(wide))
            result = np.where(near & (np.abs(whole) < 2**53), whole / 1e9, result)
    return np.asarray(result)


def as_event_times(times: Array, unit: float) -> tuple[Array, float | None]:
    """Return the `time` and the `time_unit` of events. Integers stay ticks, and floats become seconds."""
    if times.dtype.kind != "f":
        return times, unit
    return (times if unit == 1 else lazy_seconds(times, unit)), None


def lazy_seconds(times: Array, unit: float) -> Array:
    """Apply `in_seconds` to a lazy array."""
    return Elementwise(times, np.float64, functools.partial(in_seconds, unit=unit), 4 * SLAB)


def _as_decimals(times: Values) -> Values:
    """Widen each float32 to the shortest decimal that gives it: 136.7, and not 136.69999695."""
    narrow = times.reshape(-1)
    wide, left = narrow.astype(np.float64), np.arange(narrow.size)
    for places in range(_MOST_DECIMALS + 1):
        decimals = np.rint(wide[left] * 10**places) / 10**places
        fits = decimals.astype(np.float32) == narrow[left]
        wide[left[fits]] = decimals[fits]
        left = left[~fits]
    return wide.reshape(times.shape)
