"""This module has the conversions for which DeePMD-kit must build the model. Each is checked against its source."""

import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage.arrays.base import InMemory
from nirflow.storage.errors import DataError, StorageError, UsageError
from nirflow.storage.files.location import locate
from nirflow.storage.formats.deepmd import kit, orbax
from nirflow.storage.formats.deepmd.changes import ABSENT, find_changes
from nirflow.storage.formats.deepmd.model import (
    TRACED_FROM,
    as_plain_data,
    digest,
    keep_distance,
    keep_extras,
    neighbour_distance,
    without_programs,
)
from nirflow.storage.formats.deepmd.orbax_write import CheckpointDraft
from nirflow.storage.model.deepmd_tree import DISTANCE, SCRIPT, VARIABLES, Model, programs, section, submodels, walk
from nirflow.storage.model.document import Document, leaves, mapped, show_path, to_model_value
from nirflow.storage.writing import WriteOptions

_FILE_SETTINGS = ("use_srtab", "tab_file", "model_file")
_TABULATED = ("se_e2_a", "se_a", "dpa1", "se_atten")
_one_at_a_time = threading.Lock()


def from_checkpoint(document: Document) -> Document:
    """Rebuild the model. DeePMD fills gaps in a checkpoint with random numbers, so it is saved again and compared."""
    _check_script(document.tree)
    require("turning a .jax folder into a model")
    # As NumPy arrays they load whichever device they were saved from.
    arrays = (orbax.dotted(path) for path, _ in leaves(document.tree["state"]))
    placed = {name: {"type": "np.ndarray", "sharding": None} for name in arrays}
    with tempfile.TemporaryDirectory() as folder:
        CheckpointDraft(evolve(document, extras={"placed": placed}), WriteOptions()).save(f"{folder}/in.jax")
        tree = to_model_value(_call_kit(kit.from_checkpoint, folder))
        again = orbax.load(locate(f"{folder}/out.jax"), lazy=False).tree["state"]
    state = document.tree["state"]
    for change in find_changes(state, again if "models" in state else again.get("models", again), ("state",)):
        if change.before is ABSENT:
            raise DataError(
                f"{show_path(change.path)} is missing from the checkpoint; DeePMD-kit would make up its values"
            )
        if change.path[-1] != DISTANCE:
            raise DataError(f"the checkpoint does not agree with its {SCRIPT}: when it is rebuilt, {change}")
    tree[SCRIPT] = {name: item for name, item in document.tree[SCRIPT].items() if name != f"_{DISTANCE}"}
    keep_distance(tree, document.tree)
    return as_plain_data(evolve(keep_extras(document), tree=tree))


def to_checkpoint(document: Document) -> Document:
    """Make a checkpoint. It has only weights and the script, so refuse a setting that the script does not give."""
    document = keep_extras(without_programs(document))
    _check_buildable(document.tree, ".jax")
    _check_script(document.tree)
    require("writing a .jax folder from a model")
    with tempfile.TemporaryDirectory() as folder:
        built, restored = _call_kit(kit.to_checkpoint, folder, _load(document.tree))
        result = orbax.load(locate(f"{folder}/out.jax"), lazy=False)
    lost = _lost_settings(document.tree["model"], built)
    for change in find_changes(built, restored, ("model",)):
        raise DataError(f"DeePMD-kit rebuilds a .jax from {SCRIPT}, which says otherwise than the model: {change}")
    lost += [str(name) for name in document.tree if name not in ("model", SCRIPT, VARIABLES, DISTANCE)]
    lost += [show_path((VARIABLES, name)) for name in section(document.tree, VARIABLES) if name != DISTANCE]
    return evolve(document, tree=result.tree, extras=result.extras, left_out=[*document.left_out, *lost])


def with_new_programs(document: Document) -> Document:
    """Add new programs. The model beside them is the source's own, not one that DeePMD has rewritten."""
    left_out, document = document.left_out, without_programs(document)
    check_traceable(document.tree, ".hlo")
    with tempfile.TemporaryDirectory() as folder:
        built, made = _call_kit(kit.trace, folder, _load(document.tree), ".hlo")
    left_out = [*left_out, *_lost_settings(document.tree["model"], built)]
    new = {name: InMemory(np.asarray(program)) for name, program in programs(made).items()}
    variables = section(document.tree, VARIABLES) | new
    tree = document.tree | {VARIABLES: variables, "constants": to_model_value(made["constants"])}
    document = as_plain_data(evolve(document, tree=tree, left_out=left_out))
    return evolve(document, extras=document.extras | {TRACED_FROM: digest(document.tree)})


def save_model(tree: Model, path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        built, _ = _call_kit(kit.trace, folder, _load(tree), ".savedmodel")
        for lost in _lost_settings(tree["model"], built):
            raise DataError(f"DeePMD-kit does not keep {lost}")
        shutil.move(f"{folder}/out.savedmodel", path)


def check_traceable(tree: Model, suffix: str) -> None:
    _check_buildable(tree, suffix)
    if several := section(tree, "model", "model_dict"):
        names = ", ".join(map(repr, several))
        raise DataError(f"a {suffix} holds one model, but this has the tasks {names}; .dp, .yaml and .jax hold several")
    for path, node in walk(tree["model"], ("model",)):
        compressed = isinstance(node, dict) and node.get("type") in _TABULATED and "compress" in node
        if compressed and node.get("type_one_side") is False:
            cause = f"{show_path(path)} is compressed and has type_one_side false"
            remedy = "convert the uncompressed model, or write a .jax"
            raise DataError(f"{cause}, which JAX cannot trace for a {suffix}; {remedy}")
    require(f"writing a {suffix} from a model", tensorflow=suffix == ".savedmodel")


def require(work: str, tensorflow: bool = False) -> None:
    modules = ["deepmd", "jax", "flax", "orbax", "flatbuffers", *["tensorflow"] * tensorflow]
    if not all(map(importlib.util.find_spec, modules)):
        more, also = (" and TensorFlow", " 'deepmd-kit[cpu]'") if tensorflow else ("", "")
        remedy = f"in nirflow's folder, run: pip install '.[deepmd]'{also}"
        raise UsageError(f"{work} needs the extra nirflow[deepmd]{more}; {remedy}")


def _check_buildable(tree: Model, suffix: str) -> None:
    if not isinstance(tree.get(SCRIPT), dict):
        raise DataError(f"the model has no {SCRIPT}, which a {suffix} needs")
    if any(section(task).get("type") == "spin_ener" for task in submodels(tree).values()):
        raise DataError(f"DeePMD-kit cannot write a spin model as a {suffix}; .dp and .yaml can hold it")


def _check_script(tree: Model) -> None:
    for path, value in walk(tree[SCRIPT], (SCRIPT,)):
        if path[-1] in _FILE_SETTINGS and value is not None:
            cause = f"{show_path(path)} names a file, which DeePMD-kit would open to rebuild the model"
            raise DataError(f"{cause}; nirflow reads only the file it is given")


def _load(tree: Model) -> Model:
    """Read the model into memory, with `min_nbor_dist` where the JAX backend looks for it."""
    parts = mapped({"model": tree["model"], SCRIPT: tree[SCRIPT]}, lambda _, array: array.read())
    return {**parts, DISTANCE: neighbour_distance(tree)}


def _lost_settings(model: Model, built: Model) -> list[str]:
    """List the settings that DeePMD did not take as they are. It may add defaults, but may change no weight."""
    found = [change for change in find_changes(model, built, ("model",)) if change.before not in (ABSENT, None)]
    for change in found:
        if change.is_of_weights:
            raise DataError(f"DeePMD-kit changes the weights when it builds this model: {change}")
    return [f"a setting ({change})" for change in found]


def _call_kit(work: Callable[..., Any], folder: str, *arguments: Any) -> Any:
    with open(f"{folder}/request", "wb") as request:
        pickle.dump((work, arguments), request)
    command = [sys.executable, "-P", "-c", f"import sys, {kit.__name__} as kit; kit.main(sys.argv[1])", folder]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with _one_at_a_time:
        run = subprocess.run(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    if run.returncode:
        last = run.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise StorageError(f"DeePMD-kit's process ended with the status {run.returncode}: {last or 'no message'}")
    with open(f"{folder}/reply", "rb") as reply:
        result, refusal = pickle.load(reply)
    if refusal:
        raise DataError(refusal)
    return result
