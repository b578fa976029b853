"""The stage `eden`, after Vargaftik et al., "EDEN: Communication-Efficient and Robust Distributed Mean
Estimation for Federated Learning", ICML 2022.

A random rotation makes any vector look Gaussian, so one fixed quantiser suits all, and a scale removes the bias.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from nirflow.storage.array import Values
from nirflow.storage.errors import UsageError
from nirflow.tasks.stages.base import ArrayStage
from nirflow.tasks.stages.numbers import form, formed, real

_LONGEST, _SHORTEST = 2**16, 64  # values rotated together; fewer than the shortest are kept as they are
_REACH, _CELLS = 8.0, 2**16  # the table from a rotated value to its nearest level


@dataclass(frozen=True, kw_only=True)
class Eden(ArrayStage):
    """Rotates at random and rounds to `bits` bits a value, so that the mean of many is unbiased."""

    name = "eden"
    lossy = True
    bits: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.bits <= 8 or self.seed < 0:
            raise UsageError(f"eden takes 1 to 8 bits and a seed of zero or more, found {self.bits} and {self.seed}")

    def forward(self, data: Any) -> tuple[Values, Any]:
        values, random = real(data), self.random(self.seed)
        levels, nearest = _quantiser(self.bits)
        codes, scales = np.empty(values.size - values.size % _SHORTEST, np.uint8), []
        for piece in _pieces(values.size):
            peak = float(np.abs(values[piece]).max()) or 1.0
            unit = (values[piece] / peak).astype(np.float32, copy=False)
            energy = float(np.square(unit).sum())
            for signs in _signs(random, unit.size):
                unit = _hadamard(unit * signs)
            unit *= np.float32(1 / math.sqrt(unit.size * energy) if energy else 0)  # now of variance 1
            cells = (unit * np.float32(_CELLS / 2 / _REACH) + np.float32(_CELLS / 2)).astype(np.intp)
            codes[piece] = nearest.take(cells, mode="clip")
            aligned = float((levels.take(codes[piece]) * unit).sum())
            scales.append([peak, math.sqrt(energy / unit.size) / aligned if energy else 0.0])
        planes = (
            codes if self.bits == 8 else np.concatenate([np.packbits(codes >> bit & 1) for bit in range(self.bits)])
        )
        return planes, form(data) | {
            "scales": np.array(scales),
            "rest": np.asarray(data).reshape(-1)[codes.size :].copy(),
        }

    def backward(self, data: Any, metadata: Any) -> Values:
        codes, random = data, self.random(self.seed)
        if self.bits < 8:
            planes = data.reshape(self.bits, data.size // self.bits)
            codes = functools.reduce(np.bitwise_or, (np.unpackbits(plane) << bit for bit, plane in enumerate(planes)))
        parts = []
        for piece, (peak, scale) in zip(_pieces(codes.size), metadata["scales"], strict=True):
            unit = _quantiser(self.bits)[0].take(codes[piece])
            for signs in reversed(_signs(random, unit.size)):
                unit = _hadamard(unit) * signs
            with np.errstate(over="ignore"):
                parts.append(formed(np.nan_to_num(unit * scale * peak, copy=False), metadata | {"shape": [-1]}))
        return np.concatenate([*parts, metadata["rest"]], dtype=metadata["rest"].dtype).reshape(metadata["shape"])


def _pieces(size: int) -> Iterator[slice]:
    """Lengths that are powers of two, from long to short."""
    start = 0
    while size - start >= _SHORTEST:
        length = min(_LONGEST, 1 << (size - start).bit_length() - 1)
        yield slice(start, start := start + length)


def _signs(random: np.random.PCG64, size: int) -> list[Values]:
    """Two rounds, because one leaves a sparse vector far from Gaussian."""
    bits = np.unpackbits(random.random_raw(size // 32).astype("<u8").view(np.uint8)).view(np.int8)
    return list((1 - 2 * bits).astype(np.float32).reshape(2, size))


def _hadamard(values: Values) -> Values:
    """Not normalised, and overwrites its argument. Only adds, so every machine gets the same bits."""
    spare, half = np.empty_like(values), values.size // 2
    for _ in range(values.size.bit_length() - 1):
        np.add(values[0::2], values[1::2], out=spare[:half])
        np.subtract(values[0::2], values[1::2], out=spare[half:])
        values, spare = spare, values
    return values


@functools.cache
def _quantiser(bits: int) -> tuple[Values, Values]:
    """Lloyd's levels for a standard Gaussian, rounded so that no library's last digit shows, and the table."""
    count, normal = 2**bits, NormalDist()
    levels = np.array([NormalDist(0, math.sqrt(3)).inv_cdf((i + 0.5) / count) for i in range(count)])
    for _ in range(40):
        edges = [-math.inf, *(levels[:-1] + levels[1:]) / 2, math.inf]
        levels = -np.diff([normal.pdf(edge) for edge in edges]) / np.diff([normal.cdf(edge) for edge in edges])
    levels = levels.round(4)
    centres = (np.arange(_CELLS) + 0.5 - _CELLS / 2) * (2 * _REACH / _CELLS)
    return levels.astype(np.float32), np.searchsorted((levels[:-1] + levels[1:]) / 2, centres).astype(np.uint8)
