"""The last column of an exported CSV, which says in each observable's first row what its rows cannot."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.time import seconds

COLUMN, SAME = "about", "same"
"""Its name, and what the other rows have. With empty cells there, pandas would warn of mixed types."""
TEXT = "text"
_TIMES = ("t0", "t_max", "dt", "time_unit")


@dataclass(frozen=True)
class About:
    samples: int
    steps: int | None
    """Of a grid."""
    neurons: tuple[int, ...]
    dtypes: dict[str, np.dtype[Any]]
    """Of its arrays, by the name of their field."""
    fields: dict[str, Any]
    """Its other fields."""
    labels: list[str]
    """The type of each sample column."""


def describe(item: Grid | Events, labels: dict[str, Values]) -> str:
    """Gives words such as `samples=3 steps=100 neurons=2x34x34 data=uint8 t0=0.0 dt=0.001 kind=spikes`."""
    words: dict[str, Any] = {"samples": item.n_samples, "steps": getattr(item, "n_steps", None)}
    words["neurons"] = "x".join(map(str, item.neuron_shape))
    for name, array in (item.columns if isinstance(item, Grid) else item.per_event).items():
        words[name] = array.dtype.name if array.dtype.kind in "biuf" and array.dtype.isbuiltin != 2 else "float32"
    words |= {name: seconds(time) for name in _TIMES if (time := getattr(item, name, None)) is not None}
    words["kind"] = item.kind
    if isinstance(item, Events) and item.value is not None:  # these say that a signal is 0 between its events
        words |= {"cells": "true" if item.grid_dtype else None, "width": item.width}
    words["labels"] = "+".join(TEXT if one.dtype.kind == "O" else one.dtype.name for one in labels.values()) or None
    return " ".join(f"{name}={value}" for name, value in words.items() if value is not None)


def parse(text: str) -> About:
    """Raises what Python does on a text that `describe` has not given."""
    words = dict(word.split("=") for word in text.split())
    steps = int(words["steps"]) if "steps" in words else None
    arrays = ["data"] if steps is not None else ["idx", "time", *["value"] * ("value" in words)]
    fields = {name: float(words[name]) for name in _TIMES if name in words} | {"kind": words.get("kind")}
    fields |= {"grid_dtype": words["value"]} if "cells" in words else {}
    fields |= {"width": int(words["width"])} if "width" in words else {}
    about = About(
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
