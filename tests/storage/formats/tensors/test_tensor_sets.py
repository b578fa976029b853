"""safetensors, Bittensor's JSON and Python type, and any document's arrays as a tensor set."""

import base64
import filecmp
import json
import os
import pickle
import random
import time
from pathlib import Path

import ml_dtypes
import msgpack
import nir
import numpy as np
import pydantic
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import nirflow
from benchmarks.race import peak_memory
from nirflow import BittensorTensor
from nirflow.storage.errors import UnknownFormatError
from nirflow.storage.formats.bittensor.envelope import DTYPES
from nirflow.testing import check_format
from support import NIRFLOW, SOAK, bits, cli

SUFFIXES = ["safetensors", "json", "pbuf"]
NOISE = np.random.default_rng(0).standard_normal((1200, 701), "f4")


def loaded(path):
    return {name: bits(array) for name, array in nirflow.open(path).items()}


def through_a_store(path):
    nirflow.convert(path, store := path.with_name(f"{path.name}.zarr"), verify=True)
    result = nirflow.convert(store, back := path.with_name(f"back-{path.name}"), verify=True).results[0]
    assert result.full_copy
    return back.read_bytes()


def safetensors_file(header, data=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, offsets, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def member(data=bytes(8), inner=(2,), outer=(2,), dtype="float32", type="<f4", kind=b""):
    packed = msgpack.packb({b"nd": True, b"type": type, b"kind": kind, b"shape": inner, b"data": data})
    return {"buffer": base64.b64encode(packed).decode(), "dtype": dtype, "shape": list(outer)}


@pytest.mark.parametrize("name", ["safetensors", "bittensor", "openfl"])
def test_the_formats_keep_the_contract(name):
    check_format(name, [{"w": NOISE, "é/0:1": np.arange(5), "none": np.zeros((0, 3), "f4"), "one": np.array(2, "f2")}])


def test_safetensors_agrees_with_the_library_both_ways(tmp_path):
    names = [*DTYPES, "uint16", "uint32", "uint64", "complex64"]
    arrays = {name: (NOISE[:3, :5] * 9).astype(name) for name in names} | {
        "0-d": np.array(1.5),
        "empty": np.zeros((2, 0)),
    }
    safetensors.numpy.save_file(arrays, theirs := tmp_path / "theirs.safetensors", {"format": "pt", "é": "ü"})
    assert loaded(theirs) == {name: bits(array) for name, array in arrays.items()}
    assert through_a_store(theirs) == theirs.read_bytes()
    nirflow.convert(theirs, ours := tmp_path / "ours.safetensors", stages=["cast:dtype=float16,on=int8"])
    with safetensors.safe_open(ours, "numpy") as file:
        assert file.metadata() == {"format": "pt", "é": "ü"}
        expected = arrays | {"int8": arrays["int8"].astype("f2")}
        assert all(bits(file.get_tensor(name)) == bits(array) for name, array in expected.items())


@pytest.mark.parametrize(
    ("dtype", "code"), [("bfloat16", "BF16"), ("float8_e4m3fn", "F8_E4M3"), ("float8_e5m2", "F8_E5M2")]
)
def test_every_bit_pattern_of_a_narrow_float_survives(dtype, code, tmp_path):
    values = np.arange(2**16, dtype="u2").view(getattr(ml_dtypes, dtype))
    nirflow.write({"w": values}, path := tmp_path / "t.safetensors")
    ((_, seen),) = safetensors.deserialize(path.read_bytes())
    assert (seen["dtype"], bytes(seen["data"])) == (code, values.tobytes())
    assert nirflow.open(path)["w"].dtype == values.dtype and through_a_store(path) == path.read_bytes()
    nirflow.convert(path, tmp_path / "t.npz", verify=True)
    assert np.load(tmp_path / "t.npz")["w"].tobytes() == values.tobytes()
    nirflow.convert(tmp_path / "t.npz", tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == path.read_bytes()


def test_an_unusual_header_comes_back_but_is_no_difference(tmp_path):
    header = {"b": entry([1], [4, 8]), "none": entry([0], [4, 4]), "a": entry([], [0, 4])}
    (path := tmp_path / "t.safetensors").write_bytes(safetensors_file(header, np.float32([1, 2]).tobytes()))
    assert through_a_store(path) == path.read_bytes()
    nirflow.write({"b": np.float32([2]), "none": np.float32([]), "a": np.float32(1)}, tmp_path / "plain.safetensors")
    assert not nirflow.diff(path, tmp_path / "plain.safetensors")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (safetensors_file({"w": entry([10**12], [0, 8])}, bytes(8)), "takes 4,000,000,000,000 bytes, but it has 8"),
        (safetensors_file({"w": entry([10**12], [0, 4 * 10**12])}, bytes(8)), "truncated"),
        (safetensors_file({"w": entry([0, 2**62, 2**62], [0, 0])}), "larger than any file"),
        (safetensors_file({"w": entry([-2, -1], [0, 8])}, bytes(8)), "whole numbers"),
        (safetensors_file({"a": entry([2], [0, 8]), "b": entry([2], [4, 12])}, bytes(12)), "b starts at byte 4"),
        (safetensors_file({"w": entry([2], [0, 8])}, bytes(9)), "1 bytes after its last tensor"),
        (safetensors_file({"w": entry([1], [0, 8], "O")}, bytes(8)), "the known ones are BOOL"),
        (safetensors_file({"__metadata__": {"epoch": 3}}), "maps text to text"),
        (safetensors_file('{"w":1,"w":2}'), "occurs twice"),
        (safetensors_file('{"w":' + "[" * 100_000), "not valid JSON"),
        (member(pickle.dumps([print]), type=[["", "|O"]], kind=b"O"), "pickled"),
        (member(inner=[10**12], outer=[10**12]), "takes 4,000,000,000,000 bytes, but it has 8"),
        (member(outer=[3]), r"the shape \(3,\), but its buffer holds \(2,\)"),
        (member(outer=[0]), r"the shape \(0,\), but its buffer holds \(2,\)"),
        (member(dtype="int32"), "declared as int32, but its buffer holds '<f4'"),
        (member(dtype="complex64", type="<c8"), "expected one of float16"),
        (member(bytes(12), [3], [3]) | {"buffer": member(bytes(12), [3], [3])["buffer"][:-4]}, "takes 12 bytes"),
        (member() | {"buffer": "not base64!!"}, "not base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_lies_is_refused_on_opening(content, cause, tmp_path):
    (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    started = time.process_time()
    with pytest.raises(nirflow.DataError, match=cause):
        nirflow.open(tmp_path / "t")
    assert time.process_time() - started < 2
    if isinstance(content, dict):
        with pytest.raises(pydantic.ValidationError, match=cause):
            BittensorTensor(**content)


@pytest.mark.parametrize(
    ("suffix", "stage"),
    [
        *((suffix, "bytes") for suffix in SUFFIXES),
        *(("pbuf", name) for name in ("kc", "stc", "eden:bits=3", "random-shift")),
    ],
)
def test_mutations_end_in_a_result_or_a_clean_error(suffix, stage, tmp_path):
    path, chance, refused = tmp_path / f"t.{suffix}", random.Random(0), 0
    nirflow.write({"a": NOISE[:4, :27], "b": NOISE[0, :3]}, path, stages=[stage])
    original, count = path.read_bytes(), 5000 if SOAK else 150
    for _ in range(count):
        data = bytearray(original)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data)) if chance.random() < 0.5 else chance.randrange(min(len(data), 100))
            data[at : at + chance.choice([0, 1, 1, 1, 4])] = chance.choice(
                [chance.randbytes(1), b"\xff" * 4, b"9", b"0"]
            )
        path.write_bytes(data)
        try:
            for array in nirflow.open(path).arrays():
                array.read()
        except nirflow.DataError as error:
            assert "\n" not in error.cause
            refused += 1
    assert 0 < refused < count


def test_bittensor_samples(samples, tmp_path):
    paths = sorted((samples / "bittensor").glob("*.json"))
    assert paths
    nirflow.convert(paths, tmp_path / "stores")
    nirflow.convert(tmp_path / "stores", tmp_path / "back", to="source")
    for path in paths:
        expected = bits(np.load(path.with_suffix(".npy")))
        assert loaded(path) == {"tensor": expected}
        assert bits(BittensorTensor.model_validate_json(path.read_text()).numpy()) == expected
        assert (tmp_path / "back" / path.name).read_bytes() == path.read_bytes().strip()


@settings(max_examples=60)
@given(
    hnp.arrays(st.sampled_from(DTYPES), hnp.array_shapes(min_dims=0, min_side=0, max_side=9)),
    st.sampled_from(["numpy", "torch"]),
)
def test_the_python_type_keeps_every_bit(array, spelling):
    tensor = BittensorTensor.of(array.T, spelling)
    assert tensor.to_json() == tensor.model_dump_json() and tensor.dtype.startswith("torch.") == (spelling == "torch")
    assert bits(BittensorTensor.model_validate_json(tensor.to_json()).spelled("numpy").numpy()) == bits(array.T)


def test_the_python_type_as_a_field():
    class Request(pydantic.BaseModel):
        x: BittensorTensor

    assert Request.model_validate_json(Request(x=[[1, 2], [3, 4]]).model_dump_json()).x.tolist() == [[1, 2], [3, 4]]
    assert bits(Request(x=NOISE.astype(">f4")).x) == bits(NOISE)
    assert Request(x=member() | {"shape": "[2]"}).x.shape == [2]
    large = BittensorTensor.of(NOISE).model_dump()
    spoilt = large | {"buffer": large["buffer"][:9000] + '"' + large["buffer"][9001:]}
    for wrong, cause in [
        ([[1], [2, 3]], "differ in length"),
        (np.array([None]), "cannot hold object"),
        (spoilt, "base64"),
    ]:
        with pytest.raises(pydantic.ValidationError, match=cause):
            Request(x=wrong)


def test_a_mapping_in_any_style_of_json(tmp_path):
    arrays = {"buffer": NOISE[:90], 'a"buffer': NOISE[0], **{f"t{i}": NOISE[i, :i] for i in range(200)}}
    members = {name: dict(reversed(BittensorTensor.of(x, "torch").model_dump().items())) for name, x in arrays.items()}
    text = json.dumps(members | {"step": 3}, indent=1)
    for number, variant in enumerate([text, text.replace("/", "\\/")]):
        (path := tmp_path / f"{number}.json").write_text(variant)
        assert loaded(path) == {name: bits(array) for name, array in arrays.items()}
    assert nirflow.open(path).left_out == ["step"]
    nirflow.convert(path, tmp_path / "back.json")
    assert json.loads((tmp_path / "back.json").read_text()) == members


def test_a_mapping_of_one_stays_a_mapping(tmp_path):
    (path := tmp_path / "t.json").write_text(json.dumps({"tensor": member()}))
    assert json.loads(through_a_store(path)) == {"tensor": member()}


@pytest.mark.parametrize("text", ["{}", "[1]", '{"buffer": "large"}', json.dumps({"id": 1, "x": member()})])
def test_other_json_is_refused_by_name_and_skipped_in_a_folder(text, tmp_path):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(UnknownFormatError):
        nirflow.open(tmp_path / "t.json")
    (tmp_path / "u.json").write_text(json.dumps(member()))
    assert [result.outcome for result in nirflow.convert(tmp_path, tmp_path / "out").results] == [
        "skipped",
        "converted",
    ]


@pytest.mark.parametrize("suffix", [*SUFFIXES, "npz"])
def test_the_arrays_of_a_graph_or_a_model_are_a_tensor_set(suffix, tmp_path):
    weight, target = NOISE[:3, :4], tmp_path / f"t.{suffix}"
    nir.write(source := tmp_path / "net.nir", nir.NIRGraph.from_list(nir.Linear(weight)))
    (result,) = nirflow.convert(source, target, verify=True).results
    assert loaded(target)["nodes/linear/weight"] == bits(weight)
    assert not result.full_copy and "all of the graph but its arrays of numbers" in [
        found.path for found in result.findings
    ]
    assert nirflow.convert(source, target).results[0].outcome == "unchanged"
    nirflow.write(
        nirflow.Document("model", {"rcut": 6.0, "code": np.zeros(3, "V1"), "layers": [{"w": weight, "b": None}]}),
        target,
        overwrite=True,
    )
    assert loaded(target) == {"layers/0/w": bits(weight)}


def test_what_a_tensor_set_cannot_hold_is_reported_or_refused(tmp_path):
    result = nirflow.write({"a": {"b": np.arange(3, dtype=">i2")}, "c": [1.5], "d": "text"}, tmp_path / "t.safetensors")
    assert loaded(tmp_path / "t.safetensors") == {"a/b": bits(np.arange(3, dtype="<i2")), "c": bits([1.5])}
    assert {"d", "the byte order of a/b"} < {found.path for found in result.findings}
    for arrays, name, cause in [
        ({"a": {"b": NOISE}, "a/b": NOISE}, "u.safetensors", "both be named 'a/b'"),
        ({"__metadata__": NOISE}, "u.safetensors", "named __metadata__"),
        ({"z": np.zeros(2, "c16")}, "u.safetensors", "cannot hold z, which is complex128"),
        ({"h": NOISE.astype(ml_dtypes.bfloat16)}, "u.json", "cast:dtype=float32,on=h"),
        ({}, "u.json", "no array"),
    ]:
        with pytest.raises(nirflow.DataError, match=cause):
            nirflow.write(arrays, tmp_path / name, dry_run=True)


def test_a_senseless_conversion_lists_the_targets_that_make_sense(recording_file, tmp_path):
    for suffix in SUFFIXES:
        result = cli("convert", recording_file, tmp_path / f"t.{suffix}")
        able = " ".join(result.output.split()).partition("these can: ")[2]
        assert result.exit_code == 1 and "h5" in able and "safetensors" not in able
    nirflow.write({"w": NOISE[0]}, tmp_path / "t.json")
    with pytest.raises(nirflow.DataError, match="nir cannot hold a document of kind tensors; these can: .*safetensors"):
        nirflow.convert(tmp_path / "t.json", tmp_path / "t.nir")


def test_from_and_to_an_object_store(s3):
    nirflow.write({"w": NOISE}, f"{s3}/t.safetensors")
    nirflow.convert(f"{s3}/t.safetensors", f"{s3}/t.json")
    nirflow.convert(f"{s3}/t.json", f"{s3}/t.pbuf")
    assert loaded(f"{s3}/t.pbuf") == {"w": bits(NOISE)}


@pytest.mark.skipif(not SOAK or "NIRFLOW_GPT2" not in os.environ, reason="NIRFLOW_GPT2 names GPT-2's model.safetensors")
def test_gpt2_goes_to_zarr_and_back_bit_for_bit_in_256_mib(tmp_path):
    source, store, back = Path(os.environ["NIRFLOW_GPT2"]), tmp_path / "gpt2.zarr", tmp_path / "back.safetensors"
    assert source.stat().st_size > 2 * 256 * 2**20
    for pair in [(source, store), (store, back)]:
        assert peak_memory(NIRFLOW, "convert", *pair, "--verify", "--memory", "256MiB") < 256 * 2**20
    assert filecmp.cmp(source, back, shallow=False)
