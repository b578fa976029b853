"""The stage `to-events`."""

from dataclasses import dataclass
from typing import Any

from nirflow.storage.document import Path
from nirflow.storage.errors import DataError
from nirflow.storage.observables import Events, Grid
from nirflow.storage.timing.sparse import gives_back, to_events
from nirflow.tasks.stages.base import Context, LeafStage


@dataclass(frozen=True, kw_only=True)
class ToEvents(LeafStage):
    """Grids to events, at the start of each step. `counts` says whether cells are counts or values."""

    name = "to-events"
    lossy = False
    counts: bool | None = None

    def takes(self, leaf: Any) -> bool:
        return isinstance(leaf, Grid)

    def apply(self, leaf: Grid, path: Path, context: Context, figures: dict[str, Any]) -> Events:
        events = to_events(leaf, self.counts, context.engine, context.engine.largest_block, context.room)
        figures["events"] = events.idx.size
        if context.thorough and not gives_back(events, leaf, context.engine, context.engine.largest_block):
            raise DataError("the events do not give the grid back")
        return events
