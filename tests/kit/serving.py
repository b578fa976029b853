"""`nirflow serve` as a process, and its Prefect server through the REST API."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

from support import NIRFLOW


def until(condition, seconds=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.2)


class Service:
    def __init__(self, folder, process, url, environment):
        self.folder, self.process, self.url, self.environment = folder, process, url, environment
        until(lambda: process.poll() is not None or self.lines("runs "), 180)
        assert process.poll() is None, (folder / "serve.err").read_text()
        self.password = (folder / "home/nirflow-password").read_text().strip()
        self.api = httpx.Client(base_url=f"{url}/api", auth=tuple(self.password.split(":")), trust_env=False)
        self.api.timeout = 30
        access = {"PREFECT_API_URL": f"{url}/api", "PREFECT_API_AUTH_STRING": self.password, "DO_NOT_TRACK": "1"}
        self.client_environment = environment | access

    def lines(self, text):
        lines = map(json.loads, (self.folder / "serve.log").read_text().splitlines())
        return [line for line in lines if text in line["message"]]

    def post(self, path, **body):
        """503 is how Prefect says that SQLite was busy."""
        answers = until(lambda: [answer] if (answer := self.api.post(path, json=body)).status_code != 503 else None)
        return answers[0].raise_for_status().json()

    def deployment(self, job):
        return self.api.get(f"/deployments/name/{job}/{job}").raise_for_status().json()

    def start(self, job, **parameters):
        """As the dashboard's Run button does."""
        return self.post(f"/deployments/{self.deployment(job)['id']}/create_flow_run", parameters=parameters)["id"]

    def runs(self, job, *states):
        chosen = {"state": {"name": {"any_": states}}}
        return self.post("/flow_runs/filter", flows={"name": {"any_": [job]}}, flow_runs=chosen, sort="START_TIME_ASC")

    def state(self, run):
        return self.api.get(f"/flow_runs/{run}").raise_for_status().json()["state"]

    def ended(self, run, seconds=90):
        final = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
        return until(lambda: (state := self.state(run))["type"] in final and state, seconds)

    def artifacts(self, run):
        found = self.post("/artifacts/filter", artifacts={"flow_run_id": {"any_": [run]}})
        return {artifact["key"].rpartition("-")[2]: artifact for artifact in found}

    def outcomes(self, run):
        return {row["file"]: row["outcome"] for row in json.loads(self.artifacts(run)["files"]["data"])}

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def serving(folder, *jobs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "DO_NOT"))}
    environment["PREFECT_HOME"] = str(folder / "home")
    with (folder / "serve.log").open("w") as log, (folder / "serve.err").open("w") as errors:
        arguments = [NIRFLOW, "serve", *map(str, jobs), "--port", str(port), "--json"]
        process = subprocess.Popen(arguments, stdout=log, stderr=errors, env=environment, cwd=folder)
    try:
        yield Service(folder, process, f"http://127.0.0.1:{port}", environment)
    finally:
        process.terminate()
        process.wait(60)
