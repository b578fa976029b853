"""The store as one uncompressed zip file (`.zarr.zip`).

The record covers the members' bytes. The zip's comment is a checksum of all the bytes between them.
"""

import hashlib
import os
import struct
import zipfile
from collections.abc import Iterator, Sequence

from nirflow.storage import limits
from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.files.local import start_writeback
from nirflow.storage.files.location import locate
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.files.volume import Bytes, Range, Stat
from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.store.keys import METADATA
from nirflow.storage.store.layout import Receipt, StoreLayout, encode
from nirflow.storage.store.manifest import Manifest
from nirflow.storage.store.reader import Store
from nirflow.storage.writing import Block, Draft, FileDraft, WriteOptions, Writing, bundle_blocks

_COMMENT = 16
_END = b"PK\x05\x06"


class ZarrZip(Format):
    name = "zarr.zip"
    suffixes = (".zarr.zip",)
    kinds = ("graph", "recording", "model", "tensors")
    is_store = True

    def recognises(self, source: Source) -> bool:
        if source.stat.is_folder:
            return False
        if source.location.name.lower().endswith(self.suffixes):
            return source.read(0, 2) == b"PK"
        return source.read(0, 4) == b"PK\x03\x04" and METADATA in _members(source)

    def store(self, source: Source) -> Store:
        if "store" not in source.parsed:
            objects = _ZipObjects(source)
            limits.check(objects.sizes().get(METADATA, 0), limits.RECORD_BYTES, f"the size of {METADATA}")
            if (root := objects.read(METADATA)) is None:
                raise DataError(f"the zip file has no {METADATA} at its top, so it is no store")
            source.parsed["store"] = Store(objects, root, Manifest.parse(root))
        store: Store = source.parsed["store"]
        return store

    def read(self, source: Source) -> Document:
        return self.store(source).document(source.plain)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        return _ZipDraft(StoreLayout(document, options, executor))


def _members(source: Source) -> dict[str, zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(SourceFile(source)) as archive:
            return {info.filename: info for info in archive.infolist() if not info.is_dir()}
    except (zipfile.BadZipFile, IndexError, NotImplementedError, OSError, ValueError, struct.error) as error:
        raise DamageError(f"the zip file is truncated or damaged: {error}") from None


class _ZipObjects:
    def __init__(self, source: Source) -> None:
        self.source, self.location = source, source.location
        members = _members(source)
        if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
            raise DataError("the zip file's members are compressed, so they cannot be read in part; unzip it first")
        self.members = {key: (max(0, info.header_offset), info.file_size) for key, info in members.items()}
        self.starts: dict[str, int] = {}

    def sizes(self, expected: Sequence[str] = ()) -> dict[str, int]:
        return {key: size for key, (_, size) in self.members.items()}

    def read(self, key: str) -> bytes | None:
        return bytes(next(self.ranges([(key, 0, self.members[key][1])]))) if key in self.members else None

    def ranges(self, wanted: Sequence[Range]) -> Iterator[Bytes]:
        self._find([key for key, _, _ in wanted])
        spans = [(self.starts[key] + start, self.starts[key] + stop) for key, start, stop in wanted]
        return self.source.ranges(spans)

    def flaw(self) -> str | None:
        end = self.source.read(max(0, self.source.stat.size - 22 - _COMMENT), self.source.stat.size)
        if end[-22:].startswith(_END) and end.endswith(b"\0\0"):
            return None  # zipped by another tool
        return None if end[-_COMMENT:] == self.checksum() else "has damaged headers"

    def checksum(self) -> bytes:
        self._find(list(self.members))
        edges = sorted(edge for key, start in self.starts.items() for edge in (start, start + self.members[key][1]))
        digest = hashlib.sha256()
        edges = [0, *edges, max(edges[-1], self.source.stat.size - _COMMENT)]
        for gap in self.source.ranges(list(zip(edges[::2], edges[1::2]))):
            digest.update(gap)
        return digest.hexdigest()[:_COMMENT].encode()

    def _find(self, keys: list[str]) -> None:
        """A member's bytes start after its own header, whose length only that header gives."""
        unknown = [key for key in dict.fromkeys(keys) if key not in self.starts]
        if missing := [key for key in unknown if key not in self.members]:
            raise FileNotFoundError(0, "not found", missing[0])
        spans = [(self.members[key][0] + 26, self.members[key][0] + 30) for key in unknown]
        for key, (_, stop), lengths in zip(unknown, spans, self.source.ranges(spans)):
            self.starts[key] = stop + sum(struct.unpack("<HH", bytes(lengths).ljust(4, b"\0")))


class _ZipDraft(FileDraft):
    def __init__(self, layout: StoreLayout) -> None:
        self.layout, self.pieces = layout, layout.pieces

    def write(self, path: str, writing: Writing) -> None:
        receipts: list[Receipt] = []
        with open(path, "r+b") as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = b"0" * _COMMENT

            def add(key: str, parts: Sequence[Bytes]) -> None:
                info = zipfile.ZipInfo(key)  # dated 1980, so that the bytes depend on the content alone
                info.file_size, info.external_attr = sum(map(len, parts)), 0o644 << 16
                with archive.open(info, "w") as member:
                    for part in parts:
                        member.write(part)
                if info.file_size > limits.MIB:
                    start_writeback(file.fileno())

            def take(encoded: list[tuple[list[Bytes], Receipt, int]]) -> None:
                for parts, receipt, nbytes in encoded:
                    add(self.layout.entries[receipt.position].key(receipt.number), parts)
                    receipts.append(receipt)
                    writing.advance(nbytes, False)

            writing.executor.each(_encode, bundle_blocks(writing.blocks(self.pieces)), take, self.cost)
            record = self.layout.record(receipts, writing)
            arrays, groups = record.metadata
            for key, data in (arrays | groups | {METADATA: record.root}).items():
                add(key, [data])
        checksum = _ZipObjects(Source(locate(path), Stat(False, os.path.getsize(path)))).checksum()
        with open(path, "r+b") as file:
            file.seek(-_COMMENT, os.SEEK_END)
            file.write(checksum)


def _encode(blocks: list[Block]) -> list[tuple[list[Bytes], Receipt, int]]:
    return [(*encode(block), block.nbytes) for block in blocks]
