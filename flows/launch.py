"""Starts a flow run from this process."""

import os

from nirflow.flows.job import JobFile
from nirflow.tasks.conversion import Progress
from nirflow.tasks.report import Report

# In the environment, because the embedded server is another process. A user's own setting wins.
_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "http://127.0.0.1",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
}


def run_job(path: str, progress: Progress) -> Report:
    job = JobFile(path)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    from nirflow.flows.convert import start

    return start(job, progress)
