"""This module defines what a recording holds for each node: a grid of time steps, or a list of events."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, InitVar, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast, get_args

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Array, LikeNumPy, Values, as_array, is_numeric
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.time import Seconds, seconds_for
from nirflow.storage.options import spelled_errors

if TYPE_CHECKING:
    from nirflow.storage.views.read_events import Spikes

Pick = int | slice | Sequence[int] | NDArray[Any] | None
"""A Pick chooses samples or neurons by a number, a slice, a list or a mask. None chooses all."""
Window = tuple[Seconds | None, Seconds | None] | None
"""A Window is a start and a stop in time, either of which may be open."""

DERIVED = {"derived": True}
"""This marks a field that only saves reading, and is no part of the content."""

GRID_OPTIONS = ("dt", "time", "neurons", "reduce", "clip")


def refuse_unknown(keywords: Iterable[str], known: Sequence[str]) -> None:
    for name in keywords:
        if name not in known:
            raise UsageError(f"there is no option {name!r} here; the options are {', '.join(known)}")


class _ObservableBase(ABC):
    """Every stored form is read in the same way. docs/python.md has the details.

    `samples` and `neurons` are a number, a slice, a list or a mask; neurons are counted flat. `time` is a
    pair of start and stop. Times are seconds, or text such as "250ms".
    """

    kind: ObservableKind | None
    _value_field: ClassVar[str]

    @property
    @abstractmethod
    def columns(self) -> dict[str, Array]:
        """Return its arrays, by the name of their field."""

    @property
    def value_array(self) -> Array | None:
        """Return the array that holds its values, as against its indices and times. Bare events have none."""
        return cast("Array | None", getattr(self, self._value_field))

    def with_value_array(self, values: Array) -> Self:
        return cast(Self, replace(cast(Any, self), **{self._value_field: values}))

    def __post_init__(self) -> None:
        for name, given in self.columns.items():
            empty = name == "idx" and isinstance(given, list) and not np.size(given)  # which NumPy takes for floats
            column = as_array(np.array(given, int) if empty else given, name)
            object.__setattr__(self, name, column)
            if not is_numeric(column.dtype):
                raise DataError(f"{name} must hold numbers, found {column.dtype}")
        if self.kind not in (None, *get_args(ObservableKind)):
            raise UsageError(f"an observable's kind is spikes or signal, found {self.kind!r}")
        for name in ("dt", "t0", "t_max", "time_unit"):
            time: Any = getattr(self, name, None)
            if time is not None or (name == "dt" and isinstance(self, Grid)):
                parsed = seconds_for(name, time)
                object.__setattr__(self, name, parsed if isinstance(time, str) else time)

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Keep what a pass over its values has found, so that no second pass is needed."""
        return {}

    @spelled_errors()
    def grid(
        self,
        dt: Seconds | None = None,
        samples: Pick = None,
        time: Window = None,
        neurons: Pick = None,
        *,
        reduce: str | None = None,
        clip: bool = False,
        **unknown: Any,
    ) -> Values:
        """Return a (sample, time, neuron...) array of the steps that the window touches.

        Spikes are counted and a signal is averaged by time, unless `reduce` says sum, mean, max or min.
        An event outside the recording is an error, unless `clip` leaves it out.
        """
        from nirflow.storage.views import read_grid

        refuse_unknown(unknown, (*GRID_OPTIONS, "samples"))
        read_grid.refuse_unused_rule([cast("Observable", self)], reduce)
        return read_grid.grid(cast("Observable", self), dt, samples, time, neurons, reduce, clip)

    @spelled_errors()
    def to_dask(
        self,
        dt: Seconds | None = None,
        samples: Pick = None,
        time: Window = None,
        neurons: Pick = None,
        *,
        reduce: str | None = None,
        clip: bool = False,
        **unknown: Any,
    ) -> Any:
        """Return what `grid` does, as a lazy Dask array."""
        from nirflow.storage.views import read_grid

        refuse_unknown(unknown, (*GRID_OPTIONS, "samples"))
        read_grid.refuse_unused_rule([cast("Observable", self)], reduce)
        return read_grid.to_dask(cast("Observable", self), dt, samples, time, neurons, reduce, clip)

    @spelled_errors()
    def events(
        self,
        samples: Pick = None,
        time: Window = None,
        neurons: Pick = None,
        *,
        unit: Seconds = "s",
        counts: bool | None = None,
        **unknown: Any,
    ) -> "Spikes":
        """Return the events from start up to stop, as they are stored, with their times in `unit`.

        A grid's cell is an event at the start of its step. Whole numbers of spikes are `counts` and all others are
        values, unless said otherwise.
        """
        from nirflow.storage.views import read_events

        refuse_unknown(unknown, ("samples", "time", "neurons", "unit", "counts"))
        return read_events.events(cast("Observable", self), samples, time, neurons, unit, counts)


@dataclass(frozen=True, eq=False)
class Grid(_ObservableBase, LikeNumPy):
    """A Grid is a lazy (sample, time, neuron...) array. Step k covers [t0 + k·dt, t0 + (k+1)·dt) seconds."""

    _value_field = "data"

    data: Array
    dt: float
    t0: float = 0.0
    kind: ObservableKind | None = None
    """If nothing says, its name does once it is in a document."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.data.shape) < 3:
            raise DataError(f"a grid has the axes (sample, time, neuron), found the shape {self.data.shape}")

    @property
    def columns(self) -> dict[str, Array]:
        return {"data": self.data}

    @property
    def _array(self) -> Array:
        return self.data

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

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
class EventList(_ObservableBase):
    """This is what the two layouts of events share. The recording lasts from `t0` to `t_max` seconds."""

    _value_field = "value"

    idx: Array
    time: Array
    value: Array | None = None
    n_neurons: int
    t_max: float
    t0: float = 0.0
    kind: ObservableKind | None = None
    """If nothing says, its name does once it is in a document. Otherwise events are spikes."""
    neuron_shape: Shape = ()
    """`idx` counts the row-major positions of this shape. It is (n_neurons,) unless it is given with several axes."""
    dt: float | None = None
    """This is the step of their clock, or of the grid that they were made from."""

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = tuple(map(int, self.neuron_shape))
        if len(shape) > 1 and math.prod(shape) != self.n_neurons:
            raise DataError(f"neurons of the shape {shape} are {math.prod(shape)}, but n_neurons is {self.n_neurons}")
        count = int(self.n_neurons) if math.isfinite(self.n_neurons) else 0  # validation reports what is no count
        object.__setattr__(self, "neuron_shape", shape if len(shape) > 1 else (count,))
        shapes = {name: column.shape for name, column in self.per_event.items()}
        if len(set(shapes.values())) > 1:
            raise DataError(f"the columns of events must have one shape, found {shapes}")

    @property
    def per_event(self) -> dict[str, Array]:
        return {"idx": self.idx, "time": self.time} | ({} if self.value is None else {"value": self.value})

    @property
    def min_read_bytes(self) -> int:
        return max(column.min_read_bytes for column in self.per_event.values())

    @property
    def are_cells(self) -> bool:
        """Tell whether they stand for a grid with steps of `dt`, whose other cells are 0, as NIR's rows do."""
        return bool(self.dt)

    @property
    def no_event(self) -> Any:
        """Return the index that marks padding: -1, or what an unsigned type makes of it, unless that is a neuron's."""
        wrapped = np.array(-1).astype(self.idx.dtype)[()]
        return -1 if self.idx.dtype.kind == "u" and wrapped < self.n_neurons else wrapped


@dataclass(frozen=True, eq=False, kw_only=True)
class PaddedEvents(EventList):
    """These are events as NIR keeps them: a row per sample, filled up with the index -1."""

    time_unit: ClassVar[None] = None
    """NIR's times are seconds, never ticks."""
    grid_dtype: ClassVar[None] = None
    are_rows: ClassVar[bool] = True
    holds: bool = False
    """If true, the values are readings of a signal that hold on. Otherwise it is 0 between them, as in NIR."""
    lengths: NDArray[np.int64] | None = field(default=None, repr=False, metadata=DERIVED)
    """If known, this says where each row's trailing padding of -1 and infinity starts."""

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
    """These events lie in flat columns, in which sample s is `offsets[s]:offsets[s + 1]`.

    `width` and `fills` say how the rows were padded, if they were. Padding that stood before a row's
    last event, or differed from `fills`, is still in the columns, with the index -1.
    """

    offsets: Array
    width: int | None = None
    fills: dict[str, Any] | None = None
    time_unit: float | None = None
    """This is the length of one tick in seconds, if `time` counts ticks."""
    grid_dtype: str | None = None
    """This is the dtype of the grid that they were made from, if they were."""
    grid_neurons: InitVar[Shape | None] = None
    """Stores and journals keep `neuron_shape` under this name."""
    bounds: tuple[int, NDArray[np.float64]] | None = field(default=None, repr=False, metadata=DERIVED)
    """This has a number of events, and the least and greatest time of each run of so many, so a window reads few."""

    def __post_init__(self, grid_neurons: Shape | None) -> None:
        if grid_neurons:
            object.__setattr__(self, "neuron_shape", grid_neurons)
        super().__post_init__()
        if self.time_unit is not None and (self.time.dtype.kind not in "iu" or not 0 < self.time_unit < math.inf):
            raise DataError(f"ticks are integers of a positive length, found {self.time.dtype} of {self.time_unit} s")
        if len(self.idx.shape) != 1 or len(self.offsets.shape) != 1 or not self.offsets.shape[0]:
            raise DataError(f"events are flat, found idx {self.idx.shape} and offsets {self.offsets.shape}")

    @property
    def columns(self) -> dict[str, Array]:
        return self.per_event | {"offsets": self.offsets}

    @property
    def n_samples(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def are_rows(self) -> bool:
        """Tell whether they were NIR's padded rows."""
        return self.width is not None

    @property
    def holds(self) -> bool:
        """Tell whether the values are readings of a signal, each of which holds until its neuron's next."""
        return self.value is not None and self.kind == "signal" and not self.are_rows and not self.are_cells

    @property
    def are_cells(self) -> bool:
        return bool(self.dt) and (self.grid_dtype is not None or self.are_rows)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """Return `offsets`, read and checked."""
        starts = self.offsets.read().astype(np.int64)
        if starts[0] != 0 or starts[-1] != self.idx.size or (np.diff(starts) < 0).any():
            raise DataError(f"offsets must rise from 0 to the number of events, {self.idx.size}")
        return starts

    @cached_property
    def longest(self) -> int:
        """Return the most events that a sample has."""
        return int(np.diff(self.starts).max(initial=0))


def stored_fields(observable: Grid | EventList) -> dict[str, Any]:
    """Return the fields that make an observable what it is, as stores name them, except those at their defaults."""
    found = {}
    for item in fields(observable):
        value = getattr(observable, item.name)
        if not item.metadata and (isinstance(value, Array) or item.default is MISSING or value != item.default):
            found[item.name] = value
    if len(shape := found.pop("neuron_shape", ())) > 1:
        found["grid_neurons"] = shape
    return found


AnyEvents = Events | PaddedEvents
Observable = Grid | Events | PaddedEvents
