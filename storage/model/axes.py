"""This module turns the axes that the user names into a grid's (sample, time, neuron...), and back."""

from collections.abc import Sequence

from nirflow.storage.arrays.base import Array
from nirflow.storage.arrays.transposed import transpose
from nirflow.storage.errors import DataError

_SEVERAL = "neuron..."
_ROLES = (
    dict.fromkeys(("sample", "batch", "trial"), "sample")
    | dict.fromkeys(("time", "step"), "time")
    | dict.fromkeys(("neuron", "unit", "channel", "height", "width", "x", "y", _SEVERAL), "neuron")
)


def roles(axes: Sequence[str], ndim: int) -> list[str] | None:
    """Return sample, time or neuron for each of `ndim` axes, or None if `axes` names another number."""
    found = [_ROLES.get(name.removesuffix("s"), "") for name in axes]
    if "" in found:
        raise DataError(f"--axes has the unknown name {axes[found.index('')]!r}; the names are {', '.join(_ROLES)}")
    if found.count("time") != 1 or found.count("sample") > 1 or axes.count(_SEVERAL) > 1:
        raise DataError(f"--axes must name time once, and sample and {_SEVERAL} at most once; found {','.join(axes)}")
    if _SEVERAL in axes:
        at = axes.index(_SEVERAL)
        found[at:at] = ["neuron"] * (ndim - len(axes))
    return found if len(found) == ndim else None


def mismatch(axes: Sequence[str], found: str) -> DataError:
    remedy = f"name each axis, or write {_SEVERAL} for several"
    return DataError(f"--axes {','.join(axes)} names {len(axes)}, but {found}; {remedy}")


def as_grid(array: Array, given: Sequence[str]) -> Array:
    """Order an array's axes by their `roles`. Without a sample or a neuron axis, there is one sample or neuron."""
    return transpose(array, _grid_order(given))


def as_saved(grid: Array, axes: Sequence[str]) -> Array | None:
    """Reverse `as_grid`, or return None if `axes` cannot have led to this shape."""
    for ndim in range(grid.ndim - 2, grid.ndim + 1):
        given = roles(axes, ndim)
        order = _grid_order(given) if given else []
        if len(order) == grid.ndim and all(size == 1 for size, axis in zip(grid.shape, order) if axis is None):
            return transpose(grid, map(order.index, range(ndim)))
    return None


def _grid_order(given: Sequence[str]) -> list[int | None]:
    order: list[int | None] = []
    for role in ("sample", "time", "neuron"):
        order += [axis for axis, name in enumerate(given) if name == role] or [None]
    return order
