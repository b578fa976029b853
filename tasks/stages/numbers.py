"""What the numeric stages share: taking values in a type to compute in, and giving them back in their own."""

from typing import Any

import numpy as np

from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError


def real(data: Any, finite: bool = True) -> Values:
    """Flat, as float32 if that holds every value of their type, and else as float64."""
    data = np.asarray(data)
    if data.dtype.kind not in "biuf" and data.dtype.isbuiltin != 2:
        raise DataError(f"this stage needs real numbers, found {data.dtype}")
    narrow = data.dtype.itemsize <= 2 or (data.dtype.kind == "f" and data.dtype.itemsize == 4)
    values: Values = data.reshape(-1).astype(np.float32 if narrow else np.float64, copy=False)
    if finite and not np.isfinite(values).all():
        raise DataError("this stage takes no NaN or infinity; quantize and bitround keep them")
    return values


def form(data: Any) -> dict[str, Any]:
    """Metadata for `formed`."""
    data = np.asarray(data)
    return {"dtype": dtypes.to_json(data.dtype), "shape": list(data.shape)}


def narrowed(values: Values, dtype: np.dtype[Any]) -> Values:
    """The nearest values that `dtype` has. Finite ones stay finite."""
    if dtype.kind in "biu" and values.dtype.kind == "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        top = float(high) if float(high) == high else np.nextafter(float(high), 0)
        values = np.rint(values.astype(np.float64)).clip(low, top)
    elif dtype.kind == values.dtype.kind == "f" and dtype.itemsize < values.itemsize:
        values = np.where(np.isinf(values), values, values.clip(np.finfo(dtype).min, np.finfo(dtype).max))
    return values.astype(dtype, copy=False)


def formed(values: Values, metadata: dict[str, Any]) -> Values:
    return narrowed(values, dtypes.from_json(metadata["dtype"])).reshape(metadata["shape"])
