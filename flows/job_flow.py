"""This module runs a job as a Prefect flow. `step_tasks.py` makes a task of each step of each batch."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import pydantic
from prefect import Flow, State, tags
from prefect.client.schemas import FlowRun
from prefect.exceptions import Abort
from prefect.flow_engine import run_flow
from prefect.states import Cancelled, Completed, Failed

from nirflow.flows.connection import AWAY, unreachable
from nirflow.flows.dashboard.artifacts import summary
from nirflow.flows.dashboard.crash_automation import TAG
from nirflow.flows.dashboard.reporter import DashboardReporter
from nirflow.flows.jobfile.model import Job, Overrides
from nirflow.flows.step_tasks import StepTasks
from nirflow.storage import errors
from nirflow.tasks.driver import Driver
from nirflow.tasks.incremental.job_lock import AlreadyRunning
from nirflow.tasks.run.progress import Progress
from nirflow.tasks.run.report import Report


class JobRun:
    """This is a job's flow. It holds the job and the report itself, so that no flow parameter can name a file.

    `job` is called afresh for each run. Setting `stopped` cancels the run.
    """

    def __init__(
        self, name: str, job: Callable[[], Job], progress: Progress, stopped: threading.Event | None = None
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
        """Run the flow, as a new run or as one that the server has scheduled."""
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
            with DashboardReporter(job, overrides, stopped, self.progress) as reporter:
                run = job.prepare_run(overrides, reporter)
                run.engine.stopped = stopped
                self.outcome = report = job.work(Driver(run, StepTasks()))
            run.engine.raise_if_cancelled()  # Prefect lets a run that is being cancelled end in no other way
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
