"""Shares a step's documents among the workers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nirflow.storage.limits import MIB
from nirflow.storage.model import stage_registry
from nirflow.storage.parallel import processes
from nirflow.storage.parallel.executor import Inline, Runner
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.ledger import Ledger
from nirflow.tasks.run.work_item import Batch, Conversion, Progress, Run

GroupWork = Callable[[Batch, Run, Runner], None]

_WORTH_PROCESSES = 48  # documents; fewer are done before a helper has loaded its libraries
_OPENED_AT_ONCE = 25


def small_limit(engine: Engine) -> int:
    """Gives the most bytes of values for which a document is done by one task."""
    return min(2 * MIB, engine.largest_block // 4)


def share(batch: Batch, run: Run, work: GroupWork) -> None:
    """Small documents go side by side, in groups. A large one has the whole engine for its blocks."""
    engine = run.engine
    limit = small_limit(engine)
    small, large = list[Conversion](), list[Conversion]()
    for conversion in batch:
        (small if conversion.document.nbytes <= limit else large).append(conversion)
    in_helpers = _is_for_helpers(small, run) and not run.settings.stages  # a user's function may not pickle
    count = len(small) if engine.remote else engine.helpers if in_helpers else 1

    def do(group: Batch) -> None:
        if not (in_helpers and _delegate(work, group, run, returned=("result",))):
            work(group, run, Inline())

    engine.here(do, [small[start::count] for start in range(count)], lambda _: None, cost=6 * limit)
    for conversion in large:
        work([conversion], run, engine)


def share_files(batch: Batch, run: Run, work: GroupWork) -> None:
    """For opening them, when their sizes are not known yet."""
    in_helpers = _is_for_helpers(batch, run)
    size = _OPENED_AT_ONCE if in_helpers else 1

    def do(group: Batch) -> None:
        if not (
            in_helpers
            and _delegate(work, group, run, returned=("result", "source", "original", "document", "identity"))
        ):
            work(group, run, Inline())

    run.engine.here(do, [batch[start : start + size] for start in range(0, len(batch), size)], lambda _: None, cost=0)


def _is_for_helpers(batch: Batch, run: Run) -> bool:
    """On a disk, the time for small documents is spent in Python, where threads would only take turns."""
    local = not run.engine.remote and not stage_registry.any_registered()
    return local and len(batch) >= _WORTH_PROCESSES and run.engine.helpers > 1


def _delegate(work: GroupWork, group: Batch, run: Run, returned: tuple[str, ...]) -> bool:
    """False if the helper died, which one bad file may have caused."""
    try:
        changes = processes.call(f"{__name__}:in_helper", work, group, portable(run), returned, retry=False)
    except processes.Died:
        return False
    for conversion, changed in zip(group, changes):
        vars(conversion).update(changed)
    return True


def portable(run: Run) -> Run:
    return replace(run, ledger=Ledger(run.ledger.folder), progress=Progress(), targets={})


def in_helper(work: GroupWork, group: Batch, run: Run, returned: tuple[str, ...]) -> list[dict[str, Any]]:
    work(group, run, Inline())
    return [{name: value for name, value in vars(conversion).items() if name in returned} for conversion in group]
