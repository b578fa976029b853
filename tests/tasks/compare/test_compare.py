import json
import shutil
import sqlite3
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from playwright.sync_api import sync_playwright
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

import nirflow
import simulate
from benchmarks.comparing import event_pair
from benchmarks.race import peak_memory
from nirflow.storage.model.time import Steps
from nirflow.tasks.compare.matching import partners
from nirflow.tasks.compare.spike_source import SpikeSource
from nirflow.tasks.compare.spikes import Matcher
from nirflow.tasks.run.progress import Progress
from support import NIRFLOW, SOAK, cli, command, work_on

DT = 1e-3


def recording(**nodes):
    tree = {
        node: {name: nirflow.Grid(x, DT) if isinstance(x, np.ndarray) else x for name, x in items.items()}
        for node, items in nodes.items()
    }
    return nirflow.Document("recording", tree)


def as_events(counts, dt=DT, seed=0):
    """Each at some time within its step, and in no order."""
    random, (samples, steps, neurons) = np.random.default_rng(seed), np.nonzero(counts)
    samples, steps, neurons = (x.repeat(counts[counts > 0]) for x in (samples, steps, neurons))
    order = np.lexsort([random.random(len(samples)), samples])
    times = (steps + random.choice([0, 0.3, 0.9], len(steps))) * dt
    offsets = np.searchsorted(samples, np.arange(len(counts) + 1))
    return nirflow.Events(
        idx=neurons[order], time=times[order], offsets=offsets, n_neurons=counts.shape[2], t_max=counts.shape[1] * dt
    )


def most_matched(a, b, near):
    if not (len(a) and len(b)):
        return 0
    return int((maximum_bipartite_matching(csr_array(near(a[:, None], b[None]))) >= 0).sum())


keys = st.lists(st.integers(0, 60), max_size=80).map(lambda items: np.sort(np.array(items, int)))


@settings(max_examples=400)
@given(a=keys, b=keys, tolerance=st.integers(0, 6))
def test_the_matching_is_as_large_as_scipys(a, b, tolerance):
    matched, taken = partners(a, b, tolerance)
    assert len(set(taken)) == len(taken) == most_matched(a, b, lambda x, y: abs(x - y) <= tolerance)
    assert (abs(a[matched] - b[taken]) <= tolerance).all()


@settings(max_examples=40)
@given(seed=st.integers(0, 999), tolerance=st.integers(0, 3), lag=st.integers(-4, 4), rate=st.sampled_from([0.02, 0.6]))
def test_recordings_match_neuron_by_neuron_in_either_form(seed, tolerance, lag, rate):
    a, b = np.random.default_rng(seed).poisson(rate, (2, 3, 25, 4)).astype("u1")
    spikes = [np.argwhere(x).repeat(x[x > 0], axis=0) for x in (a, b)]

    def near(x, y):
        return (x[..., ::2] == y[..., ::2]).all(-1) & (abs(x[..., 1] + lag - y[..., 1]) <= tolerance)

    matched = most_matched(*spikes, near)
    for other in (b, as_events(b), as_events(b.repeat(2, axis=1) * np.tile([0, 1], 25)[:, None], DT / 2)):
        found = nirflow.compare(
            recording(n={"spikes": a}), recording(n={"spikes": other}), tolerance=tolerance, lag=lag
        )
        counts, outside = found["n/spikes"].spikes.counts, found["n/spikes"].spikes.outside
        assert (counts.matched, counts.missing + outside[0]) == (matched, a.sum() - matched)
        assert counts.extra + outside[1] == b.sum() - matched
        for number, (x, shift) in enumerate(zip(spikes, (lag, -lag))):
            beyond = np.count_nonzero((x[:, 1] + shift < 0) | (x[:, 1] + shift >= 25))
            assert outside[number] <= beyond and (tolerance or outside[number] == beyond)
        assert found.score == (matched / total if (total := a.sum() + b.sum() - matched - sum(outside)) else 1)


@pytest.mark.parametrize("tolerance", [0, 3])
def test_a_sample_too_large_for_memory_gives_the_same(tolerance, monkeypatch):
    monkeypatch.setattr("nirflow.storage.views.event_batches.AT_ONCE", 700)
    counts = np.random.default_rng(1).poisson(0.9, (2, 1, 6000, 2))
    sides = [SpikeSource(as_events(x), Steps(DT), "") for x in counts]
    whole = Matcher(*sides, tolerance, 1, tolerance + 1, 10**6)
    (expected, *first), (found, *also) = (
        whole.count(range(1)),
        replace(whole, most=1500, may_share=True).count(range(1)),
    )
    assert len(list(replace(whole, most=1500).ranges(range(1)))) > 10
    assert (found == expected).all() and also == first and expected.all()


@pytest.mark.parametrize(
    ("name", "total", "matched"),
    [("s2", 119, (57, 100, 107)), ("spyx", 120, (63, 111, 115)), ("xylo", 151, (8, 12, 13))],
)
def test_real_platforms_agree_as_published(name, total, matched, samples):
    a, b = (samples / f"npy/{x}_activity_noDelay_noBias_subtract.npy" for x in ("snntorch", name))
    for tolerance, expected in enumerate(matched):
        result = cli("compare", a, b, "--dt", "100us", "--axes", "time,neuron", "--tolerance", tolerance, "--json")
        (item,) = json.loads(result.stdout)["observables"]
        assert [item["spikes"][key] for key in ("matched", "missing", "extra")] == [
            expected,
            118 - expected,
            total - expected,
        ]
    silent = recording(n={"spikes": nirflow.Grid(np.zeros((1, *np.load(a).shape), bool), 1e-4)})
    assert nirflow.compare(a, silent, dt=1e-4, axes="time,neuron").score == 0


def test_loihi_is_a_step_late_and_its_voltages_are_scaled(samples):
    a, b = samples / "csv/lif_exact.csv", samples / "csv/lif_lava_loihi_fixed.csv"
    found = nirflow.compare(a, b, dt=1e-4, columns="input,voltage,spike")
    first = found.first_divergence.spikes.first
    assert (found.first_divergence.a, first.step, first.only_in) == ("neurons/spike", 460, "A")
    voltage = nirflow.compare(a, b, dt=1e-4, columns="input,voltage,spike", lag="auto")["neurons/voltage"].signal
    assert 14_000 < voltage.gain < 18_000 and voltage.fitted_error < 0.02 and voltage.error > 100


def test_the_lag_gain_and_offset_are_found():
    v, spikes = simulate.layer(3, 400, 16)
    chip = {"spikes": np.roll(spikes, 3, axis=1), "v": np.roll(v, 3, axis=1).astype(float) * 16000 + 1e7}
    chip["v"][:, :, 5] += np.random.default_rng(0).normal(0, 800, (3, 400))
    chip["v"][0, 9, 0] = np.nan
    found = nirflow.compare(recording(lif={"spikes": spikes, "v": v}), recording(lif=chip), lag="auto")
    assert found["lif/spikes"].spikes.lag == 3 and found["lif/spikes"].spikes.counts.matched == spikes[:, :-3].sum()
    signal, x, y = found["lif/v"].signal, v[:, :-3].ravel(), chip["v"][:, 3:].ravel()
    x, y = x[np.isfinite(y)].astype(float), y[np.isfinite(y)]
    line = np.polynomial.Polynomial.fit(y, x, 1)
    assert (signal.lag, signal.not_finite, next(iter(signal.worst))) == (3, 1, 5)
    assert (signal.error, signal.largest) == pytest.approx((np.sqrt(np.mean((x - y) ** 2)), abs(x - y).max()))
    assert signal.fitted_error == pytest.approx(np.sqrt(np.mean((line(y) - x) ** 2)))
    assert (y - signal.offset) / signal.gain == pytest.approx(line(y), abs=1e-9)


def test_another_dt_start_and_spike_height_do_not_matter():
    v, spikes = simulate.layer(2, 300, 8)
    fine = np.zeros((2, 3000, 8), "f4")
    fine[:, 9::10] = spikes * np.float32(9999.9994)
    a = recording(lif={"out": spikes, "v": v})
    b = recording(lif={"out": nirflow.Grid(fine, 1e-4), "v": nirflow.Grid(v.repeat(10, axis=1)[:, 700:], 1e-4, 0.07)})
    found = nirflow.compare(a, b)
    assert found.score == 1 and found["lif/out"].dt == DT and found["lif/v"].signal.error < 1e-6
    assert found.first_divergence is None and found["lif/out"].spikes.counts.matched == spikes.sum()


def test_the_first_divergence_is_the_earliest_or_the_first_in_the_graph():
    a = np.zeros((2, 50, 3), bool)
    early, late = a.copy(), a.copy()
    early[1, 7, 2] = early[0, 8, 0] = early[0, 30, 0] = late[0, 20, 1] = True
    sides = recording(output={"s": a}, lif1={"s": late}, x={"s": a}), recording(output={"s": early}, lif1={"s": a})
    found = nirflow.compare(*sides)
    first = found.first_divergence.spikes
    assert (found.first_divergence.a, vars(first.first)) == (
        "output/s",
        {"sample": 1, "neuron": 2, "step": 7, "only_in": "B"},
    )
    assert [(neuron, counts.extra) for neuron, counts in first.worst.items()] == [(0, 2), (2, 1)]
    assert found.notes == ["only in A: x/s"]
    ordered = nirflow.compare(*sides, graph=simulate.network(3))
    assert [item.a for item in ordered.observables] == ["lif1/s", "output/s"] and ordered.first_divergence.a == "lif1/s"


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (recording(n={"s": np.zeros((2, 5, 3), bool)}), {"step": DT}, "A has 1 samples and B has 2"),
        (recording(n={"s": np.zeros((1, 5, 2), bool)}), {}, "A has 3 neurons and B has 2"),
        (recording(n={"s": as_events(np.ones((1, 5, 3), int))}), {}, "give `step`"),
        (recording(n={"s": np.zeros((1, 5, 3), bool)}), {"step": "1us"}, "cannot be compared in shorter ones"),
        (recording(n={"t": np.zeros((1, 5, 3)), "u": np.zeros((1, 5, 3))}), {}, "say which go together with `pairs`"),
        (recording(n={"s": np.ones((1, 5, 3))}), {"signals": "s", "fail_under": 0.5}, "spikes in A and signal in B"),
        (recording(n={"s": np.ones((1, 5, 3))}), {"pairs": ["n=m"]}, "names no two nodes"),
        (recording(n={"s": np.ones((1, 5, 3))}), {"lag": "soon"}, "the lag is a number of steps"),
        ({"w": np.ones(3)}, {}, "not a recording"),
    ],
)
def test_what_cannot_be_compared_is_refused(b, options, message):
    with pytest.raises(nirflow.NirflowError, match=message):
        nirflow.compare(recording(n={"s": as_events(np.ones((1, 5, 3), int))}), b, **options)


@pytest.fixture
def pair(tmp_path):
    v, spikes = simulate.layer(2, 300, 16)
    nirflow.write(recording(**{"<b>x|y": {"spikes": spikes, "v": v}}), tmp_path / "a.h5")
    nirflow.write(
        recording(core={"spikes": as_events(np.roll(spikes, 1, 1).astype(int)), "v": 3 * v}), tmp_path / "b.zarr"
    )
    return tmp_path / "a.h5", tmp_path / "b.zarr"


def test_the_exit_code_follows_the_score_and_the_page_stands_alone(pair, tmp_path):
    assert (
        cli("compare", *pair).exit_code == cli("compare", *pair, "--tolerance", 1, "--fail-under", 0.9).exit_code == 0
    )
    result = cli("compare", *pair, "--fail-under", 0.9, "--html", page := tmp_path / "page.html")
    assert result.exit_code == 1 and "is 0.000, which is under 0.9" in result.output
    with sync_playwright() as playwright:
        tab, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(page.as_uri())
        assert tab.locator("td").first.inner_text() == "<b>x|y/spikes = core/spikes"
        assert tab.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [1000, 1000]
        assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
    assert cli("compare", *pair, "--html", page).exit_code == 0
    page.write_text("<p>Mine")
    assert cli("compare", *pair, "--html", page).exit_code == 1 and page.read_text() == "<p>Mine"


@pytest.mark.xdist_group("prefect")
def test_a_job_compares_and_shows_the_page_on_the_dashboard(pair, tmp_path, served_home):
    (job := tmp_path / "chip.yaml").write_text(
        "source: [a.h5, b.zarr]\ntarget: out/page.html\ncompare: {fail_under: 0.9}\n"
    )
    result = command("run", job)
    assert result.returncode == 1 and "which is under 0.9" in result.stderr and (tmp_path / "out/page.html").exists()
    with sqlite3.connect(served_home / "prefect.db") as database:
        ((shown,),) = database.execute("select data from artifact where key = 'chip-comparison'").fetchall()
        assert database.execute("select state_type from flow_run where name like 'chip %'").fetchall() == [("FAILED",)]
    assert "| ` <b>x¦y/spikes = core/spikes ` | 0.000 |" in json.loads(shown) and shown.count("data:image/png") == 2


@pytest.mark.parametrize("samples", [1, 2000], ids=["one long sample", "many samples"])
def test_large_recordings_compare_within_the_memory_limit(samples, tmp_path):
    count, limit = 100_000_000 if SOAK else 8_000_000, 192 * 2**20
    a, b = event_pair(tmp_path, count, samples)
    options = ["--step", "1ms", "--tolerance", 1, "--fail-under", 0.9, "--memory", limit]
    assert peak_memory(NIRFLOW, "compare", a, b, *options) < limit


@pytest.mark.parametrize("last", ["20", "958", "0.3", "123456.7"])
def test_the_last_spike_of_a_file_that_does_not_say_its_end_stays_in_its_step(last, tmp_path):
    (a := tmp_path / "a.csv").write_text(f"time_ms,neuron\n0.1,0\n{last},0\n")
    (b := tmp_path / "b.csv").write_text(f"time_ms,neuron\n0.1,0\n{last},0\n200000,0\n")
    assert nirflow.compare(a, b, step="0.1ms").score == 2 / 3
    assert np.flatnonzero(nirflow.open(a)["neurons"]["spikes"].grid("0.1ms")).tolist() == [1, round(float(last) * 10)]


def test_neurons_with_other_names_are_not_paired(tmp_path):
    (a := tmp_path / "a.csv").write_text("time_ms,neuron\n1,a\n2,b\n")
    (b := tmp_path / "b.csv").write_text("time_ms,neuron\n1,b\n2,c\n")
    with pytest.raises(nirflow.DataError, match="number 0 has the name 'a' in A and 'b' in B"):
        nirflow.compare(a, b, step="1ms")


def test_signals_that_do_not_overlap_leave_the_spikes_compared():
    v, spikes = simulate.layer(1, 50, 8)
    found = nirflow.compare(*[recording(lif={"spikes": spikes, "v": v})] * 2, lag=100)
    assert [item.a for item in found.observables] == ["lif/spikes"] and "lif/v: not compared" in found.notes[0]


@pytest.mark.parametrize(("first", "late"), [(0.1, 5), (2.0, 10), (60.0, 50), (-0.3, 7), (1.7e9, 3)])
@pytest.mark.parametrize("step", [None, "4ms"])
def test_grids_that_start_at_other_times_agree(first, late, step):
    v, spikes = simulate.layer(1, 200, 8)
    spikes[:, :late] = False
    a, b = (
        recording(n={"spikes": nirflow.Grid(spikes[:, k:], DT, t0), "v": nirflow.Grid(v[:, k:], DT, t0)})
        for k, t0 in ((0, first), (late, first + late * DT))
    )
    for found in (nirflow.compare(a, b, step=step), nirflow.compare(b, a, step=step)):
        assert found.score == 1 and found["n/v"].signal.error < 1e-6


def test_what_a_lag_puts_outside_the_common_time_is_counted_apart():
    spikes = simulate.layer(8, 100, 32)[1]
    late = np.pad(spikes, ((0, 0), (2, 0), (0, 0)))[:, :-2]
    late[tuple(np.argwhere(late & (np.arange(32) == 7))[:5].T)] = False
    found = nirflow.compare(recording(n={"spikes": spikes}), recording(n={"spikes": late}), lag="auto")
    agreement = found["n/spikes"].spikes
    assert (agreement.lag, agreement.counts.missing, agreement.counts.extra, list(agreement.worst)) == (2, 5, 0, [7])
    assert agreement.outside == (spikes[:, -2:].sum(), 0) != (0, 0)


def test_a_recording_that_is_cut_short_or_shifted_away_lacks_its_spikes():
    whole = recording(n={"spikes": np.ones((1, 10, 1), bool)})
    assert nirflow.compare(whole, recording(n={"spikes": np.ones((1, 5, 1), bool)})).score == 0.5
    assert nirflow.compare(whole, whole, lag=10).score == 0


@pytest.mark.parametrize("jitter", [[0] * 8 + [1, 2], [-1, 0, 1], range(-99, 99)], ids=["skewed", "even", "unrelated"])
def test_no_lag_is_found_where_there_is_none(jitter):
    random = np.random.default_rng(0)
    a = random.random((4, 500, 32)) < 0.03
    b, (samples, steps, neurons) = np.zeros_like(a), np.nonzero(a)
    b[samples, (steps + random.choice(jitter, len(steps))) % 500, neurons] = True
    found = nirflow.compare(recording(n={"spikes": a}), recording(n={"spikes": b}), lag="auto", tolerance=1)
    assert found["n/spikes"].spikes.lag == 0


def test_the_kind_of_one_side_serves_for_both_and_is_otherwise_asked_for():
    counts = np.array([0, 2, 3]).reshape(1, 3, 1)
    unknown = recording(n={"x": counts})
    with pytest.raises(nirflow.DataError, match='`spikes="NAME"` or `signals="NAME"`'):
        nirflow.compare(unknown, unknown)
    assert nirflow.compare(unknown, recording(n={"spikes": counts}))["n/x"].spikes.counts.matched == 5
    assert nirflow.compare(recording(n={"x": counts * 0}), recording(n={"v": counts}))["n/x"].signal.largest == 3
    with pytest.raises(nirflow.DataError, match="negative values"):
        nirflow.compare(recording(n={"x": -counts}), recording(n={"spikes": counts}))
    with pytest.raises(nirflow.DataError, match="no score to hold against"):
        nirflow.compare(unknown, unknown, signal="x", fail_under=0.5)


def test_a_jobs_terms_say_the_kind(tmp_path):
    nirflow.write(recording(n={"x": np.array([0, 2, 3]).reshape(1, 3, 1)}), tmp_path / "a.h5")
    job = {"source": [tmp_path / "a.h5"] * 2, "target": tmp_path / "page.html"}
    comparisons = []
    progress = Progress()
    progress.show_comparison = lambda comparison, _: comparisons.append(comparison)
    assert work_on(job | {"compare": {"spikes": ["x"], "signals": []}}, progress).ok
    assert comparisons[0]["n/x"].spikes.counts.matched == 5
    with pytest.raises(nirflow.DataError, match="nothing is named y"):
        work_on(job | {"compare": {"signals": "y"}}).raise_failures()


def test_a_step_in_which_only_one_signal_ends_is_not_compared():
    v = np.arange(20.0).reshape(1, -1, 1)
    assert nirflow.compare(recording(n={"v": v}), recording(n={"v": v[:, :13]}), step="5ms")["n/v"].signal.error == 0
