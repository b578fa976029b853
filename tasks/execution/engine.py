"""Runs work on Dask's threads or on its cluster, with no more in flight than the memory limit has room for."""

import copy
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from nirflow.storage.arrays import buffers
from nirflow.storage.errors import Cancelled, DataError, UsageError
from nirflow.storage.files.location import Location
from nirflow.storage.limits import MIB
from nirflow.storage.parallel import processes as helpers
from nirflow.storage.parallel.executor import InlineExecutor, R, T, cores
from nirflow.tasks.execution.memory import HeapTrimmer
from nirflow.tasks.execution.units import parse_size, show_size

if TYPE_CHECKING:
    from nirflow.tasks.execution.cluster import Cluster


_PROCESS = 72 * MIB  # Python with NumPy, Dask and the codecs loaded
_DRIVER = 96 * MIB  # a cloud driver, and the parts of one upload
_FETCHING = 24 * MIB  # per task: what `RemoteVolume.ranges` reads ahead, and the driver's copy
_WINDOW = 512  # tasks per Dask graph
_GRACE = 2.0  # seconds that running tasks get after Ctrl-C


class Engine:
    """`remote` says that requests will be waited for. `resident` is what else this process holds for the job.

    With a `scheduler`, `memory` is for each process, and `workers` caps the tasks that are under way.
    """

    def __init__(
        self,
        memory: str | int = "1GiB",
        workers: int | None = None,
        remote: bool = False,
        resident: int = 0,
        scheduler: str | None = None,
    ) -> None:
        self.memory, self.remote = parse_size(memory), remote
        self.workers, self.limit = workers or cores(), workers
        self.scheduler, self.stopped = scheduler, threading.Event()
        self.cluster: Cluster | None = None
        self.resident = resident + _DRIVER * remote
        if self.room(self.memory) < 4 * MIB:
            needed = show_size(self.needed(4 * MIB))
            raise UsageError(f"memory of {show_size(self.memory)} is too little to start in; give at least {needed}")
        self.helpers = self._helpers(self.memory)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cluster": None, "stopped": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, stopped=threading.Event())

    def raise_if_cancelled(self) -> None:
        """Setting `stopped`, from any thread, ends the work before its next task."""
        if self.stopped.is_set():
            raise Cancelled

    @contextmanager
    def connected(self, folder: Location | None, sources: Sequence[Location]) -> Iterator[None]:
        """To the scheduler, if there is one, whose workers must all see `sources` and be able to write in `folder`."""
        if self.scheduler is None:
            yield
            return
        from nirflow.tasks.execution.cluster import connected

        with connected(self.scheduler, folder, sources, self.limit, self.raise_if_cancelled) as self.cluster:
            yield

    def with_reserved(self, nbytes: int) -> "Engine":
        """This engine, with so much less room for tasks."""
        other = copy.copy(self)
        vars(other).update(vars(self), resident=self.resident + nbytes)
        return other

    @property
    def largest_block(self) -> int:
        """Depends on `memory` alone, so that a run resumes with any number of workers and through any interface."""
        return _largest_block(self.memory)

    def room(self, memory: int) -> int:
        """What is left of `memory` for tasks. A batch of small documents is held beside them."""
        processes = _PROCESS + self.resident + self._helpers(memory) * helpers.HELPER_BYTES
        return memory - processes - _largest_block(memory)

    def needed(self, cost: int) -> int:
        """The least memory, in steps of 16 MiB, with room for one task."""
        step, cost = 16 * MIB, self._cost_with_transfer(cost)
        return next(memory for memory in itertools.count(cost - cost % step, step) if self.room(memory) >= cost)

    def fits(self, cost: int) -> bool:
        return self._cost_with_transfer(cost) <= self.room(self.memory)

    def check_fits(self, cost: int, what: str) -> None:
        if not self.fits(cost):
            needed = self.needed(cost) // MIB
            raise DataError(f"{what} cannot be split to fit in {show_size(self.memory)}; it needs --memory {needed}MiB")

    def peak(self, cost: int, tasks: int) -> int:
        """An upper estimate of the memory that so many tasks of this cost take, with the processes they run in."""
        return self.memory - self.room(self.memory) + min(tasks, self._slots(cost)) * self._cost_with_transfer(cost)

    def each(self, work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], cost: int) -> None:
        if self.cluster:
            return self.cluster.each(work, items, take, self._cost_with_transfer(cost), self.room(self.memory))
        return self.map_local(work, items, take, cost)

    def map_local(self, work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], cost: int) -> None:
        """`each`, in this process, so that nothing has to pickle."""

        def unless_stopped(item: T) -> R:
            self.raise_if_cancelled()
            return work(item)

        helpers.allow(self.helpers)
        try:
            self._each(unless_stopped, iter(items), take, cost)
        finally:
            buffers.release()

    def _each(self, work: Callable[[T], R], items: Iterator[T], take: Callable[[R], object], cost: int) -> None:
        window = list(itertools.islice(items, _WINDOW))
        slots = self._slots(cost)
        if len(window) < 2:
            InlineExecutor().each(work, window, take, cost)
            return
        take = functools.partial(_tidily, take, HeapTrimmer(slack=self.room(self.memory) // 4))
        if slots < 2:
            InlineExecutor().each(work, itertools.chain(window, items), take, cost)
            return
        import dask.threaded

        pool = ThreadPoolExecutor(min(slots, self._threads), thread_name_prefix="nirflow")
        grace = None
        try:
            while window:
                dask.threaded.get(_graph(work, window, take, slots), ("take", len(window) - 1), pool=pool)
                window = list(itertools.islice(items, _WINDOW))
        except BaseException as error:
            grace = None if isinstance(error, Exception) else _GRACE
            raise
        finally:
            closing = threading.Thread(target=pool.shutdown, kwargs={"cancel_futures": True}, daemon=True)
            closing.start()
            closing.join(grace)

    @property
    def _threads(self) -> int:
        return 4 * self.workers + 4 if self.remote else self.workers

    def _slots(self, cost: int) -> int:
        """How many tasks may be running or waiting for their turn to be taken."""
        return max(1, min(2 * self._threads, self.room(self.memory) // max(1, self._cost_with_transfer(cost))))

    def _cost_with_transfer(self, cost: int) -> int:
        # A task first fetches, then uploads, and the driver copies what it sends.
        return cost + max(cost // 3, min(cost, _FETCHING)) if self.remote else cost

    def _helpers(self, memory: int) -> int:
        return max(1, min(self.workers, memory // (256 * MIB)))


def _graph(work: Callable[[T], R], items: list[T], take: Callable[[R], object], slots: int) -> dict[Any, Any]:
    """Results are taken in order, and a task starts only once the one `slots` before it has been taken."""
    graph: dict[Any, Any] = {}
    for i, item in enumerate(items):
        freed = [("take", i - slots)] if i >= slots else []
        graph["work", i] = (functools.partial(_work, work, item), *freed)
        graph["take", i] = (functools.partial(_take, take), ("work", i), *([("take", i - 1)] if i else []))
    return graph


def _tidily(take: Callable[[R], object], heap: HeapTrimmer, result: R) -> None:
    take(result)
    heap.check()


def _work(work: Callable[[T], R], item: T, *_: None) -> list[R]:
    return [work(item)]


def _take(take: Callable[[R], object], result: list[R], *_: None) -> None:
    take(result.pop())  # out of the list, so that it is freed now and not when Dask gets round to it


def _largest_block(memory: int) -> int:
    share = (memory - _PROCESS - helpers.HELPER_BYTES) // 8
    return min(1 << max(share, MIB).bit_length() - 1, 64 * MIB)
