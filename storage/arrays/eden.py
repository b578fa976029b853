"""This module does the arithmetic of Vargaftik et al., "EDEN: Communication-Efficient and Robust Distributed Mean
Estimation for Federated Learning", ICML 2022.

A random rotation makes any vector look Gaussian, so one fixed quantiser suits all, and a scale removes the bias.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from nirflow.storage.arrays.base import Values

_LONGEST = 2**16  # values rotated together
_REACH, _CELLS = 8.0, 2**16  # the table from a rotated value to its nearest level


class Quantiser:
    """A Quantiser has `levels` that suit a standard Gaussian. A rotation is the signs for each of two rounds."""

    def __init__(self, levels: Values) -> None:
        centres = (np.arange(_CELLS) + 0.5 - _CELLS / 2) * (2 * _REACH / _CELLS)
        self.levels = levels.astype(np.float32)
        self.nearest = np.searchsorted((levels[:-1] + levels[1:]) / 2, centres).astype(np.uint8)

    def encode(self, values: Values, rotation: Sequence[Values]) -> tuple[Values, float, float]:
        """Return the codes, and two factors for what `decode` gives, whose product might overflow."""
        peak = float(np.abs(values).max()) or 1.0
        unit = (values / peak).astype(np.float32, copy=False)
        energy = float(np.square(unit).sum())
        for signs in rotation:
            unit = _hadamard(unit * signs)
        unit *= np.float32(1 / math.sqrt(unit.size * energy) if energy else 0)  # now of variance 1
        cells = (unit * np.float32(_CELLS / 2 / _REACH) + np.float32(_CELLS / 2)).astype(np.intp)
        codes = self.nearest.take(cells, mode="clip")
        aligned = float((self.levels.take(codes) * unit).sum())
        return codes, peak, math.sqrt(energy / unit.size) / aligned if energy else 0.0

    def decode(self, codes: Values, rotation: Sequence[Values]) -> Values:
        unit: Values = self.levels.take(codes)
        for signs in reversed(rotation):
            unit = _hadamard(unit) * signs
        return unit


def power_of_two_slices(size: int) -> Iterator[slice]:
    """Cut `size` positions into slices whose lengths are powers of two, from long to short."""
    start = 0
    while start < size:
        length = min(_LONGEST, 1 << (size - start).bit_length() - 1)
        yield slice(start, start + length)
        start += length


def to_planes(codes: Values, bits: int, order: Literal["big", "little"]) -> Values:
    """Pack the lowest bit of every code, then the next bit, and so on."""
    return np.concatenate([np.packbits(codes >> bit & 1, bitorder=order) for bit in range(bits)])


def from_planes(planes: Values, order: Literal["big", "little"]) -> Values:
    """Return the codes, given one packed row for each bit."""
    rows = (np.unpackbits(plane, bitorder=order) << bit for bit, plane in enumerate(planes))
    return functools.reduce(np.bitwise_or, rows)


def _hadamard(values: Values) -> Values:
    """Transform `values` without normalising, overwriting them. It only adds, so every machine gets the same bits."""
    spare, half = np.empty_like(values), values.size // 2
    for _ in range(values.size.bit_length() - 1):
        np.add(values[0::2], values[1::2], out=spare[:half])
        np.subtract(values[0::2], values[1::2], out=spare[half:])
        values, spare = spare, values
    return values
