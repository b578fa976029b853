"""Step 3, transform, applies the stages. They read to plan and to measure; values change as `write` reads them."""

import functools
from dataclasses import replace

from nirflow.storage.arrays.base import ByteBudget
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, each_pending
from nirflow.tasks.stages.apply import apply_stages
from nirflow.tasks.stages.base import StageContext
from nirflow.tasks.steps.up_to_date import mark_if_recorded
from nirflow.tasks.steps.validate import check_structure


def transform(batch: Batch, run: Run) -> Batch:
    """Return the items with their new documents, and with each stage's record in their results."""
    if not run.options.stages:
        return batch
    return each_pending(functools.partial(_transform, ByteBudget(run.engine.largest_block)), batch, run)


def _transform(room: ByteBudget, item: WorkItem, run: Run) -> WorkItem:
    if run.destination and mark_if_recorded(item, run):  # planning a stage may take a pass over the data
        return item
    result, context = item.result, StageContext(run.engine, room, run.options.verify)
    document, records = apply_stages(item.document, run.options.stages, context)
    result.stages = [*result.stages, *records]
    if document.kind == "graph":  # the store's findings are of the graph that it holds
        result.findings = check_structure(document, None)
    result.findings += context.findings
    return replace(item, document=document)
