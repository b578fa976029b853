"""The real DeePMD-kit judges what nirflow writes. `make conformance` runs this in an environment that has it."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import pytest
from deepmd.dpmodel.model.base_model import BaseModel
from deepmd.dpmodel.utils.nlist import build_neighbor_list
from deepmd.dpmodel.utils.serialization import load_dp_model, save_dp_model
from deepmd.infer import DeepEval
from deepmd.jax.utils.serialization import serialize_from_file

import nirflow
from nirflow.storage.errors import DataError
from nirflow.storage.formats.deepmd import kit

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each of DeePMD's processes would compile JAX anew

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:(deepmd|flax).*")
soak = pytest.mark.skipif(not os.environ.get("NIRFLOW_SOAK"), reason="takes long; set NIRFLOW_SOAK")
tensorflow = pytest.mark.skipif(not os.environ.get("NIRFLOW_TENSORFLOW"), reason="make conformance-tensorflow")


@pytest.fixture(scope="session")
def models():
    if "NIRFLOW_SAMPLES" not in os.environ:
        pytest.skip("NIRFLOW_SAMPLES does not name a folder of real files")
    return Path(os.environ["NIRFLOW_SAMPLES"], "deepmd")


@pytest.fixture(scope="session")
def judge(models):
    expected = json.loads((models / "expected_energies.json").read_text())

    def check(path, name, forces=False):
        case = expected[name]
        known = case["results"][f"{name}.hlo" if forces else f"{name}.dp"]
        energy, force = evaluated(path, case)[:2]
        assert energy.item() == pytest.approx(known["energy"], rel=1e-12)
        if forces:
            np.testing.assert_allclose(force.ravel(), known["force"], atol=1e-10)

    check.cases = expected
    return check


def evaluated(path, case):
    given = {name: np.array(case[name]) for name in ("fparam", "aparam") if name in case}
    return DeepEval(str(path)).eval(np.array([case["coord"]]), np.array([case["box"]]), case["atype"], **given)


def through(source, folder, *names, **options):
    for name in names:
        (result,) = nirflow.convert(source, folder / name, verify=True, **options).results
        assert not [found for found in result.findings if found.severity == "error"]
        source = folder / name
    return source


def saved(path, data):
    save_dp_model(str(path), data)
    return path


def as_deepmd_restores(checkpoint, folder):
    return saved(folder / "restored.dp", serialize_from_file(str(checkpoint)))


def compressed(models, folder, one_side):
    data = load_dp_model(str(models / "deeppot_sea.dp"))
    if not one_side:
        data["model"]["descriptor"]["type_one_side"] = data["model_def_script"]["descriptor"]["type_one_side"] = False
        embeddings = data["model"]["descriptor"]["embeddings"]
        embeddings.update(ndim=2, networks=[copy.deepcopy(net) for net in embeddings["networks"] * 2])
    model = BaseModel.deserialize(data["model"])
    model.min_nbor_dist = 0.85
    model.enable_compression(5, 0.1, 1.0)
    return saved(folder / "compressed.dp", data | {"model": model.serialize(), "min_nbor_dist": 0.85})


@pytest.mark.parametrize("name", ["deeppot_sea", "deeppot_dpa", "fparam_aparam"])
@pytest.mark.parametrize(("first", "last"), [(".dp", ".yaml"), (".yaml", ".dp")])
def test_energies_survive_zarr_and_the_other_container(models, judge, tmp_path, name, first, last):
    judge(through(models / (name + first), tmp_path, "m.zarr", "m" + last), name)


@pytest.mark.parametrize("name", ["deeppot-r.yaml", "deeppot_dpa_spin.yaml", "deeppot_dpa_spin.dp", "multitask.dp"])
def test_deepmd_loads_from_our_files_what_it_loads_from_its_own(models, tmp_path, name):
    for target in ("m.dp", "m.yaml"):
        ours = load_dp_model(str(through(models / name, tmp_path, target)))
        np.testing.assert_equal(ours, load_dp_model(str(models / name)))


@pytest.mark.parametrize("target", ["m.dp", "m.yaml"])
def test_a_traced_model_keeps_its_energy_without_its_programs(models, judge, tmp_path, target):
    judge(through(models / "deeppot_sea.hlo", tmp_path, target), "deeppot_sea")


def test_programs_run_after_zarr(models, judge, tmp_path):
    judge(through(models / "deeppot_sea.hlo", tmp_path, "m.zarr", "m.hlo"), "deeppot_sea", forces=True)


def test_orbax_restores_a_checkpoint_that_we_wrote(models, judge, tmp_path):
    checkpoint = through(models / "deeppot_dpa.jax", tmp_path, "m.zarr", "m.jax")
    judge(as_deepmd_restores(checkpoint, tmp_path), "deeppot_dpa")


def test_tasks_survive_a_checkpoint_and_the_one_named_0_stays_text(models, judge, tmp_path):
    source = saved(tmp_path / "in.dp", load_dp_model(str(models / "multitask.dp")) | {"min_nbor_dist": 0.75})
    data = load_dp_model(str(through(source, tmp_path, "m.jax", "m.yaml")))
    assert (list(data["model"]["model_dict"]), data["min_nbor_dist"]) == (["0", "water"], 0.75)
    assert data["model_def_script"] == load_dp_model(str(source))["model_def_script"]
    judge(saved(tmp_path / "task.dp", {"model": data["model"]["model_dict"]["0"]}), "deeppot_sea")


def test_tracing_gives_the_forces_and_keeps_the_distance(models, judge, tmp_path):
    judge(traced := through(models / "fparam_aparam.dp", tmp_path, "m.hlo"), "fparam_aparam", forces=True)
    source, result = load_dp_model(str(models / "fparam_aparam.dp")), load_dp_model(str(traced))
    assert result["constants"]["min_nbor_dist"] == source["@variables"]["min_nbor_dist"]
    np.testing.assert_equal(result["model"], source["model"])


def test_a_checkpoint_with_a_weight_missing_is_an_error(models, tmp_path):
    document = nirflow.open(models / "deeppot_sea.jax")
    del document["state"]["atomic_model"]["fitting_net"]["nets"]["_networks"]["1"]["layers"]["0"]["w"]
    nirflow.write(document, tmp_path / "m.jax")
    assert serialize_from_file(str(tmp_path / "m.jax"))["model"]
    with pytest.raises(DataError, match="_networks/1/layers/0/w is missing"):
        nirflow.convert(tmp_path / "m.jax", tmp_path / "m.dp")
    assert not (tmp_path / "m.dp").exists()


def test_a_setting_that_a_checkpoint_would_lose_is_refused(models, tmp_path):
    data = load_dp_model(str(models / "deeppot_sea.dp"))
    data["model"]["descriptor"]["rcut_smth"] = 1.5
    with pytest.raises(DataError, match="rcut_smth goes from 1.5 to 0.5"):
        nirflow.convert(saved(tmp_path / "m.dp", data), tmp_path / "m.jax")
    assert os.listdir(tmp_path) == ["m.dp"]


@soak
def test_programs_that_are_not_the_source_are_noticed(models, tmp_path):
    data = load_dp_model(str(models / "deeppot_sea.dp"))
    data["model"]["fitting"]["nets"]["networks"][1]["layers"][1]["@variables"]["w"][0, 0] += 0.01
    with pytest.raises(kit.Refusal, match="is not the source"):
        kit.compare_outputs(str(saved(tmp_path / "m.dp", data)), str(models / "deeppot_sea.hlo"), 1e-8)


def test_tables_survive_and_two_sides_are_not_traced(models, judge, tmp_path):
    source = compressed(models, tmp_path, one_side=False)
    result = through(source, tmp_path, "m.yaml", "m.zarr", "m.dp")
    np.testing.assert_equal(load_dp_model(str(result)), load_dp_model(str(source)))
    assert load_dp_model(str(result))["model"]["descriptor"]["compress"]["@variables"]["compress_data"][0].size
    with pytest.raises(DataError, match="type_one_side false"):
        nirflow.convert(source, tmp_path / "m.hlo", dry_run=True)


@soak
@pytest.mark.parametrize("name", ["deeppot_sea", "deeppot_dpa", "fparam_aparam"])
def test_a_model_goes_through_every_container(models, judge, tmp_path, name):
    checkpoint = through(models / f"{name}.yaml", tmp_path, "m.jax")
    judge(as_deepmd_restores(checkpoint, tmp_path), name)
    judge(traced := through(checkpoint, tmp_path, "m.hlo"), name, forces=True)
    judge(through(traced, tmp_path, "again.jax", "m.dp"), name)


@soak
@pytest.mark.parametrize(("one_side", "last"), [(True, "m.hlo"), (False, "m.dp")])
def test_a_compressed_model_survives_a_checkpoint(models, judge, tmp_path, one_side, last):
    source, case = compressed(models, tmp_path, one_side), judge.cases["deeppot_sea"]
    result = through(source, tmp_path, "a.jax", "m.zarr", "b.jax", last)
    before, after = load_dp_model(str(source)), load_dp_model(str(result))
    np.testing.assert_equal(after["model"]["descriptor"]["compress"], before["model"]["descriptor"]["compress"])
    assert after["min_nbor_dist"] == 0.85
    assert evaluated(result, case)[0].item() == pytest.approx(evaluated(source, case)[0].item(), rel=1e-12)


@soak
def test_a_rerun_finds_what_was_rebuilt_unchanged(models, tmp_path):
    for source, target in [("fparam_aparam.dp", "m.hlo"), ("deeppot_sea.dp", "m.jax"), ("deeppot_sea.jax", "m.dp")]:
        outcomes = [nirflow.convert(models / source, tmp_path / target).results[0].outcome for _ in range(2)]
        assert outcomes == ["converted", "unchanged"]


@soak
def test_weights_that_were_changed_in_a_store_are_traced_anew(models, judge, tmp_path):
    store = through(models / "deeppot_sea.hlo", tmp_path, "m.zarr", stages=["quantize:max_error=0.01,on=w"])
    energies = [evaluated(through(store, tmp_path, name), judge.cases["deeppot_sea"])[0] for name in ("m.hlo", "m.dp")]
    assert energies[0].item() == pytest.approx(energies[1].item(), rel=1e-12)
    assert abs(energies[0].item() - judge.cases["deeppot_sea"]["results"]["deeppot_sea.dp"]["energy"]) > 1e-4


@soak
def test_a_script_that_cannot_hold_the_model_is_refused(models, tmp_path):
    with pytest.raises(DataError, match="does not describe this model.*default_fparam"):
        nirflow.convert(models / "fparam_aparam_default.yaml", tmp_path / "m.jax")


def slope_of_the_forces(models, case):
    """The Hessian's first row."""
    moved = [case | {"coord": [case["coord"][0] + step, *case["coord"][1:]]} for step in (-1e-4, 1e-4)]
    low, high = (evaluated(models / "deeppot_sea.hlo", one)[1].ravel() for one in moved)
    return (low - high) / 2e-4


@soak
def test_the_hessian_is_the_slope_of_the_forces(models, judge, tmp_path):
    result, case = (
        through(models / "deeppot_sea.hlo", tmp_path, "m.hlo", stages=["hessian"]),
        judge.cases["deeppot_sea"],
    )
    np.testing.assert_allclose(evaluated(result, case)[-1].ravel()[:18], slope_of_the_forces(models, case), atol=1e-6)


@tensorflow
def test_a_savedmodel_has_the_hessian_in_its_lower_interface(models, judge, tmp_path):
    """DeePMD's evaluator does not ask a .savedmodel for it."""
    import tensorflow as tf

    result = through(models / "deeppot_sea.dp", tmp_path, "m.savedmodel", stages=["hessian"])
    case = judge.cases["deeppot_sea"] | {"box": (100 * np.eye(3)).ravel()}
    positions, types = np.reshape(case["coord"], (1, 6, 3)), np.array([case["atype"]], "i4")
    neighbours = build_neighbor_list(positions, types, 6, 6.0, [46, 92], distinguish_types=False)
    given = (positions, types, neighbours, np.arange(6)[None], np.zeros((1, 0)), np.zeros((1, 6, 0)))
    hessian = tf.saved_model.load(str(result)).call_lower(*map(tf.constant, given))["energy_derv_r_derv_r"]
    np.testing.assert_allclose(np.ravel(hessian)[:18], slope_of_the_forces(models, case), atol=1e-6)


@tensorflow
@pytest.mark.parametrize("source", ["deeppot_sea.hlo", "deeppot_dpa.jax", "fparam_aparam.yaml"])
def test_a_savedmodel_gives_the_energy_and_the_forces(models, judge, tmp_path, source):
    result = through(models / source, tmp_path, "m.savedmodel")
    judge(result, source.partition(".")[0], forces=True)
    assert nirflow.convert(models / source, result).results[0].outcome == "unchanged"
    with pytest.raises(DataError, match="cannot be read"):
        nirflow.convert(result, tmp_path / "m.dp")
