"""This module shares the items of a step among this machine's threads and helper processes."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar, cast

from nirflow.storage.limits import MIB
from nirflow.storage.model import stage_registry
from nirflow.storage.parallel import processes
from nirflow.storage.parallel.executor import Executor, InlineExecutor
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, Work, each_pending, pending, updated

T = TypeVar("T")
GroupWork = Callable[[Batch, Run, Executor], list[Result]]
"""This does a group's work on the executor, and returns each item's new result."""

_WORTH_PROCESSES = 48  # documents; fewer are done before a helper has loaded its libraries
_OPENED_AT_ONCE = 25


def small_limit(engine: Engine) -> int:
    """Return the most bytes of values for which a document is done by one task."""
    return min(2 * MIB, engine.largest_block // 4)


def map_documents(work: GroupWork, batch: Batch, run: Run) -> Batch:
    """Work on open documents. Small ones go side by side in groups, and a large one has the whole engine."""
    engine, limit = run.engine, small_limit(run.engine)
    small: Batch = []
    large: Batch = []
    for item in batch:
        (small if item.document.nbytes <= limit else large).append(item)
    in_helpers = _is_worth_helpers(small, run) and not run.options.stages  # a user's function may not pickle
    count = len(small) if engine.budget.remote else engine.budget.helpers if in_helpers else 1

    def do_small(group: Batch) -> Batch:
        results = _call(in_helpers, functools.partial(_inline, work, group), run)
        return [replace(item, result=result) for item, result in zip(group, results)]

    done: Batch = []
    engine.map_local(do_small, [small[start::count] for start in range(count)], done.extend, cost=6 * limit)
    for item in large:
        done.append(replace(item, result=work([item], run, engine)[0]))
    return updated(batch, done)


def map_files(work: Work, batch: Batch, run: Run) -> Batch:
    """Attempt `work` side by side on the pending items, which are not open yet."""
    waiting = pending(batch)
    in_helpers = _is_worth_helpers(waiting, run)
    size = _OPENED_AT_ONCE if in_helpers else 1

    def do(group: Batch) -> Batch:
        return _call(in_helpers, functools.partial(each_pending, work, group), run)

    done: Batch = []
    run.engine.map_local(
        do, [waiting[start : start + size] for start in range(0, len(waiting), size)], done.extend, cost=0
    )
    return updated(batch, done)


def _is_worth_helpers(batch: Batch, run: Run) -> bool:
    """Tell whether processes pay. On a disk, small documents spend their time in Python, where threads take turns."""
    is_local = not run.engine.budget.remote and not stage_registry.any_registered()
    return is_local and len(batch) >= _WORTH_PROCESSES and run.engine.budget.helpers > 1


def _inline(work: GroupWork, group: Batch, run: Run) -> list[Result]:
    return work(group, run, InlineExecutor())


def _call(in_helper: bool, work: Callable[[Run], T], run: Run) -> T:
    """Call `work` with the run. If a helper dies of it, which one bad file may cause, it is done again here."""
    if in_helper:
        with suppress(processes.Died):
            return cast(T, processes.call("operator:call", work, run.for_other_process(), retry=False))
    return work(run)
