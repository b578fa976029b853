import base64
import functools
import http.server
import logging
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import fsspec
import numpy as np
import pytest

import nirflow
from nirflow.storage import secrets
from nirflow.storage.files import retry
from nirflow.storage.files.location import locate
from support import bits, cli, files, filesystem, hdf5_content, save_grid

SECRET = "wJalr/K7MDENG+bPx"


def upload(path, url):
    fs, key = filesystem(url)
    fs.put_file(str(path), key)
    return url


@pytest.mark.parametrize("name", ["t.zarr", "t.zarr.zip"])
@pytest.mark.parametrize("protocol", ["s3", "memory", "dir"])
def test_any_fsspec_url_is_a_source_and_a_target(protocol, name, large_file, tmp_path, request):
    base = {"s3": lambda: request.getfixturevalue("s3"), "memory": lambda: f"memory://{tmp_path.name}"}
    base = base.get(protocol, lambda: f"asyncwrapper::file://{tmp_path}")()
    nirflow.convert(large_file, f"{base}/in.h5")
    nirflow.convert(f"{base}/in.h5", f"{base}/{name}", verify=True)
    nirflow.convert(f"{base}/{name}", tmp_path / "back.h5")
    assert hdf5_content(tmp_path / "back.h5") == hdf5_content(large_file)
    nirflow.write({"w": np.arange(3)}, f"{base}/{name}", overwrite=True, verify=True)


def test_folders_and_globs_on_s3(s3, graph_file, recording_file):
    upload(graph_file, f"{s3}/in/a/net[1]@2.nir")
    upload(recording_file, f"{s3}/in/rec.h5")
    assert nirflow.convert(f"{s3}/in", f"{s3}/out").counts == {"converted": 2}
    assert nirflow.convert(f"{s3}/in/**/*.nir", f"{s3}/out").counts == {"unchanged": 1}
    assert nirflow.verify(f"{s3}/out", against=f"{s3}/in").counts == {"verified": 2}
    assert nirflow.convert(f"{s3}/out", f"{s3}/back", to="source").counts == {"converted": 2}
    assert nirflow.convert(f"{s3}/out", f"{s3}/back", to="source").counts == {"unchanged": 2}
    assert nirflow.diff(graph_file, f"{s3}/back/a/net[1]@2.nir") == []


@pytest.mark.parametrize("storage", [{"compression": "gzip"}, {"compression": "lzf"}, {}], ids=str)
def test_a_large_source_is_read_in_few_concurrent_ranges_and_only_once(storage, s3, moto, tmp_path):
    values = np.random.default_rng(0).random((64, 500, 256), "f4")
    source = save_grid(tmp_path / "in.h5", values, **storage, **({"chunks": (4, 50, 32)} if storage else {}))
    upload(source, f"{s3}/in.h5")
    moto.control()
    assert bits(nirflow.open(f"{s3}/in.h5")["lif"]["x"].data[5]) == bits(values[5])
    assert moto.control(delay=0.02)["sent"] < 0.15 * source.stat().st_size
    nirflow.convert(f"{s3}/in.h5", f"{s3}/t.zarr")
    counts = moto.control()
    assert counts["sent"] < 1.1 * source.stat().st_size
    assert counts["requests"] < 250 and counts["most_at_once"] >= 4
    assert bits(nirflow.open(f"{s3}/t.zarr")["lif"]["x"].data) == bits(values)


@pytest.fixture
def impatient_driver(monkeypatch):
    """botocore and s3fs retry too, which would hide whether we do."""
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"retries": {"total_max_attempts": 1}}})


@pytest.mark.parametrize(
    "failure",
    [["PUT", "/c.", 500, 3], ["GET", "in.h5", 503, 3], ["GET", "in.h5", "drop", 2], ["PUT", "claim.first", "drop", 1],
     ["PUT", "/c.", "drop", 2], ["PUT", "t.zarr/zarr.json", "drop", 1]],
    ids=str,
)  # fmt: skip
def test_transient_errors_are_retried(failure, s3, moto, impatient_driver, recording_file):
    upload(recording_file, f"{s3}/in.h5")
    moto.control(fail=failure)
    assert nirflow.convert(f"{s3}/in.h5", f"{s3}/t.zarr").counts == {"converted": 1}
    assert moto.control()["failed"] == failure[3]
    assert nirflow.verify(f"{s3}/t.zarr", against=recording_file).ok


def test_permanent_errors_are_not(s3, moto, impatient_driver, graph_file):
    moto.control(fail=["PUT", "", 403, 99])
    with pytest.raises(nirflow.StorageError, match="t.zarr.*AccessDenied"):
        nirflow.convert(graph_file, f"{s3}/t.zarr")
    assert moto.control()["failed"] == 1


def test_after_a_lasting_outage_the_same_call_resumes(s3, moto, impatient_driver, large_file, monkeypatch):
    monkeypatch.setattr(retry, "PATIENCE", 0.3)
    moto.control(fail=["PUT", "output/spikes/time", 503, 999])
    with pytest.raises(nirflow.StorageError, match="ServiceUnavailable"):
        nirflow.convert(large_file, f"{s3}/t.zarr", workers=1)
    moto.control()
    result = nirflow.convert(large_file, f"{s3}/t.zarr", verify=True).results[0]
    assert result.resumed_bytes > 0.8 * result.plan.bytes


class Files(http.server.SimpleHTTPRequestHandler):
    """Python's own server, which ignores ranges."""

    def log_message(self, *_):
        pass


class RangesWithPassword(Files):
    def send_head(self):
        password = "Basic " + base64.b64encode(f"someone:{SECRET}".encode()).decode()
        if self.headers["Authorization"] != password and not self.path.endswith("?sig=a%2Fb-signature"):
            return self.send_error(403)
        if not self.headers["Range"]:
            return super().send_head()
        start, stop = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(self.translate_path(self.path), "rb") as file:
            file.seek(start)
            data = file.read(stop + 1 - start)
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def serving(handler, folder):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("handler", "form"),
    [
        (Files, "http://{}/{}"),
        (RangesWithPassword, f"http://someone:{SECRET}@{{}}/{{}}"),
        (RangesWithPassword, "http://{}/{}?sig=a%2Fb-signature"),
    ],
    ids=["no ranges", "password", "signed"],
)
def test_http_is_a_source(handler, form, large_file, tmp_path):
    (tmp_path / "in.h5").symlink_to(large_file)
    with serving(handler, tmp_path) as host:
        result = cli("convert", form.format(host, "in.h5"), tmp_path / "t.zarr", "--json")
        assert result.exit_code == 0
        assert nirflow.verify(form.format(host, "t.zarr"), against=large_file).ok
        missing = cli("convert", form.format(host, "none.h5"), tmp_path / "u.zarr", "--debug")
        assert "none.h5: no such file" in missing.output
        assert cli("convert", large_file, form.format(host, "u.zarr")).exit_code == 2
    written = result.output + missing.output + repr(files(tmp_path / "t.zarr/zarr.json"))
    assert "K7MDENG" not in written and "b-signature" not in written


def test_a_wrong_password_is_named_but_not_shown(tmp_path):
    with serving(RangesWithPassword, tmp_path) as host:
        result = cli("inspect", f"http://someone:wrong-password@{host}/in.h5")
    assert result.output == f"error: http://{host}/in.h5: HTTP status 403\n"


def test_keys_typed_into_an_s3_url_are_used_and_never_shown(s3, moto, graph_file, caplog):
    caplog.set_level(logging.INFO)
    typed = s3.replace("://", f"://AKIAEXAMPLE:{SECRET}@")
    assert (locate(typed).volume.fs.key, locate(typed).volume.fs.secret) == ("AKIAEXAMPLE", SECRET)
    upload(graph_file, f"{s3}/in/net.nir")
    calls = [("convert", f"{typed}/in", f"{typed}/out"), ("convert", f"{typed}/in", f"{typed}/out2", "--to", "nir")]
    calls += [("verify", f"{typed}/out", "--against", f"{typed}/none"), ("inspect", f"{typed}/out/net.nir.zarr")]
    shown = "".join(cli(*call, "--json", "--debug").output for call in calls) + caplog.text
    shown += cli("inspect", "a", f"{typed}/one-too-many").output + repr(files(s3)) + repr(locate(typed))
    assert f"{s3}/out/net.nir.zarr" in shown
    assert "K7MDENG" not in shown and "AKIAEXAMPLE" not in shown


@pytest.mark.parametrize(
    ("url", "clean", "password"),
    [
        ("s3://bucket/braille@1821798.nir", "s3://bucket/braille@1821798.nir", ""),
        ("s3://key:12/3+4@bucket/a@b.nir", "s3://bucket/a@b.nir", "12/3+4"),
        ("s3://bucket/run?.h5", "s3://bucket/run?.h5", ""),
        ("http://host:80/a@b", "http://host:80/a@b", ""),
        ("http://me:p@ss%21@host:80/a", "http://host:80/a", "p@ss!"),
        ("https://token@host/a?sig=1", "https://host/a", ""),
        ("zip://a.nir::s3://key:pass@bucket/x@y.zip", "zip://a.nir::s3://bucket/x@y.zip", "pass"),
        ("abfs://box@account.dfs.core.windows.net/a?sig=1", "abfs://box@account.dfs.core.windows.net/a", ""),
    ],
)
def test_credentials_are_told_from_the_rest_of_a_url(url, clean, password):
    found, credentials = secrets.split(url)
    assert (found, credentials.password) == (clean, password)


@pytest.mark.parametrize(("url", "extra"), [("gs://bucket/a.nir", "gcs"), ("az://box/a.nir", "azure")])
def test_a_missing_driver_gives_the_line_that_installs_it(url, extra, monkeypatch):
    for driver in ("gcsfs", "adlfs"):
        monkeypatch.setitem(sys.modules, driver, None)
    result = cli("inspect", url)
    assert result.exit_code == 2 and f"pip install '.[{extra}]'" in result.output


@pytest.mark.parametrize("target", ["s3:/lab/a", Path("s3://k:hush@lab/a"), "s3:lab/a", "/x/gs:/lab/a", "me@host:/a"])
def test_a_url_that_lost_a_slash_is_not_taken_for_a_local_folder(target, graph_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(nirflow.UsageError, match="looks like a URL") as raised:
        nirflow.convert(graph_file, target)
    assert "hush" not in str(raised.value) and list(tmp_path.iterdir()) == [graph_file]
    assert nirflow.convert(graph_file, "2027-01-04T10:30/a:b.zarr").ok


@pytest.mark.parametrize("name", ["t.zarr", "t.nir"])
def test_a_missing_bucket_is_named(name, s3, graph_file):
    with pytest.raises(nirflow.StorageError, match=r"the bucket b\w+-not does not exist"):
        nirflow.convert(graph_file, f"{s3}-not/a/{name}")
