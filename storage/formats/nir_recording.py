"""NIR recordings (`.h5`), as `nir.write_data` lays them out: /nodes/NODE/observables/NAME."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nirflow.storage.array import Array, Flattened
from nirflow.storage.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document, Path, Subrecording, is_subrecording, show
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.hdf5 import extras
from nirflow.storage.hdf5.layout import Tree, child
from nirflow.storage.hdf5.read import read_tree
from nirflow.storage.nir_nodes import as_text
from nirflow.storage.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.padding import padded
from nirflow.storage.runner import Runner
from nirflow.storage.writing import Draft, WriteOptions

if TYPE_CHECKING:
    from nirflow.storage.hdf5.write import Role

_COLUMNS = {"TimeGriddedData": ("data",), "EventData": ("idx", "time"), "ValuedEventData": ("idx", "time", "value")}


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
        tree = dict(_Reader(file).recording(file.root, "/"))
        columns = _columns(file.root, tree)
        return Document("recording", tree, columns | extras.beyond(file, _Layout(tree, columns, False).file), self.name)

    def draft(self, document: Document, options: WriteOptions, runner: Runner) -> Draft:
        from nirflow.storage.hdf5.write import Hdf5Draft

        # NIR has one neuron axis. A file that had more all the same gets them back.
        columns = {key: document.extras[key] for key in (SAMPLE_COLUMNS, NEURON_COLUMNS) if key in document.extras}
        layout = _Layout(document.tree, columns, flatten=document.origin != self.name)
        return Hdf5Draft(extras.restored(layout.file, document.extras), layout.roles, options)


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

    def type_of(self, path: str) -> str | None:
        value = self.file.attributes.get(path, {}).get("__type__")
        return as_text(value[()] if isinstance(value, Array) and not value.shape else value)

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

    def observable(self, group: dict[str, Any], path: str, kind: str) -> Observable:
        for name in _COLUMNS[kind]:
            if not isinstance(group.get(name), Array) or group[name].dtype.kind not in "biufc":
                raise _half_written(path, f"numeric dataset {name}")
        columns = {name: group[name] for name in _COLUMNS[kind]}
        names: tuple[str, ...] = ("dt",) if kind == "TimeGriddedData" else ("n_neurons", "t_max")
        names += ("t0",) if "t0" in self.file.attributes[path] else ()
        numbers = {name: self.number(path, name) for name in names}
        try:
            return (Grid if kind == "TimeGriddedData" else PaddedEvents)(**columns, **numbers)
        except DataError as error:
            raise DataError(f"{path}: {error.cause}") from None

    def number(self, path: str, name: str) -> Any:
        value = self.file.attributes[path].get(name)
        value = value.read().reshape(())[()] if isinstance(value, Array) and value.size == 1 else value
        if not isinstance(value, np.integer | np.floating):
            raise _half_written(path, f"numeric attribute {name}")
        return value


class _Layout:
    """The file for a recording's tree."""

    def __init__(self, tree: dict[Any, Any], columns: dict[str, Any], flatten: bool) -> None:
        self.file = Tree({})
        self.roles: dict[str, Role] = {}
        self.flatten = flatten
        self.file.root = self.recording(tree, "/", ()) | columns

    def recording(self, tree: dict[Any, Any], path: str, inside: Path) -> dict[str, Any]:
        self.file.attributes[path] = {"__type__": "NIRGraphData"}
        nodes = {}
        for name, node in tree.items():
            where, here = child(path, f"nodes/{name}"), (*inside, name)
            if not isinstance(node, dict):
                raise DataError(f"a NIR recording cannot hold {show(here)}: it is no mapping of observables")
            if is_subrecording(node):
                nodes[name] = self.recording(node, where, here)
                continue
            self.file.attributes[where] = {"__type__": "NIRNodeData"}
            observables = {key: self.observable(node[key], f"{where}/observables/{key}", (*here, key)) for key in node}
            nodes[name] = {"observables": observables}
        return {"nodes": nodes}

    def observable(self, item: Any, path: str, inside: Path) -> dict[str, Array]:
        if isinstance(item, Grid):
            if self.flatten and item.data.ndim > 3:
                item = replace(item, data=Flattened(item.data))
            attributes = {"__type__": "TimeGriddedData", "dt": item.dt}
        elif isinstance(item, Events | PaddedEvents):
            item = padded(item) if isinstance(item, Events) else item
            kind = "EventData" if item.value is None else "ValuedEventData"
            attributes = {"__type__": kind, "n_neurons": item.n_neurons, "t_max": item.t_max}
        else:
            raise DataError(f"a NIR recording cannot hold {show(inside)}: it is neither a grid nor events")
        self.file.attributes[path] = attributes | ({"t0": item.t0} if item.t0 else {})
        self.roles.update((child(path, name), (inside, item, name)) for name in item.columns)
        return dict(item.columns)


def _half_written(path: str, lacking: str) -> DataError:
    return DataError(f"the recording is half-written or damaged: {path} has no {lacking}")
