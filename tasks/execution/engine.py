"""This module runs work on Dask's threads or on its cluster, with no more in flight than the memory has room for."""

import copy
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nirflow.storage.arrays import buffers
from nirflow.storage.errors import Cancelled, UsageError
from nirflow.storage.files.location import Location
from nirflow.storage.limits import MIB
from nirflow.storage.parallel import processes
from nirflow.storage.parallel.executor import InlineExecutor, R, T, cores
from nirflow.tasks.execution.memory import HeapTrimmer, MemoryBudget
from nirflow.tasks.execution.threads import map_ordered
from nirflow.tasks.execution.units import parse_size, show_size

if TYPE_CHECKING:
    from nirflow.tasks.execution.cluster import Cluster


class Engine:
    """This is a run's `Executor`. With a `scheduler`, `memory` is for each process, and `workers` caps the tasks."""

    def __init__(
        self,
        memory: str | int = "1GiB",
        workers: int | None = None,
        remote: bool = False,
        reserved: int = 0,
        scheduler: str | None = None,
    ) -> None:
        self.budget = MemoryBudget(parse_size(memory), workers or cores(), remote, reserved)
        self.most_tasks, self.scheduler, self.stopped = workers, scheduler, threading.Event()
        self.cluster: Cluster | None = None
        if self.budget.room < 4 * MIB:
            given, needed = show_size(self.budget.limit), show_size(self.budget.needed(4 * MIB))
            raise UsageError(f"memory of {given} is too little to start in; give at least {needed}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cluster": None, "stopped": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, stopped=threading.Event())

    @property
    def largest_block(self) -> int:
        return self.budget.largest_block

    def raise_if_cancelled(self) -> None:
        """Raise `Cancelled` once any thread has set `stopped`. This is checked before each task."""
        if self.stopped.is_set():
            raise Cancelled

    @contextmanager
    def connected(self, folder: Location | None, sources: Sequence[Location]) -> Iterator[None]:
        """Connect to the scheduler, if there is one. Its workers must see `sources`, and be able to write `folder`."""
        if self.scheduler is None:
            yield
            return
        from nirflow.tasks.execution.cluster import connected

        with connected(self.scheduler, folder, sources, self.most_tasks, self.raise_if_cancelled) as self.cluster:
            yield

    def with_reserved(self, nbytes: int) -> "Engine":
        """Return this engine with so much less room for tasks."""
        other = copy.copy(self)
        vars(other).update(vars(self), budget=replace(self.budget, reserved=self.budget.reserved + nbytes))
        return other

    def each(self, work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], cost: int) -> None:
        if self.cluster:
            return self.cluster.each(work, items, take, self.budget.with_transfer(cost), self.budget.room)
        return self.map_local(work, items, take, cost)

    def map_local(self, work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], cost: int) -> None:
        """Do as `each`, but in this process, so that nothing has to pickle."""

        def work_unless_stopped(item: T) -> R:
            self.raise_if_cancelled()
            return work(item)

        def take_and_trim(result: R) -> None:
            take(result)
            heap.check()

        processes.allow(self.budget.helpers)
        rest, slots = iter(items), self.budget.slots(cost)
        try:
            first = list(itertools.islice(rest, 2))
            if len(first) < 2:
                return InlineExecutor().each(work_unless_stopped, first, take, cost)
            heap, items = HeapTrimmer(slack=self.budget.room // 4), itertools.chain(first, rest)
            if slots < 2:
                return InlineExecutor().each(work_unless_stopped, items, take_and_trim, cost)
            map_ordered(work_unless_stopped, items, take_and_trim, slots, self.budget.threads)
        finally:
            buffers.release()
