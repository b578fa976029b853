"""This module holds what DeePMD-kit's containers have in common."""

import hashlib
import math
from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage import limits
from nirflow.storage.arrays.base import SLAB, Array, InMemory
from nirflow.storage.arrays.tiling import Tiling
from nirflow.storage.errors import DataError
from nirflow.storage.model.deepmd_tree import DISTANCE, SCRIPT, VARIABLES, Model, is_model, programs, section, walk
from nirflow.storage.model.document import Document, Path, show_path

TRACED_FROM = "traced_from"
"""In `Document.extras`: the `digest` of the model as it was beside its programs, which have its weights built in."""
_LAYOUT = ("order", "datasets", "placed", TRACED_FROM)
"""The extras that say only how a file was laid out."""


def distance(tree: Model) -> float | None:
    """`min_nbor_dist`, from wherever one of DeePMD's backends keeps it."""
    places = [part.get(DISTANCE) for part in (tree, section(tree, VARIABLES), section(tree, "constants"))]
    for value in (*places, section(tree, SCRIPT).get(f"_{DISTANCE}")):
        if isinstance(value, Array) and value.size == 1:
            value = value.read().item()
        if isinstance(value, int | float | np.number):
            return float(value)
        if value is not None:
            raise DataError(f"{DISTANCE} is {str(value)[:40]}; expected a number")
    return None


def untraced(document: Document) -> Document:
    """Without programs and their constants, but with the one constant that the model does not imply."""
    tree, dropped = dict(document.tree), [show_path((VARIABLES, name)) for name in programs(document.tree)]
    if not dropped:
        return document
    tree[VARIABLES] = {name: item for name, item in tree[VARIABLES].items() if name not in programs(document.tree)}
    if "constants" in tree:
        dropped.append("constants")
        del tree["constants"]
    if distance(tree) is None and (nearest := distance(document.tree)) is not None:
        tree[DISTANCE] = nearest
    extras = {name: item for name, item in document.extras.items() if name != TRACED_FROM}
    return evolve(document, tree=tree, extras=extras, left_out=[*document.left_out, *dropped])


def plain(document: Document) -> Document:
    """With nothing but what JSON has, and arrays. Refuses anything else."""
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


def keeping(document: Document, *names: str) -> Document:
    """With only these of its `extras`. The others are left out, unless they merely say how a file was laid out."""
    lost = [path for name in document.extras if name not in (*names, *_LAYOUT) for path in _paths(document, name)]
    extras = {name: item for name, item in document.extras.items() if name in names}
    return evolve(document, extras=extras, left_out=[*document.left_out, *lost])


def _paths(document: Document, name: str) -> list[str]:
    held = document.extras.get(name, {})
    if name == "attributes":
        return [f"attribute {key} of {path}" for path, named in held.items() for key in named]
    return list(held) if name in ("members", "custom") else [f"the source's {name} metadata"]


def in_order(array: Array, nbytes: int = SLAB) -> Tiling:
    """Blocks of about `nbytes` that give the values in row-major order."""
    block, room = [1] * array.ndim, max(1, nbytes // max(1, array.dtype.itemsize))
    for axis in reversed(range(array.ndim)):
        block[axis] = max(1, min(array.shape[axis], room // math.prod(block)))
        if block[axis] < array.shape[axis]:
            break
    return Tiling(array.shape, tuple(block), tuple(block))


def digest(tree: Model) -> str:
    """Of all that tracing builds into a program."""
    hashed = hashlib.sha256(repr(bool(section(tree, SCRIPT).get("hessian_mode"))).encode())
    for path, value in walk(tree["model"]):
        if isinstance(value, Array):
            hashed.update(ascii((path, value.shape, value.dtype.str)).encode())
            tiling = in_order(value)
            for number in range(0 if value.is_text else len(tiling)):
                hashed.update(value.read(tiling.region(number)).tobytes())
        elif not isinstance(value, dict | list | tuple):
            hashed.update(ascii((path, value)).encode())
    return hashed.hexdigest()


def check_size(tree: Any, what: str) -> None:
    for count, (path, _) in enumerate(walk(tree)):
        limits.check(len(path), limits.DEPTH, f"nesting in {what}")
        limits.check(count, limits.OBJECTS, f"values in {what}")
