"""This module writes and parses the last column of an exported CSV, which says what an observable's rows cannot."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.time import seconds

COLUMN, SAME = "about", "same"
"""The first row of an observable has its description, and the others `SAME`. Empty cells would make pandas warn."""
TEXT = "text"
_TIMES = ("t0", "t_max", "dt", "time_unit")


@dataclass(frozen=True)
class Description:
    """A Description holds what the first row of an observable says of it."""

    samples: int
    steps: int | None
    """This is the length of a grid, and None for events."""
    neurons: tuple[int, ...]
    dtypes: dict[str, np.dtype[Any]]
    """These are the types of its arrays, by the name of their field."""
    fields: dict[str, Any]
    """These are its other fields."""
    labels: list[str]
    """These are the types of the sample columns."""


def describe(item: Grid | Events, labels: dict[str, Values]) -> str:
    """Return words such as `samples=3 steps=100 neurons=2x34x34 data=uint8 t0=0.0 dt=0.001 kind=spikes`."""
    words: dict[str, Any] = {"samples": item.n_samples, "steps": getattr(item, "n_steps", None)}
    words["neurons"] = "x".join(map(str, item.neuron_shape))
    for name, array in (item.columns if isinstance(item, Grid) else item.per_event).items():
        words[name] = array.dtype.name if array.dtype.kind in "biuf" and array.dtype.isbuiltin != 2 else "float32"
    for name in _TIMES:
        if (time := getattr(item, name, None)) is not None:
            words[name] = seconds(time)
    words["kind"] = item.kind
    if isinstance(item, Events) and item.value is not None:  # these say that a signal is 0 between its events
        words |= {"cells": "true" if item.grid_dtype else None, "width": item.width}
    words["labels"] = "+".join(TEXT if one.dtype.kind == "O" else one.dtype.name for one in labels.values()) or None
    return " ".join(f"{name}={value}" for name, value in words.items() if value is not None)


def parse(text: str) -> Description:
    """Parse what `describe` has written. Any other text raises one of Python's own errors."""
    words = dict(word.split("=") for word in text.split())
    steps = int(words["steps"]) if "steps" in words else None
    event_arrays = ["idx", "time", "value"] if "value" in words else ["idx", "time"]
    arrays = event_arrays if steps is None else ["data"]
    fields = {name: float(words[name]) for name in _TIMES if name in words} | {"kind": words.get("kind")}
    if "cells" in words:
        fields["grid_dtype"] = words["value"]
    if "width" in words:
        fields["width"] = int(words["width"])
    about = Description(
        int(words["samples"]),
        steps,
        tuple(map(int, words["neurons"].split("x"))),
        {name: np.dtype(words[name]) for name in arrays},
        fields,
        words["labels"].split("+") if "labels" in words else [],
    )
    dtypes = [*about.dtypes.values(), *(np.dtype(name) for name in about.labels if name != TEXT)]
    sizes = (about.samples, 1 if steps is None else steps, *about.neurons)
    if any(dtype.kind not in "biuf" for dtype in dtypes) or min(sizes) < 0 or math.prod(sizes) >= 2**63:
        raise ValueError(text)
    return about
