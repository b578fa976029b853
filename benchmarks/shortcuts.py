"""What is written by hand for speed, against nirflow with the library's own call in its place."""

import itertools
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import dask
import fsspec
import numcodecs.blosc
import numpy as np

import nirflow
from benchmarks.data import Inputs
from benchmarks.race import Contestant, race
from benchmarks.table import Line
from nirflow.storage.files.remote import RemoteVolume
from nirflow.storage.store import blosc
from nirflow.tasks.execution import engine
from tests.kit import s3server


def shortcuts(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    def line(job, run, *others, tidy=lambda: None) -> Line:
        def contestant(name, replaced) -> Contestant:
            def timed(target: str) -> None:
                with patch.object(*replaced) if replaced else nullcontext():
                    run(target)

            return Contestant(name, timed)

        ours, *peers = contestants = [contestant("nirflow", None), *(contestant(o[2].__name__, o) for o in others)]
        race(contestants, inputs.folder / "out.zarr", repeats, tidy)
        ours.note = ", ".join(f"`{peer.name}` {peer.seconds:.3f} s" for peer in peers)
        return Line(job, "Python", None, ours, peers)

    spikes, voltages = inputs.spikes(), inputs.voltages()
    stored = inputs.folder / f"voltages-{inputs.size}.zarr"
    nirflow.convert(voltages, stored, overwrite=True)
    nirflow.convert(spikes, grid := inputs.folder / f"spikes-{inputs.size}.zarr", overwrite=True)
    item, random = nirflow.open(grid)["lif"]["x"], np.random.default_rng(0)
    batches = [random.choice(item.n_samples, 64, replace=False) for _ in range(40)]
    yield line(
        "Blosc flag: shuffled batches",
        lambda _: [item.grid(samples=batch).shape for batch in batches],
        (blosc, "decompress", blosc_decompress),
    )
    schedulers = [(engine, "map_ordered", other) for other in (dask_compute, thread_pool_map)]
    for name, source in (("voltages", voltages), ("spikes", spikes)):
        yield line(f"Dask graph: storing {name}", lambda to, source=source: nirflow.convert(source, to), *schedulers)
    yield line("Dask graph: voltages to HDF5", lambda to: nirflow.convert(stored, f"{to}.h5"), *schedulers)
    with s3server.running() as server:
        os.environ.update(server.environment)
        fs = fsspec.filesystem("s3", use_listings_cache=False)
        fs.mkdir("bench")
        fs.put_file(str(spikes), "bench/in.h5")
        server.control(delay=0.02)

        def from_s3(to: str) -> None:
            nirflow.convert("s3://bench/in.h5", to)

        yield line("Dask graph: spikes from S3", from_s3, *schedulers)
        yield line("Joined ranges: spikes from S3", from_s3, (RemoteVolume, "ranges", cat_ranges))


def blosc_decompress(frame, out):
    numcodecs.blosc.decompress(frame, out)


def dask_compute(work, items, take, slots, threads):
    """Only as many tasks at a time as the memory has room for."""
    rest = iter(items)
    while window := list(itertools.islice(rest, slots)):
        tasks = [dask.delayed(lambda item=item: [work(item)], name=uuid.uuid4().hex)() for item in window]
        for (result,) in dask.compute(*tasks, scheduler="threads", num_workers=threads, optimize_graph=False):
            take(result)


def thread_pool_map(work, items, take, slots, threads):
    rest = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        while window := list(itertools.islice(rest, slots)):
            for result in pool.map(work, window):
                take(result)


def cat_ranges(volume, wanted):
    return iter(volume.fs.cat_ranges(*map(list, zip(*wanted)), on_error="raise") if wanted else [])
