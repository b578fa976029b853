"""Walks the structure of an HDF5 file with h5py's low-level calls. Runs in the helper process."""

import array
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5s, h5t, h5z

from nirflow.storage import limits, regions
from nirflow.storage.errors import DataError
from nirflow.storage.hdf5.layout import DEFLATE, FLETCHER32, HEAP_ENTRY, LZF, SHUFFLE, Dataset, Rows, Tree, child
from nirflow.storage.regions import Region

Tick = Callable[[], None]
"""Tells the watchdog that the work is getting on."""

_SMALL = 256 * limits.KIB
_FEW_CHUNKS = 64


def structure(file: Any, tick: Tick, allowance: int) -> Tree:
    """Small datasets come as values, up to `allowance` bytes in all, and the others as `Dataset`."""
    return _Scan(file, tick, allowance).run()


def chunks(file: Any, tick: Tick, dataset: Dataset) -> bytes:
    """For `ChunkTable.unpack`."""
    return _chunks(h5d.open(file, dataset.path), tick, dataset)


def _chunks(item: Any, tick: Tick, dataset: Dataset) -> bytes:
    rows = array.array("Q")

    def note(info: Any) -> None:
        rows.extend((*info.chunk_offset, info.byte_offset, info.size, info.filter_mask))
        if not len(rows) % 4096:
            tick()
            limits.check(len(rows) // (len(dataset.shape) + 3), limits.SOURCE_CHUNKS, "chunks in one dataset")

    item.chunk_iter(note)
    assert dataset.chunk is not None
    table = np.frombuffer(rows, np.int64).reshape(-1, len(dataset.shape) + 3)
    corners = table[:, :-3]
    grid = regions.count(dataset.shape, dataset.chunk)
    position = corners // dataset.chunk @ np.array(regions.strides(grid), np.int64)
    order = np.argsort(position)
    misplaced = (corners % dataset.chunk).any() or (corners >= dataset.shape).any() or (table < 0).any()
    largest = 2 * math.prod(dataset.chunk) * dataset.dtype.itemsize + limits.KIB
    if misplaced or (table[:, -2] > largest).any() or not np.diff(position[order]).all():
        raise DataError(f"the index of the chunks of {_text(dataset.path)} is damaged")
    return b"".join(column[order].tobytes() for column in (position, *table.T[-3:]))


def values(file: Any, tick: Tick, dataset: Dataset, region: Region) -> Any:
    found = np.asarray(h5py.Dataset(h5d.open(file, dataset.path))[region])
    if found.dtype.hasobject:
        raise DataError("the list of its rows is damaged")
    return found


def lengths(file: Any, tick: Tick, rows: Rows) -> Any:
    return np.fromiter(map(len, _each_row(file, tick, rows, 0, rows.entries.shape[0])), np.int64)


def joined(file: Any, tick: Tick, rows: Rows, start: int, stop: int) -> Any:
    return np.concatenate(list(_each_row(file, tick, rows, start, stop)), dtype=rows.dtype)


def _each_row(file: Any, tick: Tick, rows: Rows, start: int, stop: int) -> Iterator[Any]:
    dataset = h5py.Dataset(h5d.open(file, rows.entries.path))
    for number in range(start, stop):
        tick()
        yield dataset[number].view(rows.dtype)  # h5py calls the bytes native, whichever order they are in


class _Scan:
    def __init__(self, file: Any, tick: Tick, allowance: int) -> None:
        self.file, self.tick, self.allowance = file, tick, allowance
        self.tree = Tree({})
        self.top = h5g.open(file, b"/")
        self.objects = self.held = 0
        self.seen: set[int] = set()
        self.surveyed = False

    def run(self) -> Tree:
        # An NWB file may hold hours of raw signals and links to other files, none of which is taken.
        marked = h5a.exists(self.top, b"nwb_version") or self.top.links.exists(b"nwb_version")
        self.tree.is_nwb = marked and not (self.top.links.exists(b"node") or h5a.exists(self.top, b"__type__"))
        self.tree.root = self.group(self.top, "/", 0)
        return self.tree

    def group(self, group: Any, path: str, depth: int) -> dict[str, Any]:
        limits.check(depth, limits.DEPTH, f"nesting below {path[:60]}")
        self.count(group.get_num_objs())
        self.attributes(group, path)
        members = {}
        for name, kind, address in _links(group):
            self.tick()
            # Following any link but a first hard one could lead out of the file, or round in circles.
            where = child(path, key := _text(name))
            if kind != h5l.TYPE_HARD or address in self.seen:
                if self.tree.is_nwb:
                    self.tree.unreadable.append((where, "a link"))
                    continue
                self.survey()
            self.seen.add(address)
            item = h5o.open(group, name)
            if self.tree.is_nwb and not depth and key != "units":
                if not isinstance(item, h5g.GroupID) or item.get_num_objs():
                    self.tree.unreadable.append((where, "outside the units table"))
            elif isinstance(item, h5g.GroupID):
                members[key] = self.group(item, where, depth + 1)
            elif not isinstance(item, h5d.DatasetID):
                self.tree.unreadable.append((where, "a named data type"))
            elif (value := self.dataset(item, where)) is not None:
                members[key] = value
                self.attributes(item, where)
        return members

    def dataset(self, item: Any, path: str) -> Any:
        settings = item.get_create_plist()
        layout = settings.get_layout()
        if layout == h5d.VIRTUAL or settings.get_external_count():
            what = "is a virtual dataset" if layout == h5d.VIRTUAL else "has external storage"
            raise DataError(f"{path} {what}, which points at other files; nirflow reads only the file it is given")
        shape, stored = item.shape, item.get_type()
        if (dtype := self.supported(stored, shape, path)) is None:
            self.note_rows(item, settings, path)
            return None
        nbytes = math.prod(shape) * dtype.itemsize
        limits.check(max(nbytes, *shape, 0), limits.DECLARED_BYTES, f"the declared size of {path}")
        chunk = settings.get_chunk() if layout == h5d.CHUNKED else None
        cheap = nbytes <= min(_SMALL, self.allowance) and math.prod(chunk or ()) * dtype.itemsize <= 4 * _SMALL
        if cheap or dtype.kind == "O" or not shape or not nbytes:
            self.allowance -= nbytes
            return self.value(shape, stored, lambda out, kind: item.read(h5s.ALL, h5s.ALL, out, kind), not cheap)
        return self.described(item, settings, path, dtype, stored.equal(h5t.py_create(dtype, logical=True)))

    def note_rows(self, item: Any, settings: Any, path: str) -> None:
        stored = item.get_type()
        if isinstance(stored, h5t.TypeVlenID) and len(item.shape or ()) == 1:
            dtype = (inner := stored.get_super()).dtype
            if dtype.kind in "iuf":
                usual = inner.equal(h5t.py_create(dtype)) and self.file.get_create_plist().get_sizes() == (8, 8)
                self.tree.rows[path] = Rows(dtype, self.described(item, settings, path, HEAP_ENTRY, usual))

    def described(self, item: Any, settings: Any, path: str, dtype: Any, usual: bool) -> Dataset:
        """`usual` says that the stored bytes are those of `dtype`."""
        layout = settings.get_layout()
        chunk = settings.get_chunk() if layout == h5d.CHUNKED else None
        filters = tuple(settings.get_filter(i)[0] for i in range(settings.get_nfilters()))
        if missing := [code for code in filters if not h5z.filter_avail(code)]:
            raise DataError(f"{path} is compressed with HDF5 filter {missing[0]}, which is not installed")
        offset = item.get_offset() if layout == h5d.CONTIGUOUS and item.get_storage_size() else None
        # With shuffle alone, an edge chunk that HDF5 left unfiltered could not be told from a filtered one.
        plain = set(filters) <= {DEFLATE, LZF, SHUFFLE, FLETCHER32} and set(filters) != {SHUFFLE}
        plain = plain and filters.count(DEFLATE) + filters.count(LZF) <= 1
        # HDF5 versions disagree on whether addresses count the user block.
        located = (chunk or offset) is not None and not self.file.get_create_plist().get_userblock()
        fill = np.zeros(1, dtype)
        filled = settings.get_fill_time() != h5d.FILL_TIME_NEVER and settings.fill_value_defined() == 2
        if filled and dtype is not HEAP_ENTRY:
            fill[0] = h5py.Dataset(item).fillvalue
        raw_path = path.encode("utf-8", "surrogateescape")
        direct = plain and located and usual
        found = Dataset(raw_path, item.shape, dtype, chunk, filters, offset, direct, fill.tobytes())
        if direct and chunk and math.prod(regions.count(found.shape, chunk)) <= _FEW_CHUNKS:
            return replace(found, table=_chunks(item, self.tick, found))
        return found

    def attributes(self, item: Any, path: str) -> None:
        if not (number := h5a.get_num_attrs(item)):
            return
        self.count(number)
        names: list[bytes] = []
        tracked = item.get_create_plist().get_attr_creation_order()
        h5a.iterate(item, names.append, index_type=h5.INDEX_CRT_ORDER if tracked else h5.INDEX_NAME)
        for name in names:
            self.tick()
            attribute = h5a.open(item, name)
            dtype = self.supported(
                stored := attribute.get_type(), attribute.shape, f"attribute {_text(name)} of {path}"
            )
            if dtype is not None:
                value = self.value(attribute.shape, stored, attribute.read, counted=True)
                self.tree.attributes.setdefault(path, {})[_text(name)] = value

    def supported(self, stored: Any, shape: Any, path: str) -> Any:
        """The dtype of an object, or None once it has been noted as unreadable."""
        dtype = _types(stored.encode())[0]
        if shape is None:
            self.tree.unreadable.append((path, "empty, without a shape"))
        elif dtype.subdtype or (dtype.hasobject and not h5py.check_string_dtype(dtype)):
            self.tree.unreadable.append((path, "made of references, or of nested or variable-length values"))
        else:
            return dtype
        return None

    def value(self, shape: Any, stored: Any, read: Callable[[Any, Any], None], counted: bool) -> Any:
        dtype, in_memory = _types(stored.encode())
        self.hold(math.prod(shape) * dtype.itemsize if counted else 0)
        out = np.zeros(shape, dtype)
        if out.size:
            read(out, in_memory)
        if dtype.kind == "O":
            items = out.reshape(-1)
            self.hold(sum(map(len, items)))
            if dtype.metadata["vlen"] is str:
                items[:] = [_text(item) for item in items]
        # A NumPy scalar has no byte order, no enumeration and no padding, so those stay arrays.
        bare = dtype.kind == "O" or (dtype.isnative and not dtype.metadata and dtype.kind in "biufc")
        return out[()] if not shape and bare else out

    def count(self, objects: int) -> None:
        self.objects += objects
        limits.check(self.objects, limits.OBJECTS, "groups, datasets and attributes in the file")

    def hold(self, nbytes: int) -> None:
        self.held += nbytes
        limits.check(self.held, limits.TEXT_BYTES, "bytes of text and attributes in the file")

    def survey(self) -> None:
        """Look at all links before following an unusual one, visiting each group only once."""
        if self.surveyed:
            return
        self.surveyed = True

        def foreign(name: bytes, info: Any) -> bytes | None:
            self.tick()
            return None if info.type in (h5l.TYPE_HARD, h5l.TYPE_SOFT) else name

        if name := self.top.links.visit(foreign, info=True):
            raise DataError(f"/{_text(name)} is an external link; nirflow reads only the file it is given")
        self.size(self.top, "/", {}, 0)

    def size(self, group: Any, path: str, sizes: dict[int, int | None], depth: int) -> int:
        """How many objects a group stands for once every link is followed."""
        limits.check(depth, limits.DEPTH, f"nesting below {path[:60]}")
        address = h5o.get_info(group).addr
        if address not in sizes:
            sizes[address], total = None, 0
            for name, _, _ in _links(group):
                self.tick()
                where = child(path, _text(name))
                try:
                    item = h5o.open(group, name)
                except (KeyError, RuntimeError):
                    raise DataError(f"{where} is a link that leads nowhere, or in a circle") from None
                total += 1 + (self.size(item, where, sizes, depth + 1) if isinstance(item, h5g.GroupID) else 0)
                limits.check(total, limits.OBJECTS, "groups and datasets in the file, with its links followed")
            sizes[address] = total
        if (known := sizes[address]) is None:
            raise DataError(f"{path} links back to a group that contains it, which makes a cycle")
        return known


@functools.lru_cache(64)
def _types(encoded: bytes) -> tuple[Any, Any]:
    """The dtype for a stored type, and the HDF5 type to read it as."""
    dtype = h5t.decode(encoded).dtype
    return dtype, h5t.py_create(dtype)


def _links(group: Any) -> list[tuple[bytes, int, int]]:
    """The name, kind and address of each link, in the order that h5py lists them."""
    found: list[tuple[bytes, int, int]] = []
    order = h5.INDEX_CRT_ORDER if group.get_create_plist().get_link_creation_order() else h5.INDEX_NAME
    group.links.iterate(lambda name, info: found.append((name, info.type, info.u)), info=True, idx_type=order)
    return found


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")
