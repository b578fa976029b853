"""Prefect's work pools start here: `nirflow.flows.pool.flow` runs the job file that NIRFLOW_JOB names."""

import os

from nirflow.flows.job_flow import JobRun
from nirflow.flows.jobfile.model import Job
from nirflow.storage.errors import UsageError
from nirflow.tasks.run.progress import Progress


def _job() -> Job:
    if "NIRFLOW_JOB" not in os.environ:
        raise UsageError("set NIRFLOW_JOB to the path of a job file, in the deployment's job variables")
    return Job(os.path.abspath(os.environ["NIRFLOW_JOB"]))


flow = JobRun("nirflow", _job, Progress()).flow
