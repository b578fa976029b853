"""This module reads and writes `.dp` and `.hlo`.

They are HDF5 with the model as JSON in a root attribute, and a dataset's path in place of each variable.
"""

import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.deepmd.model import TRACED_FROM, digest, keep_extras, parse_json
from nirflow.storage.formats.hdf5 import extras
from nirflow.storage.formats.hdf5.layout import Hdf5Contents
from nirflow.storage.formats.hdf5.omitted import list_unsupported
from nirflow.storage.formats.hdf5.read import read_tree
from nirflow.storage.model.deepmd_tree import VARIABLES, Model, is_traced, section, walk
from nirflow.storage.model.document import Document, Path, leaves, show_path
from nirflow.storage.model.nir_nodes import as_text
from nirflow.storage.writing import Draft, WriteOptions

_INTEGER_KEYS = "integer_keys"
"""This root attribute of ours, which DeePMD ignores, has the paths of the keys that JSON has turned into text."""


def read_json(source: Source) -> Model | None:
    """Return the JSON as it stands, or None if the file is no model."""
    file = read_tree(source)
    if file is None or not (text := as_text(file.attributes.get("/", {}).get("json"))):
        return None
    if "variable_0000" not in file.root and f'"{VARIABLES}"' not in text:
        return None
    if "deepmd" not in source.parsed:
        source.parsed["deepmd"] = parse_json(text, "the attribute json")
    found: Model = source.parsed["deepmd"]
    return found


def read(source: Source, origin: str) -> Document:
    file, found = read_tree(source), read_json(source)
    assert file is not None and found is not None
    if not isinstance(found.get("model"), dict):
        raise DataError("the attribute json has no mapping named model")
    used: list[str] = []

    def variable(path: Path, name: Any) -> Array:
        *groups, last = name.strip("/").split("/") if isinstance(name, str) else [None]
        item = section(file.root, *groups).get(last)
        if not isinstance(item, Array | np.generic) or item.dtype.hasobject:
            raise DataError(
                f"{show_path(path)} should be in the dataset {str(name)[:60]}, but the file has no such array"
            )
        used.append(name.strip("/"))
        return item if isinstance(item, Array) else InMemory(np.asarray(item))

    tree = _with_integer_keys(_map_variables(found, variable), file.attributes["/"].get(_INTEGER_KEYS))
    modelled = Hdf5Contents({name: file.root[name] for name in used if name in file.root})
    modelled.attributes["/"] = dict.fromkeys(("json", _INTEGER_KEYS))
    document = Document("model", tree, extras.collect_extras(file, modelled), origin, left_out=list_unsupported(file))
    limits.check(document.nbytes, limits.most_bytes_in(source.stat.size), "bytes in the variables that it declares")
    document.extras |= _note_names(used, document)
    if is_traced(tree):
        document.extras[TRACED_FROM] = digest(tree)
    return document


def adapt(document: Document) -> Document:
    """Refuse what the file cannot hold, and make arrays of the numbers among the variables, as DeePMD does."""

    def variable(path: Path, value: Any) -> Array:
        array = value if isinstance(value, Array) else InMemory(np.asarray(value))
        if array.dtype.kind in "OU":
            raise DataError(f"{show_path(path)} is a variable, but holds no numbers that HDF5 has a type for")
        return array

    for path, value in walk(document.tree):
        if isinstance(value, Array) and VARIABLES not in path:
            raise DataError(f"{show_path(path)} is an array outside {VARIABLES}, where this format has only JSON")
        if isinstance(value, dict) and (both := [key for key in value if type(key) is int and str(key) in value]):
            cause = f"{show_path(path)} has the key {both[0]} both as a number and as text"
            raise DataError(f"{cause}, which DeePMD's JSON would merge; a YAML or Zarr target keeps both")
    document = keep_extras(document, *extras.EXTRA_KEYS, "datasets", TRACED_FROM)
    document = evolve(document, tree=_map_variables(document.tree, variable))
    names, kept = _dataset_names(document), dict(document.extras)
    kept.pop("datasets", None)
    if set(kept.get("order", {}).get("/", ())) != {*names, *_other_members(document)}:  # it is of other datasets
        below = {path: order for path, order in kept.pop("order", {}).items() if path != "/"}
        if below:
            kept["order"] = below
    return evolve(document, extras=kept | _note_names(names, document))


def draft(document: Document, options: WriteOptions) -> Draft:
    from nirflow.storage.formats.hdf5.write import Hdf5Draft

    variables = list(leaves(document.tree))
    names = dict(zip((path for path, _ in variables), _dataset_names(document)))
    described = _map_variables(document.tree, lambda path, _: f"/{names[path]}")
    attributes = {"json": json.dumps(described, separators=(",", ":"))}
    integers = []
    for path, value in walk(described):
        if isinstance(value, dict):
            integers += [[*path, key] for key in value if type(key) is int]
    if integers:
        attributes[_INTEGER_KEYS] = json.dumps({"paths": integers})
    file = Hdf5Contents({names[path]: array for path, array in variables}, {"/": attributes})
    roles = {f"/{name}": (path, None, "") for path, name in names.items()}
    # Weights hardly compress, and DeePMD does not try.
    options = replace(options, compression=options.compression or "none")
    return Hdf5Draft(extras.restore_extras(file, document.extras), roles, options)


def _map_variables(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(value, dict):
        return {key: _map_variables(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_variables(item, change, (*path, i)) for i, item in enumerate(value)]
    return change(path, value) if value is not None and VARIABLES in path else value


def _other_members(document: Document) -> set[str]:
    return {path[1:] for path in document.extras.get("members", {})}


def _usual_names(document: Document) -> list[str]:
    taken, numbered = _other_members(document), map("variable_{:04}".format, itertools.count())
    free = (name for name in numbered if name not in taken)
    return [next(free) for _ in leaves(document.tree)]


def _dataset_names(document: Document) -> list[str]:
    """Return a dataset's name for each variable. The original file's are used as long as they fit."""
    usual, original = _usual_names(document), document.extras.get("datasets", [])
    return original if len(original) == len(usual) else usual


def _note_names(names: list[str], document: Document) -> dict[str, Any]:
    """Return the extras that keep the datasets' names, if those can be used again and are not the usual ones."""
    reusable = len(set(names)) == len(names) and not any("/" in name for name in names)
    return {"datasets": names} if reusable and names != _usual_names(document) else {}


def _with_integer_keys(tree: Model, attribute: Any) -> Model:
    if attribute is None:
        return tree
    what = f"the attribute {_INTEGER_KEYS}"
    try:
        wanted: dict[Path, dict[str, int]] = {}
        for *path, key in parse_json(as_text(attribute) or "", what)["paths"]:
            wanted.setdefault(tuple(path), {})[str(key)] = int(key)
    except (LookupError, TypeError, ValueError, OverflowError):
        raise DataError(f"{what} is damaged") from None
    for where, value in walk(tree):
        if isinstance(value, dict) and where in wanted:
            items = [(wanted[where].get(key, key), item) for key, item in value.items()]
            value.clear()
            value.update(items)
    return tree
