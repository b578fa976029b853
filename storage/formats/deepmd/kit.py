"""This module calls DeePMD-kit. It runs in a process of its own, as JAX is large and has global settings.

`rebuild.py` has `main` called with a folder, which holds the request and gets the reply. Those pickles pass between our
own two processes.
"""

import copy
import importlib
import itertools
import pickle
from typing import Any

import numpy as np

from nirflow.storage.model.deepmd_tree import SCRIPT, Model, walk


class Refusal(Exception):
    """A Refusal has a cause that is fit to show."""


def _deepmd(module: str) -> Any:
    return importlib.import_module(f"deepmd.{module}")


def _save(path: str, data: Model) -> None:
    _deepmd("jax.utils.serialization").deserialize_to_file(path, copy.deepcopy(data))


def _restore(path: str) -> Any:
    return _deepmd("jax.utils.serialization").serialize_from_file(path)


def _build(model: Model) -> Any:
    """Return the model as this version of DeePMD-kit understands it, with today's defaults."""
    if "model_dict" in model:
        return {"model_dict": {name: _build(task) for name, task in model["model_dict"].items()}}
    return _deepmd("jax.model.model").BaseModel.deserialize(copy.deepcopy(model)).serialize()


def to_checkpoint(folder: str, data: Model) -> tuple[Model, Model]:
    """Write out.jax. Return the model as DeePMD built it, and as it reads it back."""
    _save(f"{folder}/out.jax", data)
    try:
        return _build(data["model"]), _restore(f"{folder}/out.jax")["model"]
    except Exception as error:
        cause = f"DeePMD-kit rebuilds a .jax from {SCRIPT}, which does not describe this model"
        raise Refusal(f"{cause} ({_brief(error)})") from None


def from_checkpoint(folder: str) -> Any:
    """Read in.jax, and write what DeePMD has made of that as out.jax."""
    data = _restore(f"{folder}/in.jax")
    _save(f"{folder}/out.jax", data)
    return data


def trace(folder: str, data: Model, suffix: str) -> tuple[Model, Any]:
    """Write out.hlo or out.savedmodel. Return the model as DeePMD built it, and the content of the former."""
    files, path = _deepmd("dpmodel.utils.serialization"), f"{folder}/out{suffix}"
    _save(path, data)
    files.save_dp_model(f"{folder}/in.dp", data)
    single = any(getattr(value, "dtype", None) in ("f4", "f2") for _, value in walk(data["model"]))
    compare_outputs(f"{folder}/in.dp", path, 1e-3 if single else 1e-8)
    return _build(data["model"]), files.load_dp_model(path) if suffix == ".hlo" else None


def compare_outputs(source: str, traced: str, tolerance: float) -> None:
    """Refuse a program that differs from its source on a cluster of all atom types, as its weights cannot be read."""
    first, second = (_deepmd("infer").DeepEval(path).deep_eval for path in (source, traced))
    types = np.resize(np.arange(first.get_ntypes()), max(8, first.get_ntypes()))
    random, side = np.random.default_rng(0), int(np.ceil(len(types) ** (1 / 3)))
    grid = np.array(list(itertools.product(range(side), repeat=3)))[: len(types)]
    positions = (grid + random.uniform(-0.1, 0.1, grid.shape))[None] * first.get_rcut() * 0.4
    frame, atom = first.get_dim_fparam(), first.get_dim_aparam()
    given = {"fparam": random.random((1, frame))} if frame else {}
    given |= {"aparam": random.random((1, len(types), atom))} if atom else {}
    expected, found = (model.eval(positions, None, types[None], atomic=True, **given) for model in (first, second))
    # The NumPy backend has no derivatives, and gives NaN for them.
    names = [name for name in expected if name in found and "mask" not in name and np.isfinite(expected[name]).all()]
    if not names:
        raise Refusal("the model gives no finite output, so its traced form cannot be checked")
    for name in names:
        error = np.abs(found[name] - expected[name]).max()
        if not error <= tolerance * (1 + np.abs(expected[name]).max()):
            raise Refusal(f"the traced model is not the source: its {name} is off by {error:.3g}")


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main(folder: str) -> None:
    with open(f"{folder}/request", "rb") as request:
        work, arguments = pickle.load(request)
    reply: tuple[Any, str | None]
    try:
        reply = work(folder, *arguments), None
    except Refusal as refusal:
        reply = None, str(refusal)
    except Exception as error:
        reply = None, f"DeePMD-kit cannot build this model with JAX ({_brief(error)})"
    with open(f"{folder}/reply", "wb") as file:
        pickle.dump(reply, file)
