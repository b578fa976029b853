"""This module fetches many ranges of remote files ahead of their use, and joins those that lie close."""

import collections
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from fsspec.utils import merge_offset_ranges

from nirflow.storage.files.volume import Bytes, Range
from nirflow.storage.limits import KIB, MIB

_GAP = 64 * KIB  # fetching this much in vain is cheaper than another request
_SPAN = 6 * MIB
_AHEAD = 12 * MIB
"""One reader may have requested this much and not yet used it."""


def fetch_all(fetch: Callable[[Range], bytes], wanted: Sequence[Range]) -> Iterator[Bytes]:
    """Yield the bytes of each range in turn."""
    if not wanted:
        return
    paths, starts, stops = map(list, zip(*wanted))
    joined = _fetch_ahead(fetch, list(zip(*merge_offset_ranges(paths, starts, stops, _GAP, _SPAN, sort=False))))
    (file, first, last), data = next(joined)
    for path, start, stop in wanted:
        while not (path == file and first <= start and stop <= last):
            (file, first, last), data = next(joined)
        yield data[start - first : stop - first]


def _fetch_ahead(fetch: Callable[[Range], bytes], spans: list[Range]) -> Iterator[tuple[Range, memoryview]]:
    """Yield each span with its bytes. fsspec's `cat_ranges` would hold them all, and retry none."""
    waiting, running, held = collections.deque(spans), collections.deque[tuple[Range, Future[bytes]]](), 0
    while waiting or running:
        while waiting and (not running or held + _length(waiting[0]) <= _AHEAD):
            span = waiting.popleft()
            running.append((span, _pool(os.getpid()).submit(fetch, span)))
            held += _length(span)
        span, request = running.popleft()
        yield span, memoryview(request.result())
        held -= _length(span)


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(32, thread_name_prefix="nirflow-fetch")


def _length(span: Range) -> int:
    return span[2] - span[1]
