import gzip
import json
import subprocess
import sys

import ml_dtypes
import nir
import numpy as np
import pytest
import xarray
import zarr
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import nirflow
import simulate
from nirflow import Pipeline
from nirflow.storage.model import stage_registry
from nirflow.testing import check_format, check_stage
from support import bits, cli, files

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.standard_normal(700_001, "f4")
LOSSLESS = ["bytes", "gzip", "gzip:level=9", "random-shift:seed=3"]
LOSSY = [
    "quantize:max_error=0.01",
    "bitround:bits=5",
    "kmeans",
    "kmeans:levels=65",
    "top-k",
    "ternary",
    "eden",
    "eden:bits=3",
    "kc",
    "skc",
    "stc",
]
EDITS = [
    "cast:dtype=float16",
    "scale:factor=2,offset=1",
    "select:samples=1:4,time=0.1:0.5,neurons=3+0:2",
    "flatten",
    "upgrade",
    "hessian",
    "to-events",
    "to-grid:dt=5ms",
]


def restored(stages, values):
    pipeline = Pipeline(stages)
    return pipeline.backward(*pipeline.forward(values))


def stored(stages, values, folder, name="t.zarr", **options):
    result = nirflow.write({"w": values}, folder / name, stages=stages, verify=True, **options)
    return nirflow.open(folder / name)["w"].read(), result.stages[-1]["applied"]["w"]


def relative(values, result):
    return np.linalg.norm(result.astype(float) - values) / np.linalg.norm(values.astype(float))


@pytest.mark.parametrize("spec", [*LOSSLESS, *LOSSY, *EDITS, nirflow.stage(np.tanh)], ids=str)
def test_the_built_in_stages_pass_the_conformance_kit(spec):
    check_stage(spec)


def test_delta_does_too_and_no_stage_is_left_out():
    check_stage(nirflow.stage("delta", base=NOISE[:500]), [NOISE[500:1000]])
    assert {spec.partition(":")[0] for spec in [*LOSSLESS, *LOSSY, *EDITS, "delta", "function"]} == set(
        stage_registry._installed()
    )


@pytest.mark.parametrize("name", ["zarr", "zarr.zip", "nir", "h5"])
def test_the_built_in_formats_pass_it(name):
    check_format(name)


@pytest.mark.parametrize(
    ("stages", "values", "expected"),
    [
        ("kmeans", [1, 2, 3], [1, 2, 3]),
        ("kc", [1.0, 2.0, 3.0], [1.0, 2.0, 3.0]),
        ("kmeans:levels=65", np.arange(65.0), np.arange(65.0)),
        ("kmeans:levels=2", [0.0, 1.0, 10.0, 11.0], [0.5, 0.5, 10.5, 10.5]),
        ("kmeans", [], []),
        ("kmeans", [7.0] * 9, [7.0] * 9),
        (["top-k:fraction=0.1", "ternary"], [0.0] * 4 + [5.0] + [0.0] * 5, [0.0] * 4 + [5.0] + [0.0] * 5),
        ("stc", [0.0] * 9 + [5.0], [0.0] * 9 + [5.0]),
        ("top-k:fraction=0.5", [1.0, -2.0, 2.0, 2.0], [0.0, -2.0, 2.0, 0.0]),
        ("ternary", [0.0, -1.0, 3.0], [0.0, -2.0, 2.0]),
        ("skc:fraction=0.5,levels=2", [0.1, 4.0, 6.0, -0.2], [0.0, 5.0, 5.0, 0.0]),
        ("quantize:max_error=0.3", [0.0, 1.0, 1.2, np.nan, -np.inf, 1e300], [0.0, 1.0, 1.0, np.nan, -np.inf, 1e300]),
        ("quantize:max_error=1", [0, 1, 2, 2**62 + 1], [0, 0, 3, 2**62 + 1]),
        ("bitround:bits=1", [1.2, 1.3, np.nan, 1.7e308], [1.0, 1.5, np.nan, 1.7e308]),
        *((spec, [2**24 + 1], [2**24 + 1]) for spec in LOSSLESS),
    ],
    ids=str,
)
def test_known_results(stages, values, expected):
    assert bits(restored(stages, np.array(values))) == bits(np.array(expected))


@pytest.mark.parametrize("size", [100, 2**24 + 1])
def test_eden_decodes_any_length(size):
    values = RANDOM.standard_normal(size, "f4")
    assert relative(values, restored("eden", values)) < 0.01


@pytest.mark.parametrize(("depth", "distortion"), [(1, 0.3634), (2, 0.1175), (4, 0.009497), (8, 0.0000412)])
def test_eden_has_the_error_of_the_best_gaussian_quantiser_and_no_bias(depth, distortion):
    sparse = np.where(np.arange(2**16) % 9000 == 0, NOISE[: 2**16], 0)
    assert relative(sparse, restored(f"eden:bits={depth}", sparse)) ** 2 == pytest.approx(
        distortion / (1 - distortion), rel=0.08
    )
    values = NOISE[:4096]
    mean = np.mean([restored(f"eden:bits={depth},seed={seed}", values) for seed in range(64)], axis=0)
    assert relative(values, mean) < relative(values, restored(f"eden:bits={depth}", values)) / 6


@pytest.mark.parametrize("shape", ["normal", "offset", "outliers"])
def test_kmeans_is_near_the_best_partition(shape, tmp_path):
    values = {"normal": NOISE, "offset": NOISE + 1000, "outliers": np.append(NOISE, [500, -9000]).astype("f4")}[shape]
    best = 0.1175 if shape == "outliers" else 0.05798  # Max's table, for the 4 or the 6 levels that the bulk gets
    for result in (restored("kmeans", values), stored(["kmeans"], values, tmp_path)[0]):
        assert len(np.unique(result)) == 6
        assert np.mean(np.square(result.astype(float) - values)) < best * 1.01


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
def test_top_k_is_exact_across_frames(dtype, tmp_path):
    values = NOISE.round(1).astype(dtype)
    expected = np.zeros_like(values)
    kept = np.argsort(-np.abs(values), kind="stable")[:70_001]
    expected[kept] = values[kept]
    assert bits(stored(["top-k"], values, tmp_path)[0]) == bits(restored("top-k", values)) == bits(expected)


@settings(max_examples=200)
@given(arrays.arrays(st.sampled_from(["f2", "f4", "f8", "i1", "u8", "i8"]), st.integers(0, 30)), st.floats(1e-12, 1e6))
def test_quantize_keeps_its_guarantee(values, error):
    result = restored(f"quantize:max_error={error!r}", values)
    assert result.dtype == values.dtype
    for before, after in zip(values.tolist(), result.tolist()):
        assert abs(after - before) <= error or repr(after) == repr(before)


@pytest.mark.parametrize("spec", LOSSY)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_are_kept_or_refused_by_name(spec, bad, tmp_path):
    values = np.append(NOISE[:200], bad).astype("f4")
    if spec.startswith(("quantize", "bitround")):
        result, _ = stored([spec], values, tmp_path)
        assert bits(result[-1]) == bits(values[-1]) and np.abs(result[:-1] - values[:-1]).max() < 0.1
    else:
        with pytest.raises(nirflow.DataError, match=f"{spec.partition(':')[0]} on w: this stage takes no NaN"):
            stored([spec], values, tmp_path)
        assert not files(tmp_path)


def test_a_pipeline_knows_whether_it_is_lossy_and_what_cannot_follow():
    assert not Pipeline(LOSSLESS).lossy and Pipeline(["top-k", "gzip"]).lossy
    with pytest.raises(nirflow.UsageError, match="kmeans needs values, but gzip before it gives codes"):
        Pipeline(["gzip", "kmeans"])
    with pytest.raises(nirflow.UsageError, match="select works on documents"):
        Pipeline("select")


def test_the_report_is_measured_and_kept(tmp_path):
    result, figures = stored(["quantize:max_error=0.01"], NOISE, tmp_path)
    assert figures["max error"] == np.abs(result.astype(float) - NOISE).max() <= 0.01
    assert figures["relative error"] == pytest.approx(relative(NOISE, result))
    assert figures["bytes"] == pytest.approx(sum(map(len, files(tmp_path).values())), rel=0.02)
    assert figures["bytes saved"] == NOISE.nbytes - figures["bytes"] > 0.65 * NOISE.nbytes
    provenance = nirflow.open(tmp_path / "t.zarr").provenance
    assert provenance.stages[0]["applied"]["w"] == figures and not provenance.full_copy


def test_lossy_stages_touch_only_weights_and_signals_unless_aimed(graph_file, recording_file, tmp_path):
    def changed(source, spec):
        nirflow.convert(source, tmp_path / "t.zarr", stages=[spec], overwrite=True)
        return [difference.path for difference in nirflow.diff(source, tmp_path / "t.zarr")]

    assert changed(graph_file, "ternary") == ["nodes/fc1/weight"]
    assert changed(recording_file, "ternary") == changed(recording_file, "ternary:on=*") == ["lif1/v"]
    assert changed(graph_file, "quantize:max_error=9,on=lif1/tau+input") == ["nodes/lif1/tau"]


def test_outside_readers_cannot_take_codes_for_values_and_exports_have_values(recording_file, tmp_path):
    nirflow.convert(recording_file, store := tmp_path / "t.zarr", stages=["kc"])
    node = zarr.open_group(store)["lif1/v"]
    assert isinstance(node, zarr.Group) and node.attrs["encoded_by"] == ["kmeans", "gzip"]
    assert xarray.open_datatree(store, engine="zarr", consolidated=False)["lif1/v/codes"].dtype == np.uint8
    values = nirflow.open(store)["lif1"]["v"].grid()
    assert len(np.unique(values)) == 6
    for source, target, stages in ((store, "a.h5", []), (recording_file, "b.h5", ["kc"])):
        nirflow.convert(source, tmp_path / target, stages=stages, verify=True)
        assert bits(nir.read_data(tmp_path / target).nodes["lif1"].observables["v"].data) == bits(values)
    nirflow.convert(store, tmp_path / "plain.zarr")
    assert bits(zarr.open_array(tmp_path / "plain.zarr/lif1/v")[...]) == bits(values)
    assert "not a full copy" in cli("verify", store, "--against", recording_file).output
    (store / "lif1/v/codes/c.0.0").unlink()
    assert "lif1/v, samples 0:12: lif1/v/codes/c.0.0 is missing" in cli("verify", store).output


def test_delta_needs_its_very_base_again(s3, tmp_path):
    nirflow.write({"w": NOISE, "n": np.arange(5)}, base := f"{s3}/base.zarr")
    newer = {
        "w": np.where(RANDOM.random(NOISE.size) < 0.01, NOISE + 1e-3, NOISE).astype("f4"),
        "n": np.arange(5) + 1,
        "new": NOISE[:9],
    }
    nirflow.write(newer, source := tmp_path / "newer.zarr")
    typed = base.replace("://", "://key:very-secret@")
    result = nirflow.convert(source, store := tmp_path / "t.zarr", stages=[f"delta:base={typed}"], verify=True).results[
        0
    ]
    assert result.target_bytes < NOISE.nbytes / 20 and not result.full_copy
    assert not any(word in repr(files(store)) + json.dumps(result.to_json()) for word in ("very-secret", "base.zarr"))
    with pytest.raises(nirflow.DataError, match="w is a difference from a base document"):
        nirflow.open(store)["w"].read()
    with pytest.raises(nirflow.DataError, match="was made against the base"):
        nirflow.open(store, base=source)
    nirflow.convert(base, moved := tmp_path / "moved.zarr.zip")
    assert cli("diff", store, source, "--base", moved).output == "identical\n"
    assert (
        cli("verify", store).exit_code == 0 and "give that as base" in cli("verify", store, "--against", source).output
    )
    assert "not a full copy" in cli("verify", store, "--against", source, "--base", moved).output
    nirflow.convert(store, tmp_path / "whole.zarr", base=moved)
    assert nirflow.diff(source, tmp_path / "whole.zarr") == []
    nirflow.convert(
        source, sparse := tmp_path / "sparse.zarr", stages=[f"delta:base={moved}", "stc:fraction=0.02"], verify=True
    )
    assert np.abs(nirflow.open(sparse, base=moved)["w"].read() - newer["w"]).max() < 1e-6


@pytest.mark.parametrize(
    ("spec", "values", "expected"),
    [
        ("cast:dtype=uint8,on=w", [0.4, 254.6], np.array([0, 255], "u1")),
        ("cast:dtype=bool,on=w", [0, 1], np.array([False, True])),
        ("cast:dtype=bfloat16", [1.0, np.inf], np.array([1, np.inf], ml_dtypes.bfloat16)),
        ("scale:factor=0.5,offset=1,on=w", np.array([3], "i2"), np.array([2.5], "f4")),
        ("cast:dtype=uint8,on=w", [1, 256], "256 does not fit in uint8"),
        ("cast:dtype=uint8,on=w", [-1], "-1 does not fit"),
        ("cast:dtype=int64", [2.0**63], "does not fit in int64"),
        ("cast:dtype=int32", [np.nan], "nan does not fit"),
        ("cast:dtype=float16", [1e5], "100000.0 does not fit in float16"),
        ("cast:dtype=bool,on=w", [2], "2 does not fit"),
        ("scale:factor=1e30", np.array([1e30], "f4"), "does not fit in float32"),
    ],
    ids=str,
)
def test_cast_and_scale_refuse_overflow(spec, values, expected, tmp_path):
    if isinstance(expected, str):
        with pytest.raises(nirflow.DataError, match=expected):
            stored([spec], np.array(values), tmp_path)
    else:
        assert bits(stored([spec], np.array(values), tmp_path)[0]) == bits(expected)


def test_a_cast_reports_what_it_rounds_off(tmp_path):
    assert stored(["cast:dtype=float32,on=w"], np.array([2**24 + 1]), tmp_path)[1]["max error"] == 1


class Shift:
    """As OpenFL's are written: global random state, its arguments changed, and its metadata consumed."""

    def __init__(self, spread=1.0):
        self.spread, self.lossy = spread, True

    def forward(self, data, **kwargs):
        data += (shift := np.random.uniform(0, self.spread))
        return gzip.compress(data.astype("f4").tobytes()), {
            "int_list": list(data.shape),
            "int_to_float": {0: np.float32(shift)},
        }

    def backward(self, data, metadata, **kwargs):
        return (
            np.frombuffer(gzip.decompress(data), "f4").reshape(metadata.pop("int_list")) - metadata["int_to_float"][0]
        )


class Boastful(Shift):
    def __init__(self):
        self.spread, self.lossy = 1.0, False


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(stage_registry, "_registered", {})


def test_an_openfl_transformer_plugs_in_unchanged(registry, tmp_path):
    data, metadata = (pipeline := Pipeline(["top-k", Shift()])).forward(NOISE[:100])
    assert bits(pipeline.backward(data, metadata)) == bits(pipeline.backward(data, metadata))
    with pytest.raises(nirflow.DataError, match="readers could not undo Shift; register"):
        stored([Shift()], NOISE, tmp_path)
    nirflow.register("shift", Shift)
    check_stage("shift:spread=2", [NOISE[:100]])
    result, figures = stored([Shift(spread=20)], NOISE, tmp_path)
    assert 0 < figures["max error"] == np.abs(result - NOISE.astype(float)).max() < 1e-5
    reader = f"import nirflow; nirflow.open({str(tmp_path / 't.zarr')!r})['w'].read()"
    assert (
        "encoded by the stage 'shift'; install or register"
        in subprocess.run([sys.executable, "-c", reader], capture_output=True, text=True).stderr
    )


def test_a_rerun_notices_a_transformers_hidden_setting(registry, graph_file, tmp_path):
    class Secretive(Shift):
        def __init__(self, width=1.0):
            super().__init__(width)

    nirflow.register("secretive", Secretive)
    reports = [
        nirflow.convert(graph_file, tmp_path / "t.zarr", stages=[Secretive(width)], overwrite=True)
        for width in (1, 1, 9)
    ]
    assert [report.results[0].outcome for report in reports] == ["converted", "unchanged", "converted"]


def test_a_claim_to_be_lossless_is_checked(registry, tmp_path):
    nirflow.register("boastful", Boastful)
    for attempt in (lambda: restored(Boastful(), NOISE), lambda: stored(["boastful"], NOISE, tmp_path)):
        with pytest.raises(nirflow.DataError, match="boastful says that it is lossless, but"):
            attempt()
    assert 0 < stored([nirflow.stage(Boastful(), lossy=True)], NOISE, tmp_path)[1]["max error"] < 1e-6
    with pytest.raises(AssertionError, match="says that it is lossless"):
        check_stage("boastful")
    with pytest.raises(nirflow.UsageError, match="already a stage named 'gzip'"):
        nirflow.register("gzip", Shift)


def test_the_list_of_stages():
    assert (
        "quantize (lossy encoding): Rounds" in cli("stages").output
        and "  on, fraction=0.1, levels=6\n" in cli("stages").output
    )
    assert {"name": "upgrade", "sort": "edit", "lossy": False}.items() <= json.loads(cli("stages", "--json").output)[
        -1
    ].items()


VALUE_STAGES = [
    "top-k:fraction=0.3",
    "bitround:bits=9",
    "scale:factor=3",
    "cast:dtype=float64",
    "select:samples=::2",
    "to-grid:dt=2ms",
    "flatten",
    "upgrade",
]
CODE_STAGES = ["quantize:max_error=0.05", "kmeans:levels=9", "ternary", "eden:bits=4,seed=7", "kc", "skc", "stc"]


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["graph", "recording", "tensors"]),
    shape=st.sampled_from([(1, 1, 1), (3, 50, 7), (2, 3000, 101), (70, 90, 64), (1, 2, 300_000)]),
    dtype=st.sampled_from(["f2", "f4", ">f8", ml_dtypes.bfloat16]),
    before=st.lists(st.sampled_from(VALUE_STAGES), max_size=2),
    code=st.lists(st.sampled_from(CODE_STAGES), max_size=1),
    after=st.lists(st.sampled_from(LOSSLESS), max_size=2),
)
def test_random_chains_over_random_documents(tmp_path_factory, kind, shape, dtype, before, code, after):
    folder, values = tmp_path_factory.mktemp("chain"), np.random.default_rng(shape).standard_normal(shape).astype(dtype)
    document = {
        "graph": lambda: nir.NIRGraph.from_list(nir.NIRGraph.from_list(nir.Linear(values))),
        "recording": lambda: {"lif": {"v": nirflow.Grid(values, 1e-3)}},
        "tensors": lambda: {"a": [values, np.arange(4)], "b": "text"},
    }[kind]()
    results = [
        nirflow.write(document, folder / name, stages=before + code + stages, **options)
        for name, stages, options in [
            ("a.zarr", after, {"memory": "256MiB", "workers": 1}),
            ("b.zarr.zip", after, {"verify": True}),
            ("c.zarr", [], {}),
        ]
    ]
    assert results[0].stages == results[1].stages
    assert (
        nirflow.diff(folder / "a.zarr", folder / "b.zarr.zip")
        == nirflow.diff(folder / "a.zarr", folder / "c.zarr")
        == []
    )
    nirflow.write(document, folder / "source.zarr")
    assert not results[0].full_copy or nirflow.diff(folder / "a.zarr", folder / "source.zarr") == []


def test_values_that_are_encoded_are_still_validated(tmp_path):
    recording = simulate.recording(2, 30, 4)
    recording.nodes["lif1"].observables["v"].data[1, 2, 3] = np.nan
    (finding,) = nirflow.write(recording, tmp_path / "t.zarr", stages=["quantize:max_error=0.1"]).findings
    assert "nan in sample 1, step 2, neuron 3" in finding.message and finding.count == 1


def test_a_difference_never_replaces_its_base(tmp_path):
    nirflow.write({"w": NOISE[:9]}, base := tmp_path / "base.zarr")
    with pytest.raises(nirflow.TargetError, match="this is the base"):
        nirflow.write({"w": NOISE[9:18]}, base, stages=[f"delta:base={base}"], overwrite=True)


def test_a_base_with_padded_events_is_the_same_in_any_format(tmp_path):
    idx, time = np.array([[0, 1], [1, -1]]), np.array([[0.1, 0.2], [0.1, np.inf]])
    for name, factor in (("base.h5", 1.0), ("newer.h5", 1.5)):
        events = nirflow.PaddedEvents(idx=idx, time=time, value=(idx + 1) * factor, n_neurons=2, t_max=1.0)
        nirflow.write({"lif": {"x": events}}, tmp_path / name)
    nirflow.convert(tmp_path / "newer.h5", tmp_path / "t.zarr", stages=[f"delta:base={tmp_path}/base.h5"], verify=True)
    nirflow.convert(tmp_path / "base.h5", tmp_path / "base.zarr")
    assert nirflow.open(tmp_path / "t.zarr", base=tmp_path / "base.zarr")["lif"]["x"].events().value.tolist() == [
        1.5,
        3,
        3,
    ]
