"""The stage `to-grid`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nirflow.storage.array import Flattened
from nirflow.storage.document import Path
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.padding import unpadded
from nirflow.storage.timing import read_grid
from nirflow.storage.timing.binned import Binned
from nirflow.storage.timing.rebinned import Rebinned
from nirflow.storage.timing.reduce import check_rule, count_dtype
from nirflow.storage.timing.sparse import looks_like_spikes
from nirflow.storage.timing.steps import Seconds, Steps, seconds
from nirflow.storage.timing.survey import survey_events, survey_grid
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.stages.base import Context, LeafStage


@dataclass(frozen=True, kw_only=True)
class ToGrid(LeafStage):
    """Events to a grid with steps of `dt`, or a grid to another `dt`.

    Events that share a step are counted, and values are combined by `reduce`. An event outside the
    recording is an error, unless `clip` leaves it out.
    """

    name = "to-grid"
    lossy = True
    dt: Seconds | None = None
    reduce: str = "sum"
    clip: bool = False

    def __post_init__(self) -> None:
        check_rule(self.reduce)
        if self.dt is not None:
            object.__setattr__(self, "dt", Steps(seconds(self.dt)).dt)

    def takes(self, leaf: Any) -> bool:
        return isinstance(leaf, Events | PaddedEvents) or (isinstance(leaf, Grid) and self.dt is not None)

    def apply(self, leaf: Observable, path: Path, context: Context, figures: dict[str, Any]) -> Grid:
        if isinstance(leaf, PaddedEvents):
            leaf = unpadded(leaf, context.engine)
        try:
            array, steps = read_grid.as_grid(leaf, self.dt, self.reduce, self.clip, np.uint8)
        except UsageError as error:
            raise DataError(error.cause) from None
        if problem := read_grid.coarse(leaf, steps):
            context.findings.append(finding("coarse-time", path, problem))
        if isinstance(array, Rebinned):
            figures["merged"] = survey_grid(array, context.engine, context.engine.largest_block)
            if (
                figures["merged"]
                and self.reduce == "sum"
                and not looks_like_spikes(Flattened(array.data)[:4, :1024, :32])
            ):
                context.findings.append(finding("summed-signal", path, "the values that share a step are added up"))
        elif isinstance(array, Binned) and isinstance(leaf, Events):
            found = survey_events(array, context.engine)
            figures.update(events=found.events, merged=found.merged, clipped=found.clipped)
            array = Binned(
                replace(leaf, bounds=found.bounds), steps.dt, self.reduce, self.clip, count_dtype(found.most)
            )
        return leaf if isinstance(leaf, Grid) and array is leaf.data else Grid(array, steps.dt, steps.t0, leaf.kind)
