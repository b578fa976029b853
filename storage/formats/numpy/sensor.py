"""This module works out the shape of the neurons of tonic's events, which no file states."""

import math

from nirflow.storage import limits
from nirflow.storage.errors import DataError
from nirflow.storage.model.hints import Hints

Sizes = dict[str, int]
"""It has the length of each neuron axis by its field, in the order p, y, x."""

_MOST_NEURONS = 2**62
_MOST_FACTORED = 2**40


def sensor_of(extent: Sizes, is_one_polarity: bool, hints: Hints, assumed: list[str]) -> Sizes:
    """Return the sensor's shape, given the least one that holds the events.

    Only --neurons can say that one polarity is no axis.
    """
    if hints.sensor and ("y" in extent or hints.sensor[1] == 1):
        sizes = _from_sensor(extent, *hints.sensor)
        if is_one_polarity and hints.neurons == math.prod(hints.sensor):
            del sizes["p"]
    elif hints.neurons:
        sizes = _from_count(extent, is_one_polarity, hints.neurons)
    else:
        sizes = extent
        option = f"--sensor is {extent['x']}x{extent['y']}" if "y" in extent else f"--neurons is {_count(extent)}"
        may_be_line = is_one_polarity and "y" not in extent
        advice = ", and --neurons would make a line of channels of them" if may_be_line else ""
        assumed.append(f"{option}, the extent of the events: {_show(extent)}{advice}")
    if _count(sizes) >= _MOST_NEURONS:
        raise DataError(f"{_show(sizes)} is too many neurons to number")
    return sizes


def _from_sensor(extent: Sizes, width: int, height: int) -> Sizes:
    if extent["x"] > width or extent.get("y", 1) > height:
        reach = " and ".join(f"{name} = {extent[name] - 1}" for name in ("x", "y") if name in extent)
        raise DataError(f"some events lie outside --sensor {width}x{height}: they reach {reach}")
    return ({"p": extent["p"]} if "p" in extent else {}) | {"y": height, "x": width}


def _from_count(extent: Sizes, is_one_polarity: bool, neurons: int) -> Sizes:
    """Take the count only where a single shape of that size holds the events."""
    flat = {name: size for name, size in extent.items() if name != "p"}
    if "y" not in extent:
        fitting = _shapes(flat if is_one_polarity else extent, neurons)
    elif neurons == _count(extent) and not is_one_polarity:
        fitting = [extent]
    else:
        limits.check(neurons, _MOST_FACTORED, "--neurons")
        fitting = _shapes(extent, neurons) + (_shapes(flat, neurons) if is_one_polarity else [])
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        problem = f"does not fix the sensor's shape, which may be {_show(fitting[0])} or {_show(fitting[-1])}"
    else:
        problem = f"is not the size of a sensor that holds the events, which span {_show(extent)}"
    raise DataError(f"--neurons {neurons} {problem}; give --sensor with its width and height (such as 346x260)")


def _shapes(extent: Sizes, neurons: int) -> list[Sizes]:
    """Return each shape of so many neurons that has these fields and polarities, and is at least as large."""
    pixels, rest = divmod(neurons, extent.get("p", 1))
    shapes = [extent | {"x": pixels}]
    if "y" in extent:
        short = [side for side in range(1, math.isqrt(pixels) + 1) if pixels % side == 0]
        heights = sorted({*short, *(pixels // side for side in short)})
        shapes = [extent | {"y": height, "x": pixels // height} for height in heights]
    return [shape for shape in shapes if not rest and all(shape[name] >= size for name, size in extent.items())]


def _count(sizes: Sizes) -> int:
    return math.prod(sizes.values())


def _show(sizes: Sizes) -> str:
    return f"({', '.join(sizes)}) = {tuple(sizes.values())}" if len(sizes) > 1 else f"{sizes['x']} in x"
