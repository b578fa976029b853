import json
import re

import h5py
import nir
import numpy as np
import pytest

import nirflow
import simulate
from nirflow.storage.formats.hdf5 import filters
from nirflow.tasks.checks.codes import CODES
from nirflow.tasks.checks.graph import check_graph
from support import ROOT, SOAK, cli, files

inf, nan, ones = np.inf, np.nan, np.ones


def chain(*nodes, edges=None):
    """A graph of plain mappings, because `nir` would not build most of these."""
    named = {f"n{i}": node for i, node in enumerate(nodes)}
    return {"type": "NIRGraph", "nodes": named, "edges": list(zip(named, list(named)[1:])) + (edges or [])}


def node(kind, **fields):
    return {"type": kind} | fields


def between(takes, *nodes, gives, edges=None):
    return chain(node("Input", shape=np.array(takes)), *nodes, node("Output", shape=np.array(gives)), edges=edges)


def lif(shape=(), **changed):
    return node("LIF", **dict.fromkeys(("tau", "r", "v_leak", "v_threshold"), ones(shape)) | changed)


def conv(*weight, kind="Conv2d", **changed):
    usual = {"weight": ones(weight), "bias": ones(weight[0]), "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    return node(kind, **usual | changed)


def pool(kind="SumPool2d", **changed):
    return node(kind, **{"kernel_size": np.array([2, 2]), "stride": np.array([2, 2]), "padding": 0} | changed)


def linear(rows, columns):
    return node("Linear", weight=ones((rows, columns)))


def found(graph):
    return {(finding.code, finding.path) for finding in nirflow.validate(nirflow.Document("graph", graph)).findings}


def parameters(*names):
    return dict.fromkeys(names, ones(3))


VALID = {
    "a 3×1 kernel": between([1, 8, 8], conv(2, 1, 3, 1), gives=[2, 6, 8]),
    "groups": between([4, 8, 8], conv(4, 2, 3, 3, groups=2), gives=[4, 6, 6]),
    "stride, padding, dilation": between(
        [1, 9, 9], conv(1, 1, 3, 3, stride=(2, 1), padding=(1, 0), dilation=(1, 2)), gives=[1, 5, 5]
    ),
    "same and valid": between(
        [1, 8],
        conv(1, 1, 3, kind="Conv1d", padding="same"),
        conv(2, 1, 3, kind="Conv1d", padding="valid"),
        gives=[2, 6],
    ),
    "pools and flatten": between([3, 9, 8], pool(), pool("AvgPool2d"), node("Flatten", start_dim=0), gives=[12]),
    "flatten by default": between([3, 4, 5], node("Flatten"), gives=[3, 20]),
    "scalars after a Linear": between([2], linear(5, 2), lif(), node("Scale", scale=2.0), linear(1, 5), gives=[1]),
    "scalars in a cycle": between(
        [4], lif(), lif(), node("Delay", delay=np.array(0.1)), gives=[4], edges=[("n3", "n1")]
    ),
    "a subgraph": between([2], between([2], linear(3, 2), gives=[3]), lif(), linear(1, 3), gives=[1]),
    "batched weights": between([4, 2], node("Affine", weight=ones((4, 3, 2)), bias=ones((4, 3))), gives=[4, 3]),
    "other neurons": between(
        [3],
        node("I", **parameters("r")),
        node("IF", **parameters("r", "v_threshold")),
        node("Threshold", threshold=ones(3)),
        node("LI", **parameters("tau", "r", "v_leak")),
        node("CubaLI", **parameters("tau_syn", "tau_mem", "r", "v_leak")),
        node("CubaLIF", w_in=ones(1), **parameters("tau_syn", "tau_mem", "r", "v_leak", "v_threshold")),
        gives=[3],
    ),
}


@pytest.mark.parametrize("graph", VALID.values(), ids=VALID)
def test_shapes_are_inferred(graph):
    assert found(graph) == set()
    output = list(graph["nodes"])[-1]
    wrong = graph | {"nodes": graph["nodes"] | {output: node("Output", shape=graph["nodes"][output]["shape"] + 1)}}
    assert found(wrong) == {("shape-mismatch", f"edges/n{int(output[1:]) - 1}->{output}")}


FAULTY = [
    (
        between([2], lif(2, tau=np.array([nan, -1])), gives=[2]),
        {"non-finite nodes/n1/tau", "parameter-range nodes/n1/tau"},
    ),
    (
        between([2], lif(2, tau=0.0, v_threshold=ones(2) * inf), gives=[2]),
        {"parameter-range nodes/n1/tau", "infinite-threshold nodes/n1/v_threshold"},
    ),
    (between([2], node("Affine", weight=ones((2, 2)), bias=ones(7)), gives=[2]), {"parameter-shape nodes/n1/bias"}),
    (between([2], lif(2, r=ones(3)), gives=[2]), {"parameter-shape nodes/n1/r"}),
    (between([2], node("Delay", delay=-ones(2)), gives=[2]), {"parameter-range nodes/n1/delay"}),
    (between([2], node("Linear", weight=ones(2)), gives=[2]), {"parameter-shape nodes/n1/weight"}),
    (between([2], node("Linear", weight="big"), gives=[2]), {"bad-field nodes/n1/weight"}),
    (between([2], node("Linear"), gives=[2]), {"missing-field nodes/n1/weight"}),
    (
        between([2], {"weight": ones(2)}, node("Izhikevich"), gives=[2]),
        {"missing-type nodes/n1", "unknown-type nodes/n2"},
    ),
    (between([2, 8, 8], conv(4, 2, 3, 3, groups=2), gives=[4, 6, 6]), {"shape-mismatch edges/n0->n1"}),
    (between([1, 2, 2], conv(1, 1, 3, 3), gives=[1, 1, 1]), {"shape-mismatch nodes/n1"}),
    (between([8], pool(), gives=[4]), {"shape-mismatch nodes/n1"}),
    (between([1, 8, 8], conv(1, 1, 3, 3, stride=0), gives=[1, 6, 6]), {"parameter-range nodes/n1/stride"}),
    (between([1, 8, 8], conv(1, 1, 3, 3, padding="full"), gives=[1, 6, 6]), {"bad-field nodes/n1/padding"}),
    (between([7, 2], linear(3, 2), gives=[3]), {"extra-axis edges/n0->n1"}),
    (between([4], lif(), linear(3, 4), gives=[3], edges=[("n2", "n1")]), {"shape-mismatch edges/n2->n1"}),
    (between([3], between([2], gives=[2]), gives=[2]), {"shape-mismatch edges/n0->n1"}),
    (
        between([2], gives=[2], edges=[("n0", "n1"), ("n0", "x")]),
        {"duplicate-edge edges/n0->n1", "dangling-edge edges/n0->x"},
    ),
    (between([2], gives=[2], edges=[("n1", "n0")]), {"backward-edge edges/n1->n0"}),
    (between([2], gives=[2]) | {"edges": [1, 2]}, {"bad-edges edges"}),
    (between([2], gives=[2]) | {"edges": []}, {"unreachable-node nodes/n1", "dead-end nodes/n0"}),
    (chain(lif()), {"no-input ", "no-output ", "unknown-shape nodes/n0"}),
    (
        between([2], between([2], node("Output", shape=[2]), gives=[2]), gives=[2]),
        {"ambiguous-port nodes/n1", "backward-edge nodes/n1/edges/n1->n2"},
    ),
]


@pytest.mark.parametrize(("graph", "expected"), FAULTY, ids=[" ".join(sorted(case[1])) for case in FAULTY])
def test_each_fault_is_found_once_and_kept_with_the_store(graph, expected, tmp_path):
    assert {" ".join(pair) for pair in found(graph)} == expected
    nirflow.write(nirflow.Document("graph", graph), tmp_path / "t.zarr")
    assert {(finding.code, finding.path) for finding in nirflow.open(tmp_path / "t.zarr").findings} == found(graph)


def test_real_defects_are_named(samples):
    (error, *_) = nirflow.validate(samples / "nir/braille_noDelay_bias_zero_subgraph.nir").findings
    assert (error.severity, error.code, error.path) == ("error", "dangling-edge", "nodes/lif1/edges/input->lif")
    assert "in the subgraph lif1, the edge input -> lif names the missing node 'lif'" in error.message
    findings = nirflow.validate(samples / "nir/scnn_mnist_batches@ce078e7.nir").findings
    (error,) = (finding for finding in findings if finding.path == "edges/input->0")
    assert error.code == "extra-axis" and "input has the extra leading batch axis (1,)" in error.message


def spelled_out(path):
    """The graph with each scalar parameter and each absent input shape as our inference has it, built by `nir`."""
    document = nirflow.open(path)

    def spell(tree, outline):
        for name, child in tree["nodes"].items():
            shape = outline.nodes[name].takes
            if child["type"] == "NIRGraph":
                spell(child, outline.nodes[name])
            elif "r" in child:
                child.update({k: np.broadcast_to(v.read(), shape) for k, v in child.items() if k != "type"})

    spell(document.tree, check_graph(document.tree)[0])
    return document.to_nir(type_check=True)


def test_our_verdict_on_every_real_graph_explains_nirs(samples):
    verdicts = {"accepted": 0, "explained": 0, "valid": 0}
    for path in sorted((samples / "nir").iterdir()):
        (result,) = nirflow.validate(path).results
        try:
            nir.read(path)
        except (AssertionError, KeyError, TypeError, ValueError):
            assert result.outcome == "failed" or spelled_out(path).check_types(), path
            assert result.findings or result.outcome == "valid" or "half-written" in result.reason
            verdicts["explained" if result.outcome == "failed" else "valid"] += 1
        else:
            assert result.outcome == "valid", (path, result.findings)
            verdicts["accepted"] += 1
    assert verdicts == {"accepted": 17, "explained": 20, "valid": 3}


def events(idx, time, neurons=2, t_max=1.0, value=None):
    return nirflow.PaddedEvents(idx=np.array(idx), time=np.array(time), value=value, n_neurons=neurons, t_max=t_max)


RECORDINGS = [
    (
        events([[0, -1], [1, 99]], [[0, inf], [0, 0.5]]),
        "index-range",
        "the index 99 in sample 1, position 1 is not among the 2",
    ),
    (events([[0, -1], [-2, -1]], [[0, inf], [0, inf]]), "index-range", "the index -2 in sample 1, position 0"),
    (events([[-1, -1], [1, 0]], [[inf, inf], [0, nan]]), "time-not-finite", "the time nan in sample 1, position 1"),
    (events([[0, 1]], [[0, inf]]), "time-not-finite", "the time inf in sample 0, position 1"),
    (events([[0, 1]], [[-0.1, 1.0]]), "time-range", "the time -0.1 in sample 0, position 0"),
    (events([[0, 1]], [[1.0, 1.001]]), "time-range", "the time 1.001 in sample 0, position 1"),
    (events([[0, 1], [0, 1]], [[0.5, 0.6], [0.2, 0.1]]), "time-order", "the time 0.1 in sample 1, position 1"),
    (
        events([[0, -1, 1], [0, -1, -1]], [[0.1, inf, 0.2], [0, inf, inf]]),
        "padding-inside",
        "the index 1 in sample 0, position 2",
    ),
    (events([[0, -1]], [[0.5, 0.0]]), "padding-time", "time 0.0"),
    (events([[0]], [[0.5]], value=np.array([[nan]])), "non-finite", "nan in sample 0, position 0"),
    (events([[0.0]], [[0.5]]), "bad-dtype", "float64"),
    (events([[-1]], [[inf]], t_max=nan), "bad-duration", "t_max nan"),
    (events([[-1]], [[inf]], neurons=-3), "bad-neuron-count", "-3"),
    (nirflow.Grid(ones((1, 2, 2)), -1.0), "bad-dt", "dt is -1.0"),
    (nirflow.Grid(np.array([[[0, 0], [0, inf]]]), 1.0), "non-finite", "inf in sample 0, step 1, neuron 1"),
]


@pytest.mark.parametrize(("item", "code", "message"), RECORDINGS, ids=[case[2] for case in RECORDINGS])
def test_each_fault_of_a_recording_is_found_however_it_is_read_or_written(item, code, message, tmp_path):
    recording = {"lif": {"x": item}}
    ways = [
        nirflow.validate(recording).results[0],
        nirflow.write(recording, tmp_path / "t.h5"),
        nirflow.write(recording, tmp_path / "t.zarr"),
    ]
    ways += [
        nirflow.validate(tmp_path / "t.zarr").results[0],
        nirflow.convert(tmp_path / "t.zarr", tmp_path / "u.h5").results[0],
    ]
    for result in ways:
        (finding,) = result.findings
        assert (
            (finding.code, finding.count) == (code, 1)
            and finding.path.startswith("lif/x")
            and message in finding.message
        )


def test_a_time_that_was_rounded_past_t_max_is_on_it():
    assert nirflow.validate({"lif": {"x": events([[0]], np.array([[0.3]], "f4"), t_max=0.3)}}).findings == []


def test_findings_do_not_depend_on_where_blocks_end(tmp_path):
    count = 2_000_000
    idx, time = np.zeros((1, count), int), np.linspace(0, 1, count)[None]
    faulty = np.arange(2**14, count - 1, 2**14)
    time[0, faulty], idx[0, faulty + 1] = 0, 7
    expected = {"time-order": len(faulty), "index-range": len(faulty)}
    for memory in ("160MiB", "1GiB"):
        recording = {"lif": {"x": events(idx, time)}}
        for result in (
            nirflow.validate(recording, memory=memory).results[0],
            nirflow.write(recording, tmp_path / f"{memory}.zarr", memory=memory),
        ):
            assert {finding.code: finding.count for finding in result.findings} == expected


def test_a_recording_is_held_against_its_graph(tmp_path):
    graph = nirflow.Document(
        "graph", between([2, 4, 4], lif((2, 4, 4)), between([2, 4, 4], lif(), gives=[2, 4, 4]), gives=[2, 4, 4])
    )
    nirflow.write(graph, tmp_path / "g.nir")

    def grid(*neurons, samples=1):
        return {"x": nirflow.Grid(ones((samples, 2, *neurons)), 0.1)}

    fitting = {"n1": grid(32), "n2": {"n1": grid(2, 4, 4)}, "n3": {"x": events([[31]], [[0.0]], neurons=32)}}
    assert nirflow.validate(fitting, graph).findings == []
    nirflow.write(
        {"n0": grid(31), "n1": grid(4, 4, 2), "n2": {"n7": grid(32)}, "n3": grid(32, samples=2)}, tmp_path / "r.zarr"
    )
    expected = {
        ("neuron-mismatch", "n0/x"),
        ("neuron-mismatch", "n1/x"),
        ("not-in-graph", "n2/n7"),
        ("sample-count", "n3/x"),
    }
    for call in (["validate", tmp_path / "r.zarr"], ["convert", tmp_path / "r.zarr", tmp_path / "s.zarr", "--strict"]):
        result = cli(*call, "--graph", tmp_path / "g.nir", "--json")
        findings = json.loads(result.stdout)["results"][0]["findings"]
        assert result.exit_code == 1 and {(item["code"], item["path"]) for item in findings} == expected
        assert all(item["severity"] == "error" and item["remedy"] for item in findings)


@pytest.mark.parametrize("name", ["t.zarr", "t.zarr.zip", "t.h5"])
def test_strict_refuses_errors_in_values_and_leaves_nothing(name, recording_file, tmp_path):
    with h5py.File(recording_file, "r+") as file:
        file["nodes/lif1/observables/v/data"][11, 199, 39] = nan
    result = cli("convert", recording_file, tmp_path / "out" / name, "--strict")
    assert (
        result.exit_code == 1
        and "nan in sample 11, step 199, neuron 39" in result.output
        and not files(tmp_path / "out")
    )
    assert cli("convert", recording_file, tmp_path / "out" / name).exit_code == 0
    assert "refused by --strict" in cli("convert", recording_file, tmp_path / "out" / name, "--strict").output


def test_warnings_pass(graph_file, tmp_path):
    with h5py.File(graph_file, "r+") as file:
        file["node/nodes/lif1/colour"] = "red"
    assert (
        cli("validate", graph_file, tmp_path).exit_code
        == cli("convert", graph_file, tmp_path / "t.zarr", "--strict").exit_code
        == 0
    )


@pytest.mark.parametrize("call", ["convert", "validate"])
def test_large_data_is_read_once(call, tmp_path, monkeypatch):
    nir.write_data(tmp_path / "in.h5", simulate.recording(200 if SOAK else 64, 1000, 200), compression_opts=1)
    decoded, original = [], filters.decode_chunk
    monkeypatch.setattr(
        filters, "decode_chunk", lambda *arguments: decoded.append(len(data := original(*arguments))) or data
    )
    nirflow.convert(tmp_path / "in.h5", tmp_path / "t.zarr") if call == "convert" else nirflow.validate(
        tmp_path / "in.h5"
    )
    assert 0.95 < sum(decoded) / nirflow.open(tmp_path / "in.h5").nbytes < 1.1


def test_the_docs_list_every_code_with_its_severity():
    listed = re.findall(
        r"^\| `([a-z-]+)` \| (error|warning) \|", (ROOT / "docs/validation.md").read_text(), re.MULTILINE
    )
    assert dict(listed) == {code: severity for code, (severity, _) in CODES.items()}
