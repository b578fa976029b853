"""Bittensor's own `Tensor` decodes what we write, and we decode what it writes."""

import base64
import json

import msgpack
import numpy as np
import pydantic
import pytest

import nirflow
from benchmarks.tensors import reference
from nirflow import BittensorTensor
from nirflow.storage.formats.bittensor.envelope import DTYPES

SHAPES = [(), (0,), (0, 3), (1,), (2, 3), (255,), (256,), (65535,), (300, 1001)]


def arrays(dtype):
    random = np.random.default_rng(0)
    return {str(shape): np.asarray(random.normal(0, 40, shape).clip(0, 127)).astype(dtype) for shape in SHAPES}


def bits(array):
    return array.shape, array.dtype, array.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_decodes_our_files_and_we_decode_its(dtype, tmp_path):
    theirs, given = reference(), arrays(dtype)
    nirflow.write(given, tmp_path / "ours.json")
    members = json.loads((tmp_path / "ours.json").read_text())
    for name, array in given.items():
        assert bits(theirs(**members[name]).deserialize()) == bits(array)
        (tmp_path / "theirs.json").write_text(theirs.serialize(array).model_dump_json())
        assert bits(nirflow.open(tmp_path / "theirs.json")["tensor"].read()) == bits(array)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_python_type_gives_the_same_json(dtype):
    theirs = reference()
    for array in [*arrays(dtype).values(), np.arange(6).astype(dtype).reshape(2, 3).T]:
        sent = theirs.serialize(array)
        assert BittensorTensor.of(array).to_json() == sent.model_dump_json()
        assert bits(pydantic.TypeAdapter(BittensorTensor).validate_python(sent).numpy()) == bits(array)


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_decodes_our_scalars(dtype):
    scalar = np.ones((), dtype)[()]
    assert bits(reference().model_validate_json(BittensorTensor.of(scalar).to_json()).deserialize()) == bits(scalar)


def test_what_it_pickles_is_refused(tmp_path):
    encode = reference().serialize.__globals__["msgpack_numpy"].encode
    packed = msgpack.packb(np.array([{}], object), default=lambda array: encode(array, allow_pickle=True))
    member = {"buffer": base64.b64encode(packed).decode(), "dtype": "float32", "shape": [1]}
    (tmp_path / "t.json").write_text(json.dumps(member))
    with pytest.raises(nirflow.DataError, match="pickled"):
        nirflow.open(tmp_path / "t.json")


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_tensors(dtype):
    torch = pytest.importorskip("torch")
    theirs = reference(torch)
    for array in arrays(dtype).values():
        tensor = torch.tensor(array, requires_grad=array.dtype.kind == "f")
        text = BittensorTensor.of(tensor).to_json()
        assert text == theirs.serialize(tensor).model_dump_json() == BittensorTensor.of(array, "torch").to_json()
        for received in (
            theirs.model_validate_json(text).deserialize(),
            BittensorTensor.model_validate_json(text).torch(),
        ):
            assert received.dtype == tensor.dtype and torch.equal(received, tensor)


def test_a_torch_dtype_that_bittensor_lacks_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(nirflow.DataError, match="cannot hold bfloat16"):
        BittensorTensor.of(torch.ones(3, dtype=torch.bfloat16))
