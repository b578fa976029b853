"""Peak memory, measured from outside over the command and its helpers."""

import re
import zlib

import h5py
import nir
import numpy as np
import pytest

import nirflow
import simulate
from benchmarks.race import peak_memory
from support import DATA, NIRFLOW, SOAK, cli, one_observable, save_grid

LIMIT = 144 * 2**20


def repeated(path, shape, chunks, values):
    """A large recording, made quickly by storing one compressed chunk over and over."""
    save_grid(path, None, shape=shape, dtype=values.dtype, chunks=chunks, compression="gzip")
    packed = zlib.compress(values.tobytes(), 1)
    with h5py.File(path, "r+") as file:
        dataset = file[DATA]
        for region in dataset.iter_chunks():
            dataset.id.write_direct_chunk([axis.start for axis in region], packed)
    return path


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((1536 if SOAK else 480, 1000, 256), (48, 32, 16)), ((1, 1_500_000, 256), (1, 11719, 4))],
    ids=["many samples", "one long sample"],
)
def test_up_to_ten_times_the_limit_converts_within_it(shape, chunks, tmp_path):
    source = repeated(tmp_path / "in.h5", shape, chunks, (simulate.layer(*chunks)[0] > 0.9).astype("f4"))
    assert nirflow.open(source).nbytes > (10 if SOAK or shape[0] == 1 else 3) * LIMIT
    store, back = tmp_path / "t.zarr", tmp_path / "back.h5"
    export = [["convert", store, back, "--compression", "gzip:1"], ["diff", source, back]]
    for call in [["convert", source, store, "--verify"], *(export if SOAK else [])]:
        assert peak_memory(NIRFLOW, *call, "--memory", LIMIT, "--workers", 8) < LIMIT
    for path in (source, back, *store.glob("lif/x/c*")):
        path.unlink(missing_ok=True)


def test_quantize_runs_within_the_limit_on_several_times_as_much(tmp_path):
    chunks, limit, times = (2, 250, 64), 176 * 2**20, 10 if SOAK else 2
    source = repeated(tmp_path / "in.h5", (92 * times, 1000, 256), chunks, (simulate.layer(*chunks)[0] > 0.9) / 3)
    assert nirflow.open(source).nbytes > times * limit
    assert (
        peak_memory(
            NIRFLOW, "convert", source, tmp_path / "t.zarr", "--stage", "quantize:max_error=0.01", "--memory", limit
        )
        < limit
    )
    last = [nirflow.open(url)["lif"]["x"].grid(samples=-1) for url in (source, tmp_path / "t.zarr")]
    assert 0 < np.abs(last[0] - last[1]).max() <= 0.01


def test_one_long_sample_of_events_converts_within_the_limit(tmp_path):
    count = 20_000_000
    events = nir.EventData(np.arange(count)[None] % 251, np.arange(count)[None] // 50 * 1e-3, 251, 400.0)
    nirflow.write(one_observable(events), tmp_path / "in.h5", compression="gzip:1")
    for source, target in (("in.h5", "t.zarr"), ("t.zarr", "back.h5")):
        assert (
            peak_memory(NIRFLOW, "convert", tmp_path / source, tmp_path / target, "--verify", "--memory", LIMIT) < LIMIT
        )


@pytest.mark.parametrize("name", ["in.npy", "in.npz"])
def test_numpy_proves_a_large_array_within_the_limit(name, tmp_path):
    values = np.broadcast_to(np.arange(300_000, dtype="f4") % 97, (256, 300_000))
    (np.save if name == "in.npy" else np.savez)(source := tmp_path / name, values)
    nirflow.convert(source, store := tmp_path / "t.zarr", dt="1ms", axes="neuron,time")
    assert values.nbytes > 2 * LIMIT > 2 * peak_memory(NIRFLOW, "verify", store, "--against", source, "--memory", LIMIT)
    source.unlink()


def test_a_chunk_that_cannot_fit_is_refused_with_the_memory_that_it_needs(tmp_path):
    shape = (1, 60_000, 256)
    source = repeated(tmp_path / "in.h5", shape, shape, np.random.default_rng(0).random(shape, "f4"))
    result = cli("convert", source, tmp_path / "t.zarr", "--memory", LIMIT)
    assert result.exit_code == 1 and not (tmp_path / "t.zarr").exists()
    needed = int(re.search(r"lif/x cannot be split.*needs --memory (\d+)MiB", result.output)[1])
    assert peak_memory(NIRFLOW, "convert", source, tmp_path / "t.zarr", "--memory", f"{needed}MiB") < needed * 2**20


def test_h5py_proves_large_chunks_in_five_times_their_size(tmp_path):
    chunk = np.random.default_rng(0).random((1, 2**16, 256), "f4")
    source = repeated(tmp_path / "in.h5", (2, *chunk.shape[1:]), chunk.shape, chunk)
    nirflow.convert(source, store := tmp_path / "t.zarr")
    limit = 5 * chunk.nbytes + 200 * 2**20
    assert peak_memory(NIRFLOW, "verify", store, "--against", source, "--memory", limit, "--workers", 1) < limit


def test_the_limit_holds_on_s3(s3, tmp_path):
    chunks = (48, 32, 16)
    source = repeated(tmp_path / "in.h5", (384, 1000, 256), chunks, simulate.layer(*chunks)[0])
    for call in ([source, f"{s3}/in.h5"], [f"{s3}/in.h5", f"{s3}/t.zarr", "--verify"]):
        assert peak_memory(NIRFLOW, "convert", *call, "--memory", "320MiB") < 320 * 2**20


def test_ten_terabytes_are_planned_within_the_limit(tmp_path):
    shape, limit = (2_500_000, 1000, 1000), 2**30
    source = save_grid(tmp_path / "in.h5", None, shape=shape, dtype="f4", chunks=(1, 250, 1000), compression="gzip")
    assert peak_memory(NIRFLOW, "convert", source, tmp_path / "t.zarr", "--dry-run", "--memory", limit) < LIMIT
    (result,) = nirflow.convert(source, tmp_path / "t.zarr", dry_run=True, memory=limit).results
    assert (result.outcome, result.plan.bytes) == ("planned", 10**13) and result.plan.peak_memory <= limit
    assert 10**13 / 2**26 <= result.plan.blocks < 200_000 and not (tmp_path / "t.zarr").exists()
    with pytest.raises(nirflow.DataError, match=r'it needs `memory="\d+MiB"`'):
        nirflow.convert(source, tmp_path / "t.zarr", dry_run=True, memory=LIMIT)


def test_a_document_of_very_many_arrays_is_refused_with_the_memory_that_it_needs(tmp_path):
    arrays = {f"w{number}": np.arange(3) for number in range(4000)}
    with pytest.raises(nirflow.DataError, match="the bookkeeping for its 4,000 arrays") as raised:
        nirflow.write(arrays, tmp_path / "t.zarr", memory=LIMIT, dry_run=True)
    needed = str(raised.value).split('"')[-2]
    assert nirflow.write(arrays, tmp_path / "t.zarr", memory=needed, dry_run=True).outcome == "planned"
