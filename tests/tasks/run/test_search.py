import glob
import os
import shutil
import socket

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings, strategies as st

import nirflow
from nirflow.storage.files.location import locate
from nirflow.tasks.run.search import apply_only, contains, search


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")


def recording(place, value=1.0):
    nirflow.write({"lif": {"v": nirflow.Grid(np.full((1, 3, 2), value), 1e-3)}}, place)


def listing(place):
    return {item.name: item.flaw or item.exclusion for item in search(locate(place))}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("r[1].h5", ["a/r[1].h5", "a/r1.h5"]),
        ("a/r[1].h5", ["a/r[1].h5", "a/r1.h5"]),
        ("b", ["b/deep/r2.h5"]),
        ("b/deep/", ["b/deep/r2.h5"]),
        ("deep", ["b/deep/r2.h5"]),
        ("*2.h5", ["b/deep/r2.h5"]),
        ("in/b/deep/r2.h5", ["b/deep/r2.h5"]),
        ("./in/b", ["b/deep/r2.h5"]),
        ("{top}/in/b/*", ["b/deep/r2.h5"]),
    ],
)
def test_a_selection_takes_names_patterns_folders_and_printed_paths(pattern, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path / "in", "a/r[1].h5", "a/r1.h5", "b/deep/r2.h5")
    assert {item.name for item in apply_only(search(locate("in")), pattern.format(top=tmp_path))} == set(expected)


def test_a_selection_of_nothing_is_refused_and_folders_above_the_source_match_no_wildcard(tmp_path):
    touch(tmp_path / "scratch/in", "a.h5")
    with pytest.raises(nirflow.DataError, match="picks none of the sources; they are a.h5"):
        apply_only(search(locate(tmp_path / "scratch/in")), "*scratch*")
    assert apply_only([], "a.h5") == []


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_hidden_names_and_special_files_are_listed_as_excluded(pattern, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "a/r.h5", ".git/r.h5", ".DS_Store", "Thumbs.db", "_SUCCESS", "b.zarr.nirflow-old/zarr.json")
    os.mkfifo("pipe.h5")
    with socket.socket(socket.AF_UNIX) as own:
        own.bind("socket")
    for link, leads_to in {"gone.h5": "nowhere", "loop": "loop", "a/up": "..", "again": "a"}.items():
        os.symlink(leads_to, link)
    assert listing(tmp_path / pattern) == {
        **dict.fromkeys(["a/r.h5", "again/r.h5", "_SUCCESS", "b.zarr.nirflow-old"]),
        **dict.fromkeys([".git", ".DS_Store"], "hidden"),
        **dict.fromkeys(["gone.h5", "loop"], "a link that leads nowhere"),
        **dict.fromkeys(["a/up", "again/up"], "a link to a folder above it"),
        "Thumbs.db": "left by a file manager",
        "pipe.h5": "a named pipe",
        "socket": "a socket",
    }
    assert listing("pipe.h5") == {"pipe.h5": "this is a named pipe, and no file"}


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["*", "**", "a", "?", "[ab]*", "*.h5", "b"]), min_size=1, max_size=4))
def test_a_pattern_finds_what_the_standard_library_does(tmp_path_factory, parts):
    top = tmp_path_factory.getbasetemp() / "globbed"
    names = ["a/a/b.h5", "a/b/a/c.h5", "a/c.h5", "b/b", "ab.h5", "c/a/b/a.txt"]
    touch(top, *names)
    # Some versions of glob take a file for the folder before a last `**`.
    matched = [path for path in glob.glob(f"{top}/{'/'.join(parts)}", recursive=True) if os.path.exists(path)]
    expected = {f"{top}/{n}" for n in names if any(f"{top}/{n}/".startswith(f"{m.rstrip('/')}/") for m in matched)}
    try:
        found = {item.location.path for item in search(locate(top.joinpath(*parts))) if item.stat}
    except nirflow.DataError:
        found = set()
    assert found == expected


def test_a_pattern_finds_a_file_that_was_put_into_a_store_but_none_of_the_stores_own(tmp_path):
    recording(tmp_path / "a.zarr")
    touch(tmp_path, "a.zarr/mine.json", "plain.zarr/b.json")
    assert list(listing(tmp_path / "**/*.json")) == ["a.zarr/mine.json", "plain.zarr/b.json"]
    assert list(listing(tmp_path / "**/*")) == ["a.zarr", "plain.zarr"]


@pytest.mark.parametrize("names", [["x.zarr/r.h5"], ["x/r.h5", "x/zarr.json"]])
def test_a_folder_that_only_looks_like_a_store_fails_aloud(names, tmp_path):
    touch(tmp_path / "in", *names)
    assert nirflow.convert(tmp_path / "in", tmp_path / "out", check=False).counts == {"failed": 1}


@pytest.mark.parametrize("source", ["in", "in/*/*.h5", "in/{chip}/{run}.h5"])
def test_a_folder_that_may_not_be_read_fails_by_its_name(source, tmp_path, monkeypatch):
    for chip in "ab":
        recording(tmp_path / f"in/{chip}/r.h5")
    scandir = os.scandir

    def guarded(path):  # root, as which tests may run, is never refused
        if path == str(tmp_path / "in/b"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    (result,) = nirflow.export(tmp_path / source, tmp_path / "all.zarr", check=False).results
    assert result.source.endswith("in/b") and result.reason == "this folder may not be read"
    assert not (tmp_path / "all.zarr").exists()


def test_a_file_and_a_folder_of_one_name_in_an_object_store_fail_aloud(s3):
    fsspec.filesystem("s3").pipe({f"{s3}/in/run": b"x", f"{s3}/in/run/a.h5": b"x", f"{s3}/in/b/a.h5": b"x"})
    assert listing(f"{s3}/in") == {"b/a.h5": None, "run": "a file and a folder have this name; rename one"}


class OtherService(MemoryFileSystem):
    protocol, store, pseudo_dirs = "other", {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("other://"))


def test_equal_paths_on_two_services_are_two_sources(tmp_path):
    fsspec.register_implementation("other", OtherService, clobber=True)
    for value, protocol in enumerate(("memory", "other")):
        recording(tmp_path / f"{value}.h5", float(value))
        fsspec.filesystem(protocol).pipe("/two/x.h5", (tmp_path / f"{value}.h5").read_bytes())
    nirflow.export(["memory://two/x.h5", "other://two/x.h5"], tmp_path / "all.zarr")
    joined = nirflow.open(tmp_path / "all.zarr")
    assert joined["lif"]["v"].grid()[:, 0, 0].tolist() == [0, 1]
    assert joined.sample_columns["source_file"].read().tolist() == ["memory://two/x.h5", "other://two/x.h5"]
    assert locate("s3://b/x").is_same(locate("s3a://b/x"))


def test_a_source_is_known_by_its_inode_under_another_name(tmp_path):
    recording(source := tmp_path / "Rec.h5")
    os.link(source, tmp_path / "rec.h5")
    shutil.copy(source, tmp_path / "copy.h5")
    assert locate(source).is_same(locate(tmp_path / "rec.h5")) and not locate(source).is_same(
        locate(tmp_path / "copy.h5")
    )
    for write in (nirflow.convert, nirflow.export):
        with pytest.raises(nirflow.TargetError, match="sources are never changed"):
            write(source, tmp_path / "rec.h5", overwrite=True, stages=["select:neurons=0"])
    (tmp_path / "Store").mkdir()
    (tmp_path / "store").symlink_to("Store")  # unresolved, this is what a name in another case is
    assert contains(f"{tmp_path}/Store", f"{tmp_path}/store/new/a.zarr")
    assert not contains(f"{tmp_path}/Store", f"{tmp_path}/copy.h5")
