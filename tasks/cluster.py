"""Runs work on a Dask cluster. Tasks carry locations and give back receipts; the workers move the data."""

import collections
import functools
import io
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
import distributed

from nirflow.storage import helpers
from nirflow.storage.array import Array
from nirflow.storage.errors import NirflowError, StorageError, UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.observables import Observable
from nirflow.storage.runner import R, T

_PATIENCE = 60.0  # seconds that a cluster may be without a worker
_AHEAD = 4  # tasks submitted for each thread of the cluster


class WorkerLost(StorageError):
    """A task ended every worker that Dask gave it to."""


@dataclass(frozen=True)
class _Terms:
    """What a worker must meet before it does anything for a run."""

    version: str
    marker: Location | None
    """A file that the client has put with the target."""
    sources: tuple[Location, ...]


class Cluster:
    """`check` is called while waiting, and raises to stop the work."""

    def __init__(self, client: Any, terms: _Terms, limit: int | None, check: Callable[[], None]) -> None:
        self.client, self.terms, self.limit, self.check = client, terms, limit, check

    @property
    def threads(self) -> int:
        return max(1, sum(self.client.nthreads().values()))

    def each(
        self, work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], cost: int, room: int
    ) -> None:
        """As `Runner.each`, with a bounded number of tasks submitted, and within `room` bytes on each worker."""
        shared: dict[int, tuple[object, Any]] = {}
        window = collections.deque[Any]()
        size, measured = 0, -_PATIENCE
        try:
            for item in items:
                if time.monotonic() - measured > 5:  # clusters grow and shrink
                    size, measured = self.limit or _AHEAD * self.threads, time.monotonic()
                while len(window) >= size:
                    take(self._result(window))
                packer = _Packer(self.client, shared)
                packer.dump((work, item))
                task = (self.terms, packer.file.getvalue(), min(cost, room), room, *packer.needs)
                window.append(self.client.submit(_perform, *task, key=_key("nirflow")))
            while window:
                take(self._result(window))
        finally:
            with suppress(Exception):
                self.client.cancel(list(window))

    def _result(self, window: collections.deque[Any]) -> Any:
        staffed = time.monotonic()
        while True:
            self.check()
            try:
                failed, value = window[0].result(timeout=1)
                break
            except TimeoutError:
                staffed = time.monotonic() if self.client.nthreads() else staffed
                if time.monotonic() - staffed > _PATIENCE:
                    raise StorageError(f"the Dask cluster has had no worker for {_PATIENCE:.0f} s") from None
            except distributed.KilledWorker:
                raise WorkerLost("each Dask worker that took this on died; they may have too little memory") from None
            except Exception as error:
                raise StorageError(f"the Dask cluster failed: {type(error).__name__}: {error}") from None
        window.popleft()
        if failed:
            raise value
        return value


@contextmanager
def connected(
    address: str, folder: Location | None, sources: Sequence[Location], limit: int | None, check: Callable[[], None]
) -> Iterator[Cluster]:
    """Once every worker has shown that it has this nirflow, sees `sources`, and can write in `folder`."""
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError):
        raise StorageError("no Dask scheduler answers here", address) from None
    marker = folder / _key("marker") if folder else None
    with client:
        try:
            try:
                client.wait_for_workers(1, _PATIENCE)
            except TimeoutError:
                raise StorageError(f"the Dask cluster has had no worker for {_PATIENCE:.0f} s", address) from None
            if marker:
                marker.volume.make_folder(marker.parent.path, parents=True)
                marker.volume.create(marker.path, [b"nirflow"])
            terms = _Terms(version("nirflow"), marker, tuple(sources))
            try:
                objections = client.run(_objection, terms)
            except ImportError:
                raise UsageError("a worker does not have nirflow installed", address) from None
            for worker, objection in objections.items():
                if objection:
                    raise UsageError(f"the worker {worker} {objection}", address)
            yield Cluster(client, terms, limit, check)
        finally:
            if marker:
                with suppress(OSError, NirflowError):
                    marker.volume.delete(marker.path)
                    marker.volume.remove_folder(marker.parent.path)


def _key(name: str) -> str:
    return f"{name}-{os.urandom(16).hex()}"


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends each array once, as a task of its own: it may list thousands of objects, and as many tasks use it."""

    def __init__(self, client: Any, shared: dict[int, tuple[object, Any]]) -> None:
        self.file, self.needs = io.BytesIO(), list[Any]()
        super().__init__(self.file)
        self.client, self.shared = client, shared

    def persistent_id(self, item: object) -> int | None:
        if not isinstance(item, Array | Observable):
            return None
        if id(item) not in self.shared:
            self.shared[id(item)] = item, self.client.submit(pickle.loads, cloudpickle.dumps(item), key=_key("array"))
        self.needs.append(self.shared[id(item)][1])
        return len(self.needs) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, task: bytes, arrays: Sequence[object]) -> None:
        super().__init__(io.BytesIO(task))
        self.arrays = arrays

    def persistent_load(self, number: int) -> object:
        return self.arrays[number]


@functools.lru_cache(64)
def _objection(terms: _Terms) -> str | None:
    """On a worker, including one that joins later: it would otherwise write to a disk of its own."""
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
"""Of the tasks that are running in this worker."""


def _perform(terms: _Terms, task: bytes, cost: int, room: int, *arrays: object) -> tuple[bool, Any]:
    """Errors are returned, because Dask would log them with the task's arguments, which may hold credentials."""
    with _freed:
        _freed.wait_for(lambda: sum(_costs) + cost <= room)
        _costs.append(cost)
    try:
        if objection := _objection(terms):
            raise StorageError(f"the worker {distributed.get_worker().address} {objection}")
        helpers.allow(1)
        work, item = _Unpacker(task, arrays).load()
        return False, work(item)
    except Exception as error:
        return True, error
    finally:
        with _freed:
            _costs.remove(cost)
            _freed.notify_all()
