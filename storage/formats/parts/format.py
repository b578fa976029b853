"""A folder of parts, read as the one dataset that it is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, Converted, InMemory
from nirflow.storage.errors import DataError, UnknownFormatError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.formats.parts.part_list import check_digests, check_finished, listed
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document, Path
from nirflow.storage.model.encoded import Base, with_bases
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.observables import Events
from nirflow.storage.model.padding import all_unpadded
from nirflow.storage.parallel.executor import Inline
from nirflow.storage.views.apply_hints import refuse_unused
from nirflow.storage.views.concat import Common
from nirflow.tasks.export.partition import Piece


def open_dataset(place: Location, bases: list[Base], hints: Hints) -> Document:
    """Opens a document in any format, or an export's parts as one."""
    try:
        return with_bases(base.read(*base.find(place, None, hints)), bases)
    except UnknownFormatError:
        if (dataset := open_parts(place, bases, hints)) is None:
            raise
        return dataset


def open_parts(folder: Location, bases: list[Base], hints: Hints) -> Document | None:
    """Gives None if the folder is no export's."""

    def read(name: str) -> tuple[str, Document]:
        with naming(part := folder / name):
            check_digests(part, parts[name], thorough=False)
            return str(part), with_bases(base.read(*base.find(part, None, hints.shared())), bases)

    with naming(folder):
        check_finished(folder)
        if not (parts := listed(folder)):
            return None
        opened = folder.volume.each(read, parts)
        if not hints.is_shared:
            refuse_unused([part for _, part in opened], hints)
    dataset = as_one(opened)
    # Parts are alike, so an option that one does not take is one that the dataset does not.
    dataset.unused = {option: f"in {name}, {why}" for name, part in opened[::-1] for option, why in part.unused.items()}
    return dataset


def as_one(parts: Sequence[tuple[str, Document]]) -> Document:
    """`parts` are in order, each with its name."""
    pieces, common = list[Piece](), Common()
    for name, part in parts:
        if part.kind != "recording":
            raise DataError(f"an export's parts are recordings, but this is of kind {part.kind}", name)
        pieces.append(Piece(name, all_unpadded(part, Inline())))
    pieces = _made_alike(pieces, are_text=all(part.origin == "csv" for _, part in parts))
    for piece in pieces:
        with naming(piece.name):
            common.add(piece)
    return common.join(pieces)


def _made_alike(pieces: list[Piece], are_text: bool) -> list[Piece]:
    """Gives back to the parts what they had in common when they were written.

    A CSV without the column `about` shows only the types and sizes that its own rows need. Parts of events that were
    written before all had to share their neurons' shape may differ in that, and are then flat.
    """
    events: dict[Path, list[Events]] = {}
    columns: dict[str, list[Array]] = {}
    for piece in pieces:
        for path, item in piece.observables.items():
            events.setdefault(path, []).extend([item] if isinstance(item, Events) else [])
        for name, column in piece.document.sample_columns.items():
            columns.setdefault(name, []).append(column)
    changed = {path: iter(_alike_events(items, are_text)) for path, items in events.items() if items}
    retyped = {name: iter(_one_type(own) if are_text else own) for name, own in columns.items()}
    alike = []
    for piece in pieces:
        document = piece.document.mapped(lambda path, leaf: next(changed[path]) if isinstance(leaf, Events) else leaf)
        document.extras = document.extras | {SAMPLE_COLUMNS: {n: next(retyped[n]) for n in document.sample_columns}}
        alike.append(replace(piece, document=document))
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
