"""This module compares two documents by structure and by value, bit for bit, a block at a time."""

import copy
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values, same_bits
from nirflow.storage.arrays.buffers import borrowed
from nirflow.storage.arrays.regions import Region, extent, whole
from nirflow.storage.arrays.tiling import choose_tiling
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import EXTRAS, Document, Path, show_path
from nirflow.storage.model.observables import EventList, Events, Grid, Observable, PaddedEvents, stored_fields
from nirflow.storage.model.padding import pad, unpad
from nirflow.storage.model.signature import signature
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import OutputArray
from nirflow.tasks.execution.engine import Engine

Pair = tuple[Path, Array, Array]
_SMALL_BYTES, _PAIRS_PER_TASK = MIB, 32


@dataclass(frozen=True)
class Difference:
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path or '/'}: {self.message}"


def differences(a: Document, b: Document, engine: Engine, executor: Executor, order: bool = False) -> list[Difference]:
    """Return all that differs. `order` counts the order of names too, which `nir.write` does not keep."""
    finder = _DifferenceFinder(engine, executor, order, stop_at_first=False)
    finder.run(a, b)
    return finder.found


def first_difference(
    a: Document, b: Document, engine: Engine, executor: Executor, values: bool = True
) -> Difference | None:
    """Return the first difference, counting the order of names. Without `values`, no array's values are compared."""
    finder = _DifferenceFinder(engine, executor)
    with suppress(_StopComparing):
        finder.run(a, b, values)
    return next(iter(finder.found), None)


def is_same(a: Document, b: Document, engine: Engine, executor: Executor) -> bool:
    return first_difference(a, b, engine, executor) is None


def first_unequal(pairs: Iterable[Pair], engine: Engine, executor: Executor) -> Difference | None:
    """Return the first difference among arrays that are known to have the same shapes and dtypes."""
    finder = _DifferenceFinder(engine, executor)
    with suppress(_StopComparing):
        finder.compare_arrays(pairs)
    return next(iter(finder.found), None)


class _StopComparing(Exception):
    pass


@dataclass(frozen=True)
class _UnequalValues:
    count: int
    index: tuple[int, ...]
    values: str


@dataclass
class _DifferenceFinder:
    engine: Engine
    executor: Executor
    order: bool = True
    stop_at_first: bool = True
    found: list[Difference] = field(default_factory=list)

    def run(self, a: Document, b: Document, values: bool = True) -> None:
        if a.kind != b.kind:
            self.report_at((), f"a {a.kind} against a {b.kind}")
            return
        extras = [{name: part for name, part in x.extras.items() if self.order or name != "order"} for x in (a, b)]
        pairs = [*self.compare_structure(a.tree, b.tree, ()), *self.compare_structure(extras[0], extras[1], (EXTRAS,))]
        self.compare_arrays(pairs if values else [])

    def compare_arrays(self, pairs: Iterable[Pair]) -> None:
        """Compare small arrays side by side, and then each large one by its blocks."""
        small, large = list[Pair](), list[Pair]()
        for pair in pairs:
            is_small = max(pair[1].nbytes, pair[1].min_read_bytes, pair[2].min_read_bytes) <= _SMALL_BYTES
            (small if is_small else large).append(pair)
        bundles = [small[start : start + _PAIRS_PER_TASK] for start in range(0, len(small), _PAIRS_PER_TASK)]
        self.executor.each(_compare_whole, bundles, self.report, 6 * _SMALL_BYTES)
        for pair in large:
            self.compare_blocks(*pair)

    def report(self, found: list[Difference]) -> None:
        self.found += found
        if found and self.stop_at_first:
            raise _StopComparing

    def report_at(self, path: Path, message: str) -> None:
        self.report([Difference(show_path(path), message)])

    def compare_structure(self, a: Any, b: Any, path: Path) -> Iterator[Pair]:
        """Report what differs without reading, and yield the arrays whose values are still to compare."""
        if isinstance(a, Observable) and isinstance(b, Observable):
            self.compare_kinds(a, b, path)
        if isinstance(a, dict) and isinstance(b, dict):
            for key in a | b:
                if key in a and key in b:
                    yield from self.compare_structure(a[key], b[key], (*path, key))
                else:
                    self.report_at((*path, key), f"only in the {'first' if key in a else 'second'}")
            if self.order and a.keys() == b.keys() and list(a) != list(b) and path[:1] != (EXTRAS,):
                self.report_at(path, f"the order {_brief(list(a))} against {_brief(list(b))}")
        elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
            if len(a) != len(b):
                self.report_at(path, f"{len(a)} items against {len(b)}")
            for position, (left, right) in enumerate(zip(a, b)):
                yield from self.compare_structure(left, right, (*path, position))
        elif isinstance(a, Grid) and isinstance(b, Grid):
            yield from self.compare_structure(a.data, b.data, path)
            yield from self.compare_structure({"dt": a.dt, "t0": float(a.t0)}, {"dt": b.dt, "t0": float(b.t0)}, path)
        elif isinstance(a, Events | PaddedEvents) and isinstance(b, Events | PaddedEvents):
            one, other = self.in_one_layout(a, b)
            yield from self.compare_structure(one, other, path)
        elif type(a) is type(b) and isinstance(a, str | bytes | int | None):
            if a != b:
                self.report_at(path, f"{_brief(a)} against {_brief(b)}")
        elif (left := _as_array(a)) is None or (right := _as_array(b)) is None:
            self.report_at(path, f"{_brief(a)} against {_brief(b)}")
        elif left.shape != right.shape:
            self.report_at(path, f"the shape {left.shape} against {right.shape}")
        elif left.dtype != right.dtype:
            self.report_at(path, f"the dtype {left.dtype} against {right.dtype}")
        else:
            yield path, left, right

    def compare_kinds(self, a: Observable, b: Observable, path: Path) -> None:
        """Report kinds that differ. An unknown kind contradicts no other, but a copy has to keep one that is known."""
        first, second = (signature(item)["kind"] for item in (a, b))
        if first and first != second and (second or self.order):
            self.report_at(path, f"the kind {first} against {second or 'unknown'}")

    def in_one_layout(self, a: Events | PaddedEvents, b: Events | PaddedEvents) -> list[dict[str, Any]]:
        """Return the fields of both. Against padded rows, flat events are padded as an export would be."""
        both: list[Events | PaddedEvents] = [a, b]
        if type(a) is not type(b):
            both = [pad(x) if isinstance(x, Events) else x for x in both]
        if both[0].idx.shape != both[1].idx.shape:
            both = [unpad(x, self.executor) if isinstance(x, PaddedEvents) else x for x in (a, b)]
        described = [{k: v for k, v in stored_fields(x).items() if k != "kind"} for x in both]
        if not all("width" in entry for entry in described):
            described = [{k: v for k, v in entry.items() if k not in ("width", "fills")} for entry in described]
        return described

    def compare_blocks(self, path: Path, a: Array, b: Array) -> None:
        common = copy.copy(a)  # blocks that suit both, so that neither's chunks are decoded over and over
        common.block, common.min_read_bytes = tuple(map(max, a.block, b.block)), max(a.min_read_bytes, b.min_read_bytes)
        tiling = choose_tiling(common, self.engine.largest_block)
        cost = OutputArray(path, common, tiling).cost * 5 // 4
        self.engine.budget.check_fits(cost, f"comparing {show_path(path)}")
        found: list[_UnequalValues] = []

        def take(mismatch: _UnequalValues | None) -> None:
            if mismatch:
                found.append(mismatch)
                if self.stop_at_first:
                    self.report([_difference(path, a, found)])

        self.executor.each(_compare_region, ((a, b, tiling.region(n)) for n in range(len(tiling))), take, cost)
        if found:
            self.report([_difference(path, a, found)])


def _difference(path: Path, array: Array, found: list[_UnequalValues]) -> Difference:
    first, count = min(found, key=lambda item: item.index), sum(item.count for item in found)
    where = f"{count:,} of {array.size:,} values differ, first at {list(first.index)}: " if array.shape else ""
    return Difference(show_path(path), where + first.values)


def _compare_whole(pairs: list[Pair]) -> list[Difference]:
    found = ((path, a, _mismatch(a.read(), b.read(), whole(a.shape))) for path, a, b in pairs if a.size)
    return [_difference(path, a, [mismatch]) for path, a, mismatch in found if mismatch]


def _compare_region(item: tuple[Array, Array, Region]) -> _UnequalValues | None:
    a, b, region = item
    with borrowed(extent(region), a.dtype) as left, borrowed(extent(region), b.dtype) as right:
        a.read_into(region, left)
        b.read_into(region, right)
        return _mismatch(left, right, region)


def _mismatch(left: Values, right: Values, region: Region) -> _UnequalValues | None:
    if left.dtype.kind != "O" and left.nbytes % 8 == 0:  # the usual case, eight bytes at a time
        words = [values.reshape(-1).view(np.uint8).view(np.uint64) for values in (left, right)]
        if np.array_equal(words[0], words[1]):
            return None
    same = same_bits(left, right)
    if same.all():
        return None
    at = np.unravel_index(same.argmin(), same.shape)
    index = tuple(int(i) + part.start for i, part in zip(at, region))
    return _UnequalValues(
        same.size - int(np.count_nonzero(same)), index, f"{_brief(left[at])} against {_brief(right[at])}"
    )


def _as_array(value: Any) -> Array | None:
    """Return a value as an array if it can be one, since a format may keep a scalar or a list as an array."""
    if isinstance(value, Array):
        return value
    if isinstance(value, dict | Grid | EventList | None):
        return None
    try:
        values = np.asarray(value)
    except ValueError:
        return None
    if values.dtype.kind in "US" and not isinstance(value, np.bytes_):
        return InMemory(np.array(value, object))
    return None if values.dtype.kind == "O" else InMemory(values)


def _brief(value: Any) -> str:
    if isinstance(value, Grid | EventList):
        return "a grid" if isinstance(value, Grid) else "events"
    return str(value) if isinstance(value, np.generic) else reprlib.repr(value)
