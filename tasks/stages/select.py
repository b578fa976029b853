"""This module holds the edit `select`."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from attrs import evolve

from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document, Path, show_path
from nirflow.storage.model.observables import Grid, Observable, PaddedEvents, Window
from nirflow.storage.model.padding import unpad
from nirflow.storage.views import indexing, selection
from nirflow.storage.views.resample_spikes import own_steps
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.stages.base import Applied, DocumentStage, StageContext, blaming


@dataclass(frozen=True, kw_only=True)
class Select(DocumentStage):
    """Keeps part of a recording: `nodes` and `observables` by name, and `samples`, `time` and `neurons`.

    Names may be patterns. Numbers are written as in `0:64+100`, and a window as in `0s:250ms`.
    """

    name = "select"
    lossy = True
    allows_short_events: ClassVar[bool] = False
    """This says whether events may end before the window starts, as those of one source among many may."""
    nodes: Any = None
    observables: Any = None
    samples: Any = None
    time: Any = None
    neurons: Any = None

    def __post_init__(self) -> None:
        for option in ("nodes", "observables", "samples", "time", "neurons"):
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, _as_text(value, ":" if option == "time" else "+"))
        start, stop = indexing.window_in_seconds(self._window())
        if start == stop:
            raise UsageError(f"the window {self.time} is empty")
        for item in _split(self.samples) + _split(self.neurons):
            _parse_range(item)

    def run(self, document: Document, context: StageContext, applied: Applied) -> Document:
        if document.kind != "recording":
            if not self.on:
                message = f"select finds no recording, but a {document.kind}"
                context.findings.append(finding("stage-unused", (), message))
            return document
        self._check_names([path for path, leaf in document.leaves() if isinstance(leaf, Observable)])
        if self.time and (window := self._whole_steps(document)) != self._window():
            return replace(self, time=window).run(document, context, applied)
        document = evolve(document, tree=self._select_tree(document.tree, (), context, applied))
        if self._cuts and applied and document.extras.get("members"):
            for path in document.extras["members"]:
                _report_left_behind((path,), context)
            document.extras = document.extras | {"members": {}}
        return self._with_columns(document)

    def _check_names(self, observables: list[Path]) -> None:
        """Refuse a name that nothing has, and nodes that have none of the observables."""
        nodes, names = [show_path(path[:-1]) for path in observables], [str(path[-1]) for path in observables]
        for option, given, found in (("nodes", self.nodes, nodes), ("observables", self.observables, names)):
            for pattern in _split(given):
                if not any(_matches(name, pattern) for name in found):
                    there = ", ".join(dict.fromkeys(found))
                    raise DataError(f"select finds no {pattern!r} among the {option}: {there}")
        if observables and not any(map(self._is_named, observables)):
            there = ", ".join(map(show_path, observables))
            raise DataError(f"select finds no {self.observables} in the nodes {self.nodes}; there are {there}")

    def _with_columns(self, document: Document) -> Document:
        """Select the same rows of the columns, unless `on` has left some of their observables as they were."""
        kept = [path for path, leaf in document.leaves() if isinstance(leaf, Observable)]

        def rows(columns: dict[str, Array], chosen: str | None, name: str, paths: list[Path]) -> dict[str, Array]:
            if chosen is None or not all(map(self.applies_to, paths)):
                return columns
            return {key: _rows(column, chosen, name) for key, column in columns.items()}

        by_sample, by_node = rows(document.sample_columns, self.samples, "sample", kept), {}
        for node, columns in document.neuron_columns.items():
            if paths := [path for path in kept if path[0] == node]:
                by_node[node] = rows(columns, self.neurons, "neuron", paths)
        tables = {SAMPLE_COLUMNS: by_sample, NEURON_COLUMNS: by_node}
        extras = {key: item for key, item in (document.extras | tables).items() if item or key not in tables}
        return evolve(document, extras=extras)

    @property
    def _cuts(self) -> bool:
        return any(option is not None for option in (self.samples, self.time, self.neurons))

    def _select_tree(self, tree: dict[Any, Any], path: Path, context: StageContext, applied: Applied) -> dict[Any, Any]:
        kept = type(tree)()
        for name, item in tree.items():
            here = (*path, name)
            if isinstance(item, dict):
                inner = self._select_tree(item, here, context, applied)
                if inner or (not item and not self.nodes):
                    kept[name] = inner
            elif not self._is_named(here) or (isinstance(item, Array) and self._cuts and self.applies_to(here)):
                applied[show_path(here)] = {"dropped": 1}
                if self._is_named(here):
                    _report_left_behind(here, context)
            elif isinstance(item, Observable) and self._cuts and self.applies_to(here):
                with blaming(self.name, show_path(here)):
                    kept[name] = self._cut(item, context)
                applied[show_path(here)] = {"samples": kept[name].n_samples, "neurons": int(kept[name].n_neurons)}
            else:
                kept[name] = item
        return kept

    def _is_named(self, path: Path) -> bool:
        return _matches(show_path(path[:-1]), self.nodes) and _matches(str(path[-1]), self.observables)

    def _check_window(self, item: Observable) -> None:
        start, stop = indexing.window_in_seconds(self._window())
        end = own_steps(item).start(item.n_steps) if isinstance(item, Grid) else item.t_max
        if item.t0 < end <= start and (isinstance(item, Grid) or not self.allows_short_events):
            raise DataError(f"the window {self.time} starts after the recording's end, at {end:.6g} s")
        if stop <= item.t0:
            raise DataError(f"the window {self.time} ends before the recording's start, at {item.t0:.6g} s")

    def _cut(self, item: Observable, context: StageContext) -> Observable:
        self._check_window(item)
        samples = range(item.n_samples) if self.samples is None else _indices(self.samples, item.n_samples, "sample")
        neurons = None if self.neurons is None else _indices(self.neurons, int(item.n_neurons), "neuron")
        if neurons and len(set(neurons)) < len(neurons):
            raise DataError(f"the neurons {self.neurons} name one twice")
        if isinstance(item, Grid):
            return selection.select_grid(item, samples, self._window(), neurons)
        events = unpad(item, context.engine) if isinstance(item, PaddedEvents) else item
        cut = selection.select_events(events, samples, self._window(), neurons, context.engine)
        # That they were NIR's rows is what says that such values are 0 in between, and do not hold on.
        may_be_signal = events.value is not None and events.kind in ("signal", "unknown")
        return replace(cut, width=cut.longest) if may_be_signal and events.width is not None else cut

    def _whole_steps(self, document: Document) -> Window:
        """Return the window in whole steps if the grids share theirs, so that events keep the grids' origin."""
        grids = [leaf for path, leaf in document.leaves() if isinstance(leaf, Grid) and self.applies_to(path)]
        found, window = set(map(own_steps, grids)), self._window()
        if len(found) != 1:
            return window
        steps = found.pop()
        start, stop = indexing.window_in_seconds(window)
        first = start if math.isinf(start) else steps.start(int(steps.of(np.array([start]))[0]))
        last = stop if math.isinf(stop) else steps.start(steps.until(stop))
        if math.isclose(first, start, rel_tol=1e-12) and math.isclose(last, stop, rel_tol=1e-12):
            return window
        return None if math.isinf(first) else first, None if math.isinf(last) else last

    def _window(self) -> Window:
        return self.time and tuple(edge.strip() or None for edge in self.time.split(":"))


def _report_left_behind(path: Path, context: StageContext) -> None:
    message = "select cannot tell which part of this belongs to the selection"
    context.findings.append(finding("left-behind", path, message))


def _rows(column: Array, chosen: str, name: str) -> Array:
    return InMemory(column.read()[np.asarray(_indices(chosen, column.shape[0], name), int)])


def _split(option: str | None) -> list[str]:
    return [] if option is None else option.split("+")


def _matches(name: str, patterns: str | None) -> bool:
    """Tell whether a name matches any of the patterns, if some are given. A subgraph's name stands for all in it."""
    return patterns is None or any(
        name == pattern or fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*")
        for pattern in map(str.strip, patterns.split("+"))
    )


def _as_text(value: Any, separator: str) -> str:
    """Spell Python's slices and lists as a specification does, so that options are plain JSON."""
    if isinstance(value, range) and min(value.start, value.stop) < 0:  # which a slice would count from the end
        value = list(value)
    if isinstance(value, slice | range):
        return ":".join("" if part is None else str(part) for part in (value.start, value.stop, value.step))
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return str(value)
    return separator.join("" if item is None else _as_text(item, separator) for item in value)


def each_range(text: str, size: int, name: str) -> list[tuple[str, Sequence[int]]]:
    """Return each number or range in `text`, with the indices that it picks among `size`."""
    try:
        return [(item, indexing.to_indices(_parse_range(item), size, name)) for item in text.split("+")]
    except IndexError as error:
        raise DataError(str(error)) from None


def _parse_range(text: str) -> int | slice:
    try:
        numbers = [int(number) if number.strip() else None for number in text.split(":")]
        if len(numbers) > 3 or numbers[2:] == [0]:
            raise ValueError
        return slice(*numbers) if len(numbers) > 1 else int(text)
    except ValueError:
        raise UsageError(f"select takes numbers and ranges, as in 0:64+100; found {text!r}") from None


def _indices(text: str, size: int, name: str) -> Sequence[int]:
    parts = each_range(text, size, name)
    for item, indices in parts:
        if size and not indices:
            raise DataError(f"{item} picks none of the {size:,} {name}s")
    return parts[0][1] if len(parts) == 1 else [index for _, indices in parts for index in indices]
