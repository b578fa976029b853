import json
import os
import re
import struct
import subprocess
import sys
import threading
from pathlib import Path

import distributed
import numpy as np
import pytest

import nirflow
import simulate
from nirflow.storage.arrays.base import ByteBudget
from nirflow.storage.model import stage_registry
from nirflow.storage.store import manifest
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.stages.apply import apply_stages
from nirflow.tasks.stages.base import StageContext
from nirflow.tasks.stages.specs import from_record
from support import ROOT, bits, cli, command, files

VOLTAGES = simulate.layer(40, 400, 64)[0]
RECORDING = {"lif": {"v": nirflow.Grid(VOLTAGES, 1e-3, 0.5)}}
TIMES = (500 + np.arange(400)) * 1e-3


def applied(folder, call, memory="1GiB", **options):
    nirflow.write(
        RECORDING,
        folder / "t.zarr",
        stages=[nirflow.stage(call, **options)],
        overwrite=True,
        verify=True,
        memory=memory,
    )
    return nirflow.open(folder / "t.zarr")["lif"]


@pytest.mark.parametrize(
    ("call", "options", "expected"),
    [
        (np.tanh, {}, np.tanh(VOLTAGES)),
        (lambda x: x.cumsum(axis=1)[..., :3] > 9, {}, VOLTAGES.cumsum(axis=1)[..., :3] > 9),
        (lambda x, t: x * t[:, None], {"times": True}, VOLTAGES * TIMES[:, None]),
        (lambda x, t: x * t[:, None], {"times": True, "stepwise": True}, VOLTAGES * TIMES[:, None]),
        (
            lambda x: x.max(axis=(1, 2)),
            {"stepwise": True, "shape_in": "4x4x4", "shape_out": 4},
            VOLTAGES.reshape(40, 400, 16, 4).max(axis=2),
        ),
        (lambda t: np.stack([t, -t], axis=1), {"data": False}, np.tile(np.stack([TIMES, -TIMES], axis=1), (40, 1, 1))),
        (lambda x: x[:, ::4], {"dt": "4ms"}, VOLTAGES[:, ::4]),
    ],
)
@pytest.mark.parametrize("memory", ["200MiB", "1GiB"])
def test_a_function_makes_a_new_grid(call, options, expected, memory, tmp_path):
    grid = applied(tmp_path, call, memory, **options)["v"]
    assert bits(grid.data) == bits(expected) and (grid.dt, grid.t0) == (0.004 if "dt" in options else 0.001, 0.5)


def test_the_output_may_go_beside_the_input(tmp_path):
    node = applied(tmp_path, np.negative, into="minus")
    assert bits(node["v"].data) == bits(VOLTAGES) and bits(node["minus"].data) == bits(-VOLTAGES)
    assert nirflow.open(tmp_path / "t.zarr").provenance.full_copy


@pytest.mark.parametrize(("options", "trials"), [({}, 1), ({"shape_out": 64, "dtype": "float32"}, 0)])
def test_planning_takes_one_trial_call_unless_the_output_is_declared(options, trials, tmp_path):
    calls = []
    stage = nirflow.stage(lambda x: calls.append((x.shape[1:], threading.current_thread().name)) or x, **options)
    nirflow.write(RECORDING, tmp_path / "t.zarr", stages=[stage], dry_run=True)
    assert len(calls) == trials
    nirflow.write(RECORDING, tmp_path / "t.zarr", stages=[stage], workers=2)
    assert {shape for shape, _ in calls} == {(400, 64)} and calls[-1][1].startswith("nirflow")


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (lambda x: x[..., :5], {"shape_out": 7}, r"gave the shape \(20, 400, 5\); expected \(20, 400, 7\)"),
        (lambda x: x[:1], {}, r"gave the shape \(1, 400, 64\); expected \(20, 400, 64\)"),
        (lambda x: x[:, 1:], {}, r"gave the shape \(20, 399, 64\); expected \(20, 400, 64\)"),
        (
            lambda x: x if x[0, 0, 0] == VOLTAGES[0, 0, 0] else x[..., 1:],
            {},
            r"samples 20:40: the function gave the shape",
        ),
        (lambda x: x if x[0, 0, 0] == VOLTAGES[0, 0, 0] else x > 0, {}, "gave the dtype bool; expected float32"),
        (lambda x: x.tolist(), {}, "gave a list; expected an array"),
        (lambda x: None, {}, "gave a NoneType"),
        (lambda x: 1 / 0, {}, "raised ZeroDivisionError"),
        (np.tanh, {"shape_in": "3x3"}, r"shape_in is \(3, 3\), but a step has the shape \(64,\)"),
    ],
)
def test_every_output_is_checked(call, options, message, tmp_path):
    with pytest.raises(nirflow.DataError, match=f"function on lif/v.*{message}"):
        applied(tmp_path, call, **options)
    assert not files(tmp_path)


def test_a_sample_that_does_not_fit_is_refused_unless_the_function_goes_step_by_step(tmp_path):
    long = {"lif": {"v": nirflow.Grid(np.broadcast_to(VOLTAGES[0, :1], (1, 300_000, 64)), 1e-3)}}
    with pytest.raises(nirflow.DataError, match="a whole sample of lif/v for a function.*needs `memory="):
        nirflow.write(long, tmp_path / "t.zarr", stages=[np.negative], memory="200MiB")
    nirflow.write(long, tmp_path / "t.zarr", stages=[nirflow.stage(np.negative, stepwise=True)], memory="200MiB")
    assert bits(nirflow.open(tmp_path / "t.zarr")["lif"]["v"].data[0, -1]) == bits(-VOLTAGES[0, 0])


def test_a_keras_layer_is_inferred_without_a_call(tmp_path):
    script = """
import sys, keras, numpy as np, nirflow
values = np.random.default_rng(0).random((6, 50, 16), "f4")
recording = {"lif": {"v": nirflow.Grid(values, 1e-3)}}

class Unwilling(keras.layers.Dense):
    def call(self, x):
        raise RuntimeError

plan = nirflow.write(recording, "t.zarr", stages=[Unwilling(3)], dry_run=True)
assert plan.stages[0]["applied"]["lif/v"] == {"shape": [6, 50, 3], "dtype": "float32"}
dense, conv = keras.layers.Dense(3), keras.layers.Conv2D(2, 3)
per_step = nirflow.stage(conv, stepwise=True, shape_in=(4, 4, 1))
for stage, expected in [
    (dense, lambda: dense(values)),
    (per_step, lambda: conv(values.reshape(-1, 4, 4, 1)).reshape(6, 50, 2, 2, 2)),
]:
    nirflow.write(recording, "t.zarr", stages=[stage], overwrite=True, verify=True)
    assert np.allclose(nirflow.open("t.zarr")["lif"]["v"].grid(), expected(), atol=1e-6)
before = nirflow.stage(dense).options()
assert nirflow.stage(dense).options() == before
dense.set_weights([weight + 1 for weight in dense.get_weights()])
assert nirflow.stage(dense).options() != before
"""
    environment = os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


FILTERS = (
    "import numpy as np\nGAIN = 2\ndef helper(x):\n    return x * GAIN\ndef louder(x):\n    return helper(np.abs(x))\n"
)


@pytest.mark.parametrize(("old", "new"), [("GAIN = 2", "GAIN = 3"), ("x * GAIN", "x + GAIN"), ("np.abs", "np.sin")])
def test_editing_a_function_invalidates_its_results(old, new, recording_file, tmp_path):
    call = (
        "convert",
        recording_file,
        tmp_path / "t.zarr",
        "--stage",
        f"function:call={tmp_path}/filters.py:louder,on=v",
        "--overwrite",
    )
    outcomes = []
    for text in (FILTERS, "# a comment\n" + FILTERS, FILTERS.replace(old, new)):
        (tmp_path / "filters.py").write_text(text)
        outcomes.append(cli(*call).output.split()[0])
    assert outcomes == ["converted", "unchanged", "converted"]


def test_functions_and_encodings_run_on_distributed_workers(recording_file, tmp_path):
    (tmp_path / "filters.py").write_text(FILTERS)
    stages = [
        nirflow.stage(f"function:call={tmp_path}/filters.py:louder,on=v"),
        nirflow.stage("quantize:max_error=0.01"),
    ]
    grid = apply_stages(nirflow.open(recording_file), stages, StageContext(Engine(), ByteBudget(0)))[0]["lif1"]["v"]
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None):
        remote = grid.to_dask().compute()
    assert np.abs(remote - 2 * np.abs(nirflow.open(recording_file)["lif1"]["v"].grid())).max() <= 0.0100001


def test_a_stored_document_never_causes_an_import(tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    nirflow.write(RECORDING, source := tmp_path / "in.zarr")
    nirflow.convert(source, store := tmp_path / "t.zarr", stages=["gzip"])
    root = json.loads((store / "zarr.json").read_text())
    trap = json.dumps({"name": "function", "version": 1, "options": {"call": f"{tmp_path}/trap.py:x"}})[1:-1]
    body = json.loads(
        re.sub(r'"name": "gzip", "version": 1, "options": {[^}]*}', trap, json.dumps(root["attributes"]["nirflow"]))
    )
    del body["checksum"]
    root["attributes"]["nirflow"] = body | {"checksum": manifest._checksum(body)}
    (store / "zarr.json").write_text(json.dumps(root))
    assert "function, which is no encoding" in cli("convert", store, tmp_path / "u.h5").output
    assert cli("verify", store, "--against", source).exit_code == 1
    with pytest.raises(nirflow.DataError, match="a store cannot have us run"):
        from_record(json.loads(f"{{{trap}}}"))
    assert not (tmp_path / "sprung").exists()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """In which the plug-in is installed, just as the docs show it."""
    folder, page = tmp_path_factory.mktemp("plugin"), (ROOT / "docs/stages.md").read_text()
    for name in ("pyproject.toml", "nirflow_sign.py", "nirflow_rig.py"):
        (folder / name).write_text(text := (ROOT / "examples/plugin" / name).read_text())
        assert text in page
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "-q", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", site := tmp_path_factory.mktemp("site"), folder], check=True)
    return os.environ | {"PYTHONPATH": str(site)}


def test_the_format_from_the_docs_converts(environment, tmp_path):
    values = np.random.default_rng(0).integers(-999, 999, (1, 50_000, 24), "<i2")
    (source := tmp_path / "a.rig").write_bytes(struct.pack("<4sIQd", b"RIG1", 24, 50_000, 1e-4) + values.tobytes())
    assert command("convert", source, tmp_path / "a.zarr", "--verify", env=environment).returncode == 0
    stored = nirflow.open(tmp_path / "a.zarr")["rig"]["v"]
    assert stored.dt == 1e-4 and np.array_equal(stored.grid(), values)
    os.truncate(source, 1000)
    assert "a.rig: the file is truncated" in command("convert", source, tmp_path / "b.zarr", env=environment).stderr


@pytest.mark.xdist_group("prefect")
def test_the_stage_from_the_docs_is_used_in_a_job(environment, recording_file, tmp_path, served_home):
    subprocess.run(
        [sys.executable, "-c", "import nirflow.testing; nirflow.testing.check_stage('sign')"],
        env=environment,
        check=True,
    )
    (tmp_path / "filters.py").write_text("def centred(x):\n    return x - 0.5\n")
    (tmp_path / "job.yaml").write_text(
        'source: rec.h5\ntarget: out\nstages: ["function:call=filters.py:centred,on=v", "sign:size=2"]\n'
    )
    result = command("run", tmp_path / "job.yaml", env=environment | {"PREFECT_HOME": str(served_home)})
    assert result.returncode == 0 and "verified" in result.stdout, result.stderr
    assert "install or register" in cli("convert", tmp_path / "out/rec.h5.zarr", tmp_path / "back.h5").output
    assert command("convert", tmp_path / "out/rec.h5.zarr", tmp_path / "back.h5", env=environment).returncode == 0
    voltages = nirflow.open(recording_file)["lif1"]["v"].grid()
    assert np.array_equal(nirflow.open(tmp_path / "back.h5")["lif1"]["v"].grid(), np.where(voltages - 0.5 < 0, -2, 2))


HALVES = """
import dataclasses, nirflow

@dataclasses.dataclass(frozen=True, kw_only=True)
class Half(nirflow.ArrayStage):
    name, lossy = "half", True

    def aims_at(self, path):
        return super().aims_at(path)

    def forward(self, data):
        return (data * {}).astype("f2"), {{}}

    def backward(self, data, metadata):
        return data * {}
"""


def test_an_edit_to_a_plug_in_is_noticed(recording_file, tmp_path, monkeypatch):
    def install(forward, backward):
        exec(HALVES.format(forward, backward), names := {"__name__": "__main__"})
        monkeypatch.setattr(stage_registry, "_registered", {"half": names["Half"]})
        return nirflow.stage("half").to_json()

    def convert(**options):
        return nirflow.convert(recording_file, tmp_path / "t.zarr", stages=["half"], **options).counts

    assert install(1, 1) == install(1, 1)
    assert (convert(), convert()) == ({"converted": 1}, {"unchanged": 1})
    install(1, 2)
    with pytest.raises(nirflow.DataError, match="the stage half has changed: it reads lif1/v with an error of"):
        nirflow.verify(tmp_path / "t.zarr", recording_file)
    install(0.5, 2)
    with pytest.raises(nirflow.TargetError, match="the code of a stage has changed"):
        convert()
    assert (
        convert(overwrite=True) == {"converted": 1}
        and nirflow.verify(tmp_path / "t.zarr", recording_file, allow_partial=True).ok
    )
