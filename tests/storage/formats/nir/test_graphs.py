import io

import h5py
import nir
import numpy as np
import pytest

import nirflow
from nirflow.storage.model.nir_nodes import NODE_TYPES
from support import bits, files, hdf5_content


def every_type():
    random = np.random.default_rng(0)

    def values(*shape):
        return random.uniform(0.1, 1, shape).astype("f4")

    def neuron(kind, count):
        return kind(*(values(3) for _ in range(count)))

    pool = (np.array([2, 2]), np.array([2, 2]), np.array([0, 0]))
    nodes = [
        nir.Input(np.array([3])),
        nir.Affine(values(3, 3), values(3), metadata={"note": "é", "nested": {"rate": 0.5}}),
        nir.Linear(values(3, 3)),
        nir.Scale(values(3)),
        nir.Delay(values(3)),
        nir.Threshold(values(3)),
        *(neuron(*pair) for pair in [(nir.I, 1), (nir.IF, 3), (nir.LI, 3), (nir.LIF, 5)]),
        *(neuron(*pair) for pair in [(nir.CubaLI, 5), (nir.CubaLIF, 7)]),
        nir.NIRGraph.from_list(nir.Linear(values(3, 3))),
        nir.Output(np.array([3])),
    ]
    image = nir.NIRGraph.from_list(
        nir.Conv2d((8, 8), values(2, 1, 3, 3), 1, "same", 1, 1, values(2)),
        nir.SumPool2d(*pool),
        nir.AvgPool2d(*pool),
        nir.Flatten(np.array([2, 2, 2]), 1, 2),
        nir.Conv1d(4, values(1, 2, 2), 1, 0, 1, 1, values(1)),
    )
    chain = nir.NIRGraph.from_list(*nodes)
    nodes = chain.nodes | {f"image_{name}": node for name, node in image.nodes.items()}
    return nir.NIRGraph(nodes, chain.edges + [(f"image_{a}", f"image_{b}") for a, b in image.edges])


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value if isinstance(value, str | None) else bits(value)


def through_zarr(source, tmp_path, suffix=".zarr"):
    nirflow.convert(source, tmp_path / f"store{suffix}")
    nirflow.convert(tmp_path / f"store{suffix}", tmp_path / "back.nir")
    return tmp_path / "back.nir"


@pytest.mark.parametrize("suffix", [".zarr", ".zarr.zip"])
def test_all_19_types_come_back_as_they_were(tmp_path, suffix):
    graph = every_type()
    assert {type(node).__name__ for node in graph.nodes.values()} == set(NODE_TYPES)
    nir.write(tmp_path / "net.nir", graph)
    back = through_zarr(tmp_path / "net.nir", tmp_path, suffix)
    assert hdf5_content(back) == hdf5_content(tmp_path / "net.nir")
    assert plain(nirflow.open(back).to_nir().to_dict()) == plain(nir.read(tmp_path / "net.nir").to_dict())


def test_a_graph_object_is_written_as_nir_would(tmp_path):
    nir.write(tmp_path / "theirs.nir", every_type())
    nirflow.write(every_type(), tmp_path / "ours.nir", verify=True)
    assert plain(nir.read(tmp_path / "ours.nir").to_dict()) == plain(nir.read(tmp_path / "theirs.nir").to_dict())
    assert nir.serialization.read_version(tmp_path / "ours.nir") == nir.version


def test_real_graphs_come_back_unchanged_and_load_whenever_they_did(samples, tmp_path):
    report = nirflow.convert(samples / "nir", tmp_path / "stores", check=False)
    assert report.counts == {"converted": 38, "failed": 2}
    assert all("Federated" in result.source and "half-written" in result.reason for result in report.failures)
    assert len(list((tmp_path / "stores").iterdir())) == 38
    nirflow.convert(tmp_path / "stores", tmp_path / "back", to="source")
    loaded = 0
    for back in (tmp_path / "back").glob("*.nir"):
        assert hdf5_content(back) == hdf5_content(samples / "nir" / back.name)
        try:
            expected = plain(nir.read(samples / "nir" / back.name).to_dict())
        except (AssertionError, TypeError, ValueError):
            continue
        assert plain(nir.read(back).to_dict()) == expected
        assert plain(nirflow.open(back).to_nir(type_check=True).to_dict()) == expected
        loaded += 1
    assert loaded == 17


def test_absent_fields_stay_absent_and_to_nir_supplies_them(tmp_path):
    nir.write(tmp_path / "old.nir", every_type())
    with h5py.File(tmp_path / "old.nir", "r+") as file:
        for path in ("lif/v_reset", "cubalif/w_in", "image_conv2d/input_shape"):
            del file["node/nodes"][path]
    assert hdf5_content(through_zarr(tmp_path / "old.nir", tmp_path)) == hdf5_content(tmp_path / "old.nir")
    document = nirflow.open(tmp_path / "store.zarr")
    assert "v_reset" not in document["nodes"]["lif"]
    nodes = document.to_nir().nodes
    assert nodes["lif"].v_reset.tolist() == [0, 0, 0]
    assert nodes["cubalif"].w_in.tolist() == [1, 1, 1]
    assert nodes["image_conv2d"].input_shape is None


@pytest.mark.parametrize(
    "graph",
    [
        nir.LI(np.float32(0.5), np.float32(1), np.float32(0)),
        nir.Linear(np.eye(2)),
        nir.NIRGraph({"alone": nir.Input(np.array([2]))}, [], type_check=False),
        nir.NIRGraph({}, []),
    ],
    ids=["scalar parameters", "bare node", "no edges", "no nodes"],
)
def test_odd_graphs_round_trip(graph, tmp_path):
    nir.write(tmp_path / "net.nir", graph)
    assert hdf5_content(through_zarr(tmp_path / "net.nir", tmp_path)) == hdf5_content(tmp_path / "net.nir")
    assert plain(nirflow.open(tmp_path / "store.zarr").to_nir().to_dict()) == plain(graph.to_dict())


@pytest.mark.parametrize("name", ["net.zarr", "net.zarr.zip", "net.nir"])
def test_the_order_of_nodes_is_kept(name, tmp_path):
    nodes = {"z_in": nir.Input(np.array([1])), "a_in": nir.Input(np.array([1]))}
    nirflow.write(nir.NIRGraph(nodes, [], type_check=False), tmp_path / name)
    assert list(nirflow.open(tmp_path / name).to_nir().nodes) == ["z_in", "a_in"]


def test_whatever_else_a_file_holds_is_carried_with_a_warning(graph_file, tmp_path):
    with h5py.File(graph_file, "r+") as file:
        file["node/nodes/izh/type"] = "Izhikevich"
        file["node/nodes/izh/a"] = np.arange(3.0)
        file["node/nodes/lif1/refractory"] = np.arange(8, dtype=">i2")
        file["node/nodes/lif1/tau"].attrs["unit"] = "s"
        file["author/name"] = np.bytes_("fixed")
        file["author/ascii"] = b"bytes"
        file["author/table"] = np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")])
        file["author/long"] = np.arange(100_000)
        file.create_dataset("author/state", data=[1], dtype=h5py.enum_dtype({"off": 0, "on": 1}, "i1"))
        file.attrs["versions"] = ["a", "b"]
    assert hdf5_content(through_zarr(graph_file, tmp_path)) == hdf5_content(graph_file)
    document = nirflow.open(tmp_path / "store.zarr")
    warned = {(finding.code, finding.path) for finding in document.findings if finding.severity == "warning"}
    assert {
        ("unknown-type", "nodes/izh"),
        ("unknown-field", "nodes/lif1/refractory"),
        ("unknown-field", "/author"),
    } <= warned
    with pytest.raises(nirflow.DataError, match="nodes/izh has the type 'Izhikevich'"):
        document.to_nir()


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("gzip:9", ("gzip", 9)),
        ("GZIP", ("gzip", 4)),
        ("lzf", ("lzf", None)),
        ("szip", ("szip", ("nn", 8))),
        ("none", (None, None)),
    ],
)
def test_hdf5_targets_take_a_choice_of_compression(choice, expected, graph_file, recording_file, tmp_path):
    for source, dataset in ((graph_file, "node/nodes/fc1/weight"), (recording_file, "nodes/lif1/observables/v/data")):
        nirflow.convert(source, target := tmp_path / f"out{source.suffix}", compression=choice)
        assert hdf5_content(target) == hdf5_content(source)
        with h5py.File(target) as file:
            assert (file[dataset].compression, file[dataset].compression_opts) == expected


def test_an_open_file_can_be_the_target(graph_file, recording_file, tmp_path):
    nirflow.write(nir.read(graph_file), stream := io.BytesIO(), compression="lzf")
    assert plain(nir.read(stream).to_dict()) == plain(nir.read(graph_file).to_dict())
    with open(tmp_path / "stream", "wb") as file:
        nirflow.convert(recording_file, file)
    assert hdf5_content(tmp_path / "stream") == hdf5_content(recording_file)


@pytest.mark.parametrize(
    "metadata",
    [
        {"x": None},
        {"x": [1, "a"]},
        {"x": [1, 2.5]},
        {"x": 2**70},
        {7: 1},
        {"a/b": 1},
        {"": 1},
        {"x": "a\0b"},
        {"x": [[1], [1, 2]]},
    ],
    ids=str,
)
def test_hdf5_refuses_by_name_what_it_cannot_hold_and_the_old_file_stays(metadata, graph_file):
    before = files(graph_file.parent)
    with pytest.raises(nirflow.DataError, match=r"HDF5 cannot hold .*/node/metadata"):
        nirflow.write(nir.Linear(np.eye(2), metadata=metadata), graph_file, overwrite=True)
    assert files(graph_file.parent) == before
