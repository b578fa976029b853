"""Keeps freed memory from counting against the limit."""

import ctypes

import psutil

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class HeapTrimmer:
    """Blosc's aligned buffers leave holes in glibc's heap that it neither reuses nor returns unasked."""

    def __init__(self, slack: int) -> None:
        self.process, self.slack = psutil.Process(), slack
        self.tidy = self.process.memory_info().rss

    def check(self) -> None:
        if _trim and self.process.memory_info().rss > self.tidy + self.slack:
            _trim(0)
            self.tidy = self.process.memory_info().rss
