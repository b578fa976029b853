"""Each run of a served job is a process of its own, so months of runs leak nothing, and one crash ends one run."""

import functools
import os
import sys
import threading
from uuid import UUID

from prefect.client.orchestration import get_client

from nirflow.flows.job_flow import JobRun
from nirflow.flows.jobfile.model import Job
from nirflow.flows.serve import subprocesses
from nirflow.storage.errors import Cancelled, NirflowError
from nirflow.tasks.run.progress import Progress

COMPLETED, FAILED, CANCELLED = 0, 3, 4
"""These exit codes tell how the run ended, even if the Prefect server could not be told."""


def _main(path: str, identity: UUID) -> int:
    stopped = threading.Event()
    run = JobRun(os.path.basename(path), functools.cache(lambda: Job(path)), Progress(), stopped)
    subprocesses.when_told_to_stop(stopped.set)
    with get_client(sync_client=True) as client:
        scheduled = client.read_flow_run(identity)
    try:
        return COMPLETED if run.start(scheduled).ok else FAILED
    except Cancelled:
        return CANCELLED
    except NirflowError:
        return FAILED


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], UUID(sys.argv[2])))
