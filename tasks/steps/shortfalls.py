"""This module notes in a result why its copy cannot be full, as far as that shows without a proof."""

from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import WorkItem

EDITED = "a task of the flow has changed it"


def source_shortfall(item: WorkItem, goes_back: bool = False) -> str | None:
    """Say why no copy of an item's source can be full, whatever its stages and its target."""
    if item.reference:
        return "an export does not give its sources' files back"
    if item.is_edited:
        return EDITED
    document = item.opened.document if item.opened else item.document
    if document.left_out:
        return "it lacks " + "; ".join(document.left_out[:5]) + ("; and more" if len(document.left_out) > 5 else "")
    if goes_back and not document.provenance.full_copy:  # it is held against the store's own source
        return "the store was no full copy of its source"
    return item.opened.format.why_never_full if item.opened else None


def note_stages(item: WorkItem, run: Run) -> None:
    """Note the first stage that has dropped something. A stored difference is no copy without its base."""
    for stage, record in zip(run.options.stages, item.result.stages):
        is_difference = stage.needs_base and item.target.format.is_store
        if record["applied"] and (is_difference or not stage.keeps_source):
            item.result.mark_partial(f"the stage {stage.name} does not keep all of its input")


def adapt_to(format: Format, document: Document, result: Result) -> Document:
    """Return the document as the format holds it, and note what that leaves out."""
    before = len(document.left_out)
    document = format.adapt(document)
    for what in document.left_out[before:]:
        result.mark_partial(f"the target's format cannot hold {what}")
        result.findings.append(finding("left-out", (what,), "the target's format cannot hold this"))
    return document


def note_dropped(format: Format, document: Document, result: Result) -> None:
    """Note what a file written from the document does not give back."""
    for what in format.dropped(document):
        result.mark_partial(f"a {format.name} file does not hold {what}")
        result.findings.append(finding("left-out", (what,), f"a {format.name} file does not hold this"))
