"""On a cluster, this step sends whole documents to the workers in groups, where they go through all five steps."""

from collections.abc import Iterator
from dataclasses import replace

import distributed

from nirflow.storage.limits import MIB
from nirflow.tasks.execution.cluster import WorkerLost, watching
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.destination import Destination, Target
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, pending, updated
from nirflow.tasks.steps.ingest import ingest
from nirflow.tasks.steps.order import AFTER_INGEST

_GROUP, _GROUP_BYTES = 25, 8 * MIB
_WORTH_SHARING = 32 * MIB  # of values


def distribute(batch: Batch, run: Run) -> Batch:
    """Return the items with their outcomes. Large stores stay pending, because they are better shared by blocks."""
    assert run.engine.cluster is not None and run.destination is not None
    batch = [_reserve_target(item, run, run.destination) for item in batch]
    waiting = pending(batch)
    groups = list(_groups(waiting, max(1, min(_GROUP, len(waiting) // (2 * run.engine.cluster.threads or 1)))))
    done: Batch = []
    while groups:
        try:
            _send(groups, done, run, run.destination)
        except WorkerLost as error:
            if len(group := groups.pop(0)) > 1:  # one by one, so that only the file to blame fails
                groups[:0] = [[item] for item in group]
            else:
                done.append(group[0].failed(error))
        except Exception as error:
            done += [item.failed(error) for group in groups for item in group]
            break
    return updated(batch, done)


def _reserve_target(item: WorkItem, run: Run, destination: Destination) -> WorkItem:
    """Claim an item's target here, because no worker can see that two sources want the same."""
    if destination.format is None or item.found is None:  # a store's manifest says what it goes back to
        return ingest([item], run)[0].closed()
    location = destination.location_for(item.found.name, destination.format)
    if location != item.found.location:
        destination.taken.setdefault(location.path, item.result.source)
    return replace(item, target=Target(location, destination.format))


def _groups(items: Batch, size: int) -> Iterator[Batch]:
    group: Batch = []
    for item in items:
        group.append(item)
        if len(group) == size or sum(member.result.source_bytes for member in group) > _GROUP_BYTES:
            yield group
            group = []
    if group:
        yield group


def _send(groups: list[Batch], done: Batch, run: Run, destination: Destination) -> None:
    """Move each group from `groups` to `done` once it is back."""

    def task(group: Batch) -> tuple[Batch, Run]:
        paths = {item.target.location.path for item in group} & destination.taken.keys()
        return group, run.for_other_process({path: destination.taken[path] for path in paths})

    def take(finished: Batch) -> None:
        groups.pop(0)
        done.extend(finished)
        for item in finished:
            run.meter.resize(item.number, item.result.source_bytes)
            run.meter.advance(item.number, item.result.source_bytes)

    run.engine.each(_on_worker, map(task, list(groups)), take, cost=run.engine.budget.limit)


def _on_worker(task: tuple[Batch, Run]) -> Batch:
    group, run = task
    run = replace(
        run, engine=Engine(run.engine.budget.limit, distributed.get_worker().state.nthreads, run.engine.budget.remote)
    )
    with watching(run.engine.stopped):
        group = [item for item in ingest(group, run) if not _is_for_sharing(item)]
        for step in AFTER_INGEST:
            group = step(group, run)
    return [item.closed() for item in group]


def _is_for_sharing(item: WorkItem) -> bool:
    """Tell whether this is a large folder store whose source all workers can read. A single file has one writer."""
    if not item.is_pending or item.opened is None:
        return False
    source, format = item.opened.source, item.target.format
    is_own = source.read_location is not source.location or any(
        array.is_on_own_disk for array in item.document.arrays()
    )
    return not is_own and format.is_store and format.is_folder and item.document.nbytes > _WORTH_SHARING
