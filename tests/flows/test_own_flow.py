"""A user's own flows and jobs, as programs of their own, on a real Prefect server."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import h5py
import numpy as np
import pytest

import nirflow
import s3server
import simulate
from serving import until
from support import ROOT, files

pytestmark = pytest.mark.xdist_group("prefect")

SECRET = "wJalr-K7MDENG-bPx"

# It runs the example. Each recording's target is blocked by a file, which the first failure clears away.
RETRYING = """
import os, runpy, sys
import nirflow.flows.tasks as tasks

def unblock(task, run, state, blocker=os.path.abspath("out/today")):
    return os.path.isfile(blocker) and os.remove(blocker) is None

tasks.write = tasks.write.with_options(retry_condition_fn=unblock)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""

LARGE = """
import os, sys, time, numpy as np, prefect, pydantic, nirflow
from nirflow.flows.tasks import discover, ingest, transform, validate, verify, write

class Unread(nirflow.Array):
    def read_into(self, region, out):
        print("read", flush=True)

class Unwalked(dict):
    def items(self):
        print("walked" if "prefect" in sys._getframe(1).f_code.co_filename else "", flush=True)
        return super().items()

@prefect.task
def mine(document):
    return document

@prefect.flow
def large(bucket):
    keys = {"key": "AKIAEXAMPLE", "secret": pydantic.SecretStr(os.environ["SECRET"]), "endpoint_url": os.environ["S3"]}
    validate(mine(nirflow.Document("tensors", {"w": Unwalked(a=Unread((10**6, 10**6), "f4"))})))
    verify(write(ingest("incoming/network.nir"), bucket + "/net.zarr", storage_options=keys))
    (found,) = discover(bucket, storage_options=keys)
    back = verify.submit(write.submit(mine.submit(ingest.submit(found, storage_options=keys)), "back.nir")).result()
    missing = ingest(bucket + "/none.h5", storage_options=keys, return_state=True)
    print(back.proof, missing.type.value)

large(sys.argv[1])
job = {"name": "mapped", "source": "incoming", "target": sys.argv[1] + "/parts", "settle": 0}
job["export"] = {"part_samples": 20}
keys = {"key": "AKIAEXAMPLE", "secret": os.environ["SECRET"], "endpoint_url": os.environ["S3"]}
print(nirflow.run(job, storage_options=keys))
"""


def python(server, folder, *arguments, **environment):
    environment = server.client_environment | environment
    run = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run


def task_runs(server, flow, count):
    """The tasks of the flow's latest run, once the server has heard that so many have ended."""
    run = server.runs(flow, "Completed")[-1]

    def ended():
        tasks = server.post("/task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})
        return sum(task["state_type"] in ("COMPLETED", "FAILED") for task in tasks) == count and tasks

    return run, until(ended)


def edges(server, run, tasks):
    """The edges that the dashboard draws, between the first words of the tasks' names."""
    names = {task["id"]: task["name"].split()[0].partition("-")[0] for task in tasks}
    nodes = server.api.get(f"/flow_runs/{run['id']}/graph-v2").raise_for_status().json()["nodes"]
    return {(names[parent["id"]], names[identity]) for identity, node in nodes for parent in node["parents"]}


@pytest.mark.parametrize("runner", ["threads", "dask"])
def test_a_users_flow_maps_our_tasks_adds_its_own_retries_one_and_logs(runner, prefect_server, tmp_path):
    simulate.main(tmp_path)
    (tmp_path / "incoming/today").mkdir()
    (tmp_path / "incoming/recording.h5").rename(source := tmp_path / "incoming/today/recording.h5")
    (tmp_path / "incoming/notes.txt").write_text("Rig A was warm.")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/today").write_text("in the way")
    shown = python(prefect_server, tmp_path, "-c", RETRYING, ROOT / "examples/own_flow.py", "incoming", "out", runner)
    results = [line.split()[::2] for line in shown.stdout.splitlines()]
    assert results == [["converted", "values"], ["converted", "partial"]]
    assert "Dropped the voltages of lif1" in shown.stderr and "notes.txt" in shown.stderr

    stored = nirflow.open(tmp_path / "out/today/recording.h5.zarr")
    with h5py.File(source) as file:
        assert np.array_equal(stored["lif1"]["spikes"].grid(), file["nodes/lif1/observables/spikes/data"])
    assert list(stored["lif1"]) == ["spikes"] and isinstance(stored["lif1"]["spikes"], nirflow.Events)

    run, tasks = task_runs(prefect_server, "archive-spikes", 13)
    assert {task["name"]: task["run_count"] for task in tasks if task["run_count"] > 1} == {
        "write today/recording.h5": 2
    }
    line = ["discover", "ingest", "validate", "drop_voltages", "transform", "write", "verify"]
    assert edges(prefect_server, run, tasks) == set(pairwise(line))
    logs = {"flow_run_id": {"any_": [run["id"]]}}
    until(lambda: "Dropped the voltages of lif1" in json.dumps(prefect_server.post("/logs/filter", logs=logs)))


def test_prefect_neither_walks_a_document_nor_stores_a_credential(prefect_server, s3, moto, tmp_path):
    simulate.main(tmp_path)
    only_the_options = dict.fromkeys(s3server.KEYS, "") | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    own = only_the_options | {"SECRET": SECRET, "S3": os.environ["AWS_ENDPOINT_URL"]}
    shown = python(prefect_server, tmp_path, "-c", LARGE, s3, **own)
    assert " ".join(shown.stdout.split()) == "values FAILED 1 skipped, 2 converted (2 not a full copy)"
    assert not nirflow.diff(tmp_path / "back.nir", tmp_path / "incoming/network.nir")
    assert nirflow.open(f"{s3}/parts")["lif1"]["v"].n_samples == 32

    task_runs(prefect_server, "large", 11)
    run, tasks = task_runs(prefect_server, "mapped", 10)
    line = ["discover", "ingest", "validate", "transform", "write", "verify"]
    assert edges(prefect_server, run, tasks) == set(pairwise(line))
    kept = shown.stderr + repr(files(prefect_server.folder / "home"))
    assert "none.h5" in kept and SECRET not in kept and "AKIAEXAMPLE" not in kept
