"""This module decides how OpenFL will hold a tensor set: in float32, by one pipeline, with a round and tags each."""

from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage.arrays.base import Array, same_bits
from nirflow.storage.errors import DataError
from nirflow.storage.formats.openfl import encode
from nirflow.storage.formats.openfl.decode import EDEN, FLOAT, RAW, WireTensor, unpack
from nirflow.storage.formats.openfl.eden_layout import SMALLEST
from nirflow.storage.formats.openfl.encode import OpenFLPipeline
from nirflow.storage.formats.tensors import sets
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import Encoded

FORMAT = "openfl"
HEADER = ("round_number", "lossless", "report", "tags")


def note(header: dict[str, Any], layout: str, packed: WireTensor | None) -> dict[str, Any]:
    """Return a tensor's entry in the extras. Raw bytes are not kept twice."""
    if packed is None or layout == RAW:
        return header
    return header | {"pipeline": layout, "metadata": packed.metadata, "data": packed.data}


def adapt(document: Document) -> Document:
    flat = sets.tensor_set(document, FORMAT)
    if not flat.tree or "" in flat.tree:
        raise DataError("OpenFL cannot hold a tensor with no name" if flat.tree else "there is no array to write")
    notes = flat.extras.get(FORMAT, {})
    asked = {name: encode.requested_pipeline(array) for name, array in flat.tree.items()}
    pipeline = _single_pipeline({pipeline for pipeline in asked.values() if pipeline})
    keeps = not any(asked.values()) and all(_is_intact(name, flat.tree[name], notes.get(name)) for name in flat.tree)
    rounds = [noted.get("round_number", 0) for noted in notes.values()]
    default = {"round_number": max(rounds, default=0), "lossless": True, "report": False, "tags": ["model"]}
    tree, noted, lost = {}, {}, list[str]()
    for name, array in flat.tree.items():
        header = {key: notes.get(name, {}).get(key, default[key]) for key in HEADER}
        if keeps:
            tree[name], noted[name] = array, header | notes[name]
            continue
        requested = asked[name]
        is_lossy = requested is not None and requested.lossy
        if pipeline.layout == EDEN and isinstance(array, Encoded) and is_lossy:
            # OpenFL's rotation takes the place of the stage's.
            array = array if array.original is None else array.original
        elif pipeline.layout == EDEN and array.size >= SMALLEST:
            raise encode.unencoded_error(name)
        array = _as_float32(name, array, is_lossy or document.provenance.cast == FLOAT.name, lost)
        packed = encode.pack(name, array, pipeline)
        tree[name] = unpack(name, packed)[1] if packed and pipeline.layout == EDEN else array
        noted[name] = note(header | {"lossless": not pipeline.lossy}, pipeline.layout, packed)
    return evolve(flat, tree=tree, extras={FORMAT: noted}, left_out=flat.left_out + lost)


def _single_pipeline(pipelines: set[OpenFLPipeline]) -> OpenFLPipeline:
    if len(pipelines) > 1:
        names = ", ".join(sorted(f"{one.layout} of {one.bits} bits" if one.bits else one.layout for one in pipelines))
        raise DataError(f"OpenFL decodes a whole file by one pipeline, but the stages ask for several: {names}")
    return next(iter(pipelines), OpenFLPipeline())


def _is_intact(name: str, array: Array, noted: dict[str, Any] | None) -> bool:
    """Tell whether the tensor is still what the file that it came from held."""
    if noted is None or array.dtype != FLOAT:
        return False
    if "data" not in noted:
        return True
    kept: list[Any] = [noted.get("metadata"), noted["data"]]
    if not all(isinstance(item, Array) and item.ndim == 1 and item.dtype == np.uint8 for item in kept):
        return False
    was = unpack(name, WireTensor(*kept))[1]
    pairs = zip(sets.flat_frames(was), sets.flat_frames(array))
    return was.shape == array.shape and all(same_bits(*pair).all() for pair in pairs)


def _as_float32(name: str, array: Array, may_round: bool, lost: list[str]) -> Array:
    if array.dtype == FLOAT:
        return array
    if not sets.is_real(array.dtype):
        raise DataError(f"OpenFL holds only float32, but {name} is {array.dtype}")
    frames = sets.flat_frames(array) if array.dtype.itemsize > 2 else ()  # float32 holds all of a narrower type
    rounds = False
    for run in frames:
        with np.errstate(all="ignore"):
            narrow = run.astype(FLOAT)
            changed = (narrow.astype(run.dtype) != run) & (run == run)
        if run.dtype.kind in "iu":  # a cast back may stop at the largest integer, and so look exact
            changed |= narrow >= float(np.iinfo(run.dtype).max)
        if (overflows := changed & np.isinf(narrow)).any():
            raise DataError(f"OpenFL holds only float32, in which {run[overflows][0]} of {name} does not fit")
        if changed.any() and not may_round:
            cause = f"OpenFL holds only float32, which would change {run[changed][0]} of {name} ({array.dtype})"
            raise DataError(f"{cause}; the stage cast:dtype=float32 rounds")
        rounds |= bool(changed.any())
    lost.append(f"the dtype {array.dtype} of {name}" + (", whose values are rounded to float32" if rounds else ""))
    return sets.CastBySlab(array, FLOAT)
