"""This module converts between documents and the objects of the `nir` package."""

import warnings
from collections.abc import Mapping
from typing import Any

import nir
from attrs import evolve

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, Flattened
from nirflow.storage.errors import DataError
from nirflow.storage.interop import nir_times
from nirflow.storage.model.document import (
    Document,
    Path,
    Subrecording,
    is_subrecording,
    leaves,
    mapped,
    show_path,
    to_model_value,
)
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.nir_nodes import NODE_TYPES, as_text, edges_of, with_array_parameters
from nirflow.storage.model.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.model.time import seconds
from nirflow.storage.views.apply_hints import apply_hints

_GRID_AXES = ("batch", "time", "neuron")


def as_document(value: Any) -> Document:
    """Make a document of a `nir` node, `nir.NIRGraphData`, document or mapping. Arrays are not copied."""
    return apply_hints(_to_document(value), Hints())


def _to_document(value: Any) -> Document:
    if isinstance(value, Document):
        return evolve(value, tree=to_model_value(value.tree), extras=to_model_value(value.extras))
    if isinstance(value, nir.NIRNode):
        return Document("graph", to_model_value(_node_fields(value, ())), {"members": {"/version": nir.version}}, "nir")
    if isinstance(value, nir.NIRGraphData):
        return Document("recording", dict(to_model_value(_from_graph_data(value, ()))), origin="h5")
    if isinstance(value, Mapping):
        document = Document("tensors", to_model_value(value))
        if any(isinstance(leaf, Observable) for _, leaf in document.leaves()):
            document.kind = "recording"
        return document
    raise DataError(f"expected a nir graph, nir data, a document or a mapping, found {type(value).__name__}")


def to_nir(document: Document, type_check: bool) -> Any:
    if document.kind == "graph":
        return _to_node(document.tree, (), type_check)
    if document.kind == "recording":
        observables = (leaf for _, leaf in leaves(document.tree) if isinstance(leaf, Observable))
        start = nir_times.start_time(0.0 if _is_after_step(leaf) else leaf.t0 for leaf in observables)
        if start:
            warnings.warn(f"nir records no start, so all times count from this recording's, {start} s", stacklevel=3)
        return _to_graph_data(document.tree, (), start)
    raise DataError(f"NIR has graphs and recordings, but this document's kind is {document.kind}")


def _node_fields(node: Any, path: Path) -> dict[str, Any]:
    """Return a node's fields. `node.to_dict()` would copy every array and drop attributes that it does not know."""
    limits.check(len(path), limits.DEPTH, f"nesting below {show_path(path[:3])}")
    if not isinstance(node, nir.NIRNode):
        raise DataError(f"{show_path(path)} is a {type(node).__name__}; expected a NIR node")
    kind = type(node).__name__
    if kind not in NODE_TYPES:
        fields = dict(node.to_dict())
    else:
        derived = ("input_type", "output_type")
        fields = {key: item for key, item in vars(node).items() if key not in derived and key[0] != "_"}
    if kind == "NIRGraph":
        fields["nodes"] = {name: _node_fields(child, (*path, "nodes", name)) for name, child in node.nodes.items()}
    elif kind in ("Input", "Output", "Flatten"):
        shapes = node.output_type if kind == "Output" else node.input_type
        fields["input_type" if kind == "Flatten" else "shape"] = next(iter(shapes.values()), None)
    if isinstance(fields.get("metadata"), dict) and not fields["metadata"]:
        del fields["metadata"]
    present = {key: item for key, item in fields.items() if item is not None}
    return with_array_parameters(present) | {"type": kind}


def _from_graph_data(data: Any, path: Path) -> Subrecording:
    limits.check(len(path), limits.DEPTH, f"nesting below {show_path(path[:3])}")
    tree = Subrecording()
    for name, node in data.nodes.items():
        if isinstance(node, nir.NIRGraphData):
            tree[name] = _from_graph_data(node, (*path, name))
        elif isinstance(node, nir.NIRNodeData):
            tree[name] = {key: _from_data(item, (*path, name, key)) for key, item in node.observables.items()}
        else:
            raise DataError(f"{show_path((*path, name))} is a {type(node).__name__}; expected NIRNodeData")
    return tree


def _from_data(data: Any, path: Path) -> Observable:
    if isinstance(data, nir.TimeGriddedData):
        # Both attributes come from a proposed change to NIR.
        order = tuple(getattr(data, "dimension_order", _GRID_AXES))
        t0 = data.dt if getattr(data, "dynamic_before_transition", False) else 0.0
        return Grid(to_model_value(data.data.transpose([order.index(axis) for axis in _GRID_AXES]), path), data.dt, t0)
    if isinstance(data, nir.EventData):
        columns = {name: to_model_value(getattr(data, name, None), (*path, name)) for name in ("idx", "time", "value")}
        return PaddedEvents(**columns, n_neurons=data.n_neurons, t_max=data.t_max)
    raise DataError(f"{show_path(path)} is a {type(data).__name__}; expected TimeGriddedData or EventData")


def _to_node(node: Any, path: Path, type_check: bool) -> Any:
    where = show_path(path) or "the root node"
    kind = as_text(node.get("type")) if isinstance(node, dict) else None
    if kind not in NODE_TYPES:
        raise DataError(f"{where} has the type {kind!r}; nir knows {', '.join(NODE_TYPES)}")
    rules = NODE_TYPES[kind]
    if missing := [field for field in rules.required if field not in node and field != "shape"]:
        raise DataError(f"{where} is a {kind} without {', '.join(missing)}")
    fields = {key: _loaded(item) for key, item in node.items() if key not in ("nodes", "type")}
    known = {key: fields.pop(key) for key in list(fields) if rules.knows(key)}
    defaults = {key: None for key in ("input_shape", "shape") if rules.knows(key)}
    try:
        if kind == "NIRGraph":
            nodes = {name: _to_node(item, (*path, "nodes", name), type_check) for name, item in node["nodes"].items()}
            if (edges := edges_of(node)) is None:
                raise ValueError("its edges are not pairs of names")
            built = nir.NIRGraph(nodes, edges, known.get("metadata", {}), type_check=type_check)
        else:
            built = nir.dict2NIRNode(defaults | known | {"type": kind})
    except (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"nir does not accept {where} as a {kind}: {error}") from error
    vars(built).update(fields | vars(built))
    return built


def _loaded(value: Any) -> Any:
    if isinstance(value, Array):
        return value.read()[()]
    return mapped(value, lambda _, leaf: leaf.read())


def _to_graph_data(tree: dict[Any, Any], path: Path, start: float) -> Any:
    nodes = {}
    for name, node in tree.items():
        if not isinstance(node, dict):
            raise DataError(f"{show_path((*path, name))} is not a mapping of observables, as NIR needs it")
        if is_subrecording(node):
            nodes[name] = _to_graph_data(node, (*path, name), start)
        else:
            observables = {key: _to_data(item, (*path, name, key), start) for key, item in node.items()}
            nodes[name] = nir.NIRNodeData(observables)
    return nir.NIRGraphData(nodes)


def _is_after_step(observable: Observable) -> bool:
    """Tell whether this is a grid that starts at its dt, and `nir` has the proposed flag to say so."""
    has_flag = "dynamic_before_transition" in nir.TimeGriddedData.__dataclass_fields__
    return has_flag and isinstance(observable, Grid) and observable.t0 == observable.dt


def _to_data(observable: Any, path: Path, start: float) -> Any:
    if isinstance(observable, Grid):
        is_flagged = _is_after_step(observable) and not start
        proposed = {"dimension_order": _GRID_AXES, "dynamic_before_transition": is_flagged}
        options = {key: item for key, item in proposed.items() if key in nir.TimeGriddedData.__dataclass_fields__}
        if seconds(observable.t0) != start and not is_flagged:
            warnings.warn(f"{show_path(path)} starts at {observable.t0} s, which nir cannot record", stacklevel=2)
        return nir.TimeGriddedData(Flattened(observable.data).read(), float(observable.dt), **options)
    if not isinstance(observable, Events | PaddedEvents):
        raise DataError(f"{show_path(path)} is neither a grid nor events, so NIR has no type for it")
    rows = nir_times.shift_start(start, nir_times.to_padded_rows(observable, path))
    columns = {name: column.read() for name, column in rows.columns.items()}
    kind = nir.ValuedEventData if "value" in columns else nir.EventData
    return kind(**columns, n_neurons=int(rows.n_neurons), t_max=float(rows.t_max))
