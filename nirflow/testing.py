"""A plug-in's tests can call these checks. The built-in stages and formats pass them too."""

import copy
import json
import pickle
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import nirflow
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.formats import registry
from nirflow.tasks.stages import specs
from nirflow.tasks.stages.base import ArrayStage


def check_stage(spec: Any, arrays: Iterable[Values] | None = None) -> None:
    """Raise AssertionError unless a stage keeps the contract. `arrays` replace the awkward ones tried by default."""
    stage = specs.stage(spec)
    _require(json.loads(json.dumps(stage.options())) == stage.options(), "its options are not plain JSON")
    _require(isinstance(stage.lossy, bool), "it does not say whether it is lossy")
    if isinstance(stage, ArrayStage):
        for values in _awkward(stage.lossy) if arrays is None else arrays:
            _check_array(nirflow.Pipeline(stage), values)
    for document in _documents().values():
        with tempfile.TemporaryDirectory() as folder:
            runs: list[dict[str, Any]] = [{"memory": "256MiB", "workers": 1}, {"memory": "1GiB", "workers": 3}]
            results = [
                nirflow.write(document, f"{folder}/{i}.zarr", stages=[stage], verify=True, **run)
                for i, run in enumerate(runs)
            ]
            same = not nirflow.diff(f"{folder}/0.zarr", f"{folder}/1.zarr", base=getattr(stage, "base", None))
            _require(same and results[0].stages == results[1].stages, "its result depends on memory or workers")


def check_format(name: str, documents: Iterable[Any] | None = None) -> None:
    """Raise AssertionError unless an installed format keeps the contract, on `documents` or on ours of its kinds."""
    format = registry.named(name)
    for document in (
        [item for kind, item in _documents().items() if kind in format.kinds] if documents is None else documents
    ):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"first{format.suffixes[0]}")
            result = nirflow.write(document, path, verify=True, check=False)
            _require(result.outcome == "converted", f"what it writes does not come back: {result.reason}")
            _require(nirflow.write(document, path).outcome == "unchanged", "it does not know its own result")
            copied = pickle.loads(pickle.dumps(nirflow.open(path)))
            _require(nirflow.write(copied, path).outcome == "unchanged", "its arrays do not survive pickling")
            for array in copied.arrays():
                _check_regions(array)
            renamed = path.rename(Path(folder, "nameless"))
            _require(nirflow.inspect(renamed)["format"] == format.name, "it does not know its files by their content")
            if renamed.is_file():
                renamed.write_bytes(renamed.read_bytes()[: renamed.stat().st_size // 2])
                (failed,) = nirflow.convert(renamed, Path(folder, "t.zarr"), check=False).results
                _require(
                    isinstance(failed.error, nirflow.DataError), f"a truncated file gives {failed.reason or 'no error'}"
                )


def _check_array(pipeline: Any, values: Values) -> None:
    what, given = f"for {values.dtype} of the shape {values.shape}", values.copy()
    try:
        data, metadata = pipeline.forward(given)
    except nirflow.DataError as error:
        _require(pipeline.lossy and not np.isfinite(values).all(), f"{what}, {error}")
        return
    _require(given.tobytes() == values.tobytes(), f"{what}, forward changes its input")
    before = copy.deepcopy((data, metadata))
    first = np.array(pipeline.backward(data, metadata))
    _require(repr(before) == repr((data, metadata)), f"{what}, backward changes its arguments")
    _require(first.shape == values.shape, f"{what}, backward gives the shape {first.shape}")
    for again in (pipeline.backward(data, metadata), pipeline.backward(*pipeline.forward(values))):
        _require(np.array_equal(first, again, equal_nan=True), f"{what}, the result is not the same twice")
    _require(np.array_equal(np.isfinite(first), np.isfinite(values)), f"{what}, NaN or infinity is lost or spreads")


def _check_regions(array: Array) -> None:
    region = tuple(slice(size // 3, size - size // 4) for size in array.shape)
    same = array.is_text or array.read(region).tobytes() == np.asarray(array.read()[region]).tobytes()
    _require(same, "reading a region gives other values than reading it all")


def _awkward(lossy: bool) -> list[Values]:
    noise = np.random.default_rng(0).standard_normal(3000)
    arrays = [noise.astype("f4"), noise.reshape(30, 100).T, noise[:100].astype("f2"), np.array(1.5, "f4")]
    arrays += [np.zeros((0, 3), "f4"), np.zeros(70, "f4"), np.full(70, 3.0), np.array([1, np.nan, -np.inf, 2], "f4")]
    return arrays if lossy else [*arrays, np.array([2**24 + 1, -(2**63)]), np.array([True, False]), noise.astype(">c8")]


def _documents() -> dict[str, Any]:
    import nir

    random = np.random.default_rng(0)
    weight, voltages = random.standard_normal((40, 30), "f4"), random.standard_normal((5, 900, 200), "f4")
    inner = nir.NIRGraph.from_list(nir.Affine(weight, weight[:, 0]), nir.LI(*np.ones((3, 40))))
    spikes = nirflow.Grid(voltages > 2, 1e-3)  # type: ignore[arg-type]
    idx, time = np.array([[3, 1, -1]] * 5), np.array([[0.1, 0.25, np.inf]] * 5)
    events = nirflow.PaddedEvents(idx=idx, time=time, value=idx / 3 * (idx >= 0), n_neurons=200, t_max=0.9)  # type: ignore[arg-type]
    recording = {"lif": {"v": nirflow.Grid(voltages, 1e-3), "spikes": spikes, "inputs": events}}  # type: ignore[arg-type]
    return {
        "graph": nir.NIRGraph.from_list(inner, type_check=False),
        "recording": recording,
        "tensors": {"w": weight, "n": np.arange(5)},
    }


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)
