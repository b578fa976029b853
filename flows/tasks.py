"""This module offers nirflow's steps as Prefect tasks, for flows of your own. docs/flows.md shows them at work.

    verify(write(transform(validate(ingest(src)), ["to-events"]), dst))

Each task runs the step of `tasks/steps/` on one document. It leaves its input as it was, so it can be retried.
Nothing is cached or persisted, because a document holds the credentials that it needs to be read.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar, cast

from attrs import evolve
from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import MissingContextError

from nirflow.flows.trail import Trail, Written, pick_up
from nirflow.storage.errors import DataError, NirflowError, UsageError
from nirflow.storage.files.location import Place
from nirflow.storage.formats import registry
from nirflow.storage.model.document import Document
from nirflow.storage.options import as_tuple, options_of, spell
from nirflow.tasks.call import read_call
from nirflow.tasks.plots.labels import printable
from nirflow.tasks.run.destination import Destination
from nirflow.tasks.run.options import SOURCE, Options
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.search import Found
from nirflow.tasks.run.work_item import Batch, Step, WorkItem, each_pending
from nirflow.tasks.steps import (
    discover as discovering,
    ingest as ingesting,
    transform as transforming,
    validate as validating,
    verify as verifying,
    write as writing,
)

__all__ = ["discover", "ingest", "transform", "validate", "verify", "write"]

P = ParamSpec("P")
R = TypeVar("R")


def _task(function: Callable[P, R]) -> Task[P, R]:
    """Make a task that is named after its file, and whose errors show no credential."""

    @functools.wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except NirflowError as error:
            error.reword(spell)
            raise error from None  # Prefect would log the errors behind it, which may quote a signed URL

    def run_name(parameters: dict[str, Any]) -> str:
        given = next(iter(parameters.values()), None)
        trail = getattr(given, "trail", None)
        found = trail.item.found if isinstance(trail, Trail) else given
        return f"{function.__name__} {printable(found.name, 120)}" if isinstance(found, Found) else function.__name__

    return task(task_run_name=cast(Any, run_name), cache_policy=NO_CACHE, persist_result=False)(guarded)


@_task
def discover(src: Place | Sequence[Place], **options: Any) -> list[Found]:
    """List the documents in a file, a folder, a glob or a list of those, for `ingest.map`.

    Hidden files and those in no known format are left out, and logged.
    """
    sources, given, _ = read_call("the task discover", options, *as_tuple(src))
    items = discovering.apply_only_and_exclude(discovering.discover(sources, None), given)
    documents = []
    for item in each_pending(ingesting.skip_other_file, items, Run.start(given, sources)):
        if item.result.outcome == "skipped":
            _log(item.result)
        elif item.found:
            documents.append(item.found)
        elif item.result.error:
            raise item.result.error
    return documents


@_task
def ingest(src: Place | Found, **options: Any) -> Document:
    """Open one source lazily. The `options` say what its file does not, such as `dt`."""
    if isinstance(src, Found):  # it keeps the credentials that it was found with, unless others are given
        (location,), given, _ = read_call("the task ingest", options, src.location)
        items, given = [WorkItem.of(evolve(src, location=location))], replace(given, hints=given.hints.shared())
    else:
        (location,), given, _ = read_call("the task ingest", options, src)
        items = discovering.discover([location], None, joins_parts=True)
        if discovering.are_many([location], items):
            raise UsageError("this is a folder or a pattern; use ingest.map(discover(src))", location)
    return _perform(ingesting.ingest, Trail(items[0], given), given).hand_out()


@_task
def validate(document: Any, **options: Any) -> Document:
    """Check a document's structure, log the findings, and return it. With `strict`, an error fails the task."""
    trail = pick_up(document)
    given = read_call("the task validate", options).options
    kept = _with_options_of("the task validate", trail.options, given)
    trail = evolve(_perform(validating.validate, evolve(trail, options=kept), given), is_validated=True)
    _log(trail.item.result)
    return trail.hand_out()


@_task
def transform(document: Any, stages: Any, **options: Any) -> Document:
    """Return the document after the stages, which are given as to `nirflow.convert`. It is still lazy."""
    given = read_call("the task transform", options | {"stages": stages}).options
    trail = _validated(pick_up(document), given)
    all_stages = (*trail.options.stages, *given.stages)
    trail = _perform(transforming.transform, trail, given, stages=given.stages)
    return evolve(trail, options=replace(trail.options, stages=all_stages)).hand_out()


@_task
def write(document: Any, dst: Place, **options: Any) -> Written:
    """Write a document to a target, or under its source's name into a folder. One that is there already is kept."""
    (target,), given, _ = read_call("the task write", options, dst)
    trail = _validated(pick_up(document), given)
    found, before = trail.item.found, trail.options
    if given.to == SOURCE and before.stages:
        raise UsageError("`--to source` gives back what a store was made from, so no stage can come before it")
    kept = _with_options_of("the task write", before, replace(given, strict=before.strict or given.strict))
    many = bool(found and found.searched) and registry.by_suffix(target.name) is None
    destination = Destination.choose(target, kept, many, may_be_folder=found is not None)
    destination = replace(destination, has_unseen_rivals=True)

    def resolve_and_write(batch: Batch, run: Run) -> Batch:
        return writing.write(each_pending(ingesting.resolve_target, batch, replace(run, destination=destination)), run)

    trail = _perform(resolve_and_write, evolve(trail, options=kept), given, target)
    _log(trail.item.result)
    written = Written(**vars(trail.item.result.spelled()))
    written.trail = trail
    return written


@_task
def verify(written: Written, **options: Any) -> Result:
    """Read back what `write` has written, and prove it against its source. The result says if it is a full copy."""
    if not isinstance(written, Written) or written.trail is None:
        raise UsageError("the task verify takes what the task write returns; nirflow.verify checks a path or URL")
    given, trail = read_call("the task verify", options).options, written.trail
    result = _perform(verifying.verify, trail, given, trail.item.target.location, verify=True).item.result
    _log(result)
    return result.spelled()


def _with_options_of(command: str, earlier: Options, given: Options) -> Options:
    """Return the options of the earlier tasks, with those that this one takes as it was given them."""
    return replace(earlier, **{found.name: getattr(given, found.name) for found in options_of(Options, command)})


def _validated(trail: Trail, given: Options) -> Trail:
    """Validate the item if the flow has not, because a store keeps the findings of what it holds."""
    return trail if trail.is_validated else evolve(_perform(validating.validate, trail, given), is_validated=True)


def _perform(step: Step, trail: Trail, given: Options, *places: object, **changes: Any) -> Trail:
    """Run a step on the trail's item, with this task's memory and workers, and raise if the item fails."""
    options = replace(trail.options, memory=given.memory, workers=given.workers, **changes)
    found = trail.item.found
    (item,) = step([trail.item], Run.start(options, [found and found.location, *places]))
    if item.result.error:
        raise item.result.error
    if item.result.outcome == "skipped":
        raise DataError(f"this is passed over: {item.result.reason}", item.result.source)
    return evolve(trail, item=item)


def _log(result: Result) -> None:
    """Log the outcome of a result, or before it has one, its findings."""
    result = result.spelled()
    with suppress(MissingContextError):  # the task was called through its `fn`
        logger = get_run_logger()
        if result.outcome is None:
            for finding in result.findings:
                logger.warning("%s", printable(f"{result.source}: {finding}", 1000))
            return
        notes = [result.reason, "verified" if result.verified else None]
        notes.append(f"not a full copy: {result.shortfall}" if result.is_partial else None)
        logger.info("%s", printable("; ".join([f"{result.outcome} {result.source}", *filter(None, notes)]), 1000))
