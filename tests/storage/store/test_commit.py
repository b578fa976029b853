"""The commit under failure and under competition, at each single write in turn."""

import errno
import itertools
import os
import threading
import types
from contextlib import contextmanager, suppress

import nir
import numpy as np
import pytest

import nirflow
from nirflow.storage.files.local import LocalVolume
from nirflow.storage.files.remote import RemoteVolume
from nirflow.storage.store import claim, commit
from support import SOAK, bits, files, filesystem, one_observable, outside_view, remove

WRITES = ["create", "replace", "publish", "delete", "copy", "make_folder", "remove_folder", "flush"]


# After a kill, the thread that gives a claim back cannot write either.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


class Killed(BaseException):
    pass


@contextmanager
def at_each_write(hook):
    """Calls `hook(do, name, arguments)` in place of every change to a store, one change at a time."""
    inside, turn = threading.local(), threading.RLock()

    def intercepted(name, original):
        def write(*arguments, **options):
            if getattr(inside, "write", False) or hook.paused:
                return original(*arguments, **options)
            with turn:
                inside.write = True
                try:
                    return hook(lambda *changed: original(*changed or arguments, **options), name, arguments)
                finally:
                    inside.write = False

        return write

    hook.paused = False
    with pytest.MonkeyPatch.context() as patch:
        for name in WRITES:
            for volume in (
                (LocalVolume, RemoteVolume) if name not in ("make_folder", "remove_folder", "flush") else (LocalVolume,)
            ):
                if hasattr(volume, name):
                    patch.setattr(volume, name, intercepted(name, getattr(volume, name)))
        patch.setattr(os, "rename", intercepted("rename", os.rename))
        patch.setattr(RemoteVolume, "each", LocalVolume.each)
        yield


class Failing:
    """Write number `at` fails. A kill also stops every later one, and leaves a local file half-written."""

    def __init__(self, at, kill):
        self.at, self.kill, self.count = at, kill, 0

    def __call__(self, do, name, arguments):
        self.count += 1
        if self.count == self.at and name == "create" and isinstance(arguments[0], LocalVolume) and len(arguments) == 3:
            with suppress(FileExistsError):
                if not arguments[1].endswith("../zarr.json") and "/claim." not in arguments[1]:
                    do(*arguments[:2], [(data := b"".join(arguments[2]))[: len(data) // 2]])
        if self.count == self.at or (self.kill and self.count > self.at):
            raise Killed if self.kill else OSError(errno.ENOSPC, "No space left on device")
        return do()


class Case:
    """Two sources with the same layout, and what a clean conversion makes of each."""

    def __init__(self, tmp_path, place, name):
        self.place, self.target = place, f"{place}/{name}"
        self.sources, self.values, self.stored, self.seen = [], [], [], []
        for seed in range(2):
            values = np.random.default_rng(seed).integers(0, 3, (3, 1024, 256)).astype("f4")
            recording = one_observable(nir.TimeGriddedData(values, 0.1))
            recording.nodes[f"only{seed}"] = nir.NIRNodeData({"x": nir.TimeGriddedData(values[:1, :2, :2], 0.1)})
            nir.write_data(source := tmp_path / f"in{seed}.h5", recording, compression=None)
            nirflow.convert(source, clean := tmp_path / f"reference{seed}" / name)
            self.sources.append(source)
            self.values.append(bits(values))
            self.stored.append(files(clean.parent))
            self.seen.append(outside_view(clean))

    def reset(self, old):
        remove(self.place)
        fs, path = filesystem(self.place)
        for key, data in self.stored[1].items() if old else ():
            if "://" not in self.place:
                fs.makedirs(os.path.dirname(f"{path}/{key}"), exist_ok=True)
            fs.pipe_file(f"{path}/{key}", data)

    def convert(self, which, **options):
        return nirflow.convert(self.sources[which], self.target, workers=1, check=False, **options).results[0]

    def read(self, url):
        return bits(nirflow.open(url)["lif"]["x"].data)

    def check_readers(self, must_have_a_copy):
        for url in (self.target, self.target + ".nirflow-new", self.target + ".nirflow-old"):
            view = outside_view(url).items()
            assert any(view <= seen.items() for seen in self.seen), f"zarr reads wrong values from {url}"
        try:
            assert self.read(self.target) in self.values
        except nirflow.DataError as error:
            if must_have_a_copy:
                assert "the complete copy is " in str(error) and ".nirflow-new" in str(error)
                assert self.read(self.target + ".nirflow-new") == self.values[0]

    def check_exactly(self, which):
        assert files(self.place) == self.stored[which]
        if "://" not in self.place:
            assert os.listdir(self.place) == [os.path.basename(self.target)]


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "disk full"])
@pytest.mark.parametrize("overwrite", [False, True], ids=["new", "overwrite"])
@pytest.mark.parametrize("name", ["t.zarr", "t.zarr.zip", "t.h5"])
def test_failing_at_every_write_in_turn(name, overwrite, kill, place, tmp_path):
    case = Case(tmp_path, place, name)
    on_s3 = (6 if overwrite else 2) if kill else 11
    for at in itertools.count(1, 1 if SOAK or "://" not in place else on_s3):
        case.reset(old=overwrite)
        with at_each_write(hook := Failing(at, kill)), suppress(Killed):
            result = case.convert(0, overwrite=overwrite)
            assert result.outcome == "converted" or "No space left" in result.reason
        case.check_readers(must_have_a_copy=overwrite)
        assert case.convert(0, overwrite=overwrite).outcome in ("converted", "unchanged")
        case.check_exactly(0)
        if hook.count < at:
            break
    assert at > (12 if name == "t.zarr" else 2)


class Interrupting:
    """Lets a rival run from start to end just before write number `at`."""

    def __init__(self, at, rival):
        self.at, self.rival, self.count, self.result = at, rival, 0, None

    def __call__(self, do, name, arguments):
        self.count += 1
        if self.count == self.at:
            self.paused = True
            self.result = self.rival()
            self.paused = False
        return do()


@pytest.mark.parametrize("overwrite", [False, True], ids=["new", "overwrite"])
@pytest.mark.parametrize("rival", ["same plan", "other plan", "other plan, lease run out"])
def test_a_rival_at_every_write_in_turn(rival, overwrite, place, tmp_path, monkeypatch):
    case = Case(tmp_path, place, "t.zarr")
    which = int(rival != "same plan")

    def compete():
        with monkeypatch.context() as patch:
            if "lease" in rival:
                patch.setattr(claim.Log, "is_live", lambda *_: False)
            patch.setattr(claim.time, "sleep", waiting)
            with suppress(Killed):
                return case.convert(which, overwrite=overwrite)

    def waiting(seconds, sleep=claim.time.sleep):
        if threading.current_thread().name == "nirflow-lease":
            return sleep(seconds)
        raise Killed  # it would wait for the first run, which cannot go on until it is done

    for at in itertools.count(1, 1 if SOAK or "://" not in place else 11):
        case.reset(old=False)
        if overwrite:
            nirflow.write({"old": np.arange(3)}, case.target)
        with at_each_write(hook := Interrupting(at, compete)):
            first = case.convert(0, overwrite=overwrite)
        if hook.count < at:
            break
        outcomes = {0: first.outcome} | ({1: hook.result.outcome} if hook.result else {})
        winner = case.values.index(case.read(case.target))
        if rival == "same plan":
            assert "failed" not in outcomes.values(), (at, first, hook.result)
        elif not overwrite:
            assert outcomes[winner] != "failed" and outcomes.get(1 - winner, "failed") == "failed", (
                at,
                first,
                hook.result,
            )
        assert outside_view(case.target) == case.seen[winner], at
        assert case.convert(winner, overwrite=overwrite).outcome == "unchanged", at
        case.check_exactly(winner)
    assert at > 12


def test_a_run_that_waited_for_a_rivals_swap_removes_its_late_uploads(s3, tmp_path, monkeypatch):
    case, swap, calls = Case(tmp_path, f"{s3}/out", "t.zarr"), commit.swap, itertools.count()

    def by_a_rival(target):
        """It has sealed first, and ends its swap while this run waits. Its listing missed one upload."""
        if next(calls):
            swap(target)
            target.volume.create(f"{target.path}.nirflow-new/late/c.0", [b"late"])
        raise claim.Superseded

    case.reset(old=True)
    monkeypatch.setattr(commit, "swap", by_a_rival)
    assert case.convert(0, overwrite=True).outcome == "unchanged"
    case.check_exactly(0)


def test_another_machines_claim_holds_until_its_lease_ends(place, tmp_path, monkeypatch):
    case = Case(tmp_path, place, "t.zarr")
    with (
        monkeypatch.context() as patch,
        at_each_write(Failing(8 if "://" not in place else 3, kill=True)),
        suppress(Killed),
    ):
        patch.setattr(claim.process_id, "me", lambda: "elsewhere-1-1")
        case.convert(0)
    assert "another run is writing something else" in case.convert(1).reason
    later = claim.time.time() + claim.LEASE + 1
    with monkeypatch.context() as patch:
        patch.setattr(claim, "time", types.SimpleNamespace(**vars(claim.time) | {"time": lambda: later}))
        assert case.convert(1).outcome == "converted"
    case.check_exactly(1)


def test_everything_is_on_the_disk_before_what_points_to_it(large_file, tmp_path):
    unflushed, kinds = set(), []

    def watch(do, name, arguments):
        if name == "flush":
            unflushed.difference_update(arguments[1])
        elif name == "create" and "/.nirflow/" not in (path := os.path.normpath(arguments[1])):
            kind = "root" if path.endswith(".zarr/zarr.json") else "metadata" if path.endswith("json") else "data"
            assert kind in kinds or not unflushed
            kinds.append(kind)
            unflushed.add(path)
        return do()

    with at_each_write(watch):
        nirflow.convert(large_file, tmp_path / "t.zarr")
    assert [kind for kind, _ in itertools.groupby(kinds)] == ["data", "metadata", "root"]
    assert not unflushed


@pytest.mark.parametrize("name", ["t.zarr", "t.zarr.zip", "t.h5"])
def test_a_source_that_changes_is_not_committed(name, place, tmp_path):
    case = Case(tmp_path, place, name)
    fs, source = filesystem(url := f"{place}-source.h5")
    fs.pipe_file(source, case.sources[0].read_bytes())

    class Meddling(nirflow.Progress):
        def advance(self, nbytes):
            fs.pipe_file(source, case.sources[1].read_bytes())

    with pytest.raises(nirflow.DataError, match="changed while it was being read"):
        nirflow.convert(url, case.target, progress=Meddling(), workers=1)
    assert files(place) == {}


def test_resuming_does_not_trust_a_shard_that_was_damaged_meanwhile(large_file, tmp_path):
    with at_each_write(Failing(30, kill=True)), suppress(Killed):
        nirflow.convert(large_file, tmp_path / "t.zarr", workers=1)
    shard = tmp_path / "t.zarr/lif1/v/c.0.0.0"
    shard.write_bytes(bytes(100) + shard.read_bytes()[100:])
    assert nirflow.convert(large_file, tmp_path / "t.zarr", verify=True).results[0].resumed_bytes > 0
