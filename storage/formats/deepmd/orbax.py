"""This module reads `.jax`, an Orbax checkpoint, through TensorStore. Its arrays are Zarr in an OCDBT database."""

import base64
import hashlib
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import BusyError, DataError
from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats.deepmd.model import parse_json
from nirflow.storage.formats.folder_base import CHECKPOINT, file_sizes
from nirflow.storage.model.deepmd_tree import SCRIPT, Model, section
from nirflow.storage.model.document import Document, Path, show_path

TREE, SCRIPT_FILE, SHARDING = "state/_METADATA", f"{SCRIPT}/metadata", "state/_sharding"
_ORBAX_FILES = re.compile(rf"state/.*|{SCRIPT_FILE}|{CHECKPOINT}|(\w+/)?commit_success\.txt")
POSITION, KEY = 1, 2
EMPTY: dict[str, Callable[[], Any]] = {"None": lambda: None, "Dict": dict, "List": list}
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
USUAL_PLACEMENT = {"type": "jax.Array", "sharding": '{"sharding_type": "SingleDeviceSharding", "device_str": "cpu:0"}'}


def read(source: Source) -> Document:
    """Read a checkpoint, and give the source a version that covers its files, which a folder's own does not."""
    folder = source.location
    source.stat = before = _version(folder)
    if not folder.volume.remote:
        return load(folder, lazy=True)
    with tempfile.TemporaryDirectory() as copy:
        names = file_sizes(folder)
        for name in filter(_ORBAX_FILES.fullmatch, names):
            if ".." not in name.split("/"):
                write_file(copy, name, folder.volume.read((folder / name).path))
        if _version(folder) != before:
            raise BusyError("the folder changed while it was being read; try again once it is finished")
        return load(folder, lazy=False, local=copy)


def load(folder: Location, lazy: bool, local: str | None = None) -> Document:
    """Load the checkpoint in `folder`. For a remote one, `local` is a copy of it."""
    described, script, about = (_read_json(folder, name) for name in (TREE, SCRIPT_FILE, CHECKPOINT))
    shardings = _read_json(folder, SHARDING) if (folder / SHARDING).stat() else {}
    if described.get("use_ocdbt") is not True:
        raise DataError(f"{TREE} says that the arrays are not in an OCDBT database, as DeePMD-kit's are")
    driver = "zarr3" if described.get("use_zarr3") else "zarr"
    state: Model = {}
    placed = {}
    for entry in section(described, "tree_metadata").values():
        path, kind = _parse_entry(entry)
        name = dotted(path)
        if kind in EMPTY:
            value = EMPTY[kind]()
        else:
            stored = _CheckpointArray(local or folder.path, name, driver)
            value = stored if lazy else InMemory(stored.read())
            if (place := {"type": kind, "sharding": shardings.get(sharding_key(name))}) != USUAL_PLACEMENT:
                placed[name] = place
        _insert(state, path, value)
    found = {CHECKPOINT: about.get("custom_metadata"), TREE: described.get("custom_metadata")}
    custom = {f"custom_metadata in {name}": value for name, value in found.items() if value}
    extras = {name: part for name, part in (("placed", placed), ("custom", custom)) if part}
    sizes = file_sizes(folder)
    document = Document("model", {SCRIPT: script, "state": state}, extras, "jax")
    limits.check(document.nbytes, limits.most_bytes_in(sum(sizes.values())), "bytes in the arrays that it declares")
    document.left_out = [name for name in sizes if not _ORBAX_FILES.fullmatch(name)]
    return document


def _version(folder: Location) -> Stat:
    files = sorted((name, stat.size, stat.version) for name, stat in folder.volume.files(folder.path).items())
    version = hashlib.sha256(ascii(files).encode()).hexdigest() if all(file[2] for file in files) else ""
    return Stat(is_folder=True, size=sum(file[1] for file in files), version=version)


def _read_json(folder: Location, name: str) -> dict[str, Any]:
    if (stat := (folder / name).stat()) is None or stat.is_folder:
        raise DataError(f"the checkpoint is half-written or damaged: it has no {name}")
    limits.check(stat.size, limits.TEXT_BYTES, f"the length of {name}")
    return parse_json(folder.volume.read((folder / name).path), name)


def _parse_entry(entry: Any) -> tuple[Path, str]:
    try:
        keys, kind = entry["key_metadata"], entry["value_metadata"]["value_type"]
        path = tuple({POSITION: int, KEY: str}[key["key_type"]](key["key"]) for key in keys)
    except (LookupError, TypeError, ValueError, OverflowError):
        raise DataError(f"{TREE} is damaged: one of its entries has no valid path or type") from None
    limits.check(len(path), limits.DEPTH, f"nesting in {TREE}")
    if not path or kind not in (*EMPTY, *_ARRAYS):
        raise DataError(f"state/{show_path(path)} is of the type {str(kind)[:40]!r}, which nirflow cannot carry")
    return path, kind


def _insert(node: Any, path: Path, value: Any) -> None:
    for depth, key in enumerate(path):
        last = depth == len(path) - 1
        item = value
        if not last:
            item = [] if isinstance(path[depth + 1], int) else {}
        is_there = (isinstance(node, dict) and key in node) or (isinstance(node, list) and key in range(len(node)))
        if isinstance(node, dict) and isinstance(key, str) and not is_there:
            node[key] = item
        elif isinstance(node, list) and key == len(node):
            node.append(item)
        elif last or not is_there:
            raise DataError(f"{TREE} is damaged: {show_path(path)} comes twice, or something before it is missing")
        node = node[key]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def sharding_key(name: str) -> str:
    return base64.urlsafe_b64encode(name.encode(errors="replace")).decode()


def tensorstore() -> Any:
    """Import TensorStore only once it is needed, because that is slow."""
    import tensorstore as library

    return library


def spec_of(folder: str, name: str, driver: str) -> dict[str, Any]:
    database = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/state/"}, "path": f"{name}/"}
    return {"driver": driver, "kvstore": database, "store_data_equal_to_fill_value": True}


def short_cause(error: Exception) -> str:
    return str(error).partition(" [")[0].rpartition(": ")[2][:120]


class _CheckpointArray(Array):
    def __init__(self, folder: str, name: str, driver: str) -> None:
        # A chunk that is absent would otherwise be read as zeros.
        self.name, self.spec = name, spec_of(folder, name, driver) | {"fill_missing_data_reads": False}
        with self._opened() as store:
            dtype, chunk = store.dtype.numpy_dtype, tuple(store.chunk_layout.read_chunk.shape or ())
            if dtype.kind not in "biufc" and dtype.isbuiltin != 2:
                raise DataError(f"the array {name} has the dtype {dtype}; expected numbers")
            super().__init__(store.shape, dtype, chunk, math.prod(chunk) * dtype.itemsize)

    def read_into(self, region: Region, out: Values) -> None:
        with self._opened() as store:
            out[...] = store[region].read().result()

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        library = tensorstore()
        try:
            yield library.open(self.spec, read=True).result()
        except (ValueError, TypeError, IndexError) as error:
            cause = "is missing" if str(error).startswith("NOT_FOUND") else "is damaged"
            raise DataError(f"the array {self.name} {cause}: {short_cause(error)}") from None


def write_file(folder: str, name: str, data: bytes) -> None:
    path = f"{folder}/{name}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)
