"""The edits `cast` and `scale`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.tasks.stages.base import ArrayStage
from nirflow.tasks.stages.numbers import form, formed, real


@dataclass(frozen=True, kw_only=True)
class Cast(ArrayStage):
    """Rounds to another `dtype`. A value that it has no room for is an error."""

    name = "cast"
    lossy = True
    stored = False
    gives_values = True
    dtype: str

    def __post_init__(self) -> None:
        import ml_dtypes  # noqa: F401  # teaches NumPy the name bfloat16

        try:
            target = np.dtype(self.dtype.lower() if isinstance(self.dtype, str) else self.dtype)
        except (TypeError, ValueError, SyntaxError):
            target = np.dtype(object)
        if target.kind not in "biuf" and target.name != "bfloat16":
            raise UsageError(f"cast takes a type of real numbers, such as float16 or uint8; found {self.dtype!r}")
        object.__setattr__(self, "dtype", target.name)

    def forward(self, data: Any) -> tuple[Values, Any]:
        data, target = np.asarray(data), np.dtype(self.dtype)
        values = data.reshape(-1) if data.dtype.kind in "biu" else real(data, finite=False)
        with np.errstate(all="ignore"):
            if target.kind in "biu":
                low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
                values = np.rint(values).astype(np.float64) if values.dtype.kind == "f" else values
                fits = (
                    (values >= low) & (values < float(high + 1) if values.dtype.kind == "f" else values <= high)
                    if data.dtype.kind != "b"
                    else True
                )
            output = values.astype(target)
            if target.kind not in "biu":
                fits = np.isfinite(output) | ~np.isfinite(values)
        if not np.all(fits):
            raise DataError(f"{data.reshape(-1)[np.argmin(fits)]} does not fit in {target}")
        return output.reshape(data.shape), form(data)

    def backward(self, data: Any, metadata: Any) -> Values:
        return formed(data if data.dtype.kind in "biu" else real(data, finite=False), metadata)


@dataclass(frozen=True, kw_only=True)
class Scale(ArrayStage):
    """Multiplies by `factor` and adds `offset`. Integers become floats."""

    name = "scale"
    lossy = True
    stored = False
    gives_values = True
    factor: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        if not (self.factor and math.isfinite(self.factor) and math.isfinite(self.offset)):
            raise UsageError(
                f"scale takes a finite factor other than 0 and a finite offset, found {self.factor} and {self.offset}"
            )

    def forward(self, data: Any) -> tuple[Values, Any]:
        data, values = np.asarray(data), real(data, finite=False)
        with np.errstate(over="ignore"):
            output = (values.astype(np.float64) * self.factor + self.offset).astype(
                values.dtype if data.dtype.kind in "biu" else data.dtype
            )
        if (lost := np.isfinite(values) & ~np.isfinite(output)).any():
            raise DataError(f"{values[lost.argmax()]} scaled does not fit in {output.dtype}")
        return output.reshape(data.shape), form(data)

    def backward(self, data: Any, metadata: Any) -> Values:
        return formed((real(data, finite=False).astype(np.float64) - self.offset) / self.factor, metadata)
