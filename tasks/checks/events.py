"""This module checks a block of events' indices or times."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Values
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.model.document import Path
from nirflow.storage.model.findings import Finding, merge_findings
from nirflow.storage.model.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.model.time import sortable
from nirflow.storage.views.events_to_grid import outside
from nirflow.tasks.checks.codes import finding

_AT_ONCE = 2**18


def describe_position(item: Observable | None, index: Shape) -> str:
    """Say where an element is, in the words that fit its array."""
    if isinstance(item, Grid):
        return f" in sample {index[0]}, step {index[1]}, neuron {index[2] if len(index) == 3 else index[2:]}"
    if isinstance(item, Events):
        sample = int(np.searchsorted(item.starts, index[0], "right")) - 1
        index = sample, index[0] - int(item.starts[sample])
    if item is None:
        return f" at {list(index)}" if index else ""
    return f" in sample {index[0]}, position {index[1]}"


@dataclass(frozen=True)
class EventProbe:
    """An EventProbe checks one column. It reads the other, if not `loaded`, only where there is padding or a fault."""

    events: Events | PaddedEvents
    path: Path
    column: str

    def __call__(self, region: Region, values: Values, loaded: Mapping[str, Values] | None = None) -> list[Finding]:
        if self.events.idx.dtype.kind not in "iu" or self.events.time.dtype.kind not in "iuf":
            return []
        findings, shape, events = [], regions.extent(region), self.events
        if isinstance(events, Events) and events.fills and self.column == "time" and region[0].start == 0:
            fill = events.fills.get("time", math.inf)
            stripped = events.n_samples * (events.width or 0) - events.idx.size
            if stripped > 0 and fill != math.inf:
                findings.append(finding("padding-time", self.path, f"padding has the time {fill}", stripped))
        for _, _, within in regions.cells(regions.whole(shape), regions.grown((1,) * len(shape), shape, _AT_ONCE)):
            part = _EventChunk(self.events, region, within, {**(loaded or {}), self.column: values})
            faults = part.index_faults() if self.column == "idx" else part.time_faults()
            for code, wrong, problem in faults:
                if wrong.any():
                    at = np.unravel_index(wrong.argmax(), wrong.shape)
                    where = describe_position(self.events, tuple(int(i) + axis.start for i, axis in zip(at, part.box)))
                    noun, column = ("time", "time") if "time" in code else ("index", "idx")
                    message = f"the {noun} {part[column][at]}{where} {problem}"
                    findings.append(finding(code, self.path, message, int(np.count_nonzero(wrong))))
        return merge_findings(findings)


_Faults = Iterator[tuple[str, NDArray[np.bool_], str]]


class _EventChunk:
    """An _EventChunk is the part of a block that is checked at once. It reads each column on first use."""

    def __init__(self, events: Events | PaddedEvents, region: Region, within: Region, loaded: dict[str, Values]):
        self.events, self.within, self.loaded = events, within, loaded
        self.box = regions.shifted(within, region)
        self.columns = {name: values[within] for name, values in loaded.items()}

    def __getitem__(self, name: str) -> Values:
        if name not in self.columns:
            self.columns[name] = self.events.per_event[name].read(self.box)
        return self.columns[name]

    def index_faults(self) -> _Faults:
        idx, count = self["idx"], self.events.n_neurons
        if idx.dtype.isnative and idx.view(f"u{idx.itemsize}").max() < min(count, 2 ** (8 * idx.itemsize - 1)):
            return
        padding = idx == self.events.no_event
        yield "index-range", ~padding & ((idx < 0) | (idx >= count)), f"is not among the {count} neurons"
        if (unexplained := padding & ~self._is_own_padding()).any():
            yield "padding-time", unexplained & (self["time"] != np.inf), "belongs to padding, which has none"
        follows = self._before("idx", 0) == self.events.no_event
        yield "padding-inside", ~padding & follows & ~self._starts_sample(), "comes after padding"

    def time_faults(self) -> _Faults:
        times, events = self["time"], self.events
        tick = events.time_unit or 1.0
        if isinstance(events, Events) and self._in_order(events, tick):
            return
        inside = events.t0 <= float(times.min()) * tick and float(times.max()) * tick <= events.t_max
        if not inside and -math.inf < events.t0 <= events.t_max < math.inf:
            with np.errstate(over="ignore"):
                wide = times.astype(np.float64) * tick
            suspect = ~((wide >= events.t0) & (wide <= events.t_max)) & ~self._is_own_padding()
            if suspect.any():
                suspect &= self["idx"] != events.no_event
                yield "time-not-finite", suspect & ~np.isfinite(times), "belongs to an event"
                suspect &= np.isfinite(times)
                suspect[suspect] = outside(events, times[suspect])
                yield "time-range", suspect, f"is outside the recording's {events.t0} to {events.t_max} s"
        earlier = self._before("time", times.flat[0])
        backward = (times < earlier) & ~self._starts_sample()
        if backward.any():
            backward &= (earlier != np.inf) & ~self._is_own_padding()
        if backward.any():
            yield "time-order", backward & (self["idx"] != events.no_event), "is earlier than the one before it"

    def _in_order(self, events: Events, tick: float) -> bool:
        """Test the usual case in one pass: times rise within each sample, so only its ends can be out of range."""
        times, (along,) = self["time"], self.box
        keys = sortable(times)
        drops = np.flatnonzero(~(keys[1:] >= keys[:-1])) + 1
        firsts = events.starts[np.searchsorted(events.starts, drops + along.start)] - along.start
        ends = times[np.concatenate([drops, drops - 1, [0, -1]])].astype(float) * tick
        if not (np.array_equal(drops, firsts) and events.t0 <= ends.min() and ends.max() <= events.t_max):
            return False
        if events.starts[np.searchsorted(events.starts, along.start)] == along.start:
            return True
        at = self.within[0].start
        before = self.loaded["time"][at - 1] if at else events.time[along.start - 1]
        return bool(before <= times[0])

    def _before(self, name: str, first: object) -> Values:
        """Return the entry before each, across the edge of this chunk too."""
        values, (*rows, along) = self[name], self.box
        before = np.empty_like(values)
        before[..., 1:], before[..., 0] = values[..., :-1], first
        if (start := self.within[-1].start) and name in self.loaded:
            before[..., 0] = self.loaded[name][*self.within[:-1], start - 1]
        elif along.start and not self._starts_sample()[..., 0].all():
            before[..., :1] = self.events.per_event[name].read((*rows, slice(along.start - 1, along.start)))
        return before

    def _starts_sample(self) -> NDArray[np.bool_]:
        firsts, along = np.zeros(regions.extent(self.box), bool), self.box[-1]
        if isinstance(self.events, Events):
            low, high = np.searchsorted(self.events.starts, [along.start, along.stop])
            firsts[self.events.starts[low:high] - along.start] = True
        else:
            firsts[:, 0] = along.start == 0
        return firsts

    def _is_own_padding(self) -> NDArray[np.bool_]:
        """Tell which entries are known to be the padding that nirflow added."""
        if isinstance(self.events, Events) or self.events.lengths is None:
            return np.zeros(regions.extent(self.box), bool)
        return np.arange(self.box[1].start, self.box[1].stop) >= self.events.lengths[self.box[0], None]
