"""This module sorts any number of keys in bounded memory. Past a limit, sorted runs go to a temporary file."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from nirflow.tasks.compare.matching import Keys

_FENCE_SPACING = 512  # of a run on disk, one key in this many stays in memory, as a fence


class SortedKeys:
    """SortedKeys gives back any range of its keys in order. It holds up to `most` keys, and `stack` closes its file."""

    def __init__(self, parts: Iterable[Keys], dtype: np.dtype[Any], most: int, stack: ExitStack) -> None:
        self.dtype, self.file = dtype, None
        self.runs: list[tuple[int, int, Keys]] = []
        """Each run has its place in the file, its length and its fences."""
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
        self.runs.append((file.tell(), len(keys), keys[::_FENCE_SPACING].copy()))
        file.write(keys.data)
        file.flush()

    def between(self, start: int, stop: int) -> Keys:
        edges = np.array([start, stop]).clip(-1, np.iinfo(self.dtype).max).astype(self.dtype)
        parts = [self.last[slice(*self.last.searchsorted(edges))]]
        for place, length, fences in self.runs:
            assert self.file is not None
            low, high = ((fences.searchsorted(edges) - [1, 0]) * _FENCE_SPACING).clip(0, length).tolist()
            size = self.dtype.itemsize
            keys = np.frombuffer(os.pread(self.file.fileno(), (high - low) * size, place + low * size), self.dtype)
            parts.append(keys[slice(*keys.searchsorted(edges))])
        return _sorted(parts) if self.runs else parts[0]


def cut_points(a: SortedKeys, b: SortedKeys, most: int) -> list[int]:
    """Return keys that cut both into ranges which together have about `most` keys."""
    if not (a.runs or b.runs):
        return []
    fences = [a.last[::_FENCE_SPACING], b.last[::_FENCE_SPACING], *(fences for _, _, fences in a.runs + b.runs)]
    return list(np.unique(_sorted(fences)[:: max(1, most // _FENCE_SPACING)]).tolist())


def _sorted(parts: list[Keys]) -> Keys:
    keys = np.concatenate(parts)
    keys.sort()
    return keys
