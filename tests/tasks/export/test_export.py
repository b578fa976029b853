import json
import os
import shutil
import signal
import sqlite3
import subprocess
import time

import nir
import numpy as np
import pytest
from attrs import evolve
from hypothesis import given, settings, strategies as st

import nirflow
import simulate
from benchmarks.race import peak_memory
from nirflow.flows.jobfile.model import Job
from nirflow.storage.arrays.base import InMemory
from support import NIRFLOW, SOAK, cli, files, one_observable

RUNS = [("a", "1", 3), ("a", "2", 1), ("a", "10", 4), ("b", "1", 2)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for seed, (chip, run, samples) in enumerate(RUNS):
        (folder / chip).mkdir(exist_ok=True)
        nir.write_data(folder / chip / f"{run}.h5", simulate.recording(samples, 100, 12, seed))
    return folder


def expected(which=1):
    return np.concatenate([simulate.layer(run[2], 100, 12, seed)[which] for seed, run in enumerate(RUNS)])


def columns(document):
    return {name: column.read().tolist() for name, column in document.sample_columns.items()}


def labelled(path, labels, dt=1e-3, neurons=2, steps=5, dtype=bool):
    values = (np.arange(len(labels) * steps * neurons).reshape(-1, steps, neurons) % 3).astype(dtype)
    extras = {"sample_columns": {"label": InMemory(np.array(labels))}}
    nirflow.write(nirflow.Document("recording", {"lif": {"x": nirflow.Grid(values, dt)}}, extras), path)
    return values


@pytest.mark.parametrize("suffix", ["zarr", "h5", "npz", "parquet"])
def test_recordings_are_joined_and_each_sample_keeps_its_origin(suffix, runs, tmp_path):
    target = tmp_path / f"all.{suffix}"
    result = cli("export", runs / "{chip}/{run}.h5", target, "--verify")
    assert result.exit_code == 0 and "converted 10 samples from" in result.output
    joined = nirflow.open(target)
    assert (joined["lif1"]["v"].grid() == expected(0)).all() and (joined["lif1"]["spikes"].grid() == expected()).all()
    assert (joined["output"]["spikes"].grid(dt=1e-3) == expected()).all()
    origins = [(f"{chip}/{run}.h5", chip, run, index) for chip, run, samples in RUNS for index in range(samples)]
    assert list(zip(*map(columns(joined).get, ("source_file", "chip", "run", "source_index")))) == origins
    assert nirflow.export(runs / "{chip}/{run}.h5", target).counts == {"unchanged": 1}
    if suffix == "h5":
        assert (nir.read_data(target).nodes["lif1"].observables["v"].data == expected(0)).all()


def test_a_selection_is_filtered_and_staged(runs, place):
    report = nirflow.export(
        f"{runs}/{{chip}}/{{run}}.h5",
        f"{place}/part.zarr",
        observables="spikes",
        samples="0:2",
        time="20ms:60ms",
        where=["chip=a", "run!=2"],
        stages=["to-grid:dt=2ms"],
        verify=True,
    )
    joined, wanted = nirflow.open(f"{place}/part.zarr"), expected()[[0, 1, 4, 5], 20:60].reshape(4, 20, 2, 12).sum(2)
    assert list(joined["lif1"]) == ["spikes"] and not report.results[0].full_copy
    assert (joined["lif1"]["spikes"].grid() == wanted).all() and (joined["output"]["spikes"].grid() == wanted).all()
    assert columns(joined)["run"] == ["1", "1", "10", "10"] and columns(joined)["source_index"] == [0, 1, 0, 1]


def test_labels_follow_their_samples_and_narrow_types_are_widened(tmp_path):
    first, second = labelled(tmp_path / "in/1.h5", [5, 7, 5]), labelled(tmp_path / "in/2.zarr", [7, 9], dtype="u1")
    nirflow.export(tmp_path / "in", tmp_path / "out.h5", where="label=5+9")
    joined = nirflow.open(tmp_path / "out.h5")
    assert columns(joined) == {"source_file": ["1.h5", "1.h5", "2.zarr"], "source_index": [0, 2, 1], "label": [5, 5, 9]}
    assert (joined["lif"]["x"].grid() == np.concatenate([first[[0, 2]], second[1:]])).all()
    nirflow.export(tmp_path / "in", tmp_path / "parts", part_samples=3)
    assert nirflow.open(tmp_path / "parts/part-00000.zarr")["lif"]["x"].data.dtype == "u1"
    shutil.rmtree(tmp_path / "parts/part-00001.zarr")
    assert nirflow.verify(tmp_path / "parts", check=False).counts == {"verified": 1, "failed": 1}
    nirflow.export(tmp_path / "out.h5", tmp_path / "again.zarr", samples=[2, 0])
    assert columns(nirflow.open(tmp_path / "again.zarr"))["source_index"] == [1, 0]


def test_events_of_different_lengths_keep_their_ends(tmp_path):
    for number, t_max in enumerate((0.1, 0.3)):
        events = nir.EventData(np.array([[1, -1]]), np.array([[t_max / 2, np.inf]]), 2, t_max)
        nir.write_data(tmp_path / f"{number}.h5", one_observable(events))
    for _ in range(2):  # the second time, the result lies among the sources
        nirflow.export(tmp_path / "*.h5", tmp_path / "all.h5", verify=True)
    joined = nirflow.open(tmp_path / "all.h5")
    assert joined["lif"]["x"].t_max == 0.3 and columns(joined)["t_max"] == [0.1, 0.3]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"dt": 2e-3}, "lif/x has the dt 0.002, but 0.001 in"),
        ({"neurons": 3}, "lif/x has the neurons (3,), but (2,) in"),
        ({"steps": 6}, "lif/x has the steps 6, but 5 in"),
        ({"labels": [b"a"]}, "label has the rows text"),
    ],
)
def test_sources_that_do_not_fit_are_refused_by_name_before_anything_is_written(other, message, tmp_path):
    labelled(tmp_path / "in/1.h5", [1])
    labelled(tmp_path / "in/2.h5", **{"labels": [1]} | other)
    result = cli("export", tmp_path / "in", tmp_path / "out", "--part-samples", 1)
    assert result.exit_code == 1 and f"2.h5: {message}" in result.output and "1.h5" in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--where", "chip=a+z"], 1, "no source has the chip z; there are a, b"),
        (["--where", "source_index=99"], 1, "nothing to export"),
        (["--time", "1s:2s"], 1, "starts after the recording's end, at 0.1 s"),
        (["--where", "chp=a"], 1, "no column chp to filter on; there are source_file, chip, run, source_index"),
        (["--where", "chip>a"], 2, "is not a condition"),
        (["--nodes", "lif9"], 1, "finds no 'lif9' among the nodes"),
        (["--part-size", "1MB"], 2, "parts go into a folder"),
    ],
)
def test_a_wrong_choice_gets_a_message(arguments, code, message, runs, tmp_path):
    result = cli("export", runs / "{chip}/{run}.h5", tmp_path / "out.zarr", *arguments)
    assert result.exit_code == code and message in result.output and not files(tmp_path)


@settings(max_examples=8)
@given(samples=st.none() | st.integers(1, 11), size=st.integers(1, 40_000))
def test_parts_hold_every_sample_once_and_keep_to_their_size(samples, size, runs, tmp_path_factory):
    nirflow.export(runs, target := tmp_path_factory.mktemp("parts"), part_size=size, part_samples=samples)
    parts = [nirflow.open(target / name) for name in json.loads((target / "_SUCCESS").read_text())]
    assert (np.concatenate([part["output"]["spikes"].grid(dt=1e-3) for part in parts]) == expected()).all()
    for part in parts:
        count, events = part["lif1"]["v"].n_samples, part["output"]["spikes"]
        nbytes = count * 100 * 12 * 5 + events.idx.nbytes + events.time.nbytes
        assert count <= (samples or 10) and (count == 1 or nbytes <= size)


def test_finished_parts_are_kept_stale_ones_are_refused_and_the_graph_is_carried(runs, tmp_path):
    nir.write(graph := tmp_path / "net.nir", simulate.network(12))
    options = {"part_samples": 4, "graph": graph, "to": "h5", "stages": ["to-events:on=lif1/spikes"]}
    target = tmp_path / "out"
    assert nirflow.export(runs, target, **options).counts == {"converted": 4}
    assert not nirflow.diff(graph, target / "_graph.nir")
    (target / "part-00001.h5").unlink()
    assert nirflow.export(runs, target, **options).counts == {"unchanged": 3, "converted": 1}
    before = files(target)
    with pytest.raises(nirflow.TargetError, match="such as part-00002.h5"):
        nirflow.export(runs, target, **options | {"part_samples": 5, "overwrite": True})
    assert files(target) == before


def test_an_encoding_applies_to_the_joined_arrays(runs, tmp_path):
    nirflow.export(runs, tmp_path / "q.zarr", stages=["quantize:max_error=0.01,on=v"], verify=True)
    assert 0 < np.abs(nirflow.open(tmp_path / "q.zarr")["lif1"]["v"].grid() - expected(0)).max() <= 0.01


def test_neuron_columns_follow_a_selection_and_must_agree(tmp_path):
    grid = nirflow.Grid(np.eye(3, dtype=bool)[None], 1e-3)
    for name, ids in (("a", [7, 8, 9]), ("b", [7, 8, 10])):
        document = nirflow.Document("recording", {"lif": {"x": grid}})
        extras = {"neuron_columns": {"lif": {"id": InMemory(np.array(ids))}}}
        nirflow.write(evolve(document, extras=extras), tmp_path / f"in/{name}.h5")
    with pytest.raises(nirflow.DataError, match="b.h5: its neurons differ from those of .*a.h5 in the column lif/id"):
        nirflow.export(tmp_path / "in", tmp_path / "out.zarr")
    nirflow.export(tmp_path / "in", tmp_path / "out.zarr", stages=["select:neurons=1+0"])
    assert nirflow.open(tmp_path / "out.zarr").neuron_columns["lif"]["id"].read().tolist() == [8, 7]


def test_a_range_in_a_job_is_not_taken_for_minutes_and_seconds(tmp_path):
    (tmp_path / "job.yaml").write_text("name: 007\nsource: a\ntarget: b.zarr\nexport:\n  samples: 10:20\n")
    job = Job(str(tmp_path / "job.yaml"))
    assert (job.name, job.export.samples) == ("007", "10:20")


@pytest.mark.xdist_group("prefect")
def test_a_job_that_joins_many_recordings_survives_a_kill_within_its_memory(tmp_path, served_home):
    count, limit = (1000, 384 * 2**20) if SOAK else (150, 320 * 2**20)
    (tmp_path / "runs").mkdir()
    for seed in range(4):
        nir.write_data(tmp_path / f"runs/{seed}.h5", simulate.recording(4, 500, 64, seed))
    for number in range(4, count):
        shutil.copy(tmp_path / f"runs/{number % 4}.h5", tmp_path / f"runs/{number}.h5")
    (job := tmp_path / "job.yaml").write_text(
        f"name: join\nsource: runs/{{run}}.h5\ntarget: out\nmemory: {limit}\nsettle: 0\nexport: {{part_samples: 100}}\n"
    )
    plain = ["export", tmp_path / "runs/{run}.h5", tmp_path / "out", "--part-samples", "100"]
    with subprocess.Popen([NIRFLOW, *(["run", job] if SOAK else plain)], start_new_session=True) as first:
        while first.poll() is None and not (tmp_path / "out/part-00000.zarr/zarr.json").exists():
            time.sleep(0.005)
        os.killpg(first.pid, signal.SIGKILL)
    assert not (tmp_path / "out/_SUCCESS").exists()
    kept = (tmp_path / "out/part-00000.zarr/zarr.json").stat().st_mtime_ns
    assert peak_memory(NIRFLOW, "run", job) < limit
    assert (tmp_path / "out/part-00000.zarr/zarr.json").stat().st_mtime_ns == kept
    parts = [nirflow.open(tmp_path / "out" / name) for name in json.loads((tmp_path / "out/_SUCCESS").read_text())]
    assert [run for part in parts for run in columns(part)["run"][::4]] == list(map(str, range(count)))
    assert (parts[-1]["lif1"]["v"].grid(samples=slice(96, 100)) == simulate.layer(4, 500, 64, (count - 1) % 4)[0]).all()
    with sqlite3.connect(served_home / "prefect.db") as database:
        assert ("COMPLETED",) in database.execute("select state_type from flow_run where name like 'join %'")


def test_a_field_may_be_a_number(runs, tmp_path):
    nirflow.export(f"{runs}/{{chip}}/{{run:d}}.h5", tmp_path / "t.zarr", where="run=010+2")
    assert columns(nirflow.open(tmp_path / "t.zarr"))["run"] == [2, 10, 10, 10, 10]
    with pytest.raises(nirflow.DataError, match="the field chip is to be a whole number, but here it is 'a'"):
        nirflow.export(f"{runs}/{{chip:d}}/{{run}}.h5", tmp_path / "u.zarr")


def test_files_that_narrowly_miss_a_pattern_are_counted(tmp_path):
    for name in ("digit0_run1.h5", "digit1-run2.h5", "digit1_run3.h5.zarr"):
        labelled(tmp_path / "in" / name, [1])
    skipped, done = nirflow.export(tmp_path / "in/digit{digit}_run{run}.h5", tmp_path / "t.zarr").results
    assert (skipped.outcome, done.outcome) == ("skipped", "converted")
    assert "leaves out 1 " in skipped.reason and skipped.reason.endswith("digit1-run2.h5")
    output = cli("export", tmp_path / "in/digit{digit}_run3.h5", tmp_path / "u.zarr").output
    assert "digit{digit}_run3.h5: no file matches this pattern; the names here end in .zarr" in output


@pytest.mark.parametrize("to", ["zarr", "h5", "npz", "parquet"])
def test_a_folder_of_parts_opens_as_one_dataset(to, runs, tmp_path):
    nirflow.export(f"{runs}/{{chip}}/{{run:d}}.h5", tmp_path / "out", part_samples=3, to=to)
    whole, order = nirflow.open(tmp_path / "out"), [9, 2, 3, 0, 7]
    assert columns(whole)["run"] == [int(run) for _, run, samples in RUNS for _ in range(samples)]
    voltages, spikes = nirflow.Dataset(whole["lif1"]["v"], whole["output"]["spikes"], dt=1e-3)[order]
    assert np.array_equal(voltages, expected(0)[order]) and np.array_equal(spikes, expected()[order])
    lost = tmp_path / f"out/part-00001.{to}"
    lost.rename(tmp_path / "elsewhere")
    with pytest.raises(nirflow.DataError, match=f"{lost.name}: no such file"):
        nirflow.open(tmp_path / "out")


def test_too_many_sources_are_refused_with_the_memory_that_all_of_them_need(runs, tmp_path, monkeypatch):
    monkeypatch.setattr("nirflow.tasks.export.run._PER_ARRAY", 2 * 2**20)
    with pytest.raises(nirflow.DataError, match="the list of 4 sources cannot be split") as raised:
        nirflow.export(runs, tmp_path / "t.zarr", memory="144MiB")
    assert nirflow.export(runs, tmp_path / "t.zarr", memory=str(raised.value).split('"')[-2]).ok
