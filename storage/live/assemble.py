"""This module reads a journal's segments lazily as a recording."""

from typing import Any

from attrs import evolve

from nirflow.storage.arrays.base import Array
from nirflow.storage.arrays.concat import Mosaic, Tile
from nirflow.storage.errors import DamageError, DataError
from nirflow.storage.formats.open import open_location
from nirflow.storage.live.batches import Key
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document, Path
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.store.journal import Journal


def assemble(journal: Journal) -> list[Document]:
    """Return all that was flushed: no recording, one, or two if the last batch has fewer steps than the others."""
    tiles: dict[Key, list[Tile]] = {}
    state: dict[str, Any] = {}
    for place in journal.segments():
        try:
            segment = open_location(place, keep_lazy=True).document
        except DataError as error:
            remedy = "move this part and any later ones away, and what came before them can be recovered"
            raise DamageError(f"{error.cause}; {remedy}", place) from None
        if set(segment) != {"tiles", "state"}:
            raise DamageError("this is no part of a live recording", place)
        state = segment["state"]
        for key, own in segment["tiles"]:
            tiles.setdefault(key, []).extend(Tile(*tile) for tile in own)
    if not state.get("rows"):
        return []
    forms, rows, first, steps, full = (state[name] for name in ("forms", "rows", "first", "steps", "full"))
    if not full or steps == full:
        spans = [(0, rows, steps)]
    else:  # only grids are extended, so here every column has a row for each sample
        spans = [(0, dict.fromkeys(rows, first), full), (first, rows, steps)]
    return [evolve(_recording(forms, tiles, *span), left_out=list(state.get("left_out", ()))) for span in spans]


def _recording(
    forms: dict[Path, dict[str, Any]],
    tiles: dict[Key, list[Tile]],
    first: int,
    stops: dict[Key, int],
    steps: dict[Path, int],
) -> Document:
    def column(path: Path, name: str) -> Array:
        own = [tile._replace(row=tile.row - first) for tile in tiles[path, name]]
        grown = (stops[path, name] - first, *([steps[path]] if path in steps else []))
        return Mosaic(own, grown + own[0].values.shape[len(grown) :], own[0].values.block)

    document = Document("recording", {})
    for path, form in forms.items():
        fields: dict[str, Any] = form | {name: column(path, name) for name in form["columns"]}
        del fields["columns"]
        node = document.tree
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = (Grid if path in steps else Events)(**fields)
    if labels := {name: column(path, name) for path, name in stops if not path}:
        document.extras[SAMPLE_COLUMNS] = labels
    return document
