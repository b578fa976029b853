"""This module makes a recording of what a Nengo simulator's probes hold. It never imports Nengo."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import InMemory, Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.document import Document
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.observables import Grid
from nirflow.storage.views.spike_counts import multiples


def from_nengo(simulator: Any, probes: Mapping[str, Mapping[str, Any]] | None = None) -> Document:
    """Return the steps that a `nengo.Simulator` has run since it started, or since its probes were last cleared.

    `probes` picks and names them, as in `{"lif1": {"spikes": probe}}`. Otherwise all are taken: a node has the label
    of what was probed, and an observable that of its probe. Unfiltered spikes become counts. Nengo gives each step
    the time of its end, so its row at the time dt is step 0.
    """
    if not all(hasattr(simulator, name) for name in ("model", "data", "dt", "n_steps")):
        raise UsageError(f"expected a nengo.Simulator, found {type(simulator).__name__}")
    named = _name_probes(simulator.model.probes) if probes is None else probes
    if not named:
        raise DataError("the model has no probes, so there is nothing to record")
    tree = {
        node: {name: _grid(simulator, probe, f"{node}/{name}") for name, probe in own.items()}
        for node, own in named.items()
    }
    return Document("recording", tree)


def _name_probes(probes: list[Any]) -> dict[str, dict[str, Any]]:
    tree: dict[str, dict[str, Any]] = {}
    nodes: dict[int, str] = {}
    for probe in probes:
        probed = getattr(probe.obj, "ensemble", probe.obj)
        if id(probed) not in nodes:
            nodes[id(probed)] = _free_name(getattr(probed, "label", None) or type(probed).__name__.lower(), tree)
        own = tree.setdefault(nodes[id(probed)], {})
        own[_free_name(probe.label or ("spikes" if _spiking_neurons(probe) else probe.attr), own)] = probe
    return tree


def _free_name(name: str, taken: Mapping[str, Any]) -> str:
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _spiking_neurons(probe: Any) -> Any:
    """Return the type of the neurons, if the probe is of their bare spikes."""
    neurons = getattr(getattr(probe.obj, "ensemble", None), "neuron_type", None)
    bare = probe.attr in ("output", "spikes") and probe.synapse is None
    return neurons if bare and getattr(neurons, "spiking", False) else None


def _kind(probe: Any) -> ObservableKind | None:
    """Return a probe's kind. A node or a connection may put out anything, so only a filter says what theirs is."""
    if _spiking_neurons(probe):
        return "spikes"
    is_of_ensemble = hasattr(getattr(probe.obj, "ensemble", probe.obj), "neuron_type")
    return "signal" if is_of_ensemble or probe.synapse is not None else None


def _grid(simulator: Any, probe: Any, name: str) -> Grid:
    if probe not in simulator.model.probes:
        raise UsageError(f"{name} is no probe of this simulator's model")
    dt = float(probe.sample_every or simulator.dt)
    if not math.isclose(period := dt / simulator.dt, round(period)):
        raise DataError(f"{name} samples every {dt} s, which is no multiple of dt, so its steps are uneven")
    values = np.asarray(simulator.data[probe])
    if not values.size:
        raise DataError(f"{name} holds no step; run the simulator for at least {dt} s first")
    if not hasattr(simulator, "minibatch_size"):  # NengoDL has the sample axis already
        values = values[None]
    values = values.reshape(*values.shape[:2], *(values.shape[2:] or (1,)))
    if neurons := _spiking_neurons(probe):
        values = _counts(values, neurons, simulator.dt, name)
    t0 = (int(simulator.n_steps) // round(period) - values.shape[1]) * dt
    return Grid(InMemory(values), dt, t0, _kind(probe))


def _counts(pulses: Values, neurons: Any, dt: float, name: str) -> Values:
    height = getattr(neurons, "amplitude", 1) / dt
    if (counts := multiples(pulses, height)) is None:
        raise DataError(f"{name} holds values that are no multiples of amplitude/dt, {height:g}")
    signed = getattr(neurons, "negative", False) or counts.min() < 0 or counts.max() > 255
    return counts.astype(np.int16 if signed else np.uint8)
