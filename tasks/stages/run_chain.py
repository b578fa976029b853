"""This module runs array stages over a document's arrays, frame by frame, and measures what they do to them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage.arrays.base import Array, Values, is_numeric
from nirflow.storage.arrays.frames import Frame, frames_of, frames_per_read, read_frames
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.model import encoded_frames
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.encoded import WORKING_BYTES, Encoded, values_of, with_values
from nirflow.storage.model.findings import Finding, merge_findings
from nirflow.storage.model.observables import Grid, Observable, PaddedEvents
from nirflow.storage.model.padding import unpad
from nirflow.storage.store import blosc
from nirflow.storage.writing import OutputArray, Probe
from nirflow.tasks.checks.values import probe_for
from nirflow.tasks.stages import chain
from nirflow.tasks.stages.base import Applied, ArrayStage, StageContext, blaming

_STRUCTURAL_FIELDS = {
    "shape",
    "input_shape",
    "input_type",
    "stride",
    "padding",
    "dilation",
    "groups",
    "kernel_size",
    "start_dim",
    "end_dim",
}


def run_chain(
    stages: Sequence[ArrayStage], document: Document, context: StageContext, applied: Sequence[Applied]
) -> Document:
    """Run encodings that follow one another, or one edit. The figures of a chain go with its last stage."""

    def change(path: Path, leaf: Array | Observable) -> Array | Observable:
        if isinstance(leaf, PaddedEvents) and leaf.value is not None and any(item.applies_to(path) for item in stages):
            leaf = unpad(leaf, context.engine)
        chosen = [i for i, item in enumerate(stages) if _takes(item, document, path, leaf)]
        if not chosen:
            return leaf
        values = values_of(leaf)
        if values is None or not values.size:
            return leaf
        observable = None if isinstance(leaf, Array) else leaf
        probe = probe_for(document, OutputArray(path, values, frames_of(values.shape), observable, "value"))
        own = [stages[i] for i in chosen]
        with blaming(" + ".join(item.name for item in own), show_path(path)):
            own[0].check_leaf(leaf)
            changed, figures, fills_zeros = _plan_array(own, values, show_path(path), probe, context)
        if fills_zeros and isinstance(leaf, Grid) and leaf.kind == "spikes":
            leaf = replace(leaf, kind="unknown")  # as spikes, every silent cell would now be one
        for i in chosen:
            applied[i][show_path(path)] = figures if i == chosen[-1] else {}
        return with_values(leaf, changed)

    if dtype := stages[0].casts_all_to:  # a format that has only this type may then round
        document = evolve(document, provenance=replace(document.provenance, cast=dtype))
    return document.mapped(change)


def _takes(item: ArrayStage, document: Document, path: Path, leaf: Array | Observable) -> bool:
    values = values_of(leaf)
    if values is None or not item.applies_to(path) or not is_numeric(values.dtype):
        return False
    if not item.lossy:
        return item.accepts_array(show_path(path), values)
    if document.kind == "graph" and path[-1] in _STRUCTURAL_FIELDS:
        return False
    is_float = values.dtype.kind == "f" or (values.dtype.isbuiltin == 2 and "float" in values.dtype.name)
    is_weight = path[-1] == "weight" and "metadata" not in path if document.kind == "graph" else values.ndim > 0
    return item.on is not None or (is_float and is_weight and (document.kind != "recording" or leaf is not values))


@dataclass(frozen=True)
class _StageInput:
    """A _StageInput is an array, with the stages that its frames pass through."""

    array: Array
    path: str
    base: Array | None
    stages: tuple[ArrayStage, ...] = ()

    def outputs(self, numbers: range) -> Iterator[tuple[Frame, Values, Any, list[Any]]]:
        """Yield each frame with its values, the last stage's output, and each stage's metadata."""
        for number, region, values in read_frames(self.array, numbers):
            frame = Frame(number, region, self.path, self.base)
            yield frame, values, *chain.forward(self.stages, values, frame)


def _plan_array(
    stages: list[ArrayStage], array: Array, path: str, probe: Probe | None, context: StageContext
) -> tuple[Array, dict[str, Any], bool]:
    """Return the new array, the figures for the report, and whether any zero has become something else."""
    engine, count = context.engine, len(frames_of(array.shape))
    step = frames_per_read(array, engine.largest_block)
    min_read_bytes = array.min_read_bytes + step * math.prod(frames_of(array.shape).block) * array.dtype.itemsize
    engine.budget.check_fits(cost := 2 * min_read_bytes + 2 * WORKING_BYTES, f"a frame of {path}")
    reads = [range(start, min(start + step, count)) for start in range(0, count, step)]
    source = _StageInput(
        array, path, next((item.needs_base.arrays.get(path) for item in stages if item.needs_base), None)
    )

    def scan(work: Callable[[Values], Any], take: Callable[[Any], object]) -> None:
        engine.each(functools.partial(_scan, source, work), reads, lambda results: list(map(take, results)), cost)

    for item in chain.Pipeline(stages).stages:
        source = replace(source, stages=(*source.stages, replace(item, statistics=item.gather(scan))))
    stored, total, kept = source.stages[0].stored, _Measurements(), dict[int, bytes]()
    reader = _encoded(source, _FrameCodes(source, 0, step, min_read_bytes, {})) if stored else None

    def take(measure: _Measurements) -> None:
        total.add(measure)
        kept.update((number, blob) for number, blob in measure.blobs.items() if context.room.take(len(blob)))

    keep = engine.cluster is None  # a cluster's workers encode again, rather than send data here
    engine.each(functools.partial(_measure, source, reader, probe if stored else None, keep), reads, take, cost)
    context.findings += merge_findings(total.findings)
    figures: dict[str, Any] = {"bytes": total.nbytes, "bytes saved": array.nbytes - total.nbytes}
    if any(item.lossy for item in source.stages):
        relative = (
            math.sqrt(total.squared_error / total.squared_values)
            if 0 < total.squared_values < math.inf
            else float(total.squared_error > 0)
        )
        figures |= {
            "max error": min(total.max_error, float(np.finfo(float).max)),
            "relative error": min(relative, 1e300),
        }
    if not stored:
        return _EditedArray(source, total.dtype), figures, total.fills_zeros
    spare = total.longest // 64 + 64 if any(item.size_may_vary for item in source.stages) else 0
    codes = _FrameCodes(source, total.longest + spare, step, min_read_bytes, kept)
    return _encoded(source, codes), figures, total.fills_zeros


def _encoded(source: _StageInput, codes: Array) -> Encoded:
    steps = []
    for item in source.stages:
        if item.registered_name != item.name:
            raise DataError(
                f"readers could not undo {item.name}; register its class, by entry point or nirflow.register"
            )
        options = {name: value for name, value in item.options().items() if name != "on"}
        steps.append(item.to_json() | {"options": options})
    encoded = Encoded(source.array.shape, source.array.dtype, codes, steps, source.path, fresh=True)
    encoded.base, encoded.original = source.base, source.array
    return encoded


def _scan(source: _StageInput, work: Callable[[Values], Any], numbers: range) -> list[Any]:
    return [work(output) for _, _, output, _ in source.outputs(numbers)]


@dataclass
class _Measurements:
    nbytes: int = 0
    longest: int = 0
    max_error: float = 0.0
    squared_error: float = 0.0
    squared_values: float = 0.0
    dtype: Any = None
    """This is the dtype of an edit's output."""
    fills_zeros: bool = False
    blobs: dict[int, bytes] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    sums: list[tuple[float, float]] = field(default_factory=list)

    def add(self, other: "_Measurements") -> None:
        self.nbytes += other.nbytes
        self.longest, self.max_error = max(self.longest, other.longest), max(self.max_error, other.max_error)
        self.dtype, self.fills_zeros = other.dtype, self.fills_zeros or other.fills_zeros
        self.findings += other.findings
        for (
            squared_error,
            squared_values,
        ) in other.sums:  # frame by frame, so that the rounding is the same in any memory
            self.squared_error, self.squared_values = (
                self.squared_error + squared_error,
                self.squared_values + squared_values,
            )


def _measure(
    source: _StageInput, reader: Encoded | None, probe: Probe | None, keep: bool, numbers: range
) -> _Measurements:
    """Measure some frames. An encoding is undone as a reader will: from its bytes, by stages made from their record."""
    measure, lossy = _Measurements(), any(item.lossy for item in source.stages)
    for frame, values, output, metadata in source.outputs(numbers):
        blob = encoded_frames.pack(output, metadata)
        measure.nbytes += len(blosc.compress(memoryview(blob), blosc.FOR_CODES, 1))
        measure.longest = max(measure.longest, len(blob))
        if probe:
            measure.findings += probe(frame.region or (), values)
        if reader is not None:
            restored = reader.decode(frame.number, blob)
            if keep:
                measure.blobs[frame.number] = blob
        else:
            measure.dtype, restored = output.dtype, source.stages[0].at(frame).backward(output, metadata[0])
        if not lossy and values.tobytes() != restored.tobytes():
            raise DataError("the stages say that they are lossless, but a reader would not get these values back")
        if lossy:
            result = np.asarray(output if reader is None else restored).reshape(values.shape)
            measure.fills_zeros |= bool(result[values == 0].any())
            max_error, squared_error, squared_values = _errors(values, restored)
            measure.max_error = max(measure.max_error, max_error)
            measure.sums.append((squared_error, squared_values))
    return measure


def _errors(values: Values, restored: Values) -> tuple[float, float, float]:
    """Return the largest error, the sum of the errors' squares, and the sum of the values' squares."""
    wide = np.complex128 if values.dtype.kind == "c" else np.float64
    original, result = values.astype(wide).reshape(-1), np.asarray(restored).astype(wide).reshape(-1)
    finite = np.isfinite(original)
    if not np.isfinite(result)[finite].all() or not np.array_equal(original[~finite], result[~finite], equal_nan=True):
        raise DataError("NaN or infinity would be lost, or would spread to other values")
    if not finite.all():
        original, result = original[finite], result[finite]
    with np.errstate(over="ignore"):
        errors = np.abs(np.subtract(result, original, out=result))
        if values.dtype.kind in "iu" and values.itemsize == 8 and np.asarray(restored).dtype == values.dtype:
            errors = (np.maximum(values, restored) - np.minimum(values, restored)).view(np.uint64).astype(float)
        return float(errors.max(initial=0)), float(np.square(errors).sum()), float(np.square(np.abs(original)).sum())


class _FrameCodes(Array):
    """Each row is one frame's blob, filled up with zeros. Blobs that planning has `kept` are not made again."""

    def __init__(self, source: _StageInput, width: int, step: int, min_read_bytes: int, kept: dict[int, bytes]) -> None:
        shape = (len(frames_of(source.array.shape)), width)
        super().__init__(shape, np.uint8, (step, max(1, width)), min_read_bytes + WORKING_BYTES)
        self.source, self.kept = source, kept

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kept": {}}

    def read_into(self, region: Region, out: Values) -> None:
        rows, columns = region
        out[...] = 0
        for start in range(rows.start - rows.start % self.block[0], rows.stop, self.block[0]):
            numbers = range(max(start, rows.start), min(start + self.block[0], rows.stop))
            if self.kept.keys() >= set(numbers):
                blobs = (self.kept[number] for number in numbers)
            else:
                blobs = (encoded_frames.pack(codes, metadata) for _, _, codes, metadata in self.source.outputs(numbers))
            for number, blob in zip(numbers, blobs):
                if len(blob) > self.shape[1]:
                    raise DataError(f"the stages on {self.source.path} gave another result than while planning")
                row = np.frombuffer(blob[columns], np.uint8)
                out[number - rows.start, : len(row)] = row


class _EditedArray(Array):
    """This array is edited as it is read. Edits work value by value, so any region will do for a frame."""

    def __init__(self, source: _StageInput, dtype: Any) -> None:
        super().__init__(source.array.shape, dtype, source.array.block, source.array.min_read_bytes + WORKING_BYTES)
        self.source = source

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.source.array.slabs(region):
            frame = Frame(0, box, self.source.path)
            out[within] = chain.forward(self.source.stages, self.source.array.read(box), frame)[0]
