"""Two recordings drawn over one another, where they differ. Reads a bounded part of each."""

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
from nirflow.tasks.compare.signals import Overlap
from nirflow.tasks.compare.tables import divergence
from nirflow.tasks.plots.draw import STYLE, encoded
from nirflow.tasks.plots.labels import printable

_PICTURES, _NEURONS, _STEPS, _TRACES = 12, 40, 1000, 3
_A, _B = "#1f2937", "#ea580c"


def overlays(comparison: Comparison, a: Document, b: Document) -> list[str]:
    """As data URLs, with the first divergence first."""
    in_a, in_b, first = observables(a, comparison.a), observables(b, comparison.b), comparison.first_divergence
    urls = []
    for item in sorted(comparison.observables, key=lambda item: item is not first)[:_PICTURES]:
        if not (items := (in_a[item.a], in_b[item.b]))[0].n_samples:
            continue
        with matplotlib.rc_context(STYLE):
            figure = Figure(figsize=(10, 3.8), layout="constrained", dpi=100)
            axes = figure.add_subplot(xlabel="time on A's clock (s)", ylabel="neuron")
            title = ""
            if item.spikes:
                title = _raster(axes, item, item.spikes, items)
            elif item.signal:
                title = _traces(axes, item, item.signal, items)
            axes.set_title(f"{printable(item.name, 40)}: {title}", loc="left", size=9)
            figure.legend(loc="outside lower right", ncols=3, frameon=False)
            urls.append(f"data:image/png;base64,{base64.b64encode(encoded(figure, 'png')).decode()}")
    return urls


def _raster(axes: Any, item: Compared, found: SpikeAgreement, items: tuple[Observable, Observable]) -> str:
    sample, neuron, step = (found.first.sample, found.first.neuron, found.first.step) if found.first else (0, 0, 0)
    width = int(max(side.n_neurons for side in items))
    low, rows = max(0, min(neuron - _NEURONS // 2, width - _NEURONS)), max(1, min(width, _NEURONS))
    length = max(20, min(_STEPS, 2**20 // max(1, width)))
    start = item.t0 + (step - length // 4 if step > length // 2 else min(0, step)) * item.dt
    for side, lag, colour, lift, name in zip(items, (0, found.lag), (_A, _B), (0.22, -0.22), "AB"):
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


def _traces(axes: Any, item: Compared, found: SignalAgreement, items: tuple[Observable, Observable]) -> str:
    a, b = (Overlap(items, Steps(item.dt, item.t0), found.lag, is_b) for is_b in (False, True))
    neurons = list(found.worst or range(a.shape[2]))[:_TRACES]
    pairs = np.array([[x[0, :_STEPS, neuron] for x in (a, b)] for neuron in neurons])
    pairs[:, 1] = (pairs[:, 1] - (found.offset or 0)) / (found.gain or 1)
    finite = pairs[np.isfinite(pairs)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    times = item.t0 + item.dt * (a.start + np.arange(pairs.shape[2]))
    for lane, (x, y) in enumerate(0.9 * ((pairs - low) / (high - low or 1) - 0.5)):
        axes.plot(times, lane + x, color=_A, linewidth=1.6, label=None if lane else "A")
        axes.plot(times, lane + y, color=_B, linewidth=0.8, label=None if lane else _legend("B, fitted", found.lag))
    axes.set_yticks(range(len(neurons)), [str(neuron) for neuron in neurons])
    return f"sample 0, from {low:.3g} to {high:.3g} in A's unit"


def _legend(name: str, lag: int) -> str:
    return f"{name}, moved by {-lag:+} step{'s' * (abs(lag) != 1)}" if lag else name
