"""What an export makes of sources that differ, of its choices, and of a reader that is wrong."""

import json
import os

import numpy as np
import pytest

import nirflow
from nirflow import Events, Grid
from nirflow.storage.arrays.base import InMemory
from nirflow.storage.formats.hdf5.chunked import Hdf5Array
from support import cli, files

PIXEL = [("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", "?")]


def save(place, observable, name="x", **extras):
    nirflow.write(nirflow.Document("recording", {"lif": {name: observable}}, extras), place)


def labelled(place, labels):
    save(place, Grid(np.ones((len(labels), 2, 1)), 1e-3), sample_columns={"label": InMemory(np.array(labels))})


def events(times, t_max, **more):
    return Events(idx=[0] * len(times), time=np.array(times), offsets=[0, len(times)], n_neurons=1, t_max=t_max, **more)


def test_cameras_of_two_shapes_need_a_sensor_and_then_share_one_numbering(tmp_path):
    for name, corner in (("a", (33, 32)), ("b", (32, 33))):
        np.save(tmp_path / f"{name}.npy", np.array([(5, 7, 10, 0), (*corner, 20, 1)], PIXEL))
    with pytest.raises(nirflow.DataError, match=r"\(2, 34, 33\), but \(2, 33, 34\) in .*a.npy.*`sensor`"):
        nirflow.export(tmp_path / "*.npy", tmp_path / "all.zarr")
    nirflow.export(tmp_path / "*.npy", tmp_path / "all.zarr", sensor="34x34")
    spikes = nirflow.open(tmp_path / "all.zarr")["neurons"]["spikes"]
    assert spikes.neuron_shape == (2, 34, 34) and spikes.idx.read()[::2].tolist() == [7 * 34 + 5] * 2


def test_shapes_also_count_after_to_events(tmp_path):
    for number, shape in enumerate([(2, 3), (3, 2)]):
        save(tmp_path / f"in/{number}.zarr", Grid(np.ones((1, 2, *shape), bool), 1e-3))
    with pytest.raises(nirflow.DataError, match=r"neurons \(3, 2\), but \(2, 3\)"):
        nirflow.export(tmp_path / "in", tmp_path / "all.zarr", stages=["to-events"])


@pytest.mark.parametrize(
    ("kinds", "joined"),
    [
        (["signal", "signal"], "signal"),
        (["spikes", "unknown"], "unknown"),
        ([None, "spikes"], "unknown"),
        (["unknown", "spikes", "signal"], None),
    ],
)
def test_a_join_keeps_a_kind_only_if_all_have_it(kinds, joined, tmp_path):
    for number, kind in enumerate(kinds):
        save(tmp_path / f"in/{number}.zarr", Grid(np.full((1, 2, 2), 3.0), 1e-3, kind=kind))
    report = nirflow.export(tmp_path / "in", tmp_path / "out", part_samples=1, check=False)
    if joined is None:
        assert "the kind signal, but spikes in" in report.failures[0].reason and "1.zarr" in report.failures[0].reason
    else:
        assert [nirflow.open(result.target)["lif"]["x"].kind for result in report.results] == [joined] * 2


@pytest.mark.parametrize("to", ["zarr", "h5", "csv"])
def test_silent_counted_and_valued_sources_join_exactly_through_to_events(to, tmp_path):
    grids = np.zeros((3, 5, 3))
    grids[1, 1, 1], grids[2, 3, 2], grids[2, 4, 0] = 2, 0.5, 7
    for number, grid in enumerate(grids):
        save(tmp_path / f"in/{number}.zarr", Grid(grid[None], 1e-3), "spikes")
    nirflow.export(tmp_path / "in", tmp_path / "out", stages=["to-events"], part_samples=1, to=to, verify=True)
    assert np.array_equal(nirflow.open(tmp_path / "out")["lif"]["spikes"].grid(1e-3), grids)


def test_a_signals_events_stay_the_cells_of_their_grids_and_are_not_joined_to_readings(tmp_path):
    grids = np.array([[0, 2.5, 0, 1], [0, 0, 0, 0], [1, 0, 0, 1]]).reshape(3, 1, 4, 1)
    for number, dtype in enumerate(("f8", "f4", "u1")):
        save(tmp_path / f"in/{number}.zarr", Grid(grids[number].astype(dtype), 1e-3), "v")
    nirflow.export(tmp_path / "in", tmp_path / "all.zarr", stages=["to-events"])
    assert np.array_equal(nirflow.open(tmp_path / "all.zarr")["lif"]["v"].grid(1e-3), grids[:, 0])
    save(tmp_path / "in/3.zarr", events([1], 4e-3, value=[2.0], time_unit=1e-3), "v")
    with pytest.raises(nirflow.DataError, match="3.zarr: lif/v has the values of readings that hold on"):
        nirflow.export(tmp_path / "in", tmp_path / "other.zarr", stages=["to-events"])


def test_counts_keep_their_size_beside_values_of_a_narrow_type(tmp_path):
    for number, cell in enumerate((np.uint16(3001), np.float16(0.5))):
        save(tmp_path / f"in/{number}.zarr", Grid(np.full((1, 1, 1), cell), 1e-3), "spikes")
    nirflow.export(tmp_path / "in", tmp_path / "all.zarr", stages=["to-events"])
    assert nirflow.open(tmp_path / "all.zarr")["lif"]["spikes"].grid(1e-3).ravel().tolist() == [3001, 0.5]


def test_a_signal_in_nirs_rows_stays_zero_between_its_values_in_parts_and_in_a_recording(tmp_path):
    grid = np.array([[0, 2.5, 0, 1], [1, 0, 0, 1]]).reshape(2, 4, 1)
    nirflow.write({"lif": {"v": Grid(grid, 1e-3)}}, tmp_path / "in.h5", stages=["to-events"])
    nirflow.export(tmp_path / "in.h5", tmp_path / "parts", part_samples=1)
    with nirflow.record(tmp_path / "live.zarr") as recorder:
        recorder.append(nirflow.open(tmp_path / "in.h5"))
    for name in ("live.zarr", "parts"):
        assert np.array_equal(nirflow.open(tmp_path / name)["lif"]["v"].grid(1e-3), grid)


@pytest.mark.parametrize("is_described", [True, False])
def test_csv_parts_open_as_one_whatever_their_own_rows_look_like(is_described, tmp_path):
    spikes = Events(
        idx=[0, 4, 1], time=[1.0, 0.25, 2.0], value=[3.0, 0.5, 1.0], offsets=[0, 0, 1, 3], n_neurons=5, t_max=3.0
    )
    columns = {"name": InMemory(np.array(["007", "7", "x"], object)), "gain": InMemory(np.array([1.0, 2.0, 2.5]))}
    save(tmp_path / "in.zarr", spikes, sample_columns=columns)
    nirflow.export(tmp_path / "in.zarr", tmp_path / "out", to="csv", part_samples=1)
    if not is_described:  # as the first release wrote them
        for part in (paths := sorted((tmp_path / "out").glob("*.csv"))):
            part.write_text("".join(f"{line.rpartition(',')[0]}\n" for line in part.read_text().splitlines()))
        (tmp_path / "out/_SUCCESS").write_text(json.dumps([part.name for part in paths]))
    whole = nirflow.open(tmp_path / "out")
    assert np.array_equal(whole["lif"]["x"].grid(0.25)[:, :9], spikes.grid(0.25)[:, :9])
    assert {name: whole.sample_columns[name].read().tolist() for name in columns} == {
        name: column.read().tolist() for name, column in columns.items()
    }
    assert "t_max" not in whole.sample_columns


@pytest.mark.parametrize(
    ("labels", "where", "kept"),
    [
        (["CS+", "CS-", "CS"], "label!=CS+", ["CS-", "CS"]),
        (["CS+", "CS-", "CS"], "label=CS++CS-", ["CS+", "CS-"]),
        (["CS+", "CS-", "CS"], "label=CS- + CS+", ["CS+", "CS-"]),
        (["+1", "1", ""], "label=+1", ["+1"]),
        (["A+B", "C"], "label!=A+B", ["C"]),
        (["A+B", "A", "B"], r"label=A\+B", ["A+B"]),
        (["A+B", "A", "B"], "label=A + B", ["A", "B"]),
        (["a ", "b"], "label=a\\ ", ["a "]),
        ([1, 2, 3], "label=1+2", [1, 2]),
        ([True, False], "label=true", [True]),
        (np.float32([0.1, np.nan, 2]), "label!=0.1+nan", [2]),
    ],
)
def test_a_condition_keeps_the_samples_that_it_names(labels, where, kept, tmp_path):
    labelled(tmp_path / "in.zarr", labels)
    report = nirflow.export(tmp_path / "in.zarr", tmp_path / "out.zarr", where=where)
    assert nirflow.open(tmp_path / "out.zarr").sample_columns["label"].read().tolist() == kept
    assert not report.findings


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("label!=S02", "did you mean 's02'"),
        ("label!=s2", "did you mean 's02'"),
        ("label=s02+lefthand", "did you mean 'left hand'"),
        ("label!=a+b", r"did you mean 'A\+B'"),
        ("label!=A+B", r"write A\+B for that"),
        ("subject!=S01", "did you mean 's01'"),
    ],
)
def test_a_value_that_nearly_matches_is_refused(where, message, tmp_path):
    labelled(tmp_path / "in/s01.zarr", ["s02", "left hand", "A+B", "A"])
    result = cli("export", tmp_path / "in/{subject}.zarr", tmp_path / "out.zarr", "--where", where)
    assert result.exit_code == 1 and message in result.output
    assert not (tmp_path / "out.zarr").exists()


def test_a_value_that_no_source_has_gets_one_warning_in_each_run(tmp_path):
    labelled(tmp_path / "in/a.zarr", [1])
    labelled(tmp_path / "in/b.zarr", [2, 3])
    for _ in range(2):
        (found,) = nirflow.export(tmp_path / "in", tmp_path / "out.zarr", where="label!=3+9").findings
        assert found.message == "`where`: no source has the label 9; there are 1, 2, 3"


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"samples": "0:1,5:9"}, '`samples="5:9"` picks no sample of any source'),
        ({"nodes": ""}, "finds no '' among the nodes"),
        ({"observables": "x,z"}, "finds no 'z' among the observables"),
        ({"nodes": "lif", "observables": "y"}, "finds no y in the nodes lif"),
        ({"time": "5s:6s"}, "starts after the end of every source"),
        ({"time": "-2s:-1s"}, "ends before the recording's start"),
        ({"time": "1s:1s"}, "is empty"),
        ({"stages": ["select:neurons=0+4:6"]}, "4:6 picks none of the 1 neurons"),
        ({"stages": ["select:samples=1:"]}, "1: picks none of the 1 samples"),
        ({"stages": ["select:time=5s:"]}, "starts after the recording's end"),
    ],
)
def test_a_choice_of_nothing_is_refused(choice, message, tmp_path):
    nirflow.write({"lif": {"x": events([0.5], 1.0)}, "out": {"y": events([0.5], 1.0)}}, tmp_path / "in.zarr")
    with pytest.raises(nirflow.NirflowError, match=message):
        nirflow.export(tmp_path / "in.zarr", tmp_path / "out.zarr", **choice)
    assert not (tmp_path / "out.zarr").exists()


def test_a_choice_needs_to_pick_something_only_in_one_source(tmp_path):
    labelled(tmp_path / "in/a.zarr", [1])
    labelled(tmp_path / "in/b.zarr", [2, 3, 4])
    nirflow.export(tmp_path / "in", tmp_path / "out.zarr", samples=":0:-1")
    assert nirflow.open(tmp_path / "out.zarr").sample_columns["label"].read().tolist() == [4, 3]
    nirflow.export(tmp_path / "in", tmp_path / "back.zarr", samples="::-1")
    assert nirflow.open(tmp_path / "back.zarr").sample_columns["label"].read().tolist() == [1, 4, 3, 2]
    for name, end in (("short", 1.0), ("long", 3.0)):
        save(tmp_path / f"{name}.h5", events([end - 0.5], end))
    nirflow.export(tmp_path / "*.h5", tmp_path / "late.zarr", time="2s:")
    assert nirflow.open(tmp_path / "late.zarr")["lif"]["x"].starts.tolist() == [0, 1, 1]


@pytest.mark.parametrize("more", [{}, {"time": "0s:20ms"}, {"part_samples": 1}])
def test_a_t_max_that_cuts_off_events_is_refused_before_anything_is_written(more, tmp_path):
    for name, time in (("a", 5), ("b", 90)):
        (tmp_path / f"{name}.csv").write_text(f"neuron,time_ms\n0,{time}\n")
    with pytest.raises(nirflow.DataError, match="b.csv.*`t_max`"):
        nirflow.export(tmp_path / "*.csv", tmp_path / "out", t_max="50ms", to="zarr", **more)
    assert not (tmp_path / "out").exists()


def test_an_option_is_reported_for_each_source_that_did_not_take_it_and_refused_if_none_did(tmp_path):
    save(tmp_path / "in/a.h5", events([0.5], 1.0))
    save(tmp_path / "in/b.h5", events([0.5], 2.0))
    (found,) = nirflow.export(tmp_path / "in", tmp_path / "out", t_max="1s", part_samples=1).findings
    assert found.code == "option-unused" and "b.h5, `t_max` is not used: the file states 2 s" in found.message
    with pytest.raises(nirflow.DataError, match="`t_max` is not used"):
        nirflow.export(tmp_path / "in", tmp_path / "other.zarr", t_max="3s")
    with pytest.raises(nirflow.DataError, match="`neurons` is not used"):
        nirflow.open(tmp_path / "out", neurons=7)


def test_all_else_that_a_source_holds_is_reported_and_so_is_an_idle_stage(tmp_path):
    save(tmp_path / "a.zarr", Grid(np.ones((1, 2, 2)), 1e-3), calibration={"gain": 3})
    (result,) = nirflow.export(tmp_path / "a.zarr", tmp_path / "out.zarr", stages=["to-events:on=y"]).results
    assert [(found.code, found.path) for found in result.findings] == [
        ("left-out", "the source's calibration metadata"),
        ("stage-unused", "y"),
    ]


def test_a_link_to_a_source_is_listed_and_an_original_is_not_taken_for_the_earlier_result(tmp_path):
    labelled(tmp_path / "a.h5", [1])
    labelled(tmp_path / "b.h5", [2])
    os.symlink("b.h5", tmp_path / "latest.h5")
    skipped, done = nirflow.export(tmp_path / "*.h5", tmp_path / "out.zarr").results
    assert skipped.reason.startswith("the same file as") and done.source.startswith("2 samples")
    before = files(tmp_path)
    with pytest.raises(nirflow.TargetError, match="sources are never changed"):
        nirflow.export(tmp_path / "*.h5", tmp_path / "a.h5", overwrite=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize("to", ["zarr", "parquet"])
def test_verifying_catches_a_fault_in_a_fast_reader(to, tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((2, 4, 300, 64), "f4")
    for number in range(2):
        save(tmp_path / f"in/{number}.h5", Grid(values[number], 1e-3))
    options = {"part_samples": 3, "to": to, "verify": True, "time": "0s:5ms", "check": False}
    sound = nirflow.export(tmp_path / "in", tmp_path / "sound", **options)
    assert [(result.verified, result.full_copy) for result in sound.results] == [(True, False)] * 3
    read_chunks = Hdf5Array._read_chunks

    def wrong(self, region, out):
        read_chunks(self, region, out)
        out += 1

    monkeypatch.setattr(Hdf5Array, "_read_chunks", wrong)
    (result,) = nirflow.export(tmp_path / "in", tmp_path / "wrong", **options).results
    assert result.outcome == "failed" and "differs from its source" in result.reason
    assert not (tmp_path / "wrong/_SUCCESS").exists()


def test_an_export_leaves_out_what_is_excluded(tmp_path):
    for name in ("a", "b"):
        nirflow.write({"l": {"v": nirflow.Grid(np.ones((1, 2, 1)), 1e-3)}}, tmp_path / f"in/{name}.h5")
    (tmp_path / "in/broken.h5").write_text("no")
    report = nirflow.export(tmp_path / "in", tmp_path / "all.zarr", exclude=["b.*", "broken.h5"], verify=True)
    assert report.counts == {"skipped": 2, "converted": 1}
    assert nirflow.open(tmp_path / "all.zarr").sample_columns["source_file"][:].tolist() == ["a.h5"]
