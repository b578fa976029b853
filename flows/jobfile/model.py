"""Job files: read and checked in full before anything runs."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import pydantic

from nirflow.flows.jobfile.parse import parse
from nirflow.flows.jobfile.schedule import Schedule
from nirflow.storage.errors import UsageError, naming
from nirflow.storage.files.location import Location, locate
from nirflow.storage.formats import base
from nirflow.storage.model.hints import Hints
from nirflow.tasks import pipeline
from nirflow.tasks.checks.graph import outline_of
from nirflow.tasks.compare.job import compare_job
from nirflow.tasks.compare.run import Terms
from nirflow.tasks.execution.engine import MEMORY, Engine
from nirflow.tasks.execution.units import parse_duration, parse_size
from nirflow.tasks.export.run import Choice, export
from nirflow.tasks.run.options import Settings
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.work_item import Progress
from nirflow.tasks.stages.delta import as_base
from nirflow.tasks.stages.specs import stage

_PREFECT = 144 * 2**20  # what Prefect's client adds to this process


class Export(pydantic.BaseModel, extra="forbid", frozen=True):
    nodes: str | list[str] | None = None
    observables: str | list[str] | None = None
    samples: str | list[str] | None = None
    time: str | None = None
    where: str | list[str] | None = None
    part_size: str | None = None
    part_samples: int | None = None


class Said(pydantic.BaseModel, extra="forbid", frozen=True):
    """What the sources do not say about themselves."""

    dt: str | None = None
    axes: str | list[str] | None = None
    time_unit: str | None = None
    columns: str | list[str] | None = None
    t0: str | None = None
    t_max: str | None = None
    neurons: int | None = None
    sensor: str | None = None
    spikes: str | list[str] | None = None
    signals: str | list[str] | None = pydantic.Field(
        default=None, validation_alias=pydantic.AliasChoices("signals", "signal")
    )

    def hints(self) -> Hints:
        return Hints(**self.model_dump(include=set(Said.model_fields), exclude_none=True))


class Compare(pydantic.BaseModel, extra="forbid", frozen=True):
    tolerance: int = 0
    lag: str = "0"
    step: str | None = None
    fail_under: float | None = None
    pairs: str | list[str] | None = None
    spikes: str | list[str] | None = None
    signals: str | list[str] | None = None
    b: Said | None = None


class Job(Said, frozen=True):
    """`source` and `target` may hold credentials, so nothing of a job but its name and schedule goes to Prefect."""

    @pydantic.field_validator("export", "compare", mode="before")
    @classmethod
    def _may_be_bare(cls, section: Any) -> Any:
        return {} if section is None or section is True else section

    name: str | None = None
    source: str | list[str] = pydantic.Field(repr=False, min_length=1)
    target: str = pydantic.Field(repr=False)
    to: str | None = None
    stages: list[str] = pydantic.Field(default=[], repr=False)
    base: str | None = pydantic.Field(default=None, repr=False)
    graph: str | None = pydantic.Field(default=None, repr=False)
    compression: str | None = None
    exclude: str | list[str] = []
    strict: bool = False
    overwrite: bool = False
    verify: bool = True
    memory: Annotated[int, pydantic.BeforeValidator(parse_size)] = parse_size(MEMORY)
    workers: pydantic.PositiveInt | None = None
    scheduler: str | None = pydantic.Field(default=None, repr=False)
    settle: Annotated[float, pydantic.BeforeValidator(parse_duration)] = 3.0
    schedule: Schedule | None = None
    export: Export | None = None
    compare: Compare | None = None


@dataclass(frozen=True)
class Overrides:
    """All that one run may do differently. None of it names a place or code."""

    only: str | None = None
    dry_run: bool = False
    workers: int | None = None
    retry_failed: bool = False


class JobFile:
    def __init__(self, path: str) -> None:
        self.path, folder = path, os.path.dirname(path)
        with naming(locate(path)):
            self.keys = job = parse(path, Job)
            # Prefect refuses these characters in a flow's name.
            self.name = re.sub(r"[/%&><\x00-\x1f\ud800-\udfff]", "-", job.name or Path(path).stem)[:200]
            given = [job.source] if isinstance(job.source, str) else job.source
            self.sources: list[Location] = [locate(source, folder) for source in given]
            self.target = locate(job.target, folder)
            self.graph = locate(job.graph, folder) if job.graph else None
            self.choice = job.export and Choice.parse(**job.export.model_dump())
            self.settings = Settings(
                job.to,
                tuple(stage(spec, folder) for spec in job.stages),
                job.compression,
                job.strict,
                job.overwrite,
                job.verify,
                base=as_base(job.base, folder) if job.base else None,
                graph=outline_of(base.read(*base.find(self.graph))) if self.graph else None,
                hints=job.hints(),
                exclude=(job.exclude,) if isinstance(job.exclude, str) else tuple(job.exclude),
                job=self.name,
                settle=job.settle,
            )
            self.terms = job.compare and Terms.parse(**job.compare.model_dump(exclude={"b"}))
            if job.compare and (job.export or job.stages or len(self.sources) != 2):
                raise UsageError("a job that compares has a list of two sources, and neither stages nor an export")
            if job.exclude and job.compare:
                raise UsageError("a job that compares takes both its sources, so it has nothing to exclude")
            self.engine(Overrides())  # refuses too little memory

    def engine(self, overrides: Overrides) -> Engine:
        job, remote = self.keys, any(place.volume.remote for place in (self.target, *self.sources))
        workers = job.workers if overrides.workers is None else overrides.workers
        return Engine(job.memory, workers, remote, _PREFECT, job.scheduler)

    def work(self, overrides: Overrides, engine: Engine, progress: Progress, perform: pipeline.Perform) -> Report:
        settings = replace(self.settings, only=overrides.only, dry_run=overrides.dry_run, retry=overrides.retry_failed)
        if self.terms and self.keys.compare:
            only_b = (self.keys.compare.b or Said()).hints()
            return compare_job(
                self.sources, only_b, self.target, self.terms, self.graph, settings, engine, progress, perform
            )
        if self.choice:
            return export(self.sources, self.target, self.choice, self.graph, settings, engine, progress, perform)
        return pipeline.convert(self.sources, self.target, settings, engine, progress, perform)
