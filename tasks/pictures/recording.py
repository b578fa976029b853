"""One sample of a recording: a raster for each observable of spikes, and traces for each signal."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nirflow.storage.array import Flattened, Values
from nirflow.storage.document import Document, show
from nirflow.storage.errors import DataError
from nirflow.storage.observables import Grid, Observable
from nirflow.storage.timing import spans
from nirflow.tasks.pictures.labels import label

_PANELS, _TRACES, _NEURONS = 6, 5, 2048
_CELLS, _STEPS, _EVENTS = 2**21, 20_000, 50_000


@dataclass(frozen=True)
class Excerpt:
    """The start of a sample. With `signal`, `times` are those of its rows; else those of the spikes of `neurons`."""

    times: Values
    neurons: Values | None
    signal: Values | None
    span: tuple[float, float]
    is_whole: bool


def draw_recording(figure: Figure, document: Document, sample: int) -> str:
    """Gives a remark for the title."""
    found = [(show(path), leaf) for path, leaf in document.leaves() if isinstance(leaf, Observable)]
    shown = [(path, item) for path, item in found if 0 <= sample < item.n_samples][:_PANELS]
    if not shown:
        raise DataError(f"no observable has a sample {sample} to draw")
    figure.set_size_inches(9, 0.7 + 1.7 * len(shown))
    for axes, (path, item) in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown):
        part = excerpt(item, sample)
        draw(axes, part)
        what = f"{len(part.times):,} spikes" if part.signal is None else f"{min(_TRACES, item.n_neurons)} traces"
        cut = "" if part.is_whole else ", from the start of the sample"
        axes.set_title(f"{label(path, 50)}: {what} of {item.n_neurons:,} neurons{cut}", loc="left", size=9)
    axes.set_xlabel("time (s)")
    more = f", {len(shown)} of {len(found):,} observables" if len(shown) < len(found) else ""
    return f"sample {sample} of {shown[0][1].n_samples:,}{more}"


def excerpt(item: Observable, sample: int) -> Excerpt:
    if isinstance(item, Grid):
        width = min(item.n_neurons, _NEURONS)
        steps = min(item.n_steps, _STEPS, _CELLS // max(1, width))
        values = Flattened(item.data).read((slice(sample, sample + 1), slice(0, steps), slice(0, width)))[0]
        times, span = item.t0 + item.dt * np.arange(steps), (item.t0, item.t0 + item.dt * steps)
        is_whole = (steps, width) == (item.n_steps, item.n_neurons)
        if not _is_spikes(values):
            return Excerpt(times, None, values.real, span, is_whole)
        rows, neurons = np.nonzero(values)
        end = times[rows[_EVENTS]] if len(rows) > _EVENTS else span[1]
        return Excerpt(times[rows[:_EVENTS]], neurons[:_EVENTS], None, (span[0], end), is_whole and end == span[1])
    stretch = next(spans.stretches(item, [sample]), None)
    idx, times = (stretch.columns["idx"], stretch.columns["time"]) if stretch else (np.zeros(0, int), np.zeros(0))
    real = idx != item.no_event
    is_whole = int(real.sum()) <= _EVENTS
    idx, times = idx[real][:_EVENTS], times[real][:_EVENTS].astype(float) * (item.time_unit or 1)
    return Excerpt(times, idx, None, (item.t0, item.t_max if is_whole else times.max()), is_whole)


def draw(axes: Any, part: Excerpt) -> None:
    if part.signal is not None:
        picked = np.unique(np.linspace(0, part.signal.shape[1] - 1, _TRACES).astype(int))
        axes.plot(part.times, part.signal[:, picked].astype(float), linewidth=0.8, label=[str(n) for n in picked])
        axes.legend(title="neuron", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=7)
    else:
        axes.plot(part.times, part.neurons, "|", color="#1f2937", markersize=2.5, markeredgewidth=0.7, rasterized=True)
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.set_ylabel("neuron")
    if np.isfinite(part.span).all() and part.span[0] < part.span[1]:
        axes.set_xlim(*part.span)


def _is_spikes(values: Values) -> bool:
    """Simulators also save spikes as floats: mostly zeros, and few heights otherwise."""
    if values.dtype.kind == "b" or not values.size:
        return True
    heights = values[values != 0].real.astype(float)
    return 2 * heights.size <= values.size and bool((heights > 0).all()) and len(np.unique(heights)) <= 64
