"""This module checks a store against its own manifest."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError
from nirflow.storage.model.document import Document, show_path
from nirflow.storage.model.encoded import Encoded
from nirflow.storage.model.observables import Events, Observable
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.store.keys import METADATA, is_temporary
from nirflow.storage.store.reader import Store
from nirflow.storage.store.stored_array import StoredArray

STRAY, EDITED = "is not part of the store", "is not as nirflow wrote it"
_MOST_NAMED = 5


@dataclass(frozen=True)
class Damage:
    key: str
    """This names the object."""
    problem: str
    array: str = ""
    span: tuple[int, int] | None = None
    """This gives the samples of an observable that are affected, or the rows of any other array."""
    unit: str = "rows"

    def __str__(self) -> str:
        span = f", {self.unit} {self.span[0]}:{self.span[1]}" if self.span else ""
        return f"{self.array}{span}: {self.key} {self.problem}" if self.array else f"{self.key} {self.problem}"


@dataclass(frozen=True)
class _AuditedArray:
    array: StoredArray
    name: str
    observable: Observable | None
    encoded: Encoded | None
    """This is the array whose codes `array` holds, if it holds codes."""

    def damage(self, number: int, problem: str, rows: tuple[int, int] | None = None) -> Damage:
        if rows is None and self.array.shape:
            part = self.array.entry.tiling.region(number)[0]
            rows = part.start, part.stop
        if rows and self.encoded is not None:
            first, last = (self.encoded.frames.region(row) for row in (rows[0], rows[1] - 1))
            rows = (first[0].start, last[0].stop) if first else None
        unit = "rows" if self.observable is None else "samples"
        if rows and isinstance(events := self.observable, Events):
            try:
                if self.array is events.offsets:
                    rows = max(0, rows[0] - 1), min(rows[1], events.n_samples)
                else:
                    low, high = np.searchsorted(events.starts, [rows[0], rows[1] - 1], "right") - 1
                    rows = int(low), int(high) + 1
            except DataError:
                unit = "events"
        return Damage(self.array.entry.key(number), problem, self.name, rows, unit)


def check_listing(store: Store) -> list[Damage]:
    """Find what shows without reading chunks: objects missing, added or of the wrong size, and wrong metadata."""
    found = [Damage("the zip file", flaw)] if (flaw := store.objects.flaw()) else []
    if store.manifest.root != store.root:
        found.append(Damage(METADATA, EDITED))
    arrays, groups = store.manifest.metadata
    expected = arrays | groups
    listed = store.objects.sizes([*expected, *store.manifest.objects()])
    sizes = {key: size for key, size in listed.items() if not is_temporary(key)}

    def problem(key: str) -> str | None:
        same = sizes.get(key) == len(expected[key]) and store.objects.read(key) == expected[key]
        return None if same else EDITED if key in sizes else "is missing"

    for key, wrong in zip(expected, store.objects.location.volume.each(problem, expected)):
        if wrong:
            found.append(Damage(key, wrong, key.rpartition("/")[0]))
        sizes.pop(key, None)
    for column in _columns(store.document()):
        for number, (size, _) in enumerate(column.array.entry.objects):
            actual = sizes.pop(column.array.entry.key(number), None)
            if actual != size:
                found.append(column.damage(number, "is missing" if actual is None else f"has {actual} bytes of {size}"))
    return found + [Damage(key, STRAY) for key in sorted(sizes) if key != METADATA]


def additions(store: Store) -> list[str]:
    """Name what others have added to a store or edited in it, which its document does not have."""
    found = [damage for damage in check_listing(store) if damage.problem in (STRAY, EDITED)]
    more = [f"{len(found) - _MOST_NAMED:,} more objects of the store"] if len(found) > _MOST_NAMED else []
    return [f"{damage.key}, which {damage.problem}" for damage in found[:_MOST_NAMED]] + more


def check_store(store: Store, executor: Executor) -> list[Damage]:
    """Do what `check_listing` does, and check every byte of every chunk and shard."""
    found = {damage.key: damage for damage in check_listing(store)}
    columns = _columns(store.document())
    shards = [(i, column.array, n) for i, column in enumerate(columns) for n in range(len(column.array.entry.objects))]
    for position, number, rows in damaged_shards(shards, executor):
        damage = columns[position].damage(number, "fails its checksum", rows)
        found.setdefault(damage.key, damage)
    return list(found.values())


class DamagedShard(NamedTuple):
    position: int
    number: int
    rows: tuple[int, int] | None
    """This is the part of the first axis that its damaged chunks span, unless all of it is lost."""


def damaged_shards(shards: list[tuple[int, StoredArray, int]], executor: Executor) -> list[DamagedShard]:
    """Read shards, each given as a position of the caller's choosing, an array and a number."""
    found: list[DamagedShard] = []
    cost = 4 * max((array.min_read_bytes for _, array, _ in shards), default=0) + limits.MIB
    executor.each(_check_shard, shards, found.extend, cost)
    return found


def _check_shard(item: tuple[int, StoredArray, int]) -> list[DamagedShard]:
    position, array, number = item
    indices = [index for index, _, _ in regions.cells(array.entry.tiling.region(number), array.block)]
    try:
        bad = [index for index, data in zip(indices, array.chunks(indices)) if data is None]
    except DataError:
        return [DamagedShard(position, number, None)]
    if not bad:
        return []
    if not array.shape:
        return [DamagedShard(position, number, None)]
    step = array.block[0]
    return [DamagedShard(position, number, (bad[0][0] * step, min((bad[-1][0] + 1) * step, array.shape[0])))]


def _columns(document: Document) -> list[_AuditedArray]:
    columns = []
    for path, leaf in document.leaves():
        named = {"": leaf} if isinstance(leaf, Array) else leaf.columns
        for name, array in named.items():
            encoded, array = (array, array.codes) if isinstance(array, Encoded) else (None, array)
            if isinstance(array, StoredArray):
                shown = show_path((*path, name) if isinstance(leaf, Events) else path)
                columns.append(_AuditedArray(array, shown, None if isinstance(leaf, Array) else leaf, encoded))
    return columns
