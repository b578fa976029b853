"""A pickled document makes its scratch file again once the original is gone."""

import functools
import gc
import gzip
import http.server
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import zipfile

import numpy as np
import pytest

import nirflow
from benchmarks import heidelberg
from support import files

DIGEST = """
import hashlib, pickle, sys
document = pickle.load(sys.stdin.buffer)
print(hashlib.sha256(b"".join(array.read().tobytes() for array in document.arrays())).hexdigest())
"""
OPEN = "import nirflow, pickle, sys; pickle.dump(nirflow.open(sys.argv[1]), sys.stdout.buffer)"
NOISE = np.random.default_rng(0).random(400_000)


def save_gzipped(folder):
    (path := folder / "a.h5.gz").write_bytes(gzip.compress(heidelberg.save(folder / "a.h5", 4, 1000).read_bytes()))
    return path


def save_zipped(folder):
    with zipfile.ZipFile(path := folder / "a.h5.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(heidelberg.save(folder / "a.h5", 4, 1000), "a.h5")
    return path


def save_npz(folder):
    np.savez_compressed(path := folder / "a.npz", w=NOISE)
    return path


def save_csv(folder):
    rows = (f"{at}.123456789,{at % 50}\n" for at in range(150_000))
    (path := folder / "a.csv").write_text("time_ms,neuron\n" + "".join(rows))
    return path


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def url(tmp_path):
    """Serve `tmp_path` with Python's own server, which ignores ranges."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def run_python(code, *arguments, stdin=b""):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], input=stdin, stdout=subprocess.PIPE, check=True
    ).stdout


@pytest.mark.parametrize(
    ("save", "is_served"),
    [
        (save_gzipped, False),
        (save_zipped, False),
        (save_npz, False),
        (save_csv, False),
        (save_npz, True),
        (save_csv, True),
    ],
)
def test_a_copy_reads_in_another_process_after_the_original_is_gone(save, is_served, scratch, url, tmp_path):
    path = save(tmp_path)
    place = f"{url}/{path.name}" if is_served else str(path)
    document = nirflow.open(place)
    assert files(scratch) or (save is save_npz and not is_served)  # an inflated member's file has no name
    sent = pickle.dumps(document)
    expected = run_python(DIGEST, stdin=sent)
    del document
    gc.collect()
    assert not files(scratch)
    assert run_python(DIGEST, stdin=sent) == expected
    assert run_python(DIGEST, stdin=run_python(OPEN, place)) == expected
    assert not os.listdir(scratch)


def test_a_download_is_not_made_again_from_a_file_that_has_changed(scratch, url, tmp_path):
    np.savez(tmp_path / "a.npz", w=NOISE)
    sent = pickle.dumps(nirflow.open(f"{url}/a.npz"))
    gc.collect()
    np.savez(tmp_path / "a.npz", w=NOISE[1:])
    with pytest.raises(nirflow.DataError, match="changed"):
        pickle.loads(sent)["w"].read()
