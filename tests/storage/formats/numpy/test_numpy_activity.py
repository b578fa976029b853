"""What NumPy's arrays mean as a recording, and how they come back from one."""

import io
import itertools
import sys
from dataclasses import replace

import nengo
import numpy as np
import pytest
from attrs import evolve
from hypothesis import given, settings, strategies as st

import nirflow
from nirflow import DataError
from nirflow.storage.errors import DamageError
from support import bits

GRID = {"dt": "1ms", "axes": "time,neuron"}
CAMERA = [("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", "?")]
NENGO = np.arange(1, 51) * 0.001
V = np.random.default_rng(0).normal(size=(50, 3))
COUNTS = np.random.default_rng(0).poisson(0.3, (50, 3)).astype("u1")
PULSES = COUNTS.astype("f4") * np.float32(999.99994)


@pytest.fixture
def save(tmp_path):
    """Saves one array as an .npy file, or named ones as an .npz file."""
    numbers = itertools.count()

    def save(lone=None, /, **named):
        path = tmp_path / f"in{next(numbers)}.{'npz' if named else 'npy'}"
        np.savez(path, **named) if named else np.save(path, lone)
        return path

    return save


def loaded(path):
    found = np.load(io.BytesIO(path.read_bytes()))
    members = {"": found} if isinstance(found, np.ndarray) else found
    return {name: (bits(values), values.dtype) for name, values in members.items()}


def comes_back(source, **options):
    """Checks that the store is proven, and that NumPy finds the same in what it gives back."""
    store, back = source.with_name(f"{source.name}.zarr"), source.parent / "back"
    result = nirflow.convert(source, store, verify=True, overwrite=True, **options).results[0]
    assert (result.proof, result.full_copy) == ("values", True), result
    nirflow.convert(store, back / source.name, to="source", overwrite=True)
    assert loaded(back / source.name) == loaded(source)
    return nirflow.open(store)


def test_heights_of_one_over_dt_are_counted_only_in_spikes(save):
    current = np.where(COUNTS, 1000.0, 0)
    path = save(current_pA=current, out=PULSES, spikes=PULSES, odd_spikes=PULSES + (V > 2))
    found = comes_back(path, **GRID)["neurons"]
    assert [bits(found[name].data[0]) for name in found] == list(map(bits, (current, PULSES, COUNTS, PULSES + (V > 2))))
    found = comes_back(path, **GRID, spikes="out", signal="spikes")["neurons"]
    assert (bits(found["out"].data[0]), bits(found["spikes"].data[0])) == (bits(COUNTS), bits(PULSES))


@pytest.mark.parametrize("member", [None, "arr_0"])
def test_a_lone_array_is_of_unknown_kind_until_either_name_declares_it(member, save):
    pulses, volts = (save(**{member: values}) if member else save(values) for values in (PULSES, V))
    found = comes_back(pulses, **GRID)["neurons"]["spikes"]
    assert (found.kind, bits(found.data[0])) == ("unknown", bits(PULSES))
    for name in ("spikes", "values", "neurons"):
        found = comes_back(pulses, **GRID, spikes=name)["neurons"]["spikes"]
        assert (found.kind, bits(found.data[0])) == ("spikes", bits(COUNTS))
        assert nirflow.open(volts, **GRID, signal=name)["neurons"]["values"].kind == "signal"
    with pytest.raises(DataError, match="`spikes` is not used"):
        nirflow.open(pulses, **GRID, spikes="spikes,lif")


@pytest.mark.parametrize("odd", [1000.0, -0.0, -999.99994])
def test_pulses_come_back_bit_for_bit_however_they_were_rounded(odd, save):
    pulses, counts = PULSES.astype(">f4"), COUNTS.astype(int)
    pulses[7, 1], counts[7, 1] = odd, round(odd / 1000)
    found = comes_back(save(spikes=pulses, t=NENGO), stages=["to-events"])["neurons"]["spikes"]
    assert np.array_equal(found.grid()[0], counts)


def test_a_probe_says_what_it_holds_whatever_its_label():
    with nengo.Network(seed=0) as model:
        layer, node = nengo.Ensemble(3, 1, label="lif"), nengo.Node(1, label="input")
        nengo.Probe(layer.neurons, label="v")
        nengo.Probe(layer.neurons, synapse=0.01, label="spikes")
        nengo.Probe(layer.neurons, "voltage", label="state")
        nengo.Probe(node)
    builder = nengo.builder.Model(decoder_cache=nengo.cache.NoDecoderCache())
    with nengo.Simulator(model, model=builder, progress_bar=False) as simulator:
        simulator.run_steps(3)
        assert [grid.kind for _, grid in nirflow.from_nengo(simulator).leaves()] == ["spikes", "signal", "signal", None]


def test_a_lone_grid_comes_back_from_any_layout(save):
    values = np.asfortranarray(np.arange(120, dtype=">i2").reshape(2, 3, 4, 5))
    for axes in ("neuron...,time", "x,time,sample,y"):
        comes_back(save(values), dt=1, axes=axes)
    comes_back(save(arr_0=values[0, 0].T), dt=1, axes="neuron,time", stages=["to-events:counts=true"])
    assert comes_back(save(values[0, 0].T), **GRID, sensor="2x2")["neurons"]["spikes"].neuron_shape == (2, 2)


@pytest.mark.parametrize(
    ("times", "options", "dt", "t0"),
    [
        ({"t": 200 + np.arange(50) * 0.1}, {"time_unit": "ms"}, 1e-4, 0.2),
        ({"t": 200 + np.arange(50) * 0.1}, {"dt": "0.1ms"}, 1e-4, 0.2),
        ({"t_ms": 200 + np.arange(50) * 0.1}, {}, 1e-4, 0.2),
        ({"t": np.arange(50, dtype="f4") * np.float32(0.1)}, {}, 0.1, 0),
        ({"t": np.arange(50) / 30000}, {}, 1 / 30000, 0),
        ({"t": np.arange(50.0)}, {"dt": "0.5ms"}, 5e-4, 0),
        ({"t": np.arange(10, 60)}, {"dt": "0.5ms"}, 5e-4, 0.005),
        ({"t": np.arange(50, dtype="u2") * 250}, {"time_unit": "us"}, 25e-5, 0),
        ({"t": 1_700_000_000.1234 + np.arange(50) * 1e-3}, {}, 1e-3, 1_700_000_000.1234),
        ({"t_ns": 1_700_000_000_123_400_000 + np.arange(50) * 10**6}, {}, 1e-3, 1_700_000_000.1234),
        ({"t_ns": 1_700_000_000_123_400_001 + np.arange(50) * 50}, {"t0": 0}, 5e-8, 0),
        ({"t": np.arange(50) * 1e-3 + np.sin(np.arange(50)) * 2e-5}, {}, 1e-3, 0),
        ({"t": np.arange(50.0) ** 2}, {"dt": "1ms"}, 1e-3, 0),
        ({"dt": np.float32(0.1)}, {"dt": "0.1ms", "t0": 2}, 1e-4, 2),
        ({"t": NENGO, "t_step": np.arange(50)}, {}, 1e-3, 0),
        ({"t": NENGO}, {"t0": "1ms"}, 1e-3, 1e-3),
        ({"t_v": np.arange(50.0), "t_u": NENGO}, {}, 1, 0),
    ],
)
def test_a_file_s_times_give_dt_and_t0_and_are_kept(times, options, dt, t0, save):
    grid = comes_back(save(v=V, **times), axes="time,neuron", **options)["neurons"]["v"]
    assert (grid.dt, grid.t0) == (dt, t0)


@pytest.mark.parametrize(
    ("times", "options", "cause"),
    [
        ({"t": np.arange(50) * 0.1}, {"dt": "5ms"}, "`dt` is not used: the file states 0.1 s"),
        ({"t": np.arange(50) * 0.1}, {"dt": "0.1ms", "time_unit": "s"}, "`dt` is not used"),
        ({"t": np.arange(50) * 0.1}, {"t0": 3}, "`t0` is not used"),
        ({"t_ms": np.arange(50) * 0.1}, {"time_unit": "s"}, "`time_unit` is not used: the file states ms"),
        ({}, {"dt": 1, "time_unit": "ms"}, "`time_unit` is not used"),
        ({"t": np.arange(50)}, {}, "whole numbers of no stated unit"),
        ({"t": np.arange(50.0) ** 2}, {}, "do not rise in even steps"),
        ({"t_ns": 1_700_000_000_123_400_001 + np.arange(50) * 50}, {}, "too late to tell steps"),
        ({"t": NENGO}, {"axes": "neuron,time"}, "`axes` is not used"),
    ],
)
def test_times_that_do_not_fit_are_refused(times, options, cause, save):
    with pytest.raises(DataError, match=cause):
        nirflow.open(save(v=V, **times), **{"axes": "time,neuron"} | options)


def test_a_signal_may_be_named_after_time(save):
    found = nirflow.open(save(time_series=V[:, 0], t=np.arange(50) / 4), axes="time")["neurons"]
    assert (list(found), found["time_series"].dt) == (["time_series"], 0.25)


def test_axes_outrank_those_of_nengo_which_a_square_does_not_show(save):
    square, batch = np.arange(2500.0).reshape(50, 50), np.arange(5000.0).reshape(50, 50, 2)
    assert nirflow.open(path := save(t=NENGO, v=square)).kind == "tensors"
    assert bits(nirflow.open(path, axes="neuron,time")["neurons"]["v"].data[0]) == bits(square.T)
    found = nirflow.open(save(t=NENGO, v=batch), axes="time,sample,neuron")["neurons"]["v"]
    assert bits(found.data) == bits(batch.transpose(1, 0, 2))
    assert bits(nirflow.open(save(t=NENGO, v=square, u=V))["neurons"]["v"].data[0]) == bits(square)


def test_tensors_among_activity_stay_tensors(save, tmp_path):
    paths = [save(v=V), save(kernel=np.ones((2, 2, 2)))]
    results = nirflow.convert(paths, tmp_path / "out", **GRID).results
    assert [result.kind for result in results] == ["recording", "tensors"]
    assert "option-unused" in [found.code for found in results[1].findings]


def test_only_what_can_be_nothing_else_is_a_column(save):
    rest = {"labels": np.arange(4), "gain": np.ones(4), "drive": np.ones(5), "note": np.array("hi"), "ids": np.ones(6)}
    path = save(**{"a/v": np.ones((4, 5, 4)), "b/v": np.ones((4, 5, 5)), "c/v": np.ones((4, 5, 6))}, **rest)
    found = comes_back(path, dt=1, axes="sample,time,neuron")
    assert (list(found.sample_columns), list(found.extras["numpy"])) == (["labels"], ["gain", "drive", "note"])
    assert {node: list(table) for node, table in found.neuron_columns.items()} == {"c": ["ids"]}


@pytest.mark.parametrize("target", ["npz", "h5", "parquet", "csv"])
def test_other_targets_report_only_arrays_that_they_lose(target, save, tmp_path):
    def left_out(source):
        result = nirflow.convert(source, tmp_path / f"t.{target}", verify=True, overwrite=True).results[0]
        return [found.path for found in result.findings if found.code == "left-out" and "laid out" not in found.path]

    assert left_out(save(spikes=PULSES, t=NENGO, dt=0.001)) == []
    lost = left_out(save(spikes=PULSES, t=NENGO, w=np.ones((2, 2))))
    assert len(lost) == ("numpy" not in nirflow.open(tmp_path / f"t.{target}").extras)


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ("select:time=0:0.02", "has the shape"),
        ("select:observables=v", "neurons/spikes is gone"),
        ("cast:dtype=float32,on=*/v", "has the dtype float32"),
    ],
)
def test_a_changed_recording_does_not_go_back(stage, cause, save, tmp_path):
    nirflow.convert(save(spikes=PULSES, v=V, t=NENGO), tmp_path / "t.zarr", stages=[stage])
    with pytest.raises(DataError, match=f"cannot go back.*{cause}"):
        nirflow.convert(tmp_path / "t.zarr", tmp_path / "back", to="source")


def test_additions_and_moved_times_do_not_go_back(save, tmp_path):
    document = nirflow.open(save(np.array([(1, 2.5)], [("x", "i2"), ("t", "f4")])), time_unit="ms")
    events = document["neurons"]["spikes"]
    for tree, cause in [
        ({"spikes": events, "more": events}, "had no neurons/more"),
        ({"spikes": replace(events, time=[0.001])}, "have changed"),
    ]:
        with pytest.raises(DataError, match=cause):
            nirflow.write(evolve(document, tree={"neurons": tree}), tmp_path / "back.npy")


@settings(max_examples=30)
@given(st.data())
def test_any_events_come_back_as_they_were_saved(tmp_path_factory, data):
    choices = {"t": ["i8", ">u4", "f4", ">f8"], "x": ["u1", ">i4", "f4"], "y": [None, "i2"], "p": [None, "?", "i1"]}
    choices |= {"gain": [None, ">f4", ("u1", (2,)), "U2"]}
    fields = [(name, data.draw(st.sampled_from(choices[name]))) for name in data.draw(st.permutations(list(choices)))]
    events = np.zeros(size := data.draw(st.sampled_from([0, 1, 40])), [field for field in fields if field[1]])
    rng = np.random.default_rng(data.draw(st.integers(0, 9)))
    for name in events.dtype.names:
        events[name] = rng.integers(7, size=events[name].shape)
    events["t"] = np.sort(rng.random(size) * 1000)
    if events.dtype["x"].kind == "f":
        events["x"][:1] = -0.0
    if "p" in events.dtype.names:
        events["p"] = rng.choice(data.draw(st.sampled_from([[0, 1], [-1, 1], [1], [-1]])), size)
    options = data.draw(st.sampled_from([{}, {"time_unit": "ms"}, {"time_unit": "s"}]))
    if data.draw(st.booleans()):
        options = options | ({"sensor": "9x8"} if "y" in events.dtype.names else {"neurons": 20})
    path = tmp_path_factory.mktemp("events") / data.draw(st.sampled_from(["a.npy", "a.npz"]))
    np.save(path, events) if path.suffix == ".npy" else np.savez(path, spikes=events, label=3)
    assert comes_back(path, **options)["neurons"]["spikes"].idx.size == size


def test_float32_times_stay_on_their_edges(save):
    events = np.zeros(2000, [("t", "f4"), ("x", "u1")])
    events["t"] = np.arange(2000) / 10
    for options in ({}, {"dt": "0.1ms"}):
        found = comes_back(save(events), time_unit="ms", **options)["neurons"]["spikes"]
        assert found.grid("0.1ms").ravel().tolist() == [1] * 2000


def test_the_sensor_is_given_or_proven_and_never_guessed(save):
    path = save(np.array([(5, 7, 10, 0), (100, 60, 20, 1)], CAMERA))
    found = nirflow.open(path, sensor="320x180", neurons=2 * 180 * 320)["neurons"]["spikes"]
    assert found.neuron_shape == (2, 180, 320)
    assert found.idx.read().tolist() == np.ravel_multi_index([[0, 1], [7, 60], [5, 100]], (2, 180, 320)).tolist()
    assert nirflow.open(path, neurons=2 * 61 * 101)["neurons"]["spikes"].neuron_shape == (2, 61, 101)
    for options, cause in [
        ({"neurons": 2 * 180 * 320}, "does not fix the sensor's shape.*give `sensor`"),
        ({"neurons": 100}, "is not the size of a sensor.*give `sensor`"),
        ({"sensor": "100x180"}, "outside `sensor=.?100x180.?`: they reach x = 100"),
        ({"sensor": "320x180", "neurons": 7}, "`neurons` is not used"),
    ]:
        with pytest.raises(DataError, match=cause):
            nirflow.open(path, **options)


def test_one_polarity_is_an_axis_unless_neurons_says_otherwise(save):
    line = [("t", int), ("x", int), ("p", int)]
    one, both = (save(np.array([(5, 3, 1), (9, 0, polarity)], line)) for polarity in (1, 0))
    for options, first in (({}, 4 + 3), ({"sensor": "64x1"}, 64 + 3)):
        assert [nirflow.open(path, **options)["neurons"]["spikes"].idx[0] for path in (one, both)] == [first] * 2
    assert comes_back(one, neurons=700)["neurons"]["spikes"].idx[0] == 3


@pytest.mark.parametrize("name", ["spike_times", "spikes.times", "spikeTimes_sec", "spike_clusters"])
def test_a_list_of_spike_times_is_no_grid(name, save, tmp_path):
    np.save(path := tmp_path / f"{name}.npy", times := np.array([[300], [4500]], "u8"))
    for source in (path, save(**{name: times})):
        with pytest.raises(DataError, match="spike times, and no grid"):
            nirflow.open(source, **GRID)
    assert nirflow.open(save(**{name: times})).kind == "tensors"


def test_a_flipped_bit_stops_validation_and_exports(save, tmp_path):
    content = bytearray((path := save(v=np.ones((4000, 50)))).read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content)
    assert "v.npy is damaged" in nirflow.validate(path, **GRID).results[0].reason
    with pytest.raises(DamageError, match="v.npy is damaged"):
        nirflow.export(path, tmp_path / "all.zarr", **GRID)


def calls_in(work):
    """Counts the lines of Python that this thread runs, which a busy machine does not change."""
    counter = itertools.count()

    def trace(*_):
        next(counter)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(counter)


def test_work_grows_in_step_with_the_number_of_arrays(save, tmp_path):
    def work(count):
        members = {f"l{n}/v{n}": V for n in range(count)} | {f"t_v{n}": NENGO for n in range(count)}
        path, target = save(**members, **{f"w{n}": np.ones(7) for n in range(count)}), tmp_path / f"{count}.npz"
        document = nirflow.open(path)
        steps = lambda: nirflow.open(path), lambda: nirflow.write(document, target), lambda: nirflow.open(target)
        return np.array([calls_in(step) for step in steps])

    work(1)
    assert (work(120) < 11 * work(12)).all()


@pytest.mark.parametrize(
    "numbers", [{"dt": 0.001, "t0": 0.5}, {"dt_ms": 1, "t0_ms": 500}, {"dt_ms": 1.0, "t_start": 500}]
)
def test_a_file_s_own_dt_and_start_are_taken(numbers, save):
    source = save(v=np.ones((4, 2)), **numbers)
    grid = comes_back(source, axes="time,neuron")["neurons"]["v"]
    assert (grid.dt, grid.t0) == (0.001, 0.5)
    for name in ("dt", "t0"):
        with pytest.raises(nirflow.DataError, match=f"`{name}` is not used"):
            nirflow.open(source, axes="time,neuron", **{name: "2ms"})
