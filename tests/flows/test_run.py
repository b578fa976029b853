import json
import shutil
import sqlite3

import pytest

import nirflow
from support import SOAK, cli, command, files, hdf5_content

SECRET = "wJalr/K7MDENG+bPx"


def query(home, sql):
    with sqlite3.connect(home / "prefect.db") as database:
        return database.execute(sql).fetchall()


def test_a_job_runs_as_a_flow_on_the_embedded_server(s3, moto, graph_file, large_file, tmp_path, prefect_home):
    (tmp_path / "in").mkdir()
    shutil.copy(graph_file, tmp_path / "in/{net}.nir")
    shutil.copy(large_file, tmp_path / "in/large.h5")
    (tmp_path / "in/{torn}.nir").write_bytes(graph_file.read_bytes()[:999])
    typed = s3.replace("://", f"://AKIAEXAMPLE:{SECRET}@")
    (tmp_path / "job.yaml").write_text(f"name: nightly\nsource: [in, '{typed}/none.h5']\ntarget: {typed}/out\n")
    result = command("run", tmp_path / "job.yaml", "--json", "--debug")
    report = json.loads(result.stdout)
    assert (result.returncode, report["counts"]) == (1, {"converted": 2, "failed": 2})
    assert all(item["verified"] for item in report["results"] if item["outcome"] == "converted")

    nirflow.convert(tmp_path / "in", tmp_path / "direct", check=False)
    assert {name: data for name, data in files(f"{s3}/out").items() if ".nirflow-job" not in name} == files(
        tmp_path / "direct"
    )

    ((run, state),) = query(prefect_home, "select id, state_type from flow_run where name like 'nightly 20%'")
    tasks = dict(query(prefect_home, f"select name, state_type from task_run where flow_run_id = '{run}'"))
    assert state == "FAILED" and tasks["ingest {net}.nir and 2 more"] == "FAILED"
    for step in ("ingest", "validate", "transform", "write", "verify"):
        assert tasks[f"{step} large.h5"] == "COMPLETED"
    kept = result.stdout + result.stderr + repr(files(prefect_home))
    assert "the file is truncated" in repr(files(prefect_home))
    assert "K7MDENG" not in kept and "AKIAEXAMPLE" not in kept


def test_the_real_graphs_are_converted_and_come_back(samples, tmp_path):
    (tmp_path / "job.yaml").write_text(f"source: {samples}/nir/[!F]*.nir\ntarget: out\n")
    plain = ["convert", f"{samples}/nir/[!F]*.nir", tmp_path / "out", "--verify"]  # spares a start of Prefect
    result = command(*(["run", tmp_path / "job.yaml"] if SOAK else plain))
    assert result.returncode == 0 and result.stderr == "" and "38 converted" in result.stdout
    for back in nirflow.convert(tmp_path / "out", tmp_path / "back", to="source").results:
        assert hdf5_content(back.target) == hdf5_content(samples / "nir" / back.target.rpartition("/")[2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source: a\ntraget: b\n", "line 2: unknown key traget (did you mean target?)"),
        ("Source: a\ntarget: b\n", "line 1: unknown key Source (did you mean source?)"),
        (
            "source: a\ntarget: b\nschedule:\n  corn: '* * * * *'\n",
            "line 4: unknown key schedule.corn (did you mean cron?)",
        ),
        ("source: a\ntarget: b\nsource: c\n", "line 3: source is already set on line 1"),
        ("source: a\ntarget: b\nworkers: none\n", "line 3: workers: Input should be a valid integer"),
        ("source: a\ntarget: b\nmemory: lots\n", "'lots' is not a size"),
        (f"source: a\ntarget: 's3://key:{SECRET}@b\n", "not valid YAML"),
        (f"source: a\ntarget: [s3://key:{SECRET}@b]\n", "line 2: target: Input should be a valid string"),
        (f"source: a\ntarget: b\ns3://key:{SECRET}@b: 1\n", "line 3: unknown key"),
        ("source: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("source: a\ntarget: b\nschedule:\n  cron: 0 25 * * *\n", "line 4: schedule.cron: expected minute, hour"),
        ("source: a\ntarget: b\nschedule: {interval: soon}\n", "line 3: schedule.interval: this is not a duration"),
        ("source: a\ntarget: b\nschedule: {interval: 1h, timezone: Mars}\n", "schedule.timezone: expected a name"),
        ("source: a\ntarget: b\nschedule: {}\n", "line 3: schedule: give one of cron and interval"),
        ("", "a job file is a mapping"),
    ],
)
def test_a_job_file_is_checked_before_anything_runs(text, message, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    result = cli("run", tmp_path / "job.yaml")
    assert result.exit_code == 2 and message in result.output and "job.yaml: " in result.output
    assert "K7MDENG" not in result.output and result.output.count("\n") == 1
