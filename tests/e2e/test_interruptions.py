"""Real processes: killed, interrupted, racing, and out of disk space."""

import json
import random
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

import nirflow
import simulate
from support import NIRFLOW, SOAK, bits, command, files, remove

# Loads the libraries first, so that kills fall within the work. It reports each finished block.
CONVERTER = """
import json, sys, dask.threaded, nirflow
source, target, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
nirflow.convert(source, target + "-unused.zarr", dry_run=True)
class Telling(nirflow.Progress):
    def advance(self, nbytes): print(nbytes, flush=True)
print("ready", flush=True)
sys.stdin.readline()
sys.exit(not nirflow.convert(source, target, progress=Telling(), check=False, **options).ok)
"""


def converter(source, target, **options):
    arguments = [sys.executable, "-c", CONVERTER, str(source), target, json.dumps(options)]
    process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "ready\n"
    return process


def voltages(url):
    return bits(nirflow.open(url)["lif1"]["v"].data)


def test_kills_at_random_moments_end_in_exact_results(place, large_file, recording_file):
    modes = [
        ("t.zarr", False),
        ("t.zarr", True),
        ("t.zarr", False),
        ("t.zarr", True),
        ("t.zarr.zip", True),
        ("t.h5", False),
    ]
    expected, seconds = {}, {}
    for name, overwrite in set(modes):
        remove(place)
        nirflow.convert(recording_file, f"{place}/{name}") if overwrite else None
        seconds[name, overwrite] = nirflow.convert(large_file, f"{place}/{name}", overwrite=overwrite).seconds
        expected[name] = files(place)
    new, old, chance, kills = voltages(large_file), voltages(recording_file), random.Random(0), 0
    while kills < (50 if SOAK else 6):
        name, overwrite = modes[kills % len(modes)]
        remove(place)
        target = f"{place}/{name}"
        nirflow.convert(recording_file, target) if overwrite else None
        with converter(large_file, target, overwrite=overwrite) as process:
            process.stdin.close()
            time.sleep(chance.uniform(0, seconds[name, overwrite]))
            process.kill()
        kills += process.returncode == -signal.SIGKILL
        try:
            assert voltages(target) in (new, old)
        except nirflow.DataError as error:
            assert not overwrite or ("complete copy" in str(error) and voltages(f"{target}.nirflow-new") == new)
        nirflow.convert(large_file, target, overwrite=overwrite)
        assert files(place) == expected[name], (kills, name, overwrite)


@pytest.fixture(scope="module")
def long_job(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.h5"
    nirflow.write(simulate.recording(256, 500, 200), path)
    return path


def test_a_run_killed_at_90_percent_redoes_under_20(place, long_job):
    with converter(long_job, f"{place}/t.zarr", workers=1) as process:
        process.stdin.close()
        done = 0
        while done < 0.9 * long_job.stat().st_size:
            done += float(process.stdout.readline())
        process.kill()
    assert process.returncode == -signal.SIGKILL
    result = nirflow.convert(long_job, f"{place}/t.zarr", verify=True).results[0]
    assert result.outcome == "converted" and result.resumed_bytes > 0.8 * result.plan.bytes


def test_ctrl_c_stops_cleanly_and_the_same_command_resumes(long_job, tmp_path):
    arguments = [NIRFLOW, "convert", long_job, tmp_path / "t.zarr", "--workers", "2"]
    with psutil.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        while not list(tmp_path.glob("t.zarr/.nirflow/receipt.*")):
            assert process.poll() is None
            time.sleep(0.001)
        children = process.children()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "Interrupted. The same command resumes the work.\n"
    assert process.returncode == 130
    _, alive = psutil.wait_procs(children, timeout=10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert "resumed" in command(*arguments[1:], "--verify").stdout


@pytest.mark.parametrize("name", ["t.zarr", "t.zarr.zip", "t.h5"])
def test_a_write_that_runs_out_of_room_is_one_line_and_loses_nothing(name, large_file, recording_file, tmp_path):
    nirflow.convert(recording_file, target := tmp_path / "out" / name)
    before = files(target)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    result = command("convert", large_file, target, "--overwrite", preexec_fn=limit)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1) and "File too large" in result.stderr
    assert name in result.stderr and files(target) == before
    assert command("convert", large_file, target, "--overwrite", "--verify").returncode == 0
    assert [path.name for path in target.parent.iterdir()] == [name]


@pytest.fixture(scope="session")
def rivals(tmp_path_factory):
    """Two recordings of one shape, each of several blocks."""
    paths = [tmp_path_factory.mktemp("rival") / "in.h5" for _ in range(2)]
    for seed, path in enumerate(paths):
        nirflow.write(simulate.recording(96 if SOAK else 32, 500, 128, seed=seed), path)
    return paths


@pytest.mark.parametrize("overwrite", [False, True], ids=["new", "overwrite"])
@pytest.mark.parametrize("same", [True, False], ids=["same source", "different sources"])
@pytest.mark.parametrize("name", ["t.zarr", "t.zarr.zip"])
def test_two_processes_racing_leave_one_correct_store(name, same, overwrite, place, rivals, graph_file):
    sources, target = [rivals[0]] * 2 if same else rivals, f"{place}/{name}"
    nirflow.convert(graph_file, target) if overwrite else None
    racers = [converter(source, target, overwrite=overwrite) for source in sources]
    for racer in racers:
        racer.stdin.close()
    codes = [racer.wait(120) for racer in racers]
    winners = [source for source, code in zip(sources, codes) if code == 0]
    assert len(winners) == 2 if same else len(winners) in ((1, 2) if overwrite else (1,))
    assert any(nirflow.verify(target, against=source, check=False).ok for source in winners)
    assert {key.partition("/")[0] for key in files(place)} == {name}
