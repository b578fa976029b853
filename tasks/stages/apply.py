"""This module applies a list of stages to a document."""

import itertools
from collections.abc import Sequence
from typing import cast

from nirflow.storage.model.document import Document
from nirflow.storage.model.provenance import StageRecord
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.stages.base import Applied, ArrayStage, DocumentStage, Stage, StageContext


def apply_stages(
    document: Document, stages: Sequence[Stage], context: StageContext
) -> tuple[Document, list[StageRecord]]:
    """Return the new document, and each stage's record of what it did where."""
    records: list[StageRecord] = [stage.to_json() | {"lossy": stage.lossy, "applied": Applied()} for stage in stages]
    # Encodings that follow one another run as one chain. Any other stage runs alone.
    for _, group in itertools.groupby(range(len(stages)), lambda i: "chain" if stages[i].stored else i):
        chain, applied = zip(*((stages[i], records[i]["applied"]) for i in group))
        if isinstance(chain[0], ArrayStage):
            from nirflow.tasks.stages.run_chain import run_chain

            document = run_chain(chain, document, context, applied)
        else:
            document = cast(DocumentStage, chain[0]).run(document, context, applied[0])
    for stage, record in zip(stages, records):
        if stage.on and not record["applied"]:
            context.findings.append(finding("stage-unused", (stage.on,), f"{stage.name} found nothing to change there"))
    return document, records
