"""python notify.py URL  has Prefect post to a webhook, such as Slack's, whenever a nirflow run fails or crashes."""

import sys

from prefect.automations import Automation
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.events import EventTrigger, SendNotification

NAME = "nirflow-failures"


def main(url: str) -> None:
    hook = CustomWebhookNotificationBlock(
        name=NAME, url="{{url}}", secrets={"url": url}, json_data={"text": "{{subject}}: {{body}}"}
    )
    trigger = EventTrigger(
        expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"},
        match_related={"prefect.resource.role": "tag", "prefect.resource.id": "prefect.tag.nirflow"},
        for_each={"prefect.resource.id"},
    )
    action = SendNotification(
        block_document_id=hook.save(NAME, overwrite=True),
        subject="{{ flow_run.name }} {{ flow_run.state.name }}",
        body="{{ flow_run.state.message }}",
    )
    try:
        Automation.read(name=NAME)
    except ValueError:
        Automation(name=NAME, trigger=trigger, actions=[action]).create()


if __name__ == "__main__":
    main(*sys.argv[1:])
