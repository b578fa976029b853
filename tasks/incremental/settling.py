"""Holds back the files that are still being written, for a later run of the job."""

import os
import time
from contextlib import suppress

import psutil

from nirflow.storage.errors import BusyError, DataError, NirflowError
from nirflow.tasks.run.discover import Found
from nirflow.tasks.run.work_item import Batch, Run, pending

_PATIENCE = 5.0  # seconds that a run waits for files that have only just been finished


def hold_back(conversions: Batch, run: Run) -> None:
    """Those that changed in the last `settle` seconds, and those that a program here has open for writing."""
    settle = run.settings.settle
    files = [(item, item.found) for item in pending(conversions) if item.found and not item.found.exclusion]
    rests = {}
    for conversion, found in files:
        if found.stat and not found.stat.is_folder and found.stat.modified is not None:
            age = time.time() - found.stat.modified
            if age < 0:  # another machine's clock, which says nothing; watch the file instead
                rests[conversion] = min(settle, _PATIENCE)
            elif settle - age > _PATIENCE:
                conversion.wait(f"it changed {age:.0f} s ago, and must rest for {settle:.0f} s")
            elif age < settle:
                rests[conversion] = settle - age
    run.engine.stopped.wait(max(rests.values(), default=0))
    run.engine.check_going()
    writing = _open_for_writing() if any(not found.location.volume.remote for _, found in files) else set()
    for conversion, found in files:
        with conversion.attempt():
            if conversion in rests and _has_changed(found):
                conversion.wait("it is still being written")
            elif writing and not found.location.volume.remote and os.path.realpath(found.location.path) in writing:
                conversion.wait("a program has it open for writing")


def excuse(conversions: Batch) -> None:
    """Those that failed only because they were being written wait too."""
    for conversion in conversions:
        found, error = conversion.found, conversion.result.error
        with suppress(OSError, NirflowError):
            if isinstance(error, BusyError):
                conversion.wait(error.cause)
            elif isinstance(error, DataError) and found and _has_changed(found):
                conversion.wait("it is still being written")


def _has_changed(found: Found) -> bool:
    """Since it was listed. Times are left out, because a service may round them in only some of its answers."""
    then = found.stat
    if then is None or then.is_folder or not then.version:
        return False
    now = found.location.stat()
    return now is None or (now.size, now.version) != (then.size, then.version)


def _open_for_writing() -> set[str]:
    """As far as this user may see. Only Linux tells how a file is open."""
    opened = (file for process in psutil.process_iter(["open_files"]) for file in process.info["open_files"] or ())
    return {file.path for file in opened if getattr(file, "mode", "r") != "r"}
