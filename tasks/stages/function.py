"""This module holds the stage `function`, which calls a user's function or a Keras 3 layer on batches of a grid."""

import math
import pathlib
import pkgutil
import sys
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from attrs import evolve

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Values, is_numeric
from nirflow.storage.arrays.regions import Region, Shape
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Grid
from nirflow.storage.model.time import Seconds, Steps, seconds, seconds_for
from nirflow.storage.views.resample_spikes import own_steps
from nirflow.tasks.stages.base import INTERNAL, Applied, LeafStage, StageContext, calling_user_code
from nirflow.tasks.stages.fingerprint import fingerprint, is_keras

_BATCH_BYTES = 2 * MIB


@dataclass(frozen=True, kw_only=True)
class Function(LeafStage):
    """Calls a function or a Keras layer on batches of a grid. `call` may be text: file.py:name or module:name.

    It gets (batch, time, neuron...), or with `stepwise` (steps, neuron...); with `times` also the time of
    each step; and with `data=False` only those, to give (time, neuron...). `shape_in` and `shape_out` are
    those of one step. `dt` is the output's, if it has another number of steps. `into` names a new observable.
    """

    name = "function"
    lossy = True
    call: Any
    times: bool = False
    data: bool = True
    stepwise: bool = False
    shape_in: Any = None
    shape_out: Any = None
    dtype: str | None = None
    dt: Seconds | None = None
    into: str | None = None
    folder: str = field(default="", metadata=INTERNAL)

    def __post_init__(self) -> None:
        try:
            sizes = {name: _parse_shape(getattr(self, name)) for name in ("shape_in", "shape_out")}
            settled: dict[str, Any] = sizes | {"dtype": self.dtype and np.dtype(self.dtype).name}
        except (TypeError, ValueError) as error:
            raise UsageError(f"function takes shapes such as 2x8x8 and a dtype such as float32: {error}") from None
        settled["dt"] = None if self.dt is None else Steps(seconds_for("dt", self.dt)).dt
        settled["call"] = _load_callable(self.call, self.folder) if isinstance(self.call, str) else self.call
        if not callable(settled["call"]):
            raise UsageError(f"function needs something to call, found {type(settled['call']).__name__}")
        if self.dt and self.stepwise:
            raise UsageError("a function that works step by step cannot change dt")
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_record(cls, options: dict[str, Any]) -> Self:
        cause = f"this was made by the function {options.get('call')}, which a store cannot have us run"
        raise DataError(f"{cause}; repeat the conversion with --verify, which compares and writes nothing")

    def options(self) -> dict[str, Any]:
        if "_code" not in vars(self):  # once, before the first call can change any state
            vars(self)["_code"] = fingerprint(self.call)
        name = getattr(self.call, "__qualname__", type(self.call).__name__)
        listed = {key: list(value) if isinstance(value, tuple) else value for key, value in super().options().items()}
        return listed | {"call": name, "code": vars(self)["_code"]}

    @property
    def keeps_source(self) -> bool:
        return bool(self.into)

    def takes(self, leaf: Any) -> bool:
        return isinstance(leaf, Grid)

    def run(self, document: Document, context: StageContext, applied: Applied) -> Document:
        changed = super().run(document, context, applied)
        return evolve(document, tree=self._add_outputs(document.tree, changed.tree, ())) if self.into else changed

    def apply(self, leaf: Grid, path: Path, context: StageContext, figures: dict[str, Any]) -> Grid:
        if self.data and self.shape_in and math.prod(self.shape_in) != leaf.n_neurons:
            raise DataError(f"shape_in is {self.shape_in}, but a step has the shape {leaf.neuron_shape}")
        caller = _BatchCaller(self, leaf, show_path(path))
        cost = 4 * caller.input_bytes + 2 * leaf.data.min_read_bytes
        context.engine.budget.check_fits(cost, f"a whole sample of {show_path(path)} for a function")
        output = _FunctionOutput(caller, *caller.predict_output(), context.engine.largest_block)
        figures.update(shape=list(output.shape), dtype=output.dtype.name)
        # The name of the input says nothing of what a function makes of it.
        kind = kind_by_name(self.into) if self.into else "unknown"
        return Grid(output, seconds(self.dt) if self.dt else leaf.dt, leaf.t0, kind)

    def _add_outputs(self, old: dict[Any, Any], new: dict[Any, Any], path: Path) -> dict[Any, Any]:
        joined = type(old)(old)
        for name, item in old.items():
            if isinstance(item, dict):
                joined[name] = self._add_outputs(item, new[name], (*path, name))
            elif isinstance(item, Grid) and new[name] is not item:
                if self.into in joined:
                    raise DataError(f"{show_path((*path, self.into))} would be made twice; aim the function with on=")
                joined[self.into] = new[name]
        return joined


class _BatchCaller:
    """A _BatchCaller calls the function. Batches follow from the grid's shape, so they are the same in any memory."""

    def __init__(self, stage: Function, grid: Grid, path: str) -> None:
        self.stage, self.grid, self.path = stage, grid, path
        step = max(1, grid.n_neurons * grid.data.dtype.itemsize)
        steps = max(1, min(grid.n_steps, _BATCH_BYTES // step) if stage.stepwise else grid.n_steps)
        self.batch = (max(1, min(grid.n_samples, _BATCH_BYTES // (steps * step))), steps)
        self.input_bytes = math.prod(self.batch) * step
        self.neurons = stage.shape_in or grid.neuron_shape

    def predict_output(self) -> tuple[Shape, np.dtype[Any]]:
        """Return the shape of one sample's output and its dtype: as declared, as Keras infers, or by one trial call."""
        stage, grid = self.stage, self.grid
        if stage.shape_out and stage.dtype and not stage.dt:
            return (grid.n_steps, *stage.shape_out), np.dtype(stage.dtype)
        box = tuple(slice(0, min(size, whole)) for size, whole in zip(self.batch, grid.data.shape))
        lead = self.leading_shape(box)
        if is_keras(stage.call) and stage.data and not stage.times:
            tensor = sys.modules["keras"].KerasTensor((*lead, *self.neurons), "float32")
            with calling_user_code("the function"):
                spec = stage.call.compute_output_spec(tensor)
            shape, dtype = getattr(spec, "shape", None), getattr(spec, "dtype", None)
            if shape is None:
                raise DataError(f"the layer gives a {type(spec).__name__}; expected one array")
        else:
            trial = self.call(box, grid.data.read((*box, *regions.whole(grid.neuron_shape))) if stage.data else None)
            shape, dtype = trial.shape, trial.dtype
        steps = shape[len(lead) - 1] if stage.dt and len(shape) >= len(lead) else lead[-1]
        rest = stage.shape_out or tuple(shape[len(lead) :]) or ("neuron",)
        _check_output(tuple(shape), np.dtype(dtype), (*lead[:-1], steps, *rest), np.dtype(stage.dtype or dtype))
        return (steps if stage.dt else grid.n_steps, *rest), np.dtype(dtype)

    def leading_shape(self, box: Region) -> Shape:
        samples, steps = regions.extent(box)
        if not self.stage.data:
            return (steps,)
        return (samples * steps,) if self.stage.stepwise else (samples, steps)

    def call(self, box: Region, values: Values | None) -> Values:
        stage, times = self.stage, own_steps(self.grid).start(np.arange(box[1].start, box[1].stop))
        arguments = [times]
        if values is not None:
            data = values.reshape(*self.leading_shape(box), *self.neurons)
            data = data.astype(np.float32) if is_keras(stage.call) else data.copy()
            arguments = [data]
            if stage.times:
                arguments.append(np.tile(times, len(values)) if stage.stepwise else times)
        with calling_user_code("the function"):
            result = stage.call(*arguments)
        if is_keras(stage.call) and hasattr(result, "shape"):
            result = sys.modules["keras"].ops.convert_to_numpy(result)
        output = np.asarray(result) if hasattr(result, "__array__") else None
        if output is None or not is_numeric(output.dtype):
            raise DataError(f"the function gave a {type(result).__name__}; expected an array of numbers")
        return output


def _check_output(shape: Shape, dtype: np.dtype[Any], expected: tuple[Any, ...], expected_dtype: np.dtype[Any]) -> None:
    if shape != expected:
        raise DataError(f"the function gave the shape {shape}; expected {expected}")
    if dtype != expected_dtype:
        raise DataError(f"the function gave the dtype {dtype}; expected {expected_dtype}")


class _FunctionOutput(Array):
    def __init__(self, caller: _BatchCaller, sample: Shape, dtype: np.dtype[Any], largest: int) -> None:
        source, (samples, steps) = caller.grid.data, caller.batch
        self.caller, self.unit = caller, (samples, steps if caller.stage.stepwise else max(1, sample[0]))
        output_bytes = math.prod((*self.unit, *sample[1:])) * dtype.itemsize
        # Batches are read several at a time, so that a source chunk is not decoded for each.
        batches = max(1, min(-(-source.block[0] // samples), largest // 2 // max(caller.input_bytes, output_bytes)))
        self.samples_per_read = samples * batches
        block = (self.samples_per_read, self.unit[1], *(max(1, size) for size in sample[1:]))
        held = source.min_read_bytes + (caller.input_bytes + output_bytes) * (1 + batches) // 2
        super().__init__((source.shape[0], *sample), dtype, block, max(held, math.prod(block) * dtype.itemsize))

    def read_into(self, region: Region, out: Values) -> None:
        caller, source = self.caller, self.caller.grid.data
        held, values = None, None
        cells = regions.cells(region[:2], self.unit)
        by_read = sorted(cells, key=lambda cell: (cell[0][0] * self.unit[0] // self.samples_per_read, cell[0][1]))
        last_sample = min(-(-region[0].stop // self.unit[0]) * self.unit[0], source.shape[0])
        for index, in_batch, within in by_read:
            spans = zip(index, caller.batch, source.shape)
            box = tuple(slice(i * size, min((i + 1) * size, whole)) for i, size, whole in spans)
            is_held = held is not None and held[1] == box[1] and held[0].start <= box[0].start < held[0].stop
            if caller.stage.data and not is_held:
                stop = min(box[0].start + self.samples_per_read, last_sample)
                held = (slice(box[0].start, stop), box[1])
                values = source.read((*held, *regions.whole(source.shape[2:])))
            samples, steps = regions.extent(box)
            lead = (*caller.leading_shape(box)[:-1], self.shape[1]) if caller.stage.dt else caller.leading_shape(box)
            try:
                batch = None if values is None or held is None else values[box[0].start - held[0].start :][:samples]
                output = caller.call(box, batch)
                _check_output(output.shape, output.dtype, (*lead, *self.shape[2:]), self.dtype)
            except DataError as error:
                where = f"function on {caller.path}, samples {box[0].start}:{box[0].stop}"
                raise DataError(f"{where}: {error.cause}") from error.__cause__
            shape = (samples, self.shape[1] if caller.stage.dt else steps, *self.shape[2:])
            output = output.reshape(shape) if caller.stage.data else np.broadcast_to(output, shape)
            out[within] = output[(*in_batch, *region[2:])]


def _parse_shape(given: Any) -> Shape | None:
    sizes = given.lower().split("x") if isinstance(given, str) else np.atleast_1d(given).tolist()
    return None if given is None else tuple(int(size) for size in sizes)


def _load_callable(text: str, folder: str) -> Any:
    place, _, name = text.rpartition(":")
    try:
        if place.endswith(".py"):
            return _namespace(str(pathlib.Path(folder, place)))[name]
        return pkgutil.resolve_name(text)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"function cannot load {text!r}, as file.py:name or module:name: {cause}") from error


def _namespace(path: str) -> dict[str, Any]:
    """Run a file. It becomes no module that could be imported, so Dask sends its functions to workers whole."""
    namespace: dict[str, Any] = {"__name__": f"<{pathlib.Path(path).stem}>", "__file__": path}
    exec(compile(pathlib.Path(path).read_bytes(), path, "exec"), namespace)
    return namespace
