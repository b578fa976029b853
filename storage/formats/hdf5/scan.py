"""This module walks the structure of an HDF5 file with h5py's low-level calls. It runs in a helper process."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5s, h5t

from nirflow.storage import limits
from nirflow.storage.arrays import regions
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.formats.hdf5 import chunk_index, filters, h5py_read
from nirflow.storage.formats.hdf5.layout import (
    EMPTY,
    FLAG,
    HEAP_ENTRY,
    MOST_TEXT,
    PYTABLES_MARKS,
    Dataset,
    Hdf5Contents,
    RaggedRows,
    child,
    encode_text,
)

Tick = Callable[[], None]
"""It tells the watchdog that the work is getting on."""

_SMALL = 256 * limits.KIB
_FEW_CHUNKS = 64
_NWB_TABLE = re.compile(r"/units(/.*)?", re.S)
_NWB_TRIALS = re.compile(r"/processing(/trial_\d+(/spike_train(/.*)?)?)?", re.S)


def structure(file: Any, tick: Tick, allowance: int, plain: bool) -> tuple[Hdf5Contents, int]:
    """Return the tree and the size of the user block.

    Small datasets come as values, up to `allowance` bytes in all, and the others as `Dataset`. If `plain`, none of
    those is `direct`.
    """
    scan = _Scan(file, tick, allowance, plain)
    return scan.run(), scan.user_block


def chunks(file: Any, tick: Tick, dataset: Dataset) -> bytes:
    """Return the columns that `ChunkTable.unpack` takes."""
    return chunk_index.list_chunks(h5d.open(file, dataset.path), tick, dataset)


def values(file: Any, tick: Tick, dataset: Dataset, region: Region, plain: bool = True) -> Any:
    """Read a region with h5py, trusting only the path of `dataset`."""
    if dataset.dtype == HEAP_ENTRY:  # the library would give the rows, and is asked only if their list made no sense
        raise DataError("the list of its rows is damaged")
    return h5py_read.read(h5d.open(file, dataset.path), region, plain)


def lengths(file: Any, tick: Tick, rows: RaggedRows) -> Any:
    return np.fromiter(map(len, _each_row(file, tick, rows, 0, rows.entries.shape[0])), np.int64)


def joined(file: Any, tick: Tick, rows: RaggedRows, start: int, stop: int) -> Any:
    return np.concatenate(list(_each_row(file, tick, rows, start, stop)), dtype=rows.dtype)


def _each_row(file: Any, tick: Tick, rows: RaggedRows, start: int, stop: int) -> Iterator[Any]:
    dataset = h5py.Dataset(h5d.open(file, rows.entries.path))
    h5py_read.uses_our_codecs(dataset.id, rows.entries.filters, True)  # which refuses rows that h5py cannot read
    for number in range(start, stop):
        tick()
        yield dataset[number].view(rows.dtype)  # h5py calls the bytes native, whichever order they are in


class _Scan:
    def __init__(self, file: Any, tick: Tick, allowance: int, plain: bool) -> None:
        self.file, self.tick, self.allowance, self.plain = file, tick, allowance, plain
        self.user_block: int = file.get_create_plist().get_userblock()
        self.most_text = min(limits.TEXT_BYTES + file.get_filesize(), MOST_TEXT)
        self.tree = Hdf5Contents({})
        self.top = h5g.open(file, b"/")
        self.objects = self.text_bytes = 0
        self.seen: set[int] = set()
        self.are_links_checked = False

    def run(self) -> Hdf5Contents:
        # An NWB file may hold hours of raw signals and links to other files, none of which is taken.
        is_marked = h5a.exists(self.top, b"nwb_version") or self.top.links.exists(b"nwb_version")
        self.tree.is_nwb = is_marked and not (self.top.links.exists(b"node") or h5a.exists(self.top, b"__type__"))
        self.nwb_spikes = _NWB_TABLE if self.top.links.exists(b"units") else _NWB_TRIALS
        self.tree.root = self.read_group(self.top, "/", 0)
        return self.tree

    def read_group(self, group: Any, path: str, depth: int) -> dict[str, Any]:
        limits.check(depth, limits.DEPTH, f"nesting below {path[:60]}")
        self.count_objects(group.get_num_objs())
        self.read_attributes(group, path)
        members = {}
        for name, kind, address in _links(group):
            self.tick()
            key = _decode(name)
            where = child(path, key)
            # Following any link but a first hard one could lead out of the file, or round in circles.
            if kind != h5l.TYPE_HARD or address in self.seen:
                if self.tree.is_nwb:
                    self.tree.unreadable.append((where, "a link"))
                    continue
                self.check_links()
            self.seen.add(address)
            item = h5o.open(group, name)
            if self.tree.is_nwb and not self.nwb_spikes.fullmatch(where):
                if not isinstance(item, h5g.GroupID) or item.get_num_objs():
                    self.tree.unreadable.append((where, "no part of the spikes"))
            elif isinstance(item, h5g.GroupID):
                members[key] = self.read_group(item, where, depth + 1)
            elif not isinstance(item, h5d.DatasetID):
                self.tree.unreadable.append((where, "a named data type"))
            elif (value := self.read_dataset(item, where)) is not None:
                members[key] = value
                self.read_attributes(item, where)
                self.note_chunking(item, where)
        return members

    def read_dataset(self, item: Any, path: str) -> Any:
        settings = item.get_create_plist()
        layout = settings.get_layout()
        if layout == h5d.VIRTUAL or settings.get_external_count():
            what = "is a virtual dataset" if layout == h5d.VIRTUAL else "has external storage"
            raise DataError(f"{path} {what}, which points at other files; nirflow reads only the file it is given")
        shape, stored = item.shape, item.get_type()
        if (dtype := self.supported_dtype(stored, shape, path)) is None:
            self.note_rows(item, settings, path)
            return None
        if not dtype.hasobject and (fill := h5py_read.fill_value(item, settings, dtype)).tobytes().strip(b"\0"):
            self.tree.fill_values[path] = fill
        nbytes = math.prod(shape) * dtype.itemsize
        limits.check(max(nbytes, *shape, 0), limits.DECLARED_BYTES, f"the declared size of {path}")
        chunk = settings.get_chunk() if layout == h5d.CHUNKED else None
        is_cheap = nbytes <= min(_SMALL, self.allowance) and math.prod(chunk or ()) * dtype.itemsize <= 4 * _SMALL
        is_ours = chunk and nbytes and h5py_read.uses_our_codecs(item, h5py_read.filters_of(settings), self.plain)
        if not is_ours and (is_cheap or dtype.kind == "O" or not shape or not nbytes):
            self.allowance -= nbytes
            read = functools.partial(item.read, h5s.ALL, h5s.ALL)
            return self.read_value(shape, stored, read, counted=not is_cheap)
        return self.describe(item, settings, path, dtype, stored.equal(h5t.py_create(dtype, logical=True)))

    def note_chunking(self, item: Any, path: str) -> None:
        if not PYTABLES_MARKS.issubset(self.tree.attributes.get(path, ())):
            return
        if h5s.UNLIMITED in (sizes := item.get_space().get_simple_extent_dims(True)):
            largest = [-1 if size == h5s.UNLIMITED else size for size in sizes]
            self.tree.chunking[path] = [list(item.get_create_plist().get_chunk()), largest]

    def note_rows(self, item: Any, settings: Any, path: str) -> None:
        stored = item.get_type()
        if isinstance(stored, h5t.TypeVlenID) and len(item.shape or ()) == 1:
            inner = stored.get_super()
            dtype = _types(inner.encode())[0]
            if dtype is not None and dtype.kind in "iuf":
                is_raw = inner.equal(h5t.py_create(dtype)) and self.file.get_create_plist().get_sizes() == (8, 8)
                self.tree.rows[path] = RaggedRows(dtype, self.describe(item, settings, path, HEAP_ENTRY, is_raw))
                self.read_attributes(item, path)

    def describe(self, item: Any, settings: Any, path: str, dtype: Any, is_raw: bool) -> Dataset:
        """Describe a dataset for reading later. `is_raw` says that the stored bytes are those of `dtype`."""
        layout = settings.get_layout()
        chunk = settings.get_chunk() if layout == h5d.CHUNKED else None
        codes = h5py_read.filters_of(settings)
        offset = item.get_offset() if layout == h5d.CONTIGUOUS and item.get_storage_size() else None
        fill = np.zeros(1, dtype) if dtype is HEAP_ENTRY else h5py_read.fill_value(item, settings, dtype)
        # HDF5 versions disagree on whether addresses count the user block.
        is_located = (chunk or offset) is not None and not self.user_block
        direct = is_raw and is_located and filters.can_undo(codes) and not self.plain
        found = Dataset(encode_text(path), item.shape, dtype, chunk, codes, offset, direct, fill.tobytes())
        if direct and chunk and math.prod(regions.count(found.shape, chunk)) <= _FEW_CHUNKS:
            return replace(found, table=chunk_index.list_chunks(item, self.tick, found))
        return found

    def read_attributes(self, item: Any, path: str) -> None:
        if not (number := h5a.get_num_attrs(item)):
            return
        self.count_objects(number)
        names: list[bytes] = []
        tracked = item.get_create_plist().get_attr_creation_order()
        h5a.iterate(item, names.append, index_type=h5.INDEX_CRT_ORDER if tracked else h5.INDEX_NAME)
        for name in names:
            self.tick()
            attribute = h5a.open(item, name)
            if (value := self.read_attribute(attribute, f"attribute {_decode(name)} of {path}")) is not None:
                self.tree.attributes.setdefault(path, {})[_decode(name)] = value

    def read_attribute(self, item: Any, what: str) -> Any:
        stored, shape = item.get_type(), item.shape
        if isinstance(stored, h5t.TypeBitfieldID) and (shape, stored.get_size()) == ((), 1):
            flag = np.zeros((), np.uint8)
            item.read(flag, stored)
            return {FLAG: int(flag)}
        if (dtype := self.supported_dtype(stored, shape or (), what)) is None:
            return None
        return {EMPTY: np.zeros(0, dtype)} if shape is None else self.read_value(shape, stored, item.read, counted=True)

    def supported_dtype(self, stored: Any, shape: Any, path: str) -> Any:
        """Return the dtype of an object, or note it as unreadable and return None."""
        dtype = _types(stored.encode())[0]
        if shape is None:
            self.tree.unreadable.append((path, "empty, without a shape"))
        elif dtype is None and not stored.detect_class(h5t.REFERENCE):
            self.tree.unreadable.append((path, "of a type that h5py cannot read"))
        elif dtype is None or dtype.subdtype or (dtype.hasobject and not h5py.check_string_dtype(dtype)):
            self.tree.unreadable.append((path, "made of references, or of nested or variable-length values"))
        else:
            return dtype
        return None

    def read_value(self, shape: Any, stored: Any, read: Callable[[Any, Any], None], counted: bool) -> Any:
        dtype, in_memory = _types(stored.encode())
        self.count_bytes(math.prod(shape) * dtype.itemsize if counted else 0)
        out = np.zeros(shape, dtype)
        if out.size:
            read(out, in_memory)
        if dtype.kind == "O":
            items = out.reshape(-1)
            self.count_bytes(sum(map(len, items)))
            if dtype.metadata["vlen"] is str:
                items[:] = [_decode(item) for item in items]
        # A NumPy scalar has no byte order, no enumeration and no padding, so those stay arrays.
        is_scalar = dtype.kind == "O" or (dtype.isnative and not dtype.metadata and dtype.kind in "biufc")
        return out[()] if not shape and is_scalar else out

    def count_objects(self, objects: int) -> None:
        self.objects += objects
        limits.check(self.objects, limits.OBJECTS, "groups, datasets and attributes in the file")

    def count_bytes(self, nbytes: int) -> None:
        self.text_bytes += nbytes
        limits.check(self.text_bytes, self.most_text, "bytes of text and attributes in the file")

    def check_links(self) -> None:
        """Look at all links before following an unusual one, visiting each group only once."""
        if self.are_links_checked:
            return
        self.are_links_checked = True

        def external_name(name: bytes, info: Any) -> bytes | None:
            self.tick()
            return None if info.type in (h5l.TYPE_HARD, h5l.TYPE_SOFT) else name

        if name := self.top.links.visit(external_name, info=True):
            raise DataError(f"/{_decode(name)} is an external link; nirflow reads only the file it is given")
        self.count_linked(self.top, "/", {}, 0)

    def count_linked(self, group: Any, path: str, sizes: dict[int, int | None], depth: int) -> int:
        """Count the objects that a group stands for once every link is followed."""
        limits.check(depth, limits.DEPTH, f"nesting below {path[:60]}")
        address = h5o.get_info(group).addr
        if address not in sizes:
            sizes[address], total = None, 0
            for name, _, _ in _links(group):
                self.tick()
                where = child(path, _decode(name))
                try:
                    item = h5o.open(group, name)
                except (KeyError, RuntimeError):
                    raise DataError(f"{where} is a link that leads nowhere, or in a circle") from None
                total += 1 + (self.count_linked(item, where, sizes, depth + 1) if isinstance(item, h5g.GroupID) else 0)
                limits.check(total, limits.OBJECTS, "groups and datasets in the file, with its links followed")
            sizes[address] = total
        if (known := sizes[address]) is None:
            raise DataError(f"{path} links back to a group that contains it, which makes a cycle")
        return known


@functools.lru_cache(64)
def _types(encoded: bytes) -> tuple[Any, Any]:
    """Return the dtype for a stored type and the HDF5 type to read it as, or None twice if h5py has none."""
    try:
        stored = h5t.decode(encoded)
        dtype = stored.dtype
        in_memory = h5t.py_create(dtype)
    except (TypeError, ValueError):
        return None, None
    return (dtype, in_memory) if dtype.hasobject or h5t.find(stored, in_memory) else (None, None)


def _links(group: Any) -> list[tuple[bytes, int, int]]:
    """Return the name, kind and address of each link, in the order that h5py lists them."""
    found: list[tuple[bytes, int, int]] = []
    order = h5.INDEX_CRT_ORDER if group.get_create_plist().get_link_creation_order() else h5.INDEX_NAME
    group.links.iterate(lambda name, info: found.append((name, info.type, info.u)), info=True, idx_type=order)
    return found


def _decode(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")
