"""This module is the one test of whether two observables fit together, for joining, recording and comparing."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.observables import AnyEvents, Grid, Observable
from nirflow.storage.model.time import seconds


class Incompatibility(NamedTuple):
    what: str
    found: Any
    expected: Any


def signature(item: Observable) -> dict[str, Any]:
    """Return the properties that say how an observable's values are understood. A kind that nothing says is None."""
    own: dict[str, Any]
    if isinstance(item, Grid):
        own = {"form": "grid", "dt": seconds(item.dt), "steps": item.n_steps}
    else:
        # Ticks can be widened exactly, and where there are no events, no time can be misunderstood.
        times = f"ticks of {item.time_unit} s" if item.time_unit else item.time.dtype.name
        form = "events" if item.value is None else "valued events"
        own = {"form": form, "time type": times if item.time.size else None}
    kind = None if item.kind == "unknown" else item.kind
    return own | {"kind": kind, "neurons": item.neuron_shape, "start": seconds(item.t0)}


def mismatch(found: dict[str, Any], expected: dict[str, Any], ignoring: Collection[str] = ()) -> Incompatibility | None:
    """Return the first thing in which two signatures differ, of those that both know."""
    for what, wanted in expected.items():
        if what not in ignoring and wanted is not None and found.get(what) not in (None, wanted):
            return Incompatibility(what, found[what], wanted)
    return None


# Its repr goes into the keys of stored exports, so its name and its fields must stay as they are.
@dataclass
class Agreement:
    """An Agreement holds what the observables that are joined have said so far. Each is held against all before it."""

    known: dict[str, Any] = field(default_factory=dict)
    kind: ObservableKind | None = None
    """This is the kind of them all. Where only some are known to be spikes, or a signal, it is unknown."""
    gaps: tuple[str, ...] = ()
    """These are the ways in which events treat the time between two values."""
    are_spikes: bool = True
    """If true, all are events that count as spikes, as they do unless something says otherwise."""

    def other_gaps(self, item: Observable) -> Incompatibility | None:
        """Return an incompatibility if `item` treats the time between a signal's values otherwise than those before."""
        if isinstance(item, Grid) or (self.are_spikes and _are_spikes(item)):
            return None
        ways = list(dict.fromkeys([*self.gaps, _gaps(item)]))
        return Incompatibility("values", ways[-1], ways[0]) if len(ways) > 1 else None

    def add(self, item: Observable) -> None:
        """Add an observable in which `mismatch` and `other_gaps` find no fault."""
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


def _gaps(item: AnyEvents) -> str:
    if item.are_cells:
        return f"of a grid with steps of {seconds(item.dt)} s"
    return "of NIR's rows" if item.are_rows else "of readings that hold on"
