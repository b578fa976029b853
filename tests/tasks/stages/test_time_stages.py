import json
import math
from fractions import Fraction

import ml_dtypes
import nir
import numpy as np
import pytest
import zarr
from hypothesis import given, settings, strategies as st

import nirflow
from nirflow.storage.parallel.executor import InlineExecutor
from nirflow.storage.views import grid_to_events
from support import bits, cli, files, one_observable

inf = np.inf


def padded(idx, time, t_max, value=None, neurons=2):
    columns = {"idx": np.array(idx), "time": np.asarray(time), "value": value and np.array(value)}
    return nirflow.PaddedEvents(**columns, n_neurons=neurons, t_max=t_max)


def staged(item, folder, *stages, name="t.zarr", **options):
    result = nirflow.write({"lif": {"x": item}}, folder / name, stages=stages, verify=True, **options)
    return nirflow.open(folder / name)["lif"]["x"], result


@pytest.mark.parametrize("dt", [1e-3, 1e-4, 0.1])
@pytest.mark.parametrize("middle", ["events.zarr", "events.h5"])
def test_a_spike_in_each_of_a_million_steps_stays_in_its_step(dt, middle, tmp_path):
    grid = np.ones((1, 1_000_000, 1), bool)
    events, _ = staged(nirflow.Grid(grid, dt), tmp_path, "to-events", name=middle)
    assert bits(events.events(0).time) == bits(np.arange(1_000_000) * dt)
    back, result = staged(events, tmp_path, f"to-grid:dt={dt}")
    assert np.array_equal(back.data.read(), grid) and back.dt == dt
    assert result.stages[0]["applied"] == {"lif/x": {"events": 1_000_000, "merged": 0, "clipped": 0}}


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (padded([[0]], [[0.25]], 0.3), [0, 0, 1]),
        (padded([[0]], [[0.3]], 0.3), [0, 0, 1]),
        (padded([[0]], np.array([[0.3]], "f4"), 0.3), [0, 0, 1]),
        (padded([[0]], [[0.3]], np.float32(0.3)), [0, 0, 1]),
        (padded([[0]], [[0.35]], 0.35), [0, 0, 0, 1]),
        (padded([[0, 0, 0]], [[0.11, 0.12, 0.13]], 0.3), [0, 3, 0]),
        (padded([[0, 0]], [[0.11, 0.12]], 0.3, [[2.0, 3.0]]), [0, 5.0, 0]),
        (padded([[-1, 0, -1, 0]], [[inf, 0.2, 0.0, 0.0]], 0.3), [1, 0, 1]),
        (padded([[0] * 70_000], [[0.1] * 70_000], 0.2), [0, 70_000]),
    ],
)
def test_the_same_rule_holds_on_reading_and_in_the_stage(events, expected, tmp_path):
    assert events.grid(0.1)[0, :, 0].tolist() == expected
    assert events.to_dask("100ms").compute()[0, :, 0].tolist() == expected
    grid, result = staged(events, tmp_path, "to-grid:dt=100ms")
    assert grid.data[0, :, 0].tolist() == expected
    assert result.stages[0]["applied"]["lif/x"]["merged"] == len(events.events(0).idx) - np.count_nonzero(expected)


@pytest.mark.parametrize("time", [-0.05, -1e-9, 0.3000001, 0.36, inf])
def test_an_event_outside_the_recording_is_an_error_unless_clipped_and_counted(time, tmp_path):
    events = padded([[0, -1], [1, 0]], [[0.1, inf], [0.0, time]], 0.3)
    with pytest.raises(nirflow.DataError, match=f"sample 1, position 1 has the time {time}, outside"):
        events.grid(0.1)
    with pytest.raises(nirflow.DataError, match="to-grid on lif/x: sample 1, position 1"):
        staged(events, tmp_path, "to-grid:dt=0.1")
    grid, result = staged(events, tmp_path, "to-grid:dt=0.1,clip=true")
    assert grid.data.read().sum() == events.grid(0.1, clip=True).sum() == 2
    assert result.stages[0]["applied"]["lif/x"] == {"events": 2, "merged": 0, "clipped": 1}


@pytest.mark.parametrize(("idx", "time"), [(99, 0.1), (-2, 0.1), (0, np.nan)])
def test_what_is_in_no_cell_is_an_error_even_when_clipping(idx, time):
    with pytest.raises(nirflow.DataError, match="sample 0, position 1"):
        padded([[0, idx]], [[0.1, time]], 0.3).grid(0.1, clip=True)


def test_float16_is_widened_and_taken_at_face_value(tmp_path):
    events = padded([[0, 0, 0]], np.array([[0, 0.001833, 0.7007]], "f2"), 1.0)
    assert events.events(0, unit="us").time.round(2).tolist() == [0, 1832.96, 700683.59]
    with pytest.warns(UserWarning, match="float16 times up to 1.0 s are too coarse"):
        assert np.flatnonzero(events.grid("1us")[0, :, 0]).tolist() == [0, 1832, 700683]
    assert [finding.code for finding in staged(events, tmp_path, "to-grid:dt=1ms")[1].findings] == ["coarse-time"]


def test_real_counts_come_back(samples, tmp_path):
    counts = np.load(samples / "npy/speck_activity.npy")
    events, _ = staged(spikes := nirflow.Grid(counts, 1e-3, kind="spikes"), tmp_path, "to-events", name="events.zarr")
    assert (events.idx.size, events.value, len(spikes.events().idx)) == (104_661, None, 104_661)
    assert bits(staged(events, tmp_path, "to-grid")[0].data) == bits(counts)


@pytest.mark.parametrize(
    ("values", "kind", "counts", "count", "valued"),
    [
        ([2, 0, 300], "spikes", None, 302, False),
        ([2.0, 0, 301], "spikes", None, 303, False),
        ([1000.0, 0, 1000], "spikes", None, 2, True),
        ([0.5, 0, 2], "spikes", None, 2, True),
        ([0.0, 0, 0], "spikes", None, 0, False),
        ([2, 0, 1], "signal", None, 2, True),
        ([1.0, -0.0, 0], "signal", None, 2, True),
        ([0, 0, 0], "signal", None, 0, True),
        ([True, False, True], "signal", None, 2, True),
        ([1.0, 0, 1], None, None, 2, False),
        ([1000.0, 0, 1000], None, None, 2, True),
        ([-1, 0, 2], None, None, 2, True),
        ([0.5, np.nan, 0], None, None, 2, True),
        ([10**9, 0, 1], None, None, 2, True),
        ([2, 0, 1], None, False, 2, True),
        ([1000.0, 0, 0], None, True, 1000, False),
    ],
)
def test_cells_are_counts_or_values(values, kind, counts, count, valued, tmp_path):
    grid = nirflow.Grid(np.array(values).reshape(1, 3, 1), 0.1, kind=kind)
    events, _ = staged(grid, tmp_path, nirflow.stage("to-events", counts=counts))
    for found in (events, grid.events(counts=counts)):
        assert (found.idx.size, found.value is not None) == (count, valued)
    assert bits(events.grid()) == bits(grid)
    assert events.kind == (kind or ("unknown" if valued else None))


@settings(max_examples=30)
@given(
    shape=st.sampled_from(
        [(0, 5, 3), (2, 0, 3), (3, 5, 0), (1, 40_000, 64), (300, 70, 90), (5, 300, 4, 9, 31), (2, 3, 300_000)]
    ),
    dtype=st.sampled_from(["?", "u1", "f4", "i2"]),
    activity=st.sampled_from([0, 0.0001, 0.3]),
    t0=st.sampled_from([0.0, 1e-3, 0.0123]),
    middle=st.sampled_from(["e.zarr", "e.h5"]),
)
def test_grid_to_events_to_grid_is_identical_in_any_memory(tmp_path_factory, shape, dtype, activity, t0, middle):
    folder, random = tmp_path_factory.mktemp("time"), np.random.default_rng(0)
    values = random.integers(1, 4, shape) if dtype != "f4" else random.standard_normal(shape)
    grid = np.where(random.random(shape) < activity, values, 0).astype(dtype)
    source, _ = staged(nirflow.Grid(grid, 1e-3, t0, None if dtype == "f4" else "spikes"), folder, name="g.zarr")
    found = []
    for memory in ("256MiB", "1GiB"):
        events, _ = staged(source, folder / memory, "to-events", name=middle, memory=memory)
        back, result = staged(events, folder / memory, "to-grid:dt=1ms", memory=memory)
        assert np.array_equal(back.data.read().reshape(shape), grid) and back.t0 == t0
        assert middle == "e.h5" or bits(back.data) == bits(grid)
        found.append(([bits(column) for column in events.events()], result.stages))
    assert found[0] == found[1]
    assert found[0][0][:2] == [bits(column) for column in source.events()][:2]


@pytest.mark.parametrize("rule", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("dt", ["0.003", "0.0025", "0.0004", "7", "100"])
def test_a_grid_of_spikes_takes_another_dt(rule, dt, tmp_path):
    grid = np.random.default_rng(0).integers(-3, 4, (2, 20_000, 40)).astype("f4")
    steps = np.array([math.floor(k * Fraction("0.001") / Fraction(dt)) for k in range(20_000)])
    expected = np.zeros((2, math.ceil(20 / Fraction(dt)), 40))
    for step, group in zip(np.unique(steps), np.split(grid, np.flatnonzero(np.diff(steps)) + 1, axis=1)):
        expected[:, step] = getattr(group, rule)(axis=1)
    graded = nirflow.Grid(grid, 1e-3, kind="spikes")
    rebinned, result = staged(graded, tmp_path, f"to-grid:dt={dt},reduce={rule}", memory="200MiB")
    assert np.allclose(rebinned.data.read(), expected, atol=1e-6)
    assert bits(graded.grid(dt, reduce=rule)) == bits(rebinned.data)
    cells = (
        {(s, steps[t], n) for s, t, n in zip(*(axis.tolist() for axis in np.nonzero(grid)))} if rule == "sum" else None
    )
    assert cells is None or result.stages[0]["applied"]["lif/x"]["merged"] == np.count_nonzero(grid) - len(cells)


def test_spikes_that_share_a_coarser_step_are_counted_in_either_form(tmp_path):
    grid = nirflow.Grid(np.ones((1, 1000, 2), bool), 1e-3)
    events, _ = staged(grid, tmp_path, "to-events")
    for item in (grid, events):
        assert item.grid("300ms")[0, :, 0].tolist() == [300, 300, 300, 100]
        assert bits(item.grid("10ms")) == bits(np.full((1, 100, 2), 10, "u1"))


def test_the_command_line_reports_what_stages_did_and_verify_replays_them(recording_file, tmp_path):
    stages = ["--stage", "to-events:on=lif1/spikes", "--stage", "TO-GRID: dt = 50 ms, on = output"]
    result = cli("convert", recording_file, tmp_path / "t.zarr", *stages)
    spikes = nir.read_data(recording_file).nodes["lif1"].observables["spikes"].data
    merged = spikes.sum() - spikes.reshape(12, 4, 50, 40).any(axis=2).sum()
    assert result.output.splitlines()[1:] == [
        f"  to-events lif1/spikes: {spikes.sum():,} events",
        f"  to-grid output/spikes: {spikes.sum():,} events, {merged} merged, 0 clipped",
        "  not a full copy: the stage to-grid does not keep all of its input",
    ]
    assert (
        cli("convert", recording_file, tmp_path / "t.zarr", *stages).output.splitlines()[1:]
        == result.output.splitlines()[1:]
    )
    assert "made with other options" in cli("convert", recording_file, tmp_path / "t.zarr", *stages[:2]).output
    (verified,) = json.loads(
        cli("verify", tmp_path / "t.zarr", "--against", recording_file, "--allow-partial", "--json").stdout
    )["results"]
    assert verified["verified"] and not verified["full_copy"]
    group = zarr.open_group(tmp_path / "t.zarr")["lif1/spikes"]
    assert (group.attrs["seconds_per_tick"], group["time"][...].tolist()) == (0.001, np.nonzero(spikes)[1].tolist())


def test_exported_events_are_what_nir_makes_itself(recording_file, tmp_path):
    nirflow.convert(recording_file, tmp_path / "e.h5", stages=["to-events:on=spikes"])
    nodes = nir.read_data(tmp_path / "e.h5").nodes
    ours, theirs = nodes["lif1"].observables["spikes"], nodes["output"].observables["spikes"]
    assert bits(ours.time) == bits(theirs.time) and bits(np.sort(ours.idx)) == bits(np.sort(theirs.idx))
    assert (ours.n_neurons, ours.t_max) == (theirs.n_neurons, theirs.t_max)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("to-evnts", "to-events, to-grid"),
        ("to-grid:td=1ms", "its options are on, dt"),
        ("to-grid:dt=-1", "positive"),
        ("to-grid:dt=0,5ms", "decimals take a point"),
        ("to-grid:reduce=avg", "the rules are"),
        ("to-grid:clip=maybe", "true or false"),
    ],
)
def test_a_wrong_stage_is_a_wrong_call(spec, message, recording_file, tmp_path):
    result = cli("convert", recording_file, tmp_path / "out/t.zarr", "--stage", spec)
    assert result.exit_code == 2 and message in result.output and not files(tmp_path / "out")


def test_a_pattern_that_matches_nothing_is_reported(tmp_path):
    recording = one_observable(nir.TimeGriddedData(np.ones((1, 2, 2), bool), 0.1))
    result = nirflow.write(recording, tmp_path / "t.zarr", stages=["to-events:on=*/spks"])
    assert [(finding.code, finding.path) for finding in result.findings] == [("stage-unused", "*/spks")]


def test_verifying_holds_to_events_to_its_claim(monkeypatch, tmp_path):
    original = grid_to_events.occupied
    monkeypatch.setattr(grid_to_events, "occupied", lambda values: (original(values)[0][1:], None))
    with pytest.raises(nirflow.DataError, match="do not give the grid back"):
        staged(nirflow.Grid(np.ones((1, 2, 2), bool), 0.1), tmp_path, "to-events")


@pytest.mark.parametrize(
    ("edit", "expected"),
    [("scale:factor=10", np.array([-1000, 30, 0], "f4")), ("cast:dtype=float16", np.array([-100, 3, 0], "f2"))],
)
def test_events_forget_their_grids_dtype_when_their_values_are_edited(edit, expected, tmp_path):
    grid = nirflow.Grid(np.array([-100, 3, 0], "i1").reshape(1, 3, 1), 0.01)
    assert bits(staged(grid, tmp_path, "to-events", f"{edit},on=x", "to-grid")[0].data[0, :, 0]) == bits(expected)


def test_no_events_at_all(tmp_path):
    events = nirflow.Events(idx=[], time=[], offsets=[0, 0], n_neurons=2, t_max=0.02)
    assert staged(events, tmp_path, "to-grid:dt=10ms", strict=True)[0].data.read().tolist() == [[[0, 0], [0, 0]]]


@pytest.mark.parametrize("kind", ["spikes", "signal"])
@pytest.mark.parametrize("dtype", ["?", ">i2", "u8", "f2", ">f4", "c8", ml_dtypes.bfloat16])
def test_stored_events_give_their_grid_back(dtype, kind, tmp_path):
    values = np.random.default_rng(0).integers(0, 3, (2, 7, 2, 3)).astype(dtype)
    events, _ = staged(nirflow.Grid(values, 1e-3, 0.0123, kind), tmp_path, "to-events")
    back = grid_to_events.grid_of(events, InlineExecutor())
    assert (bits(back.data), back.dt, back.t0, back.kind) == (bits(values), 1e-3, 0.0123, kind)


def test_only_lossless_stages_and_functions_that_add_keep_their_source():
    stages = ["to-events", "to-grid", nirflow.stage(np.negative), nirflow.stage(np.negative, into="minus")]
    assert [nirflow.stage(item).keeps_source for item in stages] == [True, False, False, True]
