import h5py
import nir
import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from hypothesis import given, settings, strategies as st

import nirflow
import simulate
from support import DATA, bits, hdf5_content, one_observable, save_grid


def round_trip(source, folder, **options):
    nirflow.convert(source, folder / "store.zarr", verify=True, **options)
    nirflow.convert(folder / "store.zarr", folder / "back.h5", verify=True, **options)
    assert hdf5_content(folder / "back.h5") == hdf5_content(source)
    return nirflow.open(folder / "store.zarr")


def test_a_recording_comes_back_and_nir_reads_it(large_file, tmp_path):
    document = round_trip(large_file, tmp_path)
    expected = nir.read_data(large_file)
    for found in (nir.read_data(tmp_path / "back.h5"), document.to_nir()):
        for name, node in expected.nodes.items():
            for key, observable in node.observables.items():
                other = found.nodes[name].observables[key]
                assert type(other) is type(observable)
                assert {k: bits(v) for k, v in vars(other).items()} == {k: bits(v) for k, v in vars(observable).items()}


def test_outside_readers_get_the_values(large_file, tmp_path):
    nirflow.convert(large_file, store := tmp_path / "s.zarr")
    nirflow.convert(large_file, zipped := tmp_path / "s.zarr.zip")
    nodes = nir.read_data(large_file).nodes
    events = nodes["output"].observables["spikes"]
    expected = {
        "lif1/v": nodes["lif1"].observables["v"].data,
        "lif1/spikes": nodes["lif1"].observables["spikes"].data,
        "output/spikes/idx": events.idx[events.idx >= 0],
        "output/spikes/time": events.time[events.idx >= 0],
        "output/spikes/offsets": np.append(0, (events.idx >= 0).sum(axis=1).cumsum()),
    }
    tree = xarray.open_datatree(store, engine="zarr", consolidated=False)
    for path, values in expected.items():
        assert bits(zarr.open_group(store, mode="r")[path][...]) == bits(values)
        assert bits(zarr.open_group(zarr.storage.ZipStore(zipped), mode="r")[path][...]) == bits(values)
        assert bits(tree[path].values) == bits(values)
        for base in (f"file://{store}/", {"driver": "zip", "base": f"file://{zipped}"}):
            array = tensorstore.open({"driver": "zarr3", "kvstore": base, "path": path}).result()
            assert bits(array.read().result()) == bits(values)
    assert tree["lif1/v"].dims == ("sample", "time", "neuron")
    assert tree["lif1/v"].attrs == {"dt": 0.001, "t0": 0.0, "time_unit": "s"}
    assert zarr.open_array(store / "lif1/v").chunks == (1, 500, 128)
    assert zarr.open_array(store / "lif1/v").shards[0] > 1


def test_xarray_opens_observables_and_parameters_of_different_sizes(graph_file, tmp_path):
    grids = {
        name: nirflow.Grid(np.ones(shape), 0.1)
        for name, shape in [("a", (2, 3, 4)), ("time", (2, 5, 4, 2)), ("c", (1, 5, 7))]
    }
    events = {
        f"e{n}": nirflow.PaddedEvents(idx=np.zeros((n, 2), int), time=np.zeros((n, 2)), n_neurons=1, t_max=1.0)
        for n in (1, 3)
    }
    nirflow.write({"lif": grids | events}, tmp_path / "r.zarr")
    tree = xarray.open_datatree(tmp_path / "r.zarr", engine="zarr", consolidated=False)
    assert [tree[f"lif/{name}"].shape for name in ("a", "time", "c", "e3/idx")] == [
        (2, 3, 4),
        (2, 5, 4, 2),
        (1, 5, 7),
        (6,),
    ]
    nirflow.convert(graph_file, tmp_path / "g.zarr")
    tree = xarray.open_datatree(tmp_path / "g.zarr", engine="zarr", consolidated=False)
    assert bits(tree["nodes/fc1/weight"].values) == bits(nir.read(graph_file).nodes["fc1"].weight)


def test_a_recording_in_a_recording(tmp_path):
    inner = simulate.recording(2, 30, 8)
    nodes = {"sub": inner, "no_nodes": nir.NIRGraphData({}), "no_observables": nir.NIRNodeData({})}
    nirflow.write(nir.NIRGraphData(nodes), tmp_path / "nested.h5")
    for found in (round_trip(tmp_path / "nested.h5", tmp_path).to_nir(), nir.read_data(tmp_path / "back.h5")):
        assert [type(node) for node in found.nodes.values()] == [type(node) for node in nodes.values()]
        assert bits(found.nodes["sub"].nodes["lif1"].observables["v"].data) == bits(
            inner.nodes["lif1"].observables["v"].data
        )


STORAGE = {
    "gzip, partial edge chunks": {"chunks": (4, 70, 33), "compression": "gzip"},
    "lzf": {"chunks": (4, 70, 33), "compression": "lzf"},
    "shuffle, lzf and fletcher32": {"chunks": (4, 70, 33), "compression": "lzf", "shuffle": True, "fletcher32": True},
    "one shuffled chunk": {"chunks": (9, 1000, 100), "compression": "lzf", "shuffle": True},
    "szip": {"chunks": (4, 70, 33), "compression": "szip"},
    "shuffle and gzip": {"chunks": (4, 70, 33), "compression": "gzip", "shuffle": True},
    "shuffle alone": {"chunks": (4, 70, 33), "shuffle": True},
    "fletcher32": {"chunks": (4, 70, 33), "fletcher32": True},
    "all three": {"chunks": (3, 71, 33), "compression": "gzip", "shuffle": True, "fletcher32": True},
    "scale and offset": {"chunks": (4, 70, 33), "scaleoffset": 3},
    "no filter": {"chunks": (4, 70, 33)},
    "contiguous": {},
    "one chunk": {"chunks": (9, 1000, 100), "compression": "gzip"},
    "chunks past the end": {"chunks": (16, 128, 128), "maxshape": (None, None, None), "compression": "gzip"},
    "a user block": {"chunks": (4, 70, 33), "compression": "gzip", "userblock_size": 1024},
    "a user block, contiguous": {"userblock_size": 512},
    "big-endian": {"chunks": (4, 70, 33), "compression": "gzip", "dtype": ">f4"},
}


@pytest.mark.parametrize("storage", STORAGE.values(), ids=STORAGE)
def test_any_hdf5_storage_gives_what_h5py_gives(storage, tmp_path):
    values = np.random.default_rng(0).random((9, 1000, 100), "f4")
    values[:, 500:] = values[:, 500:].round(1)  # lzf leaves noise as it is
    source = save_grid(tmp_path / "in.h5", values, **storage)
    round_trip(source, tmp_path)
    with h5py.File(source) as file:
        for key in (np.s_[2:7, 65:300:3, 40], np.s_[-1], np.s_[..., 99:], np.s_[3:3]):
            assert bits(nirflow.open(source)["lif"]["x"].data[key]) == bits(file[DATA][...][key])


@pytest.mark.parametrize("storage", [{"chunks": (4, 70, 33), "compression": "gzip"}, {}], ids=["chunked", "contiguous"])
@pytest.mark.parametrize("written", [0, 1])
def test_what_was_never_written_reads_as_the_fill_value(storage, written, tmp_path):
    source = save_grid(tmp_path / "in.h5", None, shape=(9, 1000, 100), dtype="f4", fillvalue=-2.5, **storage)
    with h5py.File(source, "r+") as file:
        file[DATA][5 : 5 + written, 100:200] = 7
    assert round_trip(source, tmp_path)["lif"]["x"].data[0, 0, 0] == -2.5


def test_a_chunk_that_skipped_its_filter(tmp_path):
    values = np.random.default_rng(0).random((4, 1000, 100))
    source = save_grid(tmp_path / "in.h5", values, chunks=(1, 1000, 100), compression="gzip")
    with h5py.File(source, "r+") as file:
        file[DATA].id.write_direct_chunk((2, 0, 0), values[2].tobytes(), filter_mask=1)
    assert bits(round_trip(source, tmp_path)["lif"]["x"].data.read()) == bits(values)


def test_events_are_stored_without_padding_but_odd_rows_stay_as_they_are(tmp_path):
    inf = np.inf
    idx = np.array([[1, 0, -1, -1], [-1, 2, -1, -1], [-1, -1, -1, -1], [0, 1, 2, 0], [1, -1, -1, -1]], "i4")
    time = np.array(
        [[0.3, 0.1, inf, inf], [inf, 0.2, inf, inf], [inf] * 4, [0.4, 0.3, 0.2, 0.1], [0.1, inf, 0.0, inf]], "f4"
    )
    value = np.where(idx >= 0, 1.5, np.nan)
    nir.write_data(tmp_path / "in.h5", one_observable(nir.ValuedEventData(idx, time, 3, 1.0, value)))
    events = round_trip(tmp_path / "in.h5", tmp_path)["lif"]["x"]
    assert events.offsets.read().tolist() == [0, 2, 4, 4, 8, 11]
    assert events.idx.read().tolist() == [1, 0, -1, 2, 0, 1, 2, 0, 1, -1, -1]


@settings(max_examples=40)
@given(
    samples=st.sampled_from([0, 1, 3, 40]),
    width=st.sampled_from([0, 1, 7, 300, 20_000]),
    index_type=st.sampled_from(["i8", "i2", "u2", ">i4"]),
    time_fill=st.sampled_from([np.inf, 0.0, np.nan]),
    holes=st.sampled_from([0, 0.01]),
    chunks=st.none() | st.tuples(st.integers(1, 9), st.integers(200, 5000)),
    memory=st.sampled_from(["136MiB", "1GiB"]),
)
def test_any_padded_events_come_back_exactly(
    tmp_path_factory, samples, width, index_type, time_fill, holes, chunks, memory
):
    folder, random = tmp_path_factory.mktemp("events"), np.random.default_rng(samples + width)
    lengths = random.choice([0, width, *random.integers(0, width + 1, 4)], samples)
    used = (np.arange(width) < lengths[:, None]) & (random.random((samples, width)) >= holes)
    idx = np.where(used, random.integers(0, 99, used.shape), -1).astype(index_type)
    time = np.where(used, random.random(used.shape), time_fill)
    nir.write_data(folder / "in.h5", one_observable(nir.EventData(idx, time, 99, 1.0)), compression=None)
    if chunks and idx.size:
        with h5py.File(folder / "in.h5", "r+") as file:
            group = file["nodes/lif/observables/x"]
            for name, values in (("idx", idx), ("time", time)):
                del group[name]
                group.create_dataset(name, data=values, chunks=chunks, maxshape=(None, None), compression="gzip")
    events = round_trip(folder / "in.h5", folder, memory=memory)["lif"]["x"]
    assert holes or events.idx.size == used.sum()


def test_a_conv_layer_keeps_its_shape_except_in_nirs_own_types(tmp_path):
    values = np.random.default_rng(0).random((3, 50, 2, 4, 4))
    nirflow.write({"conv": {"v": nirflow.Grid(values, 0.1)}}, tmp_path / "s.zarr")
    assert nirflow.open(tmp_path / "s.zarr")["conv"]["v"].data.shape == (3, 50, 2, 4, 4)
    nirflow.convert(tmp_path / "s.zarr", tmp_path / "s.h5", verify=True)
    for data in (nir.read_data(tmp_path / "s.h5"), nirflow.open(tmp_path / "s.zarr").to_nir()):
        assert bits(data.nodes["conv"].observables["v"].data) == bits(values.reshape(3, 50, 32))


def test_the_proposed_axis_order_and_step_flag_are_honoured(tmp_path):
    values = np.random.default_rng(0).random((5, 2, 3))
    grid = nir.TimeGriddedData(values, 0.1)
    vars(grid).update(dimension_order=("time", "batch", "neuron"), dynamic_before_transition=True)
    nirflow.write(one_observable(grid), tmp_path / "in.h5")
    stored = round_trip(tmp_path / "in.h5", tmp_path)["lif"]["x"]
    assert bits(stored.data.read()) == bits(values.transpose(1, 0, 2))
    assert stored.t0 == 0.1


def test_whatever_else_a_recording_holds_is_carried(recording_file, tmp_path):
    with h5py.File(recording_file, "r+") as file:
        file.attrs["chip"] = "loihi"
        file["labels"] = np.arange(12)
        file["nodes/lif1/observables/v"].attrs["dt"] = np.float32(0.001)
        file["nodes/lif1/observables/v/data"].attrs["unit"] = "mV"
        file["nodes/lif1/observables/v/calibration"] = [1.0, 2.0]
        file.create_group("nodes/lif1/observables/rates").attrs["__type__"] = "RateData"
        file["nodes/lif1/observables/rates/hz"] = np.ones((12, 40))
    document = round_trip(recording_file, tmp_path)
    assert "/nodes/lif1/observables/rates" in {finding.path for finding in document.findings}


@pytest.mark.parametrize(
    "path", ["nodes", "nodes/lif1/observables", "nodes/lif1/observables/v/data", "nodes/output/observables/spikes/time"]
)
def test_a_half_written_recording_is_refused(path, recording_file):
    with h5py.File(recording_file, "r+") as file:
        del file[path]
    with pytest.raises(nirflow.DataError, match=f"rec.h5: the recording is half-written.*{path.split('/')[-1]}"):
        nirflow.open(recording_file)


def test_the_highest_unsigned_index_is_a_neuron_if_there_are_so_many(tmp_path):
    idx, time = np.array([[0, 255], [255, 1]], "u1"), np.array([[0.01, 0.02], [0.01, 0.03]])
    nir.write_data(tmp_path / "in.h5", one_observable(nir.EventData(idx, time, 256, 0.1)))
    ragged = nirflow.Events(idx=idx.ravel(), time=np.sort(time.ravel()), offsets=[0, 3, 4], n_neurons=256, t_max=0.1)
    nirflow.write({"lif": {"x": ragged}}, tmp_path / "ragged.h5", strict=True)
    stored = round_trip(tmp_path / "in.h5", tmp_path)
    assert stored.findings == []
    for document in (stored, nirflow.open(tmp_path / "in.h5"), nirflow.open(tmp_path / "ragged.h5")):
        assert document["lif"]["x"].events().idx.tolist() == [0, 255, 255, 1]
        assert document["lif"]["x"].grid(0.01).sum() == 4
