"""This module takes from each source what an export has chosen, and passes over no choice in silence."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage.arrays.base import InMemory
from nirflow.storage.errors import DataError
from nirflow.storage.model.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document, Path, show_path
from nirflow.storage.model.findings import Finding, merge_findings
from nirflow.storage.model.hints import Hints, agrees, flag_of
from nirflow.storage.model.observables import EventList, Observable
from nirflow.storage.model.padding import unpad_all
from nirflow.storage.views.apply_hints import refuse_unused
from nirflow.storage.views.concat import unjoinable_extras
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.checks.recording import check_columns
from nirflow.tasks.checks.values import check_values
from nirflow.tasks.export.conditions import Condition, labels
from nirflow.tasks.export.options import ExportOptions
from nirflow.tasks.export.patterns import repeated
from nirflow.tasks.stages.apply import apply_stages
from nirflow.tasks.stages.base import Applied, Stage, StageContext
from nirflow.tasks.stages.select import Select, each_range

Fields = Mapping[str, str | int]


def parse_selection(own: ExportOptions) -> tuple[Select, tuple[Condition, ...]]:
    """Return the stage and the conditions that an export's options stand for."""
    select = Select(nodes=own.nodes, observables=own.observables, samples=own.samples, time=own.time)
    return select, tuple(map(Condition.parse, own.where))


class _SelectAmongMany(Select):
    allows_short_events = True


@dataclass
class SampleSelector:
    select: Select
    where: Sequence[Condition]
    edits: Sequence[Stage]
    hints: Hints
    context: StageContext
    _labels: dict[str, set[Any]] = field(default_factory=lambda: collections.defaultdict(set))
    """This has all values that the sources have in each column that is filtered on."""
    _fields: set[str] = field(default_factory=set)
    _ranges: dict[str, bool] = field(default_factory=dict)
    """This says for each range of `--samples` whether it has picked any."""
    _examples: dict[object, Document] = field(default_factory=dict)
    """This keeps one source for each way in which sources have taken the options."""
    _unused: list[Finding] = field(default_factory=list)

    def admits(self, fields: Fields) -> bool:
        """Tell by the fields of its path whether a source is worth opening."""
        known = [condition for condition in self.where if condition.column in fields]
        for condition in known:
            self._labels[condition.column].add(fields[condition.column])
            self._fields.add(condition.column)
        return all(condition.holds(repeated(fields[condition.column], 1))[0] for condition in known)

    def take(self, name: str, document: Document, fields: Fields) -> Document | None:
        """Return the chosen part of a source, with `fields` as columns, or None if that has no sample."""
        select, context = self.select, self.context
        self._note_options(name, document)
        document = Select(nodes=select.nodes, observables=select.observables).run(document, context, Applied())
        document = _labelled(_observables_only(document), fields)
        self._check_span(document)
        count = document.sample_columns["source_index"].shape[0]
        if not (samples := self._samples(document, count)):
            return None
        cut = _SelectAmongMany(samples=None if samples == range(count) else samples, time=select.time)
        return unpad_all(apply_stages(document, [cut, *self.edits], context)[0], context.engine)

    def findings(self) -> list[Finding]:
        """Judge the choices and options once all sources are taken, and refuse those that were of use to none."""
        if self._examples:
            refuse_unused(list(self._examples.values()), self.hints)
        if idle := [text for text, has_picked in self._ranges.items() if not has_picked]:
            raise DataError(f"--samples {idle[0]} picks no sample of any source")
        found: list[Finding] = []
        for condition in self.where:
            if seen := self._labels[condition.column]:
                found += condition.check(seen, condition.column in self._fields)
        return found + self._unused + merge_findings(self.context.findings)

    def _note_options(self, name: str, document: Document) -> None:
        clocks = frozenset(getattr(leaf, "dt", None) for _, leaf in document.leaves() if isinstance(leaf, Observable))
        self._examples.setdefault((frozenset(document.unused), clocks == {None}), document)
        if document.unused:
            self._unused.append(finding("option-unused", (), f"in {name}, {'; '.join(document.unused.values())}"))

    def _check_span(self, document: Document) -> None:
        """Refuse a --t0 or --t-max that cuts off events. After the join or a window, that would no longer show."""
        given = {name: time for name in ("t0", "t_max") if (time := getattr(self.hints, name)) is not None}
        for path, leaf in document.leaves() if given else ():
            if isinstance(leaf, EventList) and (names := [n for n in given if agrees(given[n], getattr(leaf, n))]):
                engine = self.context.engine
                for found in check_values(Document("recording", {"": {"": leaf}}), engine, engine.largest_block):
                    if found.code == "time-range":
                        cause = (
                            f"{' or '.join(map(flag_of, names))} cuts off events of {show_path(path)}: {found.message}"
                        )
                        raise DataError(f"{cause}; to keep only a window, use --time")

    def _samples(self, document: Document, count: int) -> Sequence[int]:
        samples: Sequence[int] = range(count)
        if self.select.samples is not None:
            ranges = each_range(self.select.samples, count, "sample")
            for text, numbers in ranges:
                self._ranges[text] = self._ranges.get(text, False) or bool(numbers)
            samples = ranges[0][1] if len(ranges) == 1 else [number for _, numbers in ranges for number in numbers]
        keep = np.ones(count, bool)
        for condition in self.where:
            if (column := document.sample_columns.get(condition.column)) is None:
                known = ", ".join(document.sample_columns)
                raise DataError(f"it has no column {condition.column} to filter on; there are {known}")
            keep &= condition.holds(values := column.read())
            self._labels[condition.column].update(labels(values))
        return samples if keep.all() else [number for number in samples if keep[number]]


def _observables_only(document: Document) -> Document:
    """Keep the observables and the columns, and list all else as left out."""
    extras = {key: document.extras[key] for key in (SAMPLE_COLUMNS, NEURON_COLUMNS) if key in document.extras}
    left_out = [*document.left_out, *unjoinable_extras(document)]

    def pruned(tree: dict[Any, Any], path: Path) -> dict[Any, Any]:
        kept = type(tree)()
        for name, item in tree.items():
            if isinstance(item, dict | Observable):
                kept[name] = pruned(item, (*path, name)) if isinstance(item, dict) else item
            else:
                left_out.append(show_path((*path, name)))
        return kept

    return evolve(document, tree=pruned(document.tree, ()), extras=extras, left_out=left_out)


def _labelled(document: Document, fields: Fields) -> Document:
    """A source that is itself an export keeps the origins that it has."""
    counts = {show_path(path): leaf.n_samples for path, leaf in document.leaves() if isinstance(leaf, Observable)}
    if len(set(counts.values())) != 1:
        found = ", ".join(f"{path} has {count}" for path, count in list(counts.items())[:10]) or "it has none"
        raise DataError(f"its observables must have one number of samples, but {found}")
    for wrong in check_columns(document):
        raise DataError(f"{wrong.path}: {wrong.message}")
    count, own = max(counts.values()), document.sample_columns
    if taken := own.keys() & fields.keys() - {"source_file"}:
        raise DataError(f"it already has a column {min(taken)}; give the pattern's field another name")
    added = {name: InMemory(repeated(value, count)) for name, value in fields.items()}
    added["source_index"] = InMemory(np.arange(count))
    return evolve(document, extras=document.extras | {SAMPLE_COLUMNS: added | own})
