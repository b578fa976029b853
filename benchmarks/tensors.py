"""A tensor of 64 MiB to JSON and back, against Bittensor's own `Tensor`."""

import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

import nirflow
from benchmarks.race import Contestant, race
from benchmarks.table import Line

PACKAGES = Path(__file__).parents[1] / ".tools/bittensor"


def reference(torch: ModuleType | None = None) -> type:
    """Bittensor's `Tensor`, without the rest of its package. Given `torch`, it works in that mode."""
    registration = SimpleNamespace(torch=torch or mock.Mock(), use_torch=lambda: torch is not None)
    spec = importlib.util.spec_from_file_location("bittensor_tensor", PACKAGES / "bittensor/core/tensor.py")
    module = importlib.util.module_from_spec(spec)
    sys.modules["bittensor.utils.registration"] = registration
    with mock.patch.object(sys, "path", [*sys.path, str(PACKAGES)]):
        spec.loader.exec_module(module)
    return module.Tensor


def bittensor(inputs: object, repeats: int, full: bool) -> Iterator[Line]:
    """Needs Bittensor in .tools/, where `make bench` puts it."""
    ours, theirs = nirflow.BittensorTensor, reference()
    values = np.random.default_rng(0).standard_normal((4096, 4096), "f4")
    text = theirs.serialize(values).model_dump_json()
    assert ours.of(values).to_json() == text and np.array_equal(ours.model_validate_json(text).numpy(), values)
    rows = [
        ("to JSON", lambda _: ours.of(values).to_json(), lambda _: theirs.serialize(values).model_dump_json()),
        (
            "from JSON",
            lambda _: ours.model_validate_json(text).numpy(),
            lambda _: theirs.model_validate_json(text).deserialize(),
        ),
    ]
    for job, own, peer in rows:
        both = [Contestant("nirflow", own), Contestant("bittensor.Tensor", peer)]
        with tempfile.TemporaryDirectory() as folder:
            race(both, Path(folder, "unused"), repeats)
        yield Line(f"64 MiB tensor {job}", "Python", 2, both[0], both[1:])
