"""This module holds the stage `to-grid`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.document import Document, Path
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.model.padding import unpad
from nirflow.storage.model.time import Seconds, Steps, seconds_for
from nirflow.storage.views import read_grid
from nirflow.storage.views.bin_stats import count_binned_events, count_merged_cells
from nirflow.storage.views.infer_kind import kind_of
from nirflow.storage.views.kernels import check_rule, count_dtype
from nirflow.storage.views.resample_spikes import ResampledSpikes
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.stages.base import INTERNAL, Applied, LeafStage, StageContext


@dataclass(frozen=True, kw_only=True)
class ToGrid(LeafStage):
    """Turns events into a grid with steps of `dt`, or gives a grid another `dt`.

    Spikes are counted and a signal is averaged by time, unless `reduce` says otherwise. An event outside the
    recording is an error, unless `clip` leaves it out.
    """

    name = "to-grid"
    version = 2
    lossy = True
    dt: Seconds | None = None
    reduce: str | None = None
    clip: bool = False
    is_replay: bool = field(default=False, repr=False, compare=False, metadata=INTERNAL)

    def __post_init__(self) -> None:
        check_rule(self.reduce)
        if self.dt is not None:
            object.__setattr__(self, "dt", Steps(seconds_for("dt", self.dt)).dt)

    @classmethod
    def from_record(cls, options: dict[str, Any]) -> Self:
        """Make the stage for a replay, in which what a store was made with is not refused."""
        return cls(**options, is_replay=True)

    def takes(self, leaf: Any) -> bool:
        return isinstance(leaf, Events | PaddedEvents) or (isinstance(leaf, Grid) and self.dt is not None)

    def run(self, document: Document, context: StageContext, applied: Applied) -> Document:
        aimed: list[Any] = [leaf for path, leaf in document.leaves() if self.takes(leaf) and self.applies_to(path)]
        if not self.is_replay:
            with _as_fault_of_data():
                read_grid.refuse_unused_rule(aimed, self.reduce)
        return super().run(document, context, applied)

    def apply(self, leaf: Observable, path: Path, context: StageContext, figures: dict[str, Any]) -> Grid:
        if isinstance(leaf, PaddedEvents):
            leaf = unpad(leaf, context.engine)
        with _as_fault_of_data():
            array, steps = read_grid.as_grid(leaf, self.dt, self.reduce, self.clip, np.uint8)
        if isinstance(leaf, Grid) and array is leaf.data:
            return leaf
        context.findings += [finding(code, path, text) for code, text in read_grid.timing_warnings(leaf, steps).items()]
        kind = self._kind_after(leaf)
        if isinstance(leaf, Events):
            found = count_binned_events(leaf, steps.dt, self.clip, context.engine)
            figures.update(events=found.events, merged=found.merged, clipped=found.clipped)
            leaf = replace(leaf, bounds=found.bounds)
            array, _ = read_grid.as_grid(leaf, steps.dt, self.reduce, self.clip, count_dtype(found.most))
        elif isinstance(array, ResampledSpikes):
            figures["merged"] = count_merged_cells(array, context.engine, context.engine.largest_block)
        return Grid(array, steps.dt, steps.t0, kind)

    def _kind_after(self, leaf: Observable) -> ObservableKind | None:
        """Return the new kind. Counts are still spikes, though not only 0 and 1; the mean of spikes is a rate."""
        if (kind := kind_of(leaf)) == "unknown":
            return leaf.kind
        return "signal" if self.reduce == "mean" and read_grid.takes_rule(leaf, self.reduce) else kind


@contextmanager
def _as_fault_of_data() -> Iterator[None]:
    """Fail only this file, since an option that does not suit it may suit the others of a folder."""
    try:
        yield
    except UsageError as error:
        raise DataError(error.cause) from None
