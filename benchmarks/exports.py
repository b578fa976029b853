"""The row for joining many recordings."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import nir
import numpy as np

import nirflow
from benchmarks import peers
from benchmarks.conversions import NIRFLOW
from benchmarks.data import Inputs
from benchmarks.jobs import server
from benchmarks.race import Contestant, peak_memory, process, race
from benchmarks.table import Line
from examples import simulate


def _runs(inputs: Inputs) -> Path:
    """Each has the voltages and spikes of 4 samples, of 500 steps and 64 neurons."""
    (folder := inputs.folder / f"runs-{inputs.size}").mkdir(exist_ok=True)
    for number in range(len(list(folder.iterdir())), 100 if inputs.size == "small" else 1000):
        v, spikes = (nir.TimeGriddedData(values, simulate.DT) for values in simulate.layer(4, 500, 64, number))
        nir.write_data(
            folder / f"{number:04}.h5", nir.NIRGraphData({"lif": nir.NIRNodeData({"v": v, "spikes": spikes})})
        )
    return folder


def nir_concatenate(source: str, target: str) -> None:
    nodes = [nir.read_data(path).nodes["lif"].observables for path in sorted(Path(source).iterdir())]
    joined = {
        name: nir.TimeGriddedData(np.concatenate([node[name].data for node in nodes]), simulate.DT) for name in nodes[0]
    }
    nir.write_data(target, nir.NIRGraphData({"lif": nir.NIRNodeData(joined)}))


def join(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    source = _runs(inputs)
    job = f"Joining {len(list(source.iterdir())):,} recordings → HDF5"

    def flow(target: str) -> list[object]:
        (path := inputs.folder / "join.yaml").write_text(
            f"source: {source}\ntarget: {target}\nverify: false\nexport:\n"
        )
        return [NIRFLOW, "run", path]

    in_python = Contestant("nirflow", lambda target: nirflow.export(source, target))
    as_flow = Contestant("nirflow", lambda target: process(*flow(target)))
    peer = Contestant("nir_concatenate", lambda target: peers.flushed(nir_concatenate, str(source), target))
    with server(inputs.folder):
        race([in_python, as_flow, peer], source.with_name("out.h5"), repeats)
        as_flow.note = f"peak {peak_memory(*flow(inputs.folder / 'outputs/out.h5')) / 2**20:.0f} MiB"
    shutil.rmtree(inputs.folder / "outputs")
    yield Line(job, "Python", 2, in_python, [peer])
    yield Line(job, "flow", 2, as_flow, [peer])
