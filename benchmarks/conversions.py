"""The rows that convert files on a local disk."""

import functools
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import nirflow
from benchmarks import peers
from benchmarks.data import Inputs
from benchmarks.race import Contestant, peak_memory, process, race
from benchmarks.table import Line

NIRFLOW = Path(sys.executable).with_name("nirflow")
TUNED = (peers.pool_zarr, peers.h5py_tensorstore)


def voltages(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    return _to_zarr("Voltages, HDF5 → Zarr", inputs.voltages(), repeats, full)


def spikes(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    return _to_zarr("Spike grid, HDF5 → Zarr", inputs.spikes(), repeats, full)


def events(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    return _to_zarr("Padded events, HDF5 → Zarr", inputs.events(), repeats, full)


def export(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    store = stored(inputs.voltages())
    return against([peers.zarr_write_data], "Voltages, Zarr → HDF5", 5, store, "out.h5", repeats, full)


def graphs(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    folder = inputs.graphs()
    job = f"{len(list(folder.iterdir())):,} graphs → Zarr"
    return against([peers.nir_create_array], job, 10, folder, "out", repeats, full)


def stored(source: Path) -> Path:
    nirflow.convert(source, store := source.with_suffix(".zarr"), overwrite=True)
    return store


def _to_zarr(job: str, source: Path, repeats: int, full: bool) -> Iterator[Line]:
    yield from against(TUNED, job, 2, source, "out.zarr", repeats, full)
    if full:
        ours = Contestant("nirflow", functools.partial(nirflow.convert, source))
        same = [_in_process(peer, source, "ours") for peer in TUNED]
        dask = _in_process(peers.dask_to_zarr, source)
        race([ours, *same, dask], source.with_name("out.zarr"), repeats)
        yield Line(job, "Python, peers on our codec", None, ours, same)
        yield Line(job, "Python", None, ours, [dask])


def _in_process(peer, source: Path, *options: str) -> Contestant:
    return Contestant(peer.__name__, lambda target: peers.flushed(peer, str(source), target, *options))


def against(rivals, job: str, goal: float, source: Path, name: str, repeats: int, full: bool) -> Iterator[Line]:
    target = source.with_name(name)
    ours = Contestant("nirflow", functools.partial(nirflow.convert, source))
    others = [_in_process(peer, source) for peer in rivals]
    race([ours, *others], target, repeats)
    yield Line(job, "Python", goal, ours, others)
    if full:
        ours = Contestant("nirflow", functools.partial(process, NIRFLOW, "convert", source))
        script = (sys.executable, "-m", "benchmarks.peers")
        others = [Contestant(p.__name__, functools.partial(process, *script, p.__name__, source)) for p in rivals]
        race([ours, *others], target, repeats)
        peak = peak_memory(NIRFLOW, "convert", source, source.parent / "outputs" / name)
        shutil.rmtree(source.parent / "outputs")
        ours.note = f"peak {peak / 2**20:.0f} MiB"
        yield Line(job, "command line", goal, ours, others)
