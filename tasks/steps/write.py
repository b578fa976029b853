"""Step 4, write, plans each target and commits it, unless it is already there."""

import functools
from collections.abc import Generator, Sequence
from dataclasses import replace

from nirflow.storage.errors import DataError, TargetError
from nirflow.storage.model.document import Document, show_path
from nirflow.storage.model.findings import Finding, merge_findings
from nirflow.storage.model.hints import Hints, agrees, flag_of
from nirflow.storage.model.provenance import READERS, Provenance
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Writing
from nirflow.tasks.checks.values import probe_for
from nirflow.tasks.run.dispatch import map_documents
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, each_pending, pending, recording_failure, updated
from nirflow.tasks.steps import shortfalls
from nirflow.tasks.steps.plan import Plan, content_key, make_plan, stored_hints, versions
from nirflow.tasks.steps.up_to_date import is_occupied, mark_unchanged_or_explain
from nirflow.tasks.steps.validate import enforce_strict

WriteInProgress = Generator[Sequence[str], None, None]
"""It yields the paths that must be flushed before it goes on."""

_ROUNDS = 10


def write(batch: Batch, run: Run) -> Batch:
    """Return the items as converted, unchanged, or in a dry run planned."""
    batch = each_pending(_adapt, batch, run)
    return updated(batch, map_documents(_write_group, pending(batch), run))


def _adapt(item: WorkItem, run: Run) -> WorkItem:
    """Give the document the shape that its target holds, and note why the copy will not be full, if so."""
    if why := shortfalls.source_shortfall(item, item.target.goes_back):
        item.result.mark_partial(why)
    shortfalls.note_stages(item, run)
    return replace(item, document=shortfalls.adapt_to(item.target.format, item.document, item.result))


def _write_group(group: Batch, run: Run, executor: Executor) -> list[Result]:
    """Take each write as far as its next flush, and flush for all of them at once."""
    group = [item.copy() for item in group]
    active = {item: _write(item, run, executor) for item in group}
    try:
        while active:
            paths: list[str] = []
            for item, writing in list(active.items()):
                run.engine.raise_if_cancelled()
                unflushed = None
                with recording_failure(item.result):
                    unflushed = next(writing, None)
                if unflushed is None:
                    del active[item]
                else:
                    paths += unflushed
            try:
                group[0].target.location.volume.flush(paths)
            except OSError as error:
                for item, writing in active.items():
                    with recording_failure(item.result):
                        writing.throw(error)
    finally:
        for writing in active.values():
            writing.close()
    return [item.result for item in group]


def _write(item: WorkItem, run: Run, executor: Executor) -> WriteInProgress:
    result, format, target = item.result, item.target.format, item.target.location
    plan = None
    shortfalls.note_dropped(format, item.document, result)
    for _ in range(_ROUNDS):  # each further round follows another run's change to the target
        if occupied := is_occupied(item, run):
            occupant = mark_unchanged_or_explain(item, run, executor)
            if occupant is None:
                return
            format.check_replaceable(target)
            occupant.check_replaceable(item, run)
        plan = plan or make_plan(item, run, executor)
        result.plan = plan.estimate
        if run.options.dry_run:
            result.outcome = "planned"
            return
        if (yield from plan.draft.commit(target, occupied, _make_callbacks(item, run, executor, plan))):
            result.outcome, result.target_bytes = "converted", plan.draft.size(target)
            return
    raise TargetError("other runs keep changing this", target)


def _make_callbacks(item: WorkItem, run: Run, executor: Executor, plan: Plan) -> Writing:
    """Make the callbacks by which a draft checks its values, reports its progress and asks leave to commit."""
    result, structural = item.result, list(item.result.findings)
    known = {(found.code, found.path) for found in structural}

    def advance(nbytes: int, resumed: bool) -> None:
        result.resumed_bytes += nbytes * resumed
        run.meter.advance(item.number, result.source_bytes * nbytes / max(1, plan.estimate.bytes))

    def approve(findings: list[Finding]) -> Provenance:
        if item.opened:
            item.opened.source.check_unchanged()
        result.findings = structural + merge_findings(new for new in findings if (new.code, new.path) not in known)
        _check_span(item.document, result.findings, run.options.hints)
        enforce_strict(result.findings, run)
        return _provenance(item, run)

    executor = run.engine.with_reserved(plan.overhead_bytes) if executor is run.engine else executor
    return Writing(executor, plan.fingerprint, functools.partial(probe_for, item.document), advance, approve)


def _provenance(item: WorkItem, run: Run) -> Provenance:
    earlier, result, source = item.document.provenance, item.result, item.found.location if item.found else None
    return Provenance(
        nirflow=versions()["nirflow"],
        readers=READERS,
        source=earlier.source or (source.name if source else None),
        place=source.address if source else None,
        key=content_key(item, run),
        hints=stored_hints(item, run),
        declared=item.document.declared | earlier.declared,
        earlier_stages=earlier.all_stages,
        findings=result.findings,
        stages=result.stages,
        full_copy=result.full_copy,
        shortfall=result.shortfall,
    )


def _check_span(document: Document, findings: list[Finding], hints: Hints) -> None:
    """Refuse a --t0 or --t-max that leaves events outside the recording, which could then not be read."""
    outside = {found.path: found for found in findings if found.code == "time-range"}
    if not outside:
        return
    given = {name: time for name, time in hints.given().items() if name in ("t0", "t_max")}
    for path, leaf in document.leaves():
        flags = [flag_of(name) for name, time in given.items() if agrees(time, getattr(leaf, name, "0"))]
        if flags and (found := outside.get(show_path(path))):
            remedy = "to keep only a window, use --time in an export, or the stage select"
            raise DataError(f"{' or '.join(flags)} cuts off events of {show_path(path)}: {found.message}; {remedy}")
