"""The rows for `verify --against`, whose peers compare the same stores by h5py and zarr-python."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import nirflow
from benchmarks import peers
from benchmarks.conversions import NIRFLOW
from benchmarks.data import Inputs
from benchmarks.race import Contestant, peak_memory, process, race
from benchmarks.table import Line


def verify(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    graphs = inputs.graphs()
    yield from _against(peers.pool_compare, "Verifying voltages", inputs.voltages(), "verified.zarr", repeats, full)
    yield from _against(peers.pool_compare, "Verifying a spike grid", inputs.spikes(), "verified.zarr", repeats, full)
    job = f"Verifying {len(list(graphs.iterdir())):,} graphs"
    yield from _against(peers.nir_compare, job, graphs, "verified", repeats, full)


def _against(peer, job: str, source: Path, name: str, repeats: int, full: bool) -> Iterator[Line]:
    nirflow.convert(source, store := source.with_name(name), overwrite=True)
    ours = Contestant("nirflow", lambda _: nirflow.verify(store, source))
    other = Contestant(peer.__name__, lambda _: peer(str(source), str(store)))
    race([ours, other], store, repeats)
    yield Line(job, "Python", 2, ours, [other])
    if full:
        call, script = (NIRFLOW, "verify", store, "--against", source), (sys.executable, "-m", "benchmarks.peers")
        ours = Contestant("nirflow", lambda _: process(*call))
        other = Contestant(peer.__name__, lambda _: process(*script, peer.__name__, source, store))
        race([ours, other], store, repeats)
        ours.note = f"peak {peak_memory(*call) / 2**20:.0f} MiB"
        yield Line(job, "command line", 2, ours, [other])
    shutil.rmtree(store)
