"""OpenFL's own pipelines decode what we write, and we decode what they write."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nirflow

HERE = Path(__file__).parent
HAS_TORCH = all(map(importlib.util.find_spec, ("openfl", "torch")))
with_torch = pytest.mark.skipif(not HAS_TORCH, reason="OpenFL's EDEN needs torch")

PIPELINES = [
    pytest.param("bytes", "NoCompressionPipeline", {}, id="none"),
    pytest.param("random-shift", "RandomShiftPipeline", {}, id="random-shift"),
    pytest.param("kc", "KCPipeline", {}, id="kc"),
    pytest.param("skc", "SKCPipeline", {}, id="skc"),
    pytest.param("stc", "STCPipeline", {}, id="stc"),
    *(
        pytest.param(f"eden:bits={n}", "EdenPipeline", {"n_bits": n}, id=f"eden{n}", marks=with_torch)
        for n in range(1, 9)
    ),
]


@pytest.fixture(scope="module")
def openfl():
    python = sys.executable if HAS_TORCH else HERE.parent / ".tools/openfl-lite/bin/python"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-W", "ignore", HERE / "openfl_judge.py"], **pipes) as judge:

        def call(*arguments):
            print(json.dumps(arguments, default=str), file=judge.stdin, flush=True)
            return json.loads(judge.stdout.readline() or pytest.fail("OpenFL failed; its traceback is on stderr"))

        yield call


def weights(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, "f4") for name, shape in shapes.items()}


def assert_agree(pbuf, npz, exactly):
    ours, theirs = nirflow.open(pbuf), np.load(npz)
    assert list(ours) == list(theirs)
    for name, expected in theirs.items():
        assert ours[name].shape == expected.shape
        tolerance = 0 if exactly else 2e-6 * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(ours[name].read(), expected.astype("f4"), rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("stage", "pipeline", "options"), PIPELINES)
def test_it_decodes_our_files(stage, pipeline, options, openfl, tmp_path):
    given = weights(large=(3, 100_003), hundred=(100,), odd=(7, 19), small=(9,), empty=(0, 3))
    given |= {"conv/kernel:0": np.float32([1, 2, 3]), "zeros": np.zeros(200, "f4"), "steps": np.array(1)}
    pbuf, npz = tmp_path / "t.pbuf", tmp_path / "t.npz"
    nirflow.write(given, pbuf, stages=[stage], verify=True)
    assert openfl("decode", pipeline, options, pbuf, npz) == {"round": 0, "tags": [["model"]] * len(given)}
    assert_agree(pbuf, npz, exactly=not options)
    error = np.linalg.norm(np.load(npz)["large"] - given["large"]) / np.linalg.norm(given["large"])
    own = nirflow.Pipeline(stage)
    expected = np.linalg.norm(own.backward(*own.forward(given["large"])) - given["large"]) / np.linalg.norm(
        given["large"]
    )
    assert error == pytest.approx(expected, rel=0.2 if options else 1e-3)


@pytest.mark.parametrize(("stage", "pipeline", "options"), PIPELINES)
def test_we_decode_its_files_and_give_them_back(stage, pipeline, options, openfl, tmp_path):
    pbuf, npz, back = tmp_path / "t.pbuf", tmp_path / "t.npz", tmp_path / "back.pbuf"
    np.savez(npz, **weights(conv=(8, 3, 5, 5), dense=(130, 70), padded=(1000,), bias=(10,), scalar=()))
    openfl("encode", pipeline, options, pbuf, npz)
    nirflow.convert(pbuf, tmp_path / "t.zarr")
    nirflow.convert(tmp_path / "t.zarr", back)
    assert back.read_bytes() == pbuf.read_bytes()
    assert openfl("decode", pipeline, options, back, npz)["round"] == 7
    assert_agree(pbuf, npz, exactly=not options)


def test_it_sees_the_round_and_tags_after_a_stage(openfl, tmp_path):
    document = nirflow.Document(
        "tensors", weights(a=(50,)), {"openfl": {"a": {"round_number": 12, "tags": ["x", "é"]}}}
    )
    nirflow.write(document, tmp_path / "t.pbuf", stages=["stc"])
    seen = openfl("decode", "STCPipeline", {}, tmp_path / "t.pbuf", tmp_path / "t.npz")
    assert seen == {"round": 12, "tags": [["x", "é"]]}


@with_torch
def test_eden_on_a_size_that_is_no_float32(openfl, tmp_path):
    given, pbuf, npz = weights(w=(2**24 + 1,)), tmp_path / "t.pbuf", tmp_path / "t.npz"
    nirflow.write(given, pbuf, stages=["eden"])
    openfl("decode", "EdenPipeline", {}, pbuf, npz)
    assert_agree(pbuf, npz, exactly=False)
    np.savez(npz, **given)
    openfl("encode", "EdenPipeline", {}, pbuf, npz)  # which OpenFL itself cannot decode
    assert np.abs(nirflow.open(pbuf)["w"].read() - given["w"]).mean() < 0.01
