"""This module holds the encodings that only rearrange bytes: `bytes`, `gzip` and `random-shift`."""

import math
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import UsageError
from nirflow.tasks.stages.base import ArrayStage
from nirflow.tasks.stages.numbers import form_of


def _to_bytes(data: Any) -> tuple[bytes, dict[str, Any]]:
    return (bytes(data), {}) if isinstance(data, bytes | bytearray) else (np.asarray(data).tobytes(), form_of(data))


def _from_bytes(data: Any, metadata: dict[str, Any]) -> bytes | Values:
    if "dtype" not in metadata:
        return bytes(data)
    return np.frombuffer(data, dtypes.from_json(metadata["dtype"])).reshape(metadata["shape"]).copy()


@dataclass(frozen=True, kw_only=True)
class Bytes(ArrayStage):
    """Stores an array as its bytes."""

    name = "bytes"
    lossy = False

    def forward(self, data: Any) -> tuple[bytes, Any]:
        return _to_bytes(data)

    def backward(self, data: Any, metadata: Any) -> Any:
        return _from_bytes(data, metadata)


@dataclass(frozen=True, kw_only=True)
class Gzip(ArrayStage):
    """Compresses an array or bytes with gzip."""

    name = "gzip"
    lossy = False
    level: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.level <= 12:
            raise UsageError(f"gzip's level is 0 to 12, found {self.level}")

    def forward(self, data: Any) -> tuple[bytes, Any]:
        raw, metadata = _to_bytes(data)
        return bytes(imagecodecs.gzip_encode(raw, self.level)), metadata | {"size": len(raw)}

    def backward(self, data: Any, metadata: Any) -> Any:
        limits.check(metadata["size"], 1100 * len(data), "the size that gzip data claims")
        return _from_bytes(imagecodecs.gzip_decode(data, out=metadata["size"]), metadata)


@dataclass(frozen=True, kw_only=True)
class RandomShift(ArrayStage):
    """Adds seeded noise to each byte, so that no bit is lost. The seed is stored, so this hides nothing."""

    name = "random-shift"
    lossy = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise UsageError(f"a seed is zero or more, found {self.seed}")

    def forward(self, data: Any) -> tuple[Values, Any]:
        raw, metadata = _to_bytes(data)
        return np.frombuffer(raw, np.uint8) + self._noise(len(raw)), metadata

    def backward(self, data: Any, metadata: Any) -> Any:
        return _from_bytes(data - self._noise(data.size), metadata)

    def _noise(self, size: int) -> Values:
        return self.random(self.seed).random_raw(math.ceil(size / 8)).astype("<u8").view(np.uint8)[:size]
