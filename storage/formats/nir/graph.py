"""A NIR graph (`.nir`) is an HDF5 file with the root node in /node, a group per node and a dataset per field."""

from typing import Any

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.hdf5 import extras
from nirflow.storage.formats.hdf5.layout import Hdf5Contents
from nirflow.storage.formats.hdf5.omitted import list_unsupported
from nirflow.storage.formats.hdf5.read import read_tree
from nirflow.storage.model.document import Document, leaves, show_path
from nirflow.storage.model.nir_nodes import with_array_parameters
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions


class NirGraph(Format):
    name = "nir"
    suffixes = (".nir",)
    kinds = ("graph",)

    def recognises(self, source: Source) -> bool:
        tree = read_tree(source)
        if tree is None or not isinstance(node := tree.root.get("node"), dict):
            return False
        return "version" in tree.root or not node or not node.keys().isdisjoint(("type", "nodes", "edges"))

    def read(self, source: Source) -> Document:
        tree = read_tree(source)
        assert tree is not None
        rest = extras.collect_extras(tree, Hdf5Contents({"node": tree.root["node"]}))
        if "type" not in tree.root["node"]:
            raise DataError("the graph is half-written: its root node has no type, which NIR writes last")
        return Document("graph", _read_node(tree.root["node"]), rest, self.name, left_out=list_unsupported(tree))

    def adapt(self, document: Document) -> Document:
        return extras.fit_extras(document, Hdf5Contents({"node": document.tree}))

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.hdf5.write import Hdf5Draft

        roles = {f"/node/{show_path(path)}": (path, None, "") for path, _ in leaves(document.tree)}
        return Hdf5Draft(extras.restore_extras(Hdf5Contents({"node": document.tree}), document.extras), roles, options)


def _read_node(group: dict[str, Any]) -> dict[str, Any]:
    node = with_array_parameters(group)
    if isinstance(children := node.get("nodes"), dict):
        node["nodes"] = {name: _read_node(item) if isinstance(item, dict) else item for name, item in children.items()}
    return node
