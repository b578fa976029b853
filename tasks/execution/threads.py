"""This module runs tasks on Dask's threaded scheduler, as a graph that bounds their memory and orders their results."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nirflow.storage.parallel.executor import R, T

_WINDOW = 512  # tasks per Dask graph
_GRACE = 2.0  # seconds that running tasks get after Ctrl-C


def map_ordered(
    work: Callable[[T], R], items: Iterable[T], take: Callable[[R], object], slots: int, threads: int
) -> None:
    """Hand each result to `take` in order. A task starts only once the one `slots` before it has been taken."""
    import dask.threaded

    pool, grace, rest = ThreadPoolExecutor(min(slots, threads), thread_name_prefix="nirflow"), None, iter(items)
    try:
        while window := list(itertools.islice(rest, _WINDOW)):
            graph: dict[Any, Any] = {}
            for i, item in enumerate(window):
                graph["work", i] = (
                    functools.partial(_work, work, item),
                    *([("take", i - slots)] if i >= slots else []),
                )
                graph["take", i] = (functools.partial(_take, take), ("work", i), *([("take", i - 1)] if i else []))
            dask.threaded.get(graph, ("take", len(window) - 1), pool=pool)
    except BaseException as error:
        grace = None if isinstance(error, Exception) else _GRACE
        raise
    finally:
        closing = threading.Thread(target=pool.shutdown, kwargs={"cancel_futures": True}, daemon=True)
        closing.start()
        closing.join(grace)


def _work(work: Callable[[T], R], item: T, *_: None) -> list[R]:
    return [work(item)]


def _take(take: Callable[[R], object], result: list[R], *_: None) -> None:
    take(result.pop())  # out of the list, so that it is freed now and not when Dask gets round to it
