import json
import math
import pickle
import struct
import unicodedata

import ml_dtypes
import nir
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import nirflow
from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.arrays.tiling import choose_tiling
from nirflow.storage.store import blosc
from support import bits, files, hdf5_content, save_grid

NAMES = ["enc/lif", "/lif", "..", ".", "", "zarr.json", "ZARR.JSON", "lif1.w_rec", "7", 7, "é", "e\u0301", "a", "A"]
NAMES += [
    "a~2",
    "__x",
    "c",
    "NUL",
    "x" * 300,
    "x" * 301,
    "a\\b",
    "a\0b",
    "\udcff",
    ".nirflow",
    "_extras",
    "../../up",
    "%2e",
]
DTYPES = ["?", "i1", "u8", ">i4", ">f8", "f2", "f4", "c8", ">c16", "g", "S3", "U2", "M8[ms]", "V3", "i2,>f4"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


def exact(value):
    """Equal only for the same types, order and bits."""
    if isinstance(value, dict):
        return "dict", [(exact(key), exact(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exact(item) for item in value]
    if isinstance(value, Array | np.ndarray):
        return "array", str(value.dtype), bits(value)
    if isinstance(value, np.generic):
        return type(value), bits(value)
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


def random_array(shape, dtype, seed=0):
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind in "bUg" or dtype == np.longdouble:
        return (
            np.zeros(shape, dtype) if dtype == np.longdouble else np.asarray(random.integers(0, 2, shape)).astype(dtype)
        )
    return np.frombuffer(random.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def strict_json(data):
    return json.loads(data.decode("ascii"), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


keys = st.sampled_from(NAMES) | st.text(max_size=4) | st.integers()
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.just(2**70), st.floats(), st.complex_numbers(), st.text(), st.binary(),
    st.floats(width=32).map(np.float32), st.text(max_size=3).filter(lambda text: "\0" not in text).map(np.str_),
)  # fmt: skip
small_arrays = st.builds(
    random_array, arrays.array_shapes(min_dims=0, min_side=0), st.sampled_from(DTYPES), st.integers(0, 9)
)
texts = st.lists(st.text(), min_size=1, max_size=3).map(lambda items: np.array(items, object))
trees = st.recursive(
    scalars | small_arrays | texts,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=200)
@given(st.dictionaries(keys, trees, max_size=4), st.sampled_from(["s.zarr", "s.zarr.zip"]))
def test_any_document_comes_back_with_its_types_order_and_bits(tmp_path_factory, tree, name):
    target = tmp_path_factory.mktemp("any") / name
    nirflow.write(tree, target)
    assert exact(nirflow.open(target).tree) == exact(tree)
    assert nirflow.verify(target).ok
    assert [path.name for path in target.parent.iterdir()] == [name]


@settings(max_examples=40)
@given(
    shape=st.sampled_from(
        [(1, 30_011, 37), (5, 1201, 211), (3001, 7, 53), (2, 3, 200_003), (33, 64, 512), (7, 90, 6, 17, 19)]
    ),
    dtype=st.sampled_from(["?", "<f4", ">i2", "c8"]),
    memory=st.sampled_from(["140MiB", "200MiB", "1GiB"]),
    data=st.data(),
)
def test_values_do_not_depend_on_where_chunks_and_blocks_end(tmp_path_factory, shape, dtype, memory, data):
    folder, values = tmp_path_factory.mktemp("blocks"), random_array(shape, dtype)
    chunks = tuple(data.draw(st.integers(max(1, size // 12), max(1, size // 3))) for size in shape)
    source = save_grid(folder / "in.h5", values, chunks=chunks, compression="gzip", compression_opts=0)
    nirflow.convert(source, folder / "s.zarr", memory=memory)
    nirflow.convert(folder / "s.zarr", folder / "back.h5", memory=memory, compression="gzip:0")
    assert hdf5_content(folder / "back.h5") == hdf5_content(source)
    assert zarr.open_array(folder / "s.zarr/lif/x")[...].astype(dtype).tobytes() == values.tobytes()
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=False))
    for url in (source, folder / "s.zarr"):
        lazy = pickle.loads(pickle.dumps(nirflow.open(url)["lif"]["x"].data))
        assert bits(lazy[key]) == bits(values[key])


@given(
    st.lists(st.integers(1, 10**5), min_size=1, max_size=4),
    st.sampled_from([2**20, 2**26]),
    st.sampled_from(["", "sample"]),
    st.data(),
)
def test_blocks_are_bounded_and_made_of_whole_chunks(shape, largest, leading, data):
    array = InMemory(np.broadcast_to(np.float32(0), [min(size, 30_000) for size in shape]))
    array.block = tuple(data.draw(st.integers(1, size)) for size in array.shape)
    tiling = choose_tiling(array, largest, leading)
    assert all(block % chunk == 0 for block, chunk in zip(tiling.block, tiling.chunk))
    assert math.prod(tiling.block) * 4 <= 1.5 * largest
    assert math.prod(tiling.chunk) * 4 <= 2**20
    assert tiling.region(len(tiling) - 1)[0].stop == array.shape[0]


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((2048, 1000, 256), (64, 32, 16)), ((1, 4_000_000, 128), (1, 31250, 2)), ((10**6, 1000, 256), (7813, 8, 4))],
)
def test_blocks_end_where_source_chunks_do(shape, chunks):
    array = InMemory(np.broadcast_to(np.float32(0), shape))
    array.block = chunks
    block = choose_tiling(array, 2**26, "sample").block
    assert all(size % chunk == 0 or size >= whole for size, chunk, whole in zip(block, chunks, shape))
    assert len(list(regions.cells(regions.whole(block), chunks))) > 1


def test_any_name_is_kept_inside_the_target_on_any_file_system(tmp_path):
    nodes = {name: nir.Scale(np.array([float(position)])) for position, name in enumerate(NAMES)}
    edges = list(zip(NAMES, NAMES[::-1]))
    nirflow.write(nir.NIRGraph(nodes, edges, type_check=False), tmp_path / "deep/down/s.zarr")
    graph = nirflow.open(tmp_path / "deep/down/s.zarr").to_nir()
    assert [(name, node.scale[0]) for name, node in graph.nodes.items()] == [(name, i) for i, name in enumerate(NAMES)]
    assert graph.edges == edges
    stored = files(tmp_path)
    assert all(key.startswith("deep/down/s.zarr/") for key in stored)
    assert len({unicodedata.normalize("NFD", key).casefold() for key in stored}) == len(stored)
    assert all(strict_json(data)["zarr_format"] == 3 for key, data in stored.items() if key.endswith("/zarr.json"))
    assert zarr.open_group(tmp_path / "deep/down/s.zarr")["nodes/lif1.w_rec/scale"][0] == NAMES.index("lif1.w_rec")


def test_metadata_keeps_its_values_and_types(tmp_path):
    metadata = {"none": None, "nested": {"a": {1: ["x", "y"]}}, "mixed": [1, "a", 2.0, (True,)], "bytes": b"\xff"}
    metadata |= {"big": 2**70, 7: "seven", "7": 7, "nan": math.nan, "inf": -math.inf, "array": np.array(3)}
    nirflow.write(nir.Linear(np.eye(2), metadata=metadata), tmp_path / "s.zarr")
    assert exact(nirflow.open(tmp_path / "s.zarr").to_nir().metadata) == exact(metadata)
    strict_json((tmp_path / "s.zarr/zarr.json").read_bytes())


@pytest.mark.parametrize("dtype", [">f8", "f2", ml_dtypes.bfloat16, "c16", "u8", "?"], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (700, 900)], ids=str)
def test_outside_readers_get_numbers_of_any_type(dtype, shape, tmp_path):
    values = np.array(np.random.default_rng(0).uniform(0, 100, shape), dtype, order="F")
    nirflow.write({"w": values}, tmp_path / "s.zarr")
    assert exact(nirflow.open(tmp_path / "s.zarr")["w"]) == exact(values)
    assert np.array_equal(zarr.open_group(tmp_path / "s.zarr")["w"][...], values)


@pytest.mark.parametrize("value", [{1, 2}, np.array([{}]), np.ma.masked_array([1], [True]), print], ids=type)
def test_what_cannot_be_kept_is_refused_by_name(value, tmp_path):
    with pytest.raises(nirflow.DataError, match="a/b is a"):
        nirflow.write({"a": {"b": value}}, tmp_path / "s.zarr")
    assert not list(tmp_path.iterdir())


@given(st.integers(512, 700_000), st.sampled_from([0.0, 0.02, 0.5]), st.sampled_from([1, 2, 255]))
def test_the_short_cut_for_spikes_gives_bloscs_own_frames(size, activity, highest):
    values = (np.random.default_rng(size).random(size - size % 8 * (size % 3 > 0)) < activity).astype("u1")
    values[-1] = highest
    frame = blosc.compress(values.data, blosc.Codec("zstd", 1, "bitshuffle"), 1)
    assert frame == numcodecs.blosc.compress(values, b"zstd", 1, 2, blosc.BLOCK, 1)
    blosc.decompress(memoryview(frame), out := np.full_like(values, 9))
    assert np.array_equal(out, values)


@pytest.mark.parametrize("name", ["s.zarr", "s.zarr.zip", "s.h5"])
def test_one_plan_writes_the_same_bytes_with_any_number_of_workers(name, large_file, tmp_path):
    for workers in (1, 5):
        nirflow.convert(large_file, tmp_path / str(workers) / name, workers=workers)
    assert files(tmp_path / "1") == files(tmp_path / "5")


def test_a_store_still_opens_after_zarr_has_rewritten_its_root(graph_file, tmp_path):
    nirflow.convert(graph_file, tmp_path / "s.zarr")
    zarr.open_group(tmp_path / "s.zarr").attrs["note"] = "mine"
    assert nirflow.diff(graph_file, tmp_path / "s.zarr") == []
