"""This module handles NIR recordings (`.h5`), as `nir.write_data` lays them out: /nodes/NODE/observables/NAME.

What NIR has no place for is in further attributes and datasets, which `nir` ignores.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from nirflow.storage.arrays.base import Array, Flattened, Unflattened
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.hdf5 import extras
from nirflow.storage.formats.hdf5.layout import Hdf5Contents, child
from nirflow.storage.formats.hdf5.omitted import list_unsupported
from nirflow.storage.formats.hdf5.read import read_scalar, read_text, read_tree
from nirflow.storage.interop import nir_times
from nirflow.storage.model.document import (
    NEURON_COLUMNS,
    SAMPLE_COLUMNS,
    Document,
    Path,
    Subrecording,
    is_subrecording,
    leaves,
    show_path,
)
from nirflow.storage.model.kinds import ObservableKind, kind_by_name
from nirflow.storage.model.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.model.time import seconds
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions

if TYPE_CHECKING:
    from nirflow.storage.formats.hdf5.write import Role

_COLUMNS = {"TimeGriddedData": ("data",), "EventData": ("idx", "time"), "ValuedEventData": ("idx", "time", "value")}
_KIND, _NEURON_SHAPE = "nirflow_kind", "nirflow_neuron_shape"
_DT, _HOLDS = "nirflow_dt", "nirflow_holds"
_OWN_TIME_PREFIX = "nirflow_"
"""This starts the names of the events' own `time`, `t0` and `t_max`, where those for `nir` count from the start."""
_AS_FOUND = "as_found"
"""This lists the observables that their file did not fit to NIR, and which therefore go back as they are.

They are grids with several neuron axes, and events that do not count from the start. The list is in the extras'
`order`, which says how a file was laid out and is no part of its content.
"""


class NirRecording(Format):
    name = "h5"
    suffixes = (".h5", ".hdf5")
    kinds = ("recording",)

    def recognises(self, source: Source) -> bool:
        tree = read_tree(source)
        return tree is not None and _Reader(tree).type_of("/") == "NIRGraphData"

    def read(self, source: Source) -> Document:
        file = read_tree(source)
        assert file is not None
        reader = _Reader(file)
        tree = dict(reader.recording(file.root, "/"))
        layout = _FileLayout(tree, _find_columns(file.root, tree) | {"order": {_AS_FOUND: reader.as_found}})
        rest = layout.columns | extras.collect_extras(file, layout.file)
        return layout.note_as_found(Document("recording", tree, rest, self.name, left_out=list_unsupported(file)))

    def adapt(self, document: Document) -> Document:
        layout = _FileLayout(document.tree, document.extras)
        document = layout.note_as_found(extras.fit_extras(document, layout.file, layout.columns))
        if document.origin != self.name:  # or `nir` never saw it otherwise
            document.left_out += [f"the later start of {path}, as far as nir reads it" for path in layout.late]
        return document

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.hdf5.write import Hdf5Draft

        layout = _FileLayout(document.tree, document.extras)
        return Hdf5Draft(extras.restore_extras(layout.file, document.extras), layout.roles, options)


def _find_columns(root: dict[str, Any], tree: dict[Any, Any]) -> dict[str, Any]:
    """Return the labels and the like, which are in two groups beside /nodes that `nir` ignores."""
    columns = {}
    if _is_table(root.get(SAMPLE_COLUMNS)):
        columns[SAMPLE_COLUMNS] = root[SAMPLE_COLUMNS]
    by_node = root.get(NEURON_COLUMNS)
    if isinstance(by_node, dict) and by_node and all(node in tree and _is_table(by_node[node]) for node in by_node):
        columns[NEURON_COLUMNS] = by_node
    return columns


def _is_table(group: Any) -> bool:
    return isinstance(group, dict) and bool(group) and all(isinstance(c, Array) and c.ndim for c in group.values())


class _Reader:
    """A _Reader takes what it knows from the file. The rest becomes the document's extras."""

    def __init__(self, file: Hdf5Contents) -> None:
        self.file = file
        self.as_found: list[str] = []

    def type_of(self, path: str) -> str | None:
        return read_text(self.file.attributes.get(path, {}).get("__type__"))

    def recording(self, group: dict[str, Any], path: str) -> Subrecording:
        nodes = Subrecording()
        for name, node, where, kind in self.typed_groups(group, path, "nodes"):
            if kind == "NIRGraphData":
                nodes[name] = self.recording(node, where)
            elif kind == "NIRNodeData":
                nodes[name] = {}
                for key, member, member_path, nir_type in self.typed_groups(node, where, "observables"):
                    if nir_type in _COLUMNS:
                        nodes[name][key] = self.observable(member, member_path, nir_type)
        return nodes

    def typed_groups(self, group: dict[str, Any], path: str, folder: str) -> list[tuple[str, Any, Any, Any]]:
        """Return the name, members, path and type of each group in `folder`."""
        if not isinstance(group.get(folder), dict):
            raise _half_written(path, f"group {folder}")
        found = []
        for name, member in group[folder].items():
            where = child(child(path, folder), name)
            if isinstance(member, dict):
                if not member and not self.type_of(where):
                    raise _half_written(where, "content")
                found.append((name, member, where, self.type_of(where)))
        return found

    def observable(self, group: dict[str, Any], path: str, nir_type: str) -> Observable:
        attributes, is_grid = self.file.attributes[path], nir_type == "TimeGriddedData"
        prefix = _OWN_TIME_PREFIX if not is_grid and f"{_OWN_TIME_PREFIX}time" in group else ""
        names = {name: prefix + name if name == "time" else name for name in _COLUMNS[nir_type]}
        fields: dict[str, Any] = {name: self.column(group, path, stored) for name, stored in names.items()}
        if is_grid:
            fields["dt"] = self.number(path, "dt")
        else:
            fields |= {"n_neurons": self.number(path, "n_neurons"), "t_max": self.number(path, f"{prefix}t_max")}
            if _DT in attributes:
                fields["dt"] = self.number(path, _DT)
            fields["holds"] = _HOLDS in attributes
        if f"{prefix}t0" in attributes and read_text(attributes[f"{prefix}t0"]) is None:
            fields["t0"] = self.number(path, f"{prefix}t0")
        if (kind := read_text(attributes.get(_KIND))) in get_args(ObservableKind):
            fields["kind"] = kind
        if (is_grid and fields["data"].ndim > 3) or not (is_grid or prefix):
            self.as_found.append(path)
        try:
            return _with_neuron_shape((Grid if is_grid else PaddedEvents)(**fields), attributes.get(_NEURON_SHAPE))
        except DataError as error:
            raise DataError(f"{path}: {error.cause}") from None

    def column(self, group: dict[str, Any], path: str, name: str) -> Array:
        if isinstance(item := group.get(name), Array) and item.dtype.kind in "biufc":
            return item
        if reason := dict(self.file.unreadable).get(child(path, name)):
            raise DataError(f"{child(path, name)} is {reason}; NIR has an array of numbers there")
        raise _half_written(path, f"numeric dataset {name}")

    def number(self, path: str, name: str) -> Any:
        value = read_scalar(self.file.attributes[path].get(name))
        if not isinstance(value, np.integer | np.floating):
            raise _half_written(path, f"numeric attribute {name}")
        return value


def _with_neuron_shape(item: Grid | PaddedEvents, attribute: Any) -> Observable:
    """Give flat neurons the shape that is noted for them. A note that does not fit is only carried along."""
    if not isinstance(attribute, Array) or attribute.ndim != 1 or attribute.dtype.kind not in "iu":
        return item
    shape = tuple(attribute.read().tolist())
    if not 1 < len(shape) < 32 or min(shape) < 0 or (math.prod(shape),) != item.neuron_shape:
        return item
    if isinstance(item, Grid):
        return replace(item, data=Unflattened(item.data, shape))
    return replace(item, neuron_shape=shape)


class _FileLayout:
    """A _FileLayout lays out the file for a recording's tree, and for the `columns` among its extras."""

    def __init__(self, tree: dict[Any, Any], document_extras: dict[str, Any]) -> None:
        self.file = Hdf5Contents({})
        self.roles: dict[str, Role] = {}
        self.start = nir_times.start_time(leaf.t0 for _, leaf in leaves(tree) if isinstance(leaf, Observable))
        self.late: list[str] = []
        """These grids start after `start`, which `nir` cannot be told."""
        self.allowed_as_found = set(document_extras.get("order", {}).get(_AS_FOUND, ()))
        self.as_found: list[str] = []
        self.columns = {key: document_extras[key] for key in (SAMPLE_COLUMNS, NEURON_COLUMNS) if key in document_extras}
        self.file.root = self.recording(tree, "/", ()) | self.columns

    def note_as_found(self, document: Document) -> Document:
        """Add to a document's extras which of its observables stay as they were found."""
        if self.as_found:
            document.extras["order"] = document.extras.get("order", {}) | {_AS_FOUND: self.as_found}
        return document

    def recording(self, tree: dict[Any, Any], path: str, tree_path: Path) -> dict[str, Any]:
        self.file.attributes[path] = {"__type__": "NIRGraphData"}
        nodes = {}
        for name, node in tree.items():
            where, here = child(path, f"nodes/{name}"), (*tree_path, name)
            if not isinstance(node, dict):
                raise DataError(f"a NIR recording cannot hold {show_path(here)}: it is no mapping of observables")
            if is_subrecording(node):
                nodes[name] = self.recording(node, where, here)
                continue
            self.file.attributes[where] = {"__type__": "NIRNodeData"}
            observables = {key: self.observable(node[key], f"{where}/observables/{key}", (*here, key)) for key in node}
            nodes[name] = {"observables": observables}
        return {"nodes": nodes}

    def observable(self, item: Any, path: str, tree_path: Path) -> dict[str, Array]:
        if isinstance(item, Grid):
            datasets = self.grid(item, path, tree_path)
        elif isinstance(item, Events | PaddedEvents):
            datasets = self.events(nir_times.to_padded_rows(item, tree_path), path, tree_path)
        else:
            raise DataError(f"a NIR recording cannot hold {show_path(tree_path)}: it is neither a grid nor events")
        if len(item.neuron_shape) > 1 and ("data" not in datasets or datasets["data"].ndim == 3):
            self.file.attributes[path][_NEURON_SHAPE] = list(item.neuron_shape)
        if item.kind not in (None, kind_by_name(tree_path[-1])):
            self.file.attributes[path][_KIND] = item.kind
        return datasets

    def grid(self, item: Grid, path: str, tree_path: Path) -> dict[str, Array]:
        if item.data.ndim > 3 and not self.keeps_as_found(path):
            item = replace(item, data=Flattened(item.data))
        if seconds(item.t0) > self.start:
            self.late.append(show_path(tree_path))
        self.file.attributes[path] = {"__type__": "TimeGriddedData", "dt": item.dt} | _start_attribute(item, "")
        self.roles[child(path, "data")] = (tree_path, item, "data")
        return {"data": item.data}

    def events(self, item: PaddedEvents, path: str, tree_path: Path) -> dict[str, Array]:
        """Lay out events, and keep their own times too, since adding the start does not always undo subtracting it."""
        prefix = _OWN_TIME_PREFIX if self.start and not self.keeps_as_found(path) else ""
        for_nir = nir_times.shift_start(self.start, item) if prefix else item
        nir_type = "EventData" if item.value is None else "ValuedEventData"
        attributes = {"__type__": nir_type, "n_neurons": item.n_neurons, "t_max": for_nir.t_max}
        if item.dt:
            attributes[_DT] = item.dt
        if item.holds:
            attributes[_HOLDS] = 1
        self.file.attributes[path] = attributes | {f"{prefix}t_max": item.t_max} | _start_attribute(item, prefix)
        for name in item.columns:
            self.roles[child(path, prefix + name if name == "time" else name)] = (tree_path, item, name)
        return for_nir.columns | {f"{prefix}time": item.time}

    def keeps_as_found(self, path: str) -> bool:
        """Tell whether an observable that does not fit NIR is written as it is, and notes that."""
        if path in self.allowed_as_found:
            self.as_found.append(path)
        return path in self.allowed_as_found


def _start_attribute(item: Observable, prefix: str) -> dict[str, Any]:
    return {f"{prefix}t0": item.t0} if item.t0 else {}


def _half_written(path: str, lacking: str) -> DataError:
    return DataError(f"the recording is half-written or damaged: {path} has no {lacking}")
