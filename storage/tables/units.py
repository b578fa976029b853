"""Times in another unit as seconds, so that one on the edge of a step stays on it."""

from fractions import Fraction

import numpy as np

from nirflow.storage.array import Values


def in_seconds(times: Values, unit: float) -> Values:
    """Multiplying by 0.001 rounds three times, which can take 136.6 ms out of the tolerance of 0.1366 s.

    So a time that is a whole number of nanoseconds, as far as its type can tell, is rounded once from that number.
    """
    if unit == 1:
        return times if times.dtype.kind == "f" else times.astype(np.float64)
    if times.dtype == np.float32:  # 0.1 means 0.1, and not what widening makes of it
        times = times.astype(str)
    wide, ratio = times.astype(np.float64), Fraction(repr(float(unit)))
    if (rate := round(1 / unit)) and 1 / rate == unit:
        ratio = Fraction(1, rate)
    with np.errstate(over="ignore", invalid="ignore"):
        result = wide * float(ratio.numerator) / float(ratio.denominator)
        if (per_unit := ratio * 10**9).denominator == 1:
            whole = np.rint(wide * float(per_unit))
            near = np.abs(whole / float(per_unit) - wide) <= 2 * np.spacing(np.abs(wide))
            result = np.where(near & (np.abs(whole) < 2**53), whole / 1e9, result)
    return np.asarray(result)
