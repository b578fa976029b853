"""Settles how an OpenFL file will hold a tensor set: in float32, by one pipeline, with a round and tags for each."""

from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage.arrays.base import Array, same_bits
from nirflow.storage.errors import DataError
from nirflow.storage.formats.openfl import encode
from nirflow.storage.formats.openfl.decode import EDEN, FLOAT, RAW, Packed, unpacked
from nirflow.storage.formats.openfl.eden_layout import SMALLEST
from nirflow.storage.formats.openfl.encode import Pipeline
from nirflow.storage.formats.tensors import sets
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import Encoded

FORMAT = "openfl"
HEADER = ("round_number", "lossless", "report", "tags")


def note(header: dict[str, Any], layout: str, packed: Packed | None) -> dict[str, Any]:
    """A tensor's entry in the extras. Raw bytes are not kept twice."""
    if packed is None or layout == RAW:
        return header
    return header | {"pipeline": layout, "metadata": packed.metadata, "data": packed.data}


def adapt(document: Document) -> Document:
    flat = sets.tensor_set(document, FORMAT)
    if not flat.tree or "" in flat.tree:
        raise DataError("OpenFL cannot hold a tensor with no name" if flat.tree else "there is no array to write")
    notes, asked = flat.extras.get(FORMAT, {}), {name: encode.asked_for(array) for name, array in flat.tree.items()}
    pipeline = _only({pipeline for pipeline in asked.values() if pipeline})
    keeps = not any(asked.values()) and all(_is_intact(name, flat.tree[name], notes.get(name)) for name in flat.tree)
    rounds = [noted.get("round_number", 0) for noted in notes.values()]
    default = {"round_number": max(rounds, default=0), "lossless": True, "report": False, "tags": ["model"]}
    tree, noted, lost = {}, {}, list[str]()
    for name, array in flat.tree.items():
        header = {key: notes.get(name, {}).get(key, default[key]) for key in HEADER}
        if keeps:
            tree[name], noted[name] = array, header | notes[name]
            continue
        is_lossy = bool((own := asked[name]) and own.lossy)
        if pipeline.layout == EDEN and isinstance(array, Encoded) and is_lossy:
            # OpenFL's rotation takes the place of the stage's.
            array = array if array.original is None else array.original
        elif pipeline.layout == EDEN and array.size >= SMALLEST:
            raise encode.left_alone(name)
        array = _float32(name, array, is_lossy or document.provenance.cast == FLOAT.name, lost)
        packed = encode.packed(name, array, pipeline)
        tree[name] = unpacked(name, packed)[1] if packed and pipeline.layout == EDEN else array
        noted[name] = note(header | {"lossless": not pipeline.lossy}, pipeline.layout, packed)
    return evolve(flat, tree=tree, extras={FORMAT: noted}, left_out=flat.left_out + lost)


def _only(pipelines: set[Pipeline]) -> Pipeline:
    if len(pipelines) > 1:
        names = ", ".join(sorted(f"{item.layout}{f' of {item.bits} bits' * bool(item.bits)}" for item in pipelines))
        raise DataError(f"OpenFL decodes a whole file by one pipeline, but the stages ask for several: {names}")
    return next(iter(pipelines), Pipeline())


def _is_intact(name: str, array: Array, noted: dict[str, Any] | None) -> bool:
    """Whether the tensor is still what the file that it came from held."""
    if noted is None or array.dtype != FLOAT:
        return False
    if "data" not in noted:
        return True
    kept: list[Any] = [noted.get("metadata"), noted["data"]]
    if not all(isinstance(item, Array) and item.ndim == 1 and item.dtype == np.uint8 for item in kept):
        return False
    was = unpacked(name, Packed(*kept))[1]
    return was.shape == array.shape and all(same_bits(*pair).all() for pair in zip(sets.runs(was), sets.runs(array)))


def _float32(name: str, array: Array, may_round: bool, lost: list[str]) -> Array:
    if array.dtype == FLOAT:
        return array
    if not sets.is_real(array.dtype):
        raise DataError(f"OpenFL holds only float32, but {name} is {array.dtype}")
    rounds = False
    for run in sets.runs(array) if array.dtype.itemsize > 2 else ():
        with np.errstate(all="ignore"):
            narrow = run.astype(FLOAT)
            changed = (narrow.astype(run.dtype) != run) & (run == run)
        if run.dtype.kind in "iu":  # a cast back may stop at the largest integer, and so look exact
            changed |= narrow >= float(np.iinfo(run.dtype).max)
        if (overflows := changed & np.isinf(narrow)).any():
            raise DataError(f"OpenFL holds only float32, in which {run[overflows][0]} of {name} does not fit")
        if changed.any() and not may_round:
            found = f"{run[changed][0]} of {name} ({array.dtype})"
            raise DataError(
                f"OpenFL holds only float32, which would change {found}; the stage cast:dtype=float32 rounds"
            )
        rounds |= bool(changed.any())
    lost.append(f"the dtype {array.dtype} of {name}" + ", whose values are rounded to float32" * rounds)
    return sets.Cast(array, FLOAT)
