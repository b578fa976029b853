"""This module reads the events of some samples, a bounded number at a time, from either layout."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.model.observables import AnyEvents, Events, PaddedEvents

AT_ONCE = 2**18
"""So many events are read at once. Working on them takes some 50 bytes each."""

Interval = tuple[float, float]


@dataclass(frozen=True)
class Span:
    """A Span is the positions `start:stop` of a sample's events, which the caller wants for its `row`."""

    row: int
    sample: int
    start: int
    stop: int


@dataclass
class EventBatch:
    """An EventBatch holds the events of several spans, end to end."""

    spans: list[Span]
    columns: dict[str, Values]

    @property
    def lengths(self) -> list[int]:
        return [span.stop - span.start for span in self.spans]

    def rows(self) -> NDArray[np.int64]:
        return np.repeat(np.array([span.row for span in self.spans], np.int64), self.lengths)

    def shift_by_row(self, cells: NDArray[np.int64], row_size: int, origin: int = 0) -> None:
        """Add to each event's entry of `cells` the start of its row, counted from `origin`."""
        start = 0
        for span, length in zip(self.spans, self.lengths):
            cells[start : start + length] += span.row * row_size - origin
            start += length

    def error_at(self, wrong: NDArray[np.bool_], column: str, problem: str) -> DataError:
        """Return an error that names the first event that is `wrong`."""
        at, ends = int(wrong.argmax()), np.cumsum(self.lengths)
        number = int(np.searchsorted(ends, at, "right"))
        position = self.spans[number].stop - (int(ends[number]) - at)
        where = f"sample {self.spans[number].sample}, position {position}"
        return DataError(f"{where} has the {column} {self.columns[column][at]}, {problem}")


def event_batches(events: AnyEvents, samples: Sequence[int], window: Interval | None = None) -> Iterator[EventBatch]:
    """Yield the events in order, with any padding. Some of what lies outside a `window` in seconds is left out."""
    return (read(events, group) for group in grouped(events, samples, window))


def grouped(events: AnyEvents, samples: Sequence[int], window: Interval | None) -> Iterator[list[Span]]:
    spans: list[Span] = []
    held = 0
    for row, sample in enumerate(samples):
        for first, last in _ranges_in_window(events, sample, window):
            for start in range(first, last, AT_ONCE):
                stop = min(start + AT_ONCE, last)
                if spans and held + stop - start > AT_ONCE:
                    yield spans
                    spans, held = [], 0
                spans.append(Span(row, sample, start, stop))
                held += stop - start
    if spans:
        yield spans


def read(events: AnyEvents, spans: list[Span], only: Collection[str] | None = None) -> EventBatch:
    """Read the events of `spans`, in all columns or `only` some. Spans that adjoin are read together."""
    boxes: list[Region] = []
    for span in spans:
        if isinstance(events, Events):
            origin = int(events.starts[span.sample])
            region: Region = (slice(origin + span.start, origin + span.stop),)
        else:
            region = (slice(span.sample, span.sample + 1), slice(span.start, span.stop))
        if boxes and boxes[-1][0].stop == region[0].start and boxes[-1][1:] == region[1:]:
            region = (slice(boxes.pop()[0].start, region[0].stop), *region[1:])
        boxes.append(region)
    columns = {}
    for name in only or events.per_event:
        column = events.per_event[name]
        columns[name] = np.empty(sum(span.stop - span.start for span in spans), column.dtype)
        column.read_each(list(zip(boxes, regions.split(columns[name], boxes))))
    return EventBatch(spans, columns)


def extremes(times: Values, run: int) -> NDArray[np.float64]:
    """Return the least and greatest of each `run` of times, for `Events.bounds`."""
    starts = np.arange(0, len(times), run)
    return np.stack([np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts)], axis=1).astype(float)


def _ranges_in_window(events: AnyEvents, sample: int, window: Interval | None) -> list[tuple[int, int]]:
    if isinstance(events, PaddedEvents):
        return [(0, events.idx.shape[1])]
    start, stop = int(events.starts[sample]), int(events.starts[sample + 1])
    if window is None or events.bounds is None:
        return [(0, stop - start)]
    size, pairs = events.bounds
    pairs = pairs[start // size : -(-stop // size)] * (events.time_unit or 1.0)
    runs: list[tuple[int, int]] = []
    for number in np.flatnonzero(~((pairs[:, 1] < window[0]) | (pairs[:, 0] > window[1]))).tolist():
        first = (start // size + number) * size
        low, high = max(first, start) - start, min(first + size, stop) - start
        if runs and runs[-1][1] == low:
            low = runs.pop()[0]
        runs.append((low, high))
    return runs
