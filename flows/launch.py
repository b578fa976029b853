"""Where commands enter this layer. Job files are checked before Prefect, which is slow to import, is needed."""

import collections
from collections.abc import Callable, Sequence

from nirflow.flows.defaults import own_settings, without_telemetry
from nirflow.flows.job import JobFile, Overrides
from nirflow.storage.errors import UsageError
from nirflow.tasks.conversion import Progress
from nirflow.tasks.report import Report


@without_telemetry()
def run_job(path: str, overrides: Overrides, progress: Progress) -> Report:
    job = JobFile(path)
    job.engine(overrides)
    from nirflow.flows.connection import connected
    from nirflow.flows.flow import JobRun

    with own_settings(), connected():
        return JobRun(job.name, lambda: job, progress).start(overrides)


@without_telemetry()
def serve_jobs(paths: Sequence[str], port: int, say: Callable[..., None]) -> None:
    jobs = [JobFile(path) for path in paths]
    name, count = collections.Counter(job.name for job in jobs).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{count} jobs are named {name}; give each its own `name`")
    from nirflow.flows.serve import serve

    with own_settings():
        serve(jobs, port, say)
