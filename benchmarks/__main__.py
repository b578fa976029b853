"""python -m benchmarks [ROW...]  runs nirflow and its peers side by side, and prints a table."""

import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    comparing,
    conversions,
    deepmd,
    encodings,
    exports,
    heidelberg,
    jobs,
    object_store,
    reading,
    shortcuts,
    startup,
    tensors,
    untuned,
    verifying,
)
from benchmarks.data import SIZES, Inputs
from benchmarks.table import HEADER

ROWS = {
    row.__name__: row
    for row in (
        conversions.voltages,
        conversions.spikes,
        conversions.events,
        conversions.export,
        conversions.graphs,
        verifying.verify,
        untuned.untuned,
        startup.startup,
        heidelberg.shd,
        deepmd.deepmd,
        tensors.bittensor,
        exports.join,
        comparing.compare,
        jobs.run,
        jobs.flows,
        jobs.rerun,
        object_store.s3,
        reading.batches,
        reading.to_events,
        reading.window,
        encodings.encodings,
        shortcuts.shortcuts,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--size", choices=SIZES, default="medium")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only the Python interface against the main peers")
    parser.add_argument("--only", default="", metavar="TEXT", help="the untuned inputs with this in their name")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "nirflow-benchmarks"))
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"unknown rows {sorted(unknown)}; choose from {', '.join(ROWS)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    inputs = Inputs(options.folder, options.size, options.only)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("zarr", "h5py", "tensorstore", "numpy"))
    print(f"Size {options.size} {SIZES[options.size]}; {os.cpu_count()} cores; Python {platform.python_version()}")
    print(f"{libraries}\n\n{HEADER}")
    for name in options.rows or ROWS:
        for line in ROWS[name](inputs, options.repeats, not options.quick):
            print(line, flush=True)


if __name__ == "__main__":
    main()
