"""The rows for flows, with a Prefect server up."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nirflow
from benchmarks import untuned
from benchmarks.conversions import NIRFLOW, stored
from benchmarks.data import Inputs
from benchmarks.race import Contestant, process, race
from benchmarks.table import Line


@contextmanager
def server(folder: Path) -> Iterator[None]:
    """That of `nirflow serve`, which `nirflow run` then finds."""
    os.environ["PREFECT_HOME"] = str(folder / "prefect")
    (idle := folder / "idle.yaml").write_text("source: none\ntarget: nowhere\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([NIRFLOW, "serve", idle, "--port", str(port)], stdout=subprocess.PIPE) as serving:
        try:
            serving.stdout.readline()
            yield
        finally:
            serving.terminate()


def _job(source: Path, target: str) -> Path:
    (path := source.parent / "job.yaml").write_text(f"source: {source}\ntarget: {target}\nsettle: 0\n")
    return path


def run(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    source = inputs.graphs()
    with server(inputs.folder):
        yield _as_flow(f"`run` on {len(os.listdir(source)):,} graphs", source, "out", repeats)


def flows(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    """The inputs of the other rows, by the rule of the `run` row."""
    main = [("Voltages", inputs.voltages()), ("Spike grid", inputs.spikes()), ("Padded events", inputs.events())]
    with server(inputs.folder):
        for name, source in [*main, *(untuned.sources(inputs) if full else ())]:
            yield _as_flow(f"{name} → Zarr", source, "out.zarr", repeats)
        yield _as_flow("Voltages, Zarr → HDF5", stored(inputs.voltages()), "out.h5", repeats)


def _as_flow(job: str, source: Path, name: str, repeats: int) -> Line:
    def convert_verify(target: str) -> None:
        process(NIRFLOW, "convert", source, target)
        process(NIRFLOW, "verify", target, "--against", source)

    ours = Contestant("nirflow", lambda target: process(NIRFLOW, "run", _job(source, target)))
    plain = Contestant("convert + verify", convert_verify)
    race([ours, plain], source.with_name(name), repeats)
    allowed = 1.25 * plain.seconds + 5
    ours.note = f"at most {allowed:.1f} s" + " **missed**" * (ours.seconds > allowed)
    return Line(job, "flow", None, ours, [plain])


def rerun(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    graphs, source = inputs.graphs(), inputs.folder / f"tenfold-{inputs.size}"
    for copy in range(10) if not source.exists() else ():
        shutil.copytree(graphs, source / str(copy))
    with server(inputs.folder):
        for interface, call in [("flow, from Python", nirflow.run), ("flow", lambda job: process(NIRFLOW, "run", job))]:
            job = _job(source, target := str(inputs.folder / "rerun"))
            shutil.rmtree(target, ignore_errors=True)
            first, again = Contestant("the first run", call), Contestant("nirflow", call)
            for contestant in [first, *[again] * repeats]:
                started = time.perf_counter()
                call(job)
                contestant.times.append(time.perf_counter() - started)
            yield Line(f"A rerun over {10 * len(os.listdir(graphs)):,} unchanged graphs", interface, 20, again, [first])
    shutil.rmtree(target)
