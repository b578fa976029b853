"""Shares a step's documents among the workers."""

from collections.abc import Callable
from dataclasses import replace

from nirflow.storage import helpers
from nirflow.storage.limits import MIB
from nirflow.storage.runner import Inline, Runner
from nirflow.tasks.conversion import Batch, Progress, Run
from nirflow.tasks.report import Result

GroupWork = Callable[[Batch, Run, Runner], None]

_WORTH_PROCESSES = 48  # documents; fewer are done before a helper has loaded its libraries


def share(batch: Batch, run: Run, work: GroupWork) -> None:
    """Small documents go side by side, in groups. A large one has the whole engine for its blocks."""
    engine = run.engine
    limit = min(2 * MIB, engine.largest_block // 4)
    small = [conversion for conversion in batch if conversion.document.nbytes <= limit]
    large = [conversion for conversion in batch if conversion.document.nbytes > limit]
    # On a disk, the time for small documents is spent in Python, where threads would only take turns.
    in_helpers = not engine.remote and len(small) >= _WORTH_PROCESSES and engine.helpers > 1 and not run.settings.stages
    count = len(small) if engine.remote else engine.helpers if in_helpers else 1

    def do(group: Batch) -> None:
        if not (in_helpers and _delegate(work, group, run)):
            work(group, run, Inline())

    engine.each(do, [small[start::count] for start in range(count)], lambda _: None, cost=6 * limit)
    for conversion in large:
        work([conversion], run, engine)


def _delegate(work: GroupWork, group: Batch, run: Run) -> bool:
    """False if the helper died, which one bad file may have caused."""
    try:
        results = helpers.call(f"{__name__}:in_helper", work, group, portable(run))
    except helpers.Died:
        return False
    for conversion, result in zip(group, results):
        conversion.result = result
    return True


def portable(run: Run) -> Run:
    return replace(run, ledger=None, progress=Progress(), targets={})


def in_helper(work: GroupWork, group: Batch, run: Run) -> list[Result]:
    work(group, run, Inline())
    return [conversion.result for conversion in group]
