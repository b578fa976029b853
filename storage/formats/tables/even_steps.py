"""This module finds the start and the step of traces from their times. Times that say more than that are kept."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.spill import Tape
from nirflow.storage.formats.tables.table import is_large
from nirflow.storage.formats.tables.times import TimeReader
from nirflow.storage.model.document import Document
from nirflow.storage.model.hints import Hints

TIMES, TIME_UNIT = "times", "time_unit"
"""Under these keys, `Document.extras` has the rows' times by node, and the seconds in a tick if they are integers."""
_GAPS = 1000
"""This many gaps between rows show the usual one."""


@dataclass(frozen=True)
class Timing:
    t0: float
    dt: float
    deviation: float | None = None
    """The times lie at most this many seconds from t0 + k·dt. It is None if that gives them back."""

    def keep_times(self, document: Document, arrays: dict[str, Array], tick: float | None) -> None:
        """Add the times of the rows to a document, and tell the user of them."""
        document.extras |= {TIMES: arrays} | ({TIME_UNIT: tick} if tick else {})
        document.assumed.append(
            f"the rows are {self.dt} s apart from {self.t0} s on, which is within {self.deviation:.2g} s of their "
            f"times; those are kept as extras[{TIMES!r}]"
        )


class StepFitter:
    """The parts of its `tape` have each row's `series` (its trace), `step` in that, `time` and `place` in the file."""

    def __init__(self, tape: Tape, times: TimeReader, place_name: str, advice: str) -> None:
        self.tape, self.times, self.place_name, self.advice = tape, times, place_name, advice
        self.first = _widened(times.stored(next(iter(tape))["time"][:1]))
        self.t0 = float(times.seconds(self.first)[0])

    def fit(self, steps: int, hints: Hints) -> Timing:
        """Find the start and the step. Rounded or measured times may be off by a sixteenth of a step."""
        if steps == 1 and not hints.dt:
            raise self._uneven(None) or DataError("a trace of one row does not say its dt; give --dt (such as 1ms)")
        span, slack = self._time_of_step(steps - 1)
        if hints.dt and abs(hints.dt * (steps - 1) - span) <= hints.dt / 16:
            dt = hints.dt
        else:
            # The simplest step that gives the last time as closely as floats can tell.
            exact = float(span) / max(1, steps - 1)
            rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
            dt = next((step for step in rounded if abs(step * (steps - 1) - span) <= slack), exact)
        deviation, is_exact = 0.0, True
        if self.times.tick and is_large(self.first * 8.0)[0]:  # t0, a float, cannot tell one such tick from the next
            deviation, is_exact = float(np.spacing(abs(self.t0))), False
        for part, since, rounding in self._parts():
            off = np.abs(since - part["step"] * dt)
            if (wrong := ~(off < dt / 16)).any():
                row = int(wrong.argmax())
                drifted = self._fault(part["place"][row], since[row], part["step"][row] * dt)
                raise self._uneven(self._usual_gap()) or drifted
            deviation, is_exact = max(deviation, float(off.max())), is_exact and bool((off <= rounding).all())
        return Timing(self.t0, dt, None if is_exact else deviation)

    def _parts(self) -> Iterator[tuple[dict[str, Values], Values, Values]]:
        """Yield each part, the seconds since the first time, and how much of those may be the rounding of floats."""
        for part in self.tape:
            stored = self.times.stored(part["time"])
            if self.times.tick:
                since = self.times.seconds(stored.astype(np.int64) - self.first.astype(np.int64))
                yield part, since, 2 * np.spacing(np.abs(since))
            else:
                wide = _widened(stored)
                precision = np.float32 if part["time"].dtype == np.float32 else np.float64
                yield part, wide - self.t0, 2 * np.spacing(np.maximum(np.abs(wide), abs(self.t0)).astype(precision))

    def _time_of_step(self, step: int) -> tuple[float, float]:
        """Return the seconds since the first time, and their rounding, of the first row that is this step."""
        for part, since, rounding in self._parts():
            if (rows := np.flatnonzero(part["step"] == step)).size:
                return since[rows[0]], rounding[rows[0]]
        raise AssertionError("the longest trace has every step")

    def _gaps(self) -> Iterator[tuple[int, float, float | None]]:
        """Yield each row's place, its time, and that of the row before it in its trace."""
        latest: dict[int, float] = {}
        for part, since, _ in self._parts():
            for series, place, time in zip(part["series"].tolist(), part["place"].tolist(), since.tolist()):
                yield place, time, latest.get(series)
                latest[series] = time

    def _usual_gap(self) -> float | None:
        gaps = (time - before for _, time, before in self._gaps() if before is not None and time > before)
        found = sorted(itertools.islice(gaps, _GAPS))
        return found[(len(found) - 1) // 2] if found else None

    def _uneven(self, gap: float | None) -> DataError | None:
        """Return an error for the first row that does not follow the one before it as most rows do."""
        for place, time, before in self._gaps():
            if before is not None and time <= before:
                return self._fault(place, time, None)
            expected = 0.0 if before is None else before + (gap or 0.0)
            if abs(time - expected) > (gap or 0.0) / 8:
                return self._fault(place, time, expected)
        return None

    def _fault(self, place: int, since: float, expected: float | None) -> DataError:
        why = "no later than the row before it" if expected is None else f"not at {self.t0 + expected:.15g} s"
        found = f"{self.place_name} {place} is at {self.t0 + since:.15g} s, {why}"
        return DataError(f"its times do not rise in even steps, as those of traces do ({found}); {self.advice}")


def _widened(times: Values) -> Values:
    """Widen each narrow float to the shortest decimal that gives it."""
    return times.astype(str).astype(np.float64) if times.dtype.kind == "f" and times.itemsize < 8 else times
