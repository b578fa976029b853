"""OpenFL's files. In conformance/, OpenFL itself judges them."""

import gzip
import pickle
import shutil
import struct
import time

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import nirflow
from nirflow.storage.arrays.base import InMemory
from nirflow.storage.formats.openfl import decode, eden_layout, encode, protos
from support import bits

NOISE = np.random.default_rng(0).standard_normal((601, 500), "f4")
LAYOUTS = {"kc": "kc", "skc": "skc or stc", "stc": "skc or stc", "eden": "eden", "random-shift": "random-shift"}


def field(number, body):
    return protos.field_prefix(number, len(body)) + body


def tensor(data, *metadata, name="w", **header):
    entries = b"".join(field(6, protos.serialise("MetadataProto", **entry)) for entry in metadata)
    return field(1, protos.serialise("NamedTensor", name=name, **header) + entries + field(7, data))


def keys(*numbers):
    return gzip.compress(np.float32(numbers).tobytes())


def notes(path, name="w"):
    return nirflow.open(path).extras["openfl"][name]


def test_samples_decode_and_come_back_from_a_store_byte_for_byte(samples, tmp_path):
    paths = sorted((samples / "openfl").glob("*.pbuf"))
    assert paths
    nirflow.convert(paths, tmp_path / "stores", verify=True)
    nirflow.convert(tmp_path / "stores", tmp_path / "back", to="source", verify=True)
    for path in paths:
        document, expected = (
            nirflow.open(shutil.copyfile(path, tmp_path / "nameless")),
            np.load(path.with_suffix(".expected.npz")),
        )
        assert list(document) == list(expected)
        for name, values in expected.items():
            assert document[name].shape == values.shape
            np.testing.assert_allclose(document[name].read(), values, rtol=0, atol=4e-7 * np.abs(values).max())
        assert (tmp_path / "back" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("stage", LAYOUTS)
def test_a_stage_becomes_the_pipeline(stage, tmp_path):
    path, values = tmp_path / "t.pbuf", NOISE[:40] if stage == "random-shift" else NOISE
    arrays = {"w": values, "hundred": NOISE[0, :100], "steps": np.array(7), "none": np.zeros((0, 2), "f4")}
    nirflow.write(arrays, path, stages=[stage])
    nirflow.write(arrays, tmp_path / "own.zarr", stages=[stage])
    document, own = pickle.loads(pickle.dumps(nirflow.open(path))), nirflow.open(tmp_path / "own.zarr")["w"].read()
    assert notes(path)["pipeline"] == notes(path, "hundred")["pipeline"] == LAYOUTS[stage]
    assert bits(document["steps"]) == bits(np.array(7, "f4")) and document["none"].shape == (0, 2)
    read = document["w"].read()
    if stage == "eden":  # rounded once, under another rotation
        assert np.linalg.norm(read - values) == pytest.approx(np.linalg.norm(own - values), rel=0.1)
    else:
        assert bits(read) == bits(own)
    assert bits(document["w"][17:590, 3:9]) == bits(read[17:590, 3:9])
    assert stage == "random-shift" or path.stat().st_size < values.nbytes / 3.9
    assert nirflow.write(arrays, path, stages=[stage], verify=True).outcome == "unchanged"
    nirflow.convert(path, tmp_path / "t.zarr")
    nirflow.convert(tmp_path / "t.zarr", tmp_path / "back.pbuf")
    assert (tmp_path / "back.pbuf").read_bytes() == path.read_bytes()


@settings(max_examples=60)
@given(
    hnp.arrays("f4", hnp.array_shapes(min_dims=0, min_side=0)), st.sampled_from(["random-shift", "kc", "skc or stc"])
)
def test_the_layouts_of_shifts_and_levels_lose_nothing(values, layout):
    values = np.where(np.isnan(values), np.float32("nan"), values)
    packed = encode.pack("w", InMemory(values), encode.OpenFLPipeline(layout))
    found, array = decode.unpack("w", packed)
    assert found == layout and bits(array) == bits(values)


def test_no_key_is_also_a_level_and_shifts_do_shift(tmp_path):
    nirflow.write({"w": np.float32([1, 2, 3, 0])}, tmp_path / "t.pbuf", stages=["kc"])
    assert np.frombuffer(gzip.decompress(notes(tmp_path / "t.pbuf")["data"].read()), "f4").tolist() == [5, 6, 7, 4]
    nirflow.write({"w": NOISE[0]}, tmp_path / "u.pbuf", stages=["random-shift"])
    assert (notes(tmp_path / "u.pbuf")["data"].read().view("f4") != NOISE[0]).all()


def test_eden_of_a_size_that_is_no_float32():
    values = np.resize(NOISE, 2**24 + 1)
    packed = encode.pack("w", InMemory(values), encode.OpenFLPipeline("eden", bits=2))
    array = decode.unpack("w", packed)[1]
    assert array[-1] == pytest.approx(values[-1]) and array.lengths[-1] == 1


def test_edens_signs_are_openfls():
    first, second = (np.packbits(signs > 0).tobytes().hex() for signs in eden_layout._signs(12345, 64))
    assert (first, second) == ("aee3cff3df93a34a", "406c1f12e42fa59f")


def test_rounds_and_tags_survive_stores_and_stages(tmp_path):
    header = {"round_number": 41, "lossless": False, "report": True, "tags": ["trained", "délta"]}
    levels = {"int_list": [3], "int_to_float": {0: 1.0, 1: 2.0, 2: 3.0}}
    (path := tmp_path / "t.pbuf").write_bytes(tensor(keys(0, 1, 2), levels, {}, **header))
    nirflow.convert(path, store := tmp_path / "t.zarr")
    for stage, pipeline, values in [
        ("scale:factor=2", None, [2, 4, 6]),
        ("stc", "skc or stc", [0, 0, 3]),
        ("bytes", None, [1, 2, 3]),
    ]:
        nirflow.convert(store, out := tmp_path / "out.pbuf", stages=[stage], overwrite=True, verify=True)
        assert nirflow.open(out)["w"].read().tolist() == values and notes(out).get("pipeline") == pipeline
        assert notes(out).items() >= (header | {"lossless": pipeline is None}).items()
    (document := nirflow.open(store)).tree["new"] = np.ones(2, "f4")
    nirflow.write(document, tmp_path / "more.pbuf")
    assert notes(tmp_path / "more.pbuf", "new")["round_number"] == 41
    (result,) = nirflow.convert(path, tmp_path / "t.npz").results
    assert list(np.load(tmp_path / "t.npz")) == ["w"]
    assert [found.path for found in result.findings] == ["the source's openfl metadata"]


@pytest.mark.parametrize(
    "values", [np.int64([2**24 + 1]), np.int64([2**63 - 1]), np.uint32([2**32 - 1]), np.float64([0.1])]
)
def test_what_float32_would_change_needs_a_cast(values, tmp_path):
    with pytest.raises(nirflow.DataError, match=f"would change {values[0]} of n .*cast:dtype=float32"):
        nirflow.write({"n": values}, tmp_path / "t.pbuf")
    assert not list(tmp_path.iterdir())
    assert not nirflow.write({"n": values}, tmp_path / "t.pbuf", stages=["cast:dtype=float32"]).full_copy
    assert bits(nirflow.open(tmp_path / "t.pbuf")["n"]) == bits(values.astype("f4"))


@pytest.mark.parametrize(
    ("arrays", "stages", "cause"),
    [
        ({"a": NOISE[0], "b": NOISE[1]}, ["kc:on=a", "eden:on=b"], "ask for several: eden of 8 bits, kc"),
        ({"a": NOISE[0], "b": NOISE[1]}, ["eden:on=a"], "leaves b alone"),
        ({"a": NOISE[0], "b": NOISE[:20]}, ["kc:on=a"], "leaves b alone"),
        ({"a": np.float64([1e300, 1])}, ["kc"], "does not fit"),
        ({"a": np.complex64([1])}, [], "a is complex64"),
        ({"": NOISE[0]}, [], "no name"),
    ],
)
def test_what_openfl_could_not_decode_is_refused(arrays, stages, cause, tmp_path):
    with pytest.raises(nirflow.DataError, match=cause):
        nirflow.write(arrays, tmp_path / "t.pbuf", stages=stages, dry_run=True)


BOMB = gzip.compress(bytes(2**24), 1)[:-4] + struct.pack("<I", 8)
ONE = {"int_to_float": {0: 1.0}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tensor(bytes(8), {"int_list": [10**6, 10**6]}), "takes 4,000,000,000,000 bytes, but it has 8"),
        (tensor(bytes(8), {"int_list": [-1]}), "whole numbers"),
        (tensor(keys(0, 0), {"int_list": [3]} | ONE, {}), "takes 12 bytes, but it has 8"),
        (tensor(keys(0, 0), {"int_list": [2**30 + 2]} | ONE, {}), "cannot hold"),
        (tensor(BOMB, {"int_list": [2]} | ONE, {}), "not the 2 values"),
        (tensor(keys(0, 0.5), {"int_list": [2]}, ONE, {}), "uses the level 0.5"),
        (tensor(bytes(8), {"int_list": [2]} | ONE, {"int_list": [2]}), "one shift for each"),
        (tensor(bytes(8), {"int_list": [2**30], "int_to_float": dict(enumerate([1, 2**30, 1, 2**30]))}), "1 to 8 bits"),
        (tensor(bytes(128), {"int_list": [200], "int_to_float": dict(enumerate([1, 128, 1, 128]))}), "slices hold 128"),
        (tensor(bytes(4), {}) * 2, "occurs twice"),
        (tensor(bytes(4)), "0 metadata entries"),
        (tensor(bytes(4), {})[:-1], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_lies_is_refused_quickly(content, cause, tmp_path):
    (tmp_path / "t.pbuf").write_bytes(content)
    started = time.process_time()
    with pytest.raises(nirflow.DataError, match=f"t.pbuf.*{cause}"):
        nirflow.convert(tmp_path / "t.pbuf", tmp_path / "t.zarr")
    assert time.process_time() - started < 2
