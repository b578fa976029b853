"""Simulates leaky integrate-and-fire neurons, and saves them with the `nir` package as a lab would.

python examples/simulate.py FOLDER  writes a graph, its recording and a job file that archives both.
"""

import sys
from pathlib import Path

import nir
import numpy as np

DT = 1e-3
TAU = 0.02

JOB = """\
name: demo
source: incoming
target: archive
"""


def weights(neurons: int, inputs: int = 16, seed: int = 0) -> np.ndarray:
    """From a constant input of 1 on every channel, they drive neurons to about 2% activity."""
    drive = np.random.default_rng(seed).uniform(0.6, 1.4, (neurons, 1))
    return (drive * np.random.default_rng(seed + 1).dirichlet(np.ones(inputs), neurons)).astype("f4")


def network(neurons: int = 64, seed: int = 0) -> nir.NIRGraph:
    ones = np.ones(neurons, "f4")
    nodes = {
        "input": nir.Input(np.array([16])),
        "fc1": nir.Affine(weights(neurons, seed=seed), 0 * ones),
        "lif1": nir.LIF(tau=TAU * ones, r=ones, v_leak=0 * ones, v_threshold=ones, v_reset=0 * ones),
        "output": nir.Output(np.array([neurons])),
    }
    return nir.NIRGraph(nodes, [("input", "fc1"), ("fc1", "lif1"), ("lif1", "output")])


def layer(samples: int, steps: int, neurons: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The voltages and spikes of the network's layer under noise, each (sample, time, neuron)."""
    random = np.random.default_rng(seed)
    rate = np.float32(DT / TAU)
    drive = rate * weights(neurons).sum(axis=1)
    v = random.random((samples, neurons), "f4")
    voltages, spikes = np.empty((samples, steps, neurons), "f4"), np.empty((samples, steps, neurons), bool)
    for step in range(steps):
        v += drive - rate * v + np.float32(0.06) * random.standard_normal(v.shape, "f4")
        spikes[:, step] = v > 1
        v[spikes[:, step]] = 0
        voltages[:, step] = v
    return voltages, spikes


def as_events(spikes: np.ndarray) -> nir.EventData:
    return nir.TimeGriddedData(spikes, DT).to_event(int(spikes.sum(axis=(1, 2)).max()))


def recording(samples: int = 32, steps: int = 500, neurons: int = 64, seed: int = 0) -> nir.NIRGraphData:
    voltages, spikes = layer(samples, steps, neurons, seed)
    observed = {"spikes": nir.TimeGriddedData(spikes, DT), "v": nir.TimeGriddedData(voltages, DT)}
    return nir.NIRGraphData(
        {"lif1": nir.NIRNodeData(observed), "output": nir.NIRNodeData({"spikes": as_events(spikes)})}
    )


def main(folder: Path) -> None:
    incoming = folder / "incoming"
    incoming.mkdir(parents=True, exist_ok=True)
    nir.write(incoming / "network.nir", network())
    nir.write_data(incoming / "recording.h5", recording())
    (folder / "job.yaml").write_text(JOB)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
