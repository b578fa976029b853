"""Writes a store's objects to their final keys under a claim, leaving out what earlier runs finished."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Bytes
from nirflow.storage.findings import Finding
from nirflow.storage.limits import MIB
from nirflow.storage.store import audit
from nirflow.storage.store.claim import Claim
from nirflow.storage.store.draft import Layout, Receipt, encode
from nirflow.storage.store.folder import FolderObjects
from nirflow.storage.store.places import WORK, is_object
from nirflow.storage.store.reader import StoredArray
from nirflow.storage.writing import Block, Writing, bundled

_WORTH_A_RECEIPT = MIB // 4


def fill(layout: Layout, claim: Claim, writing: Writing, cost: int) -> list[Receipt]:
    earlier = {} if claim.is_first else _earlier(layout, claim, writing)
    receipts = list(earlier.values())
    folder = claim.log.folder
    for path in [*sorted(layout.groups), *(entry.path for entry in layout.entries)]:
        folder.volume.make_folder(f"{folder.path}/{path}")

    def is_left(block: Block) -> bool:
        if finished := (block.position, block.number) in earlier:
            writing.advance(block.nbytes, True)
        return not finished

    def take(written: list[tuple[Receipt, int]]) -> None:
        for receipt, nbytes in written:
            receipts.append(receipt)
            writing.advance(nbytes, False)

    bundles = bundled(filter(is_left, writing.blocks(layout.pieces)))
    keyed = ([(block, layout.entries[block.position].key(block.number)) for block in bundle] for bundle in bundles)
    writing.runner.each(functools.partial(_write, claim), keyed, take, cost)
    return receipts


def put(folder: Location, key: str, parts: Sequence[Bytes], check: Callable[[], object]) -> None:
    """Make `key` hold these bytes. Anything else there is replaced only if `check` passes.

    A run that froze and lost its claim cannot do that late: its successor removes the scratch folder on a
    disk, and changes the object's version on S3.
    """
    volume, place = folder.volume, folder / key
    while not volume.create(place.path, parts):
        if (seen := place.stat()) is None:
            continue
        if seen.size == sum(map(len, parts)) and _holds(place, parts):
            return
        scratch = folder / f"{WORK}/scratch.{os.urandom(8).hex()}"
        check()
        volume.make_folder(scratch.path)
        try:
            check()
            volume.replace(place.path, parts, scratch.path, seen)
            return
        except (FileExistsError, FileNotFoundError):
            check()
        finally:
            volume.prune(scratch.path)


def sweep(layout: Layout, claim: Claim) -> dict[str, int]:
    """Remove what other plans left in the folder, and give the size of what remains, by key."""
    folder = claim.log.folder
    planned = {entry.key(number) for entry in layout.entries for number in range(len(entry.tiling))}
    sizes = FolderObjects(folder).sizes()
    ours = (_receipts(claim), f"{WORK}/claim.", f"{WORK}/beat.", f"{WORK}/draft-")
    foreign = [
        key
        for key in sizes
        if (not key.startswith(ours) if key.startswith(f"{WORK}/") else is_object(key) and key not in planned)
    ]
    claim.check()
    folder.volume.each(lambda key: folder.volume.delete((folder / key).path), foreign)
    needed = {key.rsplit("/", depth)[0] for key in planned for depth in range(1, key.count("/") + 1)}
    unused = {key.rsplit("/", depth)[0] for key in foreign for depth in range(1, key.count("/") + 1)}
    scratches = [f"{WORK}/{name}" for name in folder.volume.children(claim.log.work.path) if "scratch." in name]
    for path in sorted(unused - needed - {WORK}) + scratches:
        folder.volume.prune((folder / path).path)
    return sizes


def _write(claim: Claim, blocks: list[tuple[Block, str]]) -> list[tuple[Receipt, int]]:
    folder = claim.log.folder
    encoded = [(*encode(block), key, block.nbytes) for block, key in blocks]

    def store(item: tuple[list[Bytes], Receipt, str, int]) -> tuple[Receipt, int]:
        parts, receipt, key, nbytes = item
        put(folder, key, parts, claim.check)
        if nbytes >= _WORTH_A_RECEIPT:
            place = folder / f"{_receipts(claim)}{receipt.position}.{receipt.number}"
            folder.volume.create(place.path, [json.dumps(asdict(receipt)).encode()])
        return receipt, nbytes

    claim.check()
    return folder.volume.each(store, encoded)


def _receipts(claim: Claim) -> str:
    return f"{WORK}/receipts.{claim.ticket.epoch}/"


def _holds(place: Location, parts: Sequence[Bytes]) -> bool:
    spans, start = [], 0
    for part in parts:
        spans.append((place.path, start, start := start + len(part)))
    return all(bytes(found) == bytes(part) for found, part in zip(place.volume.ranges(spans), parts))


def _earlier(layout: Layout, claim: Claim, writing: Writing) -> dict[tuple[int, int], Receipt]:
    """The receipts of this epoch whose objects are still as they were written."""
    folder = claim.log.folder
    sizes = sweep(layout, claim)

    def load(key: str) -> Receipt | None:
        try:
            body = json.loads((folder / key).read_if_there() or b"")
            receipt = Receipt(**body | {"findings": [Finding(**finding) for finding in body["findings"]]})
            return receipt if sizes.get(layout.entries[receipt.position].key(receipt.number)) == receipt.size else None
        except (LookupError, TypeError, ValueError):  # cut short by a crash
            return None

    found = folder.volume.each(load, [key for key in sizes if key.startswith(_receipts(claim))])
    receipts = {(receipt.position, receipt.number): receipt for receipt in found if receipt}
    if not folder.volume.remote:  # after a power cut, a file may have its size and not its bytes
        entries = [replace(entry, objects=[(0, "")] * len(entry.tiling)) for entry in layout.entries]
        for (position, number), receipt in receipts.items():
            entries[position].objects[number] = (receipt.size, receipt.digest)
        arrays = [StoredArray(FolderObjects(folder), entry) for entry in entries]
        shards = [(position, arrays[position], number) for position, number in receipts]
        for damaged in audit.damaged_shards(shards, writing.runner):
            del receipts[damaged.position, damaged.number]
    return receipts
