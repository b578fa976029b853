"""This module defines nirflow's options, each once. `storage/options.py` builds the three interfaces from them.

The command line imports this module before it needs NumPy, so what reads a value is imported only on use.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nirflow.storage.files.location import Location, is_place, locate
from nirflow.storage.model.hints import Hints
from nirflow.storage.options import as_tuple, option, option_group
from nirflow.tasks.execution.units import parse_duration, parse_size

if TYPE_CHECKING:
    from nirflow.storage.model.document import Document
    from nirflow.storage.model.encoded import BaseDocument
    from nirflow.tasks.checks.graph import Outline
    from nirflow.tasks.stages.base import Stage

SOURCE = "source"
"""As `to`, this means the format that each store was made from."""

# An option's `commands` are those of the command line, "job" for job files, and the tasks of `flows/tasks.py`.
_WRITE = ("convert", "export", "job", "the task write")
_RECORD = ("record", "recover")
_CONVERT = ("convert", "export", "job")
_READ = (*_CONVERT, "validate", "verify", "diff", "compare")
_WORK = (*_READ, *_RECORD, "the task validate", "the task transform", "the task write", "the task verify")


@dataclass(frozen=True)
class Graph:
    """This is the graph that recordings belong to, as it was given and as far as its shapes could be worked out."""

    given: "Location | Document"
    outline: "Outline"


def _format_name(name: str) -> str:
    from nirflow.storage.formats import registry

    return SOURCE if name.lower() == SOURCE else registry.named(name).name


def _compression(name: str) -> str:
    from nirflow.storage.formats.compression import Compression

    Compression.parse(name)
    return name


def _stages(given: Any, folder: str) -> "tuple[Stage, ...]":
    from nirflow.tasks.stages.specs import stage

    return tuple(stage(spec, folder) for spec in as_tuple(given))


def _base(given: Any, folder: str) -> "BaseDocument":
    from nirflow.tasks.stages.delta import as_base

    return as_base(given, folder)


def _graph(given: Any, folder: str) -> Graph:
    from nirflow.storage.formats.open import open_location
    from nirflow.storage.interop.nir import as_document
    from nirflow.tasks.checks.graph import outline_of

    given = locate(given, folder) if is_place(given) else as_document(given)
    return Graph(given, outline_of(open_location(given).document if isinstance(given, Location) else given))


def _workers(count: int) -> int:
    if count < 1:
        raise ValueError(f"expected at least 1, found {count}")
    return count


@option_group
@dataclass(frozen=True)
class Options:
    """These are the options of one call. Each is defined by its field here, for all three interfaces."""

    to: str | None = option(
        None,
        "Such as zarr, h5 or parquet; source is what a store was made from.",
        "FORMAT",
        commands=_WRITE,
        parse=_format_name,
    )
    stages: "tuple[Stage, ...]" = option(
        (),
        "Such as to-grid:dt=1ms,on=*/spikes.",
        "SPEC",
        commands=(*_CONVERT, *_RECORD, "the task transform"),
        repeatable=True,
        load=_stages,
        flag="--stage",
    )
    compression: str | None = option(
        None, "For HDF5 targets: gzip, gzip:LEVEL, lzf, szip or none.", "NAME", commands=_WRITE, parse=_compression
    )
    graph: Graph | None = option(
        None,
        "The graph that the recordings belong to.",
        "G",
        commands=(*_CONVERT, "validate", "compare", "the task validate"),
        load=_graph,
    )
    against: Location | None = option(
        None,
        "Also prove that this source, or each in this folder, has a full copy.",
        "SRC",
        commands=["verify"],
        load=locate,
    )
    allow_partial: bool = option(
        False, "Accept a copy that is right, but does not give its source back.", type=bool, commands=["verify"]
    )
    exclude: tuple[str, ...] = option(
        (),
        "Leave out such files.",
        "PATTERN",
        commands=(*_CONVERT, "verify", "the task discover"),
        repeatable=True,
        parse=as_tuple,
    )
    only: str | None = option(None, "Take only the files with such a name.", "PATTERN", commands=["run"])
    strict: bool = option(
        False, "Refuse a document that has errors.", type=bool, commands=(*_WRITE, "the task validate")
    )
    overwrite: bool = option(
        False, "Replace a target that holds something else.", type=bool, commands=(*_WRITE, *_RECORD)
    )
    force: bool = option(
        False, "Take the recorder for dead, though it ran on another machine.", type=bool, commands=["recover"]
    )
    verify: bool = option(False, "Read each result back and compare it with its source.", type=bool, commands=_CONVERT)
    dry_run: bool = option(False, "Show the plan, and write nothing.", type=bool, commands=["convert", "export", "run"])
    retry_failed: bool = option(
        False, "Open again the unchanged files that are recorded as bad.", type=bool, commands=["run"]
    )
    settle: float = option(
        3.0, "How long a file must have been left alone.", "TIME", commands=["job"], parse=parse_duration
    )
    html: Location | None = option(
        None, "Also write a page with overlaid rasters and traces.", "FILE", commands=["compare"], load=locate
    )
    plot: Location | None = option(
        None,
        "Save a graph's diagram, or a recording's spikes and traces: .png, .svg or .pdf.",
        "FILE",
        commands=["inspect"],
        load=locate,
    )
    sample: int = option(0, "The sample to plot.  [default: 0]", "N", type=int, commands=["inspect"])
    base: "BaseDocument | None" = option(
        None,
        "What a store made by the stage delta was taken against.",
        "SRC",
        commands=(*_READ, "open", "inspect", "the task ingest"),
        load=_base,
    )
    memory: int = option(2**30, "Peak memory to stay under.  [default: 1GiB]", "SIZE", commands=_WORK, parse=parse_size)
    workers: int | None = option(
        None, "Parallel tasks.  [default: all cores]", "N", type=int, commands=(*_WORK, "run"), parse=_workers
    )
    scheduler: str | None = option(None, "Run on this Dask cluster, such as tcp://host:8786.", "URL", commands=_CONVERT)

    hints: Hints = field(default_factory=Hints)
    job: str | None = None
    """This names the job that the call is a run of. A job is incremental, and never overlaps itself."""

    @property
    def source_bases(self) -> "list[BaseDocument]":
        """A source that is stored as a difference may need these."""
        return [self.base] if self.base else []

    @property
    def target_bases(self) -> "list[BaseDocument]":
        """A target may need these to be read back."""
        return self.source_bases + [base for stage in self.stages if (base := stage.needs_base)]

    def __repr__(self) -> str:
        return "<Options>"  # a stage's options may hold credentials
