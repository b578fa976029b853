"""DeePMD-kit's containers, without DeePMD-kit. conformance/test_deepmd.py has what needs it."""

import importlib.util
import itertools
import json
import os
import random
import shutil
import time

import h5py
import numpy as np
import pytest
import tensorstore
import yaml

import nirflow
from nirflow.storage.errors import DataError, NirflowError, TargetError, UsageError
from nirflow.storage.model.document import Document, to_model_value
from support import SOAK, bits, cli, files, hdf5_content

PROGRAMS = ["stablehlo", "stablehlo_atomic_virial", "stablehlo_no_ghost", "stablehlo_atomic_virial_no_ghost"]
without_deepmd = pytest.mark.skipif(bool(importlib.util.find_spec("deepmd")), reason="DeePMD-kit is installed")


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def network(*sizes):
    layers = [
        {"@class": "Layer", "bias": True, "@variables": {"w": weights(n, m), "b": weights(m), "idt": None}}
        for n, m in itertools.pairwise(sizes)
    ]
    return {"@class": "EmbeddingNetwork", "in_dim": sizes[0], "neuron": list(sizes[1:]), "layers": layers}


def small(**more):
    descriptor = {"type": "se_e2_a", "type_one_side": True, "embeddings": network(1, 2, 4)}
    model = {"@class": "Model", "descriptor": descriptor, "fitting": {"nets": network(4, 3)}}
    return {"software": "deepmd-kit", "model": model, "model_def_script": {"type_map": ["O", "N"]}} | more


def traced(distance=0.8):
    programs = {name: np.frombuffer(name.encode(), "V1") for name in PROGRAMS}
    return small(**{"@variables": programs, "constants": {"rcut": 6.0, "min_nbor_dist": distance}})


def checkpoint(**more):
    layers = {"0": {"w": weights(1, 2), "b": weights(2)}, "1": {"w": weights(2, 4), "b": weights(4)}}
    descriptor = {"davg": weights(2), "dstd": weights(2), "embeddings": {"_networks": {"0": {"layers": layers}}}}
    state = {"atomic_model": {"descriptor": descriptor, "fitting_net": {"bias_atom_e": weights(2, 1)}}} | more
    return {"model_def_script": {"descriptor": {"neuron": [2, 4]}}, "state": state}


def written(tree, path, **options):
    nirflow.convert(Document("model", to_model_value(tree)), path, verify=True, **options)
    return path


def save_dp(tree, path, name="variable_{:04}".format):
    """As DeePMD-kit lays it out."""
    with h5py.File(path, "w") as file:
        file.attrs["json"] = json.dumps(
            tree, separators=(",", ":"), default=lambda array: file.create_dataset(name(len(file)), data=array).name
        )
    return path


def save_yaml(tree, path):
    def entry(array):
        return {"@class": "np.ndarray", "@is_variable": True, "dtype": array.dtype.name, "value": array.tolist()}

    path.write_text(yaml.safe_dump(json.loads(json.dumps(tree, default=entry))))
    return path


def exact(value):
    """With every type, order and bit."""
    if isinstance(value, dict):
        return [(repr(key), exact(item)) for key, item in value.items()]
    if isinstance(value, list):
        return "list", list(map(exact, value))
    return bits(value) if hasattr(value, "shape") else repr(value)


def through(source, folder, *names):
    for name in names:
        nirflow.convert(source, source := folder / name, verify=True)
    return source


def orbax_content(folder):
    database = {"driver": "ocdbt", "base": f"file://{folder}/state/"}
    names = [key.decode() for key in tensorstore.KvStore.open(database).result().list().result()]
    specs = {n: {"driver": "zarr", "kvstore": database | {"path": n[:-7]}} for n in names if n.endswith(".zarray")}
    arrays = {name: bits(tensorstore.open(spec).result().read().result()) for name, spec in specs.items()}
    texts = ("state/_METADATA", "state/_sharding", "model_def_script/metadata")
    return arrays, [json.loads((folder / name).read_text()) for name in texts]


@pytest.mark.parametrize("name", ["deeppot_sea.hlo", "fparam_aparam.dp", "deeppot-r.yaml", "deeppot_sea.jax"])
def test_real_files_come_back_from_zarr(samples, tmp_path, name):
    source = samples / "deepmd" / name
    nirflow.convert(source, tmp_path / "stores" / f"{name}.zarr", strict=True)
    nirflow.convert(tmp_path / "stores", tmp_path / "back", to="source")
    judge = {".yaml": lambda path: exact(yaml.load(path.read_text(), yaml.CSafeLoader)), ".jax": orbax_content}
    content = judge.get(source.suffix, hdf5_content)
    assert content(tmp_path / "back" / name) == content(source)


@pytest.mark.parametrize("suffix", [".dp", ".yaml"])
def test_keys_settings_and_arrays_keep_their_types(tmp_path, suffix):
    settings = {"007": "7", "7": "no", 8: [1e-5, 1e22, -0.0, 2**70, None, "", "é\n", "<<", "1e3"], "0": {}, "<<": True}
    numbers = np.array([0.1, -0.0, np.inf, np.nan, 1e-7, 5e-324])
    arrays = {"0-d": np.array(0.5), "empty": np.zeros((0, 3), "i4"), "rows": np.zeros((2, 0)), "none": None}
    arrays |= {kind: numbers.astype(kind) for kind in ("f2", "f4", "f8")} | {"u8": np.array([2**64 - 1], "u8")}
    arrays |= {"compress_data": [np.array([[True, False]]), weights(2, 3, 2)]}
    tree = small(settings=settings, **{"@variables": arrays})
    result = through(written(tree, tmp_path / f"a{suffix}"), tmp_path, "b.zarr", "c.yaml", "d.dp")
    assert exact(nirflow.open(result).tree) == exact(tree)
    assert exact(yaml.safe_load((tmp_path / "c.yaml").read_text())["settings"]) == exact(settings)


def test_an_array_of_many_blocks_keeps_its_order_in_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr("nirflow.storage.formats.deepmd.yaml_write._BLOCK", 24)
    path = written(small(**{"@variables": {"x": weights(2, 3, 4), "y": weights(5, 1)}}), tmp_path / "m.yaml")
    assert yaml.safe_load(path.read_text())["@variables"]["x"]["value"] == weights(2, 3, 4).tolist()


def test_what_else_a_dp_file_holds_is_carried_or_reported(tmp_path):
    source = save_dp(small(), tmp_path / "m.dp", name=lambda number: f"array{9 - number}")
    with h5py.File(source, "a") as file:
        file["notes"], file.attrs["author"] = np.arange(3), "me"
    assert hdf5_content(through(source, tmp_path, "m.zarr", "back.dp")) == hdf5_content(source)
    (result,) = nirflow.convert(source, tmp_path / "m.yaml", verify=True).results
    assert {"/notes", "attribute author of /"} == {found.path for found in result.findings if found.code == "left-out"}


@pytest.mark.parametrize("suffix", [".dp", ".yaml"])
@pytest.mark.parametrize(("distance", "kept"), [(0.8, {"min_nbor_dist": 0.8}), (None, {})])
def test_programs_and_constants_are_dropped_but_not_the_distance(tmp_path, suffix, distance, kept):
    source, target = save_dp(traced(distance), tmp_path / "m.hlo"), tmp_path / f"m{suffix}"
    (result,) = nirflow.convert(source, target, verify=True).results
    assert exact(nirflow.open(target).tree) == exact(small(**{"@variables": {}}, **kept))
    assert [found.path for found in result.findings] == [*(f"@variables/{name}" for name in PROGRAMS), "constants"]
    assert nirflow.convert(source, target).results[0].outcome == "unchanged"


@without_deepmd
@pytest.mark.parametrize("stage", ["quantize:max_error=0.1,on=w", "hessian"])
def test_programs_are_not_reused_for_a_changed_model(tmp_path, stage):
    source = save_dp(traced(), tmp_path / "m.hlo")
    assert hdf5_content(through(source, tmp_path, "same.zarr", "same.hlo")) == hdf5_content(source)
    nirflow.convert(source, tmp_path / "m.zarr", stages=[stage])
    with pytest.raises(UsageError, match=r"nirflow\[deepmd\].*pip install"):
        nirflow.convert(tmp_path / "m.zarr", tmp_path / "stale.hlo")


def test_the_hessian_is_an_option_of_energy_models(tmp_path):
    path = written(small(), tmp_path / "m.dp", stages=["hessian"])
    assert nirflow.open(path)["model_def_script"] == {"type_map": ["O", "N"], "hessian_mode": True}
    with pytest.raises(DataError, match="only an energy model.*dipole"):
        written(small(model_def_script={"fitting_net": {"type": "dipole"}}), tmp_path / "d.dp", stages=["hessian"])


def two_sided():
    tree = small()
    tree["model"]["descriptor"] |= {"type_one_side": False, "compress": {"@variables": {"compress_data": [weights(2)]}}}
    return tree


@pytest.mark.parametrize(
    ("tree", "target", "cause"),
    [
        (two_sided(), "m.hlo", "compressed and has type_one_side false"),
        (small(model={"model_dict": {"0": {}, "water": {}}}), "m.savedmodel", "holds one model.*'0', 'water'"),
        (small(model={"type": "spin_ener"}), "m.jax", "spin model"),
        (small(model_def_script=None), "m.hlo", "no model_def_script"),
        (small(model_def_script={"use_srtab": "table.txt"}), "m.jax", "use_srtab names a file"),
        (small(keys={7: 1, "7": 2}), "m.dp", "7 both as a number and as text"),
        (small(loose=weights(2)), "m.dp", "loose is an array outside @variables"),
        (small(**{"@variables": {"z": np.array([1j])}}), "m.yaml", "cannot hold @variables/z, of dtype complex128"),
        ({"w": weights(2)}, "m.yaml", "no DeePMD-kit model"),
        pytest.param(small(), "m.jax", r"pip install '\.\[deepmd\]'", marks=without_deepmd),
        pytest.param(checkpoint(), "m.dp", r"pip install '\.\[deepmd\]'", marks=without_deepmd),
        pytest.param(small(), "m.savedmodel", r"TensorFlow.*deepmd-kit\[cpu\]", marks=without_deepmd),
    ],
)
def test_what_cannot_work_is_refused_while_planning(tmp_path, tree, target, cause):
    with pytest.raises(NirflowError, match=cause):
        nirflow.convert(Document("model", to_model_value(tree)), tmp_path / target, dry_run=True)
    assert not os.listdir(tmp_path)


def test_a_saved_model_is_not_read(tmp_path):
    (tmp_path / "m.savedmodel/variables").mkdir(parents=True)
    (tmp_path / "m.savedmodel/saved_model.pb").write_bytes(b"\x08\x01")
    result = cli("convert", tmp_path / "m.savedmodel", tmp_path / "m.dp", "--dry-run")
    assert result.exit_code == 1 and "a .savedmodel cannot be read" in result.output


def test_a_search_takes_a_checkpoint_whole_and_skips_other_yaml(tmp_path):
    (folder := tmp_path / "in/deep").mkdir(parents=True)
    written(checkpoint(), folder / "m.jax")
    shutil.copytree(folder / "m.jax", folder / "unnamed")
    save_yaml(small(), folder / "m.yml")
    (folder / "job.yaml").write_text("name: nightly\nsource: .\ntarget: out\nto: yaml\n")
    (folder / "input.yaml").write_text("model:\n  descriptor: {type: se_e2_a}\n  other: !Ref thing\n")
    (folder / "empty.yml").touch()
    (folder / "cut.yaml").write_text((folder / "m.yml").read_text()[:200] + "\n[")
    expected = dict.fromkeys(["m.jax", "m.yml", "unnamed"], "planned") | {"cut.yaml": "failed"}
    expected |= dict.fromkeys(["job.yaml", "input.yaml", "empty.yml"], "skipped")
    for source in (tmp_path / "in", tmp_path / "in/**/*"):
        report = nirflow.convert(source, tmp_path / "out", dry_run=True, check=False)
        assert {os.path.basename(result.source): result.outcome for result in report.results} == expected
    with pytest.raises(DataError, match="no DeePMD-kit model"):
        nirflow.open(folder / "job.yaml")


@pytest.mark.parametrize("service", ["disk", "memory", *["s3"] * SOAK])
def test_a_checkpoint_is_replaced_only_on_request(request, tmp_path, service):
    folders = {"disk": str(tmp_path), "memory": f"memory://{tmp_path.name}"}
    folder = folders.get(service) or request.getfixturevalue("s3")
    other = checkpoint(odd={"007": np.array(1), "7": [np.zeros(3, "f4"), None], "empty": {}, "no": np.zeros((0, 2))})
    target = written(checkpoint(), f"{folder}/m.jax")
    before = files(folder)
    assert nirflow.convert(Document("model", to_model_value(checkpoint())), target).results[0].outcome == "unchanged"
    with pytest.raises(TargetError, match="`overwrite=True`"):
        written(other, target)
    assert files(folder) == before
    assert exact(nirflow.open(written(other, target, overwrite=True)).tree) == exact(other)
    assert {name.partition("/")[0] for name in files(folder)} == {"m.jax"}


def test_a_failed_write_and_a_foreign_folder_are_left_as_they_were(tmp_path):
    written(checkpoint(), tmp_path / "m.jax")
    (tmp_path / "mine.jax").mkdir()
    (tmp_path / "mine.jax/thesis.txt").write_text("years of work")
    source = written(checkpoint(more=weights(3)), tmp_path / "m.zarr")
    (chunk,) = (source / "state/more").glob("c*")
    chunk.write_bytes(bytes(chunk.stat().st_size))
    before = files(tmp_path)
    with pytest.raises(DataError):
        nirflow.convert(source, tmp_path / "m.jax", overwrite=True)
    with pytest.raises(TargetError, match="no .jax folder"):
        nirflow.convert(tmp_path / "m.jax", tmp_path / "mine.jax", overwrite=True)
    assert files(tmp_path) == before


def test_a_change_deep_in_a_checkpoint_is_seen(tmp_path):
    source = written(checkpoint(), tmp_path / "m.jax")
    nirflow.convert(source, tmp_path / "m.zarr")
    (source / "model_def_script/metadata").write_text("{}")
    with pytest.raises(TargetError):
        nirflow.convert(source, tmp_path / "m.zarr")


@pytest.mark.parametrize("key", [".zarray", "0"])
def test_an_array_that_is_gone_from_a_checkpoint_is_not_zeros(tmp_path, key):
    source = written(checkpoint(), tmp_path / "m.jax")
    database = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{source}/state/"}).result()
    del database[f"atomic_model.descriptor.davg/{key}"]
    with pytest.raises(DataError, match="atomic_model.descriptor.davg is missing"):
        nirflow.convert(source, tmp_path / "m.zarr")


def array(fields):
    return f"x: {{'@class': np.ndarray, {fields}}}"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
DEEP_ALIASES = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))
HOSTILE = {
    "tag": ("x: !!python/object/apply:os.mkdir [ran]", "YAML tag '!!python/object/apply:os.mkdir'"),
    "tagged number": ("x: [!own 1.5]", "YAML tag '!own'"),
    "bomb": (BOMB, "values that YAML aliases repeat"),
    "cycle": ("x: &x [*x]", r"alias \*x"),
    "deep": ("x: " + "[" * 100_000, "nesting"),
    "deep aliases": (DEEP_ALIASES, "nesting"),
    "long number": ("x: " + "1:" * 100_000 + "1", "no valid int"),
    "twice": ("x: 1\nx: 2", "comes twice"),
    "two documents": ("---\nx: 1", "several YAML documents"),
    "ragged": (array("dtype: float64, value: [[1.0], [1.0, 2.0]]"), "rows of different lengths"),
    "shape": (array("dtype: float64, shape: [999999, 999999], value: [1.0]"), "declares the shape"),
    "objects": (array("dtype: object, value: [1]"), "dtype 'object'"),
    "fraction": (array("dtype: int32, value: [1.5]"), "1.5, which is no int32"),
    "null": (array("dtype: float32, value: [null]"), "None, which is no float32"),
    "range": (array("dtype: float16, value: [1.0e+9]"), "out of the range of float16"),
}


@pytest.mark.parametrize(("text", "cause"), HOSTILE.values(), ids=HOSTILE)
def test_hostile_yaml_is_refused_quickly(tmp_path, monkeypatch, text, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.yaml").write_text(f"model:\n  '@class': Model\n{text}\n")
    started = time.process_time()
    with pytest.raises(DataError, match=cause):
        nirflow.convert("m.yaml", "m.dp")
    assert time.process_time() - started < 2
    assert os.listdir() == ["m.yaml"]


def test_ordinary_aliases_and_merges_are_followed(tmp_path):
    text = "model:\n  '@class': Model\n  a: &a {x: [1], y: 2}\n  b: {<<: *a, y: 3}\n  c: *a\n"
    (tmp_path / "m.yaml").write_text(text)
    assert nirflow.open(tmp_path / "m.yaml").tree == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model":{"@variables":{"w":"/variable_0099"}}}', "model/@variables/w should be in the dataset"),
        ('{"model":{"@variables":{"w":"/"}}}', "no such array"),
        ('{"model":{},"model":{}}', "comes twice"),
        ('{"model":' + "[" * 100_000, "nesting"),
        ('{"model":{', "not valid JSON"),
        ('{"other":{}}', "no mapping named model"),
    ],
    ids=range(6),
)
def test_a_dp_file_whose_json_is_wrong_is_refused(tmp_path, text, cause):
    with h5py.File(save_dp(small(), tmp_path / "m.dp"), "a") as file:
        file.attrs["json"] = text
    with pytest.raises(DataError, match=cause):
        nirflow.open(tmp_path / "m.dp")


@pytest.mark.parametrize("suffix", [".dp", ".hlo", ".yaml", ".jax"])
def test_mutations_end_in_a_result_or_a_clean_error(tmp_path, suffix):
    make = {".yaml": save_yaml, ".jax": written}.get(suffix, save_dp)
    source = make({".hlo": traced, ".jax": checkpoint}.get(suffix, small)(), tmp_path / f"m{suffix}")
    originals = {source / name: data for name, data in sorted(files(source).items()) if "commit" not in name}
    outcomes = set()
    for seed in range(1000 if SOAK else 25):
        chance = random.Random(seed)
        path = chance.choice(list(originals))
        data = bytearray(originals[path])
        for _ in range(chance.choice([1, 1, 4])):
            at = chance.randrange(len(data))
            data[at] = chance.choice([chance.randrange(256), data[at] ^ 1, *b"0-[:"])
        path.write_bytes(data[: chance.randrange(len(data))] if seed % 8 == 7 else data)
        target = tmp_path / f"{seed}.zarr"
        (result,) = nirflow.convert(source, target, verify=True, check=False).results
        path.write_bytes(originals[path])
        outcomes.add(result.outcome)
        if result.outcome != "converted":
            assert isinstance(result.error, DataError), (seed, result.error)
            assert "\n" not in str(result.error) and "differs" not in str(result.error), seed
            assert not (target / "zarr.json").exists()
    assert outcomes == {"converted", "failed"}


LAYERS = "model/descriptor/embeddings/layers"
STATE = "state/atomic_model/descriptor"
STATE_LAYERS = f"{STATE}/embeddings/_networks/0/layers"


@pytest.mark.parametrize(
    ("path", "value", "code", "blamed"),
    [
        (f"{LAYERS}/1/@variables/w", weights(3, 4), "layer-shape", ""),
        (f"{LAYERS}/0/@variables/w", weights(2), "layer-shape", ""),
        (f"{LAYERS}/1/@variables/b", weights(7), "layer-shape", ""),
        (f"{LAYERS}/1/@variables/b", None, "missing-weight", ""),
        ("model/descriptor/embeddings/neuron", [2, 5], "layer-shape", f"{LAYERS}/1/@variables/w"),
        ("model/fitting/dim_descrpt", 5, "layer-shape", "model/fitting/nets/in_dim"),
        ("model/fitting", None, "missing-weight", ""),
        (f"{STATE_LAYERS}/1/w", weights(3, 4), "layer-shape", ""),
        (f"{STATE_LAYERS}/1/w", None, "missing-weight", ""),
        (f"{STATE_LAYERS}/0/b", None, "missing-weight", ""),
        (f"{STATE_LAYERS}/1", None, "layer-shape", STATE_LAYERS),
        (f"{STATE}/davg", None, "missing-weight", ""),
    ],
)
def test_validation_names_the_weight_that_is_missing_or_does_not_fit(tmp_path, path, value, code, blamed):
    tree, name = (checkpoint(), "m.jax") if path.startswith("state") else (small(), "m.dp")
    *parents, last = path.split("/")
    node = tree
    for key in parents:
        node = node[int(key) if isinstance(node, list) else key]
    node.pop(last) if value is None else node.update({last: value})
    result = cli("validate", written(tree, tmp_path / name), "--json")
    (report,) = json.loads(result.stdout)["results"]
    assert (result.exit_code, [(f["code"], f["path"]) for f in report["findings"]]) == (1, [(code, blamed or path)])


def test_real_models_are_valid(samples):
    result = cli("validate", samples / "deepmd")
    assert result.exit_code == 0 and "16 valid" in result.output and "warning" not in result.output


def test_a_weight_that_is_not_finite_is_an_error(tmp_path):
    with pytest.raises(DataError, match=r"`strict=True`.*\(non-finite\)"):
        written(small(**{"@variables": {"x": np.array([1, np.nan])}}), tmp_path / "m.yaml", strict=True)


def test_a_checkpoint_is_inspected(tmp_path):
    summary = json.loads(cli("inspect", written(checkpoint(), tmp_path / "m.jax"), "--json").stdout)
    assert summary["stored_bytes"] == sum(map(len, files(tmp_path).values()))


def test_a_model_without_its_programs_is_verified_against_its_source(tmp_path):
    target = through(source := save_dp(traced(), tmp_path / "m.hlo"), tmp_path, "m.dp")
    assert cli("verify", target, "--against", source, "--allow-partial").exit_code == 0


def test_a_saved_model_is_known_by_its_receipt(tmp_path, monkeypatch):
    def save(tree, path):
        os.mkdir(path)
        shutil.copy(__file__, f"{path}/saved_model.pb")

    monkeypatch.setattr("nirflow.storage.formats.deepmd.rebuild.require", lambda *_, **__: None)
    monkeypatch.setattr("nirflow.storage.formats.deepmd.saved_model.save_model", save)
    source, target = save_dp(small(), tmp_path / "m.dp"), tmp_path / "m.savedmodel"
    outcomes = [nirflow.convert(source, target, verify=True).results[0].outcome for _ in range(2)]
    assert outcomes == ["converted", "unchanged"]
    with pytest.raises(TargetError):
        nirflow.convert(source, target, stages=["hessian"])
    assert cli("verify", target, "--against", source, "--allow-partial").exit_code == 0
    (target / "saved_model.pb").write_bytes(b"other")
    assert cli("verify", target, "--against", source, "--allow-partial").exit_code == 1
