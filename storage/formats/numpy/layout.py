"""This module lays a document out as the members of an `.npz`, and reads it back.

Every array is a member under its path, and so are an observable's numbers, such as `lif/v/dt`. One more member
describes the tree, as a store's root does. A flat set of tensors needs none.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.errors import DataError
from nirflow.storage.formats.numpy.listing import DESCRIPTION, Inventory
from nirflow.storage.model.document import EXTRAS, Document, Path
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Events, Grid, PaddedEvents
from nirflow.storage.model.padding import unpad
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.store.keys import folder_names, join
from nirflow.storage.store.tree_json import Describer, PlacedArray, restore

_VERSION = 1
_UNSAFE_NAME = re.compile(r"^$|^/|(^|/)\.\.(/|$)|[\x00\\\ud800-\udfff]|.{1000}", re.DOTALL)


def to_members(document: Document, executor: Executor) -> list[PlacedArray]:
    if document.kind == "tensors" and not document.extras and all(_is_plain_tensor(*item) for item in document.items()):
        return [PlacedArray(name, (name,), array) for name, array in document.items()]
    document = document.mapped(lambda path, leaf: _as_written(path, leaf, executor))
    describer, count = _Describer(), len(document.tree)
    names = folder_names([DESCRIPTION, *document.tree, *document.extras])[1:]
    description = {
        "version": _VERSION,
        "kind": document.kind,
        "tree": describer.describe(document.tree, (), "", names[:count]),
        "extras": describer.describe(document.extras, (EXTRAS,), "", names[count:]),
        "arrays": [placed.key for placed in describer.placed],
        "copies": list(describer.copies),
    }
    small = describer.copies | {DESCRIPTION: np.array(json.dumps(description).encode())}
    return [*describer.placed, *(PlacedArray(key, (EXTRAS, key), InMemory(values)) for key, values in small.items())]


def from_members(archive: Inventory, origin: str) -> Document:
    """Return the document that `to_members` has laid out."""
    arrays = archive.arrays
    if DESCRIPTION not in arrays:
        return Document("tensors", dict(arrays), origin=origin, left_out=list(archive.others))
    limits.check(arrays[DESCRIPTION].nbytes, limits.RECORD_BYTES, f"the size of {DESCRIPTION}")
    try:
        description = json.loads(arrays[DESCRIPTION].read().item())
        if description["version"] != _VERSION:
            raise DataError(f"it has version {description['version']} of nirflow's layout; upgrade nirflow to read it")
        if missing := [key for key in description["arrays"] if key not in arrays]:
            raise DataError(f"the member {missing[0]} is missing")
        listed = [arrays[key] for key in description["arrays"]]
        tree, extras = (restore(description[part], listed) for part in ("tree", "extras"))
        known = {DESCRIPTION, *description["arrays"], *description["copies"]}
        if description["kind"] not in ("recording", "tensors") or not type(tree) is type(extras) is dict:
            raise ValueError("it is of no recording and no tensors")
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DataError(f"the description in {DESCRIPTION} is damaged: {error}") from None
    left_out = [*archive.others, *(key for key in arrays if key not in known)]
    return Document(description["kind"], tree, extras, origin, left_out=left_out)


def _as_written(path: Path, leaf: Any, executor: Executor) -> Any:
    """Take padding off, and a kind that the name says anyway, so that a file without one comes back as it was."""
    leaf = unpad(leaf, executor) if isinstance(leaf, PaddedEvents) else leaf
    is_implied = not isinstance(leaf, Array) and leaf.kind == kind_by_name(path[-1])
    return replace(leaf, kind=None) if is_implied else leaf


def _is_plain_tensor(name: Any, item: Any) -> bool:
    fits = type(name) is str and name != DESCRIPTION and not _UNSAFE_NAME.search(name)
    return fits and isinstance(item, Array) and not item.is_text


class _Describer(Describer):
    """A _Describer also makes `copies`, which repeat for `np.load` what is in the description."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[str, Any] = {}

    def describe(self, value: Any, path: Path, key: str, names: Sequence[str] | None = None) -> Any:
        numbers: dict[str, Any] = {}
        if isinstance(value, Grid):
            numbers = {"dt": value.dt, "t0": value.t0}
        elif isinstance(value, Events):
            numbers = {name: getattr(value, name) for name in ("n_neurons", "neuron_shape", "t0", "t_max")}
            numbers["time_unit"] = value.time_unit or 1.0
        elif isinstance(value, Array) and value.is_text:
            self.copies[key] = np.array(value.read().tolist(), None if value.size else str).reshape(value.shape)
        self.copies.update((join(key, name), np.array(number)) for name, number in numbers.items())
        return super().describe(value, path, key, names)

    def _place(self, placed: PlacedArray) -> Any:
        """Place an array's values, and never its codes, which `np.load` could not undo."""
        self.placed.append(placed)
        return {"array": len(self.placed) - 1}
