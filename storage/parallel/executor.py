"""This module lets storage code have work done without knowing the engine."""

import os
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Executor(Protocol):
    def each(self, work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], cost: int) -> None:
        """Do `work` on every item, holding about `cost` bytes each, and hand the results to `take` in order.

        `work` and the items must pickle. `take` runs in this process, one call at a time.
        """


class InlineExecutor:
    """This executor does the work in the calling thread."""

    def each(self, work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], cost: int) -> None:
        for item in items:
            take(work(item))
