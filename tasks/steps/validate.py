"""Step 2, and `nirflow validate`: everything that is wrong with a document, at once.

In a conversion this step checks only what needs no large read. Values are checked as they are written.
"""

import time
from collections.abc import Sequence

from nirflow.storage.errors import DataError
from nirflow.storage.files.location import Location
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import Base
from nirflow.storage.model.findings import Finding, merged
from nirflow.storage.model.hints import Hints
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.checks.graph import Outline, check_graph
from nirflow.tasks.checks.model import check_model
from nirflow.tasks.checks.recording import check_columns, check_recording
from nirflow.tasks.checks.values import check_values
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.proof import why_never_full
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.work_item import Batch, Conversion, Progress, Run, pending
from nirflow.tasks.steps.ingest import gather, open_source


def validate(batch: Batch, run: Run) -> None:
    for conversion in pending(batch):
        with conversion.attempt():
            findings = conversion.result.findings = check_structure(conversion.document, run.settings.graph)
            if why := known_shortfall(conversion, goes_back=run.format is None):
                conversion.result.falls_short(why)
            if run.settings.strict and _errors(findings):  # nothing will be written, so the values are read here
                findings += check_values(conversion.document, run.engine, run.engine.largest_block)
                enforce(findings, strict=True)


def known_shortfall(conversion: Conversion, goes_back: bool = False) -> str | None:
    """Says why no copy of an opened source can be full, if that shows before any stage."""
    document = conversion.document
    if conversion.reference:
        return "an export does not give its sources' files back"
    if document.left_out:
        return "it lacks " + "; ".join(document.left_out[:5]) + ("; and more" if len(document.left_out) > 5 else "")
    if goes_back and not document.provenance.get("full_copy", True):  # it is held against the store's own source
        return "the store was no full copy of its source"
    return why_never_full(conversion.original.format) if conversion.original else None


def validate_all(
    sources: Sequence[Location | Document],
    graph: Outline | None,
    base: Base | None,
    hints: Hints,
    engine: Engine,
    progress: Progress,
) -> Report:
    started, results = time.perf_counter(), []
    gathered, many = gather(sources, None)
    waiting, hints = gathered[::-1], hints.shared(many)
    progress.expect(len(waiting), sum(item.result.source_bytes for item in waiting))
    while waiting:
        item = waiting.pop()
        listed = item.result.source_bytes
        with item.attempt():
            open_source(item, base, hints)
            if item.result.outcome is None:
                item.result.kind, item.result.findings = item.document.kind, check_structure(item.document, graph)
                item.result.findings += check_values(item.document, engine, engine.largest_block)
                if errors := _errors(item.result.findings):
                    raise DataError(_counted(errors))
                item.result.outcome = "valid"
        progress.advance(listed)
        progress.finish(item.result)
        results.append(item.result)
    if all(result.outcome == "skipped" for result in results):
        raise DataError("there is nothing to validate here", sources[0] if sources else None)
    return Report(results, time.perf_counter() - started)


def check_structure(document: Document, graph: Outline | None) -> list[Finding]:
    findings = []
    if document.kind == "graph":
        findings = check_graph(document.tree)[1]
    elif document.kind == "recording":
        findings = check_recording(document.tree, graph) + check_columns(document)
    elif document.kind == "model":
        return check_model(document.tree) + check_reading(document)
    findings += check_reading(document)
    for path in document.extras.get("members", {}):
        if path != "/version" and (path, document.kind) != ("/extra", "recording"):  # as Heidelberg files have
            findings.append(finding("unknown-field", (path,), "this is no part of NIR's layout"))
    return findings


def check_reading(document: Document) -> list[Finding]:
    """What was not taken from its file, and what that file did not say."""
    findings = [finding("left-out", (what,), "this is not taken from the file") for what in document.left_out]
    findings += unused_options(document)
    return findings + ([finding("assumed", (), "; ".join(document.assumed))] if document.assumed else [])


def unused_options(document: Document) -> list[Finding]:
    return [finding("option-unused", (), "; ".join(document.unused.values()))] if document.unused else []


def enforce(findings: list[Finding], strict: bool) -> None:
    if strict and (errors := _errors(merged(findings))):
        raise DataError(f"refused by --strict: {_counted(errors)}")


def _errors(findings: list[Finding]) -> list[Finding]:
    return [found for found in findings if found.severity == "error"]


def _counted(errors: list[Finding]) -> str:
    codes = ", ".join(dict.fromkeys(error.code for error in errors))
    return f"it has {len(errors):,} error{'s' * (len(errors) > 1)} ({codes})"
