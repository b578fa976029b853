"""This module reads an export's folder of parts as the one dataset that it is."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np

from nirflow.storage import part_list
from nirflow.storage.arrays.base import Array, Converted, InMemory
from nirflow.storage.errors import DataError, naming
from nirflow.storage.files.source import Source
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.open import Opened, open_location
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document, Path
from nirflow.storage.model.observables import Events
from nirflow.storage.model.padding import unpad_all
from nirflow.storage.parallel.executor import InlineExecutor
from nirflow.storage.views.concat import Common, observables_of


class Parts(Format):
    """The parts may be in any format that an export writes. Only `nirflow export` writes such a folder."""

    name = "parts"
    suffixes = ()
    is_last_resort = True
    lost_layout = "a folder of parts does not come back from one dataset"

    def recognises(self, source: Source) -> bool:
        return source.stat.is_folder and part_list.is_export(source.location)

    def read(self, source: Source) -> Document:
        listed = part_list.read_list(source.location)
        parts = source.location.volume.each(lambda name: _open_part(source, name, listed[name]), listed)
        identities = [part.identity for part in parts]
        version = hashlib.sha256(repr(identities).encode()).hexdigest() if all(identities) else ""
        source.stat = Stat(True, sum(part.nbytes for part in parts), version)
        for part in parts:
            source.hints.used.update(part.source.hints.used)
            source.hints.stated.update(part.source.hints.stated)
        documents = _made_alike([unpad_all(part.document, InlineExecutor()) for part in parts])
        named, common = [(str(part.source.location), document) for part, document in zip(parts, documents)], Common()
        for name, document in named:
            with naming(name):
                common.add(name, document)
        return common.join(named)


def _open_part(folder: Source, name: str, digests: dict[str, str]) -> Opened:
    with naming(location := folder.location / name):
        part_list.check_digests(location, digests, thorough=False)
        part = open_location(location, folder.hints.shared(), folder.bases, plain=folder.plain)
        if part.document.kind != "recording":
            raise DataError(f"an export's parts are recordings, but this is of kind {part.document.kind}")
    return part


def _made_alike(parts: list[Document]) -> list[Document]:
    """Give back to the parts what they had in common when they were written.

    A CSV without the column `about` shows only the types and sizes that its own rows need. Parts of events that were
    written before all had to share their neurons' shape may differ in that, and are then flat.
    """
    are_text = all(part.origin == "csv" for part in parts)
    events: dict[Path, list[Events]] = {}
    columns: dict[str, list[Array]] = {}
    for part in parts:
        for path, item in observables_of(part).items():
            if isinstance(item, Events):
                events.setdefault(path, []).append(item)
        for name, column in part.sample_columns.items():
            columns.setdefault(name, []).append(column)
    changed = {path: iter(_alike_events(items, are_text)) for path, items in events.items()}
    retyped = {name: iter(_one_type(own) if are_text else own) for name, own in columns.items()}
    alike = []
    for part in parts:
        document = part.mapped(lambda path, leaf: next(changed[path]) if isinstance(leaf, Events) else leaf)
        document.extras = document.extras | {
            SAMPLE_COLUMNS: {name: next(retyped[name]) for name in part.sample_columns}
        }
        alike.append(document)
    return alike


def _alike_events(items: list[Events], are_text: bool) -> list[Events]:
    shared: dict[str, Any] = {"neuron_shape": ()} if len({item.neuron_shape for item in items}) > 1 else {}
    if not are_text:
        return [replace(item, **shared) for item in items]
    shared |= {"n_neurons": max(item.n_neurons for item in items), "t_max": max(item.t_max for item in items)}
    values = iter(_one_type([item.value for item in items if item.value is not None]))
    in_seconds = any(item.time_unit is None and item.time.size for item in items)
    alike = []
    for item in items:
        own: dict[str, Any] = dict(shared, value=None if item.value is None else next(values))
        if in_seconds and item.time_unit:  # whole seconds, which read as ticks
            own |= {"time": Converted(item.time, np.float64, item.time_unit), "time_unit": None, "bounds": None}
        alike.append(replace(item, **own))
    return alike


def _one_type(columns: list[Array]) -> list[Array]:
    """Text may look like numbers in one part, and floats like integers."""
    kinds = {column.dtype.kind for column in columns}
    if len(kinds) > 1 and "O" in kinds:
        return [InMemory(column.read().astype(str).astype(object)) for column in columns]
    if len(kinds) > 1 and "f" in kinds:
        return [Converted(column, np.float64) for column in columns]
    return columns
