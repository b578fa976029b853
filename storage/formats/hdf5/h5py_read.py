"""This module reads a dataset's values through h5py, whatever its filters. It runs in a helper process."""

import functools
import importlib
import math
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5i, h5t, h5z

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.formats.hdf5 import filters

_FILTER_NAMES = {305: "LZO", 307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "bitshuffle", 32013: "ZFP"}
_FILTER_NAMES |= {32015: "Zstandard", 32026: "Blosc2"}


def filters_of(settings: Any) -> tuple[int, ...]:
    """Return the filters in a dataset's creation properties, in the order in which they were applied."""
    return tuple(settings.get_filter(i)[0] for i in range(settings.get_nfilters()))


def uses_our_codecs(dataset_id: Any, codes: tuple[int, ...], plain: bool) -> bool:
    """Tell whether we undo a dataset's filters, and not h5py. Refuse a dataset that neither can read.

    Our codecs go before hdf5plugin, whose Zstandard filter passes damage on as values, unless the reading is `plain`.
    """
    is_ours = filters.can_undo(codes) and not dataset_id.dtype.hasobject
    if is_ours and not plain and not set(codes).isdisjoint(filters.NOT_IN_H5PY):
        return True
    if not all(map(h5z.filter_avail, codes)):
        _load_hdf5plugin()
    missing = [code for code in codes if not h5z.filter_avail(code)]
    if is_ours or not missing:
        return bool(missing)
    name = f" ({_FILTER_NAMES[missing[0]]})" if missing[0] in _FILTER_NAMES else ""
    cause = f"{h5i.get_name(dataset_id).decode(errors='replace')} is compressed with HDF5 filter {missing[0]}{name}"
    if _load_hdf5plugin():
        raise DataError(f"{cause}, which hdf5plugin lacks; name the folder of its plug-in in HDF5_PLUGIN_PATH")
    raise DataError(f"{cause}, which is not installed; `pip install hdf5plugin` adds the usual filters")


def read(dataset_id: Any, region: Region, plain: bool = True) -> Any:
    """Read a region of the dataset with this low-level identifier."""
    codes = filters_of(dataset_id.get_create_plist())
    if uses_our_codecs(dataset_id, codes, plain):
        return _read_by_chunk(dataset_id, codes, region)
    return np.asarray(h5py.Dataset(dataset_id)[region])


def stored_chunk(dataset_id: Any, corner: tuple[int, ...]) -> tuple[int, bytes] | None:
    """Return the skipped filters and the bytes of the chunk that starts at `corner`, or None if it was never written.

    The dataset must have some chunk. Otherwise HDF5 answers with an arbitrary size.
    """
    try:
        found: tuple[int, bytes] = dataset_id.read_direct_chunk(corner)
    except RuntimeError as error:
        if "not allocated" not in str(error):
            raise
        return None
    return found


def fill_value(dataset_id: Any, settings: Any, dtype: np.dtype[Any]) -> Any:
    """Return what h5py reads where nothing was written, as an array of one value."""
    fill = np.zeros(1, dtype)
    if settings.get_fill_time() != h5d.FILL_TIME_NEVER and settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
        fill[0] = h5py.Dataset(dataset_id).fillvalue
    return fill


@functools.cache
def _load_hdf5plugin() -> bool:
    """Import the package, which registers its filters with h5py. Return False if it is not installed."""
    try:
        importlib.import_module("hdf5plugin")
    except ImportError:
        return False
    return True


def _read_by_chunk(dataset_id: Any, codes: tuple[int, ...], region: Region) -> Any:
    """Read a region chunk by chunk. h5py finds each chunk and converts its type, and we only undo the filters."""
    settings = dataset_id.get_create_plist()
    chunk, fill = settings.get_chunk(), fill_value(dataset_id, settings, dataset_id.dtype)
    out = np.zeros(regions.extent(region), dataset_id.dtype)
    has_chunks = dataset_id.chunk_iter(lambda _: True)
    for index, in_chunk, within in regions.cells(region, chunk):
        corner = tuple(number * size for number, size in zip(index, chunk))
        values = _chunk_values(dataset_id, codes, corner, chunk) if has_chunks else None
        out[within] = fill if values is None else values[in_chunk]
    return out


def _chunk_values(dataset_id: Any, codes: tuple[int, ...], corner: tuple[int, ...], chunk: tuple[int, ...]) -> Any:
    """Return the values of a chunk, or None if it was never written."""
    if (found := stored_chunk(dataset_id, corner)) is None:
        return None
    stored, dtype, count = dataset_id.get_type(), dataset_id.dtype, math.prod(chunk)
    (skipped, raw), itemsize = found, stored.get_size()
    buffer = np.empty(filters.buffer_size(codes, count * itemsize), np.uint8)
    try:
        data = filters.decode_chunk(raw, codes, skipped, itemsize, count * itemsize, buffer)
    except (RuntimeError, ValueError) as error:
        raise DataError(f"the chunk at {list(corner)} is damaged: {error}") from None
    if not stored.equal(in_memory := h5t.py_create(dtype)):
        converted = np.zeros(count * max(itemsize, dtype.itemsize), np.uint8)
        converted[: len(data)] = np.frombuffer(data, np.uint8)
        h5t.convert(stored, in_memory, count, converted, np.zeros(converted.size, np.uint8))
        data = converted
    return np.ndarray(chunk, dtype, data)
