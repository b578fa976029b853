"""A real scheduler and two worker processes, on loopback."""

import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import distributed
import nir
import numpy as np
import psutil
import pytest

import nirflow
import simulate
from nirflow.storage.arrays.base import InMemory
from nirflow.storage.errors import Cancelled, UsageError
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.progress import Progress
from support import SOAK, cli, files, hdf5_content, run_job, save_grid

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read the processes' counters in /proc")


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.workers = folder, stack, []
        self.start("scheduler", "--port", "0")
        self.hire()
        self.client = stack.enter_context(
            distributed.Client(scheduler_file=folder / "scheduler.json", set_as_default=False)
        )
        self.address = json.loads((folder / "scheduler.json").read_text())["address"]

    def start(self, role, *options):
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        arguments = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--scheduler-file", "scheduler.json"]
        process = subprocess.Popen([*arguments, *loopback, *options], cwd=self.folder, stderr=subprocess.DEVNULL)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def hire(self):
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) < 2:
            self.workers.append(self.start("worker", "--no-nanny", "--nthreads", "1", "--local-directory", "."))

    def written(self):
        return np.array([psutil.Process(worker.pid).io_counters().write_chars for worker in self.workers])

    def is_idle(self):
        return not any(self.client.run(lambda dask_worker: len(dask_worker.state.executing)).values())

    def run(self, source, target, progress=None, engine=None, **options):
        return run_job(source, target, engine or Engine(scheduler=self.address), progress, **options)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture
def cluster(started):
    started.hire()
    started.client.wait_for_workers(2, 60)
    return started


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """40 MiB of voltages, enough to be shared by blocks."""
    values = simulate.layer(160, 256, 256)[0]
    return save_grid(tmp_path_factory.mktemp("large") / "large.h5", values, chunks=(1, 256, 256))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    nir.write(folder / "0.nir", simulate.network(8))
    for number in range(1, 40):
        (folder / f"{number}.nir").write_bytes((folder / "0.nir").read_bytes())
    return folder


def results(folder):
    return {name: data for name, data in files(folder).items() if name != ".nirflow-job/results.json"}


def local(source, target, **options):
    nirflow.convert(source, target, **options)
    return results(target)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Counting(Progress):
    files = expected = done = finished = 0

    def expect(self, files, nbytes):
        self.files, self.expected = self.files + files, self.expected + nbytes

    def advance(self, nbytes):
        self.done += nbytes

    def finish(self, result):
        self.finished += 1


@pytest.mark.parametrize("kind", ["small", "large"])
def test_both_workers_share_the_work_and_give_the_bytes_of_a_local_run(cluster, kind, request, tmp_path):
    source, progress = request.getfixturevalue(kind), Counting()
    cluster.run(source, tmp_path / "unused", dry_run=True)  # loads the workers' libraries
    before = cluster.written()
    report = cluster.run(source, tmp_path / "out", progress)
    shares = cluster.written() - before
    assert all((result.outcome, result.verified) == ("converted", True) for result in report.results)
    assert results(tmp_path / "out") == local(source, tmp_path / "local")
    assert shares.min() > 0.05 * sum(result.target_bytes for result in report.results)
    assert progress.files == progress.finished == len(report.results)
    assert progress.done == pytest.approx(progress.expected) == sum(result.source_bytes for result in report.results)
    (tmp_path / "out/.nirflow-job/results.json").unlink()
    assert cluster.run(source, tmp_path / "out").counts == {"unchanged": len(report.results)}


@pytest.mark.parametrize(
    ("name", "stages"),
    [("t.zarr", []), ("t.zarr", ["quantize:max_error=0.01"]), ("t.h5", [])],
    ids=["store", "encoding", "HDF5"],
)
def test_data_does_not_pass_through_the_client(cluster, large, name, stages, tmp_path, monkeypatch):
    def moved():
        counters = psutil.Process().io_counters()
        return counters.read_chars + counters.write_chars + sum(traffic)

    def counted(call):
        return lambda *arguments: traffic.append(nbytes := call(*arguments)) or nbytes

    traffic, options = [], {"compression": "gzip:1"} if name == "t.h5" else {}
    expected = local(large, tmp_path / "local" / name, stages=stages, **options)
    cluster.run(large, tmp_path / name, dry_run=True)  # loads this process's libraries
    for method in ("send", "recv_into"):
        monkeypatch.setattr(socket.socket, method, counted(getattr(socket.socket, method)))
    before = moved()
    assert cluster.run(large, tmp_path / name, stages=tuple(map(nirflow.stage, stages)), **options).ok
    assert traffic and moved() - before < large.stat().st_size / 20
    assert results(tmp_path / name) == expected


def test_events_stages_functions_and_the_way_back_to_hdf5(cluster, recording_file, tmp_path):
    stages = ["to-events:on=*/spikes", nirflow.stage(lambda values: values * 2, on="*/v")]
    nirflow.convert(recording_file, tmp_path / "t.zarr", stages=stages, scheduler=cluster.address, verify=True)
    assert results(tmp_path / "t.zarr") == local(recording_file, tmp_path / "local.zarr", stages=stages)
    assert cluster.run(recording_file, tmp_path / "archive").ok
    assert cluster.run(tmp_path / "archive", tmp_path / "back", to="source").ok
    assert cluster.run(tmp_path / "archive", tmp_path / "named", to="h5").ok
    for folder in ("back", "named"):
        assert hdf5_content(tmp_path / folder / "rec.h5") == hdf5_content(recording_file)


def test_each_file_keeps_its_own_outcome(cluster, graph_file, tmp_path):
    (source := tmp_path / "in").mkdir()
    (source / "a.nir").write_bytes(graph_file.read_bytes())
    (source / "b.nir").write_bytes(graph_file.read_bytes()[:4000])
    (source / "notes.txt").write_text("no graph")
    (source / "z.nir").symlink_to("nowhere")
    report = cluster.run(source, tmp_path / "out")
    assert [result.outcome for result in report.results] == ["converted", "failed", "skipped", "failed"]
    assert "truncated" in report.results[1].reason


@pytest.mark.parametrize("hidden", ["target", "memory", "source"])
def test_what_workers_cannot_see_is_refused_before_any_work(cluster, graph_file, hidden, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # so that one path leads to different folders, as it may on different machines
    source = "/proc/self/cwd/net.nir" if hidden == "source" else graph_file
    target = {"target": "/proc/self/cwd/out", "memory": "memory://unseen/out", "source": tmp_path / "out"}[hidden]
    with pytest.raises(UsageError, match="the worker tcp://.* cannot see .*; use a shared disk"):
        cluster.run(source, target)
    assert not files(target) and not (tmp_path / "out/.nirflow-job").exists()


def test_a_refusal_is_not_remembered(cluster, graph_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="cannot see"):
        cluster.run("/proc/self/cwd/net.nir", tmp_path / "out", dry_run=True)
    os.link(graph_file, cluster.folder / "net.nir")
    assert cluster.run("/proc/self/cwd/net.nir", tmp_path / "out", dry_run=True).counts == {"planned": 1}
    (cluster.folder / "net.nir").unlink()


@pytest.mark.parametrize(("limit", "window"), [(None, 8), (3, 3)])
def test_tasks_are_submitted_in_bounded_windows(cluster, limit, window, monkeypatch):
    submitted, taken, ahead, submit = [], [], [], distributed.Client.submit

    def spy(*arguments, **options):
        submitted.append(None)
        ahead.append(len(submitted) - len(taken))
        return submit(*arguments, **options)

    monkeypatch.setattr(distributed.Client, "submit", spy)
    engine = Engine(workers=limit, scheduler=cluster.address)
    with engine.connected(None, []):
        engine.each(abs, range(0, -40, -1), taken.append, cost=0)
    assert taken == list(range(40)) and max(ahead) == window


def test_a_large_array_description_is_sent_once(cluster, monkeypatch):
    array, sums, sent, submit = InMemory(np.arange(50_000)), [], [], distributed.Client.submit

    def spy(client, function, *arguments, **options):
        sent.append(sum(len(argument) for argument in arguments if isinstance(argument, bytes)))
        return submit(client, function, *arguments, **options)

    monkeypatch.setattr(distributed.Client, "submit", spy)
    engine = Engine(scheduler=cluster.address)
    with engine.connected(None, []):
        engine.each(lambda n: int(array.read()[n]), range(10), sums.append, cost=0)
    assert sums == list(range(10)) and sum(sent) < 2 * len(pickle.dumps(array))


def test_stopping_also_stops_a_worker_that_is_writing_a_single_file(cluster, large, tmp_path):
    engine, drafts = Engine(scheduler=cluster.address), tmp_path / ".t.h5.nirflow-draft"
    slow = nirflow.stage(lambda values: time.sleep(0.1) or values)
    stopper = threading.Thread(target=lambda: (until(drafts.exists), engine.stopped.set()))
    stopper.start()
    with pytest.raises(Cancelled):
        cluster.run(large, tmp_path / "t.h5", engine=engine, stages=(slow,))
    stopper.join()
    until(cluster.is_idle)
    assert not (tmp_path / "t.h5").exists() and not drafts.exists()


@pytest.mark.parametrize("kind", ["small", "large"])
def test_a_job_survives_the_death_of_a_worker(cluster, kind, request, tmp_path):
    source, victim = request.getfixturevalue(kind), cluster.workers[0]
    cluster.run(source, tmp_path / "unused", dry_run=True)
    left = []

    def kill():
        until(lambda: any(tmp_path.glob("out/*.zarr")))
        enough = cluster.written()[0] + (2**20 if kind == "large" else 3000)
        until(lambda: cluster.written()[0] > enough)
        victim.kill()
        left.append(len(list(tmp_path.glob("out/*.zarr/zarr.json"))))

    (killer := threading.Thread(target=kill)).start()
    report = cluster.run(source, tmp_path / "out")
    killer.join()
    assert victim.wait() == -9 and left[0] < len(report.results)
    assert all(result.verified for result in report.results)
    assert results(tmp_path / "out") == local(source, tmp_path / "local")


@pytest.mark.skipif(not SOAK, reason="it starts eight more workers")
def test_a_file_that_ends_every_worker_fails_alone(cluster, tmp_path):
    (source := tmp_path / "in").mkdir()
    for number in range(8):
        save_grid(source / f"{number}.h5", np.full((1, 4, 4), number, "f4"))
    fatal = nirflow.stage(lambda values: os._exit(1) if values.max() == 2 else values)
    over = threading.Event()
    hiring = threading.Thread(target=until, args=[lambda: cluster.hire() or over.is_set()])
    hiring.start()
    try:
        report = cluster.run(source, tmp_path / "out", stages=(fatal,))
    finally:
        over.set()
        hiring.join()
    (failure,) = report.failures
    assert failure.source.endswith("2.h5") and "each Dask worker that took this on died" in failure.reason


@pytest.mark.parametrize(
    ("form", "code", "cause"),
    [
        ("tcp://127.0.0.1:{}", 1, "no Dask scheduler answers here"),
        ("http://127.0.0.1:{}", 2, "this is no address of a Dask scheduler"),
        ("tcp://127.0.0.1:{}x", 2, "this is no address of a Dask scheduler"),
        ("tls://127.0.0.1:{}", 2, "Dask's configuration names no certificates"),
    ],
)
def test_no_scheduler_is_an_error_of_one_line(form, code, cause, graph_file, tmp_path, monkeypatch):
    monkeypatch.setattr("nirflow.tasks.execution.cluster._CONNECTING", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = form.format(deaf.getsockname()[1])
        result = cli("convert", graph_file, tmp_path / "t.zarr", "--scheduler", address)
    (line,) = result.output.splitlines()
    assert result.exit_code == code and f"{address}: {cause}" in line
    assert not (tmp_path / "t.zarr").exists()
