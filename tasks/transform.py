"""Step 3: apply the pipeline of stages, lazily. Values change as the write step reads them."""

from collections.abc import Sequence
from typing import Any

from nirflow.storage.document import Document, Path, show
from nirflow.storage.errors import DataError
from nirflow.storage.findings import Finding
from nirflow.storage.runner import Runner
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.conversion import Batch, Run, pending
from nirflow.tasks.current import is_recorded
from nirflow.tasks.stages.base import Context, Stage


def transform(batch: Batch, run: Run) -> None:
    for conversion in pending(batch) if run.settings.stages else ():
        with conversion.attempt():
            if not is_recorded(conversion, run):  # planning a stage may read all the data
                result = conversion.result
                stages, engine = run.settings.stages, run.engine
                conversion.document, result.stages, findings = applied(
                    conversion.document, stages, engine, engine.largest_block
                )
                result.findings += findings
                result.full_copy = not any(stage["lossy"] and stage["applied"] for stage in result.stages)


def applied(
    document: Document, stages: Sequence[Stage], runner: Runner, largest: int
) -> tuple[Document, list[dict[str, Any]], list[Finding]]:
    """The new document, what each stage did where, and what they found."""
    records, findings = [], list[Finding]()
    for stage in stages:
        done: dict[str, Any] = {}

        def change(path: Path, leaf: Any, stage: Stage = stage, done: dict[str, Any] = done) -> Any:
            if not (stage.takes(leaf) and stage.aims_at(path)):
                return leaf
            context = Context(show(path), runner, largest, findings=findings)
            try:
                changed = stage.apply(leaf, context)
            except DataError as error:
                raise error if error.where else DataError(f"{stage.name} on {show(path)}: {error.cause}") from None
            if changed is not leaf:
                done[show(path)] = context.counts
            return changed

        matched = any(stage.takes(leaf) and stage.aims_at(path) for path, leaf in document.leaves())
        if stage.on and not matched and document.kind == "recording":
            findings.append(finding("stage-unused", (stage.on,), f"{stage.name} found nothing to work on there"))
        document = document.mapped(change)
        records.append(stage.to_json() | {"lossy": stage.lossy, "applied": done})
    return document, records, findings
