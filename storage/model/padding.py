"""This module turns padded rows of events into flat columns and back, without changing a bit or reading ahead."""

import functools
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import SLAB, Array, Converted, InMemory, Values, same_bits
from nirflow.storage.arrays.regions import Region, extent
from nirflow.storage.model.document import Document
from nirflow.storage.model.observables import EventList, Events, PaddedEvents
from nirflow.storage.model.time_units import lazy_seconds
from nirflow.storage.parallel.executor import Executor, InlineExecutor

T = TypeVar("T")


def unpadded(leaf: T | PaddedEvents) -> T | Events:
    """Unpad padded events in this thread, and return anything else as it is."""
    return unpad(leaf, InlineExecutor()) if isinstance(leaf, PaddedEvents) else leaf


def unpad_all(document: Document, executor: Executor) -> Document:
    return document.mapped(lambda _, leaf: unpad(leaf, executor) if isinstance(leaf, PaddedEvents) else leaf)


def unpad(events: PaddedEvents, executor: Executor) -> Events:
    """Make flat events. Each row's end is found by reading from the right, which touches little but the padding."""
    samples, width = events.idx.shape
    strip = max(events.idx.block[1], min(width, 256), 1)
    step = events.idx.block[0]
    step *= max(1, SLAB // 4 // (step * strip * events.idx.dtype.itemsize))
    bands = [slice(start, min(start + step, samples)) for start in range(0, samples, step)]
    fills = _observed_fills(events, bands)
    lengths = [np.zeros(1, np.int64)]
    cost = 4 * SLAB + 4 * events.min_read_bytes
    executor.each(functools.partial(_row_lengths, events, fills, strip), bands, lengths.append, cost)
    starts = np.concatenate(lengths).cumsum()
    flat: dict[str, Any] = {name: _UnpaddedColumn(column, starts) for name, column in events.per_event.items()}
    rows: dict[str, Any] = {} if events.holds else {"width": width, "fills": fills}
    return Events(**_common_fields(events) | flat | rows, offsets=InMemory(starts))


def pad(events: Events) -> PaddedEvents:
    """Make rows as NIR has them: in seconds, and with 64-bit indices unless a file had others."""
    if events.time_unit is not None:
        ticks, unit = events.time, events.time_unit
        # A grid's steps start at k·dt, in `nir` too.
        time = Converted(ticks, np.float64, unit) if events.grid_dtype else lazy_seconds(ticks, unit)
        events = replace(events, time=time, time_unit=None)
    if events.width is None and events.idx.dtype.kind in "iu":
        events = replace(events, idx=Converted(events.idx, np.int64))
    width = max(events.width or 0, events.longest)
    fills = _usual_fills(events) | (events.fills or {})
    rows: dict[str, Any] = {
        name: _PaddedColumn(column, events.starts, width, fills[name]) for name, column in events.per_event.items()
    }
    # NIR's rows have no step. It is kept only where values could not be averaged or counted without it.
    shared = _common_fields(events)
    shared["holds"] = events.holds
    shared["dt"] = events.dt if events.value is not None and events.are_cells else None
    return PaddedEvents(**shared | rows, lengths=np.diff(events.starts) if fills["time"] == np.inf else None)


def _common_fields(events: EventList) -> dict[str, Any]:
    return {field.name: getattr(events, field.name) for field in fields(EventList)}


def _usual_fills(events: EventList) -> dict[str, Any]:
    fills = {name: column.dtype.type(0) for name, column in events.per_event.items()}
    fills["idx"] = np.array(-1).astype(events.idx.dtype)[()]
    if events.time.dtype.kind == "f":
        fills["time"] = events.time.dtype.type(np.inf)
    return fills


def _observed_fills(events: PaddedEvents, bands: list[slice]) -> dict[str, Any]:
    """Return the values that the first padded row ends in."""
    width = events.idx.shape[1]
    if not width:
        return _usual_fills(events)
    for rows in bands:
        ends = events.idx.read((rows, slice(width - 1, width)))
        if (found := np.flatnonzero(ends == events.no_event)).size:
            return {name: column[rows.start + int(found[0]), -1] for name, column in events.per_event.items()}
    return _usual_fills(events)


def _row_lengths(events: PaddedEvents, fills: dict[str, Any], strip: int, rows: slice) -> NDArray[np.int64]:
    width = events.idx.shape[1]
    lengths = np.zeros(rows.stop - rows.start, np.int64)
    if fills["idx"] != events.no_event:  # every index that this type has is a neuron's
        return lengths + width
    for start in reversed(range(0, width, strip)):
        (undecided,) = np.nonzero(lengths == 0)
        if not undecided.size:
            break
        first, last = int(undecided[0]), int(undecided[-1]) + 1
        region = (slice(rows.start + first, rows.start + last), slice(start, min(start + strip, width)))
        used = np.zeros(extent(region), bool)
        for name, column in events.per_event.items():
            used |= ~same_bits(column.read(region), np.array(fills[name], column.dtype))
        ends = np.where(used.any(axis=1), region[1].stop - used[:, ::-1].argmax(axis=1), 0)
        np.maximum(lengths[first:last], ends, out=lengths[first:last])
    return lengths


class _UnpaddedColumn(Array):
    """This array is the used part of each row of `rows`, end to end."""

    def __init__(self, rows: Array, starts: NDArray[np.int64]) -> None:
        total = int(starts[-1])
        # A block's edges fall inside a band of source chunks, which is then decoded for both sides.
        band = rows.block[0] * total // max(1, rows.shape[0]) if rows.block[0] > 1 else rows.block[1]
        super().__init__((total,), rows.dtype, (1 << max(0, 4 * band - 1).bit_length(),), rows.min_read_bytes)
        self.rows, self.starts = rows, starts

    def read_into(self, region: Region, out: Values) -> None:
        (span,) = region
        first, last = (int(row) for row in np.searchsorted(self.starts, [span.start, span.stop - 1], "right") - 1)
        step = self.rows.block[0]
        step *= max(1, SLAB // (step * self.rows.shape[1] * self.dtype.itemsize))
        for band in range(first - first % step, last + 1, step):
            top, bottom = max(band, first), min(band + step, last + 1)
            origins = self.starts[top:bottom] - span.start
            lows = np.maximum(-origins, 0)
            highs = np.minimum(self.starts[top + 1 : bottom + 1] - span.start, len(out)) - origins
            box = (slice(top, bottom), slice(int(lows.min()), int(highs.max())))
            for (rows, columns), (within, _) in self.rows.slabs(box):
                slab = self.rows.read((rows, columns))
                starts = np.maximum(lows[within], columns.start).tolist()
                stops = np.minimum(highs[within], columns.stop).tolist()
                for row, origin, start, stop in zip(slab, origins[within].tolist(), starts, stops):
                    if start < stop:
                        out[origin + start : origin + stop] = row[start - columns.start : stop - columns.start]


class _PaddedColumn(Array):
    """This array shows a flat column as rows of `width`, filled up with `fill`."""

    def __init__(self, flat: Array, starts: NDArray[np.int64], width: int, fill: Any) -> None:
        super().__init__((len(starts) - 1, width), flat.dtype, min_read_bytes=flat.min_read_bytes)
        self.flat, self.starts, self.fill = flat, starts, fill

    def read_into(self, region: Region, out: Values) -> None:
        rows, columns = region
        out[...] = np.array(self.fill, self.dtype)
        ends = self.starts[rows.start + 1 : rows.stop + 1]
        starts = np.minimum(self.starts[rows] + columns.start, ends).tolist()
        stops = np.minimum(self.starts[rows] + columns.stop, ends).tolist()
        held, origin = np.empty(0, self.dtype), 0
        for row, start, stop in zip(out, starts, stops):
            if stop > origin + len(held):
                ahead = min(stops[-1], start + SLAB // self.dtype.itemsize)
                held, origin = self.flat.read((slice(start, max(stop, ahead)),)), start
            row[: stop - start] = held[start - origin : stop - origin]
