"""This module draws one sample: a raster for spikes, traces for a signal, and shades where the kind is unknown."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nirflow.storage.arrays.base import Flattened, Values
from nirflow.storage.errors import DataError
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import Document, show_path
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.observables import Grid, Observable
from nirflow.storage.views import event_batches
from nirflow.storage.views.infer_kind import evident_kind, kind_of
from nirflow.tasks.plots.labels import counted, printable

# These amounts are small enough to read at once, and to tell apart in a panel.
_PANELS, _TRACES, _NEURONS = 6, 5, 256
_STEPS, _TRACED_STEPS, _SPIKES = 8192, 2000, 8000
_LARGEST_READ = 256 * MIB
_LARGEST_SCAN = 32 * MIB
"""Only up to this size is an array of unknown kind read whole, to see if it holds only 0 and 1."""


@dataclass(frozen=True)
class Excerpt:
    """An Excerpt is part of a sample. `times` are those of the rows of `signal`, or else of the spikes of `neurons`."""

    times: Values
    neurons: Values | None
    signal: Values | None
    width: int
    """The excerpt covers this many neurons, from the first."""
    span: tuple[float, float]
    is_whole: bool
    """This says whether it has all that those neurons did in the sample."""


def draw_recording(figure: Figure, document: Document, sample: int) -> str:
    """Draw one sample of a recording, and return a remark for the title."""
    found = [(show_path(path), leaf) for path, leaf in document.leaves() if isinstance(leaf, Observable)]
    shown = [(path, item) for path, item in found if 0 <= sample < item.n_samples][:_PANELS]
    if not shown:
        raise DataError(f"no observable has a sample {sample} to draw")
    figure.set_size_inches(9, 0.7 + 1.9 * len(shown))
    for axes, (path, item) in zip(figure.subplots(len(shown), squeeze=False)[:, 0], shown):
        part = excerpt(item, sample)
        what = _draw_excerpt(axes, part, _kind(item))
        first = f"the first {part.width} of " if part.width < item.n_neurons else ""
        cut = "" if part.is_whole else ", part of the sample"
        axes.set_title(f"{printable(path, 36)}: {what} of {first}{item.n_neurons:,} neurons{cut}", loc="left", size=9)
    axes.set_xlabel("time (s)")
    more = f", {len(shown)} of {len(found):,} observables" if len(shown) < len(found) else ""
    return f"sample {sample} of {shown[0][1].n_samples:,}{more}"


def _kind(item: Observable) -> ObservableKind:
    is_small = sum(column.nbytes for column in item.columns.values()) <= _LARGEST_SCAN
    return kind_of(item) if is_small else evident_kind(item)


def excerpt(item: Observable, sample: int) -> Excerpt:
    if max(column.min_read_bytes for column in item.columns.values()) > _LARGEST_READ:
        raise DataError("one chunk of it is too large to read for a picture")
    width = min(item.n_neurons, _NEURONS)
    if isinstance(item, Grid):
        flat = Flattened(item.data)  # it reads whole channels of a convolutional layer
        steps = min(item.n_steps, _STEPS, max(1, _STEPS * _NEURONS // max(1, flat.row)))
        values = flat.read((slice(sample, sample + 1), slice(0, steps), slice(0, width)))[0]
        is_spikes = _kind(item) == "spikes" or not values.size
        steps = steps if is_spikes else min(steps, _TRACED_STEPS)
        times, span = item.t0 + item.dt * np.arange(steps), (item.t0, item.t0 + item.dt * steps)
        if not is_spikes:
            return Excerpt(times, None, values[:steps].real, width, span, steps == item.n_steps)
        rows, neurons = np.nonzero(values)
        return _spike_excerpt(times[rows], neurons, width, span, steps == item.n_steps)
    groups = event_batches.grouped(item, [sample], None)
    columns = event_batches.read(item, next(groups, [])).columns
    idx, times, span = columns["idx"], columns["time"].astype(float) * (item.time_unit or 1), (item.t0, item.t_max)
    is_event = (idx != item.no_event) & np.isfinite(times)
    is_whole = next(groups, None) is None or not is_event[-1]  # what follows padding is padding
    if not is_whole:
        span = (item.t0, times[is_event].max())
    return _spike_excerpt(times[is_event & (idx < width)], idx[is_event & (idx < width)], width, span, is_whole)


def _spike_excerpt(times: Values, neurons: Values, width: int, span: tuple[float, float], is_whole: bool) -> Excerpt:
    if len(times) <= _SPIKES:
        return Excerpt(times, neurons, None, width, span, is_whole)
    earliest = np.argsort(times, kind="stable")[:_SPIKES]
    return Excerpt(times[earliest], neurons[earliest], None, width, (span[0], times[earliest[-1]]), False)


def _draw_excerpt(axes: Any, part: Excerpt, kind: ObservableKind) -> str:
    """Draw an excerpt, and say what was drawn."""
    axes.set_ylabel("neuron")
    if np.isfinite(part.span).all() and part.span[0] < part.span[1]:
        axes.set_xlim(*part.span)
    if part.signal is not None and kind == "unknown" and part.width > _TRACES:
        return _draw_shades(axes, part.span, part.signal)
    if part.signal is not None:
        return _draw_traces(axes, part.times, part.signal)
    size = np.clip(200 / max(1, part.width), 1.0, 12)
    axes.plot(part.times, part.neurons, "|", color="#1f2937", markersize=size, markeredgewidth=0.8, rasterized=True)
    axes.set_ylim(-0.5 - part.width / 50, max(1, part.width) * 1.02 - 0.5)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    return counted(len(part.times), "spike" if kind == "spikes" else "event")


def _draw_shades(axes: Any, span: tuple[float, float], values: Values) -> str:
    """Show every value by its shade, which suits spikes and signals alike."""
    values = values.astype(float)
    extent = (*span, -0.5, values.shape[1] - 0.5) if np.isfinite(span).all() and span[0] < span[1] else None
    axes.imshow(values.T, cmap="Greys", aspect="auto", origin="lower", extent=extent)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    low, high = finite_range(values)
    return f"values ({low:.3g} to {high:.3g})"


def finite_range(values: Values, default: float = np.nan) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    return (finite.min(), finite.max()) if finite.size else (default, default)


def within_lane(values: Values, low: float, high: float) -> Values:
    """Scale values from `low` to `high` so that they fit a lane of height 1 around 0."""
    return 0.9 * ((values - low) / (high - low or 1) - 0.5)


def _draw_traces(axes: Any, times: Values, signal: Values) -> str:
    """Draw some neurons, each in a lane of its own, and all to one scale."""
    picked = np.unique(np.linspace(0, signal.shape[1] - 1, _TRACES).astype(int))
    traces = signal[:, picked].astype(float)
    low, high = finite_range(traces)
    lanes = np.arange(len(picked))
    with np.errstate(all="ignore"):
        axes.plot(times, lanes + within_lane(traces, low, high), linewidth=0.8)
    axes.set_yticks(lanes, [str(neuron) for neuron in picked])
    axes.set_ylim(-0.55, len(picked) - 0.45)
    return f"{counted(len(picked), 'trace')} ({low:.3g} to {high:.3g})"
