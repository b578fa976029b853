"""What goes into NIR's files and other HDF5 files, as h5py and `nir` find it there."""

import shutil
from fractions import Fraction
from pathlib import Path

import h5py
import nir
import numpy as np
import pytest
from attrs import evolve
from hypothesis import given, settings, strategies as st

import nirflow
from nirflow import Events, Grid
from nirflow.storage import limits
from support import bits, files, hdf5_content, one_observable, save_grid

HEADER = b"MATLAB 7.3 MAT-file".ljust(1024, b"\x07")
OBSERVABLE = "nodes/lif/observables/x"


def there_and_back(source, folder, **options):
    """Gives the file that a full copy gives back, which h5py must find equal."""
    assert nirflow.convert(source, folder / "store.zarr", verify=True, **options).results[0].full_copy
    back = Path(nirflow.convert(folder / "store.zarr", folder / "back", to="source", verify=True).results[0].target)
    assert hdf5_content(back) == hdf5_content(source)
    return back


def left_out(result):
    return [found.path for found in result.findings if found.code == "left-out"]


def with_header(original, path):
    with h5py.File(original) as old, h5py.File(path, "w", userblock_size=len(HEADER)) as new:
        new.attrs.update(old.attrs)
        for name in old:
            old.copy(name, new)
    with open(path, "r+b") as file:
        file.write(HEADER)
    return path


@pytest.mark.parametrize("name", ["a.mat", "a.nir", "a.h5", "a.dp"])
def test_the_user_block_comes_back(name, graph_file, recording_file, tmp_path):
    with h5py.File(tmp_path / "other", "w") as file:
        file["variable_0000"] = np.arange(6.0)
        if name == "a.dp":
            file.attrs["json"] = '{"model":{"@variables":{"w":"/variable_0000"}}}'
    original = {"a.nir": graph_file, "a.h5": recording_file}.get(name, tmp_path / "other")
    assert there_and_back(with_header(original, tmp_path / name), tmp_path).read_bytes().startswith(HEADER)
    if name == "a.dp":
        (result,) = nirflow.convert(tmp_path / name, tmp_path / "a.yaml").results
        assert left_out(result) == ["the source's user_block metadata"]


@pytest.mark.parametrize("name", ["t.nir", "t.h5", "t.tree.h5"])
def test_extras_are_written_or_reported(name, graph_file, recording_file, tmp_path):
    sources = {"t.nir": graph_file, "t.h5": recording_file}
    document = nirflow.open(sources[name]) if name in sources else nirflow.Document("tensors", {"w": np.ones(2)})
    extras = {
        "notes": {"rig": 3},
        "members": {"/seed": 5, "/gone/x": 1},
        "attributes": {"/": {"chip": "speck"}, "/gone": {"a": 1}},
    }
    result = nirflow.write(evolve(document, extras=extras), tmp_path / name, verify=True)
    assert left_out(result) == ["the source's notes metadata", "/gone/x", "attribute a of /gone"]
    assert not result.full_copy
    with h5py.File(tmp_path / name) as file:
        assert (file["seed"][()], file.attrs["chip"]) == (5, "speck")


def test_a_layers_shape_and_kind_come_back_and_nir_sees_flat_neurons(tmp_path):
    values = np.random.default_rng(0).random((2, 5, 2, 3, 4))
    events = Events(idx=[23], time=[0.1], offsets=[0, 1, 1], n_neurons=24, neuron_shape=(4, 6), t_max=1.0)
    node = {"out": Grid(values, 0.2, kind="signal"), "spikes": Grid(values, 0.2, kind="unknown"), "e": events}
    nirflow.write({"conv": node}, tmp_path / "a.h5", verify=True)
    seen = nir.read_data(tmp_path / "a.h5").nodes["conv"].observables
    assert bits(seen["out"].data) == bits(values.reshape(2, 5, 24)) and seen["e"].n_neurons == 24
    found = nirflow.open(there_and_back(tmp_path / "a.h5", tmp_path))["conv"]
    assert [(item.neuron_shape, item.kind) for item in found.values()] == [
        ((2, 3, 4), "signal"),
        ((2, 3, 4), "unknown"),
        ((4, 6), None),
    ]
    assert bits(found["out"].data.read()) == bits(values)


@pytest.mark.parametrize(("shape", "options"), [((2, 5, 3, 4), {}), ((2, 5, 12), {"sensor": "4x3", "signals": "x"})])
def test_a_source_gets_its_own_axes_back_and_no_attribute_of_ours(shape, options, tmp_path):
    there_and_back(save_grid(tmp_path / "a.h5", np.ones(shape)), tmp_path, **options)
    assert nirflow.open(tmp_path / "store.zarr")["lif"]["x"].neuron_shape == (3, 4)
    nirflow.export(tmp_path / "store.zarr", tmp_path / "for_nir.h5")
    assert nir.read_data(tmp_path / "for_nir.h5").nodes["lif"].observables["x"].shape == (2, 5, 12)


@settings(max_examples=12)
@given(start=st.sampled_from([100, -250, 33_333, 1_700_000_000_123]), dtype=st.sampled_from(["f8", "f4", "i8"]))
@pytest.mark.filterwarnings("ignore:nir records no start")
def test_nir_sees_grids_and_events_on_one_clock_and_nirflow_the_same_times(tmp_path_factory, start, dtype):
    folder, steps = tmp_path_factory.mktemp("clock"), np.arange(0, 900, 7)
    dtype = "f8" if start > 10**9 and dtype == "f4" else dtype
    spikes = np.zeros((1, 900, 1), bool)
    spikes[0, steps] = True
    times = start + steps if dtype == "i8" else ((start + steps) / 1000).astype(dtype)
    span = {"t0": start / 1000, "t_max": (start + 900) / 1000, "time_unit": 1e-3 if dtype == "i8" else None}
    events = Events(idx=0 * steps, time=times, offsets=[0, len(steps)], n_neurons=1, **span)
    nirflow.write({"lif": {"g": Grid(spikes, 1e-3, start / 1000), "e": events}}, folder / "a.h5")
    back = nirflow.open(there_and_back(folder / "a.h5", folder))
    for data in (nir.read_data(folder / "a.h5"), back.to_nir()):
        seen = data.nodes["lif"].observables
        assert seen["e"].time[0].tolist() == (steps / 1000).tolist()
        assert seen["e"].t_max == 0.9 and bits(seen["g"].data) == bits(spikes)
    found = back["lif"]["e"]
    assert bits(found.time[0]) == bits(times / 1000 if dtype == "i8" else times)
    assert (found.t0, found.t_max, back["lif"]["g"].t0) == (span["t0"], span["t_max"], span["t0"])


def test_a_grid_that_starts_after_the_rest_is_reported(tmp_path):
    grids = {"a": Grid(np.ones((1, 2, 1)), 0.1), "b": Grid(np.ones((1, 2, 1)), 0.1, 0.5)}
    result = nirflow.write({"lif": grids}, tmp_path / "a.h5")
    assert left_out(result) == ["the later start of lif/b, as far as nir reads it"]
    assert nirflow.open(there_and_back(tmp_path / "a.h5", tmp_path))["lif"]["b"].t0 == 0.5


def test_events_beside_an_attribute_t0_keep_their_times(tmp_path):
    nir.write_data(tmp_path / "a.h5", one_observable(nir.EventData(np.array([[0]]), np.array([[0.15]]), 1, 0.2)))
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file[OBSERVABLE].attrs["t0"] = 0.1
    events = nirflow.open(there_and_back(tmp_path / "a.h5", tmp_path))["lif"]["x"]
    assert (events.t0, events.events().time.tolist(), events.t_max) == (0.1, [0.15], 0.2)


@pytest.mark.parametrize(("first", "per_second"), [(0, 10**9), (10**14, 10**9), (17 * 10**14, 10**6), (0, 30_000)])
def test_ticks_become_the_nearest_seconds(first, per_second, tmp_path):
    ticks = first + np.arange(1000)
    events = Events(
        idx=0 * ticks,
        time=ticks,
        offsets=[0, 1000],
        n_neurons=1,
        time_unit=1 / per_second,
        t_max=first / per_second + 1,
    )
    nirflow.write({"lif": {"x": events}}, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        assert file[OBSERVABLE]["time"][0].tolist() == [float(Fraction(tick, per_second)) for tick in ticks.tolist()]


def test_ticks_that_seconds_would_merge_are_refused(tmp_path):
    ticks = 17 * 10**17 + np.array([1, 50, 100])
    events = Events(idx=[0, 1, 2], time=ticks, offsets=[0, 3], n_neurons=3, time_unit=1e-9, t_max=1.7e9 + 1)
    with pytest.raises(nirflow.DataError, match="cannot hold the ticks of 1e-09 s that lif/x has"):
        nirflow.write({"lif": {"x": events}}, tmp_path / "a.h5")
    with pytest.raises(nirflow.DataError, match="cannot hold the ticks"):
        nirflow.Document("recording", {"lif": {"x": events}}).to_nir()
    assert files(tmp_path) == {}


def test_much_text_is_read_again(tmp_path):
    notes = np.array([f"{number:04}" * 2**14 for number in range(1100)], object)
    assert sum(map(len, notes)) > limits.TEXT_BYTES
    nirflow.write({"notes": notes}, tmp_path / "a.h5")
    assert nirflow.open(tmp_path / "a.h5")["notes"].read().tolist() == notes.tolist()
    shutil.rmtree(tmp_path)


def test_a_file_that_could_not_be_read_again_is_not_written(tmp_path):
    tree = {"lif": {"v": Grid(np.ones((1, 1, 1)), 0.1)}}
    for _ in range(limits.DEPTH // 2):
        tree = {"sub": tree}
    with pytest.raises(nirflow.DataError, match="nesting in the HDF5 file.*over the limit"):
        nirflow.write(tree, tmp_path / "a.h5")
    assert files(tmp_path) == {}


def test_a_datasets_large_attribute_comes_back(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=[1]).attrs["gains"] = np.arange(20_000.0)
    with h5py.File(there_and_back(tmp_path / "a.h5", tmp_path)) as file:
        assert file["x"].attrs["gains"][-1] == 19_999
