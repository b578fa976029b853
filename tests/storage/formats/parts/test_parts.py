"""A folder of parts is one export, or does not pass for one."""

import json
import shutil

import h5py
import numpy as np
import pytest

import nirflow
from nirflow.storage import part_list
from nirflow.tasks.run.progress import Progress
from support import files, work_on


def export(folder, values, **options):
    nirflow.write(
        {"lif": {"v": nirflow.Grid(np.reshape(values, (-1, 1, 1)), 1e-3)}}, folder / "in.zarr", overwrite=True
    )
    return nirflow.export(folder / "in.zarr", folder / "out", part_samples=1, check=False, **options)


def values(folder):
    return nirflow.open(folder / "out")["lif"]["v"].grid().ravel().tolist()


def assert_refused(folder, message):
    report = nirflow.verify(folder / "out", check=False)
    assert report.failures and all(message in result.reason for result in report.failures)
    with pytest.raises(nirflow.DamageError, match=message):
        nirflow.open(folder / "out")
    assert not nirflow.export(folder / "out", folder / "again.zarr", check=False).ok


class Interrupting(Progress):
    def finish(self, result):
        raise KeyboardInterrupt


@pytest.mark.parametrize("to", ["zarr", "parquet"])
def test_an_overwrite_that_fails_or_is_stopped_leaves_no_dataset_until_it_is_finished(to, tmp_path):
    export(tmp_path, [1.0, 1, 1], to=to)
    assert not export(tmp_path, [2, np.nan, 2], to=to, overwrite=True, strict=True).ok
    assert_refused(tmp_path, "did not finish")
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path, [3.0, 3, 3], to=to, overwrite=True, progress=Interrupting())
    assert_refused(tmp_path, "did not finish")
    export(tmp_path, [3.0, 3, 3], to=to, overwrite=True)
    assert values(tmp_path) == [3, 3, 3] and nirflow.verify(tmp_path / "out").counts == {"verified": 3}


def test_a_failure_that_changes_no_part_leaves_the_folder_as_it_was(tmp_path):
    assert not export(tmp_path, [np.nan], strict=True).ok and not (tmp_path / "out").exists()
    export(tmp_path, [1.0, 2])
    before = files(tmp_path / "out")
    assert not export(tmp_path, [np.nan, 5], overwrite=True, strict=True).ok
    assert not export(tmp_path, [4.0, 5, 6]).ok
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize("to", ["zarr", "zarr.zip", "h5", "npz", "parquet", "csv"])
def test_a_part_that_is_replaced_by_a_copy_of_another_is_noticed(to, tmp_path):
    export(tmp_path, [1.0, 2], to=to)
    first, second = sorted((tmp_path / "out").glob("part-*"))
    second.rename(tmp_path / "away")
    (shutil.copytree if to == "zarr" else shutil.copy)(first, second)
    assert_refused(tmp_path, "not the part that _SUCCESS lists")


def test_a_list_of_names_alone_still_opens_and_verifies_but_a_torn_list_does_not(tmp_path):
    export(tmp_path, [1.0, 2])
    done = tmp_path / "out/_SUCCESS"
    done.write_text(json.dumps(list(json.loads(done.read_text())), indent=0))
    assert values(tmp_path) == [1, 2] and nirflow.verify(tmp_path / "out").counts == {"verified": 2}
    done.write_text(done.read_text()[:-9])
    assert_refused(tmp_path, "list of parts is damaged")


def test_verifying_reads_the_list_a_fixed_number_of_times(tmp_path, monkeypatch):
    export(tmp_path, np.arange(8.0))
    listed, calls = part_list.read_list, []
    monkeypatch.setattr(part_list, "read_list", lambda folder: calls.append(folder) or listed(folder))
    assert nirflow.verify(tmp_path / "out", workers=1).counts == {"verified": 8} and len(calls) == 2


@pytest.mark.parametrize("to", ["zarr", "h5", "parquet"])
def test_every_command_takes_a_folder_of_parts(to, recording_file, tmp_path):
    nirflow.export(recording_file, parts := tmp_path / "parts", part_samples=5, to=to)
    nirflow.export(recording_file, whole := tmp_path / "whole.zarr")
    summary = nirflow.inspect(parts, plot=tmp_path / "plot.png", sample=11)
    assert (summary["format"], {item["samples"] for item in summary["observables"]}) == ("parts", {12})
    assert nirflow.validate(parts).ok and nirflow.verify(parts).ok
    assert nirflow.compare(parts, recording_file, step="1ms", fail_under=1).ok
    job = {"source": [parts, recording_file], "target": tmp_path / "page.html", "compare": {"step": "1ms"}}
    assert work_on(job).counts == {"compared": 1}

    for outcome in ("converted", "unchanged"):
        (result,) = nirflow.convert(parts, one := tmp_path / "one.zarr", verify=True).results
        assert (result.outcome, result.proof) == (outcome, "partial")
    with h5py.File(recording_file) as file:
        assert np.array_equal(nirflow.open(one)["lif1"]["v"], file["nodes/lif1/observables/v/data"])
    assert nirflow.verify(one, parts, allow_partial=True).counts == {"verified": 1}
    assert nirflow.diff(parts, whole) == nirflow.diff(one, whole) == []
    assert nirflow.convert(parts, tmp_path / "each").counts == {"converted": 3}

    nirflow.export(recording_file, parts, part_samples=5, to=to, stages=["scale:factor=2,on=*/v"], overwrite=True)
    with pytest.raises(nirflow.TargetError, match="the source has changed"):
        nirflow.convert(parts, one)


def test_an_exchanged_part_neither_validates_nor_converts(tmp_path):
    export(tmp_path, [1.0, 2], to="npz")
    shutil.copy(tmp_path / "out/part-00000.npz", tmp_path / "out/part-00001.npz")
    for report in (nirflow.validate(tmp_path / "out"), nirflow.convert(tmp_path / "out", tmp_path / "b", check=False)):
        (failure,) = report.failures
        assert failure.source.endswith("part-00001.npz") and "is not the part that _SUCCESS lists" in failure.reason


def test_damage_in_a_part_is_not_blamed_on_the_target(recording_file, tmp_path):
    nirflow.export(recording_file, parts := tmp_path / "parts", part_samples=6)
    nirflow.convert(parts, tmp_path / "one.h5")
    shard = next((parts / "part-00001.zarr/lif1/v").glob("c.*"))
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(nirflow.TargetError, match=r"cannot be compared with its sources \(.*part-00001.zarr"):
        nirflow.convert(parts, tmp_path / "one.h5")
