"""An option that describes a file takes effect, or is refused by name, in every format and interface."""

import json
import re
import warnings

import h5py
import nir
import numpy as np
import pandas as pd
import pytest

import nirflow
import simulate
from benchmarks import heidelberg
from nirflow.storage.formats import registry
from nirflow.storage.model.hints import Hints
from nirflow.storage.options import options_of
from support import cli, save_grid

VALUES = np.arange(24.0).reshape(1, 4, 6) / 7
TONIC = np.array([(0, 1, 1000, 0), (1, 0, 3000, 1)], [("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", "?")])
MODEL = "software: deepmd-kit\nmodel: {'@class': Model, '@variables': {}}\nmodel_def_script: {}\n"


def recording():
    events = nirflow.Events(idx=[0, 5], time=[0.001, 0.003], offsets=[0, 2], n_neurons=6, t_max=0.004)
    return {"lif": {"x": nirflow.Grid(VALUES, 1e-3), "out": events}}


def ours(document):
    return lambda path: nirflow.write(document, path)


def hdf5(attributes=(), **datasets):
    def save(path):
        with h5py.File(path, "w") as file:
            file.attrs.update(attributes)
            file.update({name.replace("__", "/"): values for name, values in datasets.items()})

    return save


def model(path):
    (text := path.with_name("model.yaml")).write_text(MODEL)
    nirflow.convert(text, path)


TENSORS = {"w": VALUES[0].astype("f4")}
NWB = {"units__id": [7, 9], "units__spike_times": [1.0, 3.0], "units__spike_times_index": [1, 2]}
FILES = {  # how each is made, and the options without which it does not open
    "r.zarr": (ours(recording()), {}),
    "r.zarr.zip": (ours(recording()), {}),
    "g.nir": (lambda path: nir.write(path, simulate.network(4)), {}),
    "r.h5": (ours(recording()), {}),
    "grid.h5": (lambda path: save_grid(path, VALUES), {}),
    "shd.h5": (lambda path: heidelberg.save(path, 2, 20), {}),
    "sonata.h5": (hdf5(spikes__net__node_ids=[0, 5], spikes__net__timestamps=[1.0, 3.0]), {}),
    "units.nwb": (hdf5({"nwb_version": "2.6.0"}, **NWB), {}),
    "tree.h5": (hdf5(v=VALUES), {}),
    "grid.npy": (lambda path: np.save(path, VALUES[0]), {"dt": 1e-3, "axes": "time,neuron"}),
    "tonic.npy": (lambda path: np.save(path, TONIC), {}),
    "r.npz": (ours(recording()), {}),
    "w.npz": (ours(TENSORS), {}),
    "bare.npz": (lambda path: np.savez(path, x=VALUES[0]), {"dt": 1e-3, "axes": "time,neuron"}),
    "timed.npz": (lambda path: np.savez(path, t=np.arange(1, 5) * 1e-3, x=VALUES[0]), {}),
    "long.csv": (lambda path: path.write_text("time_ms,neuron\n1,0\n3,5\n"), {}),
    "sonata.csv": (lambda path: path.write_text("timestamps,node_ids\n1,0\n3,5\n"), {}),
    "bare.csv": (lambda path: path.write_text("1,0\n3,5\n"), {"columns": "time,neuron", "time_unit": "ms"}),
    "wide.csv": (lambda path: path.write_text("time_ms,n0,n1\n0,0.5,1.5\n1,0.25,3\n2,4,5\n"), {}),
    "r.csv": (ours(recording()), {}),
    "long.parquet": (lambda path: pd.DataFrame({"time_s": [0.001, 0.003], "neuron": [0, 5]}).to_parquet(path), {}),
    "r.parquet": (ours(recording()), {}),
    "w.safetensors": (ours(TENSORS), {}),
    "w.pbuf": (ours(TENSORS), {}),
    "w.json": (ours(TENSORS), {}),
    "m.yaml": (lambda path: path.write_text(MODEL), {}),
    "m.dp": (model, {}),
}
REAL = {"hlo": "deepmd/deeppot_sea.hlo", "jax": "deepmd/deeppot_sea.jax"}
NEVER_READ = {"savedmodel"}


def observables(document):
    return [leaf for _, leaf in document.leaves() if not isinstance(leaf, nirflow.Array)]


def content(document):
    """Everything that an option could change about the values and their times."""
    scalars = [(getattr(x, "dt", None), getattr(x, "time_unit", None), x.t0) for x in observables(document)]
    return document.kind, scalars, [(array.shape, array.read().tolist()) for array in document.arrays()]


def has(name, value):
    return lambda before, after: any(getattr(item, name, None) == value for item in observables(after))


def changes(before, after):
    return content(before) != content(after)


OPTIONS = {  # a value that none of the files has, and how its effect shows
    "dt": (0.00025, has("dt", 0.00025)),
    "axes": ("neuron,time", changes),
    "time_unit": ("100us", changes),
    "columns": ("neuron,time", changes),
    "t0": (-0.5, has("t0", -0.5)),
    "t_max": (64.0, has("t_max", 64.0)),
    "neurons": (900, has("n_neurons", 900)),
    "sensor": ("3x2", lambda before, after: any(x.neuron_shape[-2:] == (2, 3) for x in observables(after))),
    "spikes": ("*", lambda before, after: {item.kind for item in observables(after)} == {"spikes"}),
    "signals": ("*", has("kind", "signal")),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    for name, (save, _) in FILES.items():
        save(folder / name)
    return folder


def check(path, needed, name):
    value, shows = OPTIONS[name]
    before = nirflow.open(path, **needed)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        try:
            after = nirflow.open(path, **needed | {name: value})
        except nirflow.NirflowError as error:
            assert re.search(f"`{name}[`=]", error.cause)
            return
    is_told = name == "dt" and any("`dt` is not used" in str(warning.message) for warning in told)
    assert is_told or shows(before, after)


def test_every_format_and_every_option_is_crossed(folder):
    formats = {nirflow.inspect(folder / name, **needed)["format"] for name, (_, needed) in FILES.items()}
    assert formats | REAL.keys() | NEVER_READ | {"parts"} == set(registry.installed())
    assert list(OPTIONS) == [found.name for found in options_of(Hints)]


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("file", FILES)
def test_an_option_takes_effect_or_is_refused_by_name(file, name, folder):
    check(folder / file, FILES[file][1], name)


@pytest.mark.parametrize("file", REAL.values())
def test_so_it_is_for_the_formats_that_only_deepmd_writes(file, samples):
    for name in OPTIONS:
        check(samples / file, {}, name)


def test_a_format_that_never_looks_at_the_options_refuses_them(folder, monkeypatch):
    tree = {"rig": {"x": nirflow.Grid(VALUES, 1e-3)}}
    monkeypatch.setattr(type(registry.named("npy")), "read", lambda self, source: nirflow.Document("recording", tree))
    for name in OPTIONS:
        check(folder / "grid.npy", {}, name)
    assert nirflow.open(folder / "grid.npy", dt="1ms", neurons=6, t_max="4ms")["rig"]["x"].dt == 1e-3


@pytest.mark.parametrize(
    "call", [["convert", "{}", "t.zarr"], ["export", "{}", "t.zarr"], ["validate", "{}"], ["inspect", "{}"]]
)
def test_every_command_refuses_what_a_lone_file_contradicts(call, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*(word.format(folder / "grid.h5") for word in call), "--dt", "2ms")
    assert result.exit_code == 1 and "--dt is not used: the file states 0.001 s" in result.output
    assert not list(tmp_path.glob("*.zarr"))


def test_of_two_files_one_has_to_take_an_option(folder, tmp_path):
    nirflow.convert(folder / "grid.npy", store := tmp_path / "g.zarr", **(needed := FILES["grid.npy"][1]))
    assert nirflow.diff(folder / "grid.npy", store, **needed) == []
    assert nirflow.verify(store, folder / "grid.npy", **needed).ok
    for call in (nirflow.diff, nirflow.compare, nirflow.verify):
        with pytest.raises(nirflow.DataError, match="`time_unit` is not used"):
            call(store, folder / "grid.npy", time_unit="ms", **needed)


def test_over_a_folder_the_report_names_the_files_that_did_not_take_it(folder, tmp_path):
    result = cli("convert", folder / "grid.*", tmp_path / "out", "--dt", "2ms", "--axes", "time,neuron", "--json")
    stated, bare = json.loads(result.stdout)["results"]
    assert result.exit_code == 0 and not bare["findings"]
    (found,) = stated["findings"]
    assert found["code"] == "option-unused" and "--dt is not used: the file states 0.001 s; --axes" in found["message"]
    assert nirflow.open(stated["target"])["lif"]["x"].dt == 1e-3
    assert nirflow.open(bare["target"])["neurons"]["values"].dt == 2e-3


def test_a_rerun_with_another_kind_is_not_unchanged(folder, tmp_path):
    nirflow.convert(folder / "grid.h5", tmp_path / "t.zarr")
    with pytest.raises(nirflow.TargetError):
        nirflow.convert(folder / "grid.h5", tmp_path / "t.zarr", signal="x")
    assert cli("convert", folder / "grid.h5", tmp_path / "t.zarr", "--signal", "x", "--overwrite").exit_code == 0
    assert nirflow.open(tmp_path / "t.zarr")["lif"]["x"].kind == "signal"


def test_write_makes_a_recording_of_arrays_with_dt_and_axes(tmp_path):
    time_first = np.arange(24.0).reshape(4, 2, 3)
    nirflow.write({"lif": {"v": time_first}, "i": time_first}, tmp_path / "t.zarr", dt="2ms", axes="time,batch,neuron")
    stored = nirflow.open(tmp_path / "t.zarr")
    for grid in (stored["lif"]["v"], stored["neurons"]["i"]):
        assert (grid.dt, grid.kind) == (0.002, "signal") and np.array_equal(grid.grid(), time_first.swapaxes(0, 1))
    for options, named in (({"dt": "2ms"}, "`axes`"), ({"dt": 1, "axes": "time,neuron"}, "lif/v has the shape")):
        with pytest.raises(nirflow.DataError, match=named):
            nirflow.write({"lif": {"v": time_first}}, tmp_path / "u.zarr", **options)


@pytest.mark.parametrize("call", [nirflow.convert, nirflow.export])
def test_an_end_that_cuts_off_events_is_refused(call, folder, tmp_path):
    with pytest.raises(nirflow.NirflowError, match="`t_max`"):
        call(folder / "sonata.h5", tmp_path / "t.zarr", t_max="2ms")
    assert not (tmp_path / "t.zarr/zarr.json").exists()


def test_a_wrong_call_is_a_usage_error(folder, tmp_path):
    for call, arguments in ((nirflow.convert, [folder / "r.h5", tmp_path / "t.zarr"]), (nirflow.run, ["job.yaml"])):
        with pytest.raises(nirflow.UsageError, match="no option 'timeunit'"):
            call(*arguments, timeunit="ms")
    result = cli("convert", folder, tmp_path / "out", "--to", "sonata")
    assert result.exit_code == 2 and "only read" in result.output


@pytest.mark.parametrize("save", ["sonata", "nir", "csv"])
def test_with_dt_the_times_of_a_drifting_clock_are_its_ticks(save, tmp_path):
    steps = np.arange(1000, 200_000, 1000)
    times = np.cumsum(np.full(200_000, 0.1))[steps - 1]  # in ms, as NEURON sums them

    def steps_read(times):
        path = tmp_path / ("s.csv" if save == "csv" else "s.h5")
        if save == "sonata":
            hdf5(spikes__net__node_ids=np.zeros(len(times), int), spikes__net__timestamps=times)(path)
        elif save == "csv":
            pd.DataFrame({"time_ms": times, "neuron": 0}).to_csv(path, index=False)
        else:
            events = nir.EventData(np.zeros((1, len(times)), int), times[None] / 1000, 1, 20.0)
            nir.write_data(path, nir.NIRGraphData({"net": nir.NIRNodeData({"spikes": events})}))
        (result,) = nirflow.convert(
            path, tmp_path / "t.zarr", dt="0.1ms", t_max=20, overwrite=True, verify=True
        ).results
        (events,) = observables(nirflow.open(tmp_path / "t.zarr"))
        return events, [found.code for found in result.findings]

    events, _ = steps_read(times)
    assert np.array_equal(np.flatnonzero(events.grid()), steps)
    times[5] += 0.04  # no clock made this one, so all stay as they are
    events, codes = steps_read(times)
    assert "option-unused" in codes and np.allclose(events.events(0).time * 1000, times, rtol=0, atol=1e-9)
