"""Step 3, transform, applies the stages. They read to plan and to measure; values change as `write` reads them."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from nirflow.storage.arrays.base import ByteBudget
from nirflow.storage.model.document import Document
from nirflow.storage.model.provenance import StageRecord
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, each_pending
from nirflow.tasks.stages.base import Applied, ArrayStage, Context, Stage
from nirflow.tasks.steps.up_to_date import is_recorded
from nirflow.tasks.steps.validate import check_structure


def transform(batch: Batch, run: Run) -> Batch:
    """Return the items with their new documents, and with each stage's record in their results."""
    if not run.options.stages:
        return batch
    return each_pending(functools.partial(_transform, ByteBudget(run.engine.largest_block)), batch, run)


def _transform(room: ByteBudget, item: WorkItem, run: Run) -> WorkItem:
    if run.destination and is_recorded(item, run):  # planning a stage may take a pass over the data
        return item
    result, context = item.result, Context(run.engine, room, run.options.verify)
    document, records = apply_stages(item.document, run.options.stages, context)
    result.stages = [*result.stages, *records]
    if document.kind == "graph":  # the store's findings are of the graph that it holds
        result.findings = check_structure(document, None)
    result.findings += context.findings
    return replace(item, document=document)


def apply_stages(document: Document, stages: Sequence[Stage], context: Context) -> tuple[Document, list[StageRecord]]:
    """Return the new document, and each stage's record of what it did where."""
    records: list[StageRecord] = [stage.to_json() | {"lossy": stage.lossy, "applied": Applied()} for stage in stages]
    for are_encodings, group in itertools.groupby(zip(stages, records), lambda pair: pair[0].stored):
        members = list(group)
        if are_encodings:
            from nirflow.tasks.stages.apply import run_chain

            encodings = [stage for stage, _ in members if isinstance(stage, ArrayStage)]
            document = run_chain(encodings, document, context, [record["applied"] for _, record in members])
        else:
            for stage, record in members:
                document = stage.run(document, context, record["applied"])
    for stage, record in zip(stages, records):
        if stage.on and not record["applied"]:
            context.findings.append(finding("stage-unused", (stage.on,), f"{stage.name} found nothing to change there"))
    return document, records
