"""A document's tree as strict JSON that keeps every type, and the place of each array in the store."""

import base64
import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.model import encoded
from nirflow.storage.model.document import Path, Subrecording
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Events, Grid, Observable, stored_fields
from nirflow.storage.store.keys import folder_names, join

_OBSERVABLES: dict[str, type[Grid | Events]] = {"grid": Grid, "events": Events}
_NUMBER = (int, float, np.integer, np.floating)
_FIELDS: dict[str, Any] = dict.fromkeys(("data", "idx", "time", "value", "offsets"), Array)
_FIELDS |= {"fills": dict, "kind": str, "grid_dtype": str, "grid_neurons": tuple}


@dataclass(frozen=True)
class Placed:
    key: str
    path: Path
    array: Array
    observable: Observable | None = None
    column: str = ""


class Describer:
    """Collects in `placed` the arrays that its descriptions refer to by number."""

    def __init__(self) -> None:
        self.placed: list[Placed] = []
        self.node_types: dict[str, str] = {}
        self.encodings: dict[str, list[str]] = {}

    def describe(self, value: Any, path: Path, key: str, names: Sequence[str] | None = None) -> Any:
        """`key` is the folder for arrays in `value`. `names` are those of its members, if already chosen."""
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
        if isinstance(value, Array):
            if value.is_text or not value.dtype.itemsize:
                items = [_scalar(item) for item in value.read().flat] if value.is_text else []
                return {"text": {"dtype": dtypes.to_json(value.dtype), "shape": list(value.shape), "items": items}}
            return self._place(Placed(key, path, value))
        if isinstance(value, Grid | Events):
            return self._observable(value, path, key)
        return _scalar(value)

    def _observable(self, observable: Grid | Events, path: Path, key: str) -> Any:
        described = {}
        for name, value in stored_fields(observable).items():
            if isinstance(value, Array):
                own = key if isinstance(observable, Grid) else join(key, name)
                described[name] = self._place(Placed(own, path, value, observable, name))
            elif name != "kind" or value != kind_by_name(path[-1]):  # which opening it tells again
                described[name] = self.describe(value, path, key)
        return {"grid" if isinstance(observable, Grid) else "events": described}

    def _place(self, placed: Placed) -> Any:
        array = placed.array
        if isinstance(array, encoded.Encoded) and array.fresh:  # a group, so that nobody takes codes for values
            self.encodings[placed.key] = [step["name"] for step in array.steps]
            codes = self._place(Placed(join(placed.key, "codes"), placed.path, array.codes, None, "codes"))
            form = {"shape": list(array.shape), "dtype": dtypes.to_json(array.dtype), "path": _scalar(array.path)}
            return {"encoded": form | {"steps": array.steps, "codes": codes}}
        self.placed.append(placed)
        return {"array": len(self.placed) - 1}


def _scalar(value: Any) -> Any:
    if isinstance(value, np.generic):
        held = np.asarray(value)
        return {"numpy": [dtypes.to_json(held.dtype), _base64(held.tobytes())]}
    if isinstance(value, bytes):
        return {"bytes": _base64(value)}
    if isinstance(value, complex):
        return {"complex": [_scalar(value.real), _scalar(value.imag)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    if isinstance(value, int) and abs(value) > 2**53:
        return {"int": hex(value)}
    if isinstance(value, str) and not value.isascii() and any("\ud800" <= char <= "\udfff" for char in value):
        return {"str": _base64(value.encode("utf-8", "surrogatepass"))}
    return value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def restore(described: Any, arrays: Sequence[Array], depth: int = 0) -> Any:
    """The reverse of `Describer.describe`. Raises what Python does on a description that is not one."""
    limits.check(depth, limits.DEPTH + 4, "nesting in the store's description")

    def inner(item: Any) -> Any:
        return restore(item, arrays, depth + 1)

    if isinstance(described, list):
        return [inner(item) for item in described]
    if not isinstance(described, dict):
        return described
    ((tag, body),) = described.items()
    match tag:
        case "dict" | "subrecording":
            return (dict if tag == "dict" else Subrecording)((inner(key), inner(item)) for key, item in body)
        case "tuple":
            return tuple(inner(item) for item in body)
        case "array":
            return arrays[body]
        case "grid" | "events":
            given = {name: inner(item) for name, item in body.items()}
            if not all(isinstance(item, _FIELDS.get(name, _NUMBER)) for name, item in given.items()):
                raise ValueError(f"a field of {tag} has the wrong type")
            bounds = getattr(given.get("time"), "bounds", None)
            return _OBSERVABLES[tag](**given | ({"bounds": bounds} if bounds else {}))
        case "encoded":
            steps = [
                {"name": str(s["name"]), "version": int(s["version"]), "options": dict(s["options"])}
                for s in body["steps"]
            ]
            shape, dtype = tuple(map(operator.index, body["shape"])), dtypes.from_json(body["dtype"])
            return encoded.Encoded(shape, dtype, arrays[body["codes"]["array"]], steps, str(inner(body["path"])))
        case "text":
            dtype = dtypes.from_json(body["dtype"])
            items = [inner(item) for item in body["items"]]
            if not dtype.itemsize:
                return InMemory(np.ndarray(body["shape"], dtype))
            if dtype.kind != "O" or not all(isinstance(item, str | bytes) for item in items):
                raise ValueError("not an array of text")
            return InMemory(np.array(items, dtype).reshape(body["shape"]))
        case "numpy":
            return np.frombuffer(base64.b64decode(body[1]), dtypes.from_json(body[0])).copy()[0]
        case "bytes":
            return base64.b64decode(body)
        case "str":
            return base64.b64decode(body).decode("utf-8", "surrogatepass")
        case "complex":
            return complex(*map(inner, body))
        case "float":
            return struct.unpack(">d", bytes.fromhex(body))[0]
        case "int":
            return int(body, 16)
    raise ValueError(f"unknown tag {tag!r}")
