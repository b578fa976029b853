"""This module lists everything in an HDF5 file with h5py's ordinary interface. It runs in a helper process.

It shares no code with `storage/formats/hdf5/scan.py`, whose result it is there to check.
"""

from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from nirflow.storage import limits
from nirflow.storage.formats.hdf5.layout import EMPTY, FLAG, PYTABLES_MARKS, Dataset
from nirflow.storage.proof.listing import Listing

_SMALL = 256 * limits.KIB
_ALL_SMALL = 4 * limits.MIB
_UNREADABLE = (KeyError, OSError, RuntimeError, TypeError, ValueError)


def list_file(file: Any, tick: Callable[[], None]) -> Listing:
    """List a file that has been read before, so that its links are known to stay inside it and make no cycle."""
    found, bytes_read = Listing(user_block=file.get_create_plist().get_userblock()), 0
    waiting = [("/", h5py.Group(h5py.h5g.open(file, b"/")))]
    while waiting:
        path, item = waiting.pop()
        tick()
        _add_attributes(found, item, path)
        if isinstance(item, h5py.Group):
            waiting += _add_group(found, item, path)
        elif not isinstance(item, h5py.Dataset):
            found.others.append(f"the named type {path}")
        else:
            bytes_read += _add_dataset(found, item, path, min(_SMALL, _ALL_SMALL - bytes_read))
    return found


def _add_group(found: Listing, group: Any, path: str) -> list[tuple[str, Any]]:
    found.groups[path], members = [], []
    for name in group:
        found.groups[path].append(_decode(name))
        where = f"{path.rstrip('/')}/{_decode(name)}"
        if group.id.links.get_info(_encode(name)).type not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            found.others.append(f"the external link {where}")
            continue
        members.append((where, _open_member(group, name)))
        if group.id.get_comment(_encode(name)):
            found.others.append(f"the comment on {where}")
    return members


def _open_member(group: Any, name: str) -> Any:
    """Do as `group[name]`, which would ask the file anew for each member whether it may be written."""
    found = h5py.h5o.open(group.id, _encode(name))
    if isinstance(found, h5py.h5d.DatasetID):
        return h5py.Dataset(found, readonly=True)
    return h5py.Group(found) if isinstance(found, h5py.h5g.GroupID) else h5py.Datatype(found)


def _add_dataset(found: Listing, dataset: Any, path: str, allowance: int) -> int:
    """Add a dataset, with its values if they fit into `allowance`. Return the bytes that were read."""
    try:
        dtype, shape = dataset.dtype, dataset.shape
        if not _is_array(dtype, shape):
            raise TypeError
    except _UNREADABLE:
        found.others.append(f"the dataset {path}, which is no array of numbers or text")
        return 0
    settings = dataset.id.get_create_plist()
    is_filled = settings.get_fill_time() != h5py.h5d.FILL_TIME_NEVER and not dtype.hasobject
    if is_filled and settings.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        fill = np.zeros(1, dtype)
        fill[0] = dataset.fillvalue
        if any(fill.tobytes()):
            found.fill_values[path] = fill
    if all(h5py.h5a.exists(dataset.id, _encode(name)) for name in PYTABLES_MARKS) and None in dataset.maxshape:
        found.chunking[path] = [list(dataset.chunks), [-1 if size is None else size for size in dataset.maxshape]]
    if dtype.hasobject or not shape or not dataset.size or (dataset.nbytes <= allowance and _is_cheap_to_read(dataset)):
        found.datasets[path] = _values(dataset[...], dtype)
        return int(dataset.nbytes)
    found.datasets[path] = Dataset(_encode(path), shape, dtype, dataset.chunks, (), None, False, b"")
    return 0


def _is_cheap_to_read(dataset: Any) -> bool:
    """Tell whether a dataset can be read at once.

    A plug-in's filter is loaded only when values are asked for, and a huge chunk needs memory to be set aside.
    """
    if dataset.chunks is None:
        return True
    settings = dataset.id.get_create_plist()
    known = all(h5py.h5z.filter_avail(settings.get_filter(i)[0]) for i in range(settings.get_nfilters()))
    return known and int(np.prod(dataset.chunks)) * dataset.dtype.itemsize <= _ALL_SMALL


def _add_attributes(found: Listing, item: Any, path: str) -> None:
    attributes = item.attrs
    if not len(attributes):  # counting is cheaper than iterating
        return
    for name in attributes:
        try:
            stored = attributes.get_id(name)
            if not _is_array(stored.dtype, stored.shape or ()):
                raise TypeError
            if stored.shape is None:
                form, values = EMPTY, np.zeros(0, stored.dtype)
            elif isinstance(stored.get_type(), h5py.h5t.TypeBitfieldID) and (stored.shape, stored.dtype) == ((), "u1"):
                form, values = FLAG, np.zeros((), np.uint8)
                stored.read(values, stored.get_type())  # h5py's own conversion fails on PyTables' booleans
            else:
                form, values = "", _values(attributes[name], stored.dtype)
            found.attributes[path, _decode(name), form] = values
        except _UNREADABLE:
            found.others.append(f"the attribute {_decode(name)} of {path}, which is no array of numbers or text")


def _is_array(dtype: Any, shape: Any) -> bool:
    return shape is not None and not dtype.subdtype and (not dtype.hasobject or bool(h5py.check_string_dtype(dtype)))


def _values(read: Any, dtype: Any) -> Any:
    """Return the values with text as the bytes that the file has. h5py gives it now as `str` and now as `bytes`."""
    values = np.zeros(np.shape(read), dtype)
    values[...] = read
    if dtype.hasobject:
        values.reshape(-1)[:] = [_encode(item) for item in values.flat]
    return values


def _encode(text: str | bytes) -> bytes:
    return text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text


def _decode(name: str | bytes) -> str:
    return _encode(name).decode("utf-8", "surrogateescape")
