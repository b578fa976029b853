"""This module shows a grid as events: one for each cell that is not zero, or for counts as many as the cell says."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, ByteBudget, Flattened, InMemory, Values, same_bits
from nirflow.storage.arrays.regions import Region
from nirflow.storage.arrays.tiling import choose_tiling
from nirflow.storage.errors import DataError
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.views.bin_stats import bounds_of
from nirflow.storage.views.events_to_grid import BinnedEvents
from nirflow.storage.views.infer_kind import CountCheck, are_counts
from nirflow.storage.views.resample_spikes import own_steps

_USUAL_CELLS = 2**21


def occupied(values: Values) -> tuple[NDArray[np.int64], Values | None]:
    """Return the flat positions of what is not zero and, unless those are all True, the values there."""
    flat = values.reshape(-1)
    if flat.dtype.kind == "b":
        return np.flatnonzero(flat), None
    cells = np.flatnonzero(flat != 0)
    return cells, flat[cells]


def occupied_by_signal(values: Values) -> tuple[NDArray[np.int64], Values | None]:
    """Do as `occupied` does, but keep -0.0 too, and always return the values."""
    flat = values.reshape(-1)
    cells = np.flatnonzero(~same_bits(flat, np.zeros((), flat.dtype)))
    return cells, flat[cells]


@dataclass(frozen=True)
class _TileCells:
    """These are the occupied cells of one tile, which has some samples, a stretch of their steps, and all neurons."""

    at: tuple[int, int]
    """These are the numbers of the tile's band of samples and of its stretch of steps."""
    cells: NDArray[Any]
    values: Values | None
    rows: NDArray[np.int64]
    """This says where each sample's cells start."""

    def ends(self) -> NDArray[np.int64]:
        """Return how many events there are before each cell, and in all, if the values are counts."""
        assert self.values is not None
        return np.append(0, self.values.real.astype(np.int64).cumsum())

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.cells, self.values, self.rows) if part is not None)


class _GridTiles:
    """This finds the events of a grid tile by tile. What the first pass found is kept while there is room."""

    def __init__(self, grid: Grid, largest: int, is_signal: bool) -> None:
        self.data, self.is_signal = Flattened(grid.data), is_signal
        self.repeats = False
        """If true, a cell stands for as many events as it says."""
        _, steps, width = self.data.shape
        band, stretch, _ = self.data.block
        self.width = max(1, width)
        most = max(self.width, largest // (self.data.dtype.itemsize + 24))
        stretch = max(1, min(stretch, steps, most // self.width))
        band = max(1, min(band, most // (stretch * self.width)))
        self.tile = regions.grown((band, stretch, self.width), self.data.shape, min(most, _USUAL_CELLS))
        self.tile = (self.tile[0], min(self.tile[1], max(1, steps)), self.width)
        self.min_read_bytes = self.data.min_read_bytes + math.prod(self.tile) * (self.data.dtype.itemsize + 24) // 2
        self.kept: dict[tuple[int, int], _TileCells] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kept": {}}

    def region(self, band: int, stretch: int) -> Region:
        corners = zip((band, stretch, 0), self.tile, self.data.shape)
        return tuple(slice(i * size, min((i + 1) * size, whole)) for i, size, whole in corners)

    def find(self, at: tuple[int, int]) -> _TileCells:
        if at in self.kept:
            return self.kept[at]
        region = self.region(*at)
        samples, steps, _ = regions.extent(region)
        cells, values = (occupied_by_signal if self.is_signal else occupied)(self.data.read(region))
        rows = np.searchsorted(cells, np.arange(samples + 1) * steps * self.width)
        return _TileCells(at, cells.astype(np.min_scalar_type(math.prod(self.tile))), values, rows)


def to_events(grid: Grid, counts: bool | None, executor: Executor, largest: int, room: ByteBudget) -> Events:
    """Return lazy events, reading the grid once to count. Times are the steps' numbers, which no rounding can move."""
    steps, tiles = own_steps(grid), _GridTiles(grid, largest, grid.kind == "signal" and not counts)
    check = CountCheck(steps.dt)
    bands, stretches, _ = regions.count(tiles.data.shape, tiles.tile)
    cells, sums = np.zeros((2, grid.n_samples, max(1, stretches)), np.int64)

    def take(found: _TileCells) -> None:
        place = tiles.region(*found.at)[0], found.at[1]
        cells[place] = np.diff(found.rows)
        if found.values is not None:
            check.add(found.values)
            sums[place] = np.diff(found.ends()[found.rows]) if check.wrong is None else 0
        if room.take(found.nbytes):
            tiles.kept[found.at] = found

    places = ((band, stretch) for band in range(bands) for stretch in range(stretches))
    executor.each(tiles.find, places, take, 2 * tiles.min_read_bytes)
    if counts:
        check.require_counts()
    if counts and grid.dtype.kind not in "biufc":
        raise DataError(f"counts cannot be of the type {grid.dtype}; cast them to another first")
    valued = not are_counts(grid, counts, check)
    tiles.repeats = not valued and check.most > 1
    sizes = sums if tiles.repeats else cells
    starts = np.append(0, sizes.cumsum())
    time = np.dtype(np.float64) if steps.first is None else _signed_dtype(abs(steps.first) + grid.n_steps)
    kinds = {"idx": _signed_dtype(grid.n_neurons), "time": time} | ({"value": grid.data.dtype} if valued else {})
    columns: dict[str, Any] = {name: _EventColumn(tiles, starts, name, dtype, steps) for name, dtype in kinds.items()}
    return Events(
        **columns,
        offsets=InMemory(starts[:: sizes.shape[1]].copy()),
        n_neurons=grid.n_neurons,
        t0=steps.t0,
        t_max=steps.start(grid.n_steps),
        time_unit=None if steps.first is None else steps.dt,
        dt=steps.dt,
        grid_dtype=grid.data.dtype.name if grid.data.dtype.isnative else grid.data.dtype.str,
        neuron_shape=grid.neuron_shape,
        kind=_kind_of_events(grid, valued),
    )


def _kind_of_events(grid: Grid, valued: bool) -> ObservableKind | None:
    """Choose a kind. Values of which nothing is said would pass for graded spikes, and bare events are no signal."""
    if valued:
        return grid.kind or "unknown"
    return "spikes" if grid.kind == "signal" else grid.kind


def grid_of(events: Events, executor: Executor) -> Grid:
    """Return the lazy grid that `to_events` made these events from, with its dtype, shape and kind."""
    if events.dt is None:
        raise DataError("these events were not made from a grid")
    binned = BinnedEvents(
        replace(events, bounds=bounds_of(events, executor)), seconds(events.dt), "sum", False, np.uint32
    )
    return Grid(binned, events.dt, events.t0, events.kind)


def reproduces_grid(events: Events, grid: Grid, executor: Executor, largest: int) -> bool:
    """Tell whether `grid_of` gives the grid that the events were made from."""
    again = grid_of(events, executor).data
    if (again.shape, again.dtype) != (grid.data.shape, grid.data.dtype):
        return False
    tiling, results = choose_tiling(grid.data, largest // 4, "sample"), list[bool]()
    cost = 3 * math.prod(tiling.block) * grid.data.dtype.itemsize + 2 * again.min_read_bytes
    same = functools.partial(_same, again, grid.data)
    executor.each(same, map(tiling.region, range(len(tiling))), results.append, cost)
    return all(results)


def _same(a: Array, b: Array, region: Region) -> bool:
    return np.array_equal(a.read(region), b.read(region), equal_nan=a.dtype.kind not in "biu")


def _signed_dtype(most: int) -> np.dtype[Any]:
    return np.promote_types(np.min_scalar_type(-most - 1), np.int16)


class _EventColumn(Array):
    """This is one column of a grid's events. `starts` has the first event of each stretch of each sample, in order."""

    def __init__(self, tiles: _GridTiles, starts: NDArray[np.int64], name: str, dtype: Any, steps: Steps) -> None:
        total, bands = int(starts[-1]), max(1, -(-tiles.data.shape[0] // tiles.tile[0]))
        band = 4 * total // bands if tiles.tile[0] > 1 else 1  # see `padding._UnpaddedColumn`
        super().__init__((total,), dtype, (1 << max(0, band - 1).bit_length(),), tiles.min_read_bytes)
        self.tiles, self.starts, self.name, self.steps = tiles, starts, name, steps

    def read_into(self, region: Region, out: Values) -> None:
        (span,) = region
        first, last = np.searchsorted(self.starts, [span.start, span.stop - 1], "right") - 1
        segments = first + np.flatnonzero(np.diff(self.starts[first : last + 2]))
        stretches = (len(self.starts) - 1) // self.tiles.data.shape[0]
        by_tile: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for segment in segments.tolist():
            sample, stretch = divmod(segment, stretches)
            band, row = divmod(sample, self.tiles.tile[0])
            by_tile.setdefault((band, stretch), []).append((row, segment, segment))
        for at, members in by_tile.items():
            found = self.tiles.find(at)
            ends = found.ends() if self.tiles.repeats else None
            events = found.rows if ends is None else ends[found.rows]
            if stretches == 1:  # then the samples of a tile follow one another in the column too
                members = [(*members[0][:2], members[-1][2])]
            for row, segment, final in members:
                start = max(int(self.starts[segment]), span.start)
                stop = min(int(self.starts[final + 1]), span.stop)
                skipped = int(events[row]) + start - int(self.starts[segment])
                values = self._part(found, ends, skipped, skipped + stop - start)
                out[start - span.start : stop - span.start] = values

    def _part(self, found: _TileCells, ends: Values | None, start: int, stop: int) -> Values:
        """Return this column for the events `start:stop` of a tile."""
        if self.name == "value" and found.values is not None:
            return found.values[start:stop]
        if ends is None:
            cells = found.cells[start:stop]
        else:
            first, last = np.searchsorted(ends, [start, stop - 1], "right") - 1
            cells = np.repeat(found.cells[first : last + 1], np.diff(ends[first : last + 2].clip(start, stop)))
        cells = cells.astype(np.promote_types(cells.dtype, np.uint32), copy=False)
        rows = cells // self.tiles.width
        if self.name == "idx":
            return np.asarray(cells - rows * self.tiles.width)
        stretch = self.tiles.region(*found.at)[1]
        length = stretch.stop - stretch.start
        numbers = (rows - rows // length * length).astype(np.int64) + stretch.start
        return np.asarray(self.steps.start(numbers) if self.steps.first is None else numbers + self.steps.first)
