"""This module holds back the files that are still being written, for a later run of the job."""

import os
import time
from contextlib import suppress

import psutil

from nirflow.storage.errors import BusyError, DataError, NirflowError
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.search import Found
from nirflow.tasks.run.work_item import Batch, WorkItem, attempt, pending, updated

_PATIENCE = 5.0  # seconds that a run waits for files that have only just been finished


def defer_unsettled(items: Batch, run: Run) -> Batch:
    """In a job, make the files wait that changed within `settle`, or that a program here has open for writing."""
    if not run.options.job:
        return items
    settle = run.options.settle
    files = [(item, item.found) for item in pending(items) if item.found and not item.found.exclusion]
    deferred, rests = [], {}
    for item, found in files:
        if found.stat and not found.stat.is_folder and found.stat.modified is not None:
            age = time.time() - found.stat.modified
            if age < 0:  # another machine's clock, which says nothing; watch the file instead
                rests[item] = min(settle, _PATIENCE)
            elif settle - age > _PATIENCE:
                deferred.append(item.waiting(f"it changed {age:.0f} s ago, and must rest for {settle:.0f} s"))
            elif age < settle:
                rests[item] = settle - age
    run.engine.stopped.wait(max(rests.values(), default=0))
    run.engine.raise_if_cancelled()
    writing = _open_for_writing() if any(not found.location.volume.remote for _, found in files) else set()
    for item, found in files:
        if writing and not found.location.volume.remote and os.path.realpath(found.location.path) in writing:
            deferred.append(item.waiting("a program has it open for writing"))
        elif item in rests:
            deferred.append(attempt(_defer_if_growing, item, run))
    return updated(items, deferred)


def defer_if_changed(items: Batch, run: Run) -> Batch:
    """In a job, make the files wait that failed only because they were being written."""
    deferred = []
    for item in items if run.options.job else ():
        if isinstance(error := item.result.error, BusyError):
            deferred.append(item.waiting(error.cause))
        elif isinstance(error, DataError):
            with suppress(OSError, NirflowError):
                deferred.append(_defer_if_growing(item, run))
    return updated(items, deferred)


def _defer_if_growing(item: WorkItem, _: Run) -> WorkItem:
    return item.waiting("it is still being written") if item.found and _has_changed(item.found) else item


def _has_changed(found: Found) -> bool:
    """Tell whether a file has changed since it was listed. Times do not count, because a service may round them."""
    then = found.stat
    if then is None or then.is_folder or not then.version:
        return False
    now = found.location.stat()
    return now is None or (now.size, now.version) != (then.size, then.version)


def _open_for_writing() -> set[str]:
    """List the files that are open for writing, as far as this user may see. Only Linux tells how a file is open."""
    opened = (file for process in psutil.process_iter(["open_files"]) for file in process.info["open_files"] or ())
    return {file.path for file in opened if getattr(file, "mode", "r") != "r"}
