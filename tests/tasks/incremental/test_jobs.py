"""A job's runs: what each takes, leaves for later, and remembers."""

import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import nir
import pytest

import nirflow
import simulate
from nirflow.storage.errors import Cancelled
from nirflow.storage.files.location import locate
from nirflow.storage.files.source import Source
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.incremental.job_lock import AlreadyRunning
from nirflow.tasks.run.progress import Progress
from support import files, filesystem, remove, run_job as run

LEDGER = ".nirflow-job/results.json"


def outcomes(report):
    return {os.path.basename(result.source): result.outcome for result in report.results}


def put(url, data):
    fs, path = filesystem(url)
    fs.pipe_file(path, data)


class Calling(Progress):
    def __init__(self, call):
        self.advance = lambda _: call()


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """The bytes of three different graphs."""
    folder = tmp_path_factory.mktemp("graphs")
    for seed in range(3):
        nir.write(folder / f"{seed}.nir", simulate.network(8, seed))
    return [(folder / f"{seed}.nir").read_bytes() for seed in range(3)]


@pytest.fixture
def incoming(tmp_path, graphs):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.nir").write_bytes(graphs[0])
    (folder / "b.nir").write_bytes(graphs[1])
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def opened(monkeypatch):
    """Gives the names of the sources and results that were opened since it was last called."""
    names, original = set(), Source.__init__

    def spy(self, location, *rest):
        names.add(location.name)
        original(self, location, *rest)

    def since():
        seen = set(names)
        names.clear()
        return seen

    monkeypatch.setattr(Source, "__init__", spy)
    return since


@pytest.mark.parametrize("to", ["zarr", "zarr.zip"])
def test_unchanged_sources_are_skipped_from_their_listing(place, to, graphs, opened):
    source, target = f"{place}/in", f"{place}/archive"
    locate(source).volume.make_folder(locate(source).path, parents=True)
    put(f"{source}/a.nir", graphs[0])
    put(f"{source}/notes.txt", b"no graph")
    first = run(source, target, to=to)
    assert outcomes(first) == {"a.nir": "converted", "notes.txt": "skipped"} and opened() >= {"a.nir", "notes.txt"}
    before, again = files(target), run(source, target, to=to)
    assert outcomes(again) == {"a.nir": "unchanged", "notes.txt": "skipped"} and not opened()
    assert files(target) == before
    for name in ("target", "kind", "source_bytes", "target_bytes", "verified", "reason"):
        assert [getattr(result, name) for result in again.results] == [getattr(r, name) for r in first.results]
    put(f"{source}/b.nir", graphs[1])
    assert run(source, target, to=to).counts == {"unchanged": 1, "converted": 1, "skipped": 1}
    assert {name for name in opened() if "draft" not in name} == {"b.nir", f"b.nir.{to}"}


def test_a_job_that_exports_stores_skips_them_too(incoming, out, tmp_path, opened):
    run(incoming, out)
    assert outcomes(run(out, tmp_path / "back", to="source")) == dict.fromkeys(
        ("a.nir.zarr", "b.nir.zarr"), "converted"
    )
    opened()
    assert run(out, tmp_path / "back", to="source").counts == {"unchanged": 2} and not opened()


def test_what_was_not_verified_or_was_made_otherwise_is_not_taken_on_trust(incoming, out):
    assert not any(result.verified for result in run(incoming, out, verify=False).results)
    assert [(result.outcome, result.verified) for result in run(incoming, out).results] == [("unchanged", True)] * 2
    assert run(incoming, out, stages=(nirflow.stage("cast:dtype=float16"),)).counts == {"failed": 2}


def test_a_filter_and_a_dry_run_leave_the_rest_for_later(incoming, out):
    assert run(incoming, out, dry_run=True).counts == {"planned": 2} and not out.exists()
    assert outcomes(run(incoming, out, only="a*")) == {"a.nir": "converted"}
    assert outcomes(run(incoming, out)) == {"a.nir": "unchanged", "b.nir": "converted"}


def test_a_file_waits_until_it_has_rested(incoming, out, opened):
    os.utime(incoming / "a.nir", (0, time.time() - 120))
    report = run(incoming, out, settle=60)
    assert outcomes(report) == {"a.nir": "converted", "b.nir": "waiting"} and report.ok
    assert "must rest for 60 s" in report.results[1].reason and "b.nir" not in opened()
    os.utime(incoming / "b.nir", (0, time.time() - 120))
    assert outcomes(run(incoming, out, settle=60)) == {"a.nir": "unchanged", "b.nir": "converted"}


def test_a_growing_file_waits_and_a_later_run_takes_it(incoming, out, graphs, monkeypatch, opened):
    (incoming / "b.nir").write_bytes(graphs[1][:4000])
    engine = Engine()
    monkeypatch.setattr(engine.stopped, "wait", lambda _: (incoming / "b.nir").write_bytes(graphs[1][:8000]))
    assert outcomes(run(incoming, out, engine, settle=4)) == {"a.nir": "converted", "b.nir": "waiting"}
    assert "b.nir" not in opened()
    (incoming / "b.nir").write_bytes(graphs[1])
    assert outcomes(run(incoming, out, settle=0.2)) == {"a.nir": "unchanged", "b.nir": "converted"}


@pytest.mark.parametrize("size", [4000, None], ids=["unreadable", "readable"])
def test_a_file_that_changes_during_the_run_waits(incoming, out, graphs, size):
    class Writing(Progress):
        def expect(self, files, nbytes):
            (incoming / "b.nir").write_bytes(graphs[2][:size])

    assert outcomes(run(incoming, out, progress=Writing())) == {"a.nir": "converted", "b.nir": "waiting"}
    assert not (out / "b.nir.zarr").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how a file is open")
def test_a_file_that_is_open_for_writing_waits(incoming, out):
    with open(incoming / "a.nir", "rb"), open(incoming / "b.nir", "ab"):
        assert outcomes(run(incoming, out)) == {"a.nir": "converted", "b.nir": "waiting"}
    assert outcomes(run(incoming, out)) == {"a.nir": "unchanged", "b.nir": "converted"}


def test_a_file_that_an_unseen_program_has_locked_waits(incoming, out, monkeypatch):
    monkeypatch.setattr("nirflow.tasks.incremental.settling._open_for_writing", set)
    with h5py.File(incoming / "b.nir", "r+", locking=True):
        assert outcomes(run(incoming, out)) == {"a.nir": "converted", "b.nir": "waiting"}


def test_a_changed_source_replaces_its_result_only_with_overwrite(incoming, place, graphs):
    run(incoming, place)
    before = files(f"{place}/b.nir.zarr")
    (incoming / "a.nir").touch()
    (incoming / "b.nir").write_bytes(graphs[2])
    for _ in range(2):
        report = run(incoming, place)
        assert outcomes(report) == {"a.nir": "unchanged", "b.nir": "failed"}
        assert "`overwrite: true`" in report.results[1].reason and files(f"{place}/b.nir.zarr") == before
    assert outcomes(run(incoming, place, overwrite=True)) == {"a.nir": "unchanged", "b.nir": "converted"}
    assert not nirflow.diff(incoming / "b.nir", f"{place}/b.nir.zarr")


def test_a_bad_file_stays_failed_unopened_until_it_changes_or_is_retried(incoming, out, graphs, opened):
    (incoming / "a.nir").write_bytes(graphs[0][:4000])
    first = run(incoming, out)
    assert outcomes(first) == {"a.nir": "failed", "b.nir": "converted"} and "truncated" in first.results[0].reason
    assert first.results[0].reason in (out / LEDGER).read_text() and "a.nir" in opened()
    again = run(incoming, out)
    assert not again.ok and again.results[0].reason == first.results[0].reason and not opened()
    assert not run(incoming, out, retry_failed=True).ok and opened() == {"a.nir"}
    (incoming / "a.nir").write_bytes(graphs[0])
    assert outcomes(run(incoming, out)) == {"a.nir": "converted", "b.nir": "unchanged"}


def test_a_failure_of_the_storage_is_not_held_against_the_file(incoming, s3, moto):
    moto.control(fail=["PUT", "b.nir.zarr", 403, 1000])
    assert outcomes(run(incoming, s3)) == {"a.nir": "converted", "b.nir": "failed"}
    moto.control()
    assert outcomes(run(incoming, s3)) == {"a.nir": "unchanged", "b.nir": "converted"}


@pytest.mark.parametrize("to", ["zarr", "zarr.zip"])
def test_a_deleted_result_is_remade(incoming, out, to):
    run(incoming, out, to=to)
    before = files(out / f"b.nir.{to}")
    remove(out / f"b.nir.{to}")
    assert outcomes(run(incoming, out, to=to)) == {"a.nir": "unchanged", "b.nir": "converted"}
    assert files(out / f"b.nir.{to}") == before


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        lambda path: path.write_bytes(b"\xff\0\xfe"),
        lambda path: path.write_text("[1, 2]"),
        lambda path: path.write_text(path.read_text().replace('"kind"', '"kinb"').replace('"reason"', '"reasom"')),
        lambda path: path.write_text(path.read_text().replace('"findings": []', '"findings": [7]')),
    ],
    ids=["lost", "cut short", "noise", "other JSON", "other fields", "other types"],
)
def test_a_lost_or_corrupt_ledger_loses_nothing(incoming, out, damage, opened):
    (incoming / "c.nir").write_bytes(b"no graph")
    reason = run(incoming, out).results[2].reason
    before = files(out / "a.nir.zarr")
    damage(out / LEDGER)
    opened()
    for is_mended in (False, True):
        report = run(incoming, out)
        assert outcomes(report) == {"a.nir": "unchanged", "b.nir": "unchanged", "c.nir": "failed"}
        assert report.results[2].reason == reason and is_mended == (not opened())
    assert files(out / "a.nir.zarr") == before


def test_helper_processes_find_results_without_the_ledger(incoming, out, graphs):
    for number in range(48):
        (incoming / f"{number}.nir").write_bytes(graphs[0])
    assert run(incoming, out, Engine(workers=2), verify=False).counts == {"converted": 50}
    (out / LEDGER).unlink()
    assert run(incoming, out, Engine(workers=2), verify=False).counts == {"unchanged": 50}


def test_jobs_that_share_a_target_keep_each_others_entries(incoming, out, opened):
    other = Calling(lambda: run(incoming, out, job="other", only="b.nir"))
    assert run(incoming, out, progress=other, only="a.nir").ok and "b.nir" in opened()
    assert run(incoming, out).counts == {"unchanged": 2} and not opened()


STUCK = """
import sys, nirflow
from nirflow.flows.jobfile.model import Job, Overrides
from nirflow.tasks.driver import Driver
class Stuck(nirflow.Progress):
    def advance(self, nbytes): print("writing", flush=True); sys.stdin.read()
job = Job({"name": "nightly", "source": sys.argv[1], "target": sys.argv[2], "settle": 0, "verify": False})
job.work(Driver(job.prepare_run(Overrides(), Stuck())))
"""


def test_runs_of_a_job_never_overlap_and_a_killed_one_does_not_block_the_next(incoming, place):
    arguments = [sys.executable, "-c", STUCK, incoming, place]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"writing\n"
            for _ in range(2):  # being refused must not end the other's turn
                with pytest.raises(AlreadyRunning, match="another run of this job has not ended"):
                    run(incoming, place)
        finally:
            process.kill()
    assert run(incoming, place).counts == {"converted": 2}
    assert [name for name in files(place) if ".nirflow" in name] == [LEDGER]


def test_runs_in_one_process_do_not_overlap_either(incoming, out):
    class Again(Progress):
        def expect(self, files, nbytes):
            run(incoming, out)

    with pytest.raises(AlreadyRunning):
        run(incoming, out, progress=Again())
    assert run(incoming, out).counts == {"converted": 2}


def test_a_stopped_run_ends_at_once_and_the_next_resumes_it(incoming, large_file, out, tmp_path, opened):
    (incoming / "large.h5").symlink_to(large_file)
    engine = Engine("256MiB", workers=2)
    with pytest.raises(Cancelled):
        stop = Calling(lambda: (out / "large.h5.zarr").exists() and engine.stopped.set())
        run(incoming, out, engine, stop)
    assert not (out / "large.h5.zarr/zarr.json").exists()
    opened()
    report = run(incoming, out, Engine("256MiB"))
    assert outcomes(report) == {"a.nir": "unchanged", "b.nir": "unchanged", "large.h5": "converted"}
    assert 0 < report.results[2].resumed_bytes < report.results[2].plan.bytes / 2 and "a.nir" not in opened()
    nirflow.convert(incoming / "large.h5", tmp_path / "whole.zarr", memory="256MiB")
    assert files(out / "large.h5.zarr") == files(tmp_path / "whole.zarr")
