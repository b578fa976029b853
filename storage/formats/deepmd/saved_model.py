"""This module writes `.savedmodel`, TensorFlow's folder. It has no model, so a receipt says what it was made from."""

import hashlib
import json

from nirflow.storage.files.location import Location, locate
from nirflow.storage.formats.deepmd.model import arrays_in, digest, neighbour_distance
from nirflow.storage.formats.deepmd.orbax import write_file
from nirflow.storage.formats.deepmd.rebuild import save_model
from nirflow.storage.formats.folder_base import SAVED_MODEL, ModelFolderDraft, file_sizes
from nirflow.storage.model.deepmd_tree import SCRIPT, Model
from nirflow.storage.model.document import Document
from nirflow.storage.model.findings import Finding
from nirflow.storage.writing import OutputArray, WriteOptions, Writing

_RECEIPT = "assets.extra/nirflow.json"  # the folder that TensorFlow leaves to other programs


def was_made_from(folder: Location, tree: Model) -> bool:
    found = (folder / _RECEIPT).read_if_there()
    return found is not None and found == _receipt(folder, tree)


def _receipt(folder: Location, tree: Model) -> bytes:
    names = sorted(file_sizes(folder).keys() - {_RECEIPT})
    files = {name: hashlib.sha256(folder.volume.read((folder / name).path)).hexdigest() for name in names}
    made_from = hashlib.sha256(ascii((digest(tree), tree[SCRIPT], neighbour_distance(tree))).encode()).hexdigest()
    return json.dumps({"version": 1, "model": made_from, "files": files}).encode()


class SavedModelDraft(ModelFolderDraft):
    marker = SAVED_MODEL

    def __init__(self, document: Document, options: WriteOptions) -> None:
        self.tree = document.tree
        largest = options.largest_block
        self.outputs = [OutputArray.of(path, array, largest) for path, array in arrays_in(self.tree) if array.size]

    def write(self, path: str, writing: Writing) -> None:
        findings: list[Finding] = []
        for block in writing.blocks(self.outputs):
            with block.loaded() as (_, found):
                findings += found
            writing.advance(block.nbytes, False)
        save_model(self.tree, path)
        write_file(path, _RECEIPT, _receipt(locate(path), self.tree))
        writing.approve(findings)
