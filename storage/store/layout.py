"""This module lays a document out as a store, and encodes its blocks."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Values
from nirflow.storage.files.volume import Bytes
from nirflow.storage.model.document import EXTRAS, Document
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.padding import unpad_all
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.store import blosc, shard
from nirflow.storage.store.keys import folder_names
from nirflow.storage.store.manifest import ArrayEntry, Manifest
from nirflow.storage.store.tree_json import Describer, PlacedArray
from nirflow.storage.views.event_batches import extremes
from nirflow.storage.writing import Block, OutputArray, WriteOptions, Writing

_LONG_SAMPLE_CHUNKS = 4


@dataclass(frozen=True)
class Receipt:
    """A Receipt holds what is known of one finished object."""

    position: int
    number: int
    size: int
    digest: str
    findings: list[Finding]
    bounds: list[Any]


class StoreLayout:
    """A StoreLayout gives every array's place and shape, and makes the manifest once the objects are written."""

    def __init__(self, document: Document, options: WriteOptions, executor: Executor) -> None:
        document = unpad_all(document, executor)
        describer = Describer()
        *names, extras = folder_names([*document.tree, EXTRAS])
        self.document = {
            "kind": document.kind,
            "origin": document.origin,
            "tree": describer.describe(document.tree, (), "", names),
            "extras": describer.describe(document.extras, (EXTRAS,), extras),
        }
        self.outputs: list[OutputArray] = []
        self.entries: list[ArrayEntry] = []
        self.groups: dict[str, dict[str, Any]] = {}
        dimensions = _DimensionNamer()
        for placed in describer.placed:
            output = OutputArray.of(placed.path, placed.array, options.largest_block, placed.observable, placed.column)
            attributes = _attributes(placed.observable)
            own = attributes if isinstance(placed.observable, Grid) else {}
            codec = next(reversed(_codecs(output)), None)
            self.outputs.append(output)
            self.entries.append(
                ArrayEntry(placed.key, output.array.dtype, output.tiling, codec, dimensions.name(placed), own)
            )
            group = placed.key.rpartition("/")[0]
            if isinstance(placed.observable, Events):
                self.groups[group] = attributes
            if group in describer.encodings:
                self.groups[group] = {"encoded_by": describer.encodings[group], "read_with": "nirflow"}
            while group:
                kind = describer.node_types.get(group)
                self.groups.setdefault(group, {"type": kind} if kind else {})
                group = group.rpartition("/")[0]
        limits.check(len(self.entries) + len(self.groups), limits.OBJECTS, "arrays and groups in the document")

    @property
    def objects(self) -> int:
        return 1 + len(self.groups) + sum(1 + len(entry.tiling) for entry in self.entries)

    def make_manifest(self, receipts: list[Receipt], writing: Writing) -> Manifest:
        receipts = sorted(receipts, key=lambda receipt: (receipt.position, receipt.number))
        provenance = writing.approve([finding for receipt in receipts for finding in receipt.findings])
        entries = [replace(entry, objects=[], bounds=[]) for entry in self.entries]
        for receipt in receipts:
            entries[receipt.position].objects.append((receipt.size, receipt.digest))
            entries[receipt.position].bounds.extend(receipt.bounds)
        self.manifest = Manifest(self.document, entries, self.groups, provenance.to_json())
        return self.manifest


def encode_block(block: Block) -> tuple[list[Bytes], Receipt]:
    output, tiling = block.output, block.output.tiling
    typesize = dtypes.storage_type(output.array.dtype)[0].itemsize
    with block.loaded() as (values, findings):
        parts, digest = shard.encode(dtypes.to_stored(values), tiling.block, tiling.chunk, typesize, _codecs(output))
        bounds = _bounds(output, values)
    return parts, Receipt(block.position, block.number, sum(map(len, parts)), digest, findings, bounds)


def _codecs(output: OutputArray) -> tuple[blosc.Codec, ...]:
    dtype = output.array.dtype
    return blosc.codecs_for(output.column, dtype, math.prod(output.tiling.chunk) * dtype.itemsize)


def _bounds(output: OutputArray, times: Values) -> list[Any]:
    events = output.observable
    if output.column != "time" or not isinstance(events, Events) or times.dtype.kind not in "iuf":
        return []
    (chunk,) = output.tiling.chunk
    if events.longest <= _LONG_SAMPLE_CHUNKS * chunk:
        return []
    return [[low, high] if math.isfinite(low + high) else None for low, high in extremes(times, chunk).tolist()]


def _attributes(observable: object) -> dict[str, Any]:
    """Return what a reader without nirflow needs to make sense of an observable."""
    if isinstance(observable, Grid):
        numbers = {"dt": observable.dt, "t0": observable.t0}
    elif isinstance(observable, Events):
        numbers = {"n_neurons": observable.n_neurons, "t0": observable.t0, "t_max": observable.t_max}
    else:
        return {}
    plain = {name: np.asarray(number).item() for name, number in numbers.items()}
    tick = getattr(observable, "time_unit", None)
    unit = {"time_unit": "tick", "seconds_per_tick": float(tick)} if tick else {"time_unit": "s"}
    return {name: number for name, number in plain.items() if math.isfinite(number)} | unit


class _DimensionNamer:
    """This names axes. xarray needs a name to have one size in a group and in the groups above and below it."""

    def __init__(self) -> None:
        self.in_group: dict[tuple[str, str], int] = {}
        self.below: dict[tuple[str, str], set[int]] = {}

    def name(self, placed: PlacedArray) -> list[str]:
        *groups, own = placed.key.split("/")
        shape = placed.array.shape + dtypes.storage_type(placed.array.dtype)[1]
        if isinstance(placed.observable, Grid):
            neurons = ["neuron"] if len(shape) == 3 else [f"neuron_{axis}" for axis in range(len(shape) - 2)]
            wanted = ["sample", "time", *neurons]
        elif placed.observable is not None and len(shape) == 1:
            wanted = ["boundary" if placed.column == "offsets" else "event"]
        else:
            wanted = [f"{own}_{axis}" for axis in range(len(shape))]
        ancestors = ["/".join(groups[:depth]) for depth in range(len(groups) + 1)]
        return [self._free(name, size, ancestors) for name, size in zip(wanted, shape)]

    def _free(self, name: str, size: int, ancestors: list[str]) -> str:
        while any(self.in_group.get((group, name), size) != size for group in ancestors) or (
            self.below.get((ancestors[-1], name), set()) - {size}
        ):
            name = f"{name}_{size}"
        self.in_group[ancestors[-1], name] = size
        for group in ancestors[:-1]:
            self.below.setdefault((group, name), set()).add(size)
        return name
