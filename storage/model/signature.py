"""The one test of whether two observables fit together, for joining, recording and comparing them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.model.time import seconds


class Mismatch(NamedTuple):
    what: str
    found: Any
    expected: Any


def signature(item: Observable) -> dict[str, Any]:
    """Gives what says how an observable's values are to be understood. A kind that nothing says is None."""
    own: dict[str, Any]
    if isinstance(item, Grid):
        own = {"form": "grid", "dt": seconds(item.dt), "steps": item.n_steps}
    else:
        # Ticks can be widened exactly, and where there are no events, no time can be misunderstood.
        times = f"ticks of {item.time_unit} s" if item.time_unit else item.time.dtype.name
        own = {
            "form": "events" if item.value is None else "valued events",
            "time type": times if item.time.size else None,
        }
    kind = None if item.kind == "unknown" else item.kind
    return own | {"kind": kind, "neurons": item.neuron_shape, "start": seconds(item.t0)}


def mismatch(found: dict[str, Any], expected: dict[str, Any], ignoring: Collection[str] = ()) -> Mismatch | None:
    """Gives the first thing in which two signatures differ, of those that both know."""
    for what, wanted in expected.items():
        if what not in ignoring and wanted is not None and found.get(what) not in (None, wanted):
            return Mismatch(what, found[what], wanted)
    return None


@dataclass
class Agreement:
    """What the observables that are joined into one have said so far. Each is held against all before it."""

    known: dict[str, Any] = field(default_factory=dict)
    kind: ObservableKind | None = None
    """What is true of them all. Where only some are known to be spikes, or a signal, it is unknown."""
    gaps: tuple[str, ...] = ()
    """For events: the ways in which they treat the time between two values."""
    are_spikes: bool = True
    """Whether all are events that count as spikes, as they do unless something says otherwise."""

    def other_gaps(self, item: Observable) -> Mismatch | None:
        """Finds fault with events between which a signal would be another than between those before."""
        if isinstance(item, Grid) or (self.are_spikes and _are_spikes(item)):
            return None
        ways = list(dict.fromkeys([*self.gaps, _gaps(item)]))
        return Mismatch("values", ways[-1], ways[0]) if len(ways) > 1 else None

    def add(self, item: Observable) -> None:
        """Takes in one in which `mismatch` and `other_gaps` find no fault."""
        kinds = {item.kind, self.kind} if self.known else {item.kind}
        self.are_spikes &= _are_spikes(item)
        if not isinstance(item, Grid):
            self.gaps = tuple(dict.fromkeys([*self.gaps, _gaps(item)]))
        if kinds == {None, "spikes"} and self.are_spikes:
            kinds = {"spikes"}
        self.kind = kinds.pop() if len(kinds) == 1 else "unknown"
        self.known = {what: value for what, value in signature(item).items() if value is not None} | self.known


def _are_spikes(item: Observable) -> bool:
    return not isinstance(item, Grid) and (item.value is None or item.kind in (None, "spikes"))


def _gaps(item: Events | PaddedEvents) -> str:
    if item.are_cells:
        return f"of a grid with steps of {seconds(item.dt)} s"
    return "of readings that hold on" if isinstance(item, Events) and item.width is None else "of NIR's rows"
