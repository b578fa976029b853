"""This module defines lazy arrays, which are the leaves of every document."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from nirflow.storage.arrays.indexing import indexed
from nirflow.storage.arrays.regions import Region, Shape, cells, extent, grown, shifted, whole
from nirflow.storage.errors import DataError
from nirflow.storage.limits import MIB

Values = NDArray[Any]

SLAB = 2 * MIB
"""A reader takes this many bytes at a time when it has to rearrange what it reads."""


class LikeNumPy(NDArrayOperatorsMixin, ABC):
    """This mixin acts as a read-only NumPy array of the same values would. An operator or a ufunc reads them all."""

    __hash__ = object.__hash__

    @property
    @abstractmethod
    def _array(self) -> "Array": ...

    @property
    def ndim(self) -> int:
        return len(self._array.shape)

    @property
    def size(self) -> int:
        return math.prod(self._array.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._array.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        return np.asarray(self._array.read(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(item, LikeNumPy) for item in written):
            raise ValueError("a lazy array is read-only; np.asarray gives a copy that can be changed")
        return getattr(ufunc, method)(*map(_loaded, inputs), **{name: _loaded(x) for name, x in options.items()})

    # Unlike the ufunc, NumPy's operator also compares records, and numbers with text.
    def __eq__(self, other: object) -> Any:
        return self._array.read() == _loaded(other)

    def __ne__(self, other: object) -> Any:
        return self._array.read() != _loaded(other)

    def __contains__(self, value: object) -> bool:
        return _loaded(value) in self._array.read()

    def __bool__(self) -> bool:
        if (size := self._array.size) != 1:
            raise ValueError(f"the truth value of an array of {size} elements is ambiguous; use np.any or np.all")
        return bool(self._array.read())

    def __len__(self) -> int:
        if not self._array.ndim:
            raise TypeError("an array without axes has no length")
        return self._array.shape[0]

    def __iter__(self) -> Iterator[Any]:
        array, length = self._array, len(self)
        row = max(1, array.nbytes // max(1, length))
        step = max(1, min(array.block[0], max(array.min_read_bytes, 32 * SLAB) // row))
        step *= max(1, SLAB // (step * row))
        return (item for start in range(0, length, step) for item in array[start : start + step])

    def __getitem__(self, key: Any) -> Any:
        return indexed(self._array, key)


def _loaded(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, LikeNumPy) else value


class Array(LikeNumPy):
    """An Array has n dimensions and is read on demand. It pickles, so it holds no open file.

    `block` is the shape of the pieces that are cheapest to read. `min_read_bytes` is the size in bytes of the
    largest piece that a read has to hold whole, such as one compressed chunk.
    """

    is_on_own_disk = False
    """If true, its values lie in a scratch file, which another machine would have to make again."""

    def __init__(self, shape: Shape, dtype: DTypeLike, block: Shape | None = None, min_read_bytes: int = 0) -> None:
        self.shape = tuple(shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.block = (1,) * len(shape) if block is None else tuple(block)
        self.min_read_bytes = min_read_bytes

    @abstractmethod
    def read_into(self, region: Region, out: Values) -> None:
        """Fill `out`, which has the region's shape and this dtype, and is not empty."""

    def read_each(self, requests: Sequence[tuple[Region, Values]]) -> None:
        """Do `read_into` for several regions. An array on a remote store fetches them at once."""
        for region, out in requests:
            self.read_into(region, out)

    def slabs(self, region: Region) -> Iterator[tuple[Region, Region]]:
        """Cut `region` into pieces that are cheap to read and to hold. Yield each in the array and within `region`."""
        cell = grown(self.block, self.shape, SLAB // max(1, self.dtype.itemsize))
        return ((shifted(within, region), within) for _, _, within in cells(region, cell))

    def read_slabs(self) -> Iterator[Values]:
        """Yield all values, one slab at a time."""
        return (self.read(box) for box, _ in self.slabs(whole(self.shape)))

    def expect_transposed_reads(self) -> None:
        """Prepare for reads that cut across the rows. Only an array that reads ahead along them has to."""

    def read(self, region: Region | None = None) -> Values:
        """Return the values in `region`, or all of them, as a new array."""
        region = whole(self.shape) if region is None else region
        # Copying leaves the gaps between fields alone, and they must not hold stray memory.
        out = (np.zeros if self.dtype.names else np.empty)(extent(region), self.dtype)
        if out.size:
            self.read_into(region, out)
        return out

    @property
    def is_text(self) -> bool:
        """Tell whether the elements are `str` or `bytes` of any length, as a graph's edges are."""
        return self.dtype.kind == "O"

    @property
    def _array(self) -> "Array":
        return self

    def __repr__(self) -> str:
        return f"<Array {self.dtype} {self.shape}>"


class InMemory(Array):
    def __init__(self, values: Values) -> None:
        super().__init__(values.shape, values.dtype)
        self.values = values

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = view_of(self.values, region)


class ForeignArray(Array):
    """This array wraps another library's lazy array: an h5py dataset, or a Zarr or Dask array."""

    def __init__(self, inner: Any) -> None:
        block = getattr(inner, "chunksize", None)
        if not block and inner.chunks and all(isinstance(size, int) for size in inner.chunks):
            block = inner.chunks
        super().__init__(inner.shape, inner.dtype, block or None)
        self.inner = inner

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = self.inner[region]


class Converted(Array):
    """This array is another's values cast to `dtype`, and multiplied by `factor` unless that is 1."""

    def __init__(self, inner: Array, dtype: DTypeLike, factor: float = 1) -> None:
        super().__init__(inner.shape, dtype, inner.block, inner.min_read_bytes)
        self.inner, self.factor = inner, factor

    def read_into(self, region: Region, out: Values) -> None:
        if self.factor == 1:
            out[...] = self.inner.read(region)
        else:
            np.multiply(self.inner.read(region), self.factor, out=out, dtype=self.dtype, casting="unsafe")


class Elementwise(Array):
    """This array is `function` of another's values. The function pickles, and takes `working_bytes` for a slab."""

    def __init__(self, inner: Array, dtype: DTypeLike, function: Callable[[Values], Any], working_bytes: int) -> None:
        super().__init__(inner.shape, dtype, inner.block, inner.min_read_bytes + working_bytes)
        self.inner, self.function = inner, function

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.slabs(region):
            out[within] = self.function(self.inner.read(box))


class Flattened(Array):
    """This view joins the neuron axes of a (sample, time, neuron...) array into one."""

    def __init__(self, inner: Array) -> None:
        self.inner = inner
        self.row = math.prod(inner.shape[3:])
        shape = (*inner.shape[:2], inner.shape[2] * self.row)
        block = (*inner.block[:2], max(1, inner.block[2] * self.row))
        super().__init__(shape, inner.dtype, block, inner.min_read_bytes + 2 * self.row * inner.dtype.itemsize)

    def read_each(self, requests: Sequence[tuple[Region, Values]]) -> None:
        if self.inner.ndim == 3:
            return self.inner.read_each(requests)
        super().read_each(requests)

    def read_into(self, region: Region, out: Values) -> None:
        neurons = region[2]
        rows = slice(neurons.start // self.row, -(-neurons.stop // self.row))
        box = (*region[:2], rows, *whole(self.inner.shape[3:]))
        skipped = neurons.start - rows.start * self.row
        if out.flags.c_contiguous and out.size == math.prod(extent(box)):
            self.inner.read_into(box, out.reshape(extent(box)))
        else:
            out[...] = self.inner.read(box).reshape(*out.shape[:2], -1)[..., skipped : skipped + out.shape[2]]


class Unflattened(Array):
    """This view gives the neurons of a (sample, time, neuron) array a shape of several axes."""

    def __init__(self, inner: Array, neurons: Shape) -> None:
        self.inner, self.row = inner, math.prod(neurons[1:])
        block = (*inner.block[:2], -(-inner.block[2] // max(1, self.row)), *(max(1, size) for size in neurons[1:]))
        super().__init__((*inner.shape[:2], *neurons), inner.dtype, block, inner.min_read_bytes)

    def read_into(self, region: Region, out: Values) -> None:
        if out.flags.c_contiguous and out.shape[3:] == self.shape[3:]:
            return self.inner.read_into(self._rows(region), out.reshape(*out.shape[:2], -1))
        for box, within in self.slabs(region):
            rows = self.inner.read(self._rows(box)).reshape(*extent(box)[:3], *self.shape[3:])
            out[within] = rows[:, :, :, *box[3:]]

    def _rows(self, region: Region) -> Region:
        return (*region[:2], slice(region[2].start * self.row, region[2].stop * self.row))


class ByteBudget:
    """A ByteBudget counts the bytes that several holders may still keep between them."""

    def __init__(self, nbytes: int) -> None:
        self.left = nbytes

    def take(self, nbytes: int) -> bool:
        """Take so many bytes if they are left, and tell whether they were."""
        if fits := nbytes <= self.left:
            self.left -= nbytes
        return fits


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Tell whether `dtype` holds numbers. Types that a library adds to NumPy, such as bfloat16, count too."""
    return dtype.kind in "biufc" or dtype.isbuiltin == 2


def as_array(value: Any, name: str) -> Array:
    """Wrap any library's array of numbers or text, without a copy."""
    if isinstance(value, Array):
        return value
    if isinstance(value, LikeNumPy):
        return value._array
    if isinstance(value, np.ma.MaskedArray):
        raise DataError(f"{name} is a masked array; store its data and its mask as two arrays")
    if hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind in "biufc":
        return ForeignArray(value)
    values = np.asarray(value)
    values = values.astype(object) if values.dtype.kind == "T" else values
    if values.dtype.hasobject and {type(item) for item in values.flat} not in ({str}, {bytes}, set()):
        raise DataError(f"{name} is an array of Python objects; expected numbers or text")
    return InMemory(values)


def view_of(values: Values, region: Region) -> Values:
    """Return a view of `region`, even where there are no axes and indexing would give a scalar."""
    return values[region] if region else values


def same_bits(a: Values, b: Values) -> NDArray[np.bool_]:
    """Compare two arrays of one dtype elementwise, so that NaN equals itself and -0.0 is not 0.0."""
    if a.dtype.kind == "O":
        return np.asarray(a == b)
    if a.dtype.kind == "f" and a.dtype.itemsize > 8:  # a long double is padded with whatever was in memory
        return np.asarray(((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b)))
    size = a.dtype.itemsize
    bits = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    return np.asarray(a.view(bits) == b.view(bits))
