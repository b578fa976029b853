"""This module holds the stages `quantize` and `bitround`, which round with a bound on the error."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.tasks.stages.base import ArrayStage
from nirflow.tasks.stages.numbers import flat_floats, form_of, restore_form


@dataclass(frozen=True, kw_only=True)
class Quantize(ArrayStage):
    """Rounds to evenly spaced levels, so that no value is off by more than `max_error`.

    Below 0.5, whole numbers are among the levels, so spikes stay exact. A value that rounding would take
    too far, and NaN and infinity, are kept as they are.
    """

    name = "quantize"
    lossy = True
    max_error: float

    def __post_init__(self) -> None:
        if not 1e-300 < self.max_error < 1e300:
            raise UsageError(f"quantize's max_error is a positive number, found {self.max_error}")

    def forward(self, data: Any) -> tuple[Values, Any]:
        data, step = np.asarray(data), 2 * self.max_error
        values = flat_floats(data, finite=False).astype(np.float64)
        if data.dtype.kind in "biu":
            step = 2 * math.floor(self.max_error) + 1
        spacing = {"per": float(math.ceil(1 / step)), "step": 1.0} if step < 1 else {"per": 1.0, "step": float(step)}
        metadata = form_of(data) | spacing
        with np.errstate(all="ignore"):
            levels = np.rint(values * (metadata["per"] / metadata["step"]))
            usable = np.abs(levels) < 2**52
            if data.dtype.kind in "iu":
                usable &= np.abs(values) < 2**52
            levels[~usable] = 0
            usable &= np.abs(self._values(levels, metadata).reshape(-1).astype(np.float64) - values) <= self.max_error
        metadata["lowest"] = lowest = int(levels.min(initial=0 if not levels.size else np.inf))
        if not usable.all():
            metadata |= {"at": np.flatnonzero(~usable), "kept": data.reshape(-1)[~usable]}
        levels -= lowest
        return levels.astype(np.min_scalar_type(int(levels.max(initial=0)))), metadata

    def backward(self, data: Any, metadata: Any) -> Values:
        values = self._values(data.astype(np.float64) + metadata["lowest"], metadata)
        if "at" in metadata:
            values.reshape(-1)[metadata["at"]] = metadata["kept"]
        return values

    def _values(self, levels: Values, metadata: dict[str, Any]) -> Values:
        with np.errstate(over="ignore"):
            return restore_form(levels * metadata["step"] / metadata["per"] + 0.0, metadata)


@dataclass(frozen=True, kw_only=True)
class BitRound(ArrayStage):
    """Keeps `bits` bits of each float's mantissa. What is stored are still values, for any reader."""

    name = "bitround"
    lossy = True
    stored = False
    gives_values = True
    bits: int

    def __post_init__(self) -> None:
        if self.bits < 0:
            raise UsageError(f"bitround keeps zero or more bits, found {self.bits}")

    def forward(self, data: Any) -> tuple[Values, Any]:
        import numcodecs

        data = np.asarray(data)
        if data.dtype.kind != "f" and data.dtype.isbuiltin != 2:
            raise DataError(f"this stage needs floats, found {data.dtype}")
        values = flat_floats(data, finite=False)
        rounded = numcodecs.BitRound(min(self.bits, np.finfo(values.dtype).nmant)).encode(values).view(values.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = rounded.astype(data.dtype)
        usable = np.isfinite(values) & np.isfinite(rounded)
        return np.where(usable, rounded, data.reshape(-1)).astype(data.dtype).reshape(data.shape), {}

    def backward(self, data: Any, metadata: Any) -> Any:
        return data
