"""This module holds the stage `to-events`."""

from dataclasses import dataclass, field
from typing import Any, Self

from nirflow.storage.errors import DataError
from nirflow.storage.model.document import Path
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.views.grid_to_events import reproduces_grid, to_events
from nirflow.storage.views.infer_kind import UnknownKindError
from nirflow.tasks.stages.base import INTERNAL, LeafStage, StageContext


@dataclass(frozen=True, kw_only=True)
class ToEvents(LeafStage):
    """Turns grids into events, at the start of each step. `counts` says whether cells are counts or values."""

    name = "to-events"
    version = 2
    lossy = False
    counts: bool | None = None
    is_replay: bool = field(default=False, repr=False, compare=False, metadata=INTERNAL)

    @classmethod
    def from_record(cls, options: dict[str, Any]) -> Self:
        return cls(**options, is_replay=True)

    def takes(self, leaf: Any) -> bool:
        return isinstance(leaf, Grid)

    def apply(self, leaf: Grid, path: Path, context: StageContext, figures: dict[str, Any]) -> Events:
        engine = context.engine
        try:
            events = to_events(leaf, self.counts, engine, engine.largest_block, context.room)
        except UnknownKindError:
            # Version 1 took the cells for counts unasked, so that is what its stores of such grids hold.
            if not (self.is_replay or self._is_aimed_at_spikes()):
                raise
            events = to_events(leaf, True, engine, engine.largest_block, context.room)
        figures["events"] = events.idx.size
        if context.thorough and not reproduces_grid(events, leaf, engine, engine.largest_block):
            raise DataError("the events do not give the grid back")
        return events

    def _is_aimed_at_spikes(self) -> bool:
        """Tell whether the user has called them spikes, as with `on=*/spikes`."""
        return all(kind_by_name(pattern.rpartition("/")[2]) == "spikes" for pattern in (self.on or "*").split("+"))
