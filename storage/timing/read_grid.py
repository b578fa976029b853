"""Reading any observable as a grid."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nirflow.storage import regions
from nirflow.storage.array import Array, Flattened, Values
from nirflow.storage.errors import UsageError
from nirflow.storage.limits import MIB
from nirflow.storage.observables import Events, Grid, Observable
from nirflow.storage.tiling import tile
from nirflow.storage.timing.binned import Binned
from nirflow.storage.timing.choice import Pick, Window, chosen, runs, shared, within
from nirflow.storage.timing.rebinned import Rebinned, own_steps
from nirflow.storage.timing.reduce import CountOverflow, check_rule, count_dtype
from nirflow.storage.timing.steps import Seconds, Steps, seconds

_WORTH_THREADS = MIB // 8  # with smaller samples and chunks, they would mostly hand each other Python's lock


def as_grid(item: Observable, dt: Seconds | None, rule: str, clip: bool, counts: DTypeLike) -> tuple[Array, Steps]:
    """The whole observable as a lazy (sample, time, neuron...) array, and its steps."""
    check_rule(rule)
    if isinstance(item, Grid):
        own = own_steps(item)
        steps = Steps(own.dt if dt is None else seconds(dt), own.t0)
        return item.data if steps == own else Rebinned(item, steps.dt, rule), steps
    if dt is None and (dt := item.dt if isinstance(item, Events) else None) is None:
        raise UsageError("events have no steps of their own; give dt")
    binned = Binned(item, seconds(dt), rule, clip, counts)
    return binned, binned.timeline.steps


def coarse(item: Observable, steps: Steps) -> str | None:
    """Says so if the dtype of the times cannot tell these steps apart."""
    if isinstance(item, Grid) or steps.resolves(item.time.dtype, max(abs(item.t_max), abs(steps.t0))):
        return None
    return f"{item.time.dtype} times up to {item.t_max} s are too coarse for steps of {steps.dt} s"


def grid(
    item: Observable, dt: Seconds | None, samples: Pick, time: Window, neurons: Pick, rule: str, clip: bool
) -> Values:
    def read(counts: DTypeLike) -> Values:
        array, steps = as_grid(item, dt, rule, clip, counts)
        if problem := coarse(item, steps):
            warnings.warn(problem, stacklevel=4)
        return _read(array, chosen(samples, item.n_samples, "sample"), within(steps, time, array.shape[1]), neurons)

    try:
        return read(np.uint8)
    except CountOverflow:
        return read(np.uint32)


def to_dask(
    item: Observable, dt: Seconds | None, samples: Pick, time: Window, neurons: Pick, rule: str, clip: bool
) -> Any:
    import dask.array

    most = 0 if isinstance(item, Grid) else item.longest if isinstance(item, Events) else item.idx.shape[1]
    array, steps = as_grid(item, dt, rule, clip, count_dtype(most))
    array = array if neurons is None else Flattened(array)
    chunks = tile(array, 64 * MIB, "sample").block
    lazy = dask.array.from_array(array, chunks, name=False, fancy=False, meta=np.empty((0,) * array.ndim, array.dtype))
    lazy = lazy[:, within(steps, time, array.shape[1])]
    for axis, pick, name in ((0, samples, "sample"), (2, neurons, "neuron")):
        if pick is not None:
            index = pick if isinstance(pick, slice) else np.array(chosen(pick, array.shape[axis], name), int)
            lazy = lazy[(slice(None),) * axis + (index,)]
    return lazy


def _read(array: Array, samples: Sequence[int], steps: slice, neurons: Pick) -> Values:
    length = steps.stop - steps.start
    wanted = order = None
    if neurons is not None:
        wanted, order = np.unique(
            np.array(chosen(neurons, math.prod(array.shape[2:]), "neuron"), int), return_inverse=True
        )
    out = np.empty((len(samples), length, *(array.shape[2:] if wanted is None else wanted.shape)), array.dtype)

    def fill(rows: slice, part: slice) -> None:
        taken = slice(steps.start + part.start, steps.start + part.stop)
        if isinstance(array, Binned):
            array.fill(samples[rows], taken, wanted, out[rows, part])
        else:
            gather(array, samples[rows], taken, wanted, out[rows, part])

    if out.size and len(samples) == 1 and (not isinstance(array, Binned) or getattr(array.events, "bounds", None)):
        shared(lambda part: fill(slice(0, 1), part), length, out.nbytes // length)
    elif out.size and isinstance(array, Binned) and max(out[0].nbytes, array.events.time.atom) < _WORTH_THREADS:
        fill(slice(0, len(samples)), slice(0, length))
    elif out.size:
        shared(lambda rows: fill(rows, slice(0, length)), len(samples), out.nbytes // len(samples))
    return out if order is None or (order[1:] > order[:-1]).all() else out[:, :, order]


def gather(array: Array, samples: Sequence[int], steps: slice, neurons: NDArray[Any] | None, out: Values) -> None:
    """Read each run of samples, and of neurons each group that shares chunks."""
    groups = runs(samples)
    if neurons is None:
        array.read_each([((taken, steps, *regions.whole(array.shape[2:])), out[rows]) for rows, taken in groups])
        return
    array = Flattened(array) if array.ndim > 3 else array
    breaks = np.flatnonzero(np.diff(neurons // array.block[2]) > 1) + 1
    for columns, group in zip(np.split(np.arange(len(neurons)), breaks), np.split(neurons, breaks)):
        span = slice(int(group[0]), int(group[-1]) + 1)
        for rows, taken in groups:
            for box, place in array.slabs((taken, steps, span)):
                here = (group >= box[2].start) & (group < box[2].stop)
                out[rows][place[0], place[1], columns[here]] = array.read(box)[:, :, group[here] - box[2].start]
