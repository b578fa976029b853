"""This module holds the one rule that says which step a time is in.

Step k covers [t0 + k·dt, t0 + (k+1)·dt). A floating-point time within 2 ulps of its own dtype of an edge,
and within dt/16 of it, is on that edge. float16 is widened first. Integer ticks are divided as integers.
"""

import functools
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import UsageError

Seconds = float | str
"""A time is a number of seconds, or text with a unit, such as "250ms"."""

MOST_STEPS = 2**40
_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "µs": 10**6, "μs": 10**6, "ns": 10**9}
_FAR = 2**62  # stands for any step beyond every recording
_INFINITE_HALF = 0x7C00


def seconds(value: Any) -> float:
    """Return a time in seconds. A float32 0.001 means 0.001, not the 0.0010000000474974513 that widening gives."""
    if isinstance(value, np.ndarray) and not hasattr(value, "units") and not value.ndim:
        value = value[()]
    if isinstance(value, Real | Decimal) and not isinstance(value, bool | np.timedelta64):
        return float(str(value)) if isinstance(value, np.floating) else float(value)
    if not isinstance(value, str):
        raise UsageError(f"{value!r} is not a time; give a number of seconds, or text such as 250ms")
    match = re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)?\s*([a-zµμ]*)", value.strip().lower())
    if not match or not match[0] or (match[2] or "s") not in _UNITS:
        raise UsageError(f"{value!r} is not a time; write one such as 0.5, 250ms or 100us")
    return float(Fraction(match[1] or 1) / _UNITS[match[2] or "s"])


def seconds_for(option: str, value: Any) -> float:
    """Do as `seconds` does, and name the option if its value is no time."""
    try:
        return seconds(value)
    except UsageError as error:
        raise UsageError(f"{option}: {error.cause}") from None


def sortable(times: Values) -> Values:
    """Return values that compare as `times` do. NumPy is slow on float16, whose bits do if finite and unsigned."""
    if times.dtype == np.float16 and (bits := times.view(np.uint16)).max(initial=0) < _INFINITE_HALF:
        return bits
    return times


def end_after(last: float, dtype: np.dtype[Any]) -> float:
    """Return an end just after a recording's last event, because an event at the very end would count a step early."""
    slack = 4 * float(np.spacing(np.float32(abs(last)))) if dtype.kind == "f" and dtype.itemsize == 4 else 0.0
    return float(f"{last + max(slack, 1e-12 * abs(last), 1e-12):.14g}") if math.isfinite(last) else last


@dataclass(frozen=True)
class Steps:
    dt: float
    t0: float = 0.0

    def __post_init__(self) -> None:
        if not (0 < self.dt < math.inf and math.isfinite(self.t0)):
            raise UsageError(f"dt must be a positive time and t0 a finite one, found {self.dt} and {self.t0}")

    def of(self, times: Values, tick: float | None = None) -> NDArray[np.int64]:
        """Return the step of each time. Integers count in `tick` seconds. What is not finite is in no real step."""
        return self._locate(times, tick, upward=False)

    def until(self, time: Any) -> int:
        """Return how many steps it takes to reach a time: the next edge, unless it is on one."""
        times = np.atleast_1d(time)
        return int(self._locate(times if times.dtype.kind == "f" else times.astype(float), None, upward=True)[0])

    @functools.cached_property
    def first(self) -> int | None:
        """Return `t0` in steps, if it is a whole number of them."""
        return Steps(self.dt).edge_at(self.t0) if self.t0 else 0

    def edge_at(self, time: float) -> int | None:
        """Return the step that starts at a time, if one does."""
        step = self.until(time)
        return step if self.of(np.array([time]))[0] == step else None

    def positions(self, times: Values, tick: float | None = None) -> NDArray[np.float64]:
        """Return times as steps with a fraction, which is exactly 0 for a time on an edge."""
        steps = self.of(times, tick)
        negated = -times.astype(times.dtype if times.dtype.kind == "f" else np.int64)
        is_on_edge = steps == -Steps(self.dt, -self.t0).of(negated, tick)
        fractions = (times.astype(np.float64) * (tick or 1.0) - self.start(steps)) / self.dt
        return np.asarray(steps + np.where(is_on_edge, 0, fractions.clip(0, 1)))

    def start(self, steps: Any) -> Any:
        """Return the time at which each of these steps starts."""
        if self.first is None:
            return self.t0 + steps * self.dt
        return (steps + self.first if self.first else steps) * self.dt

    def until_tick(self, ticks: int, tick: float) -> int:
        scale, offset, divisor = _ratio(self.dt, self.t0, tick)
        return -((offset - ticks * scale) // divisor)

    def first_tick(self, step: int, tick: float) -> int:
        """Return the least tick that is in `step` or later."""
        scale, offset, divisor = _ratio(self.dt, self.t0, tick)
        return -(-(step * divisor + offset) // scale)

    def in_ticks(self, steps: Values, tick: float) -> NDArray[np.float64]:
        """Return the start of each of these steps in ticks, with a fraction where it falls inside one."""
        scale, offset, divisor = _ratio(self.dt, self.t0, tick)
        return np.asarray((steps * float(divisor) + float(offset)) / float(scale))

    def spans_whole(self, tick: float) -> bool:
        """Tell whether each step consists of whole ticks."""
        return _ratio(self.dt, self.t0, tick)[0] == 1

    def resolves(self, dtype: np.dtype[Any], latest: float) -> bool:
        """Tell whether rounding a time to `dtype` always leaves it within the tolerance of its edge."""
        if dtype.kind != "f":
            return True
        latest = float(latest)
        return abs(latest) < float(np.finfo(dtype).max) and float(np.spacing(dtype.type(abs(latest)))) <= self.dt / 8

    def _locate(self, times: Values, tick: float | None, upward: bool) -> NDArray[np.int64]:
        if times.dtype.kind != "f":
            return _of_ticks(times, *_ratio(self.dt, self.t0, tick or 1.0))
        wide = times.astype(np.float64, copy=False)
        with np.errstate(invalid="ignore", over="ignore"):
            since = wide - self.t0 if self.t0 else wide
            edge = np.rint(since / self.dt)
            past = since - edge * self.dt  # of the nearest edge; right to about an ulp
        if not (edge.size and edge.min() > -_FAR and edge.max() < _FAR):
            edge = np.nan_to_num(edge, nan=_FAR).clip(-_FAR, _FAR)
        off = past > 0 if upward else past < 0
        steps = edge.astype(np.int64)
        if off.any():
            near = np.flatnonzero(off & (np.abs(past) < self.dt / 8))
            own = times.dtype.newbyteorder("=") if times.dtype.itemsize == 4 else np.dtype(np.float64)
            ulp = np.spacing(np.maximum(np.abs(wide[near]), abs(self.t0)).astype(own)).astype(np.float64)
            tolerance = np.minimum(2 * ulp, self.dt / 16) * (1 if upward else -1)
            beyond = _distance(wide[near], self.t0, edge[near], self.dt, tolerance)
            off[near] = beyond > 0 if upward else beyond < 0
            steps += off if upward else -off.view(np.int8)
        return steps


def _distance(times: Values, t0: float, edge: Values, dt: float, tolerance: Values) -> Values:
    """Return times - t0 - edge·dt - tolerance, with the rounding errors of the sum and the product put back."""
    since = times - t0
    back = since - times
    lost = (times - (since - back)) - (t0 + back)
    product = edge * dt
    (a, b), (c, d) = _halves(edge), _halves(np.float64(dt))
    error = ((a * c - product) + a * d + b * c) + b * d
    return np.asarray((since - product - tolerance) + (lost - error))


def _halves(value: Any) -> tuple[Any, Any]:
    """Return two floats of 26 bits that add up to `value`, so that their products are exact."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


@functools.lru_cache(256)
def _ratio(dt: float, t0: float, tick: float) -> tuple[int, int, int]:
    """Return the integers for which a tick's step is (tick · scale - offset) // divisor."""
    per_step, start = (_simplest(Fraction(repr(float(x))) / Fraction(repr(float(tick)))) for x in (dt, t0))
    scale = math.lcm(per_step.denominator, start.denominator)
    return scale, int(start * scale), int(per_step * scale)


def _simplest(ratio: Fraction) -> Fraction:
    """Return the simple fraction that was meant: 1/30000 s is no float, yet 1 ms is exactly 30 such ticks."""
    simple = ratio.limit_denominator(10**6)
    return simple if abs(simple - ratio) <= abs(ratio) / 2**50 else ratio


def _of_ticks(ticks: Values, scale: int, offset: int, divisor: int) -> NDArray[np.int64]:
    reach = (
        2 ** (8 * ticks.itemsize) if ticks.itemsize < 8 else max(int(ticks.max(initial=0)), -int(ticks.min(initial=0)))
    )
    if (reach + 1) * scale + abs(offset) + divisor >= _FAR:
        return np.asarray(((ticks.astype(object) * scale - offset) // divisor).clip(-_FAR, _FAR), np.int64)
    steps = ticks.astype(np.int64)
    if scale != 1:
        steps *= scale
    if offset:
        steps -= offset
    if divisor != 1:
        steps //= divisor
    return steps
