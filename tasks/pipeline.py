"""Takes sources through the five steps, in batches. `convert` and the Prefect flow both run exactly this."""

import time
from collections.abc import Callable, Iterator, Sequence

from nirflow.storage.document import Document
from nirflow.storage.errors import UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.tasks.conversion import Batch, Progress, Run
from nirflow.tasks.engine import Engine
from nirflow.tasks.ingest import gather, ingest
from nirflow.tasks.ledger import Ledger
from nirflow.tasks.report import Report
from nirflow.tasks.settings import SOURCE, Settings
from nirflow.tasks.transform import transform
from nirflow.tasks.validate import validate
from nirflow.tasks.verify import verify
from nirflow.tasks.write import write

Step = Callable[[Batch, Run], None]
STEPS: tuple[Step, ...] = (ingest, validate, transform, write, verify)

_BATCH = 300


def convert(
    sources: Sequence[Location | Document],
    target: Location,
    settings: Settings,
    engine: Engine,
    progress: Progress,
    steps: Sequence[Step] = STEPS,
) -> Report:
    """A failure of one source is in its result. Only a wrong call raises."""
    started = time.perf_counter()
    conversions, many = gather(sources, target)
    with naming(target):
        run = _start(target, many, not isinstance(sources[0], Document), settings, engine, progress)
    progress.expect(len(conversions), sum(conversion.result.source_bytes for conversion in conversions))
    results = []
    conversions.reverse()
    for batch in _batches(conversions, engine.largest_block // 3):
        for step in steps:
            step(batch, run)
        for conversion in batch:
            progress.advance(conversion.result.source_bytes - conversion.reported)
            progress.finish(conversion.result)
            results.append(conversion.result)
    return Report(results, time.perf_counter() - started)


def _start(target: Location, many: bool, named: bool, settings: Settings, engine: Engine, progress: Progress) -> Run:
    """Decide whether `target` is one document or a folder of them, and the format."""
    if target.volume.is_http:
        raise UsageError("HTTP can be a source, but not a target")
    by_suffix = base.by_suffix(target.name)
    chosen = base.named(settings.to) if settings.to not in (None, SOURCE) else None
    suffixes = ", ".join(format.suffixes[0] for format in base.installed().values())
    if by_suffix and many:
        raise UsageError("this names one document, but the source is a folder or a pattern; give a folder")
    if by_suffix and chosen and chosen is not by_suffix:
        raise UsageError(f"this name asks for the format {by_suffix.name}, but `to` says {chosen.name}")
    stat = None if by_suffix else target.stat()
    is_folder = named and not by_suffix and (many or (stat.is_folder if stat else "." not in target.name))
    if is_folder and stat and not stat.is_folder:
        raise UsageError("this is a file, but the source is a folder or a pattern; give a folder")
    if not (by_suffix or is_folder or settings.to):
        raise UsageError(f"the suffix names no format; use one of {suffixes}, or say which with `to`")
    format = by_suffix or (None if settings.to == SOURCE else chosen or base.named("zarr"))
    if format:
        settings.check_fits(format)
    return Run(settings, engine, target, format, Ledger(target) if is_folder else None, progress)


def _batches(waiting: Batch, limit: int) -> Iterator[Batch]:
    """Small files together and large ones alone. Empties `waiting` from its end, so that documents are freed."""
    while waiting:
        batch = [waiting.pop()]
        held = batch[0].result.source_bytes
        while waiting and len(batch) < _BATCH and (held := held + waiting[-1].result.source_bytes) <= limit:
            batch.append(waiting.pop())
        yield batch
