"""This module writes a store's objects to their final keys under a claim, leaving out what earlier runs finished."""

import functools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from nirflow.storage.errors import StorageError
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Bytes, Stat
from nirflow.storage.limits import MIB
from nirflow.storage.model.findings import Finding
from nirflow.storage.store import audit
from nirflow.storage.store.claim import Claim
from nirflow.storage.store.folder import FolderObjects, delete
from nirflow.storage.store.keys import WORK, is_object
from nirflow.storage.store.layout import Receipt, StoreLayout, encode_block
from nirflow.storage.store.stored_array import StoredArray
from nirflow.storage.writing import Block, Writing, bundle_blocks

_WORTH_A_RECEIPT = MIB // 4


def fill(layout: StoreLayout, claim: Claim, writing: Writing, cost: int) -> list[Receipt]:
    """Write every block that no earlier run has written, and return a receipt for each."""
    earlier = _earlier_receipts(layout, claim, writing) if claim.earlier else {}
    receipts = list(earlier.values())
    folder = claim.folder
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

    bundles = bundle_blocks(filter(is_left, writing.blocks(layout.outputs)))
    keyed = ([(block, layout.entries[block.position].key(block.number)) for block in bundle] for bundle in bundles)
    writing.executor.each(functools.partial(_write, claim), keyed, take, cost)
    return receipts


def put(folder: Location, key: str, parts: Sequence[Bytes], claim: Claim) -> None:
    """Make `key` hold these bytes. Anything else there is replaced only while the claim holds."""
    volume, place = folder.volume, folder / key
    while not volume.create(place.path, parts):
        seen = place.stat()
        if seen and seen.size == sum(map(len, parts)) and _holds(place, parts):
            return None
        claim.check()
        with suppress(FileExistsError):
            if seen:
                return volume.replace(place.path, parts, (folder / WORK).path, seen)


def sweep(layout: StoreLayout, claim: Claim) -> dict[str, Stat]:
    """Remove what other plans left in the folder, and return what remains, by key."""
    folder = claim.folder
    planned = {entry.key(number) for entry in layout.entries for number in range(len(entry.tiling))}
    found = folder.volume.files(folder.path)
    foreign = {key: stat for key, stat in found.items() if is_object(key) and key not in planned}
    delete(folder, foreign, claim)
    needed = {*layout.groups, *(entry.path for entry in layout.entries)}
    for path in {key.rsplit("/", depth)[0] for key in foreign for depth in range(1, key.count("/") + 1)} - needed:
        folder.volume.prune((folder / path).path)
    return found


def check_present(objects: dict[str, int], found: dict[str, Stat], claim: Claim) -> None:
    for key, size in objects.items():
        if key not in found or found[key].size != size:
            claim.check()
            raise StorageError(f"something else changed {key} while the store was being written", claim.log.folder)


def _write(claim: Claim, blocks: list[tuple[Block, str]]) -> list[tuple[Receipt, int]]:
    folder = claim.folder
    encoded = [(*encode_block(block), key, block.nbytes) for block, key in blocks]

    def store(item: tuple[list[Bytes], Receipt, str, int]) -> tuple[Receipt, int]:
        parts, receipt, key, nbytes = item
        if folder.volume.remote:  # in place, so that an upload does not hold its bytes once more
            parts[:] = [b"".join(parts)]
        put(folder, key, parts, claim)
        if nbytes >= _WORTH_A_RECEIPT:
            place = folder / f"{_receipt_prefix(claim)}{receipt.position}.{receipt.number}"
            folder.volume.create(place.path, [json.dumps(asdict(receipt)).encode()])
        return receipt, nbytes

    claim.check_now_and_then()
    return folder.volume.each(store, encoded)


def _receipt_prefix(claim: Claim) -> str:
    return f"{WORK}/receipt.{claim.ticket.epoch}."


def _holds(place: Location, parts: Sequence[Bytes]) -> bool:
    spans, start = [], 0
    for part in parts:
        spans.append((place.path, start, start + len(part)))
        start += len(part)
    return all(bytes(found) == bytes(part) for found, part in zip(place.volume.ranges(spans), parts))


def _earlier_receipts(layout: StoreLayout, claim: Claim, writing: Writing) -> dict[tuple[int, int], Receipt]:
    """Return the receipts of this epoch whose objects are still as they were written."""
    folder = claim.folder
    sizes = {key: stat.size for key, stat in sweep(layout, claim).items()}

    def load(key: str) -> Receipt | None:
        try:
            body = json.loads((folder / key).read_if_there() or b"")
            receipt = Receipt(**body | {"findings": [Finding(**finding) for finding in body["findings"]]})
            return receipt if sizes.get(layout.entries[receipt.position].key(receipt.number)) == receipt.size else None
        except (LookupError, TypeError, ValueError):  # cut short by a crash
            return None

    found = folder.volume.each(load, [key for key in sizes if key.startswith(_receipt_prefix(claim))])
    receipts = {(receipt.position, receipt.number): receipt for receipt in found if receipt}
    if not folder.volume.remote:  # after a power cut, a file may have its size and not its bytes
        entries = [replace(entry, objects=[(0, "")] * len(entry.tiling)) for entry in layout.entries]
        for (position, number), receipt in receipts.items():
            entries[position].objects[number] = (receipt.size, receipt.digest)
        arrays = [StoredArray(FolderObjects(folder), entry) for entry in entries]
        shards = [(position, arrays[position], number) for position, number in receipts]
        for damaged in audit.damaged_shards(shards, writing.executor):
            del receipts[damaged.position, damaged.number]
    return receipts
