"""What a recording holds for each node: a grid of time steps, or a list of events."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.array import Array
from nirflow.storage.errors import DataError
from nirflow.storage.regions import Shape


@dataclass(frozen=True, eq=False)
class Grid:
    """`data` is (sample, time, neuron...). Step k covers [t0 + k·dt, t0 + (k+1)·dt) seconds."""

    data: Array
    dt: float
    t0: float = 0.0

    def __post_init__(self) -> None:
        if len(self.data.shape) < 3:
            raise DataError(f"a grid has the axes (sample, time, neuron), found the shape {self.data.shape}")

    @property
    def columns(self) -> dict[str, Array]:
        return {"data": self.data}

    @property
    def n_samples(self) -> int:
        return self.data.shape[0]

    @property
    def n_steps(self) -> int:
        return self.data.shape[1]

    @property
    def neuron_shape(self) -> Shape:
        return self.data.shape[2:]

    @property
    def n_neurons(self) -> int:
        return math.prod(self.neuron_shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class EventList:
    """What the two layouts of events share. Times and `t_max` are in seconds."""

    idx: Array
    time: Array
    value: Array | None = None
    n_neurons: int
    t_max: float

    def __post_init__(self) -> None:
        shapes = {name: column.shape for name, column in self.per_event.items()}
        if len(set(shapes.values())) > 1:
            raise DataError(f"the columns of events must have one shape, found {shapes}")

    @property
    def per_event(self) -> dict[str, Array]:
        return {"idx": self.idx, "time": self.time} | ({} if self.value is None else {"value": self.value})

    @property
    def no_event(self) -> Any:
        """The index that marks padding: -1, or what an unsigned type makes of it."""
        return np.array(-1).astype(self.idx.dtype)[()]


@dataclass(frozen=True, eq=False, kw_only=True)
class PaddedEvents(EventList):
    """Events as NIR keeps them: a row per sample, filled up with the index -1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.idx.shape) != 2:
            raise DataError(f"padded events have the axes (sample, event), found the shape {self.idx.shape}")

    @property
    def columns(self) -> dict[str, Array]:
        return self.per_event

    @property
    def n_samples(self) -> int:
        return self.idx.shape[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Events(EventList):
    """Flat columns, in which sample s is `offsets[s]:offsets[s + 1]`.

    `width` and `fills` say how the rows were padded, if they were. Padding that stood before a row's
    last event, or differed from `fills`, is still in the columns, with the index -1.
    """

    offsets: Array
    width: int | None = None
    fills: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.idx.shape) != 1 or len(self.offsets.shape) != 1 or not self.offsets.shape[0]:
            raise DataError(f"events are flat, found idx {self.idx.shape} and offsets {self.offsets.shape}")

    @property
    def columns(self) -> dict[str, Array]:
        return self.per_event | {"offsets": self.offsets}

    @property
    def n_samples(self) -> int:
        return self.offsets.shape[0] - 1

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """`offsets`, read and checked."""
        starts = self.offsets.read().astype(np.int64)
        if starts[0] != 0 or starts[-1] != self.idx.size or (np.diff(starts) < 0).any():
            raise DataError(f"offsets must rise from 0 to the number of events, {self.idx.size}")
        return starts

    @cached_property
    def longest(self) -> int:
        """The most events that a sample has."""
        return int(np.diff(self.starts).max(initial=0))


Observable = Grid | Events | PaddedEvents
