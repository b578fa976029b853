"""An export: all sources are opened and fitted together first, and each part is then written as a conversion is."""

import functools
import itertools
import operator
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nirflow.storage.arrays.base import Allowance
from nirflow.storage.errors import DataError, TargetError, UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.storage.formats.parts import part_list
from nirflow.storage.limits import KIB
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.hints import Hints
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.views.concat import Common
from nirflow.tasks import pipeline
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.execution.units import parse_size
from nirflow.tasks.export.conditions import Condition
from nirflow.tasks.export.partition import Piece, dealt
from nirflow.tasks.export.reference import Reference
from nirflow.tasks.export.selection import Taker
from nirflow.tasks.export.sources import Sources, find
from nirflow.tasks.incremental.settling import hold_back
from nirflow.tasks.run.dispatch import share_files
from nirflow.tasks.run.options import SOURCE, Settings
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.work_item import Batch, Conversion, Progress, Run, pending
from nirflow.tasks.stages.base import Context
from nirflow.tasks.stages.select import Select
from nirflow.tasks.steps.ingest import gather, open_source
from nirflow.tasks.steps.plan import digest

_BATCH = 1000
_PER_ARRAY, _PER_SAMPLE = 4 * KIB, 64  # bytes that an open source holds


@dataclass(frozen=True)
class Choice:
    """What to take from each source, and how large a part may be."""

    select: Select
    where: tuple[Condition, ...]
    part_bytes: int | None
    part_samples: int | None

    @classmethod
    def parse(
        cls, where: Any = None, part_size: str | int | None = None, part_samples: int | None = None, **selection: Any
    ) -> "Choice":
        nbytes = None if part_size is None else parse_size(part_size)
        if any(limit is not None and limit < 1 for limit in (nbytes, part_samples)):
            raise UsageError("a part must have room for something")
        for name, value in selection.items():  # Select joins with +, because a stage's options are joined by commas
            selection[name] = value.replace(",", "+") if isinstance(value, str) and name != "time" else value
        conditions = map(Condition.parse, [where] if isinstance(where, str) else where or ())
        return cls(Select(**selection), tuple(conditions), nbytes, part_samples)

    @property
    def in_parts(self) -> bool:
        return bool(self.part_bytes or self.part_samples)


def export(
    sources: Sequence[Location],
    target: Location,
    choice: Choice,
    graph: Location | None,
    settings: Settings,
    engine: Engine,
    progress: Progress,
    perform: pipeline.Perform = operator.call,
) -> Report:
    """If any source fails or waits, nothing is written. Its results are those sources, or else the parts."""
    started = time.perf_counter()
    with naming(target):
        if settings.to == SOURCE:
            raise UsageError("an export joins its sources, so it has no one format to go back to")
        if settings.only and not settings.dry_run:
            raise UsageError("`only` would make this another dataset; it is for a dry run of an export")
        if choice.in_parts and base.by_suffix(target.name):
            raise UsageError("parts go into a folder; give one, and name their format with --to")
        run = pipeline.start(target, choice.in_parts, choice.in_parts, settings, engine, progress)
        assert run.format is not None
        base.check_holds(run.format, "recording")
        if any(against.address == target.address for against in settings.bases):
            raise TargetError("this is the base, without which the result could not be read")
    # Edits may be what makes sources fit. Encodings work on whole arrays, so they wait for the join.
    edits = tuple(itertools.takewhile(lambda stage: not stage.stored, settings.stages))
    context = Context(engine, Allowance(engine.largest_block // 2), settings.verify)
    taker = Taker(choice.select, choice.where, edits, settings.hints, context)
    found = find(sources, target, taker, settings)
    run.settings = replace(settings, stages=settings.stages[len(edits) :], hints=settings.hints.shared(len(found) > 1))
    with pipeline.session(run, list(found)):
        results = _Export(run, choice, taker, found).do(graph, perform)
    return Report([conversion.result for conversion in results], time.perf_counter() - started)


@dataclass
class _Export:
    run: Run
    choice: Choice
    taker: Taker
    sources: Sources
    common: Common = field(default_factory=Common)
    pieces: list[Piece] = field(default_factory=list)
    held: int = 0

    def do(self, graph: Location | None, perform: pipeline.Perform) -> Batch:
        run, found = self.run, list(self.sources)
        if run.settings.job:
            hold_back(found, run)
        for start in range(0, len(waiting := pending(found)), _BATCH):
            perform(self.ingest, waiting[start : start + _BATCH], run)
        results = [item for item in found if item.result.outcome]
        notes, outputs = list[Finding](), Batch()
        has_nothing_yet = run.settings.job and len(results) == len(found) and not self.choice.where
        if all(item.result.outcome == "skipped" for item in results) and not has_nothing_yet:
            notes, outputs = self.taker.findings(), self._outputs(graph)
        run.progress.expect(len(results) + len(outputs), sum(output.expected for output in outputs))
        for item in results:
            run.progress.finish(item.result)
        with naming(run.target):
            return results + self._write_all(outputs, notes, perform)

    def ingest(self, batch: Batch, run: Run) -> None:
        share_files(batch, run, _open_all)
        for item in pending(batch):
            run.engine.check_going()
            with item.attempt():
                self._take(item)
            item.release()
            if not run.engine.fits(2 * self.held):  # what it asks for must do for the rest too
                count = len(self.sources)
                run.engine.check_fits(2 * self.held * count // len(self.pieces), f"the list of {count:,} sources")

    def _take(self, item: Conversion) -> None:
        assert item.found is not None
        if (kind := item.document.kind) != "recording":
            if item.found.searched:
                return item.skip(f"not a recording, but of kind {kind}")
            raise DataError(f"only recordings can be exported; this is of kind {kind}")
        name, fields = item.result.source, self.sources[item]
        if (document := self.taker.take(name, item.document, fields)) is not None:
            piece = Piece(name, document, item, item.identity and (item.identity, fields), item.result.source_bytes)
            self.common.add(piece)
            self.pieces.append(replace(piece, of_samples=piece.n_samples))
            self.held += _PER_ARRAY * len(list(document.arrays())) + _PER_SAMPLE * piece.n_samples
        return None

    def _outputs(self, graph: Location | None) -> Batch:
        run, choice, taker = self.run, self.choice, self.taker
        assert run.format is not None
        if not self.pieces:
            raise DataError("no sample is chosen, so there is nothing to export", run.target)
        if choice.select.time and not self.common.has_duration():
            raise DataError(f"the window {choice.select.time} starts after the end of every source", run.target)
        outputs = []
        if graph:
            place = run.target / "_graph.nir" if run.is_folder else None
            place = place or run.target.parent / f"{base.split_suffix(run.target.name)[0]}.graph.nir"
            (item,), _ = gather([graph], None)
            open_source(item, None, Hints())
            outputs.append(_aimed(item, place, base.named("nir")))
        recipe = choice.select.to_json(), choice.where, [stage.to_json() for stage in taker.edits]
        reference = Reference(run, taker, self.common, self.sources)
        for number, part in enumerate(dealt(self.pieces, choice.part_bytes, choice.part_samples, taker.context)):
            samples = sum(piece.n_samples for piece in part)
            item = Conversion(None, f"{samples:,} sample{'s' * (samples > 1)} from {part[0].name}")
            item.result.source += f" and {len(part) - 1:,} more" if len(part) > 1 else ""
            with naming(run.target):
                item.document = self.common.join(part)
            item.reference = functools.partial(reference.of, part)
            item.document.provenance["stages"] = [choice.select.to_json(), *recipe[2]]
            if all(piece.identity for piece in part):
                item.identity = digest([piece.identity for piece in part], recipe, self.common)
            item.expected = item.result.source_bytes = round(sum(piece.stored for piece in part))
            place = run.target / f"part-{number:05}{run.format.suffixes[0]}" if run.is_folder else run.target
            outputs.append(_aimed(item, place, run.format))
        self._refuse_strays({output.target.name for output in outputs})
        return outputs

    def _write_all(self, outputs: Batch, notes: list[Finding], perform: pipeline.Perform) -> Batch:
        """Gives the outputs up to the first that fails. The `notes` on the whole export go with the first part."""
        run, earlier = self.run, None
        is_listed = bool(outputs) and run.is_folder and not run.settings.dry_run
        for number, output in enumerate(outputs):
            if is_listed and earlier is None and (run.settings.overwrite or not output.format.occupies(output.target)):
                earlier = part_list.withdraw_list(run.target)
            self._write(output, perform)
            if output.reference:
                output.result.findings, notes = [*output.result.findings, *notes], []
            run.progress.advance(output.expected - output.reported)
            run.progress.finish(output.result)
            if output.result.outcome == "failed":
                if earlier is not None and not output.result.problems:
                    part_list.reinstate_list(run.target, earlier)
                return outputs[: number + 1]
        if is_listed:
            names = [output.target.name for output in outputs if output.reference]
            part_list.write_list(run.target, part_list.measured(run.target, names))
        return outputs

    def _write(self, output: Conversion, perform: pipeline.Perform) -> None:
        run = self.run
        held = self.held * (2 if run.settings.verify else 1)  # the sources are then opened a second time
        settings = run.settings if output.reference else replace(run.settings, stages=())
        own = replace(run, settings=settings, engine=run.engine.beside(held))
        for step in pipeline.STEPS[1:]:
            perform(step, [output], own)

    def _refuse_strays(self, names: set[str]) -> None:
        """A reader of the folder would take them for part of this dataset."""
        target = self.run.target
        with naming(target):
            present = target.volume.children(target.path) if self.run.is_folder and target.stat() else {}
        if strays := sorted(set(filter(part_list.is_part, present)) - names):
            cause = f"this holds {len(strays):,} parts that this export would not replace, such as {strays[0]}"
            raise TargetError(f"{cause}; remove them, or choose another folder", target)


def _open_all(group: Batch, run: Run, _: Runner) -> None:
    for item in group:
        with item.attempt():
            open_source(item, run.settings.base, run.settings.hints, frugal=True)
            if item.source:
                part_list.check_part(item.source.location)


def _aimed(item: Conversion, target: Location, format: base.Format) -> Conversion:
    item.target, item.format = target, format
    item.result.target, item.result.kind = str(target), item.document.kind
    return item
