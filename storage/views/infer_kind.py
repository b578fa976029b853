"""Says whether an observable is spikes or a signal, and whether its cells are counts. Every operation asks here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from nirflow.storage.arrays import regions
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
        """`matter` says what depends on it, and `option` names the operation's own way to decide."""
        ways = "give --spikes NAME or --signal NAME (in Python spikes= or signal=, or the observable's kind=)"
        otherwise = f", or {option}" if option else ""
        return cls(f"nothing says whether these are spikes or a signal, and {matter}; {ways}{otherwise}")

    @classmethod
    def about_steps(cls) -> "UnknownKindError":
        return cls.about("other steps count the one and average the other", "reduce=sum or reduce=mean")


def stated_kind(item: Observable) -> ObservableKind:
    """Gives what is known of an observable without a look at its values."""
    if not isinstance(item, Grid) and item.value is None:
        return "spikes"
    return item.kind or "unknown"


def evident_kind(item: Observable) -> ObservableKind:
    """Where nothing states the kind, booleans are spikes, and so are events that were not made from a grid."""
    if (stated := stated_kind(item)) != "unknown":
        return stated
    if isinstance(item, Grid):
        return "spikes" if item.dtype.kind == "b" else "unknown"
    return "spikes" if item.kind is None and not getattr(item, "grid_dtype", None) else "unknown"


def kind_of(item: Observable) -> ObservableKind:
    """Failing all else, an array of only 0 and 1 is spikes. To see that, it is read once, up to any other value."""
    values = item.data if isinstance(item, Grid) else item.value
    if (evident := evident_kind(item)) != "unknown" or values is None:
        return evident
    if "is_binary" not in item.learnt:
        item.learnt["is_binary"] = all(((slab == 0) | (slab == 1)).all() for slab in _slabs(values))
    return "spikes" if item.learnt["is_binary"] else "unknown"


@dataclass
class Tally:
    """Sums up the cells of a grid that are not zero."""

    dt: float = 1.0
    wrong: Any = None
    """The first that cannot be a count. The other fields mean nothing if there is one."""
    most: float = 0.0
    total: float = 0.0
    are_pulses: bool = True
    """Whether all are multiples of 1/dt, as the spikes of Nengo and others are."""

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


def tally_of(grid: Grid) -> Tally:
    """Reads a grid once, as far as the first cell that is no count."""
    if "tally" not in grid.learnt:
        tally = Tally(seconds(grid.dt))
        for slab in _slabs(grid.data):
            tally.add(slab[slab != 0])
            if tally.wrong is not None:
                break
        grid.learnt["tally"] = tally
    return cast(Tally, grid.learnt["tally"])


def are_counts(grid: Grid, asked: bool | None = None, tallied: Callable[[Grid], Tally] = tally_of) -> bool:
    """Tells whether a cell stands for as many events as it says, and not for one event with a value."""
    dtype = grid.dtype
    if dtype.kind == "b":
        return bool(asked) or grid.kind != "signal"
    if asked is not None:
        return asked
    if grid.kind == "signal" or dtype.kind not in "iufc":
        return False
    if grid.learnt.get("is_binary") or (grid.kind == "spikes" and dtype.kind == "u" and dtype.itemsize <= 4):
        return True
    tally = tallied(grid)
    if tally.wrong is not None or tally.most <= 1:
        return tally.wrong is None
    if grid.kind == "spikes":
        return not (dtype.kind in "fc" and tally.are_pulses and 1 / tally.dt >= LEAST_HEIGHT)
    # As values they lose nothing, so the question is put only where counts would be a sensible reading too.
    if (dtype.kind in "iu" or tally.most < 256) and tally.total <= 4 * grid.size + 2**20:
        raise UnknownKindError.about("whole numbers may be counts or values", "counts=true or counts=false")
    return False


def values_are_counts(values: Array) -> bool:
    """Tells whether the values of events that are spikes count them, as the whole numbers in a grid do."""
    tally = Tally()
    for slab in _slabs(values):
        tally.add(slab[slab != 0])
        if tally.wrong is not None:
            return False
    return True


def is_silent(item: Observable) -> bool:
    """Tells whether it holds no event, and no value other than 0."""
    if not isinstance(item, Grid) and item.value is None:
        return not item.idx.size
    return not any(slab.any() for slab in _slabs(item.columns["data" if isinstance(item, Grid) else "value"]))


def pulses_to_counts(item: Observable) -> Observable:
    """Gives spikes that all have a height of some multiple of 1/dt as counts, and anything else as it is."""
    name = "data" if isinstance(item, Grid) else "value"
    if stated_kind(item) != "spikes" or not item.dt or (heights := getattr(item, name)) is None:
        return item
    if "pulses" not in item.learnt:
        item.learnt["pulses"] = pulses_in(heights, seconds(item.dt))
    if (pulses := item.learnt["pulses"]) is None:
        return item
    changed: dict[str, Any] = {name: pulses.counts}
    return replace(item, **changed)


def _slabs(array: Array) -> Iterator[Values]:
    return (array.read(box) for box, _ in array.slabs(regions.whole(array.shape)))
