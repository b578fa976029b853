"""This module serves the samples of a recording for training."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nirflow.storage.arrays.base import Array, Values, is_numeric
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.observables import GRID_OPTIONS, Grid, Observable, refuse_unknown
from nirflow.storage.model.padding import unpadded
from nirflow.storage.model.signature import signature
from nirflow.storage.model.time import seconds
from nirflow.storage.options import spelled_errors
from nirflow.storage.parallel.executor import InlineExecutor
from nirflow.storage.views import read_grid
from nirflow.storage.views.bin_stats import counts_dtype
from nirflow.storage.views.indexing import to_indices, window_in_seconds
from nirflow.storage.views.infer_kind import kind_of
from nirflow.storage.views.kernels import count_dtype


class Dataset:
    """This is a map-style dataset, as PyTorch's `DataLoader` takes it, under fork and under spawn.

    An item is one sample of each observable as a (time, neuron...) array, followed by its label if there
    are `labels`; a lone array is not put in a tuple. `options` are those of `grid`, such as `dt` and `time`.
    Every batch of an observable has one dtype, which without `dtype` may take a pass over it to find.
    """

    @spelled_errors()
    def __init__(
        self, *observables: Observable, labels: Any = None, dtype: DTypeLike | None = None, **options: Any
    ) -> None:
        if not observables or not all(isinstance(item, Observable) for item in observables):
            raise UsageError('a dataset is made of observables, such as nirflow.open(url)["lif1"]["spikes"]')
        refuse_unknown(options, (*GRID_OPTIONS, "labels", "dtype"))
        read_grid.refuse_unused_rule(observables, options.get("reduce"))
        self.observables, self.dtype, self.options = observables, _numeric_dtype(dtype), options
        self.labels = None if labels is None else np.asarray(labels)
        if self.labels is not None and not self.labels.ndim:
            raise UsageError('labels have a row for each sample, as doc.sample_columns["label"] does')
        counts = [item.n_samples for item in observables] + ([] if self.labels is None else [len(self.labels)])
        if len(set(counts)) > 1:
            raise UsageError(f"the observables and labels must have one number of samples, found {counts}")
        starts = sorted({signature(item)["start"] for item in observables})
        if len(starts) > 1 and window_in_seconds(options.get("time"))[0] < starts[-1]:
            remedy = f"give a window that all cover, as in time=({starts[-1]}, None)"
            raise UsageError(f"the observables start at {starts} s, so their steps would not line up; {remedy}")
        for item in observables:
            self._grid(item, [])  # a wrong option should fail here, not in a worker
        self.dtypes = [self._own_dtype(item) if self.dtype is None else self.dtype for item in observables]

    def __len__(self) -> int:
        return self.observables[0].n_samples

    def __getitem__(self, index: Any) -> Any:
        """Return one item or, for a list, a slice or a mask, a whole batch that is already stacked."""
        if isinstance(index, slice) or np.ndim(index):
            batch = self._batch(index)
            return batch[0] if len(batch) == 1 else tuple(batch)
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return several items in one read. `DataLoader` calls this for each batch."""
        batch = self._batch(indices)
        return list(batch[0]) if len(batch) == 1 else list(zip(*batch))

    @spelled_errors()
    def _batch(self, pick: Any) -> list[Any]:
        samples = to_indices(pick, len(self), "sample")
        grids = [_cast_exactly(self._grid(item, samples), dtype) for item, dtype in zip(self.observables, self.dtypes)]
        return grids if self.labels is None else [*grids, self.labels[np.array(samples, int)]]

    def _grid(self, item: Observable, samples: Sequence[int]) -> Values:
        dt, time, neurons, rule, clip = map(self.options.get, GRID_OPTIONS)
        return read_grid.grid(item, dt, samples, time, neurons, rule, bool(clip))

    def _own_dtype(self, item: Observable) -> np.dtype[Any]:
        """Return an observable's dtype. Counts that binning makes get the least unsigned type that holds them all."""
        rule = self.options.get("reduce")
        array, steps = read_grid.as_grid(item, self.options.get("dt"), rule, bool(self.options.get("clip")), np.uint8)
        if isinstance(item, Grid):
            is_summed = array is not item.data and rule in (None, "sum") and array.dtype.kind in "iu"
            may_shrink = is_summed and array.dtype != np.uint8 and kind_of(item) == "spikes"
            return _least_dtype(array) if may_shrink else array.dtype
        if item.value is not None or getattr(array, "is_own_grid", False):
            return array.dtype
        item = unpadded(item)
        if item.grid_dtype == "bool" and item.dt and steps.dt <= 255 * seconds(item.dt):
            return array.dtype
        return counts_dtype(item, steps.dt, InlineExecutor())


def _numeric_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    with suppress(TypeError, ValueError):
        if is_numeric(found := np.dtype(dtype)):
            return found
    raise UsageError(f"dtype is one of NumPy's types of numbers, such as float32; found {dtype!r}")


def _least_dtype(counts: Array) -> np.dtype[Any]:
    most = 0
    for values in counts.read_slabs():
        if values.min() < 0:
            return counts.dtype
        most = max(most, int(values.max()))
    return count_dtype(most)


def _cast_exactly(grid: Values, dtype: np.dtype[Any]) -> Values:
    typed = grid.astype(dtype, copy=False)
    if dtype.kind in "iu" and not np.can_cast(grid.dtype, dtype) and (wrong := typed != grid).any():
        raise DataError(f"{grid.flat[wrong.argmax()]} does not fit in {dtype}; ask for a dtype that holds it")
    return typed
