"""The conversion flow: the steps of `tasks.pipeline`, each as a Prefect task per batch."""

import functools
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx
from prefect import State, flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.settings import get_current_settings
from prefect.states import Completed, Failed

from nirflow.flows.job import JobFile
from nirflow.storage.errors import NirflowError, StorageError
from nirflow.storage.secrets import split
from nirflow.tasks import pipeline
from nirflow.tasks.conversion import Batch, Progress, Run
from nirflow.tasks.report import Report


@dataclass
class _Caller:
    """What a run started in this process shares with it, past Prefect's parameters and results."""

    job: JobFile
    progress: Progress
    report: Report | None = None
    error: BaseException | None = None


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


@flow(name="nirflow-convert", persist_result=False)
def convert_flow(job_file: str) -> State[Any]:
    """Convert what a job file names. The run fails if any file does, after the others are done."""
    caller = _caller.get() or _Caller(JobFile(job_file), Progress())
    job = caller.job
    steps = [functools.partial(_as_task, step) for step in pipeline.STEPS]
    try:
        report = pipeline.convert(job.sources, job.target, job.settings, job.engine, caller.progress, steps)
    except BaseException as error:
        caller.error = error
        raise
    caller.report = report
    return Completed(message=str(report)) if report.ok else Failed(message=str(report))


def start(job: JobFile, progress: Progress) -> Report:
    token = _caller.set(caller := _Caller(job, progress))
    try:
        state = convert_flow.with_options(flow_run_name=_literal(job.name))(job.path, return_state=True)
    except (RuntimeError, httpx.HTTPError) as error:
        if caller.report is None and caller.error is None:
            server = split(get_current_settings().api.url or "the embedded server")[0]
            raise StorageError(f"Prefect could not start the run: {error}", server) from None
    finally:
        _caller.reset(token)
    if caller.report is None:
        raise caller.error or NirflowError(f"the flow run ended early: {state.message}")
    return caller.report


def _as_task(step: pipeline.Step, batch: Batch, run: Run) -> None:
    """The batch goes in by closure: as a parameter, Prefect would walk and hash it."""
    first = batch[0].found.name if batch[0].found else batch[0].result.source
    files = first if len(batch) == 1 else f"{first} and {len(batch) - 1} more"
    failures: list[str] = []

    def work() -> State[Any] | None:
        sound = [conversion.result for conversion in batch if conversion.result.outcome != "failed"]
        step(batch, run)
        failures.extend(f"{result.source}: {result.reason}" for result in sound if result.outcome == "failed")
        for failure in failures:
            get_run_logger().error("%s", failure)
        return Failed(message=failures[0]) if failures else None

    name = step.__name__
    options: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
    state = task(name=name, task_run_name=_literal(f"{name} {files}"), **options)(work)(return_state=True)
    if not state.is_completed() and not failures:
        state.result()


def _literal(name: str) -> str:
    """Prefect treats a run's name as a format string."""
    return name.encode(errors="replace").decode().replace("{", "{{").replace("}", "}}")
