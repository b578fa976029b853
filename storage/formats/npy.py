"""One NumPy array (`.npy`): a grid of activity, or tonic's events."""

from nirflow.storage.document import Document
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.npy.header import MAGIC
from nirflow.storage.observables import Grid
from nirflow.storage.runner import Runner
from nirflow.storage.store.description import Placed
from nirflow.storage.writing import Draft, WriteOptions


class Npy(Format):
    """It keeps neither dt nor the axes, so it is written only to give back the array that a store was made from."""

    name = "npy"
    suffixes = (".npy",)
    kinds = ("recording",)

    def recognises(self, source: Source) -> bool:
        return not source.stat.is_folder and source.read(0, len(MAGIC)) == MAGIC

    def read(self, source: Source) -> Document:
        from nirflow.storage.npy.activity import read_lone
        from nirflow.storage.npy.archive import open_lone

        archive = open_lone(source)
        document = read_lone(archive.arrays[""], source.hints, self.name)
        document.left_out += archive.left_out
        return document

    def draft(self, document: Document, options: WriteOptions, runner: Runner) -> Draft:
        from nirflow.storage.npy.axes import as_saved
        from nirflow.storage.npy.write import NpyDraft

        if options.compression not in (None, "none"):
            raise UsageError("an .npy file cannot be compressed; an .npz file can")
        axes = document.provenance.get("hints", {}).get("axes")
        leaves = list(document.leaves())
        path, grid = leaves[0] if len(leaves) == 1 else ((), None)
        if document.origin != self.name or not axes or not isinstance(grid, Grid):
            raise DataError(
                "an .npy file keeps no dt, names or events, so only a store made straight from a grid in one "
                "goes back to it; write an .npz file"
            )
        if document.provenance.get("stages") or any(found.code == "assumed" for found in document.findings):
            raise DataError("the values were changed on their way from the .npy file; write an .npz file")
        if (array := as_saved(grid.data, axes)) is None:
            raise DataError(f"the shape {grid.data.shape} no longer fits the axes {','.join(axes)}; write an .npz file")
        return NpyDraft([Placed("", path, array)], options.largest_block)
