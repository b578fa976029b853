"""S3 to S3, against a server on loopback that adds 20 ms to each request."""

import os
import uuid
from collections.abc import Iterator

import fsspec

import nirflow
from benchmarks import peers
from benchmarks.data import Inputs
from benchmarks.race import Contestant, race
from benchmarks.table import Line
from tests.kit import s3server


def s3(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    with s3server.running() as server:
        os.environ.update(server.environment)
        fs = fsspec.filesystem("s3", use_listings_cache=False)
        fs.mkdir("bench")
        for job, source in (("Voltages", inputs.voltages()), ("Spike grid", inputs.spikes())):
            fs.put_file(str(source), "bench/in.h5")
            ours, peer = _counted("nirflow", nirflow.convert, server), _counted("s3fs_zarr", peers.s3fs_zarr, server)
            race([ours, peer], source.with_name("unused"), repeats, tidy=lambda: fs.rm("bench/out", recursive=True))
            yield Line(f"{job}, S3 → S3", "Python", 2, ours, [peer])


def _counted(name: str, convert, server: s3server.Server) -> Contestant:
    def run(_: str) -> None:
        server.control(delay=0.02)
        convert("s3://bench/in.h5", f"s3://bench/out/{uuid.uuid4().hex}.zarr")
        counts = server.control()
        moved = f"{counts['sent'] / 1e6:.0f} MB down, {counts['received'] / 1e6:.0f} MB up"
        contestant.note = f"{counts['requests']} requests, {moved}"

    contestant = Contestant(name, run)
    return contestant
