"""Counts the rows of a table by group, a batch at a time, in time that does not grow with the number of groups."""

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.formats.tables.table import Codes


class Tally:
    """Rows that agree in all their keys are a group. Groups are numbered in the order in which they appear."""

    def __init__(self) -> None:
        self.groups = Codes()
        """The number of each group, by the tuple of its keys."""
        self._counts = np.zeros(16, np.int64)

    def __len__(self) -> int:
        return len(self.groups)

    def add(self, *keys: Values) -> tuple[Values, Values]:
        """Gives each row's group, and how many rows of that group came before it."""
        if not (size := len(keys[0])):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        order = np.lexsort(keys)
        changes = np.logical_or.reduce([np.diff(key[order]) != 0 for key in keys])
        starts = np.flatnonzero(np.append(True, changes))
        lengths, appearing = np.diff(starts, append=size), np.argsort(order[starts])
        found = np.empty(len(starts), np.int64)
        found[appearing] = self.groups.of(zip(*(key[order[starts[appearing]]].tolist() for key in keys)))
        if len(self) > len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self)))
        groups, before = np.empty((2, size), np.int64)
        groups[order] = found.repeat(lengths)
        before[order] = np.arange(size) + (self._counts[found] - starts).repeat(lengths)
        self._counts[found] += lengths
        return groups, before

    @property
    def counts(self) -> Values:
        """The rows in each group."""
        return self._counts[: len(self)]

    def keys(self, position: int) -> Values:
        """Gives one of the keys of each group. No key is negative."""
        values = np.array([key[position] for key in self.groups], np.uint64)
        return values.astype(np.int64) if values.max(initial=0) < 2**63 else values

    def restart(self) -> None:
        """Keeps the groups' numbers, and counts from 0 again."""
        self._counts = np.zeros_like(self._counts)
