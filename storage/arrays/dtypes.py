"""This module writes NumPy dtypes as JSON, and finds the Zarr core types that hold their bits."""

import functools
from typing import Any, cast

import numpy as np

from nirflow.storage.arrays.base import Values

DType = np.dtype[Any]

_CORE = {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)} | {"b1", "f2", "f4", "f8", "c8", "c16"}
_TEXT = {"str": str, "bytes": bytes}


def to_json(dtype: DType) -> Any:
    if dtype.isbuiltin == 2:
        return {"ml_dtypes": dtype.name}
    if dtype.subdtype:
        return {"base": to_json(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None and dtype.fields is not None:
        fields = [[name, to_json(dtype[name]), dtype.fields[name][1]] for name in dtype.names]
        return {"fields": fields, "itemsize": dtype.itemsize}
    # h5py notes an enumeration's names, and the encoding of text, on the dtype.
    noted: dict[str, Any] = dict(dtype.metadata or {})
    notes: dict[str, Any] = {key: noted[key] for key in ("enum", "h5py_encoding") if key in noted}
    if noted.get("vlen") in (str, bytes):
        notes["vlen"] = noted["vlen"].__name__
    return {"base": dtype.str, "h5py": notes} if notes else dtype.str


def from_json(value: Any) -> DType:
    if isinstance(value, str):
        return np.dtype(value)
    if "ml_dtypes" in value:
        import ml_dtypes

        return cast("DType", np.dtype(getattr(ml_dtypes, value["ml_dtypes"])))
    if "shape" in value:
        return np.dtype((from_json(value["base"]), tuple(value["shape"])))
    if "fields" in value:
        names, formats, offsets = ([field[i] for field in value["fields"]] for i in range(3))
        formats = [from_json(item) for item in formats]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": value["itemsize"]})
    notes = {key: _TEXT[item] if key == "vlen" else item for key, item in value["h5py"].items()}
    return np.dtype(value["base"], metadata=notes)  # type: ignore[no-any-return]


@functools.cache
def storage_type(dtype: DType) -> tuple[DType, tuple[int, ...]]:
    """Return the core type that holds `dtype`, and the last axis that this adds to an array, if any."""
    if dtype.isbuiltin != 2 and dtype.str[1:] in _CORE:
        return np.dtype("<" + dtype.str[1:]), ()
    if dtype.name == "bfloat16":
        return np.dtype("<f4"), ()
    return np.dtype("u1"), (dtype.itemsize,)


def to_stored(values: Values) -> Values:
    """Return an array of the same shape whose bytes are those that are stored for `values`."""
    if values.dtype.byteorder == ">" and not storage_type(values.dtype)[1]:
        return values.byteswap()
    if values.dtype.isbuiltin == 2 and values.dtype.name == "bfloat16":
        return np.asarray(values.view("u2").astype("<u4") << 16)  # a cast would alter some NaNs
    return values


def from_stored(data: Values, dtype: DType) -> Values:
    """Reverse `to_stored`, given flat bytes."""
    if dtype.isbuiltin == 2 and dtype.name == "bfloat16":
        return np.asarray(data.view("<u4") >> 16).astype("u2").view(dtype)
    values = data.view(dtype)
    return values.byteswap() if dtype.byteorder == ">" and not storage_type(dtype)[1] else values
