"""This module holds what one source gives to an export, and cuts those pieces into parts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.model.document import Document
from nirflow.storage.model.observables import Grid
from nirflow.storage.views.concat import observables_of
from nirflow.tasks.run.work_item import WorkItem
from nirflow.tasks.stages.base import StageContext
from nirflow.tasks.stages.select import Select


@dataclass(frozen=True)
class ExportSource:
    """These are samples of one source. Its document holds only columns and observables, none of them padded."""

    source: WorkItem
    document: Document
    identity: object = None
    """This changes whenever its content does. It is None if nothing says when that is."""
    stored: float = 0.0
    """This is its share of the source's bytes."""
    first: int = 0
    of_samples: int = 0
    """It starts at the sample `first` of so many that were chosen from the source."""

    @property
    def name(self) -> str:
        return self.source.result.source

    @property
    def samples(self) -> range:
        return range(self.first, self.first + self.n_samples)

    @property
    def n_samples(self) -> int:
        return self.document.sample_columns["source_index"].shape[0]

    def sizes(self) -> NDArray[np.int64]:
        """Return the bytes of values in each sample."""
        sizes = np.zeros(self.n_samples, np.int64)
        for item in observables_of(self.document).values():
            if isinstance(item, Grid):
                sizes += item.data.nbytes // max(1, item.n_samples)
            else:
                sizes += np.diff(item.starts) * sum(column.dtype.itemsize for column in item.per_event.values())
        return sizes

    def cut(self, samples: range, context: StageContext) -> "ExportSource":
        if len(samples) == self.n_samples:
            return self
        document = Select(samples=samples).run(self.document, context, {})
        stored = self.stored * len(samples) / self.n_samples
        identity = self.identity and (self.identity, samples)
        return replace(self, document=document, identity=identity, stored=stored, first=self.first + samples.start)


def partition(
    pieces: Sequence[ExportSource], nbytes: int | None, samples: int | None, context: StageContext
) -> Iterator[list[ExportSource]]:
    """Yield parts of at most so many bytes of values and so many samples, but of at least one sample."""
    firsts = [0, *itertools.accumulate(piece.n_samples for piece in pieces)]
    ends = np.append(0, np.concatenate([piece.sizes() for piece in pieces]).cumsum())
    start = 0
    while start < firsts[-1]:
        fitting = int(np.searchsorted(ends, ends[start] + nbytes, "right")) - 1 if nbytes else firsts[-1]
        stop = max(start + 1, min(fitting, start + (samples or firsts[-1])))
        low, high = np.searchsorted(firsts, [start, stop - 1], "right") - 1
        yield [
            pieces[i].cut(range(max(start, firsts[i]) - firsts[i], min(stop, firsts[i + 1]) - firsts[i]), context)
            for i in range(low, high + 1)
        ]
        start = stop
