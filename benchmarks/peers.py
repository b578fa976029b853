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


def _datasets(item: h5py.Group | h5py.Dataset) -> list[tuple[str, h5py.Dataset]]:
    """The arrays of numbers, each with its place in the target. h5py's `visit` would read every chunk index."""
    if isinstance(item, h5py.Group):
        return [found for name in list(item) for found in _datasets(item[name])]
    is_numbers = item.ndim > 1 and item.dtype != object
    return [(item.name.removeprefix(f"/{OBSERVABLE}").lstrip("/"), item)] if is_numbers else []


def _layout(dataset: h5py.Dataset) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A chunk, and a shard that is a multiple of the source's chunks, so that each is inflated once.

    A chunk is one sample. Tiny samples share one, and a lone sample is cut along time.
    """
    axis = int(len(dataset) == 1)
    row, rest = dataset.nbytes // dataset.shape[axis], dataset.shape[axis + 1 :]
    band = dataset.chunks[axis] if dataset.chunks else 1
    rows = band * max(1, min(_SHARD, dataset.nbytes) // (band * row))
    together = max(n for n in range(1, 2**18 // row + 1) if rows % n == 0) if row < 4096 else 1
    return (*(1,) * axis, together, *rest), (*(1,) * axis, rows, *rest)


def _slabs(dataset: h5py.Dataset) -> list[tuple[slice, ...]]:
    axis = int(len(dataset) == 1)
    step, size = _layout(dataset)[1][axis], dataset.shape[axis]
    return [(*(slice(None),) * axis, slice(at, min(at + step, size))) for at in range(0, size, step)]


@functools.cache
def _pool() -> ProcessPoolExecutor:
    # Forking is fastest, but unsafe in a process that has started threads.
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork" if __name__ == "__main__" else "spawn"))


def _zarr():
    import zarr

    if hasattr(zarr.core.codec_pipeline, "FusedCodecPipeline"):
        zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"})
    return zarr


def _copy_slab(source: str, name: str, target: str, slab: tuple[slice, ...]) -> None:
    with h5py.File(source) as file:
        _zarr().open_array(target, mode="r+")[slab] = file[name][slab]


def _create(target: str, name: str, dataset: h5py.Dataset, choice: str):
    zarr, (chunk, shard) = _zarr(), _layout(dataset)
    compressors = [zarr.codecs.BloscCodec(**codec(choice, name, dataset.dtype)), zarr.codecs.Crc32cCodec()]
    layout = {"shape": dataset.shape, "dtype": dataset.dtype, "chunks": chunk, "shards": shard}
    return zarr.create_array(f"{target}/{name}", compressors=compressors, **layout)


def pool_zarr(source: str, target: str, choice: str = "tuned") -> None:
    """h5py slabs in a process pool into sharded zarr-python."""
    _zarr()
    pool = _pool()
    pool.submit(int).result()  # starts the workers before zarr starts its threads
    with h5py.File(source) as file:
        copies = []
        for name, dataset in _datasets(file):
            _create(target, name, dataset, choice)
            copies += [pool.submit(_copy_slab, source, dataset.name, f"{target}/{name}", at) for at in _slabs(dataset)]
    for copy in copies:
        copy.result()


def tensorstore_spec(path: str, **more) -> dict:
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": path}, **more}


def h5py_tensorstore(source: str, target: str, choice: str = "tuned") -> None:
    """h5py reads each slab while TensorStore writes the ones before."""
    import tensorstore

    with h5py.File(source) as file:
        writes = []
        for name, dataset in _datasets(file):
            chunk, shard = map(list, _layout(dataset))
            blosc = {"name": "blosc", "configuration": codec(choice, name, dataset.dtype)}
            inner = {"chunk_shape": chunk, "codecs": [{"name": "bytes"}, blosc, {"name": "crc32c"}]}
            metadata = {
                "shape": list(dataset.shape),
                "data_type": dataset.dtype.name,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
                "codecs": [{"name": "sharding_indexed", "configuration": inner}],
            }
            array = tensorstore.open(tensorstore_spec(f"{target}/{name}", metadata=metadata), create=True).result()
            for at in _slabs(dataset):
                writes.append(array[at].write(dataset[at], can_reference_source_data_indefinitely=True))
        for write in writes:
            write.result()


def _is_slab_equal(source: str, name: str, stored: str, slab: tuple[slice, ...]) -> bool:
    with h5py.File(source) as file:
        return np.array_equal(file[name][slab], _zarr().open_array(stored, mode="r")[slab])


def pool_compare(source: str, store: str) -> None:
    """h5py slabs against zarr-python's, in a process pool. It looks only at the grid."""
    with h5py.File(source) as file:
        dataset = file[f"{OBSERVABLE}/data"]
        checks = [_pool().submit(_is_slab_equal, source, dataset.name, f"{store}/lif/x", at) for at in _slabs(dataset)]
    if not all(check.result() for check in checks):
        raise ValueError("they differ")


def nir_compare(source: str, stores: str) -> None:
    """Each graph's arrays by h5py against zarr-python's, in a process pool."""
    paths = sorted(Path(source).iterdir())
    if not all(_pool().map(_is_graph_equal, paths, [f"{stores}/{path.name}.zarr" for path in paths], chunksize=25)):
        raise ValueError("they differ")


def _is_graph_equal(path: Path, store: str) -> bool:
    with h5py.File(path) as file:
        fields = [
            (f"nodes/{name}/{key}", item) for name, node in file["node/nodes"].items() for key, item in node.items()
        ]
        arrays = [(key, item) for key, item in fields if getattr(item, "ndim", 0)]
        return all(
            np.array_equal(item[...], _zarr().open_array(f"{store}/{key}", mode="r")[...]) for key, item in arrays
        )


def dask_to_zarr(source: str, target: str) -> None:
    import dask.array

    with h5py.File(source) as file:
        for name, dataset in _datasets(file):
            dask.array.from_array(dataset).to_zarr(f"{target}/{name}")


def s3fs_zarr(source: str, target: str) -> None:
    """h5py over s3fs with a block cache, which makes the fewest requests, into sharded zarr-python."""
    import fsspec

    stream = fsspec.filesystem("s3").open(source, cache_type="blockcache", block_size=4 * 2**20)
    with stream, h5py.File(stream) as file:
        for name, dataset in _datasets(file):
            array = _create(target, name, dataset, "tuned")
            for at in _slabs(dataset):
                array[at] = dataset[at]


def zarr_write_data(source: str, target: str) -> None:
    import nir

    array = _zarr().open_array(f"{source}/lif/x", mode="r")
    grid = nir.TimeGriddedData(array[...], array.attrs["dt"])
    nir.write_data(target, nir.NIRGraphData({"lif": nir.NIRNodeData({"x": grid})}))


def nir_create_array(source: str, target: str) -> None:
    """`nir.read`, and one `create_array` per parameter."""
    import nir

    for path in sorted(Path(source).iterdir()) if os.path.isdir(source) else [Path(source)]:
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
