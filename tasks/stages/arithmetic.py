"""This module holds the edits `cast` and `scale`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.observables import Events
from nirflow.tasks.stages.base import ArrayStage
from nirflow.tasks.stages.numbers import flat_floats, form_of, integer_range, restore_form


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

    @property
    def casts_all_to(self) -> str | None:
        return self.dtype if self.on is None else None

    def forward(self, data: Any) -> tuple[Values, Any]:
        data, target = np.asarray(data), np.dtype(self.dtype)
        values = data.reshape(-1) if data.dtype.kind in "biu" else flat_floats(data, finite=False)
        with np.errstate(all="ignore"):
            if target.kind in "biu":
                low, high = integer_range(target)
                if values.dtype.kind == "f":
                    values = np.rint(values).astype(np.float64)
                    fits = (values >= low) & (values < float(high + 1))
                else:
                    fits = values.dtype.kind == "b" or (values >= low) & (values <= high)
            output = values.astype(target)
            if target.kind not in "biu":
                fits = np.isfinite(output) | ~np.isfinite(values)
        if not np.all(fits):
            raise DataError(f"{data.reshape(-1)[np.argmin(fits)]} does not fit in {target}")
        return output.reshape(data.shape), form_of(data)

    def backward(self, data: Any, metadata: Any) -> Values:
        return restore_form(data if data.dtype.kind in "biu" else flat_floats(data, finite=False), metadata)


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

    def check_leaf(self, leaf: Any) -> None:
        if self.offset and isinstance(leaf, Events) and leaf.grid_dtype:
            raise DataError("these events leave out their grid's zeros, which the offset would miss; scale the grid")

    def forward(self, data: Any) -> tuple[Values, Any]:
        data, values = np.asarray(data), flat_floats(data, finite=False)
        dtype = values.dtype if data.dtype.kind in "biu" else data.dtype
        with np.errstate(over="ignore"):
            output = (values.astype(np.float64) * self.factor + self.offset).astype(dtype)
        if (lost := np.isfinite(values) & ~np.isfinite(output)).any():
            raise DataError(f"{values[lost.argmax()]} scaled does not fit in {output.dtype}")
        return output.reshape(data.shape), form_of(data)

    def backward(self, data: Any, metadata: Any) -> Values:
        return restore_form((flat_floats(data, finite=False).astype(np.float64) - self.offset) / self.factor, metadata)
