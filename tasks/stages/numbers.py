"""This module turns values into floats that stages compute in, and gives them back in their own dtype and shape."""

from typing import Any

import numpy as np

from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError


def flat_floats(data: Any, finite: bool = True) -> Values:
    """Return the values flat, as float32 if that holds every value of their type, and else as float64."""
    data = np.asarray(data)
    if data.dtype.kind not in "biuf" and data.dtype.isbuiltin != 2:
        raise DataError(f"this stage needs real numbers, found {data.dtype}")
    narrow = data.dtype.itemsize <= 2 or (data.dtype.kind == "f" and data.dtype.itemsize == 4)
    values: Values = data.reshape(-1).astype(np.float32 if narrow else np.float64, copy=False)
    if finite and not np.isfinite(values).all():
        raise DataError("this stage takes no NaN or infinity; quantize and bitround keep them")
    return values


def form_of(data: Any) -> dict[str, Any]:
    """Return the dtype and the shape, as the metadata that `restore_form` takes."""
    data = np.asarray(data)
    return {"dtype": dtypes.to_json(data.dtype), "shape": list(data.shape)}


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def nearest_in(values: Values, dtype: np.dtype[Any]) -> Values:
    """Return the nearest values that `dtype` has. Finite ones stay finite."""
    if dtype.kind in "biu" and values.dtype.kind == "f":
        low, high = integer_range(dtype)
        top = float(high) if float(high) == high else np.nextafter(float(high), 0)
        values = np.rint(values.astype(np.float64)).clip(low, top)
    elif dtype.kind == values.dtype.kind == "f" and dtype.itemsize < values.itemsize:
        values = np.where(np.isinf(values), values, values.clip(np.finfo(dtype).min, np.finfo(dtype).max))
    return values.astype(dtype, copy=False)


def restore_form(values: Values, metadata: dict[str, Any]) -> Values:
    return nearest_in(values, dtypes.from_json(metadata["dtype"])).reshape(metadata["shape"])
