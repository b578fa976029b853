"""Reads the events of some samples, a bounded number at a time, from either layout."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays.base import Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.model.observables import Events, PaddedEvents

AT_ONCE = 2**18
"""Events. Working on them takes some 50 bytes each."""

Window = tuple[float, float]


@dataclass(frozen=True)
class Span:
    """Positions `start:stop` of a sample's events, wanted for the caller's `row`."""

    row: int
    sample: int
    start: int
    stop: int


@dataclass
class Stretch:
    """The events of several spans, end to end."""

    spans: list[Span]
    columns: dict[str, Values]

    @property
    def lengths(self) -> list[int]:
        return [span.stop - span.start for span in self.spans]

    def rows(self) -> NDArray[np.int64]:
        return np.repeat(np.array([span.row for span in self.spans], np.int64), self.lengths)

    def fault(self, wrong: NDArray[np.bool_], column: str, problem: str) -> DataError:
        at = int(wrong.argmax())
        number = int(np.searchsorted(ends := np.cumsum(self.lengths), at, "right"))
        position = self.spans[number].stop - (int(ends[number]) - at)
        where = f"sample {self.spans[number].sample}, position {position}"
        return DataError(f"{where} has the {column} {self.columns[column][at]}, {problem}")


def event_batches(
    events: Events | PaddedEvents, samples: Sequence[int], window: Window | None = None
) -> Iterator[Stretch]:
    """In order, with any padding. With a `window` in seconds, some of what lies outside it is left out."""
    return (read(events, group) for group in grouped(events, samples, window))


def grouped(events: Events | PaddedEvents, samples: Sequence[int], window: Window | None) -> Iterator[list[Span]]:
    spans: list[Span] = []
    held = 0
    for row, sample in enumerate(samples):
        for first, last in _needed(events, sample, window):
            for start in range(first, last, AT_ONCE):
                stop = min(start + AT_ONCE, last)
                if spans and held + stop - start > AT_ONCE:
                    yield spans
                    spans, held = [], 0
                spans.append(Span(row, sample, start, stop))
                held += stop - start
    if spans:
        yield spans


def read(events: Events | PaddedEvents, spans: list[Span], only: Collection[str] | None = None) -> Stretch:
    regions: list[Region] = []
    for span in spans:
        if isinstance(events, Events):
            origin = int(events.starts[span.sample])
            region: Region = (slice(origin + span.start, origin + span.stop),)
        else:
            region = (slice(span.sample, span.sample + 1), slice(span.start, span.stop))
        if regions and regions[-1][0].stop == region[0].start and regions[-1][1:] == region[1:]:
            region = (slice(regions.pop()[0].start, region[0].stop), *region[1:])
        regions.append(region)
    columns = {}
    for name in only or events.per_event:
        column = events.per_event[name]
        columns[name] = np.empty(sum(span.stop - span.start for span in spans), column.dtype)
        requests, at = [], 0
        for region in regions:
            shape = [part.stop - part.start for part in region]
            size = shape[0] * (shape[1] if len(shape) > 1 else 1)
            requests.append((region, columns[name][at : at + size].reshape(shape)))
            at += size
        column.read_each(requests)
    return Stretch(spans, columns)


def extremes(times: Values, run: int) -> NDArray[np.float64]:
    """For `Events.bounds`: the least and greatest of each `run` of times."""
    starts = np.arange(0, len(times), run)
    return np.stack([np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts)], axis=1).astype(float)


def _needed(events: Events | PaddedEvents, sample: int, window: Window | None) -> list[tuple[int, int]]:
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
        runs.append((runs.pop()[0] if runs and runs[-1][1] == low else low, high))
    return runs
