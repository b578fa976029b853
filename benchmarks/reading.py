"""The rows that read for training, and that turn grids into events."""

import shutil
from collections.abc import Iterator

import nir
import numpy as np
import tensorstore

import nirflow
from benchmarks import peers
from benchmarks.conversions import stored
from benchmarks.data import Inputs
from benchmarks.race import Contestant, race
from benchmarks.table import Line
from examples import simulate


def _forms(source) -> dict:
    """A spike grid as a store in each form: the grid, events from `to-events`, and events from a NIR file."""
    ticks, padded = source.with_suffix(".ticks.zarr"), source.with_suffix(".padded.h5")
    nirflow.convert(source, ticks, stages=["to-events"], overwrite=True)
    nirflow.convert(ticks, padded, overwrite=True)
    paths = {
        "stored as a grid": stored(source),
        "stored by `to-events`": ticks,
        "events from a NIR file": stored(padded),
    }
    return {form: nirflow.open(path)["lif"]["x"] for form, path in paths.items()}


def batches(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    source = inputs.spikes()
    shutil.rmtree(tuned := source.with_suffix(".tuned"), ignore_errors=True)
    peers.h5py_tensorstore(str(source), str(tuned))
    array = tensorstore.open(peers.tensorstore_spec(f"{tuned}/data")).result()
    random = np.random.default_rng(0)
    shuffled = [random.choice(array.shape[0], 64, replace=False) for _ in range(40)]

    def epoch(name: str, read) -> Contestant:
        return Contestant(name, lambda _: [read(batch).shape for batch in shuffled])

    for form, item in _forms(source).items():
        dataset = nirflow.Dataset(item, dt=simulate.DT)
        assert np.array_equal(dataset[shuffled[0]], array[shuffled[0]].read().result())
        ours, peer = (
            epoch("nirflow", dataset.__getitem__),
            epoch("tensorstore", lambda batch: array[batch].read().result()),
        )
        race([ours, peer], source.with_name("unused"), repeats)
        ours.note = f"{64 * len(shuffled) / ours.seconds:,.0f} samples/s"
        yield Line(f"Shuffled batches of 64, {form}", "Python", 2, ours, [peer])


def to_events(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    """The peer is told the most events that a sample has; nirflow has to find that out."""
    source = inputs.spikes()
    grid = nir.read_data(source).nodes["lif"].observables["x"]
    most = int(grid.data.sum(axis=(1, 2)).max())
    ours = Contestant("nirflow", lambda _: nirflow.Grid(grid.data, grid.dt).events())
    peer = Contestant("to_event", lambda _: grid.to_event(most))
    race([ours, peer], source.with_name("unused"), repeats)
    yield Line("Grid → events, in memory", "Python", 4, ours, [peer])

    def by_nir(target: str) -> None:
        events = nir.read_data(source).nodes["lif"].observables["x"].to_event(most)
        nir.write_data(target, nir.NIRGraphData({"lif": nir.NIRNodeData({"x": events})}))

    ours = Contestant("nirflow", lambda target: nirflow.convert(source, target, stages=["to-events"]))
    peer = Contestant("to_event", lambda target: peers.flushed(by_nir, target))
    race([ours, peer], source.with_name("out.h5"), repeats)
    yield Line("Grid → events, HDF5 → HDF5", "Python", None, ours, [peer])


def window(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    """All the samples, end to end, as one long one. The peer here is reading all of it."""
    source = inputs.folder / f"long-{inputs.size}.h5"
    spikes = nirflow.open(inputs.spikes())["lif"]["x"].grid()
    if not source.exists():
        nirflow.write({"lif": {"x": nirflow.Grid(spikes.reshape(1, -1, spikes.shape[2]), simulate.DT)}}, source)
    length = spikes.shape[0] * spikes.shape[1] * simulate.DT
    for form, item in _forms(source).items():
        part = Contestant("nirflow", lambda _, item=item: item.grid(simulate.DT, time=(0.4 * length, 0.41 * length)))
        whole = Contestant("the whole", lambda _, item=item: item.grid(simulate.DT))
        race([part, whole], source.with_name("unused"), repeats)
        yield Line(f"1% of a long sample, {form}", "Python", 20, part, [whole])
