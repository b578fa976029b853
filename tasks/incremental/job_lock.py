"""This module keeps a job from overlapping itself, on any machine and with or without a Prefect server."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from nirflow.storage.errors import NirflowError, TargetError
from nirflow.storage.files.location import Location
from nirflow.storage.store.claim import LEASE, Superseded, claiming
from nirflow.storage.store.folder import clear_work


class AlreadyRunning(TargetError):
    """Another run of this job has not ended."""


@contextmanager
def job_lock(folder: Location) -> Iterator[None]:
    """Claim `folder` as a store's would be, for a plan that no other run has."""
    with ExitStack() as stack:
        try:
            claim = stack.enter_context(claiming(folder, os.urandom(8).hex()))
        except (TargetError, Superseded):
            remedy = f"if that was killed on another machine, its turn ends within {LEASE:.0f} s"
            raise AlreadyRunning(f"another run of this job has not ended; {remedy}") from None
        try:
            yield
        finally:
            with suppress(Superseded, OSError, NirflowError):
                clear_work(folder, claim)
                folder.volume.remove_folder(folder.path)
                folder.volume.remove_folder(folder.parent.path)
            stack.close()  # so that the run's own errors are not taken for the loss of this claim
