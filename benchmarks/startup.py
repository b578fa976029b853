"""The row for start-up."""

import functools
import sys
from collections.abc import Iterator

from benchmarks.conversions import NIRFLOW
from benchmarks.data import Inputs
from benchmarks.race import Contestant, process, race
from benchmarks.table import Line


def startup(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    source = min(inputs.graphs().iterdir())
    ours = Contestant("nirflow", functools.partial(process, NIRFLOW, "convert", source))
    peer = Contestant("import zarr, h5py, dask", lambda _: process(sys.executable, "-c", "import zarr, h5py, dask"))
    race([ours, peer], inputs.folder / "out.zarr", 3 * repeats)
    yield Line("One small graph → Zarr", "command line", round(1 / 1.5, 2), ours, [peer])
