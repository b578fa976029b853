"""Jobs within a user's own program, and what they show."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import nirflow
from nirflow.flows.dashboard.artifacts import RunSummary, summary
from support import work_on

PROGRAM = """
import os, sys, threading
before = dict(os.environ)
import nirflow, nirflow.flows.launch, nirflow.flows.pool, nirflow.flows.tasks, prefect
from nirflow.flows.dashboard import reporter as watch
assert dict(os.environ) == before

nirflow.run("a.yaml")
assert all(name.endswith("AUTH_STRING") for name in os.environ.keys() - before.keys())
print("after nirflow.run", file=sys.stderr, flush=True)
prefect.flow(lambda: prefect.get_run_logger().error("my own error"))()

# So short a job could end before its watcher has begun, so it waits for the first heartbeat.
beaten, send, expect = threading.Event(), watch.send_heartbeat, watch.DashboardReporter.expect
watch.HEARTBEAT, watch.send_heartbeat = 0, lambda *given: (send(*given), beaten.set())
watch.DashboardReporter.expect = lambda *given: (beaten.wait(30), expect(*given))
for job in "bc":
    os.environ["NIRFLOW_JOB"] = f"{job}.yaml"
    nirflow.flows.pool.flow()
assert beaten.is_set()
"""


def work(folder, text, **overrides):
    (folder / "job.yaml").write_text(f"settle: 0\n{text}")
    return work_on(folder / "job.yaml", **overrides)


def save(place, t0=0.0):
    nirflow.write({"lif": {"spikes": nirflow.Grid(np.eye(4, dtype=bool)[None], 1e-3, t0)}}, place)


def test_a_users_prefect_is_left_as_it_was_and_the_pools_flow_reads_its_job_each_time(graph_file, tmp_path):
    for job in "abc":
        (tmp_path / f"{job}.yaml").write_text(f"source: net.nir\ntarget: {job}.zarr\nsettle: 0\n")
    quiet = os.environ | {"DO_NOT_TRACK": "1"}
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=quiet, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stderr.startswith("after nirflow.run") and "my own error" in run.stderr
    assert all((tmp_path / f"{job}.zarr").exists() for job in "abc")


def test_a_job_names_its_partial_copies_and_does_not_fail_for_them(tmp_path):
    save(tmp_path / "in/full.h5")
    (tmp_path / "in/table.csv").write_text("neuron,time_ms\n0,5\n")
    for outcome in ("converted", "unchanged"):
        job = work(tmp_path, "source: in\ntarget: out\n")
        assert job.ok and summary(job) == f"2 {outcome} (1 not a full copy). Not a full copy: {tmp_path}/in/table.csv"
        tally = RunSummary([])
        for result in job.results:
            tally.add(result)
        panel = next(panel for panel in tally.panels() if panel.name == "files")
        partial, full = json.loads(panel.data)
        assert "not a full copy: " in partial["note"] and full["note"] == "verified"
        assert "(1 not a full copy)" in panel.description


def test_an_export_refuses_an_only_that_picks_nothing(tmp_path):
    save(tmp_path / "in/a/r[1].h5")
    save(tmp_path / "in/b/r.h5")
    text = "source: in\ntarget: out.zarr\nexport:\n"
    assert work(tmp_path, text, only="r[1].h5", dry_run=True).results[0].source.startswith("1 sample from")
    with pytest.raises(nirflow.DataError, match="picks none of the sources"):
        work(tmp_path, text, only="c", dry_run=True)


def test_an_export_that_has_no_sources_yet_does_not_fail_its_job(tmp_path):
    (tmp_path / "in").mkdir()
    (result,) = work(tmp_path, "source: in\ntarget: out.zarr\nexport:\n").results
    assert (result.outcome, result.reason) == ("skipped", "it holds no source")


def test_a_job_that_compares_uses_or_refuses_its_options(tmp_path):
    save(tmp_path / "a.h5")
    np.save(tmp_path / "b.npy", np.eye(4, dtype=bool))
    text = "source: [a.h5, b.npy]\ntarget: page.html\ndt: 1ms\naxes: time,neuron\n"
    text += "compare:\n  pairs: lif/spikes=neurons/spikes\n"
    (result,) = work(tmp_path, text, dry_run=True).results
    assert result.outcome == "compared" and "a.h5, `axes` is not used" in result.findings[0].message
    for more in ("neurons: 9\n", "  b: {neurons: 9}\n"):
        assert "`neurons` is not used" in work(tmp_path, text + more, dry_run=True).failures[0].reason
