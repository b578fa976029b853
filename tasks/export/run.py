"""This module is `nirflow export`. It opens all sources and fits them together, and then writes each part."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from nirflow.storage import part_list
from nirflow.storage.errors import DataError, TargetError, UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.formats import registry
from nirflow.storage.formats.base import Format
from nirflow.storage.limits import KIB
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.provenance import Provenance
from nirflow.storage.views.concat import Common
from nirflow.tasks.driver import Driver, in_batches
from nirflow.tasks.export.options import ExportOptions
from nirflow.tasks.export.partition import ExportSource, partition
from nirflow.tasks.export.reference import ReferenceReader
from nirflow.tasks.export.selection import Fields, SampleSelector, parse_selection
from nirflow.tasks.export.sources import find_sources
from nirflow.tasks.incremental.settling import defer_unsettled
from nirflow.tasks.run.destination import Destination, Target
from nirflow.tasks.run.dispatch import map_files
from nirflow.tasks.run.options import SOURCE, Graph, Options
from nirflow.tasks.run.report import Report, Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, attempt, pending, updated
from nirflow.tasks.steps.discover import discover
from nirflow.tasks.steps.ingest import open_source
from nirflow.tasks.steps.order import AFTER_INGEST
from nirflow.tasks.steps.plan import digest

_BATCH = 1000
_PER_ARRAY, _PER_SAMPLE = 4 * KIB, 64  # bytes that an open source holds


def export(sources: Sequence[Location], target: Location, own: ExportOptions, driver: Driver) -> Report:
    """Export the sources. If any fails or waits, nothing is written, and the report has those in place of the parts."""
    return _Export(target, own, driver).export(sources)


def _choose_destination(target: Location, own: ExportOptions, options: Options) -> tuple[Destination, Format]:
    with naming(target):
        if options.to == SOURCE:
            raise UsageError("an export joins its sources, so it has no one format to go back to")
        if options.only and not options.dry_run:
            raise UsageError("--only would make this another dataset; it is for a dry run of an export")
        if own.in_parts and registry.by_suffix(target.name):
            raise UsageError("parts go into a folder; give one, and name their format with --to")
        destination = Destination.choose(target, options, many=own.in_parts, may_be_folder=own.in_parts)
        assert destination.format is not None
        registry.check_holds(destination.format, "recording")
        if any(base.address == target.address for base in options.target_bases):
            raise TargetError("this is the base, without which the result could not be read")
    return destination, destination.format


class _Export:
    """This gathers what is chosen of each source, from which the parts are then cut."""

    def __init__(self, target: Location, own: ExportOptions, driver: Driver) -> None:
        options = driver.run.options
        self.target, self.own, self.driver = target, own, driver
        destination, self.format = _choose_destination(target, own, options)
        # Edits may be what makes sources fit. Encodings work on whole arrays, so they wait for the join.
        edits = tuple(itertools.takewhile(lambda stage: not stage.stored, options.stages))
        self.run = replace(driver.run.with_options(stages=options.stages[len(edits) :]), destination=destination)
        context = self.run.stage_context(share=2, thorough=options.verify)
        self.selector = SampleSelector(*parse_selection(own), edits, options.hints, context)
        self.columns: dict[int, Fields] = {}
        self.common, self.pieces = Common(), list[ExportSource]()
        self.held = self.count = 0

    def export(self, sources: Sequence[Location]) -> Report:
        driver, options = self.driver, self.run.options
        items = driver.discover(functools.partial(self._find, sources))
        self.run = self.run.with_options(hints=options.hints.shared(len(items) > 1))
        with driver.lock_and_connect(self.target, self.own.in_parts, items):
            items = defer_unsettled(items, self.run)
            batches = in_batches(pending(items), _BATCH)
            items = updated(
                items, [item for batch in batches for item in driver.perform([self.ingest], batch, self.run)]
            )
            left_out = [item for item in items if not item.is_pending]
            has_nothing_yet = options.job and len(left_out) == len(items) and not self.own.where
            if has_nothing_yet or any(item.result.outcome != "skipped" for item in left_out):
                driver.register(left_out)
            else:
                notes = self.selector.findings()
                with naming(self.target):
                    self._write_all(driver.register(left_out + self._outputs()), notes)
        return driver.report()

    def _find(self, sources: Sequence[Location]) -> Batch:
        items, self.columns = find_sources(sources, self.target, self.selector, self.run.options)
        self.count = len(items)
        return items

    def ingest(self, batch: Batch, run: Run) -> Batch:
        """This is an export's first step. It opens the sources, and keeps what is chosen of them in `pieces`."""
        batch = map_files(functools.partial(open_source, keep_lazy=True, hash_parts=True), batch, run)
        for position, item in enumerate(batch):
            batch[position] = (attempt(self._take, item, run) if item.is_pending else item).closed()
            if not run.engine.budget.fits(2 * self.held):  # what it asks for must do for the rest too
                needed = 2 * self.held * self.count // len(self.pieces)
                run.engine.budget.check_fits(needed, f"the list of {self.count:,} sources")
        return batch

    def _take(self, item: WorkItem, _: Run) -> WorkItem:
        if (kind := item.document.kind) != "recording":
            if item.found and item.found.searched:
                return item.skipped(f"not a recording, but of kind {kind}")
            raise DataError(f"only recordings can be exported; this is of kind {kind}")
        name, fields = item.result.source, self.columns[item.number]
        if (document := self.selector.take(name, item.document, fields)) is not None:
            self.common.add(name, document)
            identity = item.identity and (item.identity, fields)
            piece = ExportSource(item.closed(), document, identity, item.result.source_bytes)
            self.pieces.append(replace(piece, of_samples=piece.n_samples))
            self.held += _PER_ARRAY * len(list(document.arrays())) + _PER_SAMPLE * piece.n_samples
        return item

    def _outputs(self) -> Batch:
        """Return an item for the graph, if there is one, and one for each part."""
        selector, graph = self.selector, self.run.options.graph
        if not self.pieces:
            raise DataError("no sample is chosen, so there is nothing to export")
        if selector.select.time and not self.common.has_duration():
            raise DataError(f"the window {selector.select.time} starts after the end of every source")
        outputs = [self._graph_output(graph)] if graph else []
        reference = ReferenceReader(self.run, selector, self.common, self.columns)
        for number, part in enumerate(
            partition(self.pieces, self.own.part_size, self.own.part_samples, selector.context)
        ):
            place = self.target / f"part-{number:05}{self.format.suffixes[0]}" if self.own.in_parts else self.target
            outputs.append(self._part_output(part, place, reference))
        self._refuse_strays({output.target.location.name for output in outputs})
        return outputs

    def _graph_output(self, graph: Graph) -> WorkItem:
        beside = self.target.parent / f"{registry.split_suffix(self.target.name)[0]}.graph.nir"
        place = self.target / "_graph.nir" if self.own.in_parts else beside
        item = open_source(discover([graph.given], None)[0], self.run.with_options(hints=Hints(), base=None))
        item.result.target, item.result.kind = str(place), item.document.kind
        return replace(item, target=Target(place, registry.named("nir")))

    def _part_output(self, part: list[ExportSource], place: Location, reference: ReferenceReader) -> WorkItem:
        select, edits = self.selector.select.to_json(), [stage.to_json() for stage in self.selector.edits]
        samples = sum(piece.n_samples for piece in part)
        name = f"{samples:,} sample{'s' * (samples > 1)} from {part[0].name}"
        name += f" and {len(part) - 1:,} more" if len(part) > 1 else ""
        document = self.common.join([(piece.name, piece.document) for piece in part])
        document.provenance = Provenance(stages=[select, *edits])
        identities = [piece.identity for piece in part]
        return WorkItem(
            Result(name, str(place), kind=document.kind, source_bytes=round(sum(piece.stored for piece in part))),
            document=document,
            target=Target(place, self.format),
            identity=digest(identities, (select, self.selector.where, edits), self.common) if all(identities) else None,
            joined_from=tuple(piece.source.number for piece in part),
            reference=functools.partial(reference.read, part),
        )

    def _write_all(self, outputs: Batch, notes: list[Finding]) -> None:
        """Write the outputs up to the first that fails. The `notes` on the whole export go with the first part."""
        options, earlier = self.run.options, None
        is_listed = self.own.in_parts and not options.dry_run
        held = self.held * (2 if options.verify else 1)  # the sources are then opened a second time
        run = replace(self.run, engine=self.run.engine.with_reserved(held))
        for output in outputs:
            if (
                is_listed
                and earlier is None
                and (options.overwrite or not output.target.format.occupies(output.target.location))
            ):
                earlier = part_list.withdraw_list(self.target)
            (done,) = self.driver.perform(
                AFTER_INGEST, [output], run if output.reference else run.with_options(stages=())
            )
            if output.reference:
                done.result.findings, notes = [*done.result.findings, *notes], []
            self.driver.finish([done])
            if done.result.outcome == "failed":
                if earlier is not None and not done.result.problems:
                    part_list.reinstate_list(self.target, earlier)
                return
        if is_listed:
            names = [output.target.location.name for output in outputs if output.reference]
            part_list.write_list(self.target, part_list.take_digests(self.target, names))

    def _refuse_strays(self, names: set[str]) -> None:
        """Refuse parts of another export, which a reader of the folder would take for part of this dataset."""
        present = self.target.volume.children(self.target.path) if self.own.in_parts and self.target.stat() else {}
        if strays := sorted(set(filter(part_list.is_part, present)) - names):
            cause = f"this holds {len(strays):,} parts that this export would not replace, such as {strays[0]}"
            raise TargetError(f"{cause}; remove them, or choose another folder")
