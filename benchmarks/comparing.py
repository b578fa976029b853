"""The rows for comparing two recordings."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zarr

import nirflow
from benchmarks.conversions import NIRFLOW
from benchmarks.data import Inputs
from benchmarks.race import Contestant, peak_memory
from benchmarks.table import Line

NEURONS, DT, _RATE = 700, 1e-3, 14  # events in a step: 2% of the neurons


class _Column(nirflow.Array):
    """Random events, made as they are read. Of the chip's, a third are late and one in 40 is another neuron's."""

    def __init__(self, name: str, count: int, per_sample: int, is_chip: bool) -> None:
        super().__init__((count,), {"idx": "i2", "time": "f8"}[name])
        self.name, self.per_sample, self.is_chip = name, per_sample, is_chip

    def read_into(self, region, out) -> None:
        number = np.arange(region[0].start, region[0].stop, dtype=np.uint64)
        noise = number * np.uint64(0x9E3779B97F4A7C15)
        noise = ((noise ^ (noise >> 29)) * np.uint64(0xBF58476D1CE4E5B9) >> 32).astype(np.int64)
        if self.name == "idx":
            out[...] = (noise + (self.is_chip & (noise // NEURONS % 40 == 0))) % NEURONS
        else:
            out[...] = (number % self.per_sample // _RATE + (self.is_chip & (noise % 3 == 0))) * DT


def event_pair(folder: Path, count: int, samples: int) -> list[Path]:
    per_sample, paths = count // samples, [folder / f"{name}-{count}-{samples}.zarr" for name in ("simulator", "chip")]
    for is_chip, path in enumerate(paths):
        columns = {name: _Column(name, count, per_sample, bool(is_chip)) for name in ("idx", "time")}
        offsets, t_max = np.arange(samples + 1) * per_sample, (per_sample // _RATE + 2) * DT
        events = nirflow.Events(**columns, offsets=offsets, n_neurons=NEURONS, t_max=t_max)
        if not path.exists():
            nirflow.write(nirflow.Document("recording", {"lif": {"spikes": events}}), path)
    return paths


def numpy_loop(a: Path, b: Path, tolerance: int) -> int:
    """With each sample sorted by neuron first, so that no mask is made for each neuron."""
    sides = [
        {name: zarr.open_array(f"{path}/lif/spikes/{name}")[:] for name in ("idx", "time", "offsets")}
        for path in (a, b)
    ]
    matched = 0
    for sample in range(len(sides[0]["offsets"]) - 1):
        trains = []
        for side in sides:
            span = slice(*side["offsets"][sample : sample + 2])
            idx, steps = side["idx"][span], np.rint(side["time"][span] / DT).astype(int)
            order = np.lexsort((steps, idx))
            trains.append((steps[order], np.searchsorted(idx[order], np.arange(NEURONS + 1)).tolist()))
        for neuron in range(NEURONS):
            x, y = (steps[starts[neuron] : starts[neuron + 1]].tolist() for steps, starts in trains)
            j = 0
            for step in x:
                while j < len(y) and y[j] < step - tolerance:
                    j += 1
                if j < len(y) and y[j] <= step + tolerance:
                    matched, j = matched + 1, j + 1
    return matched


def _timed(name: str, call, repeats: int) -> tuple[Contestant, int]:
    contestant = Contestant(name, call)
    for _ in range(repeats):
        started = time.perf_counter()
        matched = call()
        contestant.times.append(time.perf_counter() - started)
    return contestant, matched


def compare(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    count = 10**7 if inputs.size == "small" else 10**8

    def ours(count: int, samples: int) -> tuple[Contestant, int]:
        a, b = event_pair(inputs.folder, count, samples)
        return _timed(
            "nirflow", lambda: nirflow.compare(a, b, step=DT, tolerance=1).observables[0].spikes.counts.matched, repeats
        )

    for samples in (count // 10**4, 1):
        tenth, (whole, matched) = ours(count // 10, max(1, samples // 10))[0], ours(count, samples)
        a, b = event_pair(inputs.folder, count, samples)
        peer, expected = _timed("numpy_loop", lambda a=a, b=b: numpy_loop(a, b, 1), 1)
        assert matched == expected
        peak = peak_memory(NIRFLOW, "compare", a, b, "--step", DT, "--tolerance", 1, "--memory", "256MiB")
        whole.note = f"a tenth takes {tenth.seconds:.2f} s; peak {peak / 2**20:.0f} of 256 MiB"
        yield Line(f"Comparing {count:,} events in {samples:,} samples", "Python", 5, whole, [peer])
