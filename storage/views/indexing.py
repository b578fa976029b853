"""This module resolves a caller's choice of samples, neurons and time, and shares the reading among threads."""

import functools
import math
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from nirflow.storage.errors import UsageError
from nirflow.storage.limits import MIB
from nirflow.storage.model.observables import Pick, Window
from nirflow.storage.model.time import Steps, seconds_for
from nirflow.storage.parallel.executor import cores
from nirflow.storage.views.event_batches import Interval

R = TypeVar("R")


def to_indices(pick: Pick, size: int, name: str) -> Sequence[int]:
    if pick is None or isinstance(pick, slice):
        return range(size)[pick or slice(None)]
    indices = np.atleast_1d(pick)
    if indices.dtype.kind == "b" and indices.shape == (size,):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise UsageError(f"{name}s are picked by a number, a slice, a list of numbers or a mask; found {pick!r}")
    if (wrong := (indices < -size) | (indices >= size)).any():
        raise IndexError(f"there is no {name} {indices[wrong.argmax()]}; there are {size}")
    return [index % size for index in indices.tolist()]


def window_in_seconds(time: Window) -> Interval:
    if time is not None and (not isinstance(time, tuple | list) or len(time) != 2):
        raise UsageError(f'time is a pair of start and stop, such as (0.1, "250ms"); found {time!r}')
    start, stop = time or (None, None)
    first = -math.inf if start is None else seconds_for("time", start)
    last = math.inf if stop is None else seconds_for("time", stop)
    if not first <= last:
        raise UsageError(f"the time window ends before it starts: {time}")
    return first, last


def steps_in_window(steps: Steps, time: Window, count: int) -> slice:
    """Return the steps that a window touches."""
    start, stop = window_in_seconds(time)
    first = 0 if start == -math.inf else min(max(int(steps.of(np.array([start]))[0]), 0), count)
    last = count if stop == math.inf else min(steps.until(stop), count)
    return slice(first, max(first, last) if start < stop else first)


def runs(samples: Sequence[int]) -> list[tuple[slice, slice]]:
    """Return each run of consecutive samples as its place in `samples` and its place in the array."""
    found, start = [], 0
    for at in range(1, len(samples) + 1):
        if at == len(samples) or samples[at] != samples[at - 1] + 1:
            found.append((slice(start, at), slice(samples[start], samples[at - 1] + 1)))
            start = at
    return found


def map_in_threads(work: Callable[[slice], R], count: int, nbytes: int) -> list[R]:
    """Divide `count` items of about `nbytes` among threads. A data loader's workers are parallel already."""
    threads = 1 if multiprocessing.parent_process() else min(cores(), 16)
    parts = max(1, min(threads, count, count * nbytes // MIB))
    shares = [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    others = [_pool(os.getpid()).submit(work, share) for share in shares[1:]]
    return [work(shares[0]), *(other.result() for other in others)]


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Return this process's own pool, because threads do not survive a fork."""
    return ThreadPoolExecutor(16, thread_name_prefix="nirflow-read")
