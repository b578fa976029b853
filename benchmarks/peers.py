"""The alternatives, as a capable user would write them. Each imports only what it needs.

python -m benchmarks.peers NAME SOURCE TARGET [CODEC]  runs one as a whole process.
"""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

OBSERVABLE = "nodes/lif/observables/x"
TUNED = {"cname": "zstd", "clevel": 1, "shuffle": "bitshuffle"}
_SHARD = 16 * 2**20


def codec(choice: str, name: str, dtype: np.dtype) -> dict:
    """The tuned Blosc settings, or with "ours" those that nirflow arrives at on this data."""
    if choice != "ours":
        return TUNED
    columns = {"idx": {"shuffle": "shuffle"}, "time": {"shuffle": "noshuffle"}}
    signal = {"cname": "lz4", "clevel": 9} if dtype.kind == "f" else {}
    return TUNED | {"blocksize": 256 * 1024} | columns.get(name, signal)


def _slab(dataset: h5py.Dataset) -> int:
    """Samples per shard: a multiple of the source's chunks, so that each is inflated once."""
    band = dataset.chunks[0]
    return band * max(1, _SHARD // (band * dataset.nbytes // len(dataset)))


@functools.cache
def _pool() -> ProcessPoolExecutor:
    # Forking is fastest, but unsafe in a process that has started threads.
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork" if __name__ == "__main__" else "spawn"))


def _zarr():
    import zarr

    if hasattr(zarr.core.codec_pipeline, "FusedCodecPipeline"):
        zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"})
    return zarr


def _copy_slab(source: str, target: str, name: str, rows: slice) -> None:
    with h5py.File(source) as file:
        _zarr().open_array(f"{target}/{name}", mode="r+")[rows] = file[OBSERVABLE][name][rows]


def _create(target: str, name: str, dataset: h5py.Dataset, choice: str, **options):
    zarr, rest = _zarr(), dataset.shape[1:]
    compressors = [zarr.codecs.BloscCodec(**codec(choice, name, dataset.dtype)), zarr.codecs.Crc32cCodec()]
    layout = {"shape": dataset.shape, "dtype": dataset.dtype, "chunks": (1, *rest), "shards": (_slab(dataset), *rest)}
    return zarr.create_array(f"{target}/{name}", compressors=compressors, **layout, **options)


def pool_zarr(source: str, target: str, choice: str = "tuned") -> None:
    """h5py slabs in a process pool into sharded zarr-python."""
    _zarr()
    pool = _pool()
    pool.submit(int).result()  # starts the workers before zarr starts its threads
    with h5py.File(source) as file:
        copies = []
        for name, dataset in file[OBSERVABLE].items():
            step = _create(target, name, dataset, choice).shards[0]
            starts = range(0, len(dataset), step)
            copies += [pool.submit(_copy_slab, source, target, name, slice(at, at + step)) for at in starts]
    for copy in copies:
        copy.result()


def tensorstore_spec(path: str, **more) -> dict:
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}, **more}


def h5py_tensorstore(source: str, target: str, choice: str = "tuned") -> None:
    """h5py reads each slab while TensorStore writes the ones before."""
    import tensorstore

    with h5py.File(source) as file:
        writes = []
        for name, dataset in file[OBSERVABLE].items():
            rest, step = list(dataset.shape[1:]), _slab(dataset)
            blosc = {"name": "blosc", "configuration": codec(choice, name, dataset.dtype)}
            inner = {"chunk_shape": [1, *rest], "codecs": [{"name": "bytes"}, blosc, {"name": "crc32c"}]}
            metadata = {
                "shape": list(dataset.shape),
                "data_type": dataset.dtype.name,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [step, *rest]}},
                "codecs": [{"name": "sharding_indexed", "configuration": inner}],
            }
            array = tensorstore.open(tensorstore_spec(f"{target}/{name}", metadata=metadata), create=True).result()
            for start in range(0, len(dataset), step):
                slab = dataset[start : start + step]
                writes.append(array[start : start + len(slab)].write(slab, can_reference_source_data_indefinitely=True))
        for write in writes:
            write.result()


def dask_to_zarr(source: str, target: str) -> None:
    import dask.array

    with h5py.File(source) as file:
        for name, dataset in list(file[OBSERVABLE].items()):  # the iterator would keep h5py's lock
            dask.array.from_array(dataset).to_zarr(f"{target}/{name}")


def s3fs_zarr(source: str, target: str) -> None:
    """h5py over s3fs with a block cache, which makes the fewest requests, into sharded zarr-python."""
    import fsspec

    stream = fsspec.filesystem("s3").open(source, cache_type="blockcache", block_size=4 * 2**20)
    with stream, h5py.File(stream) as file:
        for name, dataset in file[OBSERVABLE].items():
            array = _create(target, name, dataset, "tuned")
            for start in range(0, len(dataset), array.shards[0]):
                array[start : start + array.shards[0]] = dataset[start : start + array.shards[0]]


def zarr_write_data(source: str, target: str) -> None:
    import nir

    array = _zarr().open_array(f"{source}/lif/x", mode="r")
    grid = nir.TimeGriddedData(array[...], array.attrs["dt"])
    nir.write_data(target, nir.NIRGraphData({"lif": nir.NIRNodeData({"x": grid})}))


def nir_create_array(source: str, target: str) -> None:
    """`nir.read`, and one `create_array` per parameter."""
    import nir

    for path in sorted(Path(source).iterdir()):
        graph = nir.read(path)
        root = _zarr().create_group(f"{target}/{path.name}.zarr", attributes={"edges": graph.edges})
        for name, node in graph.nodes.items():
            fields = node.to_dict()
            group = root.create_group(name, attributes={"type": fields["type"]})
            for field, value in fields.items():
                if isinstance(value, np.ndarray):
                    group.create_array(field, data=value)


def flushed(peer, *arguments: str) -> None:
    peer(*arguments)
    os.sync()


if __name__ == "__main__":
    flushed(globals()[sys.argv[1]], *sys.argv[2:])
