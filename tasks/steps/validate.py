"""Step 2, validate, finds everything that is wrong with a document's structure.

It reads no large array, unless `strict` is going to refuse the document. Values are checked as they are written.
"""

from nirflow.storage.errors import DataError
from nirflow.storage.model.document import Document
from nirflow.storage.model.findings import Finding, merge_findings
from nirflow.tasks.checks.codes import finding
from nirflow.tasks.checks.graph import check_graph
from nirflow.tasks.checks.model import check_model
from nirflow.tasks.checks.recording import GRAPH_CODES, check_columns, check_recording
from nirflow.tasks.checks.values import check_values
from nirflow.tasks.run.options import Graph
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import Batch, WorkItem, each_pending


def validate(batch: Batch, run: Run) -> Batch:
    """Return the items with their findings."""
    return each_pending(_validate, batch, run)


def _validate(item: WorkItem, run: Run) -> WorkItem:
    findings = check_structure(item.document, run.options.graph)
    findings += [old for old in item.result.findings if old not in findings and old.code not in GRAPH_CODES]
    item.result.findings = findings
    if run.options.strict and count_errors(findings):  # nothing will be written, so the values are read here
        findings += check_values(item.document, run.engine, run.engine.largest_block)
        enforce_strict(findings, run)
    return item


def check_structure(document: Document, graph: Graph | None) -> list[Finding]:
    """Check a document of any kind. A recording is also held against the `graph`."""
    findings = []
    if document.kind == "graph":
        findings = check_graph(document.tree)[1]
    elif document.kind == "recording":
        findings = check_recording(document.tree, graph.outline if graph else None) + check_columns(document)
    elif document.kind == "model":
        return check_model(document.tree) + check_reading(document)
    findings += check_reading(document)
    for path in document.extras.get("members", {}):
        if path != "/version" and (path, document.kind) != ("/extra", "recording"):  # as Heidelberg files have
            findings.append(finding("unknown-field", (path,), "this is no part of NIR's layout"))
    return findings


def check_reading(document: Document) -> list[Finding]:
    """Report what was not taken from the document's file, and what that file did not say."""
    findings = [finding("left-out", (what,), "this is not taken from the file") for what in document.left_out]
    findings += unused_options(document.unused)
    return findings + ([finding("assumed", (), "; ".join(document.assumed))] if document.assumed else [])


def unused_options(unused: dict[str, str]) -> list[Finding]:
    """Report the hints that a file has not taken. See `Document.unused`."""
    return [finding("option-unused", (), "; ".join(unused.values()))] if unused else []


def enforce_strict(findings: list[Finding], run: Run) -> None:
    """Refuse a document with errors if the run is strict."""
    if run.options.strict and (errors := count_errors(merge_findings(findings))):
        raise DataError(f"refused by --strict: {errors}")


def count_errors(findings: list[Finding]) -> str | None:
    """Say how many of the findings are errors and which, or return None if none is."""
    codes = [found.code for found in findings if found.severity == "error"]
    if not codes:
        return None
    return f"it has {len(codes):,} error{'s' * (len(codes) > 1)} ({', '.join(dict.fromkeys(codes))})"
