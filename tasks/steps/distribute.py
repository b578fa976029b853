"""On a cluster: whole documents go to the workers in groups, and large stores come back to be shared by blocks."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from nirflow.storage.formats.tables.spill import Spilled
from nirflow.storage.formats.zarr.folder import ZarrFolder
from nirflow.storage.limits import MIB
from nirflow.tasks.execution.cluster import WorkerLost, watching
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.discover import target_name
from nirflow.tasks.run.dispatch import portable
from nirflow.tasks.run.work_item import Batch, Conversion, Run, Step, pending
from nirflow.tasks.steps.ingest import ingest

_GROUP = 25
_WORTH_SHARING = 32 * MIB  # of values


def spread(steps: Sequence[Step], batch: Batch, run: Run) -> None:
    """Leaves pending those that are better shared by blocks."""
    for conversion in pending(batch):
        _reserve(conversion, run)
    waiting = pending(batch)
    assert run.engine.cluster is not None
    groups = list(_groups(waiting, max(1, min(_GROUP, len(waiting) // (2 * run.engine.cluster.threads or 1)))))
    while groups:
        try:
            _send(steps, groups, run)
        except WorkerLost as error:
            if len(group := groups.pop(0)) > 1:  # one by one, so that only the file to blame fails
                groups[:0] = [[conversion] for conversion in group]
            else:
                group[0].result.fail(error)
        except Exception as error:
            for conversion in itertools.chain(*groups):
                conversion.result.fail(error)
            return


def _reserve(conversion: Conversion, run: Run) -> None:
    """Only here can it be seen that two sources want one target."""
    if run.format is None:  # a store's record says what it goes back to
        ingest([conversion], run)
        conversion.release()
    elif conversion.found:
        conversion.target = run.target / target_name(conversion.found.name, run.format) if run.is_folder else run.target
        if conversion.target != conversion.found.location:
            run.targets.setdefault(conversion.target.path, conversion.result.source)


def _groups(conversions: Batch, size: int) -> Iterator[Batch]:
    group: Batch = []
    for conversion in conversions:
        group.append(conversion)
        if len(group) == size or sum(item.result.source_bytes for item in group) > 8 * MIB:
            yield group
            group = []
    if group:
        yield group


def _send(steps: Sequence[Step], groups: list[Batch], run: Run) -> None:
    """Takes each group off `groups` once it is back."""

    def take(returned: Batch) -> None:
        for conversion, changed in zip(groups.pop(0), returned):
            if changed.result.outcome:
                expected = conversion.expected
                vars(conversion).update(vars(changed))
                run.progress.expect(0, conversion.expected - expected)
                conversion.reported = conversion.expected
                run.progress.advance(conversion.reported)

    def task(group: Batch) -> tuple[Batch, dict[str, str]]:
        paths = [conversion.target.path for conversion in group]
        return group, {path: run.targets[path] for path in paths if path in run.targets}

    work = functools.partial(_on_worker, steps, portable(run))
    run.engine.each(work, map(task, list(groups)), take, cost=run.engine.memory)


def _on_worker(steps: Sequence[Step], run: Run, task: tuple[Batch, dict[str, str]]) -> Batch:
    import distributed

    group, run.targets = task
    run.engine = Engine(run.engine.memory, distributed.get_worker().state.nthreads, run.engine.remote)
    first, *rest = steps
    with watching(run.engine.stopped):
        first(group, run)
        here = [conversion for conversion in pending(group) if not _is_for_sharing(conversion)]
        for step in rest:
            step(here, run)
    for conversion in group:
        conversion.release()
    return group


def _is_for_sharing(conversion: Conversion) -> bool:
    """A single file has one writer, and a downloaded or parsed source lies on this worker's own disk."""
    source = conversion.source
    reachable = source is not None and source.bytes_at is source.location
    reachable &= not any(isinstance(array, Spilled) for array in conversion.document.arrays())
    return reachable and isinstance(conversion.format, ZarrFolder) and conversion.document.nbytes > _WORTH_SHARING
