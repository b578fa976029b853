"""`verify --against` passes only what the format's own library finds equal, or what comes back byte for byte."""

import json
import os
import shutil
from dataclasses import replace

import h5py
import nir
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tables
import zarr
from attrs import evolve

import nirflow
import simulate
from benchmarks import heidelberg
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.formats.hdf5 import extras, ragged
from nirflow.storage.formats.hdf5.chunked import Hdf5Array
from nirflow.storage.formats.hdf5.format import Hdf5Tree
from nirflow.storage.store.stored_array import StoredArray
from support import DATA, cli, command, hdf5_content, save_grid

NOISE = np.random.default_rng(0).random((4, 500, 64), "f4")
AXES = {"dt": "1ms", "axes": "sample,time,neuron"}


def proofs(store, source, **options):
    report = nirflow.verify(store, source, check=False, **options)
    return {os.path.basename(result.source): (result.outcome, result.proof) for result in report.results}


def save_npy(path):
    with open(path, "wb") as file:
        np.save(file, NOISE)


def save_with(function):
    def save(path):
        with open(path, "wb") as file:
            function(file, v=NOISE)

    return save


FAST_READERS = {
    "chunked.h5": (lambda path: save_grid(path, NOISE, chunks=(1, 100, 64), compression="gzip"), Hdf5Array, {}),
    "contiguous.h5": (lambda path: save_grid(path, NOISE), Contiguous, {}),
    "ragged.h5": (lambda path: heidelberg.save(path, 4, 1000), ragged.Ragged, {}),
    "lone.npy": (save_npy, Contiguous, AXES),
    "stored.npz": (save_with(np.savez), Contiguous, AXES),
    "deflated.npz": (save_with(np.savez_compressed), Contiguous, {}),
    "weights.safetensors": (lambda path: safetensors.numpy.save_file({"w": NOISE}, path), Contiguous, {}),
    "store.zarr": (lambda path: nirflow.write({"l": {"v": nirflow.Grid(NOISE, 1e-3)}}, path), StoredArray, {}),
}


def is_fast(array):
    dataset = getattr(array, "dataset", None) or getattr(getattr(array, "rows", None), "entries", None)
    return type(array).__name__ != "ZarrPythonArray" and (dataset is None or dataset.direct)


@pytest.mark.parametrize("stages", [[], ["bitround:bits=8"]], ids=["as it is", "after a lossy stage"])
@pytest.mark.parametrize("name", FAST_READERS)
def test_a_fault_in_a_fast_reader_is_caught(name, stages, tmp_path, monkeypatch):
    save, reader, options = FAST_READERS[name]
    save(source := tmp_path / name)
    sound = reader.read_into

    def faulty(self, region, out):
        """Has the same fault at every reading, so that reading twice shows nothing."""
        sound(self, region, out)
        if is_fast(self) and out.dtype.kind == "f":
            out[out > 0.5] = 0.5

    monkeypatch.setattr(reader, "read_into", faulty)
    nirflow.convert(source, tmp_path / "copy.zarr", stages=stages, **options)
    assert cli("verify", tmp_path / "copy.zarr", "--against", source).exit_code == 1
    if name.endswith(".safetensors"):  # only its bytes can prove it, so it is caught as a copy that is not full
        return
    result = cli("verify", tmp_path / "copy.zarr", "--against", source, "--allow-partial")
    assert result.exit_code == 1 and "differs from its source" in result.output
    with pytest.raises(nirflow.DamageError, match="differs from its source"):
        nirflow.convert(source, tmp_path / "again.zarr", stages=stages, verify=True, **options)


@pytest.fixture
def rig(tmp_path, graph_file, recording_file):
    (folder := tmp_path / "rig").mkdir()
    for path in (graph_file, recording_file):
        shutil.copy(path, folder)
    np.save(folder / "lone.npy", np.asfortranarray(NOISE))
    np.savez(folder / "probes.npz", t=np.arange(1, 501) * 1e-3, v=NOISE[0], note=np.array("left ear"))
    safetensors.numpy.save_file({"w": NOISE[0]}, folder / "w.safetensors")
    return folder


def test_each_kind_of_source_gets_its_proof(rig, place):
    (rig / "spikes.csv").write_text("time_ms,neuron\n1.5,0\n2.5,3\n")
    report = nirflow.convert(rig, place, verify=True, dt="1ms", axes="sample,time,neuron", exclude="probes.*")
    nirflow.convert(rig / "probes.npz", f"{place}/probes.npz.zarr")
    expected = dict.fromkeys(("lone.npy", "net.nir", "probes.npz", "rec.h5"), "values")
    expected |= {"spikes.csv": "partial", "w.safetensors": "bytes"}
    assert {os.path.basename(r.source): r.proof for r in report.results} == expected | {"probes.npz": None}
    assert proofs(place, rig, allow_partial=True) == {name: ("verified", proof) for name, proof in expected.items()}
    (failure,) = nirflow.verify(place, rig, check=False).failures
    assert "not a full copy: a table's own layout" in failure.reason and "`allow_partial=True`" in failure.reason
    assert cli("verify", place, "--against", rig, "--exclude", "*.csv").exit_code == 0


def test_a_file_without_a_copy_fails_unless_it_is_excluded(graph_file, tmp_path):
    (folder := tmp_path / "rig/day1").mkdir(parents=True)
    shutil.copy(graph_file, folder)
    (folder / "net.json").write_text('{"subject": "m7"}')
    (folder / ".DS_Store").write_text("hidden")
    os.mkfifo(folder / "pipe")
    converted = json.loads(cli("convert", tmp_path / "rig", tmp_path / "out", "--json").stdout)["results"]
    assert [result["full_copy"] for result in converted] == [False, False, True, False]
    for options in ([], ["--allow-partial"], ["--exclude", "*.txt"]):
        result = cli("verify", tmp_path / "out", "--against", tmp_path / "rig", *options)
        assert result.exit_code == 1 and "net.json: this file is in no known format, so it has no copy" in result.output
    report = nirflow.verify(tmp_path / "out", tmp_path / "rig", exclude="*.json")
    assert report.counts == {"skipped": 3, "verified": 1}
    assert cli("verify", tmp_path / "out", "--against", tmp_path / "rig", "--exclude", "day1").exit_code == 1


def test_one_store_does_not_vouch_for_a_folder(rig, tmp_path):
    nirflow.convert(rig / "net.nir", tmp_path / "net.nir.zarr")
    assert nirflow.verify(tmp_path / "net.nir.zarr", rig, check=False).counts == {"failed": 4, "verified": 1}


def add_named_type(file):
    file["kind"] = np.dtype("f4")


def add_scale(file):
    file["t"] = np.arange(3.0)
    file["t"].make_scale("time")
    file["v"].dims[0].attach_scale(file["t"])


@pytest.mark.parametrize(
    "add",
    [
        add_named_type,
        add_scale,
        lambda file: file.attrs.create("self", file["v"].ref),
        lambda file: file.create_dataset("nothing", data=h5py.Empty("f4")),
        lambda file: file.create_dataset("rows", (2,), h5py.vlen_dtype("i4")),
    ],
)
def test_what_a_store_cannot_hold_makes_it_partial_even_if_the_reader_overlooks_it(add, tmp_path, monkeypatch):
    with h5py.File(source := tmp_path / "x.h5", "w") as file:
        file["v"] = np.arange(3.0)
        add(file)
    read = Hdf5Tree.read
    monkeypatch.setattr(Hdf5Tree, "read", lambda self, source: evolve(read(self, source), left_out=[]))
    (result,) = nirflow.convert(source, tmp_path / "x.zarr", verify=True).results
    assert (result.verified, result.proof, result.full_copy) == (True, "partial", False)
    assert result.shortfall.startswith("it lacks the ")
    assert cli("verify", tmp_path / "x.zarr", "--against", source).exit_code == 1


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_pandas_reads_its_frame_from_what_comes_back(layout, tmp_path):
    frame = pd.DataFrame([[1, 2], [3, 4]], columns=["a", "b"])
    frame.to_hdf(source := tmp_path / "frame.h5", key="frame", format=layout)
    assert nirflow.convert(source, tmp_path / "frame.zarr", verify=True).results[0].proof == "values"
    nirflow.convert(tmp_path / "frame.zarr", tmp_path / "back/frame.h5", to="source", verify=True)
    pd.testing.assert_frame_equal(pd.read_hdf(tmp_path / "back/frame.h5"), frame)


@pytest.mark.parametrize("compression", ["gzip", "none"])
def test_pytables_can_query_and_extend_what_comes_back(compression, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"unit": rng.integers(50, size=300_000), "v": rng.random(300_000)})
    frame.to_hdf(source := tmp_path / "rig.h5", key="frame", format="table", data_columns=["unit"], complevel=1)
    with tables.open_file(source, "a") as file:
        file.create_earray("/", "trace", tables.Float64Atom(), (3, 0)).append(np.ones((3, 5)))
        file.create_carray("/", "gains", obj=np.arange(4.0), chunkshape=(16,))
    assert nirflow.convert(source, tmp_path / "rig.zarr", verify=True).results[0].proof == "values"
    nirflow.convert(tmp_path / "rig.zarr", back := tmp_path / "back/rig.h5", to="source", compression=compression)
    pd.testing.assert_frame_equal(pd.read_hdf(back, "frame", where="unit == 7"), frame[frame.unit == 7])
    frame[:9].to_hdf(back, key="frame", append=True)
    pd.testing.assert_frame_equal(pd.read_hdf(back, "frame"), pd.concat([frame, frame[:9]]))
    with tables.open_file(back, "a") as file:
        file.root.trace.append(np.full((3, 1), 2.0))
        assert file.root.trace[0].tolist() == [1, 1, 1, 1, 1, 2] and file.root.gains[:].tolist() == [0, 1, 2, 3]


def test_a_copy_without_the_chunks_that_pytables_needs_is_partial(tmp_path, monkeypatch):
    pd.DataFrame({"v": [1.5]}).to_hdf(source := tmp_path / "frame.h5", key="frame", format="table")
    beyond = extras.collect_extras
    monkeypatch.setattr(extras, "collect_extras", lambda found, modelled: beyond(replace(found, chunking={}), modelled))
    (result,) = nirflow.convert(source, tmp_path / "frame.zarr", verify=True).results
    assert result.proof == "partial" and "it lacks the chunking of /frame/" in result.shortfall


def test_a_fill_value_comes_back(tmp_path):
    source = save_grid(tmp_path / "v.h5", NOISE, fillvalue=-999, chunks=True)
    assert nirflow.convert(source, tmp_path / "v.zarr", verify=True).results[0].proof == "values"
    nirflow.convert(tmp_path / "v.zarr", tmp_path / "back", to="source")
    with h5py.File(tmp_path / "back/v.h5") as file:
        assert file[DATA].fillvalue == -999
    assert cli("verify", tmp_path / "v.zarr", "--against", save_grid(source, NOISE, fillvalue=-1)).exit_code == 1


def test_names_that_nir_uses_do_not_make_a_sound_file_damaged(tmp_path):
    with h5py.File(tmp_path / "mesh.h5", "w") as file:
        file["node/x"] = np.arange(3.0)
    with h5py.File(save_grid(tmp_path / "dated.h5", NOISE), "r+") as file:
        file[DATA].parent.attrs["t0"] = "2024-01-01"
    report = nirflow.convert(tmp_path / "*.h5", tmp_path / "out", verify=True)
    assert [(result.kind, result.proof) for result in report.results] == [
        ("recording", "values"),
        ("tensors", "values"),
    ]
    assert cli("convert", tmp_path / "*.h5", tmp_path / "back", "--to", "source").exit_code == 1


def test_the_user_block_is_accounted_for(tmp_path):
    source = save_grid(tmp_path / "m.h5", NOISE, userblock_size=512)
    with open(source, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    nirflow.convert(source, tmp_path / "m.zarr")
    assert proofs(tmp_path / "m.zarr", source) == {"m.h5": ("verified", "values")}
    with open(source, "r+b") as file:
        file.write(b"OCTAVE")
    with pytest.raises(nirflow.DamageError, match="user_block"):
        nirflow.verify(tmp_path / "m.zarr", source, allow_partial=True)


@pytest.mark.parametrize(
    "options",
    [
        {"stages": ["to-events:on=*/spikes"]},
        {"stages": ["to-events", "gzip"]},
        {"stages": [nirflow.stage(lambda x: x * 2, on="v", into="twice")]},
        {"signal": "lif1/spikes", "sensor": "5x4"},
    ],
    ids=["to-events", "encoded events", "a function beside its input", "options"],
)
def test_a_store_is_turned_back_for_its_proof_and_for_its_source(options, rig, tmp_path):
    nirflow.convert(rig / "*.h5", tmp_path / "out", **options)
    assert proofs(tmp_path / "out", rig / "*.h5") == {"rec.h5": ("verified", "values")}
    nirflow.convert(tmp_path / "out", tmp_path / "zipped", to="zarr.zip", verify=True)
    assert proofs(tmp_path / "zipped", rig / "*.h5") == {"rec.h5": ("verified", "values")}
    nirflow.convert(tmp_path / "zipped", tmp_path / "back", to="source", verify=True)
    assert hdf5_content(tmp_path / "back/rec.h5") == hdf5_content(rig / "rec.h5")


@pytest.mark.parametrize("kind", ["spikes", None])
def test_an_array_goes_back_whether_or_not_a_stage_touched_it(kind, tmp_path):
    np.save(source := tmp_path / "x.npy", values := NOISE < 0.1 if kind else NOISE)
    nirflow.convert(tmp_path / "*.npy", tmp_path / "out", stages=["to-events:on=*/spikes"], **AXES)
    assert proofs(tmp_path / "out/x.npy.zarr", source) == {"x.npy": ("verified", "values")}
    nirflow.convert(tmp_path / "out", tmp_path / "back", to="source", verify=True)
    back = np.load(tmp_path / "back/x.npy")
    assert back.dtype == values.dtype and np.array_equal(back, values)


def test_what_a_function_has_added_is_checked_too(recording_file, tmp_path):
    store, stages = tmp_path / "s.zarr", [nirflow.stage(lambda x: x * 2, on="v", into="twice")]
    nirflow.convert(recording_file, store, stages=stages)
    (shard := next((store / "lif1/twice").glob("c.*"))).write_bytes(b"x" + shard.read_bytes()[1:])
    with pytest.raises(nirflow.DamageError, match="lif1/twice"):
        nirflow.verify(store, recording_file)
    with pytest.raises(nirflow.DamageError, match="lif1/twice"):
        nirflow.convert(recording_file, store, stages=stages, verify=True)


def test_a_lossless_stage_that_cannot_be_undone_gives_no_full_copy(tmp_path):
    nir.write(source := tmp_path / "old.nir", simulate.network(8))
    with h5py.File(source, "r+") as file:
        del file["node/nodes/lif1/v_reset"]
    nirflow.convert(source, tmp_path / "new.zarr", stages=["upgrade"])
    assert proofs(tmp_path / "new.zarr", source, allow_partial=True) == {"old.nir": ("verified", "partial")}


def test_what_was_added_to_a_source_store_is_reported_and_no_full_copy(recording_file, tmp_path):
    nirflow.convert(recording_file, store := tmp_path / "s.zarr")
    nirflow.convert(store, tmp_path / "early.zarr.zip")
    assert proofs(tmp_path / "early.zarr.zip", store) == {"s.zarr": ("verified", "values")}
    zarr.open_group(store, mode="r+").attrs["subject"] = "m7"
    (store / "NOTES.md").write_text("notes")
    (result,) = nirflow.convert(store, tmp_path / "late.zarr.zip").results
    assert not result.full_copy
    assert [found.path.split(",")[0] for found in result.findings] == ["zarr.json", "NOTES.md"]
    assert proofs(tmp_path / "early.zarr.zip", store) == {"s.zarr": ("failed", "partial")}


def test_many_small_files_are_proven_in_helpers_and_each_for_itself(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number in range(60):
        save_grid(folder / f"{number}.h5", np.full((1, 3, 2), float(number)))
    nirflow.convert(folder, tmp_path / "out", workers=2)
    save_grid(folder / "41.h5", np.zeros((1, 3, 2)))
    report = nirflow.verify(tmp_path / "out", folder, workers=2, check=False)
    assert report.counts == {"verified": 59, "failed": 1} and report.failures[0].source.endswith("41.h5")


@pytest.mark.parametrize("to", ["zarr", "h5"])
def test_overwrite_never_replaces_the_only_copy_of_another_source(to, tmp_path):
    rigs = [tmp_path / "a", tmp_path / "b"]
    for number, folder in enumerate(rigs):
        folder.mkdir()
        save_grid(folder / "run.h5", np.full((1, 3, 2), float(number)))
    assert nirflow.convert(rigs, tmp_path / "out", to=to, check=False).counts == {"converted": 1, "failed": 1}
    (rigs[0] / "run.h5").unlink()
    for overwrite in (False, True):
        (result,) = nirflow.convert(rigs, tmp_path / "out", to=to, overwrite=overwrite, check=False).results
        assert "only copy of" in result.reason and str(rigs[0] / "run.h5") in result.reason
    (kept,) = (tmp_path / "out").glob("run.*")
    assert nirflow.open(kept)["lif"]["x"].grid().max() == 0


def test_a_closed_standard_output_is_no_error(graph_file, tmp_path):
    done = command("convert", graph_file, tmp_path / "g.zarr", preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (0, "") and nirflow.verify(tmp_path / "g.zarr", graph_file).ok
