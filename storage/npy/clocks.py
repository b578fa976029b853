"""The times that are often saved beside activity, one for each step."""

import math
import re
from dataclasses import dataclass

import numpy as np

from nirflow.storage.array import Array
from nirflow.storage.npy.views import pieces
from nirflow.storage.timing.steps import seconds

_NAME = re.compile(r"(t|ts|times?|trange)(_.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Clock:
    steps: int
    dt: float
    t0: float
    is_nengo: bool
    """Whether the first time is dt: each is then the end of its step, so the first row is step 0."""


def clocks_in(arrays: dict[str, Array], unit: float) -> dict[str, Clock]:
    """Those that are named like times and rise evenly. They count in `unit` seconds."""
    found = {name: _clock(array, unit) for name, array in arrays.items() if _NAME.fullmatch(name)}
    return {name: clock for name, clock in found.items() if clock}


def _clock(times: Array, unit: float) -> Clock | None:
    if times.ndim != 1 or times.size < 2 or times.dtype.kind != "f":
        return None
    first, last = seconds(times[0]), seconds(times[-1])
    step, done = (last - first) / (times.size - 1), 0
    if not 0 < step * unit < math.inf:
        return None
    for piece in pieces(times):
        if not (np.abs(piece - (first + step * np.arange(done, done + len(piece)))) <= step / 16).all():
            return None
        done += len(piece)
    digits = 12 if times.dtype.itemsize > 4 else 6
    is_nengo = math.isclose(first, step, rel_tol=1e-5)
    dt, t0 = (float(f"{time * unit:.{digits}g}") for time in ((first, 0) if is_nengo else (step, first)))
    return Clock(times.size, dt, t0, is_nengo)
