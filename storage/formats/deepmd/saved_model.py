"""`.savedmodel`: TensorFlow's folder. It has programs but no model, so a receipt in it says what it was made from."""

import hashlib
import json

from nirflow.storage.arrays.base import Array
from nirflow.storage.files.location import Location, locate
from nirflow.storage.formats.deepmd.model import digest, distance
from nirflow.storage.formats.deepmd.orbax import put
from nirflow.storage.formats.deepmd.rebuild import save_model
from nirflow.storage.formats.folder_base import SAVED_MODEL, FolderDraft, content
from nirflow.storage.model.deepmd_tree import SCRIPT, Model
from nirflow.storage.model.document import Document, leaves
from nirflow.storage.model.findings import Finding
from nirflow.storage.writing import OutputArray, WriteOptions, Writing

_RECEIPT = "assets.extra/nirflow.json"  # the folder that TensorFlow leaves to other programs


def holds(folder: Location, tree: Model) -> bool:
    found = (folder / _RECEIPT).read_if_there()
    return found is not None and found == _receipt(folder, tree)


def _receipt(folder: Location, tree: Model) -> bytes:
    names = sorted(content(folder).keys() - {_RECEIPT})
    files = {name: hashlib.sha256(folder.volume.read((folder / name).path)).hexdigest() for name in names}
    made_from = hashlib.sha256(ascii((digest(tree), tree[SCRIPT], distance(tree))).encode()).hexdigest()
    return json.dumps({"version": 1, "model": made_from, "files": files}).encode()


class SavedModelDraft(FolderDraft):
    marker = SAVED_MODEL

    def __init__(self, document: Document, options: WriteOptions) -> None:
        self.tree = document.tree
        arrays = ((path, array) for path, array in leaves(self.tree) if isinstance(array, Array) and array.size)
        self.pieces = [OutputArray.of(path, array, options.largest_block) for path, array in arrays]

    def write(self, path: str, writing: Writing) -> None:
        findings: list[Finding] = []
        for block in writing.blocks(self.pieces):
            with block.loaded() as (_, found):
                findings += found
            writing.advance(block.nbytes, False)
        save_model(self.tree, path)
        put(path, _RECEIPT, _receipt(locate(path), self.tree))
        writing.approve(findings)
