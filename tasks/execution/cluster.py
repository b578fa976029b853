"""This module runs work on a Dask cluster. Tasks carry locations and give back receipts; the workers move the data."""

import collections
import functools
import io
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import cloudpickle
import dask.config
import distributed
from distributed.comm.addressing import get_address_host

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import Cancelled, NirflowError, StorageError, UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.limits import KIB
from nirflow.storage.model.observables import Observable
from nirflow.storage.parallel import processes
from nirflow.storage.parallel.executor import R, T

_PATIENCE = 60.0  # seconds that a cluster may be without a worker
_CONNECTING = 10.0  # seconds
_SMALL = 32 * KIB  # an array that pickles to no more than this goes with each task
_AHEAD = 4  # tasks submitted for each thread of the cluster


class WorkerLost(StorageError):
    """A task ended every worker that Dask gave it to."""


@dataclass(frozen=True)
class WorkerRequirements:
    """A worker must meet these before it does anything for a run."""

    run: str
    """This tells runs apart, so that each is judged afresh."""
    version: str
    marker: Location | None
    """A file that the client has put with the target."""
    sources: tuple[Location, ...]


class Cluster:
    """This is a connected cluster. It calls `check` while it waits, which raises to stop the work."""

    def __init__(self, client: Any, terms: WorkerRequirements, limit: int | None, check: Callable[[], None]) -> None:
        self.client, self.terms, self.limit, self.check = client, terms, limit, check

    @property
    def threads(self) -> int:
        with _explained():
            return int(sum(self.client.nthreads().values()))

    def await_worker(self) -> None:
        started = time.monotonic()
        while not self.threads:
            self.check()
            if time.monotonic() - started > _PATIENCE:
                raise StorageError(f"the Dask cluster has had no worker for {_PATIENCE:.0f} s")
            time.sleep(0.2)

    def each(
        self, work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], cost: int, room: int
    ) -> None:
        """Do as `Executor.each`, with a bounded number of tasks submitted, and within `room` bytes on each worker."""
        shared: dict[int, tuple[object, Any]] = {}
        window = collections.deque[Any]()
        size, measured = 0, -math.inf
        try:
            for item in items:
                if time.monotonic() - measured > 5:  # clusters grow and shrink
                    size, measured = self.limit or _AHEAD * max(1, self.threads), time.monotonic()
                while len(window) >= size:
                    take(self._result(window))
                packer = _Packer(self.client, shared)
                packer.dump((work, item))
                task = (self.terms, packer.file.getvalue(), min(cost, room), room, *packer.needs)
                with _explained():
                    window.append(self.client.submit(_perform, *task, key=_key("nirflow")))
            while window:
                take(self._result(window))
        finally:
            with suppress(Exception):
                self.client.cancel(list(window))

    def _result(self, window: collections.deque[Any]) -> Any:
        while True:
            self.check()
            try:
                with _explained():
                    failed, value = window[0].result(timeout=0.5)
                break
            except TimeoutError:
                self.await_worker()
        window.popleft()
        if failed:
            raise value
        return value


@contextmanager
def connected(
    address: str, folder: Location | None, sources: Sequence[Location], limit: int | None, check: Callable[[], None]
) -> Iterator[Cluster]:
    """Connect, once every worker has shown that it has this nirflow, sees `sources`, and can write in `folder`."""
    client = _client(address)
    marker = folder / _key("marker") if folder else None
    with client:
        try:
            seen = tuple(source for source in sources if source.stat())  # a broken link is no fault of a worker
            cluster = Cluster(client, WorkerRequirements(_key("run"), version("nirflow"), marker, seen), limit, check)
            with naming(address):
                cluster.await_worker()
            if marker:
                marker.volume.make_folder(marker.parent.path, parents=True)
                marker.volume.create(marker.path, [b"nirflow"])
            try:
                objections = client.run(_worker_problem, cluster.terms)
            except ImportError:
                raise UsageError("a worker does not have nirflow installed", address) from None
            for worker, objection in objections.items():
                if objection:
                    raise UsageError(f"the worker {worker} {objection}", address)
            yield cluster
        finally:
            if marker:
                with suppress(OSError, NirflowError):
                    marker.volume.delete(marker.path)
                    marker.volume.remove_folder(marker.parent.path)


def _client(address: str) -> Any:
    """Open a client. The address is checked first, because a client that trips over it hangs while it is closed."""
    try:
        get_address_host(address)
    except ValueError:
        raise UsageError("this is no address of a Dask scheduler; write one such as tcp://host:8786", address) from None
    if address.startswith(("tls://", "wss://")) and not dask.config.get("distributed.comm.tls.ca-file", None):
        raise UsageError("Dask's configuration names no certificates; set them under distributed.comm.tls", address)
    try:
        return distributed.Client(address, timeout=_CONNECTING, set_as_default=False)
    except OSError:
        raise StorageError("no Dask scheduler answers here", address) from None


@contextmanager
def watching(stopped: threading.Event) -> Iterator[None]:
    """Set `stopped` once the run of this task is cancelled or dead, because Dask would let a long task finish."""
    worker, done = distributed.get_worker(), threading.Event()
    task = worker.state.tasks[worker.get_current_task()]

    def watch() -> None:
        while task.state != "cancelled":
            if done.wait(0.2):
                return
        stopped.set()

    threading.Thread(target=watch, name="nirflow-watch", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise
    except distributed.KilledWorker:
        raise WorkerLost("each Dask worker that took this on died; they may have too little memory") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise StorageError(f"the Dask cluster failed: {cause}") from None


def _key(name: str) -> str:
    return f"{name}-{os.urandom(16).hex()}"


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler sends a large array once, as a task of its own, since it may list many objects.

    A small one is not worth that, because Dask prefers the workers that hold a task's inputs.
    """

    def __init__(self, client: Any, shared: dict[int, tuple[object, Any]]) -> None:
        self.file, self.needs = io.BytesIO(), list[Any]()
        super().__init__(self.file)
        self.client, self.shared = client, shared

    def persistent_id(self, item: object) -> int | None:
        if not isinstance(item, Array | Observable):
            return None
        if id(item) not in self.shared:
            data = cloudpickle.dumps(item)
            sent = self.client.submit(pickle.loads, data, key=_key("array")) if len(data) > _SMALL else None
            self.shared[id(item)] = item, sent
        if (sent := self.shared[id(item)][1]) is None:
            return None
        self.needs.append(sent)
        return len(self.needs) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, task: bytes, arrays: Sequence[object]) -> None:
        super().__init__(io.BytesIO(task))
        self.arrays = arrays

    def persistent_load(self, number: int) -> object:
        return self.arrays[number]


@functools.lru_cache(64)
def _worker_problem(terms: WorkerRequirements) -> str | None:
    """Say why this worker cannot serve the run. One that joins later is asked too, lest it write to its own disk."""
    if version("nirflow") != terms.version:
        return f"has nirflow {version('nirflow')}, but this is {terms.version}"
    remedy = "use a shared disk with the same path everywhere, or an object store"
    try:
        for source in terms.sources:
            with naming(source):
                if not source.stat():
                    return f"cannot see {source.volume.show(source.path)}; {remedy}"
        if marker := terms.marker:
            with naming(marker):
                if not marker.stat():
                    return f"cannot see the target; {remedy}"
                marker.volume.create(reply := f"{marker.path}.{os.urandom(8).hex()}", [b"nirflow"])
                marker.volume.delete(reply)
    except NirflowError as error:
        return f"cannot reach the source or write the target: {error}"
    return None


_freed = threading.Condition()
_costs: list[int] = []
"""The tasks that are running in this worker hold so many bytes each."""


def _perform(terms: WorkerRequirements, task: bytes, cost: int, room: int, *arrays: object) -> tuple[bool, Any]:
    """Run a task on a worker. Errors are returned, because Dask would log them with arguments that hold credentials."""
    with _freed:
        _freed.wait_for(lambda: sum(_costs) + cost <= room)
        _costs.append(cost)
    try:
        if objection := _worker_problem(terms):
            raise StorageError(f"the worker {distributed.get_worker().address} {objection}")
        processes.allow(1)
        work, item = _Unpacker(task, arrays).load()
        return False, work(item)
    except Cancelled:  # heard of only if Dask has taken the task up again
        return True, StorageError("the task was cancelled")
    except Exception as error:
        return True, error
    finally:
        with _freed:
            _costs.remove(cost)
            _freed.notify_all()
