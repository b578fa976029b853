"""This module reads a store's document from its manifest."""

from dataclasses import dataclass
from typing import get_args

from nirflow.storage.model.document import Document, Kind
from nirflow.storage.model.provenance import Provenance
from nirflow.storage.store.manifest import Manifest, trusting_manifest
from nirflow.storage.store.stored_array import Objects, StoredArray
from nirflow.storage.store.tree_json import restore


@dataclass(frozen=True)
class Store:
    objects: Objects
    root: bytes
    manifest: Manifest

    def document(self, plain: bool = False) -> Document:
        """Return the store's document. With `plain`, zarr-python reads its values."""
        array_class = StoredArray
        if plain:
            from nirflow.storage.store.zarr_python_read import ZarrPythonArray

            array_class = ZarrPythonArray
        arrays = [array_class(self.objects, entry) for entry in self.manifest.entries]
        body = self.manifest.document
        with trusting_manifest():
            tree, extras = restore(body["tree"], arrays), restore(body["extras"], arrays)
            if body["kind"] not in get_args(Kind) or not isinstance(tree, dict) or not isinstance(extras, dict):
                raise ValueError("it describes no document")
            return Document(body["kind"], tree, extras, body["origin"], Provenance.from_json(self.manifest.provenance))
