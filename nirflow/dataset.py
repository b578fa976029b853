"""Samples for training."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nirflow.storage.array import Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.observables import Observable


class Dataset:
    """A map-style dataset, as PyTorch's `DataLoader` takes it, under fork and under spawn.

    An item is one sample of each observable as a (time, neuron...) array, followed by its label if there
    are `labels`; a lone array is not put in a tuple. `options` are those of `grid`, such as `dt` and `time`.
    """

    def __init__(
        self, *observables: Observable, labels: Any = None, dtype: DTypeLike | None = None, **options: Any
    ) -> None:
        if not observables or not all(isinstance(item, Observable) for item in observables):
            raise UsageError('a dataset is made of observables, such as nirflow.open(url)["lif1"]["spikes"]')
        self.observables, self.dtype, self.options = observables, dtype, options
        self.labels = None if labels is None else np.asarray(labels)
        if self.labels is not None and not self.labels.ndim:
            raise UsageError('labels have a row for each sample, as doc.sample_columns["label"] does')
        counts = [item.n_samples for item in observables] + ([] if self.labels is None else [len(self.labels)])
        if len(set(counts)) > 1:
            raise UsageError(f"the observables and labels must have one number of samples, found {counts}")
        self._batch([])  # a wrong option should fail here, not in a worker

    def __len__(self) -> int:
        return self.observables[0].n_samples

    def __getitem__(self, index: Any) -> Any:
        """One item; or for a list or a slice, a whole batch, already stacked."""
        if isinstance(index, slice) or np.ndim(index):
            batch = self._batch(index)
            return batch[0] if len(batch) == 1 else tuple(batch)
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Several items in one read. `DataLoader` calls this for each batch."""
        batch = self._batch(indices)
        return list(batch[0]) if len(batch) == 1 else list(zip(*batch))

    def _typed(self, grid: Values) -> Values:
        typed = grid.astype(self.dtype or grid.dtype, copy=False)
        if typed.dtype.kind in "iu" and not np.can_cast(grid.dtype, typed.dtype) and (typed != grid).any():
            raise DataError(
                f"{grid.flat[(typed != grid).argmax()]} does not fit in {typed.dtype}; ask for a wider dtype"
            )
        return typed

    def _batch(self, samples: Any) -> list[Any]:
        grids = [item.grid(samples=samples, **self.options) for item in self.observables]
        grids = [self._typed(grid) for grid in grids]
        return grids + (
            []
            if self.labels is None
            else [self.labels[samples if isinstance(samples, slice) else np.asarray(samples, int)]]
        )
