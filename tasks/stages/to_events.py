"""The stage `to-events`."""

from dataclasses import dataclass
from typing import Any

from nirflow.storage.observables import Events, Grid
from nirflow.storage.timing.sparse import to_events
from nirflow.tasks.stages.base import Context, Stage, flag


@dataclass(frozen=True, kw_only=True)
class ToEvents(Stage):
    """Grids to events, at the start of each step. `counts` says whether cells are counts or values."""

    name = "to-events"
    lossy = False
    counts: bool | None = None

    def __post_init__(self) -> None:
        if self.counts is not None:
            object.__setattr__(self, "counts", flag(self.counts, "counts"))

    def takes(self, leaf: Any) -> bool:
        return isinstance(leaf, Grid)

    def apply(self, leaf: Grid, context: Context) -> Events:
        events = to_events(leaf, self.counts, context.runner, context.largest)
        context.counts["events"] = events.idx.size
        return events
