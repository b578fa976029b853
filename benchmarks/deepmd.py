"""The row that converts a DeePMD-kit model, against its own command. Both are timed as whole processes."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.conversions import NIRFLOW
from benchmarks.data import Inputs
from benchmarks.race import Contestant, process, race
from benchmarks.table import Line

PEER = Path(__file__).parents[1] / ".tools/deepmd/bin"
FITTING = {"test model": [10, 10, 10], "water model": [240, 240, 240]}
EMBEDDING = {"test model": [3, 6, 12], "water model": [25, 50, 100]}

_MAKE = """
import sys
from deepmd.dpmodel.model.model import get_model
from deepmd.dpmodel.utils.serialization import save_dp_model
script = {script!r}
save_dp_model(sys.argv[1], {{"model": get_model(script).serialize(), "model_def_script": script}})
"""


def deepmd(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # so that the warm-up compiles what the peer imports
    for name in FITTING if full else ["test model"]:
        source = _model(inputs, name)
        ours = Contestant("nirflow", functools.partial(process, NIRFLOW, "convert", source))
        peer = Contestant("dp convert-backend", functools.partial(_convert_backend, source))
        race([ours, peer], source.with_name("out.dp"), repeats)
        yield Line(f"DeePMD {name}, `.yaml` → `.dp`", "command line", 3, ours, [peer])


def _convert_backend(source: Path, target: str) -> None:
    process(PEER / "dp", "convert-backend", source, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())


def _model(inputs: Inputs, name: str) -> Path:
    """An `se_e2_a` model with random weights, written by DeePMD-kit: the size of its tests', or of its example's."""
    descriptor = {"type": "se_e2_a", "sel": [46, 92], "rcut": 6.0, "rcut_smth": 0.5, "seed": 1}
    descriptor |= {"neuron": EMBEDDING[name], "axis_neuron": EMBEDDING[name][-1] // 6}
    script = {"type_map": ["O", "H"], "descriptor": descriptor, "fitting_net": {"neuron": FITTING[name], "seed": 1}}
    make = functools.partial(process, PEER / "python", "-c", _MAKE.format(script=script))
    return inputs.file(f"deepmd-{name.split()[0]}.yaml", make)
