"""This module draws two recordings over one another, where they differ. It reads a bounded part of each."""

import base64
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nirflow.storage.model.document import Document
from nirflow.storage.model.observables import Observable
from nirflow.storage.model.time import Steps
from nirflow.tasks.compare.pairs import observables
from nirflow.tasks.compare.results import Compared, Comparison, SignalAgreement, SpikeAgreement
from nirflow.tasks.compare.signals import overlaps
from nirflow.tasks.compare.tables import divergence
from nirflow.tasks.plots.draw import STYLE, image_bytes
from nirflow.tasks.plots.labels import printable
from nirflow.tasks.plots.recording import finite_range, within_lane

_PICTURES, _NEURONS, _STEPS, _TRACES = 12, 40, 1000, 3
_COLOUR_A, _COLOUR_B = "#1f2937", "#ea580c"


def overlays(comparison: Comparison, a: Document, b: Document) -> list[str]:
    """Return the pictures as data URLs, beginning with that of the first divergence."""
    in_a, in_b, first = observables(a, comparison.a), observables(b, comparison.b), comparison.first_divergence
    urls = []
    for item in sorted(comparison.observables, key=lambda item: item is not first)[:_PICTURES]:
        items = in_a[item.a], in_b[item.b]
        if not items[0].n_samples:
            continue
        with matplotlib.rc_context(STYLE):
            figure = Figure(figsize=(10, 3.8), layout="constrained", dpi=100)
            axes = figure.add_subplot(xlabel="time on A's clock (s)", ylabel="neuron")
            title = ""
            if item.spikes:
                title = _draw_rasters(axes, item, item.spikes, items)
            elif item.signal:
                title = _draw_traces(axes, item, item.signal, items)
            axes.set_title(f"{printable(item.name, 40)}: {title}", loc="left", size=9)
            figure.legend(loc="outside lower right", ncols=3, frameon=False)
            urls.append(f"data:image/png;base64,{base64.b64encode(image_bytes(figure, 'png')).decode()}")
    return urls


def _draw_rasters(axes: Any, item: Compared, found: SpikeAgreement, items: tuple[Observable, Observable]) -> str:
    sample, neuron, step = (found.first.sample, found.first.neuron, found.first.step) if found.first else (0, 0, 0)
    width = int(max(side.n_neurons for side in items))
    low, rows = max(0, min(neuron - _NEURONS // 2, width - _NEURONS)), max(1, min(width, _NEURONS))
    length = max(20, min(_STEPS, 2**20 // max(1, width)))
    start = item.t0 + (step - length // 4 if step > length // 2 else min(0, step)) * item.dt
    for side, lag, colour, lift, name in zip(items, (0, found.lag), (_COLOUR_A, _COLOUR_B), (0.22, -0.22), "AB"):
        window = (start + lag * item.dt, start + (lag + length) * item.dt)
        spikes = side.events(sample, window, slice(low, low + rows), counts=False)
        style = {"color": colour, "markersize": min(12, 140 / rows), "markeredgewidth": 1.3}
        axes.plot(spikes.time - lag * item.dt, spikes.idx + lift, "|", label=_legend(name, lag), **style)
    if found.first:
        mark = {"color": "#2563eb", "fillstyle": "none", "markersize": 14, "label": "first divergence"}
        axes.plot([item.t0 + step * item.dt], [neuron], "o", **mark)
    axes.set_ylim(low - 1, low + rows)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return divergence(item)


def _draw_traces(axes: Any, item: Compared, found: SignalAgreement, items: tuple[Observable, Observable]) -> str:
    a, b = overlaps(items, Steps(item.dt, item.t0), found.lag)
    neurons = list(found.worst or range(a.shape[2]))[:_TRACES]
    pairs = np.array([[x[0, :_STEPS, neuron] for x in (a, b)] for neuron in neurons])
    pairs[:, 1] = (pairs[:, 1] - (found.offset or 0)) / (found.gain or 1)
    low, high = finite_range(pairs, default=0)
    times = item.t0 + item.dt * (a.start + np.arange(pairs.shape[2]))
    for lane, (x, y) in enumerate(within_lane(pairs, low, high)):
        axes.plot(times, lane + x, color=_COLOUR_A, linewidth=1.6, label=None if lane else "A")
        axes.plot(
            times, lane + y, color=_COLOUR_B, linewidth=0.8, label=None if lane else _legend("B, fitted", found.lag)
        )
    axes.set_yticks(range(len(neurons)), [str(neuron) for neuron in neurons])
    return f"sample 0, from {low:.3g} to {high:.3g} in A's unit"


def _legend(name: str, lag: int) -> str:
    return f"{name}, moved by {-lag:+} step{'s' * (abs(lag) != 1)}" if lag else name
