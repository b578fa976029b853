"""This module reads and writes safetensors: a JSON header's length, the header, and the tensors with no gap."""

import functools
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.tensors import sets
from nirflow.storage.formats.tensors.stream import FileSegment, StreamDraft
from nirflow.storage.model.document import ORDER, Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions

_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}


class Safetensors(Format):
    """`extras["safetensors"]` is the file's metadata. A header that is not as we would write it is kept too."""

    name = "safetensors"
    suffixes = (".safetensors",)
    kinds = sets.KINDS

    def recognises(self, source: Source) -> bool:
        head = b"" if source.stat.is_folder else source.read(0, 9)
        return head[8:] == b"{" and 2 <= int.from_bytes(head[:8], "little") < 2**32

    def read(self, source: Source) -> Document:
        length = int.from_bytes(source.read(0, 8), "little")
        limits.check(length, limits.TEXT_BYTES, "the length of the header")
        if 8 + length > source.stat.size:
            raise DataError(f"the file is truncated: it ends within its header of {length:,} bytes")
        try:
            header = source.read(8, 8 + length).decode()
        except UnicodeDecodeError:
            raise DataError("the header is not UTF-8") from None
        entries, metadata = _parse_header(header)
        tree = {name: Contiguous(source, 8 + length + e.start, e.shape, e.dtype) for name, e in entries.items()}
        if spare := source.stat.size - 8 - length - sum(array.nbytes for array in tree.values()):
            raise DataError(f"the file has {spare:,} bytes after its last tensor")
        document = Document("tensors", tree, {} if metadata is None else {self.name: metadata}, self.name)
        return _with_header(document, header)

    def adapt(self, document: Document) -> Document:
        flat = sets.with_dtypes(sets.tensor_set(document, self.name), self.name, lambda dtype: dtype.name in _CODES)
        if _METADATA in flat.tree:
            raise DataError(f"safetensors cannot hold a tensor named {_METADATA}")
        metadata = flat.extras.get(self.name)
        _check_metadata(metadata)
        with suppress(DataError, LookupError, TypeError):  # no header was kept, or none that is sound
            header = document.extras[ORDER][self.name]
            entries, noted = _parse_header(header)
            if _outline(entries) == _outline(flat.tree) and noted == metadata:
                return _with_header(flat, header)
        return flat

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        header = document.extras[ORDER][self.name] if ORDER in document.extras else _make_header(document)
        entries, text = _parse_header(header)[0], header.encode()
        limits.check(len(text), limits.TEXT_BYTES, "the length of the header")
        start = len(text).to_bytes(8, "little") + text
        names = sorted(entries, key=lambda name: entries[name].start)
        segments = [FileSegment(b"" if i else start, (name,), document.tree[name]) for i, name in enumerate(names)]
        return StreamDraft(segments, b"" if names else start, options)


@dataclass(frozen=True)
class _HeaderEntry:
    dtype: np.dtype[Any]
    shape: Shape
    start: int
    stop: int


def _parse_header(header: str) -> tuple[dict[str, _HeaderEntry], dict[str, str] | None]:
    try:
        members = dict(json.loads(header, object_pairs_hook=sets.unique_keys))
    except (ValueError, RecursionError) as error:
        raise DataError(f"the header is not valid JSON: {error}") from None
    limits.check(len(members), limits.OBJECTS, "the number of tensors")
    metadata = members.pop(_METADATA, None)
    _check_metadata(metadata)
    entries, end = {name: _parse_entry(name, member) for name, member in members.items()}, 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop)):
        if entry.start != end:
            raise DataError(f"{name} starts at byte {entry.start:,}, but the tensors before it end at {end:,}")
        end = entry.stop
    return entries, metadata


def _parse_entry(name: str, member: Any) -> _HeaderEntry:
    match member:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(stop)]}:
            if code not in _DTYPES:
                raise DataError(f"{name} has the dtype {code!r:.40}; the known ones are {', '.join(_DTYPES)}")
            entry = _HeaderEntry(_dtype(code), sets.declared_shape(shape, name), start, stop)
            sets.check_size(name, entry.shape, entry.dtype, stop - start)
            return entry
    raise DataError(f"the header's entry for {name} lacks a dtype, a shape or two data_offsets")


@functools.cache
def _dtype(code: str) -> np.dtype[Any]:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, _DTYPES[code], _DTYPES[code]))


def _check_metadata(metadata: Any) -> None:
    is_text = isinstance(metadata, dict) and all(isinstance(item, str) for pair in metadata.items() for item in pair)
    if metadata is not None and not is_text:
        raise DataError(f"the metadata of safetensors maps text to text, found {metadata!r:.80}")


def _make_header(document: Document) -> str:
    """Make the header. Names keep their order, but the widest types lie first, so that every tensor is aligned."""
    members: dict[str, Any] = {_METADATA: document.extras["safetensors"]} if "safetensors" in document.extras else {}
    members |= dict.fromkeys(document.tree)
    at = 0
    for name, array in sorted(document.tree.items(), key=lambda item: -item[1].dtype.itemsize):
        offsets = [at, at + array.nbytes]
        at += array.nbytes
        members[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(members, separators=(",", ":"))
    return text + " " * (-len(text) % 8)


def _with_header(document: Document, header: str) -> Document:
    if header != _make_header(document):
        document.extras[ORDER] = {"safetensors": header}
    return document


def _outline(tensors: dict[str, Any]) -> list[tuple[str, Shape, np.dtype[Any]]]:
    return [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
