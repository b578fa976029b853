"""This module makes sure that every option that describes a file is used or refused, whatever the format.

Each document passes through `apply_hints` after its format has read it. That applies the options which work alike for
all formats, and then holds each option against the result. A format that overlooks one therefore refuses it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from attrs import evolve

from nirflow.storage.arrays.base import Array, Unflattened
from nirflow.storage.errors import DataError
from nirflow.storage.model import axes
from nirflow.storage.model.document import Document, Path, leaves, show_path
from nirflow.storage.model.hints import Hints, agrees, flag_of, path_matches
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Grid, Observable
from nirflow.storage.model.time import seconds
from nirflow.storage.views.event_clock import on_clock

_LONE_ARRAY = "npy"
"""The name of such a file's grid is ours, and says nothing of its kind. Its earliest stores do not note that."""
_UNSEEN = ("axes", "columns", "time_unit")
"""A document does not show the effect of these options."""


def apply_hints(document: Document, hints: Hints) -> Document:
    """Return the document as the options describe it. Refuse one that it does not take, unless they are shared."""
    if document.kind == "recording":
        document = evolve(document, declared=dict(document.declared), left_out=list(document.left_out))
        document = document.mapped(lambda path, leaf: _apply_to_leaf(document, path, leaf, hints))
    unused = {}
    for name, given in hints.given().items():
        if reason := _why_unused(document, hints, name, given):
            unused[name] = f"{flag_of(name)} is not used: {reason}"
    document = evolve(document, unused=unused)
    if not hints.is_shared:
        refuse_unused([document], hints)
    return document


def refuse_unused(documents: Sequence[Document], hints: Hints) -> None:
    """Refuse an option that none of the documents has taken. Events that are on no clock may keep their times."""
    for name in hints.given():
        is_for_events = name == "dt" and any(map(_has_only_free_events, documents))
        if not is_for_events and all(name in document.unused for document in documents):
            raise DataError(documents[0].unused[name])


def _apply_to_leaf(document: Document, path: Path, leaf: Any, hints: Hints) -> Any:
    if not isinstance(leaf, Observable):
        return leaf
    is_lone = document.origin == _LONE_ARRAY and isinstance(leaf, Grid) and document.provenance.readers is None
    if leaf.kind is None and (kind := "unknown" if is_lone else kind_by_name(path[-1])):
        leaf = replace(leaf, kind=kind)
    before: dict[str, Any] = {}
    said = hints.kind_of(show_path(path))
    if said not in (None, leaf.kind) and not (said == "signal" and leaf.value_array is None):
        before["kind"] = leaf.kind
        leaf = replace(leaf, kind=said)
    if hints.sensor and len(leaf.neuron_shape) == 1 and (shape := _sensor_shape(hints.sensor, int(leaf.n_neurons))):
        before["neuron_shape"] = ()
        if isinstance(leaf, Grid):
            leaf = replace(leaf, data=Unflattened(leaf.data, shape))
        else:
            leaf = replace(leaf, neuron_shape=shape)
    if hints.dt and not isinstance(leaf, Grid) and (clocked := on_clock(leaf, hints.dt)):
        if clocked.time_unit != leaf.time_unit:
            document.left_out.append(f"the drift of {show_path(path)} from the clock of --dt")
        before["dt"], leaf = None, clocked
    if before:
        document.declared[show_path(path)] = before
    return leaf


def _sensor_shape(sensor: tuple[int, int], neurons: int) -> tuple[int, ...] | None:
    """Return the shape of a sensor with so many neurons: one plane of pixels, or one for each polarity."""
    width, height = sensor
    return {width * height: (height, width), 2 * width * height: (2, height, width)}.get(neurons)


def _why_unused(document: Document, hints: Hints, name: str, given: Any) -> str | None:
    if name in hints.stated:
        return f"the file states {_shown(name, hints.stated[name])}"
    if name in hints.used or _is_recorded(document, name, given):
        return None
    observables = {show_path(path): leaf for path, leaf in document.leaves() if isinstance(leaf, Observable)}
    if not observables:
        return f"this is of kind {document.kind}, and holds no spikes or signals"
    if name in ("spikes", "signals"):
        return _why_unnamed(observables, name, given)
    if name in _UNSEEN:
        return f"nothing in this file depends on being told its {name.replace('_', ' ')}"
    found = [value for leaf in observables.values() if (value := _value_of_option(leaf, name)) is not None]
    if any(agrees(given, value) for value in found):
        return None
    if not found and name == "dt":
        return "the times of the events are no ticks of such a clock, so they stay as they are"
    if not found:
        return f"no observable has {math.prod(given):,} neurons, or twice as many"
    return f"the file states {', '.join(dict.fromkeys(_shown(name, value) for value in found[:5]))}"


def _why_unnamed(observables: dict[str, Observable], name: str, patterns: Sequence[str]) -> str | None:
    for pattern in patterns:
        named = [leaf for path, leaf in observables.items() if path_matches(pattern, path)]
        if not named:
            return f"nothing is named {pattern}; there are {', '.join(list(observables)[:12])}"
        if name == "signals" and all(leaf.value_array is None for leaf in named):
            return f"{pattern} is a list of events without values"
    return None


def _is_recorded(document: Document, name: str, given: Any) -> bool:
    """Tell whether a store was made with this value of an option that its document does not show."""
    recorded = document.provenance.hints.get(name)
    return name in _UNSEEN and recorded is not None and getattr(Hints(**{name: recorded}), name) == given


def _value_of_option(leaf: Observable, name: str) -> Any:
    """Return what an observable has in the place of an option, if anything."""
    if name == "sensor":
        return leaf.neuron_shape[:-3:-1] if len(leaf.neuron_shape) > 1 else None
    if name == "t_max" and isinstance(leaf, Grid):
        return seconds(leaf.t0) + leaf.n_steps * seconds(leaf.dt)
    return getattr(leaf, "n_neurons" if name == "neurons" else name, None)


def _shown(name: str, value: Any) -> str:
    if name == "time_unit":
        return next((unit for unit in ("s", "ms", "us", "ns") if agrees(seconds(unit), value)), f"{value:.12g} s")
    if name in ("dt", "t0", "t_max"):
        return f"{seconds(value):.12g} s"
    return ("x" if name == "sensor" else ",").join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _has_only_free_events(document: Document) -> bool:
    steps = [leaf.dt for _, leaf in document.leaves() if isinstance(leaf, Observable)]
    return bool(steps) and all(dt is None for dt in steps)


_NODE = "neurons"


def with_bare_arrays(document: Document, hints: Hints) -> Document:
    """Make grids of a mapping's arrays, those at its top under the node `neurons`. A file's document is not changed."""
    has_arrays = any(isinstance(leaf, Array) for _, leaf in leaves(document.tree))
    is_mapping = document.origin is None and document.kind in ("tensors", "recording")
    if not (is_mapping and has_arrays and (hints.dt or hints.axes)):
        return document
    hints.need("a plain array", "dt", "axes")
    names = hints.use("axes")

    def as_grid(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        if (roles := axes.roles(names, leaf.ndim)) is None:
            raise axes.mismatch(names, f"{show_path(path)} has the shape {leaf.shape}")
        return Grid(axes.as_grid(leaf, roles), hints.dt or 0.0, hints.t0 or 0.0)

    tree = document.mapped(as_grid).tree
    loose = {name: tree.pop(name) for name in list(tree) if isinstance(tree[name], Grid)}
    if loose and tree.setdefault(_NODE, loose) is not loose:
        raise DataError(f"{next(iter(loose))} is under no node, and the name {_NODE} is taken; give it one")
    return evolve(document, kind="recording", tree=tree)
