"""The functions that users call. docs/python.md shows them at work."""

import builtins
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any, TypeGuard

from nirflow.storage.errors import UsageError
from nirflow.storage.files.location import Location, Place, locate
from nirflow.storage.formats import base as formats
from nirflow.storage.formats.parts.format import open_dataset
from nirflow.storage.model.document import Document
from nirflow.storage.model.encoded import Base
from nirflow.storage.model.hints import Hints
from nirflow.storage.views.apply_hints import described, refuse_unused
from nirflow.tasks import pipeline
from nirflow.tasks.checks.diff import Difference, differences
from nirflow.tasks.checks.graph import Outline, outline_of
from nirflow.tasks.execution.engine import MEMORY, Engine
from nirflow.tasks.inspect import summarise
from nirflow.tasks.run.options import Settings
from nirflow.tasks.run.report import Report, Result
from nirflow.tasks.run.work_item import Progress
from nirflow.tasks.stages import specs
from nirflow.tasks.stages.base import Stage
from nirflow.tasks.stages.delta import as_base
from nirflow.tasks.steps.validate import validate_all
from nirflow.tasks.verify_archive import verify_archive

if TYPE_CHECKING:
    from nirflow.tasks.compare.results import Comparison

Target = Place | IO[bytes]


def open(url: Place, base: Any = None, **hints: Any) -> Document:
    """The document at a path or URL, in any format, or an export's parts as one. Large arrays are read on demand.

    `base` is what a store made by the stage `delta` was taken against. `hints`, here and in the other functions, are
    what a file does not say about itself: dt, axes, time_unit, columns, t0, t_max, neurons, sensor, spikes and signal.
    """
    document = open_dataset(locate(url), _bases(base), Hints.parse(hints))
    for message in document.unused.values():
        warnings.warn(message, stacklevel=2)
    return document


def stage(spec: Any, **options: Any) -> Stage:
    """A stage from its name or specification, a function, a Keras layer or an OpenFL transformer."""
    return specs.stage(spec, **options)


def write(obj: Any, url: Target, **options: Any) -> Result:
    """Write a `nir` graph, `nir` data, a document or a mapping of arrays. Takes the options of `convert`."""
    return convert(_document(obj), url, **options).results[0]


def convert(
    src: Place | Sequence[Place] | Document,
    dst: Target,
    *,
    exclude: str | Sequence[str] = (),
    to: str | None = None,
    stages: Sequence[Any] = (),
    base: Any = None,
    graph: Place | None = None,
    compression: str | None = None,
    strict: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    memory: str | int = MEMORY,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    check: bool = True,
    **hints: Any,
) -> Report:
    """Convert a file, a folder, a glob or a list of those. `dst` may also be a binary file open for writing.

    One file's failure does not stop the others. It is raised at the end, unless `check` is false.
    """
    sources = [item if isinstance(item, Document) else locate(item) for item in _listed(src)]
    places = [item for item in sources if isinstance(item, Location)]

    def into(target: Location, to: str | None) -> Report:
        parsed = _stages(stages)
        settings = Settings(
            to,
            parsed,
            compression,
            strict,
            overwrite,
            verify,
            dry_run,
            _base(base),
            graph=_outline(graph),
            hints=Hints.parse(hints),
            exclude=_patterns(exclude),
        )
        engine = _engine(memory, workers, target, *places, scheduler=scheduler)
        return pipeline.convert(sources, target, settings, engine, progress or Progress())

    if isinstance(dst, str | os.PathLike | Location):
        report = into(locate(dst), to)
    else:
        format = formats.named(to) if to else _usual_format(sources[0])
        if scheduler:
            raise UsageError("a cluster's workers cannot write to an open file; give a path or URL")
        if format.name == "zarr" or len(sources) > 1:
            raise UsageError("an open file takes one document, in a format that is a single file")
        # Drafted in full first, so that any stream will do and a failure leaves it untouched.
        with tempfile.TemporaryDirectory(prefix="nirflow-") as folder:
            report = into(locate(draft := f"{folder}/draft{format.suffixes[0]}"), None)
            if report.ok and not dry_run:
                with builtins.open(draft, "rb") as file:
                    shutil.copyfileobj(file, dst)
        for result in report.results:
            result.target = None
    if check:
        report.raise_failures()
    return report


def export(
    src: Place | Sequence[Place],
    dst: Place,
    *,
    exclude: str | Sequence[str] = (),
    nodes: Any = None,
    observables: Any = None,
    samples: Any = None,
    time: Any = None,
    where: str | Sequence[str] = (),
    part_size: str | int | None = None,
    part_samples: int | None = None,
    to: str | None = None,
    stages: Sequence[Any] = (),
    base: Any = None,
    graph: Place | None = None,
    compression: str | None = None,
    strict: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    memory: str | int = MEMORY,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    check: bool = True,
    **hints: Any,
) -> Report:
    """Join recordings along the sample axis, into one dataset or into a folder of parts. docs/exports.md has more.

    A source may be a pattern with fields, as in "runs/{chip}/{run}.h5", and `where` filters on those and on labels,
    as in "chip=speck". The `graph` is checked against the result, and saved beside it.
    """
    from nirflow.tasks.export import run as exports

    sources, target = [locate(item) for item in _listed(src)], locate(dst)
    choice = exports.Choice.parse(
        where, part_size, part_samples, nodes=nodes, observables=observables, samples=samples, time=time
    )
    settings = Settings(
        to,
        _stages(stages),
        compression,
        strict,
        overwrite,
        verify,
        dry_run,
        _base(base),
        _outline(graph),
        Hints.parse(hints),
        exclude=_patterns(exclude),
    )
    engine = _engine(memory, workers, target, *sources, scheduler=scheduler)
    carried = None if graph is None else locate(graph)
    report = exports.export(sources, target, choice, carried, settings, engine, progress or Progress())
    if check:
        report.raise_failures()
    return report


def validate(
    src: Place | Sequence[Place] | Any,
    graph: Place | Any = None,
    *,
    base: Any = None,
    memory: str | int = MEMORY,
    workers: int | None = None,
    progress: Progress | None = None,
    **hints: Any,
) -> Report:
    """Everything that is wrong with files, folders or an object that `write` takes, in `findings`.

    With a `graph`, recordings are also held against it. A document with errors fails, but nothing is raised.
    """
    given = list(src) if isinstance(src, list | tuple) else [src]
    sources = [locate(item) if _is_place(item) else _document(item) for item in given]
    engine = _engine(memory, workers, *(item for item in sources if isinstance(item, Location)))
    return validate_all(sources, _outline(graph), _base(base), Hints.parse(hints), engine, progress or Progress())


def verify(
    store: Place,
    against: Place | None = None,
    *,
    allow_partial: bool = False,
    exclude: str | Sequence[str] = (),
    base: Any = None,
    memory: str | int = MEMORY,
    workers: int | None = None,
    progress: Progress | None = None,
    check: bool = True,
    **hints: Any,
) -> Report:
    """Check every object of a store, or of a folder of stores, and with `against` that every source has a full copy.

    `allow_partial` accepts copies that are right but do not give their sources back, and `exclude` has patterns for
    files to leave out. Failures are raised, unless `check` is false.
    """
    stores, sources = locate(store), None if against is None else locate(against)
    settings = Settings(base=_base(base), hints=Hints.parse(hints), exclude=_patterns(exclude))
    engine = _engine(memory, workers, stores, sources or stores)
    report = verify_archive(stores, sources, allow_partial, settings, engine, progress or Progress())
    if check:
        report.raise_failures()
    return report


def diff(
    a: Place, b: Place, *, base: Any = None, memory: str | int = MEMORY, workers: int | None = None, **hints: Any
) -> list[Difference]:
    """How two documents differ in structure or in any bit of a value, whatever their formats."""
    engine, bases = _engine(memory, workers, locate(a), locate(b)), _bases(base)
    documents = [open_dataset(locate(side), bases, Hints.parse(hints).shared()) for side in (a, b)]
    refuse_unused(documents, Hints.parse(hints))
    return differences(documents[0], documents[1], engine, engine)


def compare(
    a: Place | Any,
    b: Place | Any,
    *,
    tolerance: int = 0,
    lag: int | str = 0,
    step: float | str | None = None,
    graph: Place | Any = None,
    pairs: Sequence[str] = (),
    fail_under: float | None = None,
    html: Place | None = None,
    b_hints: dict[str, Any] | None = None,
    base: Any = None,
    memory: str | int = MEMORY,
    workers: int | None = None,
    progress: Progress | None = None,
    **hints: Any,
) -> "Comparison":
    """Where the recording `b` departs from `a`. Each is a path, a URL or what `write` takes. See docs/comparing.md.

    `b_hints` are those of `hints` that differ for `b`. A score below `fail_under` makes the result's `ok` false.
    """
    from nirflow.tasks.compare import page, run

    terms = run.Terms.parse(tolerance, lag, step, fail_under, pairs=pairs)
    if html is not None:
        page.check_place(locate(html))
    both, only_b = Hints.parse(hints), Hints.parse(b_hints or {})
    first = _named(a, "A", base, both.shared())
    second = _named(b, "B", base, Hints(**both.given() | only_b.given()).shared())
    refuse_unused([first[1], second[1]], both)
    refuse_unused([second[1]], only_b)
    engine = _engine(memory, workers, *(locate(item) for item in (a, b) if _is_place(item)))
    ordering = None if graph is None else _named(graph, "", None, Hints())[1]
    found = run.compare(first, second, terms, ordering, both.dt, engine, progress or Progress())
    if html is not None:
        from nirflow.tasks.compare.overlays import overlays

        page.save(found, overlays(found, first[1], second[1]), locate(html))
    return found


def inspect(
    url: Place, plot: Place | None = None, *, sample: int = 0, base: Any = None, **hints: Any
) -> dict[str, Any]:
    """A summary of a document, as plain JSON values.

    `plot` is a .png, .svg or .pdf file for the diagram of a graph, or the spikes and traces of one `sample`.
    """
    if plot is not None:
        from nirflow.tasks.plots.draw import save

        save(open(url, base, **hints), locate(url), locate(plot), sample)
    return summarise(locate(url), Hints.parse(hints))


def run(
    job: str | os.PathLike[str],
    *,
    only: str | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    retry_failed: bool = False,
    progress: Progress | None = None,
    check: bool = True,
    **others: Any,
) -> Report:
    """Run a job file as a Prefect flow: on the configured server, on that of `nirflow serve`, or on an embedded one.

    `only` is a pattern for the names of the files to take.
    """
    if others:
        known = "only, dry_run, workers and retry_failed; all else belongs in the job file"
        raise UsageError(f"a run has no option {next(iter(others))!r}; it takes {known}")
    from nirflow.flows.jobfile.model import Overrides
    from nirflow.flows.launch import run_job

    report = run_job(os.path.abspath(job), Overrides(only, dry_run, workers, retry_failed), progress or Progress())
    if check:
        report.raise_failures()
    return report


def _is_place(given: Any) -> TypeGuard[Place]:
    return isinstance(given, str | os.PathLike | Location)


def _named(given: Any, otherwise: str, base: Any, hints: Hints) -> tuple[str, Document]:
    if _is_place(given):
        return str(locate(given)), open_dataset(locate(given), _bases(base), hints)
    return otherwise, described(_document(given), hints)


def _listed(src: Any) -> list[Any]:
    given = [src] if isinstance(src, str | os.PathLike | Location | Document) else list(src)
    if not given:
        raise UsageError("there is no source")
    return given


def _patterns(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _stages(given: Any) -> tuple[Stage, ...]:
    return tuple(map(specs.stage, given if isinstance(given, list | tuple) else [given]))


def _document(obj: Any) -> Document:
    from nirflow.storage.interop.nir import as_document

    return as_document(obj)


def _base(given: Any) -> Base | None:
    return None if given is None else as_base(given)


def _bases(given: Any) -> list[Base]:
    return [] if given is None else [as_base(given)]


def _outline(graph: Place | Any) -> Outline | None:
    return None if graph is None else outline_of(_named(graph, "", None, Hints())[1])


def _engine(memory: str | int, workers: int | None, *places: Location, scheduler: str | None = None) -> Engine:
    return Engine(memory, workers, any(place.volume.remote for place in places), scheduler=scheduler)


def _usual_format(source: Location | Document) -> formats.Format:
    kind = (source if isinstance(source, Document) else open(source)).kind
    return formats.named({"graph": "nir", "recording": "h5"}.get(kind, "zarr.zip"))
