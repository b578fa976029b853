"""This module tells a caller how a run is going."""

from collections.abc import Sequence
from typing import Any

from nirflow.tasks.run.report import Result


class Progress:
    """A run calls these methods from any thread. Bytes are those of the sources as stored."""

    def expect(self, files: int, nbytes: int) -> None:
        """There is this much more to do."""

    def advance(self, nbytes: float) -> None:
        """This much more is done."""

    def finish(self, result: Result) -> None:
        """One file has its outcome."""

    def show_comparison(self, comparison: Any, pictures: Sequence[str]) -> None:
        """A comparison is done, and these data URLs are its pictures."""


class Meter:
    """This keeps account of each item's bytes, so that `Progress` is told of every byte exactly once."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._expected: dict[int, int] = {}
        self._done: dict[int, float] = {}

    def expect(self, files: int, sizes: dict[int, int]) -> None:
        """Announce so many files, of which those with the numbers in `sizes` have work ahead."""
        self._expected |= sizes
        self.progress.expect(files, sum(sizes.values()))

    def resize(self, number: int, nbytes: int) -> None:
        """Correct an item's size, which a listing does not tell of a folder."""
        if (more := nbytes - self._expected.get(number, nbytes)) != 0:
            self._expected[number] = nbytes
            self.progress.expect(0, more)

    def advance(self, number: int, nbytes: float) -> None:
        """Count bytes of an item as done, up to its size."""
        done = self._done.get(number, 0)
        nbytes = min(nbytes, self._expected.get(number, 0) - done)
        self._done[number] = done + nbytes
        self.progress.advance(nbytes)

    def finish(self, number: int, result: Result) -> None:
        """Count the rest of an item as done, and pass its result on."""
        if number in self._expected:
            self.resize(number, result.source_bytes)
            self.progress.advance(self._expected.pop(number) - self._done.pop(number, 0))
        self.progress.finish(result)
