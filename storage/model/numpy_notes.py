"""This module names what a recording keeps in its extras of the NumPy file that it was read from.

`extras["numpy"]` has content for which a recording has no place: by member, an array, or the further fields of events.
`extras["order"]["numpy"]` has only layout: by member, a note of where its values are now and how they were saved.
"""

from typing import Any

from attrs import evolve

from nirflow.storage.model.document import ORDER, Document

KEY = "numpy"
NODE = "neurons"
"""This node stands in where a file names none."""

Note = dict[str, Any]
"""Its "form" is grid, events, array or times. Its "path" leads to the values, unless it has them itself as "saved"."""


def notes_of(document: Document) -> dict[str, Note] | None:
    notes: dict[str, Note] | None = document.extras.get(ORDER, {}).get(KEY)
    return notes


def without_numpy_notes(document: Document) -> Document:
    """Return the document for a target that never goes back to the NumPy file."""
    if notes_of(document) is None:
        return document
    extras = dict(document.extras)
    if rest := {key: item for key, item in extras.pop(ORDER).items() if key != KEY}:
        extras[ORDER] = rest
    return evolve(document, extras=extras)
