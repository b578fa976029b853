"""The package as users get it: from a wheel and from a git URL, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import simulate
from support import ROOT, SOAK

UV = str(Path(sys.executable).with_name("uv"))


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_converts_and_runs_a_job(way, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "demo", "__pycache__")
    )
    if way == "wheel":
        run(UV, "build", "--quiet", source, "--out-dir", tmp_path / "dist")  # by way of the sdist
        (package,) = (tmp_path / "dist").glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(package).namelist()} == {"nirflow"}
    else:
        for step in (
            ["init", "-q"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "test"],
        ):
            run("git", *step, cwd=source)
        package = f"git+file://{source}"
    run(
        UV, "export", "--quiet", "--frozen", "--no-hashes", "--no-emit-project", "-o", tmp_path / "pins.txt", cwd=source
    )
    run(UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "env")
    run(UV, "pip", "install", "--quiet", "--python", tmp_path / "env", "-c", tmp_path / "pins.txt", package)
    shutil.rmtree(source)
    simulate.main(tmp_path / "work")
    nirflow = tmp_path / "env/bin/nirflow"
    assert run(nirflow, "convert", "incoming/network.nir", "net.zarr", cwd=tmp_path / "work").startswith("converted")
    if way == "wheel" or SOAK:  # a new environment takes long to start Prefect, and both get the same files
        assert "2 converted" in run(nirflow, "run", "job.yaml", cwd=tmp_path / "work")
