"""Job files: read and checked in full before anything runs."""

import difflib
import os
from pathlib import Path
from typing import Any

import pydantic
import yaml

from nirflow.storage.errors import UsageError, naming
from nirflow.storage.files.location import Location, locate
from nirflow.storage.formats import base
from nirflow.tasks.checks.graph import outline_of
from nirflow.tasks.engine import MEMORY, Engine
from nirflow.tasks.settings import Settings
from nirflow.tasks.stages.delta import as_base
from nirflow.tasks.stages.specs import stage

_PREFECT = 144 * 2**20  # what Prefect's client adds to this process


class Schedule(pydantic.BaseModel, extra="forbid", frozen=True):
    cron: str | None = None
    interval: str | float | None = None
    timezone: str | None = None


class Job(pydantic.BaseModel, extra="forbid", frozen=True, coerce_numbers_to_str=True):
    """`source` and `target` may hold credentials, so a job is never given to Prefect; only its path is."""

    name: str | None = None
    source: str | list[str] = pydantic.Field(repr=False, min_length=1)
    target: str = pydantic.Field(repr=False)
    to: str | None = None
    stages: list[str] = pydantic.Field(default=[], repr=False)
    base: str | None = pydantic.Field(default=None, repr=False)
    graph: str | None = pydantic.Field(default=None, repr=False)
    compression: str | None = None
    strict: bool = False
    overwrite: bool = False
    verify: bool = True
    memory: str = MEMORY
    workers: pydantic.PositiveInt | None = None
    schedule: Schedule | None = None


class JobFile:
    def __init__(self, path: str) -> None:
        self.path = path
        with naming(locate(path)):
            job = _parse(path)
            folder = os.path.dirname(path)
            self.name = job.name or Path(path).stem
            given = [job.source] if isinstance(job.source, str) else job.source
            self.sources: list[Location] = [locate(source, folder) for source in given]
            self.target = locate(job.target, folder)
            stages = tuple(stage(spec, folder) for spec in job.stages)
            against = as_base(job.base, folder) if job.base else None
            graph = outline_of(base.read(*base.find(locate(job.graph, folder)))) if job.graph else None
            self.settings = Settings(
                job.to, stages, job.compression, job.strict, job.overwrite, job.verify, base=against, graph=graph
            )
            remote = any(place.volume.remote for place in (self.target, *self.sources))
            self.engine = Engine(job.memory, job.workers, remote, _PREFECT)


def _parse(path: str) -> Job:
    """The libraries' own messages quote the input, which may hold a credential, so these are ours."""
    try:
        text = Path(path).read_bytes()
        content, root = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise UsageError(f"the job file cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UsageError(f"{line}not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise UsageError("not a YAML text file") from None
    if not isinstance(content, dict):
        raise UsageError("a job file is a mapping with at least the keys source and target")
    lines = _lines(root, ())
    try:
        return Job.model_validate(content)
    except pydantic.ValidationError as error:
        problems = dict(reversed([_problem(item, lines) for item in error.errors()]))
        raise UsageError("; ".join(reversed(problems.values()))) from None


def _lines(node: Any, above: tuple[str, ...]) -> dict[tuple[str, ...], int]:
    """The line of each key. YAML would let the last of two equal keys win in silence."""
    lines: dict[tuple[str, ...], int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) and len(above) < 2 else ():
        path, line = (*above, str(key.value)), key.start_mark.line + 1
        if path in lines:
            raise UsageError(f"line {line}: {key.value} is already set on line {lines[path]}")
        lines |= {path: line} | _lines(value, path)
    return lines


def _problem(error: Any, lines: dict[tuple[str, ...], int]) -> tuple[tuple[str, ...], str]:
    path = tuple(map(str, error["loc"]))
    if error["type"] == "missing":
        return path, f"the key {'.'.join(path)} is missing"
    while len(path) > 1 and path not in lines:
        path = path[:-1]
    place, key = f"line {lines.get(path, 1)}", ".".join(path)
    if error["type"] != "extra_forbidden":
        return path, f"{place}: {key}: {error['msg']}"
    known = list((Schedule if len(path) > 1 else Job).model_fields)
    near = difflib.get_close_matches(path[-1].lower(), known, 1)
    advice = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(known)}"
    shown = key if key.replace(".", "").replace("-", "_").isidentifier() else "here"
    return path, f"{place}: unknown key {shown} ({advice})"
