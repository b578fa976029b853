"""A thread beside a run shows it on the dashboard and listens for Cancel. The work never waits for that."""

import contextvars
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.runtime import flow_run

from nirflow.flows.connection import AWAY, impatient_client
from nirflow.flows.dashboard.artifacts import Artifact, RunSummary, comparison_artifact, pictures
from nirflow.flows.dashboard.crash_automation import HEARTBEAT, send_heartbeat, watch_for_crashes
from nirflow.flows.jobfile.model import Job, Overrides
from nirflow.tasks.run.progress import Progress
from nirflow.tasks.run.report import Result

_EVERY = 2.0  # seconds
_PATIENCE = 20.0  # seconds that the last update waits for a server that is away


class DashboardReporter(Progress):
    """The reporter sets `stopped` when the run is cancelled, and passes all progress on to `also`."""

    def __init__(self, job: Job, overrides: Overrides, stopped: threading.Event, also: Progress) -> None:
        self.job, self.overrides, self.stopped, self.also = job, overrides, stopped, also
        self.run, self.tags = UUID(flow_run.id), list(flow_run.tags)
        self.tally, self.lock, self.ended = RunSummary(job.sources), threading.Lock(), threading.Event()
        self.last: list[Artifact] = []
        self.shown: dict[str, tuple[UUID, Artifact]] = {}
        self.thread = threading.Thread(target=contextvars.copy_context().run, args=[self._watch], daemon=True)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        try:
            if kind is None:
                self.tally.end()
                self.last += pictures(self.tally.pictured(all_of=bool(self.overrides.only)), self.job)
        finally:
            self.ended.set()
            self.thread.join(None if kind is None else 5)

    def expect(self, files: int, nbytes: int) -> None:
        with self.lock:
            self.tally.files += files
            self.tally.expected += nbytes
        self.also.expect(files, nbytes)

    def advance(self, nbytes: float) -> None:
        with self.lock:
            self.tally.done += nbytes
        self.also.advance(nbytes)

    def finish(self, result: Result) -> None:
        with self.lock:
            self.tally.add(result)
        self.also.finish(result)

    def show_comparison(self, comparison: Any, pictures: Sequence[str]) -> None:
        self.last = [*self.last, comparison_artifact(comparison, pictures)]

    def _watch(self) -> None:
        with impatient_client() as client:
            with suppress(*AWAY):
                watch_for_crashes(client)
            beaten = time.monotonic()  # Prefect sends the first
            while not self.ended.is_set():
                if time.monotonic() - beaten >= HEARTBEAT:
                    with suppress(*AWAY):
                        send_heartbeat(client, self.run, self.tags)
                        beaten = time.monotonic()
                self._update(client)
                self.ended.wait(_EVERY)
            deadline = time.monotonic() + _PATIENCE
            while not self._update(client) and time.monotonic() < deadline:
                time.sleep(1)

    def _update(self, client: SyncPrefectClient) -> bool:
        with self.lock:
            panels = self.tally.panels() + self.last
        try:
            state = client.read_flow_run(self.run).state
            if state and (state.is_cancelling() or state.is_cancelled()):
                self.stopped.set()
            for panel in panels:
                self._show(client, panel)
        except AWAY:
            return False
        return True

    def _show(self, client: SyncPrefectClient, panel: Artifact) -> None:
        if panel.name not in self.shown:
            key = re.sub("[^a-z0-9]+", "-", f"{self.job.name}-{panel.name}".lower()).strip("-")
            made = ArtifactCreate(
                key=key, type=panel.type, description=panel.description, data=panel.data, flow_run_id=self.run
            )
            self.shown[panel.name] = client.create_artifact(made).id, panel
        identity, shown = self.shown[panel.name]
        if shown != panel:
            client.update_artifact(identity, ArtifactUpdate(description=panel.description, data=panel.data))
            self.shown[panel.name] = identity, panel
