"""This module shows arrays with their axes in another order."""

from collections.abc import Iterable, Iterator

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region


def transpose(array: Array, order: Iterable[int | None]) -> Array:
    """Make axis i the axis `order[i]`, or a new one of length 1 for None. Axes left out must have length 1."""
    axes = tuple(order)
    if isinstance(array, _Transposed):
        axes = tuple(None if axis is None else array.axes[axis] for axis in axes)
        array = array.inner
    return array if axes == tuple(range(array.ndim)) else _Transposed(array, axes)


def iter_values(array: Array) -> Iterator[Values]:
    """Yield all values, a little at a time, in the order that is cheapest to read."""
    array = array.inner if isinstance(array, _Transposed) else array
    return array.read_slabs() if array.size else iter(())


class _Transposed(Array):
    def __init__(self, inner: Array, axes: tuple[int | None, ...]) -> None:
        shape, block = (tuple(1 if a is None else sizes[a] for a in axes) for sizes in (inner.shape, inner.block))
        super().__init__(shape, inner.dtype, block, inner.min_read_bytes)
        self.inner: Array = inner
        self.axes: tuple[int | None, ...] = axes
        self.kept = [axis for axis in axes if axis is not None]
        if self.kept != sorted(self.kept):
            inner.expect_transposed_reads()

    def read_into(self, region: Region, out: Values) -> None:
        spans, inner = dict(zip(self.axes, region)), range(self.inner.ndim)
        view = out.squeeze(tuple(at for at, axis in enumerate(self.axes) if axis is None))
        view = view.transpose([self.kept.index(axis) for axis in sorted(self.kept)])
        view = view[(*(slice(None) if axis in spans else None for axis in inner), ...)]
        self.inner.read_into(tuple(spans.get(axis, slice(0, 1)) for axis in inner), view)
