import h5py
import nir
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import nirflow
import simulate
from support import bits, cli

VOLTAGES, SPIKES = simulate.layer(10, 200, 24)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("edits") / "in.h5"
    lif = {"v": nirflow.Grid(VOLTAGES, 1e-3), "spikes": nirflow.Grid(SPIKES, 1e-3)}
    nirflow.write({"lif": lif, "sub": {"inner": {"spikes": lif["spikes"]}}}, path, stages=["to-events:on=sub"])
    return path


@settings(max_examples=40)
@given(
    samples=st.none()
    | st.slices(10).filter(range(10).__getitem__)
    | st.lists(st.integers(-10, 9), min_size=1, max_size=4),
    neurons=st.none() | st.lists(st.integers(0, 23), min_size=1, max_size=5, unique=True),
    window=st.none() | st.tuples(st.integers(0, 199), st.integers(1, 250)),
    ticks=st.booleans(),
    name=st.sampled_from(["t.zarr", "t.h5"]),
)
def test_select_gives_what_numpy_would_in_every_form(source, tmp_path_factory, samples, neurons, window, ticks, name):
    steps = slice(window[0], sum(window)) if window else slice(0, None)
    time = window and (f"{steps.start}ms", steps.stop / 1000)
    stages = ["to-events:on=lif/spikes"] * ticks + [
        nirflow.stage("select", samples=samples, neurons=neurons, time=time)
    ]
    result = nirflow.convert(source, target := tmp_path_factory.mktemp("select") / name, stages=stages, verify=True)
    document = nirflow.open(target)
    for item, values in (
        (document["lif"]["v"], VOLTAGES),
        (document["lif"]["spikes"], SPIKES),
        (document["sub"]["inner"]["spikes"], SPIKES),
    ):
        expected = values[slice(None) if samples is None else samples][:, steps][:, :, neurons or slice(None)]
        assert np.array_equal(item.grid(1e-3), expected) and item.t0 == pytest.approx(steps.start / 1000)
    assert result.findings == []


def test_select_by_name(source, tmp_path):
    def kept(spec):
        nirflow.convert(source, tmp_path / "t.zarr", stages=[spec], overwrite=True)
        return [item["path"] for item in nirflow.inspect(tmp_path / "t.zarr")["observables"]]

    assert kept("select:nodes=sub") == ["sub/inner/spikes"]
    assert kept("select:observables=sp*") == ["lif/spikes", "sub/inner/spikes"]
    assert kept("select:nodes=lif+sub/inner,observables=v") == ["lif/v"]
    assert "not a full copy" in cli("verify", tmp_path / "t.zarr", "--against", source).output
    for spec, message in (("nodes=lfi", "no 'lfi' among the nodes: lif, sub/inner"), ("samples=10", "no sample 10")):
        with pytest.raises(nirflow.DataError, match=message):
            kept(f"select:{spec}")


def test_select_does_not_keep_labels_that_would_no_longer_match(recording_file, tmp_path):
    with h5py.File(recording_file, "r+") as file:
        file["labels"] = np.arange(12)
    report = nirflow.convert(recording_file, tmp_path / "t.h5", stages=["select:samples=3:5"])
    assert ("left-behind", "/labels") in [(finding.code, finding.path) for finding in report.findings]
    with h5py.File(tmp_path / "t.h5") as file:
        assert "labels" not in file


def test_flatten_inlines_subgraphs_at_any_depth(tmp_path):
    def linear(value):
        return nir.Linear(np.full((2, 2), value))

    loop = nir.NIRGraph.from_list(linear(1.0), nir.NIRGraph.from_list(linear(2.0)))
    loop.edges.append(("nirgraph", "linear"))
    nirflow.write(nir.NIRGraph.from_list(loop, linear(3.0)), tmp_path / "t.nir", stages=["flatten"], strict=True)
    graph = nir.read(tmp_path / "t.nir")
    first, second = "nirgraph.linear", "nirgraph.nirgraph.linear"
    assert set(graph.edges) == {
        ("input", first),
        (first, second),
        (second, first),
        (second, "linear"),
        ("linear", "output"),
    }
    assert [graph.nodes[name].weight[0, 0] for name in (first, second, "linear")] == [1, 2, 3] and len(graph.nodes) == 5


@pytest.mark.parametrize("fault", ["two nodes the name sub.linear", "which of the 2 inputs"])
def test_flatten_refuses_what_would_change_the_meaning(fault, tmp_path):
    inner, port = nir.NIRGraph.from_list(nir.Linear(np.eye(2))), nir.Input(np.array([2]))
    inner.nodes |= {"second": port} if "inputs" in fault else {}
    nodes = {"in": port, "sub": inner} | ({} if "inputs" in fault else {"sub.linear": nir.Linear(np.eye(2))})
    with pytest.raises(nirflow.DataError, match=fault):
        nirflow.write(nir.NIRGraph(nodes, [("in", "sub")], type_check=False), tmp_path / "t.nir", stages=["flatten"])


def test_upgrade_makes_nir_accept_every_real_graph_without_errors(samples, tmp_path):
    rescued = []
    for result in nirflow.convert(
        f"{samples}/nir/[!F]*.nir", tmp_path, to="nir", stages=["upgrade"], verify=True
    ).results:
        if not any(finding.severity == "error" for finding in result.findings):
            nir.read(result.target)
            try:
                nir.read(result.source)
            except (AssertionError, ValueError):
                rescued.append(result.source.rpartition("/")[2])
    assert rescued == ["braille_flattened@0dc700c.nir", "lif_norse@7ddac06.nir", "lif_norse@c489a85.nir"]


def test_upgrade_fills_defaults_and_changes_nothing_else(tmp_path):
    conv = {
        "type": "Conv2d",
        "weight": np.ones((2, 1, 3, 3)),
        "bias": np.ones(2),
        "stride": 1,
        "padding": 0,
        "dilation": 1,
        "groups": 1,
    }
    neuron = {"type": "CubaLIF"} | dict.fromkeys(
        ("tau_syn", "tau_mem", "r", "v_leak", "v_threshold"), np.array(0.5, "f4")
    )
    nodes = {
        "in": {"type": "Input", "shape": [1, 4, 4]},
        "conv": conv,
        "lif": neuron,
        "flat": {"type": "Flatten"},
        "out": {"type": "Output", "shape": [2, 4]},
    }
    graph = nirflow.Document("graph", {"type": "NIRGraph", "nodes": nodes, "edges": list(zip(nodes, list(nodes)[1:]))})
    nirflow.write(graph, tmp_path / "t.nir", stages=["upgrade"])
    found = nir.read(tmp_path / "t.nir").nodes
    assert found["conv"].input_shape.tolist() == [4, 4]
    for name, value in (("tau_mem", 0.5), ("v_reset", 0), ("w_in", 1)):
        assert bits(getattr(found["lif"], name)) == bits(np.full((2, 2, 2), value, "f4"))
    again = nirflow.convert(tmp_path / "t.nir", tmp_path / "u.nir", stages=["upgrade"]).results[0]
    assert again.stages[0]["applied"] == {} and nirflow.diff(tmp_path / "t.nir", tmp_path / "u.nir") == []


def test_a_window_between_steps_leaves_grids_and_events_one_origin(source, tmp_path):
    nirflow.convert(source, tmp_path / "t.zarr", stages=["select:time=25.5ms:75.5ms", "to-grid:dt=1ms"])
    document = nirflow.open(tmp_path / "t.zarr")
    for item in (document["lif"]["spikes"], document["sub"]["inner"]["spikes"]):
        assert item.t0 == 0.025 and np.array_equal(item.data.read(), SPIKES[:, 25:76])
