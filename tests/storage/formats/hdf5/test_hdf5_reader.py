"""The HDF5 reader against h5py, over the ways in which h5py and pandas write."""

import itertools
import math
from types import SimpleNamespace

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
from h5py import h5d, h5p, h5s, h5t
from hypothesis import given, settings, strategies as st

import nirflow
from nirflow.storage.arrays.base import Array
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.files.location import locate
from nirflow.storage.files.source import Source
from nirflow.storage.formats.hdf5 import chunk_index, filters, sandbox, scan
from nirflow.storage.formats.hdf5.chunked import Hdf5Array
from nirflow.storage.formats.hdf5.layout import ChunkTable, Dataset
from nirflow.storage.formats.open import open_location
from nirflow.storage.parallel import processes
from support import SOAK, bits, filesystem, hdf5_content

pytestmark = pytest.mark.filterwarnings("ignore:serializing objects with pickle", "ignore:.*track_times")

RECORD = np.dtype([("t", ">u4"), ("x", "f4", (2,)), ("name", "S3"), ("on", "?")])
ENUM = h5py.enum_dtype({"off": 0, "on": 1, "lost": 7}, "i2")
DTYPES = ["f4", ">f8", "f2", "u1", ">i2", "i8", "?", "c8", "S5", "V3", ENUM, RECORD, np.dtype("u1,f8", align=True)]
BUILT_IN = {"none": {}, "gzip": {"compression": "gzip", "compression_opts": 1}, "lzf": {"compression": "lzf"}}
OUR_CODECS = {
    "Zstandard": hdf5plugin.Zstd(1),
    "LZ4": hdf5plugin.LZ4(),
    "LZ4 in blocks": hdf5plugin.LZ4(nbytes=1000),
    **{f"Blosc {name}": hdf5plugin.Blosc(name, 1) for name in ("blosclz", "lz4", "snappy", "zlib")},
    "Blosc zstd": hdf5plugin.Blosc("zstd", 1, hdf5plugin.Blosc.BITSHUFFLE),
}
PLUGINS = {"bzip2": hdf5plugin.BZip2(1), "bitshuffle": hdf5plugin.Bitshuffle(), "Blosc2": hdf5plugin.Blosc2()}
LIBVERS = ["earliest", "v108", "v110", "latest"]


def opened(url, plain=False, keep_lazy=False):
    """If `keep_lazy`, small datasets take the path of large ones."""
    return open_location(locate(url), plain=plain, keep_lazy=keep_lazy).document


def drawn(dtype, shape, seed=0):
    """Values that compress in some stretches and not in others."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    values = np.zeros(shape, dtype)
    for name in dtype.names or ():
        values[name] = drawn(dtype[name].base, shape + dtype[name].shape, seed + 1)
    if not dtype.names:
        raw = values.reshape(-1).view("u1")
        raw[:] = random.integers(0, 2 if dtype.kind == "b" else 100, raw.size, "u1")
        raw[raw.size // 2 :] &= 1
    return values


def same(found, expected):
    found = found.read() if isinstance(found, Array) else found
    if np.asarray(expected).dtype.names:  # the gaps between fields are no values
        assert found.dtype == expected.dtype
        return all(same(found[name], expected[name]) for name in expected.dtype.names)
    return bits(found) == bits(expected)


@pytest.fixture
def asked(monkeypatch):
    """The operations that helpers were asked for."""
    call, operations = sandbox.call, set()
    monkeypatch.setattr(sandbox, "call", lambda *given, **named: operations.add(given[1]) or call(*given, **named))
    return operations


@pytest.fixture
def without_hdf5plugin(tmp_path, monkeypatch):
    """Hides the package from the helpers. This process has loaded it, and stays the judge."""
    (folder := tmp_path / "hidden").mkdir()
    (folder / "hdf5plugin.py").write_text("raise ModuleNotFoundError('hdf5plugin')")
    monkeypatch.syspath_prepend(folder)
    processes._stop_idle()
    yield
    processes._stop_idle()


@st.composite
def datasets(draw, compressions):
    """The arguments of `write`."""
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(st.lists(st.integers(1, 7), max_size=3))
    long = draw(st.sampled_from([13, 300_000 // (math.prod(shape) * dtype.itemsize)]))
    shape.insert(draw(st.integers(0, len(shape))), long)
    file = {"libver": draw(st.sampled_from(LIBVERS)), "userblock_size": draw(st.sampled_from([0] * 7 + [512]))}
    storage = {"fill_time": draw(st.sampled_from(["ifset", "alloc", "never"]))}
    if dtype.kind in "iuf" and draw(st.booleans()):
        storage["fillvalue"] = 7
    resized, dcpl = None, h5p.create(h5p.DATASET_CREATE)
    if draw(st.integers(0, 5)) == 5:
        dcpl.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    if draw(st.integers(0, 9)) < 9:
        storage["chunks"] = tuple(-(-size // draw(st.sampled_from([2, 3, 1, 11]))) for size in shape)
        storage["maxshape"] = tuple(draw(st.sampled_from([size, None, size, 2 * size + 3])) for size in shape)
        storage |= dict(compressions[draw(st.sampled_from(list(compressions)))])
        storage |= {"shuffle": draw(st.booleans()), "fletcher32": draw(st.booleans())}
        if dtype in ("i8", "f4") and not storage["fletcher32"] and compressions is not OUR_CODECS:
            storage["scaleoffset"] = draw(st.sampled_from([None, 3]))
        if draw(st.booleans()):
            resized = [draw(st.integers(1, most or size + 5)) for size, most in zip(shape, storage["maxshape"])]
    elif long == 13 and draw(st.booleans()):
        dcpl.set_layout(h5d.COMPACT)
    box = st.tuples(*(st.slices(size).map(lambda part: slice(part.start, part.stop)) for size in shape))
    written = draw(st.just([...]) | st.lists(box, max_size=3))
    swmr = file["libver"] in LIBVERS[2:] and not file["userblock_size"] and draw(st.booleans())
    return file, storage | {"shape": tuple(shape), "dtype": dtype, "dcpl": dcpl}, written, resized, swmr


def write(path, file_options, storage, written, resized, swmr):
    values = drawn(storage["dtype"], storage["shape"])
    with h5py.File(path, "w", **file_options) as file:
        dataset = file.create_dataset("x", **storage)
        if swmr:
            file.swmr_mode = True
        for box in written:
            if values[box].size:
                dataset[box] = values[box]
                dataset.flush()
        if resized:
            dataset.resize(resized)
    with h5py.File(path) as file:
        return file["x"][...]


def check_dataset(path, how):
    expected = write(path, *how)
    inner = tuple(slice(size // 3, size - size // 4) for size in expected.shape)
    for options in ({}, {"keep_lazy": True}, {"plain": True, "keep_lazy": True}):
        found = opened(path, **options)["x"]
        assert same(found, expected) and same(found[inner], expected[inner]), options


@settings(max_examples=2500 if SOAK else 100)
@given(datasets(BUILT_IN) | datasets(BUILT_IN | OUR_CODECS | PLUGINS))
def test_any_dataset_is_what_h5py_reads(tmp_path_factory, how):
    check_dataset(tmp_path_factory.getbasetemp() / "any.h5", how)


@settings(max_examples=2500 if SOAK else 30)
@given(how=datasets(OUR_CODECS))
def test_blosc_zstandard_and_lz4_need_no_plugin(without_hdf5plugin, tmp_path, how):
    check_dataset(tmp_path / "any.h5", how)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("written", [np.s_[...], np.s_[:1, :1], np.s_[:, :, :2], np.s_[2:, 3:, 4:]], ids=str)
def test_every_chunk_index_is_read_on_the_fast_path(libver, written, tmp_path, asked):
    shape, values = (3, 5, 7), drawn("i4", (3, 5, 7))
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        for most in itertools.product(*((size, size + 4, None) for size in shape)):
            for name, storage in BUILT_IN.items():
                dataset = file.create_dataset(f"{most} {name}", shape, "i4", chunks=(1, 2, 2), maxshape=most, **storage)
                dataset[written] = values[written]
        expected = {name: dataset[...] for name, dataset in file.items()}
    found = opened(tmp_path / "a.h5", keep_lazy=True)
    assert [name for name in expected if not same(found[name], expected[name])] == []
    assert "values" not in asked


@pytest.mark.parametrize("steps", [1000, 4000])
def test_a_recording_that_grows_along_time_is_stored_in_order(steps, tmp_path):
    values = np.zeros((4, 4000, 16), "f4")
    values[:, :steps] = np.random.default_rng(0).random((4, steps, 16))
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("v", values.shape, "f4", chunks=(1, 100, 16), maxshape=(4, None, 16))
        dataset[:, :steps] = values[:, :steps]
    nirflow.convert(tmp_path / "a.h5", tmp_path / "a.zarr")
    assert same(nirflow.open(tmp_path / "a.zarr")["v"], values)


@pytest.mark.parametrize("corners", [[(0, 0), (1, 0), (0, 1), (1, 1)], [(0, 0), (0, 2)]])
def test_a_library_that_lists_chunks_rightly_is_not_corrected(corners, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        item = file.create_dataset("x", (2, 3), "u1", chunks=(1, 1), maxshape=(2, None)).id
        for corner in corners:
            item.write_direct_chunk(corner, b"x")
        listing = [h5d.StoreInfo(corner, 0, 100 + 3 * corner[0] + corner[1], 1) for corner in corners]
        mended = SimpleNamespace(get_space=item.get_space, read_direct_chunk=item.read_direct_chunk)
        mended.chunk_iter = lambda note: [note(info) for info in listing]
        dataset = Dataset(b"/x", (2, 3), np.dtype("u1"), (1, 1), (), None, True, b"\0")
        table = ChunkTable.unpack(chunk_index.list_chunks(mended, lambda: None, dataset))
    assert table.position.tolist() == (table.offset - 100).tolist() == sorted(3 * row + at for row, at in corners)


@pytest.mark.parametrize("name", OUR_CODECS)
def test_our_codecs_are_on_the_fast_path_and_tell_damage(name, tmp_path, asked):
    values = np.arange(100_000) // 50
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(30_000,), **OUR_CODECS[name])
    assert same(nirflow.open(path)["x"], values) and asked == {"structure"}
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((0,), file["x"].id.read_direct_chunk((0,))[1][:40])
    with pytest.raises(nirflow.DataError, match="/x.0:30000. cannot be read.*damaged"):
        nirflow.open(path)["x"].read()


def test_the_proof_takes_hdf5plugin_before_our_codecs(tmp_path, monkeypatch):
    with h5py.File(source := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(100_000.0), chunks=(30_000,), **OUR_CODECS["Zstandard"])
    sound, in_helper = filters.decode_chunk, sandbox.call

    def here(opened, operation, *given, **options):
        """Reads values in this process, where the codecs have the fault."""
        if operation != "values":
            return in_helper(opened, operation, *given, **options)
        with h5py.File(source) as file:
            return scan.values(file.id, None, *given)

    monkeypatch.setattr(filters, "decode_chunk", lambda *given: bytes(len(sound(*given))))
    monkeypatch.setattr(sandbox, "call", here)
    nirflow.convert(source, tmp_path / "a.zarr")
    with pytest.raises(nirflow.DamageError, match="differs from its source"):
        nirflow.verify(tmp_path / "a.zarr", source)


@pytest.mark.parametrize("size", [8, 100_000])
def test_another_filter_names_its_remedy(size, without_hdf5plugin, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(size), **PLUGINS["bzip2"])
    with pytest.raises(nirflow.DataError, match=r"/x is compressed with HDF5 filter 307 \(bzip2\).*install hdf5plugin"):
        nirflow.open(tmp_path / "a.h5")


def test_a_plain_source_takes_no_fast_path(place, tmp_path, asked, monkeypatch):
    values = drawn("f8", (700, 400))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["labels"] = values
        file.create_dataset("extra/chunked", data=values, chunks=(90, 90), compression="gzip")
        for name, dtype in (("times", "f4"), ("units", "u2")):
            rows = file.create_dataset(f"spikes/{name}", (2,), h5py.vlen_dtype(dtype))
            rows[0], rows[1] = [1, 2], [3, 4, 5]
    filesystem(place)[0].makedirs(place, exist_ok=True)
    filesystem(place)[0].put_file(str(tmp_path / "a.h5"), f"{place}/a.h5")
    for reader, method in ((Contiguous, "read_into"), (Hdf5Array, "_locate")):
        monkeypatch.setattr(reader, method, lambda *_: pytest.fail("a fast path was taken"))
    document = opened(f"{place}/a.h5", plain=True)
    assert same(document.sample_columns["labels"], values)
    assert same(document.extras["members"]["/extra"]["chunked"], values)
    assert document["neurons"]["spikes"].idx.read().tolist() == [1, 2, 3, 4, 5]
    assert asked == {"structure", "values", "lengths", "joined"}


def test_a_plain_reading_of_a_remote_file_fetches_ahead(s3, tmp_path, monkeypatch):
    values = drawn("f8", (2000, 500))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(20, 500))
    filesystem(s3)[0].put_file(str(tmp_path / "a.h5"), f"{s3}/a.h5")
    array, ranges, waits = opened(f"{s3}/a.h5", plain=True)["x"], Source.ranges, []
    monkeypatch.setattr(Source, "ranges", lambda source, spans: waits.append(spans) or ranges(source, spans))
    assert same(array, values)
    assert len(waits) < 20 and sum(stop - start for spans in waits for start, stop in spans) < 1.2 * values.nbytes


def test_rare_but_sound_files_are_not_called_damaged(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["type"] = np.dtype(">i2")
        file.create_dataset("named", data=[1, 2], dtype=file["type"])
        file.create_dataset("unwritten", (2,), h5py.string_dtype())
        file.create_dataset("filled", (2**17,), "S4", chunks=(999,), fillvalue=b"ab")
    document = nirflow.open(tmp_path / "a.h5")
    assert same(document["named"], np.array([1, 2], ">i2")) and document["unwritten"].read().tolist() == ["", ""]
    assert document["filled"].read().tolist() == [b"ab"] * 2**17


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}], ids=str)
def test_bytes_after_the_data_are_listed(options, tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", **options) as file:
        file["x"] = [1]
    data = path.read_bytes()
    for front in (b"", bytes(512)):
        path.write_bytes(front + data + bytes(5))
        assert nirflow.open(path).left_out == []
        path.write_bytes(front + data + b"notes")
        assert nirflow.open(path).left_out == ["the 5 bytes after the HDF5 data"]


def test_a_file_whose_swmr_writer_lives_is_busy(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=[1], maxshape=(None,))
        file.swmr_mode = True
        with pytest.raises(nirflow.DataError, match="has the file open for writing"):
            nirflow.open(tmp_path / "a.h5")


def text_of(dtype, *items):
    return np.array(items, dtype)


CARRIED = [
    np.float32(1.5),
    np.array(3, ">i2"),
    np.array(7, ENUM),
    np.True_,
    np.longdouble(0),
    np.bytes_("ab"),
    np.void(b"\0\1"),
    "güt",
    "",
    text_of(h5py.string_dtype(), "é", ""),
    text_of(h5py.string_dtype("utf-8", 4), "é".encode(), b""),
    np.zeros((0, 3)),
    np.zeros(0, h5py.string_dtype()),
    drawn(RECORD, (2,)),
    drawn("c16", (2, 2)),
    np.array([1, 2], "M8[ms]").astype(h5py.opaque_dtype(np.dtype("M8[ms]"))),
]
NAMES = st.sampled_from(["a", "A", "z", "7", "é", "..", "a b", "zarr.json", *"bcdefgh"])
ATTRIBUTES = st.dictionaries(NAMES, st.sampled_from(CARRIED), max_size=12)
TREES = st.recursive(
    st.tuples(st.sampled_from(CARRIED), ATTRIBUTES),
    lambda members: st.tuples(st.dictionaries(NAMES, members, max_size=3), ATTRIBUTES),
    max_leaves=4,
)


@settings(max_examples=300 if SOAK else 12)
@given(tree=TREES, libver=st.sampled_from(LIBVERS), ordered=st.booleans(), link=st.sampled_from(["", "hard", "soft"]))
def test_any_tree_with_its_attributes_and_links_comes_back(tmp_path_factory, tree, libver, ordered, link):
    def put(group, name, content, attributes):
        if isinstance(content, dict):
            item = group.create_group(name, track_order=ordered)
            for key, member in content.items():
                put(item, key, *member)
        else:
            item = group.create_dataset(name, data=content, track_order=ordered)
        item.attrs.update(attributes)

    folder = tmp_path_factory.mktemp("tree")
    with h5py.File(folder / "a.h5", "w", libver=libver, track_order=ordered) as file:
        put(file, "top", *tree)
        if link:
            file["again"] = file["top"] if link == "hard" else h5py.SoftLink("/top")
    assert nirflow.convert(folder / "a.h5", folder / "a.zarr").results[0].full_copy
    nirflow.convert(folder / "a.zarr", folder / "back.h5")
    assert hdf5_content(folder / "back.h5") == hdf5_content(folder / "a.h5")
    with h5py.File(folder / "a.h5") as file, h5py.File(folder / "back.h5") as back:
        assert list(back["top"].attrs) == list(file["top"].attrs)


def of_type(stored):
    return lambda file: h5d.create(file.id, b"odd", stored, h5s.create_simple((2,)))


def resized_type(stored, size):
    (stored := stored.copy()).set_size(size)
    return stored


def tagged():
    (stored := h5t.create(h5t.OPAQUE, 4)).set_tag(b"image/raw")
    return stored


def scale(file):
    file["t"] = [0.0, 0.1]
    file["t"].make_scale("time")
    file["x"].dims[0].attach_scale(file["t"])


UNCARRIED = {
    "a dimension scale": (scale, "attribute REFERENCE_LIST of /t, attribute DIMENSION_LIST of /x (made of references"),
    "references": (lambda file: file.create_dataset("odd", (2,), h5py.regionref_dtype), "/odd (made of references"),
    "text in a compound": (lambda file: file.create_dataset("odd", (2,), [("s", h5py.string_dtype())]), "/odd (made"),
    "rows of odd numbers": (of_type(h5t.vlen_create(h5t.UNIX_D32LE)), "/odd (of a type that h5py cannot read"),
    "times": (of_type(h5t.UNIX_D64LE), "/odd (of a type that h5py cannot read"),
    "128-bit integers": (of_type(resized_type(h5t.STD_I64LE, 16)), "/odd (of a type that h5py cannot read"),
    "24-bit integers": (of_type(resized_type(h5t.STD_I32LE, 3)), "/odd (of a type that h5py cannot read"),
    "tagged bytes": (of_type(tagged()), "/odd (of a type that h5py cannot read"),
    "no shape": (lambda file: file.create_dataset("odd", data=h5py.Empty("f4")), "/odd (empty, without a shape"),
    "a named type": (lambda file: file.update(odd=np.dtype("f4")), "/odd (a named data type"),
}


@pytest.mark.parametrize("name", UNCARRIED)
def test_what_cannot_be_carried_is_listed_in_every_format(name, graph_file, recording_file, tmp_path):
    add, expected = UNCARRIED[name]
    for path in (tmp_path / "tree.h5", graph_file, recording_file):
        with h5py.File(path, "a") as file:
            file["x"] = [-70.0, -69.0]
            add(file)
        (listed,) = (document := nirflow.open(path)).left_out
        assert listed.startswith(expected)
        assert same(document.get("x", document.extras.get("members", {}).get("/x")), np.array([-70.0, -69.0]))


FRAME = pd.DataFrame(
    {"v": np.arange(40_000) / 7, "unit": np.arange(40_000) % 9, "name": "ab"},
    index=pd.date_range("2020", periods=40_000, freq="ms"),
)


def check_frames(path, layout, complib):
    """Each dataset and attribute is equal, or else h5py has no plain values for it. Those of pandas hold pickles."""
    with pd.HDFStore(path, "w", complevel=1 if complib else 0, complib=complib) as store:
        store.put("frame", FRAME, format=layout, index=False)
        store.put("flags", FRAME["unit"][:9] > 4, format=layout, index=False)
    with h5py.File(path) as file:
        for document in (opened(path), opened(path, plain=True)):
            for key, group in file.items():
                for name, item in group.items():
                    if (expected := by_h5py(item, ...)) is None:
                        assert item.name in str(document.left_out)
                    else:
                        assert same(document[key][name], expected)
                every = document.extras["attributes"][group.name]
                assert set(every) == set(group.attrs)
                kept = {name: value for name, value in every.items() if not isinstance(value, dict)}
                readable = {name: value for name in group.attrs if (value := by_h5py(group.attrs, name)) is not None}
                assert {name: np.asarray(value).tolist() for name, value in kept.items()} == {
                    name: value.tolist() for name, value in readable.items()
                }
            frame = document["frame"]
            stamps = frame["axis1"].read() if layout == "fixed" else frame["table"].read()["index"]
            assert np.array_equal(stamps, FRAME.index.asi8)


def by_h5py(holder, key):
    try:
        value = np.asarray(holder[key])
    except OSError:  # as for PyTables' booleans
        return None
    return None if value.dtype.hasobject else value


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_what_pandas_writes_is_read_and_never_unpickled(layout, without_hdf5plugin, tmp_path):
    for complib in (None, "zlib", "blosc", "blosc:zstd"):
        check_frames(tmp_path / "a.h5", layout, complib)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        bomb = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
        file["frame"].attrs["info"] = np.bytes_(bomb)
    nirflow.convert(tmp_path / "a.h5", tmp_path / "a.zarr")
    assert nirflow.open(tmp_path / "a.zarr").extras["attributes"]["/frame"]["info"][()] == bomb
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("layout", "complib"), [("fixed", "bzip2"), ("table", "bzip2"), ("table", "blosc2:lz4")])
def test_pandas_other_filters_are_read_by_hdf5plugin(layout, complib, tmp_path):
    check_frames(tmp_path / "a.h5", layout, complib)
