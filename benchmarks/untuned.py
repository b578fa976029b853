"""Inputs of other shapes, types and layouts than those of the main rows. On each, nirflow must not be the slower."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import nir
import numpy as np

from benchmarks import peers
from benchmarks.conversions import TUNED, against
from benchmarks.data import Inputs, neurons
from benchmarks.table import Line
from examples import simulate


def _voltages(samples: int, steps: int, width: int, seed: int = 0) -> np.ndarray:
    return simulate.layer(samples, steps, width, seed)[0]


def _spikes(samples: int, steps: int, width: int) -> np.ndarray:
    return simulate.layer(samples, steps, width)[1]


def _active(samples: int, share: float) -> np.ndarray:
    return np.random.default_rng(0).random((samples, 1000, 256), "f4") < share


def _save(path: Path, *layers: np.ndarray, **layout: object) -> None:
    """By `nir.write_data`, and then with the shape and storage of each array as they were asked for."""
    names = ["lif"] if len(layers) == 1 else [f"lif{number}" for number in range(len(layers))]
    stub = nir.TimeGriddedData(np.zeros((1, 1, 1)), simulate.DT)
    nir.write_data(path, nir.NIRGraphData({name: nir.NIRNodeData({"x": stub}) for name in names}))
    with h5py.File(path, "r+") as file:
        for name, values in zip(names, layers):
            del file[place := f"nodes/{name}/observables/x/data"]
            file.create_dataset(place, data=values, **{"compression": "gzip"} | layout)


def _chain(path: Path, nodes: int) -> None:
    random = np.random.default_rng(0)
    layers = [
        neurons(random, 16) if at % 2 else nir.Linear(random.standard_normal((16, 16), "f4")) for at in range(nodes - 2)
    ]
    _graph(path, [nir.Input(np.array([16])), *layers, nir.Output(np.array([16]))])


def _weight(path: Path, rows: int) -> None:
    weight = np.random.default_rng(0).standard_normal((rows, 16_000), "f4")
    _graph(path, [nir.Input(np.array([16_000])), nir.Linear(weight), nir.Output(np.array([rows]))])


def _graph(path: Path, nodes: list[nir.NIRNode]) -> None:
    named = {f"n{number}": node for number, node in enumerate(nodes)}
    nir.write(path, nir.NIRGraph(named, list(itertools.pairwise(named)), type_check=False))


Maker = Callable[[Path, int], None]
"""Writes so many tenths of an input."""

RECORDINGS: dict[str, Maker] = {
    "one long sample": lambda path, n: _save(path, _voltages(25 * n, 1000, 256).reshape(1, -1, 256)),
    "one long sample of spikes": lambda path, n: _save(path, _spikes(100 * n, 1000, 256).reshape(1, -1, 256)),
    "100,000 tiny samples": lambda path, n: _save(path, _voltages(10_000 * n, 20, 16)),
    "100,000 neurons": lambda path, n: _save(path, _spikes(n, 200, 100_000)),
    "conv-shaped layer": lambda path, n: _save(path, _spikes(12 * n, 100, 16_384).reshape(-1, 100, 16, 32, 32)),
    "0.01% activity": lambda path, n: _save(path, _active(100 * n, 1e-4)),
    "30% activity": lambda path, n: _save(path, _active(50 * n, 0.3)),
    "float64": lambda path, n: _save(path, _voltages(12 * n, 1000, 256) * np.float64(0.07) - 0.065),
    "int16": lambda path, n: _save(path, (_voltages(50 * n, 1000, 256) * 4096).astype("i2")),
    "lzf source": lambda path, n: _save(path, _voltages(25 * n, 1000, 256), compression="lzf"),
    "lzf source of spikes": lambda path, n: _save(path, _spikes(100 * n, 1000, 256), compression="lzf"),
    "shuffled source": lambda path, n: _save(path, _voltages(25 * n, 1000, 256), shuffle=True),
    "contiguous source": lambda path, n: _save(path, _voltages(25 * n, 1000, 256), compression=None),
    "one huge chunk": lambda path, n: _save(path, _voltages(12 * n, 1000, 256), chunks=(12 * n, 1000, 256)),
    "500 observables": lambda path, n: _save(path, *(_voltages(8, 200, 64, seed) for seed in range(50 * n))),
}
GRAPHS: dict[str, Maker] = {
    "graph of 10,000 nodes": lambda path, n: _chain(path, 1000 * n),
    "1 GB weight": lambda path, n: _weight(path, 1600 * n),
}


def sources(inputs: Inputs) -> Iterator[tuple[str, Path]]:
    """At the size "small", each is a tenth of what its name says."""
    tenths = 1 if inputs.size == "small" else 10
    for name, make in (RECORDINGS | GRAPHS).items():
        if inputs.only in name:
            stem = "".join(filter(str.isalnum, name))
            path = f"{stem}-{tenths}.{'nir' if name in GRAPHS else 'h5'}"
            yield name, inputs.file(path, functools.partial(make, n=tenths))


def untuned(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    """The graphs are timed once, because their peer takes minutes."""
    for name, source in sources(inputs):
        rivals = [peers.nir_create_array] if name in GRAPHS else TUNED
        rivals = [*rivals, *TUNED] if name == "1 GB weight" else rivals
        yield from against(rivals, f"{name} → Zarr", 1, source, "out.zarr", 1 if name in GRAPHS else repeats, full)
