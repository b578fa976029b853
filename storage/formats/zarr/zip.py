"""This module offers the store as one uncompressed zip file (`.zarr.zip`).

The manifest covers the members' bytes. The zip's comment is a checksum of all the bytes between them.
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
from nirflow.storage.files.zip_member import HEADER_BYTES, HEADER_SIGNATURE, data_start
from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.store.keys import METADATA
from nirflow.storage.store.layout import Receipt, StoreLayout, encode_block
from nirflow.storage.store.manifest import Manifest
from nirflow.storage.store.reader import Store
from nirflow.storage.writing import Block, Draft, FileDraft, WriteOptions, Writing, bundle_blocks

_COMMENT_BYTES = 16
_END_SIGNATURE = b"PK\x05\x06"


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
        return source.read(0, 4) == HEADER_SIGNATURE and METADATA in _members(source)

    def store(self, source: Source) -> Store:
        return source.parse_once("store", _open_store)

    def read(self, source: Source) -> Document:
        return self.store(source).document(source.plain)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        return _ZipDraft(StoreLayout(document, options, executor))


def _open_store(source: Source) -> Store:
    objects = _ZipObjects(source)
    limits.check(objects.sizes().get(METADATA, 0), limits.RECORD_BYTES, f"the size of {METADATA}")
    if (root := objects.read(METADATA)) is None:
        raise DataError(f"the zip file has no {METADATA} at its top, so it is no store")
    return Store(objects, root, Manifest.parse(root))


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
        self._find_starts([key for key, _, _ in wanted])
        spans = [(self.starts[key] + start, self.starts[key] + stop) for key, start, stop in wanted]
        return self.source.ranges(spans)

    def flaw(self) -> str | None:
        end = self.source.read(max(0, self.source.stat.size - 22 - _COMMENT_BYTES), self.source.stat.size)
        if end[-22:].startswith(_END_SIGNATURE) and end.endswith(b"\0\0"):
            return None  # zipped by another tool
        return None if end[-_COMMENT_BYTES:] == self.checksum() else "has damaged headers"

    def checksum(self) -> bytes:
        self._find_starts(list(self.members))
        edges = sorted(edge for key, start in self.starts.items() for edge in (start, start + self.members[key][1]))
        digest = hashlib.sha256()
        edges = [0, *edges, max(edges[-1], self.source.stat.size - _COMMENT_BYTES)]
        for gap in self.source.ranges(list(zip(edges[::2], edges[1::2]))):
            digest.update(gap)
        return digest.hexdigest()[:_COMMENT_BYTES].encode()

    def _find_starts(self, keys: list[str]) -> None:
        """Note where these members' bytes start, which only each one's own header says."""
        unknown = [key for key in dict.fromkeys(keys) if key not in self.starts]
        if missing := [key for key in unknown if key not in self.members]:
            raise FileNotFoundError(0, "not found", missing[0])
        offsets = [self.members[key][0] for key in unknown]
        headers = self.source.ranges([(offset, offset + HEADER_BYTES) for offset in offsets])
        self.starts.update(zip(unknown, map(data_start, offsets, headers)))


class _ZipDraft(FileDraft):
    def __init__(self, layout: StoreLayout) -> None:
        self.layout, self.outputs = layout, layout.outputs

    def write(self, path: str, writing: Writing) -> None:
        receipts: list[Receipt] = []
        with open(path, "r+b") as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = b"0" * _COMMENT_BYTES

            def add(key: str, parts: Sequence[Bytes]) -> None:
                info = zipfile.ZipInfo(key)  # dated 1980, so that the bytes depend on the content alone
                info.file_size, info.external_attr = sum(map(len, parts)), 0o644 << 16
                with archive.open(info, "w") as member:
                    for part in parts:
                        member.write(part)
                if info.file_size > limits.MIB:
                    start_writeback(file.fileno())

            def add_shards(encoded: list[tuple[list[Bytes], Receipt, int]]) -> None:
                for parts, receipt, nbytes in encoded:
                    add(self.layout.entries[receipt.position].key(receipt.number), parts)
                    receipts.append(receipt)
                    writing.advance(nbytes, False)

            writing.executor.each(_encode, bundle_blocks(writing.blocks(self.outputs)), add_shards, self.cost)
            manifest = self.layout.make_manifest(receipts, writing)
            arrays, groups = manifest.metadata
            for key, data in (arrays | groups | {METADATA: manifest.root}).items():
                add(key, [data])
        checksum = _ZipObjects(Source(locate(path), Stat(False, os.path.getsize(path)))).checksum()
        with open(path, "r+b") as file:
            file.seek(-_COMMENT_BYTES, os.SEEK_END)
            file.write(checksum)


def _encode(blocks: list[Block]) -> list[tuple[list[Bytes], Receipt, int]]:
    return [(*encode_block(block), block.nbytes) for block in blocks]
