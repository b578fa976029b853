"""The rows for a file of the shape of SHD's training set: 8,156 samples and 64 million events."""

import functools
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

import nirflow
from benchmarks import peers
from benchmarks.data import Inputs
from benchmarks.race import Contestant, race
from benchmarks.table import Line

CHANNELS, DT, T_MAX = 700, 0.01, 1.4


def utterance(random: np.random.Generator, events: int) -> tuple[np.ndarray, np.ndarray]:
    """Three formants that glide across the channels, over a thin background."""
    length = random.uniform(0.5, 1.37)
    phase = np.sort(random.beta(2, 3, events))
    formant = random.integers(3, size=events)
    centre = random.uniform(100, 600, 3)[formant] + random.uniform(-150, 150, 3)[formant] * phase
    units = np.where(random.random(events) < 0.1, random.uniform(0, CHANNELS, events), random.normal(centre, 45))
    return (phase * length).astype(np.float16), (units.astype(int) % CHANNELS).astype(np.uint16)


def save(path: Path, samples: int, events: int = 7850) -> Path:
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        times = file.create_dataset("spikes/times", (samples,), h5py.vlen_dtype(np.float16))
        units = file.create_dataset("spikes/units", (samples,), h5py.vlen_dtype(np.uint16))
        for sample in range(samples):
            times[sample], units[sample] = utterance(random, int(events * random.uniform(0.4, 1.6)))
        file["labels"] = random.integers(20, size=samples, dtype=np.uint16)
        file["extra/speaker"] = random.integers(12, size=samples, dtype=np.uint16)
        file["extra/keys"] = np.array([f"word {number}" for number in range(20)], "S")
    return path


def h5py_zarr(source: str, target: str) -> None:
    """All rows at once into flat, sharded columns with offsets, on the codec of the other tuned peers."""
    zarr = peers._zarr()
    compressors = [zarr.codecs.BloscCodec(**peers.TUNED), zarr.codecs.Crc32cCodec()]
    with h5py.File(source) as file:
        for name, dataset in file["spikes"].items():
            rows = dataset[:]
            layout = {"chunks": (2**16,), "shards": (2**23,), "compressors": compressors}
            zarr.create_array(f"{target}/{name}", data=np.concatenate(rows), **layout)
        zarr.create_array(f"{target}/offsets", data=np.cumsum([0, *map(len, rows)]))
        for name in ("labels", "extra/speaker"):
            zarr.create_array(f"{target}/{name}", data=file[name][:])


def _add_at(frame: np.ndarray, steps: np.ndarray, units: np.ndarray) -> None:
    np.add.at(frame, (steps, units), 1)


def _bincount(frame: np.ndarray, steps: np.ndarray, units: np.ndarray) -> None:
    frame[:] = np.bincount(steps * CHANNELS + units, minlength=frame.size).reshape(frame.shape)


def h5py_numpy(times: h5py.Dataset, units: h5py.Dataset, count, batch: np.ndarray) -> np.ndarray:
    frames = np.zeros((len(batch), round(T_MAX / DT), CHANNELS), np.uint8)
    for frame, sample in zip(frames, batch):
        count(frame, (times[sample].astype(np.float64) / DT).astype(np.int64), units[sample])
    return frames


def shd(inputs: Inputs, repeats: int, full: bool) -> Iterator[Line]:
    samples = 512 if inputs.size == "small" else 8156
    source = inputs.file(f"shd-{samples}.h5", lambda path: save(path, samples))
    ours = Contestant("nirflow", functools.partial(nirflow.convert, source))
    peer = Contestant("h5py_zarr", functools.partial(peers.flushed, h5py_zarr, str(source)))
    race([ours, peer], source.with_name("out.zarr"), repeats)
    yield Line(f"{samples:,} samples as in SHD, HDF5 → Zarr", "Python", 2, ours, [peer])

    random = np.random.default_rng(0)
    shuffled = [random.choice(samples, 64, replace=False) for _ in range(40)]

    def epoch(name: str, read) -> Contestant:
        return Contestant(name, lambda _: [read(batch).shape for batch in shuffled])

    nirflow.convert(source, store := source.with_suffix(".zarr"), t_max=T_MAX, overwrite=True)
    forms = {"from the store": nirflow.open(store), "from the file itself": nirflow.open(source, t_max=T_MAX)}
    with h5py.File(source) as file:
        by_hand = functools.partial(h5py_numpy, file["spikes/times"], file["spikes/units"])
        for form, document in forms.items():
            dataset = nirflow.Dataset(document["neurons"]["spikes"], dt=DT)
            assert np.array_equal(dataset[shuffled[0]], by_hand(_bincount, shuffled[0]))
            ours = epoch("nirflow", dataset.__getitem__)
            others = [
                epoch(f"h5py{count.__name__}", functools.partial(by_hand, count)) for count in (_add_at, _bincount)
            ]
            race([ours, *others], source.with_name("unused"), repeats)
            rate, plain = 64 * len(shuffled) / ours.seconds, others[0].seconds / ours.seconds
            ours.note = f"{rate:,.0f} samples/s; {plain:.1f}× `{others[0].name}`"
            yield Line(f"Shuffled SHD batches of 64 in steps of 10 ms, {form}", "Python", 5, ours, others)
