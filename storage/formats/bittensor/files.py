"""This module reads and writes JSON files of Bittensor tensors without ever holding a buffer whole."""

import io
import json
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pybase64
from attrs import evolve

from nirflow.storage import limits
from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.flat import FlatArray
from nirflow.storage.errors import DataError, naming
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.formats.bittensor.envelope import DTYPES, Envelope, decode_span, parse_envelope
from nirflow.storage.formats.tensors import sets
from nirflow.storage.formats.tensors.stream import FileSegment, StreamDraft, Write
from nirflow.storage.limits import KIB, MIB
from nirflow.storage.model.document import Document
from nirflow.storage.writing import WriteOptions

FORMAT, ALONE = "bittensor", "tensor"

_FIELDS = ("buffer", "dtype", "shape")
_BUFFER = re.compile(rb'"buffer"\s*:\s*"')


def read(source: Source) -> Document:
    outline, buffers = _outline(source)
    try:
        members = json.loads(outline, object_pairs_hook=sets.unique_keys)
    except (ValueError, RecursionError) as error:
        raise DataError(f"the file is not valid JSON, or is truncated: {getattr(error, 'msg', error)}") from None
    mapping = not isinstance(members.get("buffer"), str)
    tree: dict[str, Array] = {}
    found, left_out = {}, []
    for name, member in (members if mapping else {ALONE: members}).items():
        if not isinstance(member, dict) or "buffer" not in member:
            left_out.append(name)
            continue
        if not isinstance(buffer := member["buffer"], str):
            raise DataError(f"the buffer of {name} is {buffer!r:.40}; expected base64")
        text = buffers.get(buffer) or _BufferText(buffer, 0, len(buffer))
        found[name], start = parse_envelope(name, text, text.length, member.get("dtype"), member.get("shape"))
        tree[name] = _BufferArray(text, start, found[name], name)
        left_out += [f"{name}/{key}" for key in member if key not in _FIELDS]
    return Document("tensors", tree, _extras(found, mapping), FORMAT, left_out=left_out)


@dataclass(frozen=True)
class _BufferText:
    """This reads a buffer's characters: from the file, or from memory if JSON's escapes had to be undone."""

    holder: Source | str
    offset: int
    length: int

    def __call__(self, start: int, stop: int) -> str | bytes:
        if isinstance(self.holder, str):
            return self.holder[start:stop]
        with naming(self.holder.location), self.holder.checking_unchanged():
            return self.holder.read(self.offset + start, self.offset + stop)


def _outline(source: Source) -> tuple[bytearray, dict[str, _BufferText]]:
    """Return the file with a short mark in place of each buffer, and what the marks stand for."""
    file = io.BufferedReader(SourceFile(source), MIB)
    outline, buffers = bytearray(), dict[str, _BufferText]()
    while chunk := file.read(4 * KIB):
        found = _BUFFER.search(chunk)
        taken = found.end() if found else len(chunk) - 64 * (len(chunk) == 4 * KIB)  # a key may lie across the cut
        outline += chunk[:taken]
        start = file.seek(taken - len(chunk), io.SEEK_CUR)
        if found and (length := _plain_length(file)):
            mark = f"{source.token}:{len(buffers)}"
            buffers[mark] = _BufferText(source, start, length)
            outline += mark.encode()
            start += length
        file.seek(start)
        limits.check(len(outline), limits.TEXT_BYTES, "the JSON beside its buffers, or in buffers with escapes")
    return outline, buffers


def _plain_length(file: io.BufferedIOBase) -> int:
    """Return the length of the string whose opening quote has just been read, or 0 if it has escapes."""
    length = 0
    while chunk := file.read(min(max(length, 4 * KIB), 256 * KIB)):
        end = chunk.find(b'"')
        if chunk.find(b"\\", 0, len(chunk) if end < 0 else end) >= 0:
            return 0
        if end >= 0:
            return length + end
        length += len(chunk)
    raise DataError("the file is truncated: it ends within a buffer")


class _BufferArray(FlatArray):
    def __init__(self, text: _BufferText, start: int, envelope: Envelope, name: str) -> None:
        shape, dtype = envelope.shape, envelope.dtype
        super().__init__(shape, dtype, regions.grown((1,) * len(shape), shape, 64 * KIB // dtype.itemsize))
        self.text, self.start, self.name = text, start, name

    def fill(self, start: int, out: Values) -> None:
        target, first = out.view(np.uint8), self.start + start * out.itemsize
        for at in range(0, target.size, MIB):
            stop = min(at + MIB, target.size)
            target[at:stop] = np.frombuffer(decode_span(self.text, first + at, first + stop, self.name), np.uint8)


def _extras(found: dict[str, Envelope], mapping: bool) -> dict[str, Any]:
    """Return the extras that say how the tensors are written, where that is not the default."""
    notes = {
        "torch": [name for name, envelope in found.items() if envelope.is_torch],
        "scalars": [name for name, envelope in found.items() if envelope.is_scalar],
        "mapping": mapping and list(found) == [ALONE],
    }
    return {FORMAT: {key: note for key, note in notes.items() if note}} if any(notes.values()) else {}


def adapt(document: Document) -> Document:
    flat = sets.with_dtypes(sets.tensor_set(document, FORMAT), FORMAT, lambda dtype: dtype.name in DTYPES)
    if not flat.tree:
        raise DataError("there is no array to write")
    return evolve(flat, extras=_extras(_envelopes(flat), _is_mapping(flat)))


def _envelopes(document: Document) -> dict[str, Envelope]:
    torch, scalars = (set(document.extras.get(FORMAT, {}).get(key, ())) for key in ("torch", "scalars"))
    return {
        name: Envelope(array.dtype, array.shape, name in torch, name in scalars and not array.ndim)
        for name, array in document.tree.items()
    }


def _is_mapping(document: Document) -> bool:
    return list(document.tree) != [ALONE] or bool(document.extras.get(FORMAT, {}).get("mapping"))


def draft(document: Document, options: WriteOptions) -> StreamDraft:
    mapping, segments = _is_mapping(document), list[FileSegment]()
    for name, envelope in _envelopes(document).items():
        array, key = document.tree[name], ("," if segments else "{") + json.dumps(name) + ":"
        before, after = (text.encode() for text in envelope.json_around_buffer())
        head = envelope.head(array.nbytes)
        segments.append(_Base64Segment(key.encode() * mapping + before, (name,), array, head, after))
    return StreamDraft(segments, b"}" * mapping, options)


@dataclass(frozen=True)
class _Base64Segment(FileSegment):
    head: bytes
    after: bytes
    waiting: bytearray = field(default_factory=bytearray)
    """These bytes do not yet make a group of three."""

    def open(self, write: Write) -> None:
        write(self.before)
        self.waiting[:] = self.head

    def put(self, data: bytes, write: Write) -> None:
        for at in range(0, len(data), MIB):
            self.waiting.extend(memoryview(data)[at : at + MIB])
            whole = len(self.waiting) // 3 * 3
            write(pybase64.b64encode(memoryview(self.waiting)[:whole]))
            del self.waiting[:whole]

    def close(self, write: Write) -> None:
        write(pybase64.b64encode(self.waiting) + self.after)
