"""What the first generation of readers stored opens as it was, and what they got wrong is found and repaired."""

import os
import zipfile

import numpy as np
import pytest
import zarr

import nirflow
from frozen_archive import COUNTS, OPTIONS, VOLTAGES, save
from nirflow.storage.formats.hdf5.chunked import Hdf5Array
from support import ROOT, bits, cli, run_job, save_grid

WRONG = ["current.npz", "gap.csv", "growing.h5"]


@pytest.fixture
def lab(tmp_path):
    save(tmp_path / "rig")
    zipfile.ZipFile(ROOT / "tests/storage/store/stores/first-readers.zip").extractall(tmp_path / "archive")
    return tmp_path / "rig", tmp_path / "archive"


def names(results):
    return [os.path.basename(result.source) for result in results]


def test_they_open_with_the_values_that_they_hold(lab):
    _, archive = lab
    assert nirflow.verify(archive).counts == {"verified": 9}
    arrays = [array for store in archive.iterdir() for array in nirflow.open(store).arrays()]
    arrays = [array for array in arrays if not array.is_text]
    assert len(arrays) == 16
    for array in arrays:
        assert bits(array) == bits(zarr.open_array(array.objects.location.path, path=array.entry.path)[...])
    lone = nirflow.open(archive / "counts.npy.zarr")["neurons"]["spikes"]
    assert lone.kind == "unknown" and np.array_equal(lone.grid()[0], COUNTS)


def test_verify_finds_those_that_are_wrong_and_overwrite_repairs_them(lab):
    rig, archive = lab
    report = nirflow.verify(archive, rig, allow_partial=True, check=False)
    assert names(report.failures) == WRONG
    assert names(r for r in report.results if r.is_partial) == ["matlab.mat", "probes.npz", "sonata.h5", "spikes.csv"]
    rerun = nirflow.convert(rig, archive, check=False, **OPTIONS)
    assert names(rerun.failures) == WRONG and rerun.counts["unchanged"] == 6
    assert nirflow.convert(rig, archive, overwrite=True, **OPTIONS).counts == {"converted": 9}
    assert np.array_equal(nirflow.open(archive / "growing.h5.zarr")["v"][:, :75], VOLTAGES[:, :75])
    assert cli("verify", archive, "--against", rig, "--exclude", "*.csv", "--exclude", "sonata.h5").exit_code == 0


@pytest.mark.parametrize("job", [None, "nightly"])
def test_no_rerun_trusts_what_earlier_readers_recorded(job, tmp_path, monkeypatch):
    (tmp_path / "rig").mkdir()
    save_grid(tmp_path / "rig/v.h5", VOLTAGES, compression="gzip")

    def run(**options):
        return run_job(tmp_path / "rig", tmp_path / "out", job=job, verify=bool(job), **options)

    with monkeypatch.context() as earlier:
        earlier.setattr("nirflow.tasks.steps.plan.READERS", 1)
        earlier.setattr(Hdf5Array, "read_into", lambda self, region, out: out.fill(0))
        assert (run().counts, run().counts) == ({"converted": 1}, {"unchanged": 1})
    assert run().counts == {"failed": 1}
    assert run(overwrite=True).counts == {"converted": 1}
    assert nirflow.verify(tmp_path / "out", tmp_path / "rig").ok


def test_a_job_mends_what_it_has_found_partial_once_it_may_overwrite(lab):
    def run(overwrite):
        report = run_job(*lab, exclude=tuple(WRONG), overwrite=overwrite, **OPTIONS)
        assert report.ok
        return names(result for result in report.results if result.is_partial)

    assert run(False) == ["matlab.mat", "probes.npz", "sonata.h5", "spikes.csv"]
    assert run(True) == ["sonata.h5", "spikes.csv"]
