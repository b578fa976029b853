"""Step 2: check each document's structure."""

from collections.abc import Iterator
from typing import Any

from nirflow.storage.document import Document, Path, show
from nirflow.storage.errors import DataError
from nirflow.storage.findings import Finding
from nirflow.storage.nir_nodes import NODE_TYPES, as_text
from nirflow.tasks.conversion import Batch, Run, pending


def validate(batch: Batch, run: Run) -> None:
    for conversion in pending(batch):
        with conversion.attempt():
            conversion.result.findings = check_structure(conversion.document)
            enforce(conversion.result.findings, run.settings.strict)


def enforce(findings: list[Finding], strict: bool) -> None:
    errors = [finding for finding in findings if finding.severity == "error"]
    if strict and errors:
        raise DataError(
            f"refused by --strict for {len(errors)} error(s), first {errors[0].code} at {errors[0].path or '/'}"
        )


def check_structure(document: Document) -> list[Finding]:
    findings = list(_node(document.tree, ())) if document.kind == "graph" else []
    for path in document.extras.get("members", {}).keys() - {"/version"}:
        findings.append(Finding("warning", "unknown-field", path, "this is no part of NIR's layout", "It is carried."))
    return findings


def _node(node: Any, path: Path) -> Iterator[Finding]:
    kind = as_text(node.get("type")) if isinstance(node, dict) else None
    if kind not in NODE_TYPES:
        yield Finding("warning", "unknown-type", show(path), f"NIR has no node type {kind!r}", "It is carried.")
        return
    for field in NODE_TYPES[kind].required:
        if field not in node:
            yield Finding("error", "missing-field", show(path), f"this {kind} has no {field}", "Export it again.")
    for field in node:
        if not NODE_TYPES[kind].knows(field):
            yield Finding(
                "warning", "unknown-field", show((*path, field)), f"a {kind} has no such field", "It is carried."
            )
    if kind == "NIRGraph" and isinstance(node.get("nodes"), dict):
        for name, child in node["nodes"].items():
            yield from _node(child, (*path, "nodes", name))
