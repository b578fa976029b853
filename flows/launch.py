"""Commands enter this layer here. Jobs are checked before Prefect, which is slow to import, is needed."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from nirflow.flows.jobfile.model import Job, Overrides
from nirflow.flows.prefect_settings import own_settings, without_telemetry
from nirflow.storage.errors import UsageError
from nirflow.tasks.run.progress import Progress
from nirflow.tasks.run.report import Report


@without_telemetry()
def run_job(given: Any, storage_options: Any, overrides: Overrides, progress: Progress) -> Report:
    """Run a job once, as a flow. It is `given` as `Job` takes it."""
    job = Job(given, storage_options)
    from nirflow.flows.connection import connected
    from nirflow.flows.job_flow import JobRun

    with own_settings(), connected():
        return JobRun(job.name, lambda: job, progress).start(overrides)


@without_telemetry()
def serve_jobs(paths: Sequence[str], port: int, say: Callable[..., None]) -> None:
    jobs = [Job(path) for path in paths]
    name, count = collections.Counter(job.name for job in jobs).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{count} jobs are named {name}; give each its own `name`")
    from nirflow.flows.serve.scheduler import serve

    with own_settings():
        serve(jobs, port, say)
