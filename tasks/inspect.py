"""This module is `nirflow inspect`: it describes a document, and reads no large array."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array
from nirflow.storage.formats import registry
from nirflow.storage.formats.open import Opened
from nirflow.storage.model.document import EXTRAS, NEURON_COLUMNS, SAMPLE_COLUMNS, Path, show_path
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.nir_nodes import as_text, edges_of
from nirflow.storage.model.numpy_notes import without_numpy_notes
from nirflow.storage.model.observables import Events, Grid, Observable
from nirflow.tasks.steps.validate import check_reading

_FEW_VALUES = 4


def summarise(opened: Opened) -> dict[str, Any]:
    """Describe a document in plain JSON values."""
    document = opened.document
    origin = registry.installed().get(document.origin or "") if opened.store else None
    summary: dict[str, Any] = {
        "source": str(opened.source.location),
        "format": opened.format.name,
        "kind": document.kind,
        "origin": document.origin,
        "stored_bytes": opened.nbytes,
        "bytes": document.nbytes,
        "stages": [stage["name"] for stage in document.provenance.all_stages],
        "full_copy": document.provenance.full_copy and not (origin and origin.why_never_full),
        "arrays": [],
        "observables": [],
        "findings": [asdict(found.spelled()) for found in document.findings or check_reading(document)],
    }
    for path, leaf in without_numpy_notes(document).leaves():
        if not isinstance(leaf, Array):
            summary["observables"].append({"path": show_path(path)} | _observable(leaf) | _kind(leaf, path))
        elif path[0] == EXTRAS and path[1] in (SAMPLE_COLUMNS, NEURON_COLUMNS):
            dtype = "text" if leaf.is_text else str(leaf.dtype)
            summary["arrays"].append({"path": show_path(path[1:]), "shape": list(leaf.shape), "dtype": dtype})
        elif not leaf.is_text:
            summary["arrays"].append({"path": show_path(path), "shape": list(leaf.shape), "dtype": str(leaf.dtype)})
    if document.kind == "graph":
        summary["version"] = as_text(document.extras.get("members", {}).get("/version"))
        summary["nodes"] = list(_nodes(document.tree, ()))
    return summary


def _observable(item: Observable) -> dict[str, Any]:
    common = {"samples": item.n_samples, "neurons": _number(item.n_neurons)}
    if isinstance(item, Grid):
        described = {"shape": list(item.data.shape), "dtype": str(item.data.dtype)}
        return {"form": "grid"} | common | described | {"dt": _number(item.dt), "t0": _number(item.t0)}
    count: dict[str, Any] = {"events": item.idx.size} if isinstance(item, Events) else {"padded_to": item.idx.shape[1]}
    count |= {"neuron_shape": list(item.neuron_shape)} if len(item.neuron_shape) > 1 else {}
    form = "events" if item.value is None else "valued events"
    return {"form": form} | common | count | {"t0": _number(item.t0), "t_max": _number(item.t_max)}


def _kind(item: Observable, path: Path) -> dict[str, Any]:
    """Give an observable's kind, unless its name already says it."""
    return {} if item.kind == kind_by_name(path[-1]) else {"kind": item.kind}


def _number(value: Any) -> Any:
    number = np.asarray(value).item()
    return number if math.isfinite(number) else str(number)


def _is_small(item: Any) -> bool:
    """Tell whether a field is a few numbers, such as a stride, which say more than its shape does."""
    if isinstance(item, Array | np.generic):
        return item.dtype.kind in "biuf" and item.size <= _FEW_VALUES
    return isinstance(item, int | float)


def _numbers(values: Any) -> Any:
    return list(map(_numbers, values)) if isinstance(values, list) else _number(values)


def _nodes(node: Any, names: Path) -> Iterator[dict[str, Any]]:
    node = node if isinstance(node, dict) else {}
    shapes = {str(key): list(item.shape) for key, item in node.items() if isinstance(item, Array) and not item.is_text}
    values = {str(key): _numbers(np.asarray(item).tolist()) for key, item in node.items() if _is_small(item)}
    entry = {"name": show_path(names), "type": as_text(node.get("type")), "parameters": shapes, "values": values}
    yield entry | ({"edges": edges_of(node)} if "edges" in node else {})
    if isinstance(node.get("nodes"), dict):
        for name, child in node["nodes"].items():
            yield from _nodes(child, (*names, name))
