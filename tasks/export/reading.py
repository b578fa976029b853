"""A folder of parts, read as the one dataset that it is."""

from collections.abc import Sequence

from nirflow.storage.document import Document
from nirflow.storage.encoded import Base, with_bases
from nirflow.storage.errors import DataError
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.hints import Hints
from nirflow.storage.padding import all_unpadded
from nirflow.storage.runner import Inline
from nirflow.tasks.export.joining import joined, misfit, widest
from nirflow.tasks.export.pieces import Piece
from nirflow.tasks.parts import listed


def open_parts(folder: Location, bases: list[Base], hints: Hints) -> Document | None:
    """Gives None if the folder is no export's."""

    def read(name: str) -> tuple[str, Document]:
        return str(folder / name), with_bases(base.read(*base.find(folder / name, None, hints)), bases)

    names = listed(folder)
    return as_one(folder.volume.each(read, list(names))) if names else None


def as_one(parts: Sequence[tuple[str, Document]]) -> Document:
    """`parts` are in order, each with its name."""
    pieces: list[Piece] = []
    for name, part in parts:
        if part.kind != "recording":
            raise DataError(f"an export's parts are recordings, but this is of kind {part.kind}", name)
        pieces.append(Piece(name, None, all_unpadded(part, Inline()), stored=0, is_whole=True))
        if reason := misfit(pieces[-1], pieces[0]):
            raise DataError(reason, name)
    return joined(pieces, widest(pieces))
