"""NIR recordings (`.h5`), as `nir.write_data` lays them out: /nodes/NODE/observables/NAME.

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
from nirflow.storage.formats.hdf5.layout import Tree, child
from nirflow.storage.formats.hdf5.omitted import list_unsupported
from nirflow.storage.formats.hdf5.read import read_tree, text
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
_OWN_CLOCK = "nirflow_"
"""Starts the names of the events' own `time`, `t0` and `t_max`, where those that `nir` reads count from the start."""
_AS_FOUND = "as_found"
"""Lists the observables that their file did not fit to NIR, and which therefore go back as they are.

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
        layout = _Layout(tree, _columns(file.root, tree) | {"order": {_AS_FOUND: reader.as_found}})
        rest = layout.columns | extras.collect_extras(file, layout.file)
        return layout.noted_in(Document("recording", tree, rest, self.name, left_out=list_unsupported(file)))

    def adapt(self, document: Document) -> Document:
        layout = _Layout(document.tree, document.extras)
        document = layout.noted_in(extras.fitted(document, layout.file, layout.columns))
        if document.origin != self.name:  # or `nir` never saw it otherwise
            document.left_out += [f"the later start of {path}, as far as nir reads it" for path in layout.late]
        return document

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.hdf5.write import Hdf5Draft

        layout = _Layout(document.tree, document.extras)
        return Hdf5Draft(extras.restore_extras(layout.file, document.extras), layout.roles, options)


def _columns(root: dict[str, Any], tree: dict[Any, Any]) -> dict[str, Any]:
    """Labels and the like are in two groups beside /nodes, which `nir` ignores."""

    def is_table(group: Any) -> bool:
        return isinstance(group, dict) and bool(group) and all(isinstance(c, Array) and c.ndim for c in group.values())

    by_node = root.get(NEURON_COLUMNS)
    fits = {
        SAMPLE_COLUMNS: is_table(root.get(SAMPLE_COLUMNS)),
        NEURON_COLUMNS: isinstance(by_node, dict)
        and by_node
        and all(n in tree and is_table(by_node[n]) for n in by_node),
    }
    return {key: root[key] for key in fits if fits[key]}


class _Reader:
    """Takes what it knows from the file. The rest becomes the document's extras."""

    def __init__(self, file: Tree) -> None:
        self.file = file
        self.as_found: list[str] = []

    def type_of(self, path: str) -> str | None:
        return text(self.file.attributes.get(path, {}).get("__type__"))

    def recording(self, group: dict[str, Any], path: str) -> Subrecording:
        nodes = Subrecording()
        for name, node, where, kind in self.typed(group, path, "nodes"):
            if kind == "NIRGraphData":
                nodes[name] = self.recording(node, where)
            elif kind == "NIRNodeData":
                members = self.typed(node, where, "observables")
                nodes[name] = {key: self.observable(*rest) for key, *rest in members if rest[2] in _COLUMNS}
        return nodes

    def typed(self, group: dict[str, Any], path: str, folder: str) -> list[tuple[str, Any, Any, Any]]:
        """The name, members, path and type of each group in `folder`."""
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
        clock = _OWN_CLOCK if not is_grid and f"{_OWN_CLOCK}time" in group else ""
        names = {name: clock + name if name == "time" else name for name in _COLUMNS[nir_type]}
        fields: dict[str, Any] = {name: self.column(group, path, stored) for name, stored in names.items()}
        if is_grid:
            fields["dt"] = self.number(path, "dt")
        else:
            fields |= {"n_neurons": self.number(path, "n_neurons"), "t_max": self.number(path, f"{clock}t_max")}
            fields |= {"dt": self.number(path, _DT)} if _DT in attributes else {}
            fields["holds"] = _HOLDS in attributes
        if f"{clock}t0" in attributes and text(attributes[f"{clock}t0"]) is None:
            fields["t0"] = self.number(path, f"{clock}t0")
        if (kind := text(attributes.get(_KIND))) in get_args(ObservableKind):
            fields["kind"] = kind
        if (is_grid and fields["data"].ndim > 3) or not (is_grid or clock):
            self.as_found.append(path)
        try:
            return _shaped((Grid if is_grid else PaddedEvents)(**fields), attributes.get(_NEURON_SHAPE))
        except DataError as error:
            raise DataError(f"{path}: {error.cause}") from None

    def column(self, group: dict[str, Any], path: str, name: str) -> Array:
        if isinstance(item := group.get(name), Array) and item.dtype.kind in "biufc":
            return item
        if reason := dict(self.file.unreadable).get(child(path, name)):
            raise DataError(f"{child(path, name)} is {reason}; NIR has an array of numbers there")
        raise _half_written(path, f"numeric dataset {name}")

    def number(self, path: str, name: str) -> Any:
        value = self.file.attributes[path].get(name)
        value = value.read().reshape(())[()] if isinstance(value, Array) and value.size == 1 else value
        if not isinstance(value, np.integer | np.floating):
            raise _half_written(path, f"numeric attribute {name}")
        return value


def _shaped(item: Grid | PaddedEvents, attribute: Any) -> Observable:
    """Gives flat neurons the shape that is noted for them. A note that does not fit is only carried along."""
    if not isinstance(attribute, Array) or attribute.ndim != 1 or attribute.dtype.kind not in "iu":
        return item
    shape = tuple(attribute.read().tolist())
    if not 1 < len(shape) < 32 or min(shape) < 0 or (math.prod(shape),) != item.neuron_shape:
        return item
    if isinstance(item, Grid):
        return replace(item, data=Unflattened(item.data, shape))
    return replace(item, neuron_shape=shape)


class _Layout:
    """The file for a recording's tree, and for the `columns` among its extras."""

    def __init__(self, tree: dict[Any, Any], given: dict[str, Any]) -> None:
        self.file = Tree({})
        self.roles: dict[str, Role] = {}
        self.start = nir_times.start_time(leaf.t0 for _, leaf in leaves(tree) if isinstance(leaf, Observable))
        self.late: list[str] = []
        """The grids that start after `start`, which `nir` cannot be told."""
        self.may_stay = set(given.get("order", {}).get(_AS_FOUND, ()))
        self.as_found: list[str] = []
        self.columns = {key: given[key] for key in (SAMPLE_COLUMNS, NEURON_COLUMNS) if key in given}
        self.file.root = self.recording(tree, "/", ()) | self.columns

    def noted_in(self, document: Document) -> Document:
        """Adds to a document's extras which of its observables stay as they were found."""
        if self.as_found:
            document.extras["order"] = document.extras.get("order", {}) | {_AS_FOUND: self.as_found}
        return document

    def recording(self, tree: dict[Any, Any], path: str, inside: Path) -> dict[str, Any]:
        self.file.attributes[path] = {"__type__": "NIRGraphData"}
        nodes = {}
        for name, node in tree.items():
            where, here = child(path, f"nodes/{name}"), (*inside, name)
            if not isinstance(node, dict):
                raise DataError(f"a NIR recording cannot hold {show_path(here)}: it is no mapping of observables")
            if is_subrecording(node):
                nodes[name] = self.recording(node, where, here)
                continue
            self.file.attributes[where] = {"__type__": "NIRNodeData"}
            observables = {key: self.observable(node[key], f"{where}/observables/{key}", (*here, key)) for key in node}
            nodes[name] = {"observables": observables}
        return {"nodes": nodes}

    def observable(self, item: Any, path: str, inside: Path) -> dict[str, Array]:
        if isinstance(item, Grid):
            datasets = self.grid(item, path, inside)
        elif isinstance(item, Events | PaddedEvents):
            datasets = self.events(nir_times.to_padded_rows(item, inside), path, inside)
        else:
            raise DataError(f"a NIR recording cannot hold {show_path(inside)}: it is neither a grid nor events")
        if len(item.neuron_shape) > 1 and ("data" not in datasets or datasets["data"].ndim == 3):
            self.file.attributes[path][_NEURON_SHAPE] = list(item.neuron_shape)
        if item.kind not in (None, kind_by_name(inside[-1])):
            self.file.attributes[path][_KIND] = item.kind
        return datasets

    def grid(self, item: Grid, path: str, inside: Path) -> dict[str, Array]:
        if item.data.ndim > 3 and not self.stays(path):
            item = replace(item, data=Flattened(item.data))
        if seconds(item.t0) > self.start:
            self.late.append(show_path(inside))
        self.file.attributes[path] = {"__type__": "TimeGriddedData", "dt": item.dt} | _start(item, "")
        self.roles[child(path, "data")] = (inside, item, "data")
        return {"data": item.data}

    def events(self, item: PaddedEvents, path: str, inside: Path) -> dict[str, Array]:
        """Subtracting the start is not always undone by adding it, so the events' own times are kept as well."""
        clock = _OWN_CLOCK if self.start and not self.stays(path) else ""
        seen = nir_times.shift_start(self.start, item) if clock else item
        nir_type = "EventData" if item.value is None else "ValuedEventData"
        attributes = {"__type__": nir_type, "n_neurons": item.n_neurons, "t_max": seen.t_max}
        attributes |= {_DT: item.dt} if item.dt else {}
        attributes |= {_HOLDS: 1} if item.holds else {}
        self.file.attributes[path] = attributes | {f"{clock}t_max": item.t_max} | _start(item, clock)
        for name in item.columns:
            self.roles[child(path, clock + name if name == "time" else name)] = (inside, item, name)
        return seen.columns | {f"{clock}time": item.time}

    def stays(self, path: str) -> bool:
        """Tells whether an observable that does not fit NIR is written as it is, and notes that."""
        if path in self.may_stay:
            self.as_found.append(path)
        return path in self.may_stay


def _start(item: Observable, clock: str) -> dict[str, Any]:
    return {f"{clock}t0": item.t0} if item.t0 else {}


def _half_written(path: str, lacking: str) -> DataError:
    return DataError(f"the recording is half-written or damaged: {path} has no {lacking}")
