"""This module holds a job, which is read and checked in full before anything runs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nirflow.flows.jobfile.keys import JobKeys, given_values
from nirflow.flows.jobfile.parse import read_yaml, validate_keys
from nirflow.storage.errors import UsageError, naming
from nirflow.storage.files.location import locate
from nirflow.storage.files.storage_options import using_storage_options
from nirflow.storage.model.hints import Hints
from nirflow.storage.options import as_tuple, spelling_for_job
from nirflow.tasks.compare.job import compare_job
from nirflow.tasks.compare.options import CompareOptions
from nirflow.tasks.convert import convert
from nirflow.tasks.driver import Driver
from nirflow.tasks.export.options import ExportOptions
from nirflow.tasks.export.run import export
from nirflow.tasks.export.selection import parse_selection
from nirflow.tasks.run.options import Options
from nirflow.tasks.run.progress import Progress
from nirflow.tasks.run.report import Report
from nirflow.tasks.run.run import Run

_PREFECT = 144 * 2**20  # bytes that Prefect's client adds to this process
_DEFAULTS: dict[str, Any] = {"verify": True}


@dataclass(frozen=True)
class Overrides:
    """One run may differ from its job in these options. None of them names a place or code."""

    only: str | None = None
    dry_run: bool = False
    workers: int | None = None
    retry_failed: bool = False


class Job:
    """This is a checked job. Its URLs may hold credentials, so only its name and schedule go to Prefect."""

    def __init__(
        self, given: str | os.PathLike[str] | Mapping[str, Any], storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Read a job file, or a mapping with the same keys, whose relative paths start in the working folder."""
        self.path = None if isinstance(given, Mapping) else os.path.abspath(given)
        folder = os.path.dirname(self.path) if self.path else os.getcwd()
        with naming(self.path or "the job"), spelling_for_job():
            content, lines = (dict(given), None) if isinstance(given, Mapping) else read_yaml(os.path.abspath(given))
            own_storage_options = content.pop("storage_options", None)
            with using_storage_options(storage_options or own_storage_options):
                keys = validate_keys(content, lines, JobKeys, folder)
                self.sources = [locate(source, folder) for source in as_tuple(keys.source)]
                self.target = locate(keys.target, folder)
            if storage_options and own_storage_options:
                raise UsageError("storage_options are given both in the job and for this run; give them once")
            # Prefect refuses these characters in a flow's name.
            name = keys.name or (Path(self.path).stem if self.path else "nirflow")
            self.name = re.sub(r"[/%&><\x00-\x1f\ud800-\udfff]", "-", name)[:200]
            self.schedule = keys.schedule
            hints = Hints(**given_values(keys, Hints) | given_values(keys.compare, Hints))
            self.options = Options(**_DEFAULTS | given_values(keys, Options), hints=hints, job=self.name)
            self.export = keys.export and ExportOptions(**given_values(keys.export, ExportOptions))
            self.compare = keys.compare and CompareOptions(**given_values(keys.compare, CompareOptions))
            self._check()

    def prepare_run(self, overrides: Overrides, progress: Progress) -> Run:
        """Make one run of the job."""
        options = replace(self.options, **{name: value for name, value in vars(overrides).items() if value is not None})
        return Run.start(options, [self.target, *self.sources], progress, reserved=_PREFECT)

    def work(self, driver: Driver) -> Report:
        """Do what the job says: compare, export or convert."""
        with spelling_for_job():
            if self.compare:
                return compare_job(self.sources, self.target, self.compare, driver)
            if self.export:
                return export(self.sources, self.target, self.export, driver)
            return convert(self.sources, self.target, driver)

    def _check(self) -> None:
        if self.export:
            parse_selection(self.export)
        if self.compare and (self.export or self.options.stages or len(self.sources) != 2):
            raise UsageError("a job that compares has a list of two sources, and neither stages nor an export")
        if self.compare and self.options.exclude:
            raise UsageError("a job that compares takes both its sources, so it has nothing to exclude")
        self.prepare_run(Overrides(), Progress())  # refuses too little memory
