"""This module holds the stage `eden`."""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from nirflow.storage.arrays import eden
from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import UsageError
from nirflow.tasks.stages.base import ArrayStage
from nirflow.tasks.stages.numbers import flat_floats, form_of, restore_form

_SHORTEST = 64  # at least this many values are rotated together; fewer are kept as they are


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
        values, random = flat_floats(data), self.random(self.seed)
        codes, scales = np.empty(values.size - values.size % _SHORTEST, np.uint8), []
        for span in eden.power_of_two_slices(codes.size):
            codes[span], *scale = _quantiser(self.bits).encode(values[span], _signs(random, span.stop - span.start))
            scales.append(scale)
        planes = codes if self.bits == 8 else eden.to_planes(codes, self.bits, "big")
        rest = np.asarray(data).reshape(-1)[codes.size :].copy()
        return planes, form_of(data) | {"scales": np.array(scales), "rest": rest}

    def backward(self, data: Any, metadata: Any) -> Values:
        random = self.random(self.seed)
        codes = data if self.bits == 8 else eden.from_planes(data.reshape(self.bits, data.size // self.bits), "big")
        parts = []
        for span, (peak, scale) in zip(eden.power_of_two_slices(codes.size), metadata["scales"], strict=True):
            unit = _quantiser(self.bits).decode(codes[span], _signs(random, span.stop - span.start))
            with np.errstate(over="ignore"):
                parts.append(restore_form(np.nan_to_num(unit * scale * peak, copy=False), metadata | {"shape": [-1]}))
        return np.concatenate([*parts, metadata["rest"]], dtype=metadata["rest"].dtype).reshape(metadata["shape"])


def _signs(random: np.random.PCG64, size: int) -> list[Values]:
    """Return random signs for two rounds of rotation, because one leaves a sparse vector far from Gaussian."""
    bits = np.unpackbits(random.random_raw(size // 32).astype("<u8").view(np.uint8)).view(np.int8)
    return list((1 - 2 * bits).astype(np.float32).reshape(2, size))


@functools.cache
def _quantiser(bits: int) -> eden.Quantiser:
    """Return Lloyd's levels for a standard Gaussian, rounded so that no library's last digit shows."""
    count, normal = 2**bits, NormalDist()
    levels = np.array([NormalDist(0, math.sqrt(3)).inv_cdf((i + 0.5) / count) for i in range(count)])
    for _ in range(40):
        edges = [-math.inf, *(levels[:-1] + levels[1:]) / 2, math.inf]
        levels = -np.diff([normal.pdf(edge) for edge in edges]) / np.diff([normal.cdf(edge) for edge in edges])
    return eden.Quantiser(levels.round(4))
