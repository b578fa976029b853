"""This module records from a running simulation, and recovers what an interrupted one had flushed."""

from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from nirflow import api
from nirflow.storage.errors import DataError, NirflowError, TargetError, UsageError, naming
from nirflow.storage.files.location import Location, Place
from nirflow.storage.formats import registry
from nirflow.storage.interop.nir import as_document
from nirflow.storage.live.assemble import assemble
from nirflow.storage.live.batches import BatchBuffer
from nirflow.storage.model.document import Document
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.time import Seconds
from nirflow.storage.options import spelled_errors
from nirflow.storage.store.journal import Journal
from nirflow.tasks.call import options_for, read_call, takes_options_of
from nirflow.tasks.run.options import Options
from nirflow.tasks.run.report import Report, Result
from nirflow.tasks.run.run import Run


class Recorder:
    """`record` makes this. A batch maps nodes to observables: arrays of (sample, time, neuron...), grids or events.

    Every batch has the observables, neurons and dtypes of the first. One that is refused leaves the rest as it was.
    """

    def __init__(self, journal: Journal, batches: BatchBuffer, buffer: int, options: Options) -> None:
        self._journal, self._batches, self._buffer, self._options = journal, batches, buffer, options
        self._segments, self._is_open = 0, True
        self.result: Result | None = None
        """This is set once the recording is finished."""

    @spelled_errors()
    def append(self, batch: Any, labels: Mapping[str, Any] | None = None) -> None:
        """Add further samples. `labels` are columns with a row for each of them."""
        if not isinstance(labels, Mapping | None):
            raise UsageError('labels are a mapping of columns, as in {"digit": [3, 7]}')
        self._batches.append(self._taken(batch), labels or {})
        self._flush_if_full()

    @spelled_errors()
    def extend(self, batch: Any) -> None:
        """Add further steps to the samples of the latest batch, or start the first."""
        self._batches.extend(self._taken(batch))
        self._flush_if_full()

    def flush(self) -> None:
        """When this returns, all that was added survives a crash."""
        self._check_open()
        if self._batches.held:
            with naming(self._journal.target):
                self._journal.check_ours()
            # A flush that failed may have left its segment, which this one then replaces.
            place, memory = self._journal.segment(self._segments), self._options.memory
            api.convert(self._batches.segment(), place, overwrite=True, memory=memory, workers=1)
            self._segments += 1
            self._batches.release()

    def close(self) -> Result:
        """Write the target, compare it with what was flushed, and remove the journal."""
        if self.result is None:
            self._check_open()
            try:
                self.flush()
                with naming(self._journal.target):
                    self._journal.check_ours()
                    self._batches.check_whole()
                    (self.result,) = _finish(self._journal, self._options).results
            except BaseException as error:
                self._abandon(error)
                raise
            self._is_open = False
        return self.result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        elif self._is_open:
            try:
                self.flush()
            except NirflowError as failure:
                error.add_note(f"The last batches could not be flushed: {failure}")
            self._abandon(error)

    def _abandon(self, error: BaseException) -> None:
        self._is_open = False
        with suppress(NirflowError, OSError):  # the error that led here says more
            self._journal.check_ours()
            if not self._segments:
                return self._journal.remove()
            error.add_note(f"nirflow.recover({str(self._journal.target)!r}) saves what was recorded.")
            self._journal.stop()

    def _taken(self, batch: Any) -> Document:
        self._check_open()
        return as_document(batch)

    def _check_open(self) -> None:
        if not self._is_open:
            raise UsageError("this recording has ended", self._journal.target)

    def _flush_if_full(self) -> None:
        if self._batches.nbytes >= self._buffer:
            self.flush()


@takes_options_of("record")
def record(url: Place, dt: Seconds | None = None, *, t0: Seconds = 0.0, **options: Any) -> Recorder:
    """Start a recording, for use in a `with` block. docs/python.md shows it at work.

    `dt` and `t0` are those of bare arrays. Batches go to a journal beside `url`, and the target is made from that at
    the end, through the `stages`. Until then, whatever was at `url` stays as it is.
    """
    (location,), given, _ = read_call("record", options, url)
    target, hints = location.resolved(), Hints(dt=dt, t0=t0)  # type: ignore[arg-type]
    buffer = Run.start(given, [target]).engine.largest_block // 4
    with naming(target):
        if (format := registry.by_suffix(target.name)) is None or format.name == "npy":
            raise UsageError("its suffix names no format that holds a recording; use .zarr, for example")
        registry.check_holds(format, "recording")
        if format.recover_interrupted(target, given.overwrite) and format.occupies(target):
            format.check_replaceable(target)
            if not given.overwrite:
                raise TargetError("this already holds something; --overwrite replaces it")
        return Recorder(Journal.begin(target, given.overwrite), BatchBuffer(hints.dt, hints.t0 or 0.0), buffer, given)


@takes_options_of("recover")
def recover(url: Place, **options: Any) -> Report:
    """Make the target of an interrupted recording from all that it had flushed.

    A last batch with fewer steps than the others becomes a recording of its own: `run.partial.zarr` beside `run.zarr`.
    `force` says that the recording has ended, where that cannot be seen from this machine.
    """
    (location,), given, _ = read_call("recover", options, url)
    target = location.resolved()
    with naming(target):
        if (journal := Journal.at(target)) is None:
            raise DataError("there is no unfinished recording for this target")
        if not given.force and (running := journal.is_running()) is not False:
            state = "is still running" if running else "was started on another machine, and may still be running"
            raise TargetError(f"the recording {state}; if it has ended, --force recovers it")
        return _finish(journal, given)


def _finish(journal: Journal, options: Options) -> Report:
    documents = assemble(journal)
    places = (journal.target, _partial(journal.target))
    keywords = {found.name: getattr(options, found.name) for found in options_for("record")}
    reports = [api.convert(document, place, verify=True, **keywords) for document, place in zip(documents, places)]
    journal.remove()
    if not reports:
        raise DataError("nothing was recorded, or nothing of it flushed, so there is no result")
    return Report([report.results[0] for report in reports], sum(report.seconds for report in reports))


def _partial(target: Location) -> Location:
    stem = registry.split_suffix(target.name)[0]
    return target.parent / f"{stem}.partial{target.name.removeprefix(stem)}"
