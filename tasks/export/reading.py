"""A folder of parts, read as the one dataset that it is."""

from collections.abc import Sequence

from nirflow.storage.document import Document
from nirflow.storage.errors import DataError
from nirflow.storage.padding import all_unpadded
from nirflow.storage.runner import Inline
from nirflow.tasks.export.joining import joined, misfit, widest
from nirflow.tasks.export.pieces import Piece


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
