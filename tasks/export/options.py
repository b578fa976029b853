"""This module defines the options that only an export takes. In a job they stand under `export`."""

from dataclasses import dataclass
from typing import Any

from nirflow.storage.errors import UsageError
from nirflow.storage.options import Texts, as_tuple, option, option_group
from nirflow.tasks.execution.units import parse_size


def _joined(given: Any) -> Any:
    """Join a list as the stage `select` takes it, whose own options are set apart by commas."""
    return given.replace(",", "+") if isinstance(given, str) else given


@option_group
@dataclass(frozen=True)
class ExportOptions:
    """These say what to take from each source, and how large a part may be."""

    nodes: Any = option(None, "Such as lif1,lif2 or 'lif*'.", "NAMES", type=Texts, parse=_joined)
    observables: Any = option(None, "Such as spikes.", "NAMES", type=Texts, parse=_joined)
    samples: Any = option(None, "Of each source, such as 0:64.", "NUMBERS", type=Texts, parse=_joined)
    time: Any = option(None, "Such as 0s:250ms.", "WINDOW")
    where: tuple[str, ...] = option((), "Such as chip=a+b or label!=0.", "CONDITION", repeatable=True, parse=as_tuple)
    part_size: int | None = option(
        None, "Write a folder of parts with at most this much of values each.", "SIZE", parse=parse_size
    )
    part_samples: int | None = option(None, "Write a folder of parts with at most N samples each.", "N", type=int)

    def __post_init__(self) -> None:
        if any(limit is not None and limit < 1 for limit in (self.part_size, self.part_samples)):
            raise UsageError("a part must have room for something")

    @property
    def in_parts(self) -> bool:
        return bool(self.part_size or self.part_samples)
