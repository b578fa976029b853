"""This module has the server mark a run as Crashed once its heartbeats stop, which Prefect does not do by itself."""

from collections.abc import Sequence
from datetime import timedelta
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.events import Event, Resource
from prefect.events.related import tags_as_related_resources
from prefect.events.schemas.automations import AutomationCore

TAG = "nirflow"

_NAME = "nirflow: mark silent runs as crashed"
_SILENCE = timedelta(seconds=80)  # two heartbeats missed, and time to spare within two minutes
HEARTBEAT = 30.0  # seconds


def send_heartbeat(client: SyncPrefectClient, run: UUID, tags: Sequence[str]) -> None:
    """Tell the server that the run is alive. Prefect's own heartbeats are by default too seldom."""
    event = Event(
        event="prefect.flow-run.heartbeat",
        resource=Resource({"prefect.resource.id": f"prefect.flow-run.{run}"}),
        related=tags_as_related_resources(tags),
    )
    client.request("POST", "/events", json=[event.model_dump(mode="json")])


def watch_for_crashes(client: SyncPrefectClient) -> None:
    """Make the automation if it is missing. An operator may have edited or disabled it."""
    if client.read_automations_by_name(_NAME):
        return
    ends = ("Completed", "Failed", "Cancelled", "Skipped", "Crashed")
    trigger = {
        "type": "event",
        "posture": "Proactive",
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "match_related": {"prefect.resource.role": "tag", "prefect.resource.id": f"prefect.tag.{TAG}"},
        "after": ["prefect.flow-run.heartbeat"],
        "expect": [f"prefect.flow-run.{event}" for event in ("heartbeat", *ends)],
        "for_each": ["prefect.resource.id"],
        "threshold": 1,
        "within": _SILENCE,
    }
    message = "Its process has gone silent. What it had written is kept, and the next run resumes the work."
    action = {"type": "change-flow-run-state", "state": "CRASHED", "message": message}
    client.create_automation(AutomationCore.model_validate({"name": _NAME, "trigger": trigger, "actions": [action]}))
