"""The one test of whether two observables fit together, for joining, recording and comparing them."""

from collections.abc import Collection
from typing import Any, NamedTuple

from nirflow.storage.observables import Grid, Observable
from nirflow.storage.timing.steps import seconds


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
        ticks = f" ticks of {item.time_unit} s" if item.time_unit else ""
        own = {"form": "events" if item.value is None else "valued events", "time type": item.time.dtype.name + ticks}
    kind = None if item.kind == "unknown" else item.kind
    return own | {"kind": kind, "neurons": item.neuron_shape, "start": seconds(item.t0)}


def mismatch(found: dict[str, Any], expected: dict[str, Any], ignoring: Collection[str] = ()) -> Mismatch | None:
    """Gives the first thing in which two signatures differ, of those that both know."""
    for what, wanted in expected.items():
        if what not in ignoring and wanted is not None and found.get(what) not in (None, wanted):
            return Mismatch(what, found[what], wanted)
    return None
