"""This module reads and writes OpenFL's `.pbuf`, one bare ModelProto. Only its metadata shows the pipeline."""

import io
import itertools
import re
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.openfl import protos
from nirflow.storage.formats.tensors import sets
from nirflow.storage.formats.tensors.stream import FileSegment, StreamDraft
from nirflow.storage.model.document import EXTRAS, Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions

_OPENING = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n")  # a tensor, its length, and its name
_MOST_FIELDS = 10_000  # of one tensor


class OpenFL(Format):
    """`extras["openfl"]` has each tensor's round_number, tags, report and lossless. For a compressed one it also has
    the pipeline, and the metadata and data as they were, which are written again while its values are unchanged."""

    name = "openfl"
    suffixes = (".pbuf",)
    kinds = sets.KINDS

    def recognises(self, source: Source) -> bool:
        if source.stat.is_folder or not _OPENING.match(source.read(0, 7)):
            return False
        if source.location.name.lower().endswith(self.suffixes):  # so that damage gets its own error
            return True
        try:
            file = io.BufferedReader(SourceFile(source))
            numbers = {field.number for field in _fields(file, next(protos.scan_fields(file, 0, source.stat.size)))}
        except DataError:
            return False
        return protos.METADATA in numbers and max(numbers) <= protos.DATA

    def read(self, source: Source) -> Document:
        from nirflow.storage.formats.openfl import decode, model

        file = io.BufferedReader(SourceFile(source), 64 * limits.KIB)
        document = Document("tensors", {}, {self.name: {}}, self.name)
        for count, record in enumerate(protos.scan_fields(file, 0, source.stat.size), 1):
            limits.check(count, limits.OBJECTS, "the number of tensors")
            if record.number != protos.TENSORS:
                raise DataError(f"the file is damaged, or no ModelProto: it has a field {record.number}")
            fields = _fields(file, record)
            header = _header(file, [field for field in fields if field.number < protos.METADATA])
            if (name := header.name) in document.tree:
                raise DataError(f"the name {name!r:.80} occurs twice")
            packed = decode.WireTensor(*_payload(source, fields, name))
            layout, document.tree[name] = decode.unpack(name, packed)
            noted = {key: getattr(header, key) for key in model.HEADER} | {"tags": list(header.tags)}
            document.extras[self.name][name] = model.note(noted, layout, packed)
            document.left_out += [f"field {field.number} of {name}" for field in fields if field.number > protos.DATA]
        return document

    def adapt(self, document: Document) -> Document:
        from nirflow.storage.formats.openfl import model

        adapted = model.adapt(document)
        size = sum(len(segment.before) + segment.array.nbytes for segment in self._segments(adapted))
        limits.check(size, 2 * limits.GIB - 1, "the bytes of one protobuf message")
        return adapted

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        return StreamDraft(self._segments(document), b"", options)

    def _segments(self, document: Document) -> list[FileSegment]:
        from nirflow.storage.formats.openfl import encode, model

        segments = []
        for name, array in document.tree.items():
            noted, path = document.extras[self.name][name], (EXTRAS, self.name, name)
            try:
                header = protos.serialise("NamedTensor", name=name, **{key: noted[key] for key in model.HEADER})
            except (TypeError, ValueError) as error:
                raise DataError(f"OpenFL cannot hold the round number or tags of {name}: {error}") from None
            metadata = noted["metadata"] if "data" in noted else encode.raw_metadata(name, array)
            where, data = ((*path, "data"), noted["data"]) if "data" in noted else ((name,), array)
            between = protos.field_prefix(protos.DATA, data.nbytes) if data.nbytes else b""
            opening = protos.field_prefix(protos.TENSORS, len(header) + metadata.nbytes + len(between) + data.nbytes)
            segments.append(FileSegment(opening + header, (*path, "metadata"), metadata))
            segments.append(FileSegment(between, where, data))
        return segments


def _fields(file: io.BufferedIOBase, record: protos.ProtoField) -> list[protos.ProtoField]:
    fields = list(itertools.islice(protos.scan_fields(file, record.body, record.stop), _MOST_FIELDS + 1))
    limits.check(len(fields), _MOST_FIELDS, "the number of one tensor's fields")
    return fields


def _header(file: io.BufferedIOBase, fields: list[protos.ProtoField]) -> Any:
    limits.check(sum(field.stop - field.start for field in fields), limits.MIB, "the bytes of a name and its tags")
    parts = []
    for field in fields:
        file.seek(field.start)
        parts.append(file.read(field.stop - field.start))
    return protos.parse("NamedTensor", b"".join(parts))


def _payload(source: Source, fields: list[protos.ProtoField], name: str) -> list[Array]:
    """Return the metadata fields and the data, which are left in the file."""
    entries, data = ([field for field in fields if field.number == n] for n in (protos.METADATA, protos.DATA))
    if len(data) > 1 or any(one.stop != other.start for one, other in itertools.pairwise(entries)):
        raise DataError(f"the fields of {name} are repeated or out of order")
    metadata_span = (entries[0].start, entries[-1].stop) if entries else (0, 0)
    data_span = (data[0].body, data[0].stop) if data else (0, 0)
    return [Contiguous(source, start, (stop - start,), np.dtype("u1")) for start, stop in (metadata_span, data_span)]
