import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import nir
import numpy as np
import pytest

import nirflow
from support import NIRFLOW, cli, command, files, hdf5_content


@pytest.fixture
def folder(graph_file, recording_file, tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    shutil.copy(graph_file, tmp_path / "in/a/net.nir")
    shutil.copy(recording_file, tmp_path / "in/a/net.h5")
    shutil.copy(graph_file, tmp_path / "in/unnamed.dat")
    (tmp_path / "in/README.md").write_text("notes")
    return tmp_path / "in"


def test_a_folder_goes_to_stores_and_back(folder, tmp_path):
    assert nirflow.convert(folder, tmp_path / "out").counts == {"skipped": 1, "converted": 3}
    assert sorted(str(p.relative_to(tmp_path / "out")) for p in tmp_path.rglob("*.zarr")) == [
        "a/net.h5.zarr",
        "a/net.nir.zarr",
        "unnamed.dat.zarr",
    ]
    assert cli("convert", tmp_path / "out", tmp_path / "back", "--to", "source").exit_code == 0
    for name in ("a/net.nir", "a/net.h5", "unnamed.dat"):
        assert hdf5_content(tmp_path / "back" / name) == hdf5_content(folder / name)


def test_a_glob_takes_only_what_it_matches(folder, tmp_path):
    report = nirflow.convert(f"{folder}/**/*.nir", tmp_path / "out", to="zarr.zip")
    assert [result.target for result in report.results] == [str(tmp_path / "out/a/net.nir.zarr.zip")]
    assert "no file matches" in cli("convert", f"{folder}/*.none", tmp_path / "out").output


@pytest.mark.parametrize("to", ["zarr", "zarr.zip"])
@pytest.mark.parametrize("target", ["in", "in/out", "out"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_run_changes_nothing(to, target, overwrite, folder, tmp_path):
    nirflow.convert(folder, tmp_path / target, to=to)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    report = nirflow.convert(folder, tmp_path / target, to=to, overwrite=overwrite)
    assert report.counts["unchanged"] == 3 and "converted" not in report.counts
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_single_file_results_are_known_by_the_jobs_record_or_else_by_value(folder, tmp_path, monkeypatch):
    nirflow.convert(folder, tmp_path / "out")
    nirflow.convert(tmp_path / "out", tmp_path / "back", to="source")
    with monkeypatch.context() as patch:
        patch.delattr("nirflow.tasks.steps.up_to_date.is_same")
        assert nirflow.convert(tmp_path / "out", tmp_path / "back", to="source").counts == {"unchanged": 3}
    with h5py.File(tmp_path / "back/a/net.nir", "r+") as file:
        file["node/nodes/fc1/bias"][0] = 1
    assert nirflow.convert(tmp_path / "out", tmp_path / "back", to="source", check=False).counts["failed"] == 1
    shutil.rmtree(tmp_path / "back/.nirflow-job")
    report = nirflow.convert(tmp_path / "out", tmp_path / "back", to="source", overwrite=True)
    assert report.counts == {"unchanged": 2, "converted": 1}


def test_a_source_is_known_by_its_content_not_its_dates(graph_file, tmp_path):
    nirflow.convert(graph_file, tmp_path / "t.zarr")
    dates = os.stat(graph_file)
    graph_file.touch()
    assert nirflow.convert(graph_file, tmp_path / "t.zarr").counts == {"unchanged": 1}
    graph_file.write_bytes(graph_file.read_bytes().replace(b"Affine", b"Affina"))
    os.utime(graph_file, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    with pytest.raises(nirflow.TargetError, match="the source has changed since this was made; `overwrite=True`"):
        nirflow.convert(graph_file, tmp_path / "t.zarr")


@pytest.mark.parametrize("name", ["t.zarr", "t.nir"])
def test_a_folder_that_is_no_store_is_never_deleted(name, graph_file, tmp_path):
    (tmp_path / name).mkdir()
    (tmp_path / name / "thesis.tex").write_text("years of work")
    result = cli("convert", graph_file, tmp_path / name, "--overwrite")
    assert result.exit_code == 1 and "folder" in result.output
    assert files(tmp_path / name) == {"thesis.tex": b"years of work"}


def test_sources_are_never_changed(graph_file, tmp_path):
    nirflow.convert(graph_file, store := tmp_path / "t.zarr")
    (tmp_path / "link.nir").symlink_to(graph_file)
    before = files(tmp_path)
    for source, target in (
        (graph_file, graph_file),
        (graph_file, tmp_path / "link.nir"),
        (store, store),
        (store, store / "in.zarr"),
    ):
        with pytest.raises(nirflow.TargetError, match="sources are never changed"):
            nirflow.convert(source, target, overwrite=True, compression="lzf" if source == graph_file else None)
    assert files(tmp_path) == before


def test_two_sources_cannot_share_a_target(folder, tmp_path):
    nirflow.write({"w": np.arange(3)}, folder / "a/net.nir.zarr")
    (failure,) = nirflow.convert(folder, tmp_path / "out", overwrite=True, check=False).failures
    assert "already the target of" in failure.reason


BAD = {
    "truncated.nir": (lambda good: good[:3000], "the file is truncated: it has 3,000 of its"),
    "text.nir": (lambda good: b"hello", "not HDF5"),
    "empty.h5": (lambda good: b"", "the file is empty"),
    "pointer.nir": (lambda good: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "missing.nir": (None, "no such file"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_one_line_and_writes_nothing(name, graph_file, tmp_path):
    make, cause = BAD[name]
    if make:
        (tmp_path / name).write_bytes(make(graph_file.read_bytes()))
    result = command("convert", name, "out/t.zarr", cwd=tmp_path)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1 and line.startswith(f"error: {name}: ") and cause in line
    assert not (tmp_path / "out").exists()


def test_real_files_to_refuse(samples, tmp_path):
    for path in (*(samples / "refuse").iterdir(), *samples.glob("nir/Federated*")):
        result = cli("convert", path, tmp_path / "t.zarr")
        assert result.exit_code == 1 and result.output.startswith(f"error: {path}: ") and result.output.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_file_that_is_still_being_written_is_refused(graph_file):
    with h5py.File(graph_file, "r+"), pytest.raises(nirflow.DataError, match="open for writing"):
        nirflow.open(graph_file)


def test_a_bad_file_does_not_stop_the_others(folder, tmp_path):
    (folder / "a/bad.nir").write_text("no")
    (folder / "a/dangling.nir").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.h5")
    result = cli("convert", folder, tmp_path / "out", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["counts"] == {"skipped": 1, "failed": 3, "converted": 3}
    with pytest.raises(nirflow.BatchError, match="3 failed.*bad.nir") as raised:
        nirflow.convert(folder, tmp_path / "out")
    assert raised.value.report.counts["unchanged"] == 3


def test_a_dry_run_writes_nothing_and_foretells_the_store(large_file, tmp_path):
    plan = json.loads(cli("convert", large_file, tmp_path / "out/t.zarr", "--dry-run", "--json").stdout)["results"][0][
        "plan"
    ]
    assert not list(tmp_path.iterdir())
    result = nirflow.convert(large_file, tmp_path / "t.zarr").results[0]
    stored = files(tmp_path / "t.zarr")
    assert (plan["objects"], plan["bytes"]) == (len(stored), nirflow.open(tmp_path / "t.zarr").nbytes)
    assert result.target_bytes == sum(map(len, stored.values()))
    assert 2**27 < plan["peak_memory"] <= 2**30


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["t.xyz"], "use one of .*\\.zarr"),
        (["t.zarr", "--to", "tiff"], "the formats are"),
        (["t.zarr", "--to", "nir"], "asks for the format zarr"),
        (["t.zarr", "--memory", "lots"], "not a size"),
        (["t.zarr", "--memory", "10MB"], "give at least"),
        (["t.nir", "--compression", "zstd"], "choose gzip"),
        (["t.zarr", "--compression", "lzf"], "for HDF5 targets"),
    ],
)
def test_a_wrong_call_is_exit_code_2(arguments, cause, graph_file, tmp_path):
    result = cli("convert", graph_file, tmp_path / arguments[0], *arguments[1:])
    assert result.exit_code == 2 and re.search(cause, result.output)


def test_a_format_that_cannot_hold_the_kind_lists_those_that_can(graph_file, tmp_path):
    with pytest.raises(nirflow.DataError, match="h5 cannot hold a document of kind graph; these can: .*nir"):
        nirflow.convert(graph_file, tmp_path / "t.h5")


def test_inspect(graph_file, recording_file):
    assert "lif1    LIF       r 8  tau 8" in cli("inspect", graph_file).output
    assert "input -> fc1" in cli("inspect", graph_file).output
    observables = json.loads(cli("inspect", recording_file, "--json").output)["observables"]
    assert observables[1] == {
        "path": "lif1/v",
        "form": "grid",
        "samples": 12,
        "neurons": 40,
        "shape": [12, 200, 40],
        "dtype": "float32",
        "dt": 0.001,
        "t0": 0.0,
    }


def test_a_terminal_gets_a_progress_bar(large_file, tmp_path):
    screen, terminal = pty.openpty()
    arguments = [NIRFLOW, "convert", large_file, tmp_path / "t.zarr", "--json"]
    result = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    assert json.loads(result.stdout)["ok"]
    assert b"1/1 files" in os.read(screen, 100_000)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from nirflow.cli import main; main(['--help'], standalone_mode=False)", "prefect dask zarr h5py numpy"),
        ("import nirflow; nirflow.convert(sys.argv[1], sys.argv[1] + '.zarr')", "prefect distributed zarr"),
        ("import nirflow; nirflow.convert(sys.argv[1], sys.argv[1] + '.zarr', verify=True)", "prefect zarr h5py"),
    ],
    ids=["help", "convert", "verify"],
)
def test_only_what_is_needed_is_imported(code, absent, recording_file):
    script = f"import sys; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, recording_file], text=True).split()
    assert "nirflow" in loaded and not set(loaded) & set(absent.split())


def test_a_glob_works_below_a_folder_with_brackets_in_its_name(folder, tmp_path):
    folder = folder.rename(tmp_path / "run[1]")
    assert [result.target for result in nirflow.convert(f"{folder}/a/*.nir", tmp_path / "out").results] == [
        str(tmp_path / "out/net.nir.zarr")
    ]
    assert "no such file" in cli("convert", folder / "none.nir", tmp_path / "t.zarr").output


def test_a_folder_that_was_converted_in_place_converts_elsewhere(folder, tmp_path):
    nirflow.convert(folder, folder)
    assert nirflow.convert(folder, tmp_path / "out").counts == {"skipped": 4, "converted": 3}
    assert nirflow.verify(tmp_path / "out", against=folder, exclude="README.md").ok
    assert nirflow.verify(folder, against=folder, exclude="README.md").counts["verified"] == 3


def test_inspect_shows_the_values_of_small_parameters(tmp_path):
    conv = nir.Conv2d((8, 8), np.ones((4, 2, 3, 3)), (3, 1), 0, 1, 1, np.zeros(4) + 0.5)
    nir.write(tmp_path / "conv.nir", nir.NIRGraph.from_list(conv, type_check=False))
    shown = cli("inspect", tmp_path / "conv.nir").output
    for part in ("stride=[3,1]", "groups=1", "shape=[2,8,8]", "bias=[0.5,0.5,0.5,0.5]", "weight 4x2x3x3"):
        assert part in shown


@pytest.mark.parametrize("suffix", ["zarr", "h5"])
def test_a_refusal_to_replace_a_result_says_what_has_changed(suffix, tmp_path):
    def save(rig, value):
        nirflow.write(
            {"lif": {"v": nirflow.Grid(np.full((1, 2, 3), value), 1e-3)}}, tmp_path / rig / "a.h5", overwrite=True
        )

    def refusal(rig="one", **options):
        return nirflow.convert(tmp_path / rig, tmp_path / "out", to=suffix, check=False, **options).failures[0].reason

    save("one", 1.0)
    save("two", 2.0)
    (result,) = nirflow.convert(tmp_path / "one", tmp_path / "out", to=suffix).results
    assert f"made from another source, {tmp_path}/one/a.h5" in refusal("two")
    assert "made with other options" in refusal(stages=["scale:factor=2"])
    save("one", 3.0)
    assert "the source has changed" in refusal()
    damaged = Path(result.target) / "lif/v/c.0.0.0" if suffix == "zarr" else Path(result.target)
    damaged.write_bytes(damaged.read_bytes()[:20])
    assert ("the store here is damaged" if suffix == "zarr" else "what is here cannot be read") in refusal()


def test_a_source_that_is_named_twice_is_converted_once(graph_file, tmp_path_factory):
    report = nirflow.convert([graph_file.parent, graph_file, graph_file], tmp_path_factory.mktemp("out"))
    assert report.counts == {"converted": 1}
