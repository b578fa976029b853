"""The inputs, made once per size and kept in the work folder."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import nir
import numpy as np

from examples import simulate

SIZES = {"small": (64, 500, 200), "medium": (512, 1000, 256), "large": (1600, 1200, 300)}


@dataclass(frozen=True)
class Inputs:
    folder: Path
    size: str
    only: str = ""
    """Of the untuned inputs, those with this in their name."""

    @functools.cached_property
    def layer(self) -> tuple[np.ndarray, np.ndarray]:
        return simulate.layer(*SIZES[self.size])

    def voltages(self) -> Path:
        return self._recording("voltages", lambda: nir.TimeGriddedData(self.layer[0], simulate.DT))

    def spikes(self) -> Path:
        return self._recording("spikes", lambda: nir.TimeGriddedData(self.layer[1], simulate.DT))

    def events(self) -> Path:
        """Four layers' worth of samples, because events are so much smaller than their grid."""

        def make() -> nir.EventData:
            parts = [simulate.as_events(simulate.layer(*SIZES[self.size], seed)[1]) for seed in range(4)]
            width = max(part.idx.shape[1] for part in parts)

            def joined(column: str, fill: float) -> np.ndarray:
                rows = [getattr(part, column) for part in parts]
                return np.concatenate(
                    [np.pad(r, ((0, 0), (0, width - r.shape[1])), constant_values=fill) for r in rows]
                )

            return nir.EventData(joined("idx", -1), joined("time", np.inf), parts[0].n_neurons, parts[0].t_max)

        return self._recording("events", make)

    def graphs(self) -> Path:
        """Two-layer recurrent networks of 17 parameter arrays, the size of the published Braille classifiers."""
        folder = self.folder / f"graphs-{self.size}"
        count = 100 if self.size == "small" else 1000
        folder.mkdir(exist_ok=True)
        for number in range(len(list(folder.iterdir())), count):
            nir.write(folder / f"net{number:04}.nir", _graph(np.random.default_rng(number)))
        return folder

    def _recording(self, name: str, make) -> Path:
        def save(path: Path) -> None:
            nir.write_data(path, nir.NIRGraphData({"lif": nir.NIRNodeData({"x": make()})}))

        return self.file(f"{name}-{self.size}.h5", save)

    def file(self, name: str, save: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            save(part := path.with_name(f"part-{name}"))
            part.rename(path)
        return path


def neurons(random: np.random.Generator, count: int) -> nir.LIF:
    return nir.LIF(*(random.uniform(0.01, 1, count) for _ in range(5)))


def _graph(random: np.random.Generator) -> nir.NIRGraph:
    def dense(rows: int, columns: int) -> nir.Linear:
        return nir.Linear(random.standard_normal((rows, columns), "f4"))

    hidden = int(random.integers(30, 60))
    nodes = {
        "input": nir.Input(np.array([12])),
        "fc1": nir.Affine(dense(hidden, 12).weight, random.standard_normal(hidden, "f4")),
        "lif1": neurons(random, hidden),
        "w_rec": dense(hidden, hidden),
        "fc2": nir.Affine(dense(7, hidden).weight, random.standard_normal(7, "f4")),
        "lif2": neurons(random, 7),
        "output": nir.Output(np.array([7])),
    }
    chain = ["input", "fc1", "lif1", "fc2", "lif2", "output"]
    return nir.NIRGraph(nodes, [*itertools.pairwise(chain), ("lif1", "w_rec"), ("w_rec", "lif1")])
