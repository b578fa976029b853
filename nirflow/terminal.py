"""This module prints for the commands: results on standard output, and failures and progress on standard error."""

import json
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from nirflow.storage.model.findings import Finding
from nirflow.storage.secrets import scrub
from nirflow.tasks.checks.diff import Difference
from nirflow.tasks.compare.results import Comparison
from nirflow.tasks.compare.tables import remarks, tables
from nirflow.tasks.execution.units import show_size
from nirflow.tasks.run.progress import Progress
from nirflow.tasks.run.report import Report, Result


def one_line(text: str) -> str:
    """Spell out what cannot be printed, because names come from files and must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(one_line(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


@dataclass(frozen=True)
class Terminal:
    as_json: bool
    debug: bool

    @contextmanager
    def progress(self) -> Iterator[Progress]:
        if not sys.stderr.isatty():
            yield _Lines(self)
            return
        from rich import console, progress

        columns = [progress.BarColumn(), progress.TextColumn("{task.fields[files]}"), progress.DownloadColumn(True)]
        timing = [progress.TransferSpeedColumn(), progress.TimeRemainingColumn()]
        screen = console.Console(stderr=True, soft_wrap=True)
        redirect = sys.stdout.isatty()
        with progress.Progress(*columns, *timing, console=screen, transient=True, redirect_stdout=redirect) as bar:
            yield _Bar(self, bar)

    def result(self, result: Result) -> None:
        if result.outcome == "failed":
            say(f"error: {result.source}: {result.reason}", error=True)
            if self.debug and result.error:
                print(scrub("".join(traceback.format_exception(result.error))), file=sys.stderr)
        if self.as_json:
            return
        if result.outcome != "failed":
            arrow = {"verified": "=", "unchanged": "="}.get(str(result.outcome), "->")
            target = (
                f" {arrow} {result.target}" if result.target and result.outcome not in ("skipped", "waiting") else ""
            )
            say(f"{result.outcome} {result.source}{target}{_details(result)}")
        for stage in result.stages:
            for path, figures in stage["applied"].items():
                shown = ", ".join(_figure(*item) for item in figures.items())
                say(f"  {stage['name']} {path}: {shown}".removesuffix(": "))
        if result.is_partial:
            say(f"  not a full copy: {result.shortfall}")
        findings: list[Any] = result.findings
        if result.outcome == "unchanged" and findings:
            findings = [f"findings as before: {', '.join(dict.fromkeys(found.code for found in findings))}"]
        for line in [*findings, *(result.problems if len(result.problems) > 1 else [])]:
            say(f"  {line}")

    def report(self, report: Report) -> None:
        if self.as_json:
            print(json.dumps(report.to_json(), indent=2))
        elif len(report.results) != 1:
            plans = [result.plan for result in report.results if result.plan and result.outcome == "planned"]
            totals = (
                sum(p.bytes for p in plans),
                sum(p.objects for p in plans),
                max((p.peak_memory for p in plans), default=0),
            )
            say(f"{report}: {_plan(*totals)}" if plans else f"{report} in {report.seconds:.1f} s")

    def event(self, text: str, **facts: Any) -> None:
        """Print one line of a service's log."""
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        print(json.dumps({"time": now, "message": text} | facts)) if self.as_json else say(f"{now} {text}")
        sys.stdout.flush()

    def differences(self, differences: Sequence[Difference]) -> None:
        if self.as_json:
            print(json.dumps({"ok": not differences, "differences": list(map(asdict, differences))}, indent=2))
            return
        for line in list(map(str, differences)) or ["identical"]:
            say(line)

    def comparison(self, comparison: Comparison) -> None:
        if self.as_json:
            print(json.dumps(comparison.to_json(), indent=2))
            return
        for table in tables(comparison):
            widths = [max(map(len, column)) for column in zip(*table)]
            for name, *figures, last in table:
                say("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), last]).rstrip())
        for line in remarks(comparison):
            say(line)

    def stages(self, stages: list[dict[str, Any]]) -> None:
        if self.as_json:
            print(json.dumps(stages, indent=2, default=str))
            return
        for stage in stages:
            sort = {True: "lossy ", False: "lossless ", None: ""}[stage["lossy"]] + stage["sort"]
            say(f"{stage['name']} ({sort}): {stage['summary']}")
            say(
                "  "
                + ", ".join(name if usual is None else f"{name}={usual}" for name, usual in stage["options"].items())
            )

    def summary(self, summary: dict[str, Any]) -> None:
        if self.as_json:
            print(json.dumps(summary, indent=2))
            return
        version = f", NIR {summary['version']}" if summary.get("version") else ""
        sizes = f"{show_size(summary['bytes'])} of values in {show_size(summary['stored_bytes'])}"
        say(f"{summary['source']}: {summary['kind']} as {summary['format']}{version}; {sizes}")
        rows = [(item["path"], item["form"], _observable(item)) for item in summary["observables"]]
        for node in summary.get("nodes", []):
            shown = {name: f"{name} {_shape(shape)}" for name, shape in node["parameters"].items()}
            shown |= {name: f"{name}={_values(values)}" for name, values in node["values"].items()}
            shapes = "  ".join(shown.values())
            edges = ", ".join(f"{a} -> {b}" for a, b in node.get("edges") or [])
            rows.append((node["name"] or "/", node["type"] or "?", edges or shapes))
        if "nodes" not in summary:
            rows += [(item["path"], item["dtype"], _shape(item["shape"])) for item in summary["arrays"]]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        for name, kind, details in rows:
            say(f"  {name:{widths[0]}}  {kind:{widths[1]}}  {details}".rstrip())
        if summary["stages"]:
            say(f"made by the stages {', '.join(summary['stages'])}")
        if not summary["full_copy"]:
            say("not a full copy: the source cannot be made again from this alone")
        for finding in summary["findings"]:
            say(str(Finding(**finding)))


class _Lines(Progress):
    def __init__(self, terminal: Terminal) -> None:
        self.terminal = terminal

    def finish(self, result: Result) -> None:
        self.terminal.result(result)


class _Bar(_Lines):
    def __init__(self, terminal: Terminal, bar: Any) -> None:
        super().__init__(terminal)
        self.bar, self.task = bar, bar.add_task("", total=None, files="")
        self.files = self.done = self.nbytes = 0

    def expect(self, files: int, nbytes: int) -> None:
        self.files += files
        self.nbytes += nbytes
        self.bar.update(self.task, total=self.nbytes or None, files=f"{self.done}/{self.files} files")

    def advance(self, nbytes: float) -> None:
        self.bar.advance(self.task, nbytes)

    def finish(self, result: Result) -> None:
        super().finish(result)
        self.done += 1
        self.expect(0, 0)


def _details(result: Result) -> str:
    if result.outcome == "planned" and result.plan:
        return f": {_plan(result.plan.bytes, result.plan.objects, result.plan.peak_memory)}"
    if result.outcome != "converted":
        return f": {result.reason}" if result.reason else ""
    resumed = f", {show_size(result.resumed_bytes)} of values resumed" if result.resumed_bytes else ""
    verified = ", verified" if result.verified else ""
    return f" ({show_size(result.source_bytes)} -> {show_size(result.target_bytes)}{resumed}{verified})"


def _figure(name: str, value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,} {name}"
    return (
        f"{name} {value:.3g}"
        if isinstance(value, float)
        else f"{name} {_shape(value) if isinstance(value, list) else value}"
    )


def _plan(nbytes: int, objects: int, memory: int) -> str:
    return f"{show_size(nbytes)} of values in {objects:,} object{'s' * (objects != 1)}, peak memory {show_size(memory)}"


def _shape(shape: list[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _values(values: Any) -> str:
    if isinstance(values, list):
        return f"[{','.join(map(_values, values))}]"
    return f"{values:.6g}" if isinstance(values, float) else str(values)


def _observable(item: dict[str, Any]) -> str:
    kind = f", kind {item['kind']}" if "kind" in item else ""
    if item["form"] == "grid":
        start = f", from {item['t0']} s" if item["t0"] else ""
        return f"{_shape(item['shape'])} {item['dtype']}, dt {item['dt']} s{start}{kind}"
    neurons = _shape(item["neuron_shape"]) if "neuron_shape" in item else item["neurons"]
    count = f"{item['events']:,} events" if "events" in item else f"up to {item['padded_to']:,} events each"
    return f"{item['samples']:,} samples, {count}, {neurons} neurons, {item['t_max']} s{kind}"
