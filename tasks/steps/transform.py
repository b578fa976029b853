"""Step 3: apply the pipeline of stages. They read to plan and measure; values change as the write step reads them."""

import itertools
from collections.abc import Sequence
from typing import Any

from nirflow.storage.arrays.base import Allowance
from nirflow.storage.formats.adapting import adapted
from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.run.work_item import Batch, Run, pending
from nirflow.tasks.stages.base import Applied, ArrayStage, Context, Stage
from nirflow.tasks.steps.up_to_date import is_recorded
from nirflow.tasks.steps.validate import check_structure


def transform(batch: Batch, run: Run) -> None:
    room = Allowance(run.engine.largest_block)
    for conversion in pending(batch) if run.settings.stages else ():
        run.engine.check_going()
        with conversion.attempt():
            if is_recorded(conversion, run):
                continue
            result, context = conversion.result, Context(run.engine, room, run.settings.verify)
            conversion.document, result.stages = applied(conversion.document, run.settings.stages, context)
            if conversion.document.kind == "graph":  # the store's findings are of the graph that it holds
                result.findings = check_structure(conversion.document, None)
            result.findings += context.findings
            for stage, record in zip(run.settings.stages, result.stages):
                if record["applied"] and not keeps_source(stage, conversion.format):
                    result.falls_short(f"the stage {stage.name} does not keep all of its input")
    for conversion in pending(batch):
        run.engine.check_going()
        with conversion.attempt():
            before = len(conversion.document.left_out)
            conversion.document = adapted(conversion.document, conversion.format)
            for what in conversion.document.left_out[before:]:
                conversion.result.falls_short(f"the target's format cannot hold {what}")
                conversion.result.findings.append(finding("left-out", (what,), "the target's format cannot hold this"))


def applied(document: Document, stages: Sequence[Stage], context: Context) -> tuple[Document, list[dict[str, Any]]]:
    """The new document, and each stage's record of what it did where."""
    records: list[dict[str, Any]] = [stage.to_json() | {"lossy": stage.lossy, "applied": Applied()} for stage in stages]
    for chained, group in itertools.groupby(zip(stages, records), lambda pair: pair[0].stored):
        members = list(group)
        if chained:
            from nirflow.tasks.stages.apply import run_chain

            encodings = [stage for stage, _ in members if isinstance(stage, ArrayStage)]
            document = run_chain(encodings, document, context, [record["applied"] for _, record in members])
        for stage, record in () if chained else members:
            document = stage.run(document, context, record["applied"])
    for stage, record in zip(stages, records):
        if stage.on and not record["applied"]:
            context.findings.append(finding("stage-unused", (stage.on,), f"{stage.name} found nothing to change there"))
    return document, records


def keeps_source(stage: Stage, target: Format) -> bool:
    """A stored difference is no copy without its base."""
    return stage.keeps_source and not (stage.name == "delta" and target.is_store)
