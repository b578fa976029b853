"""This module writes a document's tree as typed JSON, and gives each array its place in the store."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Array
from nirflow.storage.model import encoded, typed_json
from nirflow.storage.model.document import Path, Subrecording
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Events, Grid, Observable, stored_fields
from nirflow.storage.store.keys import folder_names, join

_OBSERVABLES: dict[str, type[Grid | Events]] = {"grid": Grid, "events": Events}
_NUMBER = (int, float, np.integer, np.floating)
_FIELDS: dict[str, Any] = dict.fromkeys(("data", "idx", "time", "value", "offsets"), Array)
_FIELDS |= {"fills": dict, "kind": str, "grid_dtype": str, "grid_neurons": tuple}


@dataclass(frozen=True)
class PlacedArray:
    key: str
    path: Path
    array: Array
    observable: Observable | None = None
    column: str = ""


class Describer:
    """A Describer collects in `placed` the arrays that its descriptions refer to by number."""

    def __init__(self) -> None:
        self.placed: list[PlacedArray] = []
        self.node_types: dict[str, str] = {}
        self.encodings: dict[str, list[str]] = {}

    def describe(self, value: Any, path: Path, key: str, names: Sequence[str] | None = None) -> Any:
        """Return `value` as JSON. `key` is the folder for its arrays, and `names` its members' folders, if chosen."""
        if type(value) is str and value.isascii():
            return value
        if isinstance(value, dict):
            if type(value.get("type")) is str and value["type"].isascii():
                self.node_types[key] = value["type"]
            pairs = [
                [self.describe(name, path, key), self.describe(item, (*path, name), join(key, folder))]
                for (name, item), folder in zip(value.items(), names or folder_names(value))
            ]
            return {"subrecording" if isinstance(value, Subrecording) else "dict": pairs}
        if isinstance(value, list | tuple):
            items = [self.describe(item, (*path, i), join(key, str(i))) for i, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Array) and not typed_json.is_inline(value):
            return self._place(PlacedArray(key, path, value))
        if isinstance(value, Grid | Events):
            return self._observable(value, path, key)
        return typed_json.describe_inline(value)

    def _observable(self, observable: Grid | Events, path: Path, key: str) -> Any:
        described = {}
        for name, value in stored_fields(observable).items():
            if isinstance(value, Array):
                own = key if isinstance(observable, Grid) else join(key, name)
                described[name] = self._place(PlacedArray(own, path, value, observable, name))
            elif name != "kind" or value != kind_by_name(path[-1]):  # which opening it tells again
                described[name] = self.describe(value, path, key)
        return {"grid" if isinstance(observable, Grid) else "events": described}

    def _place(self, placed: PlacedArray) -> Any:
        array = placed.array
        if isinstance(array, encoded.Encoded) and array.fresh:  # a group, so that nobody takes codes for values
            self.encodings[placed.key] = [step["name"] for step in array.steps]
            codes = self._place(PlacedArray(join(placed.key, "codes"), placed.path, array.codes, None, "codes"))
            path = typed_json.describe_inline(array.path)
            form = {"shape": list(array.shape), "dtype": dtypes.to_json(array.dtype), "path": path}
            return {"encoded": form | {"steps": array.steps, "codes": codes}}
        self.placed.append(placed)
        return {"array": len(self.placed) - 1}


def restore(described: Any, arrays: Sequence[Array]) -> Any:
    """Reverse `Describer.describe`. A malformed description raises one of Python's own errors."""
    readers = {tag: functools.partial(_read_observable, tag) for tag in _OBSERVABLES}
    return typed_json.restore(described, arrays, readers | {"encoded": functools.partial(_read_encoded, arrays)})


def _read_observable(tag: str, body: Any, inner: typed_json.Restore) -> Any:
    given = {name: inner(item) for name, item in body.items()}
    if not all(isinstance(item, _FIELDS.get(name, _NUMBER)) for name, item in given.items()):
        raise ValueError(f"a field of {tag} has the wrong type")
    if bounds := getattr(given.get("time"), "bounds", None):
        given["bounds"] = bounds
    return _OBSERVABLES[tag](**given)


def _read_encoded(arrays: Sequence[Array], body: Any, inner: typed_json.Restore) -> Any:
    steps = [
        {"name": str(s["name"]), "version": int(s["version"]), "options": dict(s["options"])} for s in body["steps"]
    ]
    shape, dtype = tuple(map(operator.index, body["shape"])), dtypes.from_json(body["dtype"])
    return encoded.Encoded(shape, dtype, arrays[body["codes"]["array"]], steps, str(inner(body["path"])))
