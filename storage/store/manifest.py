"""This module holds a store's manifest. It is kept in the root's attributes, and all other metadata follows from it."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes, regions
from nirflow.storage.arrays.tiling import Tiling
from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.store.blosc import BLOCK, Codec
from nirflow.storage.store.keys import METADATA, join

VERSION = 1
"""This is the format version that is written. `_READERS` has the versions that are read."""

_SAFE_PATH = re.compile(r"[\w\-][\w.~\-]*(/[\w\-][\w.~\-]*)*")
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


@dataclass
class ArrayEntry:
    """An ArrayEntry describes one array. Its objects are its shards, row-major, each as its size and digest."""

    path: str
    dtype: dtypes.DType
    tiling: Tiling
    codec: Codec | None
    dimensions: list[str]
    attributes: dict[str, Any]
    objects: list[tuple[int, str]] = field(default_factory=list)
    bounds: list[Any] = field(default_factory=list)
    """For the times of long samples, these are each chunk's least and greatest, so that a window reads few chunks."""

    @property
    def held(self) -> tuple[dtypes.DType, tuple[int, ...]]:
        return dtypes.storage_type(self.dtype)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.tiling.chunk + self.held[1]) * self.held[0].itemsize

    def key(self, number: int) -> str:
        return ".".join([f"{self.path}/c", *map(str, self.tiling.index(number) + (0,) * len(self.held[1]))])

    def metadata(self) -> bytes:
        dtype, last = self.held
        codecs: list[Any] = [_BYTES, _CRC]
        if self.codec:
            sizes = {"typesize": dtype.itemsize, "blocksize": BLOCK}
            codecs.insert(1, {"name": "blosc", "configuration": self.codec._asdict() | sizes})
        if self.tiling.block != self.tiling.chunk:
            inner = {"chunk_shape": self.tiling.chunk + last, "codecs": codecs}
            index = {"index_codecs": [_BYTES, _CRC], "index_location": "end"}
            codecs = [{"name": "sharding_indexed", "configuration": inner | index}]
        return _json({
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.tiling.shape + last,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.tiling.block + last}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0.0, 0.0], "f": 0.0}.get(dtype.kind, 0),
            "codecs": codecs,
            "dimension_names": self.dimensions,
            "attributes": self.attributes,
        })  # fmt: skip

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "dtype": dtypes.to_json(self.dtype),
            "shape": self.tiling.shape,
            "shard": self.tiling.block,
            "chunk": self.tiling.chunk,
            "blosc": self.codec,
            "dimensions": self.dimensions,
            "attributes": self.attributes,
            "objects": self.objects,
        } | ({"bounds": self.bounds} if self.bounds else {})

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "ArrayEntry":
        shape, shard, chunk = (tuple(body[name]) for name in ("shape", "shard", "chunk"))
        entry = cls(
            _checked_path(body["path"]),
            dtypes.from_json(body["dtype"]),
            Tiling(shape, shard, chunk),
            Codec(*body["blosc"]) if body["blosc"] else None,
            body["dimensions"],
            body["attributes"],
            [(max(0, int(size)), str(digest)) for size, digest in body["objects"]],
            body.get("bounds", []),
        )
        whole = all(type(n) is int and n >= 0 for n in shape + shard + chunk) and len(shape) == len(shard) <= 32
        if not whole or any(s % c or not s for s, c in zip(shard, chunk, strict=True)):
            raise ValueError(f"{entry.path} has no valid shape")
        declared = math.prod(n or 1 for n in shape) * entry.dtype.itemsize
        limits.check(declared, limits.DECLARED_BYTES, f"the declared size of {entry.path}")
        limits.check(entry.chunk_bytes, limits.STORE_CHUNK_BYTES, f"the chunk size of {entry.path}")
        limits.check(math.prod(regions.count(shard, chunk)), 2**20, f"chunks in a shard of {entry.path}")
        if entry.dtype.hasobject or entry.dtype.subdtype or not declared or len(entry.objects) != len(entry.tiling):
            raise ValueError(f"{entry.path} has no valid type or objects")
        return entry


@dataclass
class Manifest:
    document: dict[str, Any]
    """This has the document's kind and origin, and the descriptions of its tree and extras."""
    entries: list[ArrayEntry]
    groups: dict[str, dict[str, Any]]
    """These are the attributes of every group but the root, by path."""
    provenance: dict[str, Any]

    @cached_property
    def root(self) -> bytes:
        arrays = [entry.to_json() for entry in self.entries]
        body = {"version": VERSION, "document": self.document, "provenance": self.provenance}
        body |= {"groups": self.groups, "arrays": arrays}
        data = _group_metadata({"nirflow": body | {"checksum": _checksum(body)}})
        limits.check(len(data), limits.RECORD_BYTES, "bytes of names, scalars and text in the document")
        return data

    @cached_property
    def metadata(self) -> tuple[dict[str, bytes], dict[str, bytes]]:
        """This is the metadata of the arrays, and that of the groups from the deepest up, by key."""
        deepest_first = sorted(self.groups, key=lambda path: -path.count("/"))
        return (
            {join(entry.path, METADATA): entry.metadata() for entry in self.entries},
            {join(path, METADATA): _group_metadata(self.groups[path]) for path in deepest_first},
        )

    def objects(self) -> dict[str, int]:
        """Return the size of every chunk and shard, by key."""
        return {entry.key(n): size for entry in self.entries for n, (size, _) in enumerate(entry.objects)}

    @property
    def nbytes(self) -> int:
        """This is the size of the whole store."""
        chunks = sum(size for entry in self.entries for size, _ in entry.objects)
        return len(self.root) + chunks + sum(len(data) for part in self.metadata for data in part.values())

    @classmethod
    def parse(cls, root: bytes) -> "Manifest":
        with trusting_manifest():
            attributes = json.loads(root).get("attributes", {})
            if "nirflow" not in attributes:
                raise DataError(f"{METADATA} has no nirflow record: another tool wrote this store, or it is damaged")
            body = dict(attributes["nirflow"])
            if body.pop("checksum") != _checksum(body):
                raise ValueError("its checksum does not match")
            for version, read in _READERS.items():
                if body["version"] == version:
                    return read(body)
            raise DataError(f"the store has format version {body['version']}; upgrade nirflow to read it")


def _read_version_1(body: dict[str, Any]) -> Manifest:
    limits.check(len(body["arrays"]) + len(body["groups"]), limits.OBJECTS, "arrays and groups")
    groups = {_checked_path(path): attributes for path, attributes in body["groups"].items()}
    entries = [ArrayEntry.from_json(entry) for entry in body["arrays"]]
    return Manifest(dict(body["document"]), entries, groups, dict(body["provenance"]))


_READERS: dict[int, Callable[[dict[str, Any]], Manifest]] = {1: _read_version_1}


@contextmanager
def trusting_manifest() -> Iterator[None]:
    """Report a damaged manifest if code that takes it at its word fails."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise DamageError(f"the store's record, {METADATA}, is damaged: {error}") from None


def _checked_path(path: str) -> str:
    if not _SAFE_PATH.fullmatch(path):
        raise ValueError(f"{path!r} is not a path inside the store")
    return path


def _group_metadata(attributes: dict[str, Any]) -> bytes:
    return _json({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def _json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def _checksum(body: dict[str, Any]) -> str:
    """Hash a canonical form, so that the store still opens after another tool has rewritten the root."""
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
