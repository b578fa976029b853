import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import nirflow
import simulate
from nirflow.flows.jobfile.model import Job
from serving import serving
from support import ROOT, SOAK, work_on

FOLDER = ROOT / "deployments"


def moved(name, folder):
    """A job file, with its folders below `folder`, and no wait for new files."""
    text = (FOLDER / f"jobs/{name}.yaml").read_text().replace("/data/", f"{folder}/").replace("10m", "0s")
    (path := folder / f"{name}.yaml").write_text(text)
    return path


def test_the_nightly_job_archives_and_the_bulk_export_gives_the_spikes_back(tmp_path):
    simulate.main(tmp_path)
    for name, count in [("nightly", 2), ("bulk-export", 1)]:
        path = moved(name, tmp_path)
        assert (Job(path).name, work_on(path).counts) == (name, {"converted": count})
    before, after = (
        nirflow.open(tmp_path / name)["lif1"] for name in ("incoming/recording.h5", "export/part-00000.h5")
    )
    assert (before["spikes"].grid() == after["spikes"].grid()).all()


def test_compose_publishes_only_on_loopback_and_serves_a_job_for_its_cluster():
    services = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]
    assert [port for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1:4200:4200"]
    job = Job(str(FOLDER) + services["jobs"]["command"].split()[-1])
    assert job.options.scheduler in services["worker"]["command"].split()


@pytest.mark.skipif(not SOAK, reason="it starts Prefect five times")
def test_a_work_pool_runs_the_job(tmp_path):
    simulate.main(tmp_path)
    (tmp_path / "idle.yaml").write_text("source: a\ntarget: b\n")
    text = (FOLDER / "prefect.yaml").read_text().replace("/etc/nirflow/nightly.yaml", str(moved("nightly", tmp_path)))
    (tmp_path / "prefect.yaml").write_text(text)
    with serving(tmp_path, "idle.yaml") as service:
        for arguments in (
            "work-pool create nirflow --type process",
            "deploy --all",
            "deployment run nirflow/nightly",
            "worker start --pool nirflow --run-once",
        ):
            prefect = [Path(sys.executable).with_name("prefect"), *arguments.split()]
            subprocess.run(prefect, env=service.client_environment, cwd=tmp_path, check=True)
        (run,) = service.runs("nirflow", "Completed")
        assert service.outcomes(run["id"]) == {"network.nir": "converted", "recording.h5": "converted"}
