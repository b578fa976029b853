"""Users call these functions. docs/python.md shows them at work.

Their `**options` are those of `tasks/run/options.py` and `storage/model/hints.py`, and `storage_options` for fsspec.
"""

import builtins
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from nirflow.storage.errors import UsageError
from nirflow.storage.files.location import Location, Place, is_place, locate
from nirflow.storage.files.storage_options import using_storage_options
from nirflow.storage.formats import registry
from nirflow.storage.formats.open import open_location
from nirflow.storage.model.document import Document
from nirflow.storage.options import as_tuple, read_keywords, spell
from nirflow.storage.views.apply_hints import refuse_unused
from nirflow.tasks.call import read_call, takes_options_of
from nirflow.tasks.checks.diff import Difference, differences
from nirflow.tasks.convert import convert as convert_sources
from nirflow.tasks.driver import Driver
from nirflow.tasks.inspect import summarise
from nirflow.tasks.run.options import Options
from nirflow.tasks.run.progress import Progress
from nirflow.tasks.run.report import Report, Result
from nirflow.tasks.run.run import Run
from nirflow.tasks.stages import specs
from nirflow.tasks.stages.base import Stage
from nirflow.tasks.validate import validate_all
from nirflow.tasks.verify_archive import verify_archive

if TYPE_CHECKING:
    from nirflow.tasks.compare.results import Comparison

Target = Place | IO[bytes]


@takes_options_of("open")
def open(url: Place, base: Any = None, **options: Any) -> Document:
    """Open the document at a path or URL, in any format, or an export's parts as one. Large arrays are read on demand.

    `base` is what a store made by the stage `delta` was taken against.
    """
    (location,), given, _ = read_call("open", options | {"base": base}, url)
    document = open_location(location, given.hints, given.source_bases).document
    for message in document.unused.values():
        warnings.warn(spell(message), stacklevel=3)
    return document


def stage(spec: Any, *, storage_options: Mapping[str, Any] | None = None, **options: Any) -> Stage:
    """Make a stage from its name or specification, a function, a Keras layer or an OpenFL transformer."""
    with using_storage_options(storage_options):
        return specs.stage(spec, **options)


@takes_options_of("convert")
def write(obj: Any, url: Target, *, progress: Progress | None = None, check: bool = True, **options: Any) -> Result:
    """Write a `nir` graph, `nir` data, a document or a mapping of arrays, as `convert` would."""
    return convert(_document(obj), url, progress=progress, check=check, **options).results[0]


@takes_options_of("convert")
def convert(
    src: Place | Sequence[Place] | Document,
    dst: Target,
    *,
    progress: Progress | None = None,
    check: bool = True,
    **options: Any,
) -> Report:
    """Convert a file, a folder, a glob or a list of those. `dst` may also be a binary file open for writing.

    One file's failure does not stop the others. It is raised at the end, unless `check` is false.
    """
    (target, *sources), given, _ = read_call("convert", options, dst, *_listed(src))
    run = Run.start(given, [target, *sources], progress)
    if isinstance(target, Location):
        return _checked(convert_sources(sources, target, Driver(run)), check)
    return _checked(_convert_to_stream(sources, target, run), check)


@takes_options_of("export")
def export(
    src: Place | Sequence[Place], dst: Place, *, progress: Progress | None = None, check: bool = True, **options: Any
) -> Report:
    """Join recordings along the sample axis, into one dataset or into a folder of parts. docs/exports.md has more.

    A source may be a pattern with fields, as in "runs/{chip}/{run}.h5", and `where` filters on those and on labels,
    as in "chip=speck". The `graph` is checked against the result, and saved beside it.
    """
    from nirflow.tasks.export.run import export as export_sources

    places, given, own = read_call("export", options, dst, *_listed(src))
    target, *sources = map(locate, places)
    return _checked(export_sources(sources, target, own, Driver(Run.start(given, places, progress))), check)


@takes_options_of("validate")
def validate(src: Any, graph: Any = None, *, progress: Progress | None = None, **options: Any) -> Report:
    """Report in `findings` everything that is wrong with files, folders or an object that `write` takes.

    With a `graph`, recordings are also held against it. A document with errors fails, but nothing is raised.
    """
    sources, given, _ = read_call("validate", options | {"graph": graph}, *as_tuple(src))
    return validate_all(list(map(_source, sources)), Driver(Run.start(given, sources, progress)))


@takes_options_of("verify")
def verify(
    store: Place, against: Place | None = None, *, progress: Progress | None = None, check: bool = True, **options: Any
) -> Report:
    """Check every object of a store, or of a folder of stores, and with `against` that every source has a full copy.

    Failures are raised, unless `check` is false.
    """
    (copies,), given, _ = read_call("verify", options | {"against": against}, store)
    return _checked(verify_archive(copies, Driver(Run.start(given, [copies, given.against], progress))), check)


@takes_options_of("diff")
def diff(a: Place, b: Place, **options: Any) -> list[Difference]:
    """List how two documents differ in structure or in any bit of a value, whatever their formats."""
    sides, given, _ = read_call("diff", options, a, b)
    engine = Run.start(given, sides).engine
    first, second = (open_location(side, given.hints.shared(), given.source_bases).document for side in sides)
    refuse_unused([first, second], given.hints)
    return differences(first, second, engine, engine)


@takes_options_of("compare")
def compare(a: Any, b: Any, *, progress: Progress | None = None, **options: Any) -> "Comparison":
    """Find where the recording `b` departs from `a`. Each is a path, a URL or what `write` takes.

    A score below `fail_under` makes the result's `ok` false. docs/comparing.md has more.
    """
    from nirflow.tasks.compare.job import compare_sides, open_sides

    sources, given, own = read_call("compare", options, a, b)
    run = Run.start(given, sources, progress)
    return compare_sides(open_sides(list(map(_source, sources)), own, run), own, run)


@takes_options_of("inspect")
def inspect(url: Place, plot: Place | None = None, **options: Any) -> dict[str, Any]:
    """Summarise a document as plain JSON values.

    `plot` is a .png, .svg or .pdf file for the diagram of a graph, or the spikes and traces of one `sample`.
    """
    (location,), given, _ = read_call("inspect", options | {"plot": plot}, url)
    opened = open_location(location, given.hints, given.source_bases)
    if given.plot:
        from nirflow.tasks.plots.draw import save_picture

        save_picture(opened.document, location, given.plot, given.sample)
    return summarise(opened)


@takes_options_of("run")
def run(
    job: str | os.PathLike[str] | Mapping[str, Any],
    *,
    progress: Progress | None = None,
    check: bool = True,
    **options: Any,
) -> Report:
    """Run a job as a Prefect flow: on the configured server, on that of `nirflow serve`, or on an embedded one.

    The job is a file, or a mapping with the same keys. The `options` are all in which one run may differ from it.
    """
    from nirflow.flows.jobfile.model import Overrides
    from nirflow.flows.launch import run_job

    storage_options = options.pop("storage_options", None)
    (overrides,) = read_keywords("run", options, Options)
    return _checked(run_job(job, storage_options, Overrides(**overrides), progress or Progress()), check)


def _convert_to_stream(sources: list[Any], stream: IO[bytes], run: Run) -> Report:
    """Draft the file in full first, so that any stream will do and a failure leaves it untouched."""
    options, first = run.options, sources[0]
    if options.to:
        format = registry.named(options.to)
    else:
        kind = (first if isinstance(first, Document) else open_location(first, options.hints).document).kind
        format = registry.named({"graph": "nir", "recording": "h5"}.get(kind, "zarr.zip"))
    if options.scheduler:
        raise UsageError("a cluster's workers cannot write to an open file; give a path or URL")
    if format.is_folder or len(sources) > 1:
        raise UsageError("an open file takes one document, in a format that is a single file")
    with tempfile.TemporaryDirectory(prefix="nirflow-") as folder:
        draft = f"{folder}/draft{format.suffixes[0]}"
        report = convert_sources(sources, locate(draft), Driver(run.with_options(to=None)))
        if report.ok and not options.dry_run:
            with builtins.open(draft, "rb") as file:
                shutil.copyfileobj(file, stream)
    for result in report.results:
        result.target = None
    return report


def _checked(report: Report, check: bool) -> Report:
    if check:
        report.raise_failures()
    return report


def _listed(src: Any) -> list[Any]:
    given = [src] if is_place(src) or isinstance(src, Document) else list(src)
    if not given:
        raise UsageError("there is no source")
    return given


def _source(given: Any) -> Location | Document:
    return given if isinstance(given, Location) else _document(given)


def _document(obj: Any) -> Document:
    from nirflow.storage.interop.nir import as_document

    return as_document(obj)
