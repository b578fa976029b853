"""A job as a Prefect flow, with a task for each step of each batch."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import pydantic
from prefect import Flow, State, get_run_logger, tags, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import FlowRun
from prefect.exceptions import Abort
from prefect.flow_engine import run_flow
from prefect.states import Cancelled, Completed, Failed

from nirflow.flows.connection import AWAY, unreachable
from nirflow.flows.dashboard.artifacts import summary
from nirflow.flows.dashboard.crash_automation import TAG
from nirflow.flows.dashboard.reporter import Watch
from nirflow.flows.jobfile.model import JobFile, Overrides
from nirflow.storage import errors
from nirflow.tasks.incremental.job_lock import AlreadyRunning
from nirflow.tasks.plots.labels import label
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.work_item import Batch, Progress, Run, Step, pending

_LOGGED = 20  # failures for each task


class JobRun:
    """The job is in the flow's closure, so that no parameter can name a file. So are the results, past Prefect.

    `job` is called afresh for each run. Setting `stopped` cancels the run.
    """

    def __init__(
        self, name: str, job: Callable[[], JobFile], progress: Progress, stopped: threading.Event | None = None
    ) -> None:
        self.job, self.progress, self.stopped = job, progress, stopped
        self.outcome: Report | BaseException | None = None

        def run(
            only: str | None = None,
            dry_run: bool = False,
            workers: Annotated[int, pydantic.Field(ge=1, le=1024)] | None = None,
            retry_failed: bool = False,
        ) -> State[Any]:
            """Convert what is new. The run fails if any file does, after the others are done.

            Args:
                only: Take only the files with such a name, as in chip3/*.h5.
                dry_run: Show the plan, and write nothing.
                workers: Parallel tasks, in place of the job's own number.
                retry_failed: Open again the unchanged files that are recorded as bad.
            """
            return self._run(Overrides(only or None, dry_run, workers, retry_failed))

        self.flow = Flow(run, name=name, flow_run_name=self._name, persist_result=False)

    def start(self, asked: Overrides | FlowRun) -> Report:
        """As a new run, or as one that the server has scheduled."""
        try:
            if isinstance(asked, FlowRun):
                state = run_flow(self.flow, asked, return_type="state")
            else:
                with tags(TAG):
                    state = self.flow(**vars(asked), return_state=True)
        except (*AWAY, Abort) as error:
            if self.outcome is None:
                raise errors.Cancelled if isinstance(error, Abort) else unreachable(error) from None
        if isinstance(self.outcome, Report):
            return self.outcome
        raise self.outcome or errors.NirflowError(f"the flow run ended early: {getattr(state, 'message', None)}")

    def _name(self) -> str:
        name = self.flow.name
        with suppress(errors.NirflowError):  # the run itself reports it
            name = self.job().name
        return f"{name} {time.strftime('%Y-%m-%d %H:%M:%S')}"

    def _run(self, overrides: Overrides) -> State[Any]:
        self.outcome, stopped = None, self.stopped or threading.Event()
        try:
            job = self.job()
            engine = job.engine(overrides)
            engine.stopped = stopped
            with Watch(job, overrides, stopped, self.progress) as watch:
                self.outcome = report = job.work(overrides, engine, watch, _as_task)
            engine.check_going()  # Prefect lets a run that is being cancelled end in no other way
        except errors.Cancelled as error:
            self.outcome = self.outcome or error
            return Cancelled(message="What was written is kept, and the next run resumes the work.")
        except errors.NirflowError as error:
            self.outcome = error
            is_skipped = isinstance(error, AlreadyRunning)
            return Cancelled(name="Skipped", message=str(error)) if is_skipped else Failed(message=str(error))
        except BaseException as error:
            self.outcome = error
            raise
        if report.ok:
            return Completed(message=summary(report))
        return Failed(message=summary(report))


def _as_task(step: Step, batch: Batch, run: Run) -> None:
    """The batch goes in by closure: as a parameter, Prefect would walk and hash it."""
    head, *rest = pending(batch) or batch
    first = label(head.found.name if head.found else head.result.source, 120)
    files = f"{first} and {len(rest)} more" if rest else first
    raised: list[BaseException] = []

    def work() -> State[Any] | None:
        sound = [conversion.result for conversion in batch if conversion.result.outcome != "failed"]
        try:
            step(batch, run)
        except (errors.Cancelled, Exception) as error:
            raised.append(error)
            return Cancelled() if isinstance(error, errors.Cancelled) else Failed(message=label(error, 1000))
        failures = [label(f"{item.source}: {item.reason}", 1000) for item in sound if item.outcome == "failed"]
        for failure in failures[:_LOGGED]:
            get_run_logger().error("%s", failure)
        return Failed(message=failures[0]) if failures else None

    name = f"{step.__name__} {files}".replace("{", "{{").replace("}", "}}")  # Prefect takes it for a format string
    task(name=step.__name__, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(work)(return_state=True)
    if raised:
        raise raised[0]
