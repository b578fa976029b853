"""An option is defined once, and each interface takes it and spells it in its own way."""

import inspect
import os
import subprocess
import sys

import numpy as np
import pydantic
import pytest

import nirflow
import s3server
from nirflow.flows.jobfile.model import Job
from nirflow.storage.files.location import locate
from nirflow.storage.files.storage_options import using_storage_options
from nirflow.storage.options import spell, spelling_for
from support import cli, work_on

# It adds one field to the source of the options as that is imported, and then uses it in all three interfaces.
NEW_OPTION = """
import importlib.machinery, sys
loader, compile_source = importlib.machinery.SourceFileLoader, importlib.machinery.SourceFileLoader.get_code
FIELD = '    rig_id: int = option(0, "The rig.", "N", type=int, commands=_CONVERT)\\n'

def get_code(self, name):
    if name != "nirflow.tasks.run.options":
        return compile_source(self, name)
    return compile(self.get_source(name).replace("    hints: Hints =", FIELD + "    hints: Hints ="), self.path, "exec")

loader.get_code = get_code
import nirflow, nirflow.api, nirflow.cli
from nirflow.flows.jobfile.model import Job

def convert_sources(sources, target, driver):
    raise nirflow.DataError(f"give --rig-id {driver.run.options.rig_id + 1}")

nirflow.api.convert_sources = convert_sources
print(Job({"source": "a", "target": "b", "rig_id": "3"}).options.rig_id)
try:
    nirflow.convert("a", "b", rig_id=4)
except nirflow.DataError as error:
    print(error)
nirflow.cli.main(["convert", "a", "b", "--rig-id", "6"])
"""


def test_a_new_option_is_one_line(tmp_path):
    run = subprocess.run([sys.executable, "-c", NEW_OPTION], capture_output=True, text=True, cwd=tmp_path)
    assert (run.stdout, run.stderr) == ("3\ngive `rig_id=5`\n", "error: give --rig-id 7\n")


def test_help_shows_the_options_and_each_command_refuses_those_of_others(graph_file, tmp_path):
    assert {"stages", "dt", "storage_options"} < set(inspect.signature(nirflow.convert).parameters)
    assert "--part-size SIZE" in cli("export", "--help").output
    with pytest.raises(nirflow.UsageError, match="convert has no option 'allow_partial'"):
        nirflow.convert(graph_file, tmp_path / "a.zarr", allow_partial=True)
    with pytest.raises(nirflow.UsageError, match="unknown key allow_partial"):
        Job({"source": "a", "target": "b", "allow_partial": True})


@pytest.mark.parametrize(
    ("message", "in_python", "in_a_job"),
    [
        ("--time-unit is not used", "`time_unit` is not used", "`time_unit` is not used"),
        ("it needs --memory 256MiB.", 'it needs `memory="256MiB"`.', "it needs `memory: 256MiB`."),
        ("--overwrite replaces it", "`overwrite=True` replaces it", "`overwrite: true` replaces it"),
        ("give --axes time,neuron, or --dt", 'give `axes="time,neuron"`, or `dt`', "give `axes: time,neuron`, or `dt`"),
        ("use `--stage cast`", 'use `stages="cast"`', "use `stages: cast`"),
        ("use --stage to-grid:dt=...", 'use `stages="to-grid:dt=..."`', "use `stages: to-grid:dt=...`"),
        ("or --retry-failed", "or `retry_failed=True`", "or `retry_failed=True`"),
        *[(same,) * 3 for same in ("/a/--dt and --dt.csv", "a--dt, '--dt', --dtx", "in `convert --overwrite`")],
    ],
)
def test_a_flag_is_spelled_for_the_interface_and_a_users_text_is_not(message, in_python, in_a_job):
    assert spell(message) == in_python and spell(in_python) == in_python
    with spelling_for("job", "python"):
        assert spell(message) == in_a_job
    with spelling_for("command line"):
        assert spell(message) == message


def test_each_interface_names_the_missing_option_and_stores_do_not_differ(tmp_path):
    np.save(source := tmp_path / "a.npy", np.eye(4, dtype=bool))
    assert "give --dt (such as 1ms)" in cli("convert", source, tmp_path / "a.zarr").output
    with pytest.raises(nirflow.DataError, match=r"give `dt` \(such as 1ms\)"):
        nirflow.convert(source, tmp_path / "a.zarr")
    (tmp_path / "t.csv").write_text("neuron,time_ms\n0,5\n")
    (result,) = nirflow.convert(tmp_path / "t.csv", tmp_path / "python.zarr").results
    assert "`t_max` is" in str(result.findings)
    assert "--t-max is" in cli("convert", tmp_path / "t.csv", tmp_path / "cli.zarr").output
    assert (tmp_path / "python.zarr/zarr.json").read_bytes() == (tmp_path / "cli.zarr/zarr.json").read_bytes()
    (tmp_path / "t.csv").write_text("neuron,time_ms\n0,6\n")
    (failure,) = work_on({"source": tmp_path / "t.csv", "target": tmp_path / "cli.zarr", "settle": 0}).failures
    assert failure.reason.endswith("the source has changed since this was made; `overwrite: true` replaces it")


def test_a_mapping_is_a_job_and_may_hold_python_objects(recording_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    halve = nirflow.stage(lambda values: values / 2, on="*/v")
    job = {"source": [recording_file], "target": "half.zarr", "settle": 0, "stages": [halve], "memory": 2**30}
    assert work_on(job).results[0].verified
    assert np.array_equal(nirflow.open("half.zarr")["lif1"]["v"], nirflow.open(recording_file)["lif1"]["v"][:] / 2)
    wrong = {"stage": "did you mean stages", "workers": "valid integer", "memory": "is not a size", "export": "export"}
    for key, message in wrong.items():
        with pytest.raises(nirflow.UsageError, match=message):
            Job(job | {key: "many"})


def test_every_function_takes_storage_options(s3, moto, recording_file, graph_file, monkeypatch):
    keys = {"key": "AKIAEXAMPLE", "secret": pydantic.SecretStr("hunter2-hunter2")}
    given = {"storage_options": keys | {"client_kwargs": {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}}}
    for name in s3server.KEYS.keys() - {"AWS_DEFAULT_REGION"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    nirflow.convert(recording_file, store := f"{s3}/a.zarr", **given)
    nirflow.write(nirflow.open(graph_file), f"{s3}/net.nir", **given)
    nirflow.export(store, f"{s3}/parts", part_samples=5, graph=f"{s3}/net.nir", **given)
    assert nirflow.open(f"{s3}/parts", **given)["lif1"]["v"][11].shape == (200, 40)
    assert nirflow.verify(store, recording_file, **given).ok and nirflow.validate(store, **given).ok
    assert nirflow.diff(store, recording_file, **given) == [] and nirflow.compare(store, store, step="1ms", **given).ok
    assert nirflow.inspect(store, **given)["format"] == "zarr"
    assert nirflow.stage(f"delta:base={store}", **given).needs_base
    assert work_on({"source": store, "target": f"{s3}/b.h5", "settle": 0} | given).ok
    recorder = nirflow.record(f"{s3}/live.zarr", dt="1ms", **given)
    with pytest.raises(KeyError), recorder:
        recorder.append({"lif": {"v": np.ones((1, 2, 3))}})
        raise KeyError
    assert nirflow.recover(f"{s3}/live.zarr", **given).ok
    assert str(nirflow.DataError("sent AKIAEXAMPLE:hunter2-hunter2")) == "sent ***:***"
    with pytest.raises(nirflow.NirflowError, match="unexpected keyword argument .secrte"):
        nirflow.open(store, storage_options=given["storage_options"] | {"secrte": "x"})


def test_storage_options_go_only_to_the_urls_that_they_name():
    given = {"memory://": {"a": 1}, "memory://lab": {"b": 2}}
    with using_storage_options(given):
        found = [locate(f"memory://{name}/x").volume.credentials.options for name in ("lab", "lab2")]
    assert found == [{"b": 2}, {"a": 1}]
    with pytest.raises(nirflow.UsageError, match="no URL takes those for memory://lab"), using_storage_options(given):
        locate("memory://other")


@pytest.mark.parametrize(
    "typed", ["{key: a, secret:hunter2}", "{client_kwargs: {secret=hunter2}}", "{secret: *hunter2}"]
)
def test_a_slip_in_a_jobs_storage_options_shows_no_secret(typed, tmp_path):
    (tmp_path / "job.yaml").write_text(f"source: a\ntarget: memory://b\nstorage_options: {typed}\n")
    with pytest.raises(nirflow.UsageError, match="run together|undefined alias") as raised:
        Job(tmp_path / "job.yaml")
    assert "hunter2" not in str(raised.value)
