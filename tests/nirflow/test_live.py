import os
import signal
import subprocess
import sys

import nengo
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import nirflow
from benchmarks.race import peak_memory
from nirflow import DamageError, DataError, TargetError, UsageError
from support import SOAK, bits, files, outside_view

VALUES = np.random.default_rng(0).normal(size=(12, 20, 2, 3)).astype("f4")


def batch(values):
    return {"lif": {"v": values}}


def stored(url):
    return bits(nirflow.open(url)["lif"]["v"].data)


def interrupted(url, *parts, **options):
    with pytest.raises(ZeroDivisionError) as caught, nirflow.record(url, dt=1e-3, **options) as recorder:
        for part in parts:
            recorder.append(batch(part))
            recorder.flush()
        raise ZeroDivisionError
    return caught.value


@settings(max_examples=40 if SOAK else 10)
@given(st.data())
def test_any_cutting_into_batches_steps_and_flushes_gives_the_whole(tmp_path_factory, data):
    def cuts(size):
        edges = [0, *sorted(data.draw(st.sets(st.integers(1, size - 1), max_size=3))), size]
        return list(map(slice, edges, edges[1:]))

    with nirflow.record(url := tmp_path_factory.mktemp("live") / "r.zarr", dt="1ms") as recorder:
        for samples in cuts(12):
            for steps in cuts(20):
                reused = VALUES[samples, steps].copy()
                (recorder.extend if steps.start else recorder.append)(batch(reused))
                reused[...] = 0
                if data.draw(st.integers(0, 3)) == 3:
                    recorder.flush()
    assert stored(url) == bits(VALUES)
    assert os.listdir(url.parent) == ["r.zarr"]


def test_the_result_is_an_ordinary_store_with_events_and_labels(place):
    def events(count):
        time = np.arange(count) / 100
        return nirflow.Events(idx=np.arange(count), time=time, offsets=[0, 0, count], n_neurons=9, t_max=0.1)

    with nirflow.record(url := f"{place}/r.zarr", dt=1e-3, t0=2) as recorder:
        for number, (count, words) in enumerate([(0, ["a", "b"]), (3, ["longer", "c"]), (2, ["d", "e"])]):
            part = VALUES[2 * number : 2 * number + 2]
            recorder.append(batch(part) | {"out": {"spikes": events(count)}}, {"word": words, "n": [count] * 2})
            if number != 1:
                recorder.flush()
    assert recorder.result.verified
    assert nirflow.verify(url).ok
    assert all(name.startswith("r.zarr/") for name in files(place))
    assert outside_view(url)["lif/v"] == bits(VALUES[:6])
    document = nirflow.open(url)
    assert (document["lif"]["v"].dt, document["lif"]["v"].t0) == (1e-3, 2)
    assert document["out"]["spikes"].offsets.read().tolist() == [0, 0, 0, 0, 3, 3, 5]
    assert document["out"]["spikes"].idx.read().tolist() == [0, 1, 2, 0, 1]
    assert document.sample_columns["word"].read().tolist() == ["a", "b", "longer", "c", "d", "e"]
    assert document.sample_columns["n"].read().tolist() == [0, 0, 3, 3, 2, 2]


def test_a_batch_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    with nirflow.record(url := tmp_path / "r.npz", dt=1e-3) as recorder:
        recorder.append(batch(VALUES[:4]))
        recorder.append(batch(VALUES[4:, :5]))
        for add, wrong, cause in [
            (recorder.append, batch(VALUES), "5 steps in the latest batch, but 20"),
            (recorder.extend, batch(VALUES[4:]), "25 steps in the latest batch, but 20"),
            (recorder.extend, batch(VALUES[:3, :1]), "of 3 samples"),
            (recorder.extend, batch(VALUES[4:, :1, :1]), r"shape \(1, 3\)"),
            (recorder.extend, batch(VALUES[4:, :1].astype("f8")), "float64"),
            (recorder.extend, batch(VALUES[4, :, 0]), r"lif/v: .*\(sample, time, neuron\)"),
            (recorder.extend, {"other": {"v": VALUES[4:, :1]}}, "other/v"),
            (recorder.extend, {"v": VALUES}, "under their node"),
            (recorder.extend, batch(nirflow.Grid(VALUES[4:, :1], 2e-3)), "dt 0.002"),
        ]:
            with pytest.raises(DataError, match=cause):
                add(wrong)
        recorder.extend(batch(VALUES[4:, 5:]))
        with pytest.raises(DataError, match="labels"):
            recorder.append(batch(VALUES), {"late": np.arange(12)})
    assert stored(url) == bits(VALUES)
    with pytest.raises(UsageError, match="has ended"):
        recorder.append(batch(VALUES))


def test_nothing_is_replaced_without_overwrite_nor_before_the_end(tmp_path):
    nirflow.write(batch(nirflow.Grid(VALUES[:1], 1e-3)), url := tmp_path / "r.zarr")
    with pytest.raises(TargetError, match="overwrite"):
        nirflow.record(url, dt=1e-3)
    interrupted(url, VALUES[:2], overwrite=True)
    with pytest.raises(TargetError, match="overwrite"):
        nirflow.recover(url)
    with nirflow.record(url, dt=1e-3, overwrite=True) as recorder:
        recorder.append(batch(VALUES))
        recorder.flush()
        assert stored(url) == bits(VALUES[:1])
        with pytest.raises(TargetError, match="is running"):
            nirflow.record(url, dt=1e-3, overwrite=True)
        with pytest.raises(TargetError, match="still running"):
            nirflow.recover(url)
    assert stored(url) == bits(VALUES)
    assert os.listdir(tmp_path) == ["r.zarr"]


def test_an_empty_recording_leaves_nothing(tmp_path):
    with pytest.raises(DataError, match="nothing was recorded"), nirflow.record(tmp_path / "r.zarr", dt=1):
        pass
    interrupted(tmp_path / "r.zarr")
    assert not os.listdir(tmp_path)


KILLED = """
import os, signal, sys, numpy as np, nirflow
values = np.load(sys.argv[2])
with nirflow.record(sys.argv[1], dt=1e-3) as recorder:
    for start in (0, 4, 8):
        recorder.flush()
        recorder.append({"lif": {"v": values[start : start + 4]}})
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_what_was_flushed_survives_a_kill(place, tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    url = f"{place}/r.zarr"
    assert subprocess.run([sys.executable, "-c", KILLED, url, tmp_path / "values.npy"]).returncode == -signal.SIGKILL
    with pytest.raises(DataError, match=r"nirflow\.recover"):
        nirflow.open(url)
    with pytest.raises(TargetError, match=r"nirflow\.recover"):
        nirflow.record(url, dt=1e-3)
    assert nirflow.recover(url).results[0].verified
    assert stored(url) == bits(VALUES[:8])
    assert all(name.startswith("r.zarr/") for name in files(place))
    with pytest.raises(DataError, match="no unfinished recording"):
        nirflow.recover(url)


def test_an_exception_keeps_all_and_a_short_last_batch_is_recovered_apart(tmp_path):
    with pytest.raises(KeyboardInterrupt) as caught, nirflow.record(url := tmp_path / "r.zarr", dt=1e-3) as recorder:
        recorder.append(batch(VALUES[:8]), {"n": np.arange(8)})
        recorder.append(batch(VALUES[8:, :7]), {"n": np.arange(8, 12)})
        raise KeyboardInterrupt
    assert "nirflow.recover" in caught.value.__notes__[0]
    assert not url.exists()
    _, partial = nirflow.recover(url).results
    assert (stored(url), stored(tmp_path / "r.partial.zarr")) == (bits(VALUES[:8]), bits(VALUES[8:, :7]))
    assert nirflow.open(partial.target).sample_columns["n"].read().tolist() == [8, 9, 10, 11]


def test_a_recording_that_was_recovered_by_force_cannot_go_on(tmp_path):
    recorder = nirflow.record(url := tmp_path / "r.zarr", dt=1e-3)
    recorder.append(batch(VALUES[:2]))
    recorder.flush()
    nirflow.recover(url, force=True)
    recorder.append(batch(VALUES[2:]))
    with pytest.raises(TargetError, match="recovered or replaced"):
        recorder.close()
    assert stored(url) == bits(VALUES[:2])


def test_a_lost_segment_is_an_error_and_no_gap(tmp_path):
    interrupted(tmp_path / "r.zarr", VALUES[:2], VALUES[2:4], VALUES[4:])
    sorted(tmp_path.glob(".*/*.zip"))[1].unlink()
    with pytest.raises(DamageError, match="missing"):
        nirflow.recover(tmp_path / "r.zarr")


LONG = """
import sys, numpy as np, nirflow
steps = (np.random.default_rng(0).random((2, 256, 512)) < 0.01).astype("f4")
with nirflow.record(sys.argv[1], dt=1e-3, memory=int(sys.argv[3])) as recorder:
    for number in range(int(sys.argv[2])):
        steps[:, 0, 0] = number
        recorder.extend({"lif": {"v": steps}})
"""


def test_more_than_the_memory_limit_is_recorded_within_it(tmp_path):
    limit, count, url = 144 * 2**20, 1600 if SOAK else 160, tmp_path / "r.zarr"
    assert peak_memory(sys.executable, "-c", LONG, url, count, limit) < limit
    data = nirflow.open(url)["lif"]["v"].data
    assert data.nbytes > limit
    assert data[1, ::256, 0].tolist() == list(range(count))


def test_a_nengo_simulation_is_recorded_as_it_runs(tmp_path):
    with nengo.Network(seed=0) as model:
        layer = nengo.Ensemble(20, 1, neuron_type=nengo.LIF(amplitude=0.3), label="lif")
        nengo.Connection(nengo.Node(lambda t: np.sin(20 * t)), layer)
        spikes, voltage = nengo.Probe(layer.neurons), nengo.Probe(layer.neurons, "voltage", sample_every=0.005)
        filtered = nengo.Probe(layer.neurons, synapse=0.01, label="rate")
    builder = nengo.builder.Model(dt=0.001, decoder_cache=nengo.cache.NoDecoderCache())
    with nengo.Simulator(model, model=builder, progress_bar=False) as sim:
        sim.run_steps(210)
        whole, times = {probe: sim.data[probe].copy() for probe in model.probes}, sim.trange()
        sim.reset()
        with nirflow.record(url := tmp_path / "r.zarr", stages=["to-events:on=*/spikes"]) as recorder:
            for steps in (68, 71, 71):
                sim.clear_probes()
                sim.run_steps(steps)
                recorder.extend(nirflow.from_nengo(sim))
            sim.run_steps(10)
            with pytest.raises(DataError, match="clear_probes"):
                recorder.extend(nirflow.from_nengo(sim))
        assert list(nirflow.from_nengo(sim, {"a": {"b": voltage}})["a"]) == ["b"]
    found = nirflow.open(url)["lif"]
    (steps, neurons), (idx, time) = np.nonzero(whole[spikes]), found["spikes"].events(0)
    assert len(steps) > 100
    assert np.array_equal(idx, neurons)
    assert np.allclose(time, times[steps] - 0.001, rtol=0, atol=1e-12)
    assert (bits(found["voltage"].data[0]), found["voltage"].dt) == (bits(whole[voltage]), 0.005)
    assert bits(found["rate"].data[0]) == bits(whole[filtered])


def test_batches_share_their_neurons_shape_and_kind(tmp_path):
    def spikes(shape, **more):
        return {
            "lif": {
                "x": nirflow.Events(
                    idx=[1], time=[0.5], offsets=[0, 1], n_neurons=6, t_max=1.0, neuron_shape=shape, **more
                )
            }
        }

    with nirflow.record(url := tmp_path / "r.zarr") as recorder:
        recorder.append(spikes((2, 3), value=[2.0], kind="unknown"))
        recorder.append(spikes((2, 3), value=[2.0], kind="spikes"))
        for wrong, cause in [
            (spikes((3, 2), value=[2.0]), r"shape \(3, 2\), but had \(2, 3\)"),
            (spikes((2, 3), value=[2.0], kind="signal"), "kind signal, but had spikes"),
            (spikes((2, 3), value=[2**53 + 1]), "would round"),
        ]:
            with pytest.raises(DataError, match=cause):
                recorder.append(wrong)
    recorded = nirflow.open(url)["lif"]["x"]
    assert (recorded.n_samples, recorded.neuron_shape, recorded.kind) == (2, (2, 3), "unknown")


def test_an_option_is_used_or_refused_and_what_is_not_recorded_is_reported(tmp_path):
    for call in (nirflow.record, nirflow.recover):
        with pytest.raises(UsageError, match="has no option 'stage'; did you mean stages"):
            call(tmp_path / "r.zarr", stage="to-events")
    with nirflow.record(tmp_path / "r.zarr", dt="1ms") as recorder:
        with pytest.raises(DataError, match="given the dt 0.001 s, but this batch has 0.002 s"):
            recorder.append(batch(nirflow.Grid(VALUES, 2e-3)))
        recorder.append(nirflow.Document("recording", batch(nirflow.Grid(VALUES, 1e-3)), {"rig": "a"}))
    assert [found.path for found in recorder.result.findings] == ["the source's rig metadata"]
