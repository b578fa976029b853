import os
import signal
import uuid
from pathlib import Path

import fsspec
import hypothesis
import nir
import pytest

import s3server
import simulate
from serving import serving

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    phases=["explicit", "generate"],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")

# Nothing in a test may find the developer's own Prefect server or cloud account.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(s3server.KEYS | s3server.NO_METADATA_SERVICE, AWS_ENDPOINT_URL="http://127.0.0.1:1")
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(home := tmp_path_factory.mktemp("prefect"))
    return home


@pytest.fixture(scope="session")
def samples():
    if "NIRFLOW_SAMPLES" not in os.environ:
        pytest.skip("NIRFLOW_SAMPLES does not name a folder of real files")
    return Path(os.environ["NIRFLOW_SAMPLES"])


@pytest.fixture(scope="session")
def s3_server():
    if endpoint := os.environ.get("NIRFLOW_TEST_S3"):
        os.environ.update(s3server.Server(endpoint).environment)
        yield None
        return
    with s3server.running() as server:
        os.environ.update(server.environment)
        yield server


@pytest.fixture
def s3(s3_server):
    """The URL of a new bucket."""
    bucket, fs = f"b{uuid.uuid4().hex}", fsspec.filesystem("s3", use_listings_cache=False)
    fs.mkdir(bucket)
    yield f"s3://{bucket}"
    if s3_server:
        s3_server.control()
    fs.rm(bucket, recursive=True)


@pytest.fixture
def moto(s3_server):
    return s3_server or pytest.skip("only the built-in S3 server can be scripted")


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """A folder to write in, once on the disk and once on S3."""
    return str(tmp_path / "out") if request.param == "disk" else request.getfixturevalue("s3") + "/out"


@pytest.fixture
def graph_file(tmp_path):
    nir.write(tmp_path / "net.nir", simulate.network(8))
    return tmp_path / "net.nir"


@pytest.fixture
def recording_file(tmp_path):
    nir.write_data(tmp_path / "rec.h5", simulate.recording(12, 200, 40))
    return tmp_path / "rec.h5"


@pytest.fixture(scope="session")
def large_file(tmp_path_factory):
    """About 30 MB of values, in some 20 blocks."""
    path = tmp_path_factory.mktemp("large") / "large.h5"
    nir.write_data(path, simulate.recording(96, 500, 128), compression_opts=1)
    return path


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """A running server. Its tests are in the xdist group "prefect", so that they share one."""
    (folder := tmp_path_factory.mktemp("server")).joinpath("idle.yaml").write_text("source: a\ntarget: b\n")
    with serving(folder, "idle.yaml") as service:
        yield service


@pytest.fixture
def served_home(prefect_server, monkeypatch):
    """The home of that server, which `nirflow run` then reports to, and so need not start one of its own."""
    monkeypatch.setenv("PREFECT_HOME", str(home := prefect_server.folder / "home"))
    return home
