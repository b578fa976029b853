"""This module builds what the dashboard shows of a run. Its size does not grow with the number of files.

Text from data goes only into table cells, pictures and code spans, where it cannot be taken for Markdown.
"""

import base64
import collections
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nirflow.flows.jobfile.model import Job
from nirflow.storage.errors import NirflowError, StorageError
from nirflow.storage.files.location import Location
from nirflow.storage.formats.open import open_location
from nirflow.tasks.compare.results import Comparison
from nirflow.tasks.compare.tables import remarks, tables
from nirflow.tasks.execution.units import show_size
from nirflow.tasks.plots.labels import printable
from nirflow.tasks.run.report import Report, Result

_ROWS = {"failed": 100, "waiting": 20, "partial": 100, "converted": 100, "planned": 100, "skipped": 10, "unchanged": 10}
_PROBLEMS, _COMPARED, _PICTURES, _NAMED = 100, 100, 3, 3


@dataclass(frozen=True)
class Artifact:
    name: str
    type: str
    """This is one of Prefect's types of artifact."""
    description: str
    data: Any


@dataclass
class _Problem:
    """This is one failure or finding, with a count of the files that have one like it."""

    severity: str
    file: str
    text: str
    remedy: str
    files: int = 1

    def __str__(self) -> str:
        others = f" and {self.files - 1:,} more" if self.files > 1 else ""
        return f"**{self.severity}** {code(self.file)}{others}\n\n- {code(self.text)}\n- {self.remedy}"


class RunSummary:
    def __init__(self, sources: Sequence[Location]) -> None:
        self.folders = [f"{place}/" for source in sources for place in (source, source.parent)]
        self.files, self.expected, self.done = 0, 0, 0.0
        self.started, self.seconds = time.monotonic(), 0.0
        self.counts = collections.Counter[str]()
        self.before = self.after = self.partial = 0
        self.kept: dict[str, list[Result]] = {outcome: [] for outcome in _ROWS}
        self.problems: dict[tuple[str, str], _Problem] = {}
        self.examples: dict[tuple[str, str], list[Result]] = collections.defaultdict(list)

    def end(self) -> None:
        self.seconds = time.monotonic() - self.started

    def add(self, result: Result) -> None:
        outcome = str(result.outcome)
        self.counts[outcome] += 1
        if outcome == "converted":
            self.before, self.after = self.before + result.source_bytes, self.after + result.target_bytes
        self.partial += result.is_partial
        group = "partial" if result.is_partial else outcome
        if len(kept := self.kept.setdefault(group, [])) < _ROWS.get(group, 100):
            kept.append(result)
        if len(examples := self.examples[outcome, str(result.kind)]) < _PICTURES:
            examples.append(result)
        if outcome == "failed":
            reason = str(result.reason)
            self._note(result, ("failed", reason), reason, _remedy(result))
        for finding in {finding.code: finding for finding in reversed(result.findings)}.values():
            text = f"{finding.code} at {finding.path or '/'}: {finding.message}"
            self._note(result, (finding.severity, finding.code), text, code(finding.remedy))

    def pictured(self, all_of: bool) -> list[tuple[str, Result]]:
        """Pick a few results of each kind that this run has converted, or with `all_of` has met."""
        outcomes = ("converted", "unchanged") if all_of else ("converted",)
        kinds = [[item for o in outcomes for item in self.examples[o, kind]] for kind in ("recording", "graph")]
        return [(self._name(result), result) for results in kinds for result in results[:_PICTURES]]

    def panels(self) -> list[Artifact]:
        done, finished = min(self.done, self.expected), self.counts.total()
        share = 1.0 if self.seconds else done / self.expected if self.expected else 0.0
        speed = done / max(self.seconds or time.monotonic() - self.started, 1e-3)
        progress = f"{show_size(done)} of {show_size(self.expected)} at {show_size(speed)}/s"
        panels = [Artifact("progress", "progress", f"{progress}; {finished:,} of {self.files:,} files", 100 * share)]
        if rows := [self._row(result) for results in self.kept.values() for result in results]:
            counts = ", ".join(f"{count:,} {outcome}" for outcome, count in self.counts.items())
            counts += f" ({self.partial:,} not a full copy)" if self.partial else ""
            sizes = f"; {show_size(self.before)} became {show_size(self.after)}" if self.before else ""
            cut = f". {len(rows)} are listed; to see others, run the job with `only`" if len(rows) < finished else ""
            panels.append(Artifact("files", "table", counts + sizes + cut, json.dumps(rows)))
        if self.problems:
            order = ("failed", "error", "warning")
            problems = sorted(self.problems.values(), key=lambda problem: order.index(problem.severity))
            text = "\n\n".join(map(str, problems))
            panels.append(Artifact("problems", "markdown", "Failures and findings, with remedies", text))
        return panels

    def _note(self, result: Result, kind: tuple[str, str], problem: str, remedy: str) -> None:
        if kind in self.problems:
            self.problems[kind].files += 1
        elif kind[0] != "failed" or len(self.problems) < _PROBLEMS:  # findings have few codes
            self.problems[kind] = _Problem(kind[0], self._name(result), problem, remedy)

    def _name(self, result: Result) -> str:
        folder = next((folder for folder in self.folders if result.source.startswith(folder)), "")
        return printable(result.source.removeprefix(folder), 80)

    def _row(self, result: Result) -> dict[str, Any]:
        moved = result.outcome == "converted" and result.seconds
        planned = f"{show_size(result.plan.bytes)} of values" if result.plan and result.outcome == "planned" else ""
        partial = ": ".join(filter(None, ["not a full copy", result.shortfall])) if result.is_partial else ""
        notes = (result.reason, "verified" * result.verified, planned, partial)
        return {
            "file": self._name(result),
            "outcome": result.outcome,
            "before": show_size(result.source_bytes),
            "after": show_size(result.target_bytes) if result.target_bytes else "",
            "speed": f"{show_size(result.source_bytes / result.seconds)}/s" if moved else "",
            "note": printable(", ".join(filter(None, notes)), 200),
        }


def summary(report: Report) -> str:
    """Return a run's message. It names the first failure, and the partial copies unless all copies are so."""
    sentences = [str(report), *(f"{result.source}: {result.reason}" for result in report.failures[:1])]
    partial = [result.source for result in report.results if result.is_partial]
    if partial and any(result.full_copy and result.target for result in report.results):
        more = f" and {len(partial) - _NAMED:,} more" if len(partial) > _NAMED else ""
        sentences.append(f"Not a full copy: {', '.join(partial[:_NAMED])}{more}")
    return printable(". ".join(sentences), 1000)


def _remedy(result: Result) -> str:
    if isinstance(result.error, StorageError):
        return "Check the disk or the service. The next run resumes the work."
    return "Mend the cause. The next run tries again if the file or the job has changed, or with retry_failed."


def pictures(results: Sequence[tuple[str, Result]], job: Job) -> list[Artifact]:
    """Draw a few of the targets, and not their sources, to show what has really been stored."""
    images = []
    for name, result in results:
        from nirflow.tasks.plots.draw import picture

        with suppress(NirflowError, OSError, ValueError, OverflowError):  # the run's outcome does not hang on these
            below = str(result.target).removeprefix(str(job.target)).lstrip("/")
            stored = open_location(job.target / below if below else job.target, bases=job.options.target_bases)
            image = picture(stored.document, name)
            title = "diagram" if result.kind == "graph" else "raster"
            images.append(f"![{title}](data:image/png;base64,{base64.b64encode(image).decode()})")
    return [Artifact("pictures", "markdown", "A few of the results", "\n\n".join(images))] if images else []


def comparison_artifact(comparison: Comparison, pictures: Sequence[str]) -> Artifact:
    """Put what a comparison's page has into Markdown, since the dashboard shows no HTML."""
    parts = [f"**A** {code(comparison.a)}", f"**B** {code(comparison.b)}"]
    parts.append("\n".join(f"- {code(line)}" for line in remarks(comparison)[:_COMPARED]))
    for header, *rows in tables(comparison):
        # In a table, even a code span ends at a bar.
        cells = [[code(name.replace("|", "¦")), *rest] for name, *rest in rows[:_COMPARED]]
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells)))
    parts += [f"![overlay]({url})" for url in pictures]
    return Artifact("comparison", "markdown", "The comparison", "\n\n".join(parts))


def code(text: str) -> str:
    """Return a code span, in which nothing becomes a link, a picture or a tag."""
    text = printable(text, 400)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
