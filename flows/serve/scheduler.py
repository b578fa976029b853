"""This module registers jobs as deployments, and starts their runs when they are due.

Prefect's own runner is not used, because it ends the runs in progress when it loses its server.
"""

import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from uuid import UUID

import httpx
import tenacity
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.responses import FlowRunResponse, SetStateStatus
from prefect.events import Event, Resource
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Completed, Crashed, Failed, Pending

from nirflow.flows.connection import AWAY, impatient_client, password_file, unreachable
from nirflow.flows.dashboard.crash_automation import TAG, watch_for_crashes
from nirflow.flows.job_flow import JobRun
from nirflow.flows.jobfile.model import Job
from nirflow.flows.serve import run_process, subprocesses
from nirflow.flows.serve.prefect_server import Server, running
from nirflow.storage.errors import StorageError
from nirflow.storage.secrets import split
from nirflow.tasks.run.progress import Progress

Say = Callable[..., None]
"""This takes a line for the operator, and its facts by name."""

_EVERY = 1.0  # seconds
_HICCUP = 10  # failed turns in a row that are not worth a line; SQLite is often busy for one
_STARTUP = 180.0  # seconds
_ID = "prefect.resource.id"

_unless_busy = tenacity.Retrying(
    retry=tenacity.retry_if_exception(lambda e: isinstance(e, httpx.HTTPStatusError) and e.response.status_code == 503),
    wait=tenacity.wait_fixed(0.5),
    stop=tenacity.stop_after_delay(60),
    reraise=True,
)


class _Deployment:
    def __init__(self, job: Job, client: SyncPrefectClient, say: Say) -> None:
        self.job, self.client, self.say = job, client, say
        self.current: tuple[UUID, subprocesses.Child] | None = None
        self.register()

    def register(self) -> None:
        """Create or update the job's deployment. An operator's pause outlasts this."""
        name, schedule = self.job.name, self.job.schedule
        flow = JobRun(name, lambda: self.job, Progress()).flow
        paused = False
        with suppress(ObjectNotFound):
            paused = self.client.read_deployment_by_name(f"{name}/{name}").paused
        self.id = self.client.create_deployment(
            self.client.create_flow(flow),
            name,
            schedules=[DeploymentScheduleCreate(schedule=schedule.to_prefect())] if schedule else [],
            description=flow.description and flow.description.partition("\n")[0],
            tags=[TAG],
            parameter_openapi_schema=flow.parameters.model_dump_for_openapi() | {"additionalProperties": False},
            enforce_parameter_schema=True,
            paused=paused,
        )

    def tend(self, due: list[FlowRunResponse]) -> None:
        """Start the next run that is `due`. Of several scheduled ones the newest is kept, and does the work of all."""
        self.reap()
        _announce(self.client, [run for run in due if run.auto_scheduled and run.state_name == "Scheduled"])
        for run in [run for run in due if run.auto_scheduled][:-1]:
            self.client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="A later run does its work."))
            due.remove(run)
        is_free = due and self.current is None
        if is_free and self.client.set_flow_run_state(due[0].id, Pending()).status == SetStateStatus.ACCEPT:
            self.current = due[0].id, subprocesses.start(run_process.__name__, str(self.job.path), str(due[0].id))
            self.say(f"{self.job.name}: started", job=self.job.name, run=str(due[0].id), pid=self.current[1].pid)

    def reap(self) -> None:
        """Once the run's process has ended, see to it that the server knows how."""
        if self.current is None or (code := self.current[1].poll()) is None:
            return
        run, child = self.current
        subprocesses.stop([child])
        with suppress(ObjectNotFound):
            state = self.client.read_flow_run(run).state
            known = {
                run_process.COMPLETED: Completed,
                run_process.FAILED: Failed,
                run_process.CANCELLED: Cancelled,
            }.get(code)
            if state is None or not state.is_final() or (known and state.is_crashed()):
                how = f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
                state = known() if known else Crashed(message=f"Its process {how}. The next run resumes the work.")
                self.client.set_flow_run_state(run, state, force=True)
            line = f"{self.job.name}: {state.name}. {state.message or ''}".strip()
            self.say(line, job=self.job.name, run=str(run), state=state.name)
        self.current = None


def _announce(client: SyncPrefectClient, runs: Sequence[FlowRunResponse]) -> None:
    """Emit the event of each scheduled run, which Prefect's scheduler omits although automations wait for it."""
    events = [
        Event(
            id=run.state_id, event="prefect.flow-run.Scheduled", resource=Resource({_ID: f"prefect.flow-run.{run.id}"})
        )
        for run in runs
        if run.state_id
    ]
    if events:
        client.request("POST", "/events", json=[event.model_dump(mode="json") for event in events])


def serve(jobs: Sequence[Job], port: int, say: Say) -> None:
    """Run the jobs on their schedules until SIGINT, SIGTERM or SIGHUP."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
            signal.signal(number, lambda *_: stopping.set())
    with ExitStack() as stack:
        server = None if get_current_settings().api.url else stack.enter_context(running(port))
        client = stack.enter_context(impatient_client())
        if server and not _comes_up(server, client, stopping):
            return
        try:
            _unless_busy(watch_for_crashes, client)
            deployments = [_unless_busy(_Deployment, job, client, say) for job in jobs]
            if server:
                _unless_busy(_unschedule_others, client, deployments)
        except AWAY as error:
            raise unreachable(error) from None
        if server:
            line = f"The dashboard is at {server.url}; its password is in {password_file()}"
            say(line, url=server.url, password_file=str(password_file()))
        else:
            say(f"Using the Prefect server at {split(str(client.api_url))[0]}")
        for job in jobs:
            say(f"{job.name}: runs {job.schedule or 'when started from the dashboard'}", job=job.name)
        stack.callback(_wind_down, deployments)
        _tend(deployments, server, stopping, say)
        say("Stopping. The next start resumes any work in progress.")


def _comes_up(server: Server, client: SyncPrefectClient, stopping: threading.Event) -> bool:
    deadline = time.monotonic() + _STARTUP
    while client.api_healthcheck():
        if server.process.poll() is not None or time.monotonic() > deadline:
            raise StorageError("the Prefect server did not start; its own message is above", server.url)
        if stopping.wait(0.2):
            return False
    return True


def _unschedule_others(client: SyncPrefectClient, deployments: Sequence[_Deployment]) -> None:
    """Delete the schedules of jobs that are no longer served, which would pile up late runs. Their history stays."""
    current = {deployment.id for deployment in deployments}
    for other in client.read_deployments():
        if other.id not in current and TAG in other.tags and other.work_pool_name is None:
            for schedule in other.schedules:
                client.delete_deployment_schedule(other.id, schedule.id)


def _tend(deployments: Sequence[_Deployment], server: Server | None, stopping: threading.Event, say: Say) -> None:
    client, failures = deployments[0].client, 0
    while not stopping.wait(_EVERY):
        if server and server.process.poll() is not None:
            say("The Prefect server has ended; starting it again")
            subprocesses.stop([server.process])
            server.start()
            failures = _HICCUP
        try:
            if failures:
                _restore(deployments)
            due = client.get_scheduled_flow_runs_for_deployments([item.id for item in deployments], datetime.now(UTC))
            for deployment in deployments:
                deployment.tend([run for run in due if run.deployment_id == deployment.id])
        except AWAY as error:
            if (failures := failures + 1) == _HICCUP:
                say(f"{unreachable(error)}. Runs in progress go on.")
            continue
        if failures >= _HICCUP:
            say("The Prefect server is back")
        failures = 0


def _restore(deployments: Sequence[_Deployment]) -> None:
    """Register everything again that is missing, since the server may have come back with an empty database."""
    watch_for_crashes(deployments[0].client)
    for deployment in deployments:
        try:
            deployment.client.read_deployment(deployment.id)
        except ObjectNotFound:
            deployment.register()


def _wind_down(deployments: Sequence[_Deployment]) -> None:
    subprocesses.stop([deployment.current[1] for deployment in deployments if deployment.current])
    with suppress(*AWAY):
        for deployment in deployments:
            deployment.reap()
