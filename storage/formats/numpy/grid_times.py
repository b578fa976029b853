"""This module gives each grid of an `.npz` its dt and t0, from the file's clocks, its `dt` and the options."""

import math
import re
from fractions import Fraction

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError
from nirflow.storage.formats.numpy import time_axis
from nirflow.storage.formats.numpy.time_axis import Clock, exact_product
from nirflow.storage.model.hints import Hints, agrees
from nirflow.storage.model.time import seconds
from nirflow.storage.model.time_units import unit_named

_UNITS = (1.0, 1e-3, 1e-6, 1e-9)


class GridTimes:
    def __init__(self, arrays: dict[str, Array], hints: Hints) -> None:
        self.hints = hints
        self.names: set[str] = set()
        """These members hold times, in even steps or not."""
        self.clocks: dict[str, Clock] = {}
        self.taken: set[str] = set()
        """Some grid goes by each of these clocks."""
        self.assumed: list[str] = []
        self._uneven: dict[int, str] = {}
        self._by_steps: dict[int, dict[str, dict[str, Clock]]] = {}
        """This has the clocks by length, and by the end of their names after an underscore. All are also under ""."""
        self._nengo: set[tuple[int, str]] = set()
        self._cache: dict[tuple[int, str], tuple[float, float]] = {}
        for name, array in arrays.items():
            if time_axis.is_times(name, array):
                self._add_times(name, array, arrays)
        self._dt_name, self._t0_name = _number_named("dt", arrays), _number_named("t0|t_start", arrays)
        self.names.update(name for name in (self._dt_name, self._t0_name) if name)
        if self._dt_name:
            self.clocks[self._dt_name] = time_axis.clock_of_step(self._dt_name, arrays[self._dt_name])
        self._start = seconds(arrays[self._t0_name].read().flat[0]) if self._t0_name else None
        self._units = {is_whole: self._unnamed_unit(is_whole) for is_whole in (False, True)}
        steps = [self._dt(clock) for clock in self.clocks.values() if self._unit(clock) and 0 < clock.step < math.inf]
        self.finest = min(steps, default=math.inf)
        """A probe that skips steps still has the pulses of the simulator's own step, which is this."""

    def _add_times(self, name: str, array: Array, arrays: dict[str, Array]) -> None:
        suffix = name.partition("_")[2]
        if clock := time_axis.clock_of(name, array):
            self.names.add(name)
            self.clocks[name] = clock
            for ending in {"", suffix}:
                self._by_steps.setdefault(array.size, {}).setdefault(ending, {})[name] = clock
                if clock.is_nengo:
                    self._nengo.add((array.size, ending))
        elif not suffix or suffix in arrays or unit_named(suffix):  # and so not a signal such as time_series
            self.names.add(name)
            if array.size > 1:
                self._uneven[array.size] = name

    def has_clock(self, steps: int) -> bool:
        return steps in self._by_steps

    def is_nengo(self, name: str, steps: int) -> bool:
        return (steps, self._ending(name, steps)) in self._nengo

    def dt_and_t0(self, name: str, steps: int) -> tuple[float, float]:
        """Return the dt and the t0 of the array `name`."""
        if (stated := self.clocks.get(self._dt_name)) and not 0 < stated.step < math.inf:
            raise DataError(f"the file's dt is {stated.step}; expected a positive time")
        key = steps, self._ending(name, steps)
        if key not in self._cache:
            self._cache[key] = self._from_clock(name, *key) if self.has_clock(steps) else self._from_dt(name, steps)
        return self._cache[key]

    def is_implied(self, name: str) -> bool:
        """Tell whether a member holds nothing but what the grids' dt and t0 say."""
        if name == self._dt_name and name in self.clocks:
            return bool(self.taken)
        return name in self.taken and not self.clocks[name].is_measured

    def account_for_unit(self) -> None:
        """Once all grids have their times, note what became of --time-unit."""
        taken = [self.clocks[name] for name in sorted(self.taken)]
        if unnamed := [clock for clock in taken if clock.unit is None]:
            if self.hints.use("time_unit") is None:
                unit = self._unit(unnamed[0])
                why = "" if unit == 1 else ", as follows from --dt"
                self.assumed.append(f"--time-unit is {unit:g}s for the times in the file{why}")
        elif taken and "time_unit" not in self.hints.used:
            self.hints.use("time_unit", taken[0].unit)

    def _ending(self, name: str, steps: int) -> str:
        """Return the longest end of an array's name after which a clock is named, as `t_v` is after `v`."""
        named = self._by_steps.get(steps, {})
        return next((name[at:] for at in range(len(name)) if name[at:] in named), "")

    def _from_clock(self, name: str, steps: int, ending: str) -> tuple[float, float]:
        clocks = self._by_steps[steps][ending]
        clocks = {key: clock for key, clock in clocks.items() if clock.unit or not clock.is_whole} or clocks
        timings = {(self._dt(self._take(key)), self._t0(key)) for key in clocks}
        if len(timings) > 1:
            raise DataError(f"{name} has as many steps as each of {', '.join(clocks)}, whose times differ")
        dt, t0 = timings.pop()
        if (stated := self.clocks.get(self._dt_name)) and self._unit(stated):
            ratio = dt / self._dt(stated)  # a probe may skip some of the simulator's steps
            if not math.isclose(ratio, round(ratio), rel_tol=1e-3):
                names = ", ".join(clocks)
                self.assumed.append(f"--dt is {dt:g} s, as {names} says, although {self._dt_name} says otherwise")
        return dt, t0

    def _from_dt(self, name: str, steps: int) -> tuple[float, float]:
        if uneven := self._uneven.get(steps):
            if self.hints.dt is None:
                raise DataError(
                    f"the times {uneven} do not rise in even steps, as a grid's do; "
                    f"give --dt to take the rows of {name} for even steps all the same"
                )
            self.assumed.append(f"the rows are even steps of --dt, although the times {uneven} are uneven")
        elif self._dt_name in self.clocks:
            return self._dt(self._take(self._dt_name)), self._stated_t0()
        self.hints.need(f"the array {name}", "dt")
        assert self.hints.dt
        return self.hints.dt, self._stated_t0()

    def _stated_t0(self) -> float:
        """Return the start that the file or --t0 states. One without a unit in its name has that of the file's dt."""
        if not self._start:
            return self.hints.t0 or 0.0
        step = self.clocks.get(self._dt_name)
        unit = time_axis.unit_in_name(self._t0_name) or (step and self._unit(step)) or self.hints.use("time_unit")
        if not unit:
            unit = 1.0
            self.assumed.append(f"--time-unit is 1s for {self._t0_name}")
        return float(exact_product(self._start, unit))

    def _take(self, name: str) -> Clock:
        if self._unit(self.clocks[name]) is None:
            raise DataError(f"{name} is in whole numbers of no stated unit; give --time-unit (such as ms) or --dt")
        self.taken.add(name)
        return self.clocks[name]

    def _unit(self, clock: Clock) -> float | None:
        return clock.unit or self._units[clock.is_whole]

    def _unnamed_unit(self, is_whole: bool) -> float | None:
        """Return the unit of the clocks whose names have none.

        Seconds are only assumed, so --dt says the unit where it is a clock's step in one, or where that counts.
        """
        clocks = [c for c in self.clocks.values() if c.unit is None and c.is_whole == is_whole and c.step > 0]
        dt = self.hints.dt
        if self.hints.time_unit or dt is None or not clocks:
            return self.hints.time_unit or (None if is_whole else 1.0)
        for unit in _UNITS:
            if any(clock.fits(dt, unit) for clock in clocks):
                return unit
        finest = min(clock.step for clock in clocks)
        return dt / finest if is_whole or finest == 1 else 1.0

    def _dt(self, clock: Clock) -> float:
        unit = self._unit(clock)
        assert unit is not None
        if self.hints.dt and clock.fits(self.hints.dt, unit):
            return self.hints.dt
        return float(exact_product(clock.step, unit))

    def _t0(self, name: str) -> float:
        clock, given = self.clocks[name], self.hints.t0
        first, dt = exact_product(clock.first, self._unit(clock) or 1.0), self._dt(clock)
        if given is not None and (agrees(given, float(first)) or (clock.is_measured and abs(given - first) <= dt / 16)):
            return given
        if clock.is_nengo:
            if given is None:
                self.assumed.append("--t0 is 0, as times that start at dt are the ends of steps in Nengo")
            return 0.0
        if abs(Fraction(float(first)) - first) <= dt / 16:
            return float(first)
        if given is None:
            raise DataError(f"{name} starts at {float(first):.0f} s, too late to tell steps of {dt:g} s; give --t0 0")
        return given


def _number_named(stem: str, arrays: dict[str, Array]) -> str:
    """Return the name of a member that is one number and is named like `dt` or `dt_ms`, or "" if there is none."""
    for name, array in arrays.items():
        found = re.fullmatch(rf"(?:{stem})(?:_(.+))?", name, re.IGNORECASE)
        if found and array.size == 1 and array.dtype.kind in "iuf" and (not found[1] or unit_named(found[1])):
            return name
    return ""
