import json
import shutil

import h5py
import nir
import numpy as np
import pytest
import zarr

import nirflow
import simulate
from support import SOAK, bits, cli, files, filesystem, one_observable


def all_values(url):
    return [bits(array) for array in nirflow.open(url).arrays()]


def test_damage_to_any_one_object_is_caught_and_never_read_as_values(place):
    recording = simulate.recording(5, 1000, 160)
    recording.nodes["small"] = simulate.recording(2, 30, 4).nodes["lif1"]
    nirflow.write(recording, store := f"{place}/s.zarr")
    expected, (fs, path) = all_values(store), filesystem(store)
    stored = files(store)
    assert len(stored) > 15
    for key, data in list(stored.items())[:: 1 if SOAK or "://" not in place else 3]:
        flips = [
            data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
            for at in (0, len(data) // 2, len(data) - 30 % len(data) - 1, len(data) - 1)
        ]
        more = [] if "://" in place else [flips[0], *flips[2:], data[: len(data) // 2], b"", data + b"\0"]
        for damaged in [flips[1], data[:-1], None, *more]:
            fs.rm_file(f"{path}/{key}") if damaged is None else fs.pipe_file(f"{path}/{key}", damaged)
            result = nirflow.verify(store, check=False).results[0]
            assert result.outcome == "failed" and key in result.reason, (key, result.reason)
            try:
                assert all_values(store) == expected
            except nirflow.DataError as error:
                assert key in str(error)
        fs.pipe_file(f"{path}/{key}", data)
    assert nirflow.verify(store).ok


def test_damage_is_reported_by_array_and_samples(large_file, tmp_path):
    nirflow.convert(large_file, store := tmp_path / "s.zarr")
    shard = json.loads((store / "lif1/v/zarr.json").read_text())["chunk_grid"]["configuration"]["chunk_shape"][0]
    (store / "lif1/v/c.1.0.0").unlink()
    for key in ("lif1/spikes/c.0.0.0", "output/spikes/time/c.0"):
        (store / key).write_bytes(b"x" + (store / key).read_bytes()[1:])
    (store / "lif1/v/c.99.0.0").write_text("stray")
    (store / ".DS_Store").write_text("harmless")
    last = np.searchsorted(
        nirflow.open(store)["output"]["spikes"].starts, zarr.open_array(store / "output/spikes/time").chunks[0]
    )
    result = cli("verify", store, "--json")
    assert result.exit_code == 1
    problems = json.loads(result.stdout)["results"][0]["problems"]
    assert problems[:3] == [
        f"lif1/v, samples {shard}:{2 * shard}: lif1/v/c.1.0.0 is missing",
        "lif1/v/c.99.0.0 is not part of the store",
        "lif1/spikes, samples 0:1: lif1/spikes/c.0.0.0 fails its checksum",
    ]
    assert problems[3:] == [f"output/spikes/time, samples 0:{last}: output/spikes/time/c.0 fails its checksum"]
    assert bits(nirflow.open(store)["lif1"]["v"].data[0]) == bits(nirflow.open(large_file)["lif1"]["v"].data[0])


def test_an_intact_shard_from_elsewhere_is_damage_too(tmp_path):
    for seed in range(2):  # noise does not compress, so the shards have equal sizes and equal indexes
        nirflow.write({"w": np.random.default_rng(seed).integers(0, 256, 2**22, "u1")}, tmp_path / f"{seed}.zarr")
    array = nirflow.open(tmp_path / "0.zarr")["w"]
    array[0]
    shutil.copy(tmp_path / "1.zarr/w/c.0", tmp_path / "0.zarr/w/c.0")
    for reader in (array, nirflow.open(tmp_path / "0.zarr")["w"]):
        with pytest.raises(nirflow.DamageError, match="w/c.0 fails its checksum"):
            reader[5]


def test_overwrite_repairs_a_damaged_store(large_file, tmp_path):
    nirflow.convert(large_file, store := tmp_path / "s.zarr")
    sound = files(store)
    (store / "lif1/v/c.0.0.0").unlink()
    with pytest.raises(nirflow.TargetError, match="damaged.*`overwrite=True`"):
        nirflow.convert(large_file, store)
    for key in ("lif1/v/c.0.0.0", "zarr.json"):
        (store / key).write_bytes(bytes(len(sound[key])))
        assert nirflow.convert(large_file, store, overwrite=True).counts == {"converted": 1}
        assert files(store) == sound


def test_against_a_folder_finds_changed_values_and_sources_without_a_copy(graph_file, recording_file, tmp_path):
    (folder := tmp_path / "in/deep").mkdir(parents=True)
    for source in (graph_file, recording_file):
        shutil.copy(source, folder)
    (folder / "README.md").write_text("notes")
    nirflow.convert(tmp_path / "in", tmp_path / "in/out")
    sources = {"against": tmp_path / "in", "exclude": "*.md"}
    assert nirflow.verify(tmp_path / "in/out", **sources).counts == {"skipped": 1, "verified": 2}
    with h5py.File(folder / "rec.h5", "r+") as file:
        file["nodes/lif1/observables/v/data"][3, 4, 5] = 9
    shutil.copy(graph_file, folder / "later.nir")
    assert nirflow.verify(tmp_path / "in/out").counts == {"verified": 2}
    later, changed = nirflow.verify(tmp_path / "in/out", **sources, check=False).failures
    assert later.source.endswith("later.nir") and later.reason == "this source has no converted copy"
    assert "lif1/v: 1 of 96,000 values differ, first at [3, 4, 5]: 9.0 against" in changed.reason


def test_verify_does_not_pass_when_there_is_nothing_to_check(graph_file, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments in (
        ["empty"],
        ["missing"],
        ["net.nir"],
        ["empty", "--against", graph_file],
        ["missing", "--against", tmp_path],
    ):
        assert cli("verify", tmp_path / arguments[0], *arguments[1:]).exit_code == 1, arguments


def test_diff_is_across_formats(recording_file, graph_file, tmp_path):
    nirflow.convert(recording_file, tmp_path / "r.zarr.zip")
    nirflow.write(nir.read(graph_file), tmp_path / "g.zarr")
    for pair in ((recording_file, tmp_path / "r.zarr.zip"), (tmp_path / "g.zarr", graph_file)):
        result = cli("diff", *pair)
        assert (result.exit_code, result.output) == (0, "identical\n")
    assert cli("diff", graph_file, recording_file).output == "/: a graph against a recording\n"


def test_diff_names_every_difference(tmp_path):
    same = {"nan": np.array([np.nan]), "list": [1, 2]}
    first = {
        "gone": 1,
        "zero": np.array([0.0, 0.0]),
        "type": np.ones(2, "f4"),
        "shape": np.ones(2),
        "text": "a",
        "n": 1,
        7: 0,
    }
    second = {"zero": np.array([0.0, -0.0]), "type": np.ones(2), "shape": np.ones(3), "text": b"a", "n": True, "7": 0}
    nirflow.write(same | first, tmp_path / "a.zarr")
    nirflow.write(second | same, tmp_path / "b.zarr")
    result = cli("diff", tmp_path / "a.zarr", tmp_path / "b.zarr")
    assert result.exit_code == 1
    assert sorted(result.output.splitlines()) == [
        "7: only in the first",
        "7: only in the second",
        "gone: only in the first",
        "n: the dtype int64 against bool",
        "shape: the shape (2,) against (3,)",
        "text: 'a' against b'a'",
        "type: the dtype float32 against float64",
        "zero: 1 of 2 values differ, first at [1]: 0.0 against -0.0",
    ]


def test_diff_sees_an_event_that_moved_to_another_sample(tmp_path):
    for name, idx in (("a.h5", [[1, 2], [3, -1]]), ("b.zarr", [[1, -1], [2, 3]])):
        events = nir.EventData(np.array(idx), np.where(np.array(idx) < 0, np.inf, 0.5), 4, 1.0)
        nirflow.write(one_observable(events), tmp_path / name)
    nirflow.convert(tmp_path / "a.h5", tmp_path / "a.zarr")
    assert [found.path for found in nirflow.diff(tmp_path / "a.h5", tmp_path / "b.zarr")] == ["lif/x/idx", "lif/x/time"]
    assert [found.path for found in nirflow.diff(tmp_path / "a.zarr", tmp_path / "b.zarr")] == ["lif/x/offsets"]


def test_a_store_is_not_verified_against_itself(graph_file, tmp_path):
    nirflow.convert(graph_file, tmp_path / "out")
    for path in (tmp_path / "out", tmp_path / "out/net.nir.zarr"):
        assert cli("verify", path, "--against", path).exit_code == 1


def test_a_lossy_store_never_passes_for_a_full_copy(recording_file, graph_file, tmp_path):
    archive, stages = tmp_path / "archive", ["quantize:max_error=0.1,on=v"]
    assert str(nirflow.convert(tmp_path / "*.*", archive, stages=stages)) == "2 converted (1 not a full copy)"
    assert "1 verified, 1 failed" in cli("verify", archive, "--against", tmp_path / "*.*").output
    lenient = cli("verify", archive, "--against", tmp_path / "*.*", "--allow-partial")
    assert lenient.exit_code == 0 and "2 verified (1 not a full copy)" in lenient.output
    assert "made by the stages quantize\nnot a full copy" in cli("inspect", archive / "rec.h5.zarr").output
    assert [result.full_copy for result in nirflow.convert(archive, tmp_path / "back", to="source").results] == [
        True,
        False,
    ]
