"""Stores outlive the release, the Python and the zarr that wrote them."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import nirflow
from frozen import document
from nirflow.storage.store.manifest import VERSION
from support import ROOT

HERE, UV = Path(__file__).parent, Path(sys.executable).with_name("uv")


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_store_of_every_format_version_opens_whole(version, tmp_path):
    zipfile.ZipFile(frozen := HERE / f"stores/v{version}.zarr.zip").extractall(tmp_path / "unzipped.zarr")
    nirflow.write(document(), tmp_path / "today.zarr")
    for store in (frozen, tmp_path / "unzipped.zarr"):
        assert nirflow.verify(store).ok
        assert nirflow.diff(store, tmp_path / "today.zarr") == []
        observables = nirflow.open(store)["enc/lif"]
        assert observables["v"].data[2, 699, 127] == (3 * 700 * 128 - 1) % 64
        assert observables["padded"].events(0).time.tolist() == [0.3, 0.1]
        assert np.array_equal(observables["ticks"].grid(samples=1, time=(0.2, 0.201)), np.full((1, 1, 1, 5), 100))


READER = """
import sys, numpy as np, zarr, nirflow
theirs, ours = sys.argv[1:]
assert nirflow.verify(theirs).ok and nirflow.diff(theirs, ours) == []
for name in ("v", "spikes"):
    expected = nirflow.open(ours)["enc/lif"][name].data.read()
    assert np.array_equal(zarr.open_group(theirs)["enc_lif"][name][...], expected)
print(zarr.__version__)
"""


def test_stores_cross_between_python_versions(tmp_path):
    other = "3.13" if sys.version_info < (3, 12) else "3.11"
    found = subprocess.run(
        [UV, "python", "find", "--no-project", other],
        capture_output=True,
        text=True,
        env=os.environ | {"PYENV_VERSION": other},
    )
    if found.returncode:
        pytest.skip(f"there is no Python {other} here")
    environment = os.environ | {"UV_PROJECT_ENVIRONMENT": str(tmp_path / "env"), "PYENV_VERSION": other}
    subprocess.run(
        [UV, "sync", "--quiet", "--frozen", "--no-dev", "--python", found.stdout.strip()],
        cwd=ROOT,
        env=environment,
        check=True,
    )
    pythons = [sys.executable, tmp_path / "env/bin/python"]
    stores = [tmp_path / "0.zarr", tmp_path / "1.zarr"]
    for python, store in zip(pythons, stores):
        subprocess.run([python, ROOT / "tests/kit/frozen.py", store], check=True)
    versions = {
        subprocess.check_output([python, "-c", READER, stores[1 - i], stores[i]]) for i, python in enumerate(pythons)
    }
    assert len(versions) == 2
