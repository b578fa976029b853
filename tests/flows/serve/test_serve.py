"""One `nirflow serve`, from its start to its end. The tests run in this order."""

import http.server
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime

import httpx
import nir
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import nirflow
import simulate
from serving import serving, until
from support import NIRFLOW, ROOT, command

pytestmark = pytest.mark.xdist_group("serve")

BROKEN = "<img src=x onerror=alert(1)> `**b**` [l](http:x) {0}.nir"
SLOW = """\
import os, pathlib, time

def slow(values):
    if (gate := pathlib.Path(__file__).with_name("gate")).exists():
        gate.write_text(str(os.getpid()))
        time.sleep(0.5)
    return values
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    simulate.main(folder := tmp_path_factory.mktemp("serve"))
    (folder / "often.yaml").write_text("source: incoming\ntarget: archive\nsettle: 1s\nschedule: {interval: 4s}\n")
    (folder / "slow.py").write_text(SLOW)
    stages = "stages: ['function:call=slow.py:slow,on=*/v']"
    for name in ("slow", "alone"):
        (folder / f"{name}.yaml").write_text(f"source: many\ntarget: {name}\nworkers: 1\nsettle: 0\n{stages}\n")
    (folder / "many").mkdir()
    for number in range(40):
        nir.write_data(folder / f"many/{number}.h5", simulate.recording(2, 20, 4))
    with serving(folder, "often.yaml", "slow.yaml") as service:
        yield service


@pytest.fixture
def gate(service):
    """While this file exists, the slow jobs take minutes. They write their process's id into it."""
    shutil.rmtree(service.folder / "slow", ignore_errors=True)
    (gate := service.folder / "gate").write_text("")
    yield gate
    gate.unlink(missing_ok=True)


def working(gate):
    return int(until(gate.read_text))


@pytest.fixture(scope="module")
def killed(service):
    """A `nirflow run` that nothing supervises, killed early on, because noticing that takes over a minute."""
    (gate := service.folder / "gate").write_text("")
    with subprocess.Popen([NIRFLOW, "run", service.folder / "alone.yaml"], env=service.environment) as process:
        working(gate)
        (run,) = service.runs("alone", "Running")
        beats = {
            "event": {"name": ["prefect.flow-run.heartbeat"]},
            "resource": {"id": [f"prefect.flow-run.{run['id']}"]},
        }
        until(lambda: service.post("/events/filter", filter=beats)["total"])
        process.kill()
    gate.unlink()
    return run["id"], time.time()


@pytest.fixture(scope="module")
def notified(service):
    messages = queue.Queue()

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            messages.put(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        script = [sys.executable, ROOT / "deployments/notify.py", f"http://127.0.0.1:{server.server_port}"]
        subprocess.run(script, env=service.client_environment, check=True)
        yield messages
        server.shutdown()


@pytest.fixture(scope="module")
def failed(service, notified):
    """The scheduled run that met a new recording and a broken graph."""
    until(lambda: service.runs("often", "Completed"))
    incoming, drop = service.folder / "incoming", service.folder / "drop"
    drop.mkdir()
    shutil.copy(incoming / "recording.h5", drop / "new.h5")
    (drop / BROKEN).write_bytes((incoming / "network.nir").read_bytes()[:999])
    drop.rename(incoming / "today")
    run = until(lambda: service.runs("often", "Failed"))[0]
    until(lambda: service.runs("often", "Failed")[1:])
    service.api.post(f"/deployments/{service.deployment('often')['id']}/pause_deployment").raise_for_status()
    return run


def test_a_schedule_fires_and_takes_what_is_new(service, killed, failed):
    first = service.runs("often", "Completed")[0]
    assert first["auto_scheduled"] and first["name"].startswith("often 20")
    assert service.outcomes(first["id"]) == {"network.nir": "converted", "recording.h5": "converted"}
    old = {"network.nir": "unchanged", "recording.h5": "unchanged", f"today/{BROKEN}": "failed"}
    assert service.outcomes(failed["id"]) == old | {"today/new.h5": "converted"}
    assert service.outcomes(service.runs("often", "Failed")[1]["id"]) == old | {"today/new.h5": "unchanged"}
    assert "the file is truncated" in failed["state"]["message"]
    tasks = service.post("/task_runs/filter", flow_runs={"id": {"any_": [failed["id"]]}})
    states = {task["name"]: task["state_type"] for task in tasks}
    assert (states[f"ingest today/{BROKEN} and 1 more"], states["write today/new.h5"]) == ("FAILED", "COMPLETED")
    assert not nirflow.diff(service.folder / "incoming/today/new.h5", service.folder / "archive/today/new.h5.zarr")


def test_the_documented_automation_tells_of_a_failure(failed, notified):
    assert notified.get(timeout=60).startswith(f"{failed['name']} Failed: 2 unchanged, 1 failed")


def test_the_dashboard_shows_the_run_in_a_browser(service, failed):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--no-proxy-server", "--disable-quic"]
        )
        page, strays = browser.new_page(viewport={"width": 1400, "height": 1200}), []
        page.route(lambda url: not url.startswith(service.url), lambda route: (strays.append(route), route.abort()))
        page.on("dialog", strays.append)
        expect.set_options(timeout=30_000)
        page.goto(service.url)
        page.locator("input[type=password]").fill(service.password)
        page.keyboard.press("Enter")
        page.wait_for_url("**/dashboard*")

        def show(name):
            page.goto(f"{service.url}/runs/flow-run/{failed['id']}?tab=Artifacts")
            page.get_by_text(f"often-{name}").click()
            page.wait_for_url("**/artifacts/**")

        show("progress")
        expect(page.get_by_text("4 of 4 files")).to_be_visible()
        expect(page.get_by_text("Progress: 100%")).to_be_visible()
        show("files")
        expect(page.get_by_role("row", name="today/new.h5")).to_contain_text("MiB/s")
        expect(page.get_by_role("cell", name=f"today/{BROKEN}", exact=True)).to_be_visible()
        show("problems")
        expect(page.locator("code").first).to_have_text(f"today/{BROKEN}")
        expect(page.locator("li").get_by_text("The next run tries again")).to_be_visible()
        show("pictures")
        expect(page.get_by_alt_text("raster")).to_have_js_property("naturalWidth", 900)
        assert not strays


def test_the_server_is_closed_to_others(service):
    assert (service.folder / "home/nirflow-password").stat().st_mode & 0o777 == 0o600
    assert service.password.partition(":")[2] not in (service.folder / "serve.log").read_text()
    with httpx.Client(base_url=f"{service.url}/api", trust_env=False) as stranger:
        assert stranger.post("/flow_runs/filter").status_code == 401
        preflight = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in stranger.options("/flow_runs/filter", headers=preflight).headers
    (server,) = [child for child in service.family() if "nirflow.flows.serve.prefect_server" in child.cmdline()]
    assert {link.laddr.ip for link in server.net_connections()} == {"127.0.0.1"}
    assert service.api.get("/admin/settings").json()["server"]["analytics_enabled"] is False
    assert server.environ()["DO_NOT_TRACK"] == "1"
    second = command("serve", service.folder / "slow.yaml", env=service.environment)
    assert second.returncode == 2 and f"already running at {service.url}" in second.stderr


def test_a_run_takes_only_safe_overrides(service, gate):
    gate.unlink()
    assert set(service.deployment("slow")["parameter_openapi_schema"]["properties"]) == {
        *("only", "dry_run", "workers", "retry_failed")
    }
    run = service.start("slow", only="1?.h5", dry_run=True, workers=2)
    assert service.ended(run)["message"] == "10 planned (10 not a full copy)"
    for override in ({"workers": 0}, {"target": "elsewhere"}):
        with pytest.raises(httpx.HTTPStatusError, match="409"):
            service.start("slow", **override)
    assert not (service.folder / "slow").exists()


def test_a_job_never_overlaps_itself_and_cancel_stops_it(service, gate):
    run = service.start("slow")
    process = working(gate)
    queued = service.start("slow")
    rival = command("run", service.folder / "slow.yaml", env=service.environment)
    assert rival.returncode == 1 and "another run of this job has not ended" in rival.stderr
    assert service.runs("slow", "Skipped") and service.state(queued)["type"] == "SCHEDULED"
    assert service.artifacts(run)["progress"]["data"] < 100
    service.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})
    assert "the next run resumes" in service.ended(run, 30)["message"]
    until(lambda: not psutil.pid_exists(process))
    gate.unlink()
    assert service.ended(queued)["type"] == "COMPLETED"
    assert nirflow.verify(service.folder / "slow").counts == {"verified": 40}


def test_a_killed_run_shows_as_crashed(service, gate, killed):
    run = service.start("slow")
    os.kill(working(gate), signal.SIGKILL)
    assert service.ended(run, 30)["type"] == "CRASHED"
    state = service.ended(killed[0], 120)
    assert state["type"] == "CRASHED" and datetime.fromisoformat(state["timestamp"]).timestamp() - killed[1] < 120


def test_work_is_committed_while_the_server_is_gone_and_the_database_may_be_lost(service, gate):
    service.start("slow")
    working(gate)
    service.process.send_signal(signal.SIGSTOP)  # so that it cannot start the server again yet
    try:
        (server,) = [child for child in service.family() if "nirflow.flows.serve.prefect_server" in child.cmdline()]
        server.kill()
        gate.unlink()
        until(lambda: (service.folder / "slow/.nirflow-job/results.json").exists())
        until(lambda: nirflow.verify(service.folder / "slow", check=False).counts == {"verified": 40})
        for path in (service.folder / "home").glob("prefect.db*"):
            path.unlink()
    finally:
        service.process.send_signal(signal.SIGCONT)
    until(lambda: service.lines("is back"), 180)
    assert service.ended(service.start("slow"))["message"] == "40 unchanged (40 not a full copy)"


def test_stopping_leaves_no_process(service, gate):
    service.start("slow")
    working(gate)
    family = service.family()
    service.process.terminate()
    assert service.process.wait(60) == 0 and service.lines("slow: Cancelled")[1:]
    until(lambda: not any(child.is_running() and child.status() != "zombie" for child in family), 10)
    assert "Traceback" not in (service.folder / "serve.err").read_text()
