"""This module says, for every operation, whether an observable is spikes or a signal, and whether it holds counts."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.errors import DataError
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.observables import Grid, Observable
from nirflow.storage.model.time import seconds
from nirflow.storage.views.spike_counts import LEAST_HEIGHT, pulses_in


class UnknownKindError(DataError):
    """An operation needs to know whether values are spikes or a signal, and nothing says."""

    @classmethod
    def about(cls, matter: str, option: str = "") -> "UnknownKindError":
        """Make the error. `matter` says what depends on the kind, and `option` is the operation's way to decide."""
        ways = "give --spikes NAME or --signal NAME, or in Python the observable's kind="
        otherwise = f", or {option}" if option else ""
        return cls(f"nothing says whether these are spikes or a signal, and {matter}; {ways}{otherwise}")

    @classmethod
    def about_steps(cls) -> "UnknownKindError":
        return cls.about("other steps count the one and average the other", "reduce=sum or reduce=mean")


def stated_kind(item: Observable) -> ObservableKind:
    """Return what is known of an observable without a look at its values."""
    return "spikes" if item.value_array is None else item.kind or "unknown"


def evident_kind(item: Observable) -> ObservableKind:
    """Return the kind. Where none is stated, booleans are spikes, and so are events that were not made from a grid."""
    if (stated := stated_kind(item)) != "unknown":
        return stated
    if isinstance(item, Grid):
        return "spikes" if item.dtype.kind == "b" else "unknown"
    return "spikes" if item.kind is None and not item.grid_dtype else "unknown"


def kind_of(item: Observable) -> ObservableKind:
    """Return the kind. Failing all else, only 0 and 1 are spikes, which takes one reading up to any other value."""
    values = item.value_array
    if (evident := evident_kind(item)) != "unknown" or values is None:
        return evident
    if "is_binary" not in item.cache:
        item.cache["is_binary"] = all(((slab == 0) | (slab == 1)).all() for slab in values.read_slabs())
    return "spikes" if item.cache["is_binary"] else "unknown"


@dataclass
class CountCheck:
    """A CountCheck sums up the cells of a grid that are not zero, to see whether they can be counts."""

    dt: float = 1.0
    wrong: Any = None
    """This is the first value that cannot be a count. The other fields mean nothing if there is one."""
    most: float = 0.0
    total: float = 0.0
    are_pulses: bool = True
    """If true, all are multiples of 1/dt, as the spikes of Nengo and others are."""

    def add(self, values: Values) -> None:
        if self.wrong is not None or not values.size:
            return
        real = values.real.astype(np.float64)
        wrong = ~((values == np.floor(real)) & (real > 0) & (real < 2**32))
        if wrong.any():
            self.wrong = values[wrong.argmax()]
            return
        self.most, self.total = max(self.most, float(real.max())), self.total + float(real.sum())
        self.are_pulses = self.are_pulses and bool(np.allclose(real * self.dt, np.rint(real * self.dt), 1e-5, 0))

    def require_counts(self) -> None:
        if self.wrong is not None:
            raise DataError(f"it holds {self.wrong}, which is no count; counts=false takes it as a value")


def _check_counts(values: Array, dt: float = 1.0) -> CountCheck:
    """Read an array as far as its first value that is no count."""
    check = CountCheck(dt)
    for slab in values.read_slabs():
        check.add(slab[slab != 0])
        if check.wrong is not None:
            break
    return check


def are_counts(grid: Grid, asked: bool | None = None, check: CountCheck | None = None) -> bool:
    """Tell whether a cell stands for as many events as it says, and not for one event with a value.

    The grid is read, once, only if that is needed and the caller has no `check` of it.
    """
    dtype = grid.dtype
    if dtype.kind == "b":
        return bool(asked) or grid.kind != "signal"
    if asked is not None:
        return asked
    if grid.kind == "signal" or dtype.kind not in "iufc":
        return False
    if grid.cache.get("is_binary") or (grid.kind == "spikes" and dtype.kind == "u" and dtype.itemsize <= 4):
        return True
    if check is None:
        if "counts" not in grid.cache:
            grid.cache["counts"] = _check_counts(grid.data, seconds(grid.dt))
        check = cast(CountCheck, grid.cache["counts"])
    if check.wrong is not None or check.most <= 1:
        return check.wrong is None
    if grid.kind == "spikes":
        return not (dtype.kind in "fc" and check.are_pulses and 1 / check.dt >= LEAST_HEIGHT)
    # As values they lose nothing, so the question is put only where counts would be a sensible reading too.
    if (dtype.kind in "iu" or check.most < 256) and check.total <= 4 * grid.size + 2**20:
        raise UnknownKindError.about("whole numbers may be counts or values", "counts=true or counts=false")
    return False


def values_are_counts(values: Array) -> bool:
    """Tell whether the values of events that are spikes count them, as the whole numbers in a grid do."""
    return _check_counts(values).wrong is None


def is_silent(item: Observable) -> bool:
    """Tell whether it holds no event, and no value other than 0."""
    if item.value_array is None:
        return not item.columns["idx"].size
    return not any(slab.any() for slab in item.value_array.read_slabs())


def pulses_to_counts(item: Observable) -> Observable:
    """Return spikes that all have a height of some multiple of 1/dt as counts, and anything else as it is."""
    if stated_kind(item) != "spikes" or not item.dt or item.value_array is None:
        return item
    if "pulses" not in item.cache:
        item.cache["pulses"] = pulses_in(item.value_array, seconds(item.dt))
    pulses = item.cache["pulses"]
    return item if pulses is None else item.with_value_array(pulses.counts)
