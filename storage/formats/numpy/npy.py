"""This module reads and writes one NumPy array (`.npy`), which is a grid of activity or tonic's events."""

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.numpy.header import MAGIC
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions


class Npy(Format):
    """It keeps neither dt nor the axes, so it is written only to give back the array that a store was made from."""

    name = "npy"
    suffixes = (".npy",)
    kinds = ("recording",)
    needs_hints = True

    def recognises(self, source: Source) -> bool:
        return not source.stat.is_folder and source.read(0, len(MAGIC)) == MAGIC

    def read(self, source: Source) -> Document:
        from nirflow.storage.formats.numpy.archive import open_lone
        from nirflow.storage.formats.numpy.single_array import read_lone

        return read_lone(open_lone(source), source, self.name)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.numpy.restore import restore_lone
        from nirflow.storage.formats.numpy.write import NpyDraft

        if options.compression not in (None, "none"):
            raise UsageError("an .npy file cannot be compressed; an .npz file can")
        if document.origin != self.name:
            raise DataError(
                "an .npy file keeps no dt or names, so only a store made from one goes back to it; write an .npz file"
            )
        return NpyDraft([restore_lone(document)], options.largest_block)
