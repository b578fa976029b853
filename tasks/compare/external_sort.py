"""Sorts any number of keys in bounded memory: past a limit, sorted runs go to a temporary file."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from nirflow.tasks.compare.matching import Keys

_FENCE = 512  # of a run on disk, every so-manieth key stays in memory


class Ordered:
    """`stack` closes the file. `most` is how many keys may be held."""

    def __init__(self, parts: Iterable[Keys], dtype: np.dtype[Any], most: int, stack: ExitStack) -> None:
        self.dtype, self.file = dtype, None
        self.runs: list[tuple[int, int, Keys]] = []
        """Each one's place in the file, its length and its fences."""
        held, count = [np.zeros(0, dtype)], 0
        for part in parts:
            if count and count + len(part) > most:
                self.file = self.file or stack.enter_context(tempfile.TemporaryFile(prefix="nirflow-"))  # noqa: SIM115
                self._spill(self.file, _sorted(held))
                held, count = [], 0
            held.append(part)
            count += len(part)
        self.last = _sorted(held)

    def _spill(self, file: IO[bytes], keys: Keys) -> None:
        self.runs.append((file.tell(), len(keys), keys[::_FENCE].copy()))
        file.write(keys.data)
        file.flush()

    def between(self, start: int, stop: int) -> Keys:
        edges = np.array([start, stop]).clip(-1, np.iinfo(self.dtype).max).astype(self.dtype)
        parts = [self.last[slice(*self.last.searchsorted(edges))]]
        for place, length, fences in self.runs:
            assert self.file is not None
            low, high = ((fences.searchsorted(edges) - [1, 0]) * _FENCE).clip(0, length).tolist()
            size = self.dtype.itemsize
            keys = np.frombuffer(os.pread(self.file.fileno(), (high - low) * size, place + low * size), self.dtype)
            parts.append(keys[slice(*keys.searchsorted(edges))])
        return _sorted(parts) if self.runs else parts[0]


def edges(a: Ordered, b: Ordered, most: int) -> list[int]:
    """Keys that cut both into ranges which together have about `most`."""
    if not (a.runs or b.runs):
        return []
    fences = _sorted([fences for x in (a, b) for fences in (x.last[::_FENCE], *(run[2] for run in x.runs))])
    return list(np.unique(fences[:: max(1, most // _FENCE)]).tolist())


def _sorted(parts: list[Keys]) -> Keys:
    keys = np.concatenate(parts)
    keys.sort()
    return keys
