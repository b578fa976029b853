import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import nirflow
import simulate
from nirflow.storage.store import shard
from support import bits

SPIKES = simulate.layer(20, 300, 48)[1]


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The same spikes as a grid, as ticks and as seconds, in each format."""
    folder, found = tmp_path_factory.mktemp("forms"), {}
    grid = {"lif": {"x": nirflow.Grid(SPIKES, 1e-3)}}
    for name, stages in [
        ("grid.zarr", []),
        ("grid.h5", []),
        ("ticks.zarr.zip", ["to-events"]),
        ("padded.h5", ["to-events"]),
    ]:
        nirflow.write(grid, folder / name, stages=stages)
    nirflow.convert(folder / "padded.h5", folder / "seconds.zarr")
    for path in folder.iterdir():
        found[path.name] = nirflow.open(path)["lif"]["x"]
    return found


def picks(size):
    return st.none() | st.slices(size) | st.lists(st.integers(-size, size - 1), max_size=6) | st.integers(0, size - 1)


def indices(pick, size):
    return np.atleast_1d(np.arange(size)[slice(None) if pick is None else pick])


@settings(max_examples=80)
@given(picks(20), picks(48), st.none() | st.tuples(st.integers(-2, 32), st.integers(0, 32)), st.sampled_from([1, 5]))
def test_every_form_gives_what_numpy_would(forms, samples, neurons, window, factor):
    start, stop = (window[0] * 10, (window[0] + window[1]) * 10) if window else (0, 300)
    time = window and (f"{start}ms", stop / 1000)
    chosen = SPIKES[indices(samples, 20), max(start, 0) : max(stop, 0)]
    picked = chosen[:, :, indices(neurons, 48)]
    expected = picked.reshape(len(picked), picked.shape[1] // factor, factor, picked.shape[2]).sum(axis=2)
    rows, steps, idx = np.nonzero(chosen & np.isin(range(48), indices(neurons, 48)))
    for name, item in forms.items():
        options = {"samples": samples, "time": time, "neurons": neurons}
        assert np.array_equal(item.grid(factor * 1e-3, **options), expected), name
        assert np.array_equal(item.to_dask(factor * 1e-3, **options).compute(scheduler="sync"), expected), name
        events = item.events(**options)
        assert [column.tolist() for column in events] == [idx.tolist(), ((steps + max(start, 0)) * 1e-3).tolist()], name
        assert events.offsets.tolist() == np.searchsorted(rows, range(len(chosen) + 1)).tolist()


def test_a_window_takes_the_steps_that_it_touches(forms):
    for item in forms.values():
        assert np.array_equal(item.grid(1e-3, time=(0.0105, 0.0201)), SPIKES[:, 10:21])
        assert len(item.events(time=(0.0105, 0.0201)).idx) == SPIKES[:, 11:21].sum()


def test_conv_layers_keep_their_shape_and_count_neurons_flat(tmp_path):
    values = SPIKES.reshape(20, 300, 3, 4, 4)
    nirflow.write(
        {"a": {"x": nirflow.Grid(values, 1e-3)}, "b": {"x": nirflow.Grid(values, 1e-3)}},
        tmp_path / "t.zarr",
        stages=["to-events:on=b"],
    )
    for node in nirflow.open(tmp_path / "t.zarr").values():
        assert bits(node["x"].grid(samples=[7, 3])) == bits(values[[7, 3]])
        assert bits(node["x"].to_dask().compute()) == bits(values)
        assert bits(node["x"].grid(neurons=[47, 0, 17])) == bits(SPIKES[:, :, [47, 0, 17]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, nirflow.UsageError, "give dt"),
        ({"dt": 0}, nirflow.UsageError, "positive"),
        ({"dt": 1e-20}, nirflow.UsageError, "more than"),
        ({"dt": 1, "samples": [20]}, IndexError, "no sample 20; there are 20"),
        ({"dt": 1, "neurons": 1.5}, nirflow.UsageError, "neurons are picked by"),
        ({"dt": 1, "time": (2, 1)}, nirflow.UsageError, "ends before it starts"),
    ],
)
def test_a_wrong_selection_is_named(forms, options, error, message):
    with pytest.raises(error, match=message):
        forms["seconds.zarr"].grid(**options)


@pytest.mark.parametrize("form", ["grid", "ticks", "seconds"])
def test_one_percent_of_a_long_sample_reads_under_five(form, place, tmp_path, monkeypatch):
    spikes = np.random.default_rng(0).random((1, 300_000, 128), "f4") < 0.1
    recording, stages = {"lif": {"x": nirflow.Grid(spikes, 1e-3)}}, ["to-events"] * (form != "grid")
    if form == "seconds":
        nirflow.write(recording, tmp_path / "padded.h5", stages=stages, compression="none")
        recording, stages = nirflow.open(tmp_path / "padded.h5"), []
    nirflow.write(recording, f"{place}/t.zarr", stages=stages)
    checked, original = [], shard.is_intact
    monkeypatch.setattr(
        shard, "is_intact", lambda data, checksum: checked.append(len(data)) or original(data, checksum)
    )
    item = nirflow.open(f"{place}/t.zarr")["lif"]["x"]
    assert np.array_equal(item.grid(1e-3), spikes)
    whole = sum(checked)
    for read in (lambda: item.grid(1e-3, time=(100, 103)).sum(), lambda: len(item.events(time=(100, 103)).idx)):
        checked.clear()
        assert read() == spikes[0, 100_000:103_000].sum()
        assert 0 < sum(checked) < 0.05 * whole


def test_a_dataset_gives_items_and_batches(forms):
    dataset = nirflow.Dataset(forms["grid.zarr"], forms["seconds.zarr"], labels=np.arange(20) * 2, dt=1e-3, dtype="f4")
    assert len(dataset) == len(list(dataset)) == 20
    first, second, label = dataset[-1]
    assert bits(first) == bits(second) == bits(SPIKES[19].astype("f4")) and label == 38
    assert [item[2] for item in dataset.__getitems__([7, 3])] == dataset[[7, 3]][2].tolist() == [14, 6]
    assert bits(nirflow.Dataset(forms["ticks.zarr.zip"])[2:4]) == bits(SPIKES[2:4])
    with pytest.raises(nirflow.DataError, match="400 does not fit in uint8"):
        nirflow.Dataset(nirflow.Grid(np.full((1, 2, 1), 200, "u1"), 0.01, kind="spikes"), dt=0.02, dtype="u1")[0]
    with pytest.raises(nirflow.UsageError, match="one number of samples"):
        nirflow.Dataset(forms["grid.zarr"], labels=[1])


LOADER = """
import multiprocessing, sys, numpy as np, nirflow

def work(dataset, batches, results):
    results.put([np.stack(dataset.__getitems__(batch)).sum(axis=(1, 2)).tolist() for batch in batches])

if __name__ == "__main__":
    method, url = sys.argv[1:]
    document, context = nirflow.open(url), multiprocessing.get_context(method)
    for name in ("lif1", "output"):
        dataset = nirflow.Dataset(document[name]["spikes"], dt=1e-3)
        batches = np.random.default_rng(0).permutation(len(dataset))[:12].reshape(2, -1).tolist()
        work(dataset, batches, results := context.Queue())  # the parent reads first, and so has threads and connections
        workers = [context.Process(target=work, args=(dataset, batches, results), daemon=True) for _ in range(2)]
        [worker.start() for worker in workers]
        sums = [results.get(timeout=60) for _ in range(3)]
        assert sums[0] == sums[1] == sums[2] and np.min(sums) > 0
    assert not {"prefect", "distributed", "torch"} & set(sys.modules)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("name", ["t.zarr", "t.h5"])
def test_workers_read_after_their_parent_has(method, name, place, large_file, tmp_path):
    nirflow.convert(large_file, f"{place}/{name}", compression="lzf" if name == "t.h5" else None)
    (tmp_path / "loader.py").write_text(LOADER)
    assert (
        subprocess.run([sys.executable, tmp_path / "loader.py", method, f"{place}/{name}"], timeout=200).returncode == 0
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pytorchs_own_loader(method, forms):
    torch = pytest.importorskip("torch")
    for item in forms.values():
        dataset = nirflow.Dataset(item, labels=np.arange(20), dt=1e-3)
        dataset[0]
        loader = torch.utils.data.DataLoader(
            dataset, 8, shuffle=True, num_workers=2, multiprocessing_context=multiprocessing.get_context(method)
        )
        batches = list(loader)
        assert sum(len(labels) for _, labels in batches) == 20
        assert all(np.array_equal(spikes.numpy(), SPIKES[labels.numpy()]) for spikes, labels in batches)


def test_ticks_stay_whole_in_their_own_unit():
    ticks = np.arange(2000)
    events = nirflow.Events(idx=ticks * 0, time=ticks, time_unit=1e-6, offsets=[0, 2000], n_neurons=1, t_max=1.0)
    assert events.events(unit="us").time.tolist() == ticks.tolist()
