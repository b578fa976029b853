"""This module holds what DeePMD-kit's containers have in common."""

import collections
import hashlib
import json
from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage import limits
from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import SLAB, Array, InMemory
from nirflow.storage.arrays.tiling import Tiling
from nirflow.storage.errors import DataError
from nirflow.storage.model.deepmd_tree import DISTANCE, SCRIPT, VARIABLES, Model, is_model, programs, section, walk
from nirflow.storage.model.document import Document, Path, leaves, show_path

TRACED_FROM = "traced_from"
"""Under this key, the extras have the `digest` of the model whose weights are built into its programs."""
_LAYOUT_EXTRAS = ("order", "datasets", "placed", TRACED_FROM)
"""These extras say only how a file was laid out."""


def neighbour_distance(tree: Model) -> float | None:
    """Return `min_nbor_dist`, from wherever one of DeePMD's backends keeps it."""
    places = [part.get(DISTANCE) for part in (tree, section(tree, VARIABLES), section(tree, "constants"))]
    for value in (*places, section(tree, SCRIPT).get(f"_{DISTANCE}")):
        if isinstance(value, Array) and value.size == 1:
            value = value.read().item()
        if isinstance(value, int | float | np.number):
            return float(value)
        if value is not None:
            raise DataError(f"{DISTANCE} is {str(value)[:40]}; expected a number")
    return None


def keep_distance(tree: Model, source: Model) -> None:
    """Give `tree` the `min_nbor_dist` of `source`, unless it has its own."""
    if neighbour_distance(tree) is None and (nearest := neighbour_distance(source)) is not None:
        tree[DISTANCE] = nearest


def without_programs(document: Document) -> Document:
    """Drop the programs and their constants, but keep the one constant that the model does not imply."""
    tree, dropped = dict(document.tree), [show_path((VARIABLES, name)) for name in programs(document.tree)]
    if not dropped:
        return document
    tree[VARIABLES] = {name: item for name, item in tree[VARIABLES].items() if name not in programs(document.tree)}
    if "constants" in tree:
        dropped.append("constants")
        del tree["constants"]
    keep_distance(tree, document.tree)
    extras = {name: item for name, item in document.extras.items() if name != TRACED_FROM}
    return evolve(document, tree=tree, extras=extras, left_out=[*document.left_out, *dropped])


def as_plain_data(document: Document) -> Document:
    """Return the document with nothing but arrays and what JSON has, and refuse anything else."""
    if not is_model(document.tree):
        raise DataError("this is no DeePMD-kit model: it has no mapping named model")

    def change(value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            if odd := [key for key in value if type(key) not in (str, int)]:
                raise DataError(f"{show_path(path)} has the key {odd[0]!r}; a DeePMD-kit model's are text or integers")
            return {key: change(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [change(item, (*path, i)) for i, item in enumerate(value)]
        if isinstance(value, np.generic):
            value = InMemory(np.asarray(value)) if VARIABLES in path else value.item()
        if not isinstance(value, Array | str | int | float | None):
            raise DataError(
                f"{show_path(path)} is of type {type(value).__name__}, which a DeePMD-kit model cannot hold"
            )
        return value

    return evolve(document, tree=change(document.tree, ()))


def keep_extras(document: Document, *names: str) -> Document:
    """Keep only these of the `extras`. The others are noted as left out, unless they say how a file was laid out."""
    lost = []
    for name in document.extras:
        if name not in (*names, *_LAYOUT_EXTRAS):
            lost += _describe_extras(document, name)
    extras = {name: item for name, item in document.extras.items() if name in names}
    return evolve(document, extras=extras, left_out=[*document.left_out, *lost])


def _describe_extras(document: Document, name: str) -> list[str]:
    held = document.extras.get(name, {})
    if name == "attributes":
        return [f"attribute {key} of {path}" for path, named in held.items() for key in named]
    return list(held) if name in ("members", "custom") else [f"the source's {name} metadata"]


def row_major_tiling(array: Array, nbytes: int = SLAB) -> Tiling:
    """Cut an array into blocks of about `nbytes` that give the values in row-major order."""
    block = regions.grown((1,) * array.ndim, array.shape, nbytes // max(1, array.dtype.itemsize))
    return Tiling(array.shape, block, block)


def arrays_in(tree: Model) -> list[tuple[Path, Array]]:
    return [(path, leaf) for path, leaf in leaves(tree) if isinstance(leaf, Array)]


def digest(tree: Model) -> str:
    """Hash all that tracing builds into a program."""
    hashed = hashlib.sha256(repr(bool(section(tree, SCRIPT).get("hessian_mode"))).encode())
    for path, value in walk(tree["model"]):
        if isinstance(value, Array):
            hashed.update(ascii((path, value.shape, value.dtype.str)).encode())
            tiling = row_major_tiling(value)
            for number in range(0 if value.is_text else len(tiling)):
                hashed.update(value.read(tiling.region(number)).tobytes())
        elif not isinstance(value, dict | list | tuple):
            hashed.update(ascii((path, value)).encode())
    return hashed.hexdigest()


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    """Parse a JSON mapping as DeePMD-kit and Orbax write it, within limits. `what` names the text in errors."""
    limits.check(len(text), limits.TEXT_BYTES, f"the length of {what}")
    try:
        value = json.loads(text, object_pairs_hook=_refuse_repeated_keys)
    except RecursionError:
        raise DataError(f"nesting in {what} is over the limit of {limits.DEPTH}") from None
    except ValueError as error:
        raise DataError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DataError(f"{what} holds a {type(value).__name__}; expected a mapping")
    for count, (path, _) in enumerate(walk(value)):
        limits.check(len(path), limits.DEPTH, f"nesting in {what}")
        limits.check(count, limits.OBJECTS, f"values in {what}")
    return value


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:40]!r} comes twice in one mapping")
    return mapping
