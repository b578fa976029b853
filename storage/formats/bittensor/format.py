"""This module is the format of Bittensor's JSON, `{"buffer", "dtype", "shape"}`, alone or in a mapping by name."""

import re

from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.tensors import sets
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions

_OPENING = re.compile(
    rb"""\s*\{\s* (?:"(?:[^"\\]|\\.)*"\s*:\s*\{\s*)?
    (?:"(?:dtype|shape)"\s*:\s*(?:"[^"]*"|\[[^]]*\])\s*,\s*)*
    "buffer"\s*:\s*"(?P<msgpack>..QCbm)?""",
    re.VERBOSE,
)


class Bittensor(Format):
    """A tensor on its own is named "tensor".

    `extras["bittensor"]` lists under "torch" the names whose dtype is spelled that way, and under "scalars" those
    packed as NumPy scalars. "mapping" marks a mapping whose only name is "tensor".
    """

    name = "bittensor"
    suffixes = (".json",)
    kinds = sets.KINDS

    def recognises(self, source: Source) -> bool:
        head = b"" if source.stat.is_folder else source.read(0, 4096)
        opening = _OPENING.match(head)
        return opening is not None and bool(opening["msgpack"] or (b'"dtype"' in head and b'"shape"' in head))

    def read(self, source: Source) -> Document:
        from nirflow.storage.formats.bittensor import files

        return files.read(source)

    def adapt(self, document: Document) -> Document:
        from nirflow.storage.formats.bittensor import files

        return files.adapt(document)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.bittensor import files

        return files.draft(document, options)
