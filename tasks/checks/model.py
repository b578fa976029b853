"""This module checks that a DeePMD-kit model's parts are there, and that the shapes of its layers chain."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array
from nirflow.storage.model.deepmd_tree import (
    SCRIPT,
    VARIABLES,
    Model,
    is_checkpoint,
    is_model,
    section,
    submodels,
    walk,
)
from nirflow.storage.model.document import Path
from nirflow.storage.model.findings import Finding
from nirflow.tasks.checks.codes import finding

_PAIRED_STATISTICS = (
    ("davg", "dstd"),
    ("out_bias", "out_std"),
    ("fparam_avg", "fparam_inv_std"),
    ("aparam_avg", "aparam_inv_std"),
)


def check_model(tree: Model) -> list[Finding]:
    if not is_model(tree):
        return []
    findings: list[Finding] = []
    for path, task in submodels(tree).items():
        if is_checkpoint(tree):
            script = tree[SCRIPT] if path == ("state",) else section(tree, SCRIPT, "model_dict", path[-1])
            findings += _check_checkpoint(task, script, path)
        else:
            findings += _check_serialised(section(task), path)
        for where, node in walk(task, path):
            findings += _check_statistics(section(node), where)
    return findings


def _check_serialised(model: Model, path: Path) -> Iterator[Finding]:
    if model.get("type", "standard") == "standard":
        yield from (_missing((*path, part)) for part in ("descriptor", "fitting") if not section(model, part))
        yield from _check_fitting_inputs(section(model, "descriptor"), section(model, "fitting"), (*path, "fitting"))
    for where, node in walk(model, path):
        kind, layers = section(node).get("@class", "Network"), section(node).get("layers")
        if str(kind) == "Layer":
            needed = [name for name, flag in (("b", "bias"), ("idt", "use_timestep")) if node.get(flag) is True]
            yield from _check_layer(section(node, VARIABLES), needed, (*where, VARIABLES))
        elif isinstance(layers, list) and "Network" in str(kind):
            weights = {(*where, "layers", i, VARIABLES): section(layer, VARIABLES) for i, layer in enumerate(layers)}
            widths = _widths(node, last=[node["out_dim"]] if "out_dim" in node else [])
            yield from _check_widths(weights, node.get("in_dim"), widths, (*where, "layers"))


def _check_fitting_inputs(descriptor: Model, fitting: Model, path: Path) -> Iterator[Finding]:
    """Check that the fitting networks take what the descriptor gives, with the frame's and the atom's parameters."""
    if not isinstance(width := fitting.get("dim_descrpt"), int):
        return
    match descriptor:
        case {"type": "se_e2_a", "neuron": [*_, int(last)], "axis_neuron": int(axis)} if last * axis != width:
            yield _wrong_shape(
                (*path, "dim_descrpt"), f"{width} inputs; expected {last * axis}, as the descriptor gives"
            )
    names = ["numb_fparam", "dim_case_embd"] + ([] if fitting.get("use_aparam_as_mask") else ["numb_aparam"])
    width += sum(size for name in names if isinstance(size := fitting.get(name), int))
    for where, node in walk(section(fitting, "nets"), (*path, "nets")):
        if not np.array_equal(section(node).get("in_dim", width), width):
            message = f"{node['in_dim']} inputs; expected {width}, as the fitting's settings say"
            yield _wrong_shape((*where, "in_dim"), message)


def _check_checkpoint(state: Model, script: Model, path: Path) -> Iterator[Finding]:
    """Check a checkpoint. It has no settings beside its weights, so those of its two main networks are the script's."""
    top = (*path, "atomic_model")
    if not section(state, "atomic_model"):
        yield _missing(top)
    elif script.get("type", "standard") == "standard":
        yield from (_missing((*top, p)) for p in ("descriptor", "fitting_net") if not section(state, "atomic_model", p))
        if (fitted := section(state, "atomic_model", "fitting_net")).get("nets") and "bias_atom_e" not in fitted:
            yield _missing((*top, "fitting_net", "bias_atom_e"))
    for where, node in walk(state, path):
        if where[-2:-1] != ("layers",) and isinstance(section(node).get("b"), Array) and "w" not in node:
            yield _missing((*where, "w"))
        layers = section(node, "layers")
        if not layers or not any("w" in section(layer) or "b" in section(layer) for layer in layers.values()):
            continue
        owner, widths, stepped = where[len(top) : -2], None, False
        fitting = owner == ("fitting_net", "nets")
        if known := fitting or owner == ("descriptor", "embeddings"):
            settings = section(script, owner[0])
            widths, stepped = _widths(settings, last=[None] * fitting), settings.get("resnet_dt") is True
        weights = {(*where, "layers", str(i)): section(layers, str(i)) for i in range(len(layers))}
        for number, (place, layer) in enumerate(weights.items()):
            needed = []
            if known and not (fitting and number == len(weights) - 1):
                # A fitting network's first layer has a time step in some backends only.
                needed = ["b", "idt"] if stepped and (number > 0 or not fitting) else ["b"]
            yield from _check_layer(layer, needed, place)
        yield from _check_widths(weights, None, widths, (*where, "layers"))


def _widths(settings: Model, last: list[Any]) -> list[Any] | None:
    return settings["neuron"] + last if isinstance(settings.get("neuron"), list) else None


def _check_layer(weights: Model, needed: list[str], path: Path) -> Iterator[Finding]:
    yield from (_missing((*path, name)) for name in ("w", *needed) if not isinstance(weights.get(name), Array))
    if not isinstance(matrix := weights.get("w"), Array):
        return
    if matrix.ndim != 2:
        yield _wrong_shape((*path, "w"), f"the shape {matrix.shape}; expected (inputs, outputs)")
        return
    for name in ("b", "idt"):
        if isinstance(vector := weights.get(name), Array) and vector.size != matrix.shape[1]:
            yield _wrong_shape(
                (*path, name), f"the shape {vector.shape}; expected ({matrix.shape[1]},), as w has outputs"
            )


def _check_widths(layers: dict[Path, Model], inputs: Any, widths: list[Any] | None, path: Path) -> Iterator[Finding]:
    if widths is not None and len(widths) != len(layers):
        yield _wrong_shape(path, f"{len(layers)} layers; its settings give {len(widths)}")
        widths = None
    reason = "in_dim says"
    for (where, weights), width in zip(layers.items(), widths or [None] * len(layers)):
        matrix = weights.get("w")
        rows, columns = matrix.shape if isinstance(matrix, Array) and matrix.ndim == 2 else (None, None)
        if None not in (rows, inputs) and rows != inputs:
            yield _wrong_shape((*where, "w"), f"{rows} inputs; expected {inputs}, as {reason}")
        if None not in (columns, width) and columns != width:
            yield _wrong_shape((*where, "w"), f"{columns} outputs; expected {width}, as the network's settings say")
        inputs, reason = columns, "the layer before it gives"


def _check_statistics(node: Model, path: Path) -> Iterator[Finding]:
    for names in _PAIRED_STATISTICS:
        present = [node[name] for name in names if isinstance(node.get(name), Array)]
        if len(present) == 1:
            yield from (_missing((*path, name)) for name in names if not isinstance(node.get(name), Array))
        elif present and present[0].shape != present[1].shape:
            message = f"the shape {present[1].shape}; expected {present[0].shape}, as {names[0]}"
            yield _wrong_shape((*path, names[1]), message)


def _missing(path: Path) -> Finding:
    return finding("missing-weight", path, "this is missing")


def _wrong_shape(path: Path, message: str) -> Finding:
    return finding("layer-shape", path, message)
