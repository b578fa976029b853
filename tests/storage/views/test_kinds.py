"""Reading, `Dataset` and the stages count spikes and average signals, and ask where nothing says which it is."""

import math
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import nirflow
from nirflow.storage.arrays.base import ByteBudget
from nirflow.storage.model.padding import pad
from nirflow.storage.parallel.executor import InlineExecutor
from nirflow.storage.views.event_batches import extremes
from nirflow.storage.views.grid_to_events import to_events
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.stages.base import StageContext
from nirflow.tasks.stages.specs import from_record
from support import SOAK, bits

ASKS = '`spikes="NAME"` or `signals="NAME"`'


def column(*values, kind=None, dtype=None):
    return nirflow.Grid(np.array(values, dtype).reshape(1, -1, 1), "1ms", kind=kind)


def events_of(grid):
    return to_events(grid, None, InlineExecutor(), 2**20, ByteBudget(0))


def readings_of(values):
    """Every cell as an event of a signal that knows of no grid."""
    _, steps, neurons = np.indices(values.shape).reshape(3, -1)
    offsets, times = np.arange(len(values) + 1) * values[0].size, steps / 1000
    columns = {"idx": neurons, "time": times, "value": values.ravel(), "offsets": offsets}
    end = values.shape[1] / 1000
    return nirflow.Events(
        **columns, n_neurons=values.shape[2], t_max=end, kind="signal", bounds=(4, extremes(times, 4))
    )


def staged(item, folder, *stages, name="x"):
    result = nirflow.write({"n": {name: item}}, folder / "t.zarr", stages=stages, verify=True, overwrite=True)
    return nirflow.open(folder / "t.zarr")["n"], result


@settings(max_examples=60 if SOAK else 25)
@given(
    tenths=st.sampled_from([1, 3, 4, 10, 15, 20, 37, 70, 900]),
    rule=st.sampled_from([None, "mean", "max", "min"]),
    dtype=st.sampled_from(["i1", "f4", "f8"]),
    start=st.integers(0, 9),
    slab=st.sampled_from([48, 2**21]),
)
def test_a_signal_is_averaged_by_time_and_held_in_every_form(tenths, rule, dtype, start, slab):
    values = np.random.default_rng(0).integers(-3, 2, (2, 42, 3)).astype(dtype)
    fine = np.split(values.repeat(10, axis=1), range(tenths, 420, tenths), axis=1)
    expected = np.stack([getattr(part.astype(float), rule or "mean")(axis=1) for part in fine], axis=1)
    grid, dt = nirflow.Grid(values, "1ms", kind="signal"), tenths / 10_000
    forms = [grid, events_of(grid), readings_of(values)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nirflow.storage.arrays.base.SLAB", slab)
        patch.setattr("nirflow.storage.views.event_batches.AT_ONCE", slab)
        for item in forms:
            found = item.grid(dt, time=(start * dt, None), neurons=[2, 0], reduce=rule)
            np.testing.assert_allclose(found, expected[:, start:, [2, 0]], atol=1e-6)


def test_the_stage_dask_and_a_dataset_average_as_reading_does(tmp_path):
    v = column(-60.0, -63, 0, kind="signal")
    for item in (v, events_of(v), readings_of(v[:])):
        node, result = staged(item, tmp_path, "to-grid:dt=1.5ms")
        found = [node["x"], item.to_dask("1.5ms").compute(), nirflow.Dataset(item, dt="1.5ms")[0]]
        assert [np.ravel(one).tolist() for one in found] == [pytest.approx([-61, -21])] * 3
        assert node["x"].kind == "signal" and not result.findings
    assert bits(column(-65.3, 0.1, kind="signal").grid("0.3ms")[0, :3, 0]) == bits([-65.3] * 3)


def test_a_signal_has_no_value_before_its_first_reading():
    late = nirflow.Events(idx=[0], time=[0.002], value=[-70], offsets=[0, 1], n_neurons=1, t_max=0.004, kind="signal")
    np.testing.assert_array_equal(late.grid("1ms").ravel(), [np.nan, np.nan, -70, -70])


@pytest.mark.parametrize("name", ["t.h5", "t.csv", "t.parquet", "t.npz"])
def test_a_signals_zeros_come_back_from_any_format(name, tmp_path):
    nirflow.write({"n": {"v": column(0.5, 0, 2)}}, tmp_path / name, stages=["to-events"])
    v = nirflow.open(tmp_path / name)["n"]["v"]
    for item in (v, staged(v, tmp_path, "select:samples=0", name="v")[0]["v"]):
        assert item.grid("1ms").ravel().tolist() == [0.5, 0, 2]


def test_what_is_unknown_is_asked_for_only_where_it_matters(tmp_path):
    unknown = column(0.5, 1.5)
    nirflow.write({"n": {"x": unknown}}, tmp_path / "t.h5", stages=["to-events"])
    for item in (
        unknown,
        events_of(unknown),
        replace(events_of(unknown), kind=None),
        nirflow.open(tmp_path / "t.h5")["n"]["x"],
    ):
        assert item.grid("1ms").ravel().tolist() == item.events().value.tolist() == [0.5, 1.5]
        assert [item.grid("2ms", reduce=rule).item() for rule in ("sum", "mean")] == [2, 1]
        with pytest.raises(nirflow.DataError, match=f"{ASKS}.*kind=.*reduce="):
            item.grid("2ms")
        with pytest.raises(nirflow.DataError, match=ASKS):
            staged(item, tmp_path, "to-grid:dt=2ms")
    with pytest.raises(nirflow.DataError, match=ASKS):
        nirflow.Dataset(unknown, dt="0.5ms")
    assert unknown.grid("0.5ms", reduce="mean").ravel().tolist() == [0.5, 0.5, 1.5, 1.5]


def test_whole_numbers_of_unknown_kind_are_asked_about_before_they_become_events(tmp_path):
    counts = column(0, 1, 2)
    for work in (lambda: counts.events(time=(0, "1ms")), lambda: staged(counts, tmp_path, "to-events")):
        with pytest.raises(nirflow.DataError, match=f"{ASKS}.*counts="):
            work()
    assert len(events_of(replace(counts, kind="signal")).events(counts=True).idx) == 3


def test_only_an_array_that_is_all_0_and_1_is_spikes(tmp_path):
    values = np.zeros((3, 2**17, 4), "f4")
    values[:, :2] = 1
    node, _ = staged(nirflow.Grid(values, 1e-3), tmp_path, "to-grid:dt=2ms")
    assert (node["x"][0, 0, 0], node["x"].kind) == (2, "spikes")
    values[-1, -1, -1] = 0.5
    with pytest.raises(nirflow.DataError, match=ASKS):
        nirflow.Grid(values, 1e-3).grid("2ms", samples=0)
    assert column(1, 1, kind="signal").grid("2ms").item() == 1


def test_the_records_of_version_one_replay_as_they_ran():
    document = nirflow.Document("recording", {"n": {"v": column(2, 3, kind="signal"), "x": column(2, 3)}})

    def replayed(name, **options):
        stage = from_record({"name": name, "version": 1, "options": options})
        return stage.run(document, StageContext(Engine("1GiB", 1), ByteBudget(0)), {})["n"]

    assert replayed("to-grid", dt=0.002, reduce="sum", clip=False)["v"][:].item() == 5
    assert replayed("to-events")["x"].idx.size == 5


@pytest.mark.parametrize(
    ("stage", "kind"),
    [
        (nirflow.stage(lambda x: x * 0.5), "unknown"),
        ("scale:offset=-0.5", "unknown"),
        ("eden:bits=2", "unknown"),
        ("scale:factor=0.5", "spikes"),
        ("cast:dtype=uint8", "spikes"),
        ("gzip", "spikes"),
        ("to-grid:dt=2ms,reduce=max", "spikes"),
        ("to-grid:dt=2ms,reduce=mean", "signal"),
    ],
)
def test_spikes_stay_spikes_only_where_that_is_true(stage, kind, tmp_path):
    assert staged(column(*[0.0, 1, 1, 0, 1] * 50), tmp_path, stage, name="spikes")[0]["spikes"].kind == kind


def test_an_offset_is_refused_where_it_would_miss_the_zeros(tmp_path):
    with pytest.raises(nirflow.DataError, match="offset would miss"):
        staged(column(0.5, 0), tmp_path, "to-events", "scale:offset=-65", name="v")


def test_a_dataset_counts_spikes_and_averages_voltages_and_masks_its_labels():
    spikes = nirflow.Grid(np.ones((4, 10, 1), bool), 1e-3)
    v = nirflow.Grid(np.arange(4.0).repeat(10).reshape(4, 10, 1), 1e-3, kind="signal")
    batch = nirflow.Dataset(spikes, v, labels=[0, 10, 20, 30], dt="10ms")[np.arange(4) >= 2]
    assert [part.ravel().tolist() for part in batch] == [[10, 10], [2, 3], [20, 30]]


@pytest.mark.parametrize(("most", "dtype"), [(255, "u1"), (256, "u2"), (70_000, "u4")])
def test_a_dataset_has_one_dtype_that_holds_its_counts(most, dtype):
    counts = np.zeros((3, 4, 2), "i4")
    counts[0, 0, 0], counts[1, ::2], counts[2, :2, 1] = 1, 200, (most - 9, 9)
    grid = nirflow.Grid(counts, 1e-3, kind="spikes")
    expected = counts.reshape(3, 2, 2, 2).sum(axis=2).astype(dtype)
    for item in (grid, events_of(grid), pad(events_of(grid))):
        assert [bits(sample) for sample in nirflow.Dataset(item, dt="2ms")] == [bits(sample) for sample in expected]


def test_a_drifting_clock_is_named_until_dt_is_given(tmp_path):
    steps = np.arange(1000, 200_000, 1000)
    times = np.cumsum(np.full(200_000, 1e-4))[steps - 1]
    spikes = nirflow.Events(idx=steps * 0, time=times, offsets=[0, len(steps)], n_neurons=1, t_max=20.0)
    with pytest.warns(UserWarning, match='`dt="0.0001"`'):
        assert (np.flatnonzero(spikes.grid(1e-4)) != steps).any()
    assert [finding.code for finding in staged(spikes, tmp_path, "to-grid:dt=0.1ms")[1].findings] == ["clock-drift"]
    assert '`dt="0.0001"`' in nirflow.compare(*[{"n": {"x": spikes}}] * 2, step=1e-4).notes[0]
    staged(spikes, tmp_path)
    with warnings.catch_warnings(action="error"):
        assert bits(np.flatnonzero(nirflow.open(tmp_path / "t.zarr", dt=1e-4)["n"]["x"].grid())) == bits(steps)
        for other in (steps * 1e-4, times - 3e-5 * (steps % 7000 == 0)):
            assert replace(spikes, time=other).grid(1e-4).sum() == len(steps)


@pytest.mark.parametrize("dt", [[1], {}, 1j, True, np.timedelta64(1, "ns"), "soon", b"1", np.ones(2)])
def test_a_dt_that_is_no_time_is_a_wrong_call(dt):
    grid = column(0, 1)
    assert grid.dt == 0.001
    for call in (
        lambda: nirflow.Grid(grid, dt),
        lambda: grid.grid(dt),
        lambda: nirflow.Dataset(grid, dt=dt),
        lambda: nirflow.stage("to-grid", dt=dt),
    ):
        with pytest.raises(nirflow.UsageError, match=r"dt: .* is not a time"):
            call()


def test_an_option_that_is_unknown_or_cannot_apply_is_refused_by_name(tmp_path):
    bare = events_of(column(0, 1))
    for call in (bare.grid, bare.to_dask, bare.events, lambda **options: nirflow.Dataset(bare, **options)):
        with pytest.raises(nirflow.UsageError, match="no option 'td'"):
            call(td=math.pi)
    for call in (bare.grid, lambda **options: nirflow.Dataset(bare, **options)):
        with pytest.raises(nirflow.UsageError, match="reduce=max cannot apply"):
            call(reduce="max")
    with pytest.raises(nirflow.DataError, match="reduce=max cannot apply"):
        staged(bare, tmp_path, "to-grid:reduce=max")
    with pytest.raises(nirflow.UsageError, match="dtype is one of"):
        nirflow.Dataset(bare, dtype="flaot")
    assert len(nirflow.Dataset(bare, column(0.5, 1), reduce="max")[0]) == 2


@pytest.mark.parametrize("target", ["t.zarr", "t.h5", "t.npz", "t.parquet", "t.csv"])
def test_a_signals_zeros_count_in_every_format_that_holds_its_events(target, tmp_path):
    signal = nirflow.Grid(np.array([0, 2.5, 0, 1, 0, 0]).reshape(1, 6, 1), 1e-3)
    nirflow.write({"l": {"v": signal}}, tmp_path / target, stages=["to-events"], verify=True)
    nirflow.convert(tmp_path / target, tmp_path / "again.zarr", verify=True)
    for events in (nirflow.open(tmp_path / name)["l"]["v"] for name in (target, "again.zarr")):
        assert events.grid().ravel().tolist() == [0, 2.5, 0, 1, 0, 0]
        assert events.grid("2ms").ravel().tolist() == [1.25, 0.5, 0]


@pytest.mark.parametrize("stages", [[], ["to-events"]])
@pytest.mark.parametrize("height", [1000.0, 999.99994])
def test_spikes_of_the_height_one_over_dt_are_counted_and_a_current_is_not(height, stages, tmp_path):
    counts = np.array([1, 0, 2, 1], "f4").reshape(1, 4, 1)
    layer = dict.fromkeys(("spikes", "current"), nirflow.Grid(counts * np.float32(height), 1e-3))
    nirflow.write({"l": layer}, tmp_path / "t.h5", stages=stages)
    stored = nirflow.open(tmp_path / "t.h5")["l"]
    assert np.array_equal(stored["spikes"].grid(), layer["spikes"].data[...])
    assert stored["spikes"].grid("2ms").ravel().tolist() == [1, 3]
    assert np.allclose(stored["current"].grid("2ms").ravel(), [500, 1500])
    found = nirflow.compare({"l": {"spikes": layer["spikes"]}}, {"l": {"spikes": nirflow.Grid(counts, 1e-3)}})
    assert (found.score, found["l/spikes"].spikes.counts.matched) == (1, 4)


def test_readings_of_a_signal_hold_on_also_when_their_clock_is_given(tmp_path):
    (path := tmp_path / "v.csv").write_text("time_ms,neuron,value\n0,0,-70\n3,0,-60\n")
    for options in ({}, {"dt": "1ms"}):
        readings = nirflow.open(path, signal="values", t_max="5ms", **options)["neurons"]["values"]
        assert readings.grid("1ms").ravel().tolist() == [-70, -70, -70, -60, -60]


READINGS = {"idx": [0, 0], "time": [0, 0.003], "value": [-70.0, -60], "offsets": [0, 2], "n_neurons": 1, "t_max": 0.005}


@pytest.mark.parametrize("target", ["t.h5", "t.npz", "t.parquet", "t.csv"])
def test_readings_hold_on_in_every_format(target, tmp_path):
    nirflow.write({"l": {"v": nirflow.Events(**READINGS)}}, tmp_path / target, verify=True)
    assert nirflow.convert(tmp_path / target, tmp_path / "t.zarr", verify=True).results[0].full_copy == (
        target in ("t.h5", "t.npz")
    )
    for name in (target, "t.zarr"):
        assert nirflow.open(tmp_path / name)["l"]["v"].grid("1ms").ravel().tolist() == [-70, -70, -70, -60, -60]
    with pytest.raises(nirflow.DataError, match="would lose those that came before it"):
        nirflow.export(tmp_path / target, tmp_path / "late.zarr", time="2ms:5ms")


def test_compare_counts_the_values_of_events(tmp_path):
    def table(name, *counts):
        rows = "".join(f"{step},0,{count}\n" for step, count in enumerate(counts))
        (tmp_path / name).write_text(f"time_ms,neuron,spikes\n{rows}")
        return tmp_path / name

    (tmp_path / "list.csv").write_text("time_ms,neuron\n0,0\n2,0\n2,0\n")
    assert nirflow.compare(table("a.csv", 1, 0, 2), tmp_path / "list.csv", step="1ms").score == 1
    assert nirflow.compare(table("a.csv", 1, 0, 2), table("silent.csv", 0, 0, 0), step="1ms").score == 0
    pulses = {"l": {"spikes": nirflow.Grid(np.array([1000.0, 0, 3000]).reshape(1, 3, 1), 1e-3)}}
    nirflow.write(pulses, tmp_path / "events.zarr", stages=["to-events"])
    assert nirflow.compare(pulses, tmp_path / "events.zarr")["l/spikes"].spikes.counts.matched == 4


@pytest.mark.parametrize(("other", "expected"), [(1.0, [1, 1]), (0.0, [1000, 0]), (2000.0, [1000, 2000])])
def test_an_export_has_its_spikes_on_one_scale(other, expected, tmp_path):
    for name, height in (("a", 1000.0), ("b", other)):
        nirflow.write({"l": {"spikes": nirflow.Grid(np.full((1, 1, 1), height), 1e-3)}}, tmp_path / f"{name}.h5")
    nirflow.export(tmp_path / "*.h5", tmp_path / "all.zarr", verify=True)
    assert nirflow.open(tmp_path / "all.zarr")["l"]["spikes"].grid().ravel().tolist() == expected


def test_a_dataset_does_not_pair_steps_of_different_times():
    early, late = (nirflow.Grid(np.arange(4.0).reshape(1, 4, 1), 1e-3, t0) for t0 in (0, 0.002))
    with pytest.raises(nirflow.UsageError, match=r"time=\(0.002, None\)"):
        nirflow.Dataset(early, late)
    assert [x.ravel().tolist() for x in nirflow.Dataset(early, late, time=(0.002, 0.004))[0]] == [[2, 3], [0, 1]]
