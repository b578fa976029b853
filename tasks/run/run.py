"""This module holds what all items of a run share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from nirflow.storage.arrays.base import ByteBudget
from nirflow.storage.files.location import Location
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.destination import Destination
from nirflow.tasks.run.options import Options
from nirflow.tasks.run.progress import Meter, Progress
from nirflow.tasks.stages.base import StageContext


@dataclass(frozen=True)
class Run:
    """Every step gets this beside its batch."""

    options: Options
    engine: Engine
    meter: Meter
    destination: Destination | None = None
    """Results go here. It is None in a run that writes none, or does not know yet where."""

    @classmethod
    def start(
        cls, options: Options, places: Iterable[object], progress: Progress | None = None, reserved: int = 0
    ) -> Self:
        """Make a run that reads or writes at `places`, in a process that holds `reserved` bytes besides."""
        remote = any(isinstance(place, Location) and place.volume.remote for place in places)
        engine = Engine(options.memory, options.workers, remote, reserved, options.scheduler)
        return cls(options, engine, Meter(progress or Progress()))

    @property
    def progress(self) -> Progress:
        return self.meter.progress

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=replace(self.options, **changes))

    def stage_context(self, share: int = 1, thorough: bool = False) -> StageContext:
        """Make a context in which stages may keep one `share` of a block between their passes."""
        return StageContext(self.engine, ByteBudget(self.engine.largest_block // share), thorough)

    def for_other_process(self, taken: dict[str, str] | None = None) -> Self:
        """Return the run without what must stay here. `taken` is what that process needs of `Destination.taken`."""
        destination = self.destination and replace(self.destination, taken=taken or {})
        return replace(self, meter=Meter(Progress()), destination=destination)
