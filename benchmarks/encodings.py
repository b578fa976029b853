"""The encodings against OpenFL's pipelines: forward and backward, on 2 million normally distributed float32 values."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import nirflow
from benchmarks.race import Contestant, race
from benchmarks.table import Line

PYTHON = Path(__file__).parents[1] / ".tools/openfl/bin/python"


def encodings(inputs: object, repeats: int, full: bool) -> Iterator[str]:
    """Both sides run in OpenFL's environment, which `make bench` builds."""
    output = subprocess.check_output([PYTHON, "-m", "benchmarks.encodings", str(repeats)], text=True)
    return (line for line in output.splitlines() if line.startswith("|"))


def _contestant(name: str, pipeline, values: np.ndarray) -> Contestant:
    def run(_: str) -> None:
        data, metadata = pipeline.forward(values.copy())
        results[:] = memoryview(data).nbytes, pipeline.backward(data, metadata)

    results: list = []
    contestant = Contestant(name, run)
    contestant.results = results
    return contestant


def main(repeats: int) -> None:
    from openfl import pipelines

    values = np.random.default_rng(0).standard_normal((2000, 1000), "f4")
    rows = [
        ("k-means, 6 levels", 100, "kc", pipelines.KCPipeline(n_clusters=6)),
        ("Top 10% + ternary", 20, "stc", pipelines.STCPipeline(p_sparsity=0.1)),
        ("EDEN, 8 bits", 2, "eden", pipelines.EdenPipeline(n_bits=8)),
    ]
    for job, goal, spec, theirs in rows:
        both = [
            _contestant("nirflow", nirflow.Pipeline(spec), values),
            _contestant(type(theirs).__name__, theirs, values),
        ]
        with tempfile.TemporaryDirectory() as folder:
            race(both, Path(folder, "unused"), repeats)
        for side in both:
            side.size, result = side.results
            side.note = f"relative error {np.linalg.norm(result - values) / np.linalg.norm(values):.4g}"
        print(Line(f"{job}, 2M values", "Python", goal, both[0], both[1:]), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
