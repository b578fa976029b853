"""This module works out what fits in the memory limit, and keeps freed memory from counting against it."""

import ctypes
import itertools
from dataclasses import dataclass, replace

import psutil

from nirflow.storage.errors import DataError
from nirflow.storage.limits import MIB
from nirflow.storage.parallel.processes import HELPER_BYTES
from nirflow.tasks.execution.units import show_size

_PROCESS = 72 * MIB  # Python with NumPy, Dask and the codecs loaded
_DRIVER = 96 * MIB  # a cloud driver, and the parts of one upload
_FETCHING = 24 * MIB  # per task: what `RemoteVolume.ranges` reads ahead, and the driver's copy

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(frozen=True)
class MemoryBudget:
    """This is the arithmetic of a memory limit. A task's `cost` is the bytes that it holds at most."""

    limit: int
    workers: int
    remote: bool
    """If true, tasks wait for requests, and hold what they fetch and upload."""
    reserved: int
    """The process holds so many bytes besides, such as Prefect's client."""

    @property
    def largest_block(self) -> int:
        """This depends on the limit alone, so that a run resumes with any number of workers and in any interface."""
        share = (self.limit - _PROCESS - HELPER_BYTES) // 8
        return min(1 << max(share, MIB).bit_length() - 1, 64 * MIB)

    @property
    def helpers(self) -> int:
        """There is room for so many helper processes."""
        return max(1, min(self.workers, self.limit // (256 * MIB)))

    @property
    def threads(self) -> int:
        return 4 * self.workers + 4 if self.remote else self.workers

    @property
    def room(self) -> int:
        """So many bytes are left for tasks. A batch of small documents is held beside them."""
        processes = _PROCESS + _DRIVER * self.remote + self.helpers * HELPER_BYTES
        return self.limit - processes - self.reserved - self.largest_block

    def with_transfer(self, cost: int) -> int:
        """Add what a remote task holds: it first fetches, then uploads, and the driver copies what it sends."""
        return cost + max(cost // 3, min(cost, _FETCHING)) if self.remote else cost

    def slots(self, cost: int) -> int:
        """Return how many tasks may be running, or waiting for their result to be taken."""
        return max(1, min(2 * self.threads, self.room // max(1, self.with_transfer(cost))))

    def peak(self, cost: int, tasks: int) -> int:
        """Return an upper estimate of the memory that so many tasks take, with the processes that they run in."""
        return self.limit - self.room + min(tasks, self.slots(cost)) * self.with_transfer(cost)

    def needed(self, cost: int) -> int:
        """Return the least limit, in steps of 16 MiB, with room for one task."""
        step, cost = 16 * MIB, self.with_transfer(cost)
        return next(n for n in itertools.count(cost - cost % step, step) if replace(self, limit=n).room >= cost)

    def fits(self, cost: int) -> bool:
        return self.with_transfer(cost) <= self.room

    def check_fits(self, cost: int, what: str) -> None:
        """Refuse work that does not fit, and say what it needs."""
        if not self.fits(cost):
            needed = self.needed(cost) // MIB
            raise DataError(f"{what} cannot be split to fit in {show_size(self.limit)}; it needs --memory {needed}MiB")


class HeapTrimmer:
    """This returns freed memory. Blosc's aligned buffers leave holes that glibc neither reuses nor returns unasked."""

    def __init__(self, slack: int) -> None:
        self.process, self.slack = psutil.Process(), slack
        self.tidy = self.process.memory_info().rss

    def check(self) -> None:
        if _trim and self.process.memory_info().rss > self.tidy + self.slack:
            _trim(0)
            self.tidy = self.process.memory_info().rss
