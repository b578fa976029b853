"""This module finds the step and the start of the times that are often saved beside activity."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.transposed import iter_values
from nirflow.storage.model.time import seconds
from nirflow.storage.model.time_units import unit_named

_NAME = re.compile(r"(t|ts|times?|timestamps?|trange)(_.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Clock:
    """A Clock counts in the unit of the saved times, which is `unit` seconds if their name says so."""

    first: int | float
    step: float
    slack: float
    """The true step may be this far from `step`, for all that the times show."""
    unit: float | None = None
    is_measured: bool = False
    """If true, the times stray from even steps by more than rounding explains."""

    @property
    def is_whole(self) -> bool:
        """This is true for integers, which are ticks or the numbers of steps, and are never taken for seconds."""
        return isinstance(self.first, int)

    @property
    def is_nengo(self) -> bool:
        """This is true if the first time is dt. Each is then the end of its step, so the first row is step 0."""
        return not self.is_whole and math.isclose(self.first, self.step, rel_tol=1e-5)

    def fits(self, dt: float, unit: float) -> bool:
        return abs(dt / unit - self.step) <= self.slack


def is_times(name: str, array: Array) -> bool:
    return bool(_NAME.fullmatch(name)) and array.ndim == 1 and array.dtype.kind in "iuf"


def clock_of(name: str, times: Array) -> Clock | None:
    """Return the clock of times that rise and all lie within a sixteenth of a step of even ones, or else None."""
    if times.size < 2:
        return None
    first, last = times[0], times[-1]
    is_whole = times.dtype.kind != "f"
    span = float(int(last) - int(first)) if is_whole else float(last) - float(first)
    step, done, worst_error = span / (times.size - 1), 0, 0.0
    if not 0 < step < math.inf:
        return None
    for part in iter_values(times):
        error = float(np.abs(_since(part, first) - step * np.arange(done, done + len(part))).max())
        if not error <= step / 16:
            return None
        done, worst_error = done + len(part), max(worst_error, error)
    rounding = 0.0 if is_whole else float(np.spacing(max(abs(first), abs(last))))
    slack = max(2 * max(worst_error, min(rounding, step / 16)) / (times.size - 1), step * 1e-12)
    start = int(first) if is_whole else _shortest_decimal(seconds(first), min(float(np.spacing(abs(first))), step / 64))
    is_measured = worst_error > max(2 * rounding, step * 1e-6)
    return Clock(start, _simplest_step(step, slack), slack, unit_in_name(name), is_measured)


def clock_of_step(name: str, dt: Array) -> Clock:
    """Return the clock for a member such as `dt`, which is one number."""
    step = seconds(dt.read().flat[0])
    rounding = float(np.finfo(dt.dtype).eps) if dt.dtype.kind == "f" else 0.0
    return Clock(0.0 if dt.dtype.kind == "f" else 0, step, abs(step) * max(rounding, 1e-12), unit_in_name(name))


def unit_in_name(name: str) -> float | None:
    return unit_named(name.rpartition("_")[2])


def exact_product(time: float, unit: float) -> Fraction:
    """Multiply the two as the decimals that they are written as, with no rounding."""
    return Fraction(repr(time)) * Fraction(repr(unit))


def _since(times: Values, first: np.generic) -> Values:
    """Subtract integers as integers, because nanoseconds since 1970 have more digits than a float."""
    if times.dtype.kind == "f":
        with np.errstate(invalid="ignore", over="ignore"):
            return times.astype(np.float64) - np.float64(first)
    return np.asarray((times.astype(np.int64) - np.asarray(first).astype(np.int64)).astype(np.float64))


def _shortest_decimal(value: float, slack: float) -> float:
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return next(short for short in rounded if abs(short - value) <= slack)


def _simplest_step(step: float, slack: float) -> float:
    """Return the step, or the rate, with the fewest digits, so that files of one clock get the same dt."""
    for digits in range(1, 17):
        for simple in (float(f"{step:.{digits}g}"), 1 / float(f"{1 / step:.{digits}g}")):
            if abs(simple - step) <= slack:
                return simple
    return step
