"""This module reads any other HDF5 file: its groups and datasets as a tree, and its attributes beside that."""

from attrs import evolve

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.hdf5 import extras
from nirflow.storage.formats.hdf5.layout import Hdf5Contents
from nirflow.storage.formats.hdf5.omitted import list_unsupported
from nirflow.storage.formats.hdf5.read import read_text, read_tree
from nirflow.storage.model.document import Document, leaves, show_path
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions


class Hdf5Tree(Format):
    name = "tree.h5"
    suffixes = (".tree.h5",)
    kinds = ("tensors",)
    is_last_resort = True

    def recognises(self, source: Source) -> bool:
        return read_tree(source) is not None

    def read(self, source: Source) -> Document:
        file = read_tree(source)
        assert file is not None
        _refuse_unfinished_nir(file)
        rest = extras.collect_extras(file, Hdf5Contents(file.root))
        return Document("tensors", file.root, rest, self.name, left_out=list_unsupported(file))

    def adapt(self, document: Document) -> Document:
        """Move further members into the tree, since this format takes every member of a file."""
        if "members" in document.extras:
            document = extras.fit_extras(document, Hdf5Contents(document.tree))
            tree = extras.restore_extras(Hdf5Contents(document.tree), document.extras).root
            rest = {key: part for key, part in document.extras.items() if key != "members"}
            document = evolve(document, tree=tree, extras=rest)
        return extras.fit_extras(document, Hdf5Contents(document.tree))

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.hdf5.write import Hdf5Draft

        roles = {f"/{show_path(path)}": (path, None, "") for path, _ in leaves(document.tree)}
        return Hdf5Draft(extras.restore_extras(Hdf5Contents(document.tree), document.extras), roles, options)


def _refuse_unfinished_nir(file: Hdf5Contents) -> None:
    """Refuse what a NIR writer leaves when it is stopped early, or what damage makes of its file."""
    root, is_bare = file.root, not file.attributes and not file.unreadable
    if is_bare and not root:
        raise DataError("the HDF5 file is empty or half-written: it holds nothing")
    has_one_member = is_bare and len(root) == 1
    groups = [item for item in root.values() if isinstance(item, dict)]
    is_graph = any(read_text(group.get("type")) == "NIRGraph" for group in groups)
    if read_text(root.get("version")) and (is_graph or has_one_member):
        raise DataError("the graph is half-written or damaged: the file has a version, but no group /node")
    nodes = root.get("nodes")
    observed = isinstance(nodes, dict) and any(isinstance(n, dict) and "observables" in n for n in nodes.values())
    types = {read_text(named.get("__type__")) for path, named in file.attributes.items() if path.startswith("/nodes/")}
    has_only_empty_nodes = has_one_member and isinstance(nodes, dict) and not nodes
    if observed or types & {"NIRNodeData", "NIRGraphData"} or has_only_empty_nodes:
        raise DataError(
            "the recording is half-written or damaged: it has /nodes, but its root has no __type__ NIRGraphData"
        )
