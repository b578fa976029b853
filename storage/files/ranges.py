"""This module fetches many ranges of remote files ahead of their use, and joins those that lie close."""

import collections
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from nirflow.storage.files.volume import Bytes, Range
from nirflow.storage.limits import KIB, MIB

_GAP = 64 * KIB  # fetching this much in vain is cheaper than another request
_SPAN = 6 * MIB
_AHEAD = 12 * MIB
"""One reader may have requested this much and not yet used it."""


def fetch_all(fetch: Callable[[Range], bytes], wanted: Sequence[Range]) -> Iterator[Bytes]:
    waiting = collections.deque(_coalesce(wanted))
    running = collections.deque[tuple[Range, list[Range], Future[bytes]]]()
    held = 0
    while waiting or running:
        while waiting and (not running or held + _length(waiting[0][0]) <= _AHEAD):
            span, members = waiting.popleft()
            running.append((span, members, _pool(os.getpid()).submit(fetch, span)))
            held += _length(span)
        span, members, request = running.popleft()
        data = memoryview(request.result())
        for _, start, stop in members:
            yield data[start - span[1] : stop - span[1]]
        held -= _length(span)


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(32, thread_name_prefix="nirflow-fetch")


def _length(span: Range) -> int:
    return span[2] - span[1]


def _coalesce(wanted: Sequence[Range]) -> list[tuple[Range, list[Range]]]:
    """Join ranges that follow one another closely, and return each joined range with its members."""
    spans: list[tuple[Range, list[Range]]] = []
    for item in wanted:
        path, start, stop = item
        if spans:
            (last_path, first, last), members = spans[-1]
            if path == last_path and 0 <= start - last <= _GAP and stop - first <= _SPAN:
                members.append(item)
                spans[-1] = ((path, first, stop), members)
                continue
        spans.append((item, [item]))
    return spans
