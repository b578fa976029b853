"""Judges that do not go through nirflow, and ways to run it."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import fsspec
import h5py
import nir
import numpy as np
import zarr
from click.testing import CliRunner
from zarr.buffer.cpu import Buffer

import nirflow
from nirflow.cli import main

NIRFLOW = str(Path(sys.executable).with_name("nirflow"))
SOAK = bool(os.environ.get("NIRFLOW_SOAK"))
"""Set by `make soak`, which runs the slowest tests at their full size."""
ROOT = Path(__file__).parents[2]


def cli(*arguments):
    """The command line, in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def command(*arguments, **options):
    """The installed command, as its own process."""
    return subprocess.run([NIRFLOW, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def bits(value):
    array = np.asarray(value)
    content = array.tolist() if array.dtype.kind == "O" else array.tobytes()
    return array.shape, array.dtype.str, array.dtype.names, dict(array.dtype.metadata or {}), content


def hdf5_content(path):
    """Every name in order, with its shape, dtype, bits and attributes, as h5py sees them."""

    def content(item):
        attributes = {name: bits(value) for name, value in item.attrs.items()}
        if isinstance(item, h5py.Group):
            return attributes, [(name, content(member)) for name, member in item.items()]
        return attributes, item.dtype.str, dict(item.dtype.metadata or {}), bits(item[()])

    with h5py.File(path) as file:
        return content(file["/"])


def filesystem(url):
    return fsspec.core.url_to_fs(str(url), use_listings_cache=False)


def files(url):
    """The bytes of a file, or of every file below a folder, by relative path."""
    fs, path = filesystem(url)
    return {
        name.removeprefix(path).lstrip("/"): fs.cat_file(name)
        for name, info in fs.find(path, detail=True).items()
        if info["type"] != "directory"
    }


def remove(url):
    fs, path = filesystem(url)
    if fs.exists(path):
        fs.rm(path, recursive=True)


def outside_view(url):
    """What zarr-python gives for each array that it can open and read below `url`, by path."""
    stored = files(url)
    store = zarr.storage.MemoryStore({k: Buffer.from_bytes(v) for k, v in stored.items()})
    seen = {}
    for key in stored:
        if key.endswith("/zarr.json"):
            try:
                seen[key.removesuffix("/zarr.json")] = bits(zarr.open_array(store, path=key[:-10], mode="r")[...])
            except (ValueError, RuntimeError):  # a group, or an error, and so no wrong values
                continue
    return seen


def one_observable(observable):
    return nir.NIRGraphData({"lif": nir.NIRNodeData({"x": observable})})


def save_grid(path, values, **storage):
    """A NIR recording whose dataset is stored in any way that h5py offers."""
    with h5py.File(path, "w", userblock_size=storage.pop("userblock_size", 0)) as file:
        file.attrs["__type__"] = "NIRGraphData"
        file.create_group("nodes/lif").attrs["__type__"] = "NIRNodeData"
        group = file.create_group("nodes/lif/observables/x")
        group.attrs.update({"__type__": "TimeGriddedData", "dt": 1e-3})
        group.create_dataset("data", data=values, **storage)
    return path


DATA = "nodes/lif/observables/x/data"


def run_job(source, target, engine=None, progress=None, job="nightly", verify=True, settle=0, **options):
    """Convert as a job does, but without Prefect."""
    from nirflow.storage.options import spelling_for_job
    from nirflow.tasks.call import read_call
    from nirflow.tasks.convert import convert
    from nirflow.tasks.driver import Driver
    from nirflow.tasks.run.run import Run

    own = {name: options.pop(name) for name in ("only", "retry_failed") if name in options}
    places, given, _ = read_call("convert", options, source, target)
    run = Run.start(replace(given, job=job, verify=verify, settle=settle, **own), places, progress)
    with spelling_for_job() if job else nullcontext():
        return convert(places[:1], places[1], Driver(replace(run, engine=engine or run.engine)))


def work_on(path, progress=None, **overrides):
    """Run a job file without Prefect."""
    from nirflow.flows.jobfile.model import Job, Overrides
    from nirflow.tasks.driver import Driver

    job = Job(path)
    return job.work(Driver(job.prepare_run(Overrides(**overrides), progress or nirflow.Progress())))
