"""The time rule, held against exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import nirflow
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.views import event_batches

DTS = st.sampled_from([1e-3, 1e-4, 0.1, 0.25, 1 / 3, 1e-6, 7e-5, 2.0]) | st.floats(1e-7, 10)


def exact_step(time, dt, t0=0.0):
    """The rule as docs/time.md words it, and whether the time is on its step's edge."""
    own = np.float32 if time.dtype == np.float32 else np.float64
    ulp = Fraction(float(np.spacing(own(max(abs(float(time)), abs(t0))))))
    since, dt = Fraction(float(time)) - Fraction(t0), Fraction(dt)
    edge = round(since / dt)
    return (edge, True) if abs(since - edge * dt) <= min(2 * ulp, dt / 16) else (math.floor(since / dt), False)


@st.composite
def near_edges(draw, dt, dtype, t0=0.0, last=10**7):
    times = []
    for step in draw(st.lists(st.integers(0, 40) | st.integers(0, last), min_size=1, max_size=12)):
        time = dtype(t0 + min(step, last) * dt + draw(st.sampled_from([0, 0, 0, -1 / 16, 1 / 16, 0.3, 0.5])) * dt)
        ulps = draw(st.integers(-4, 4))
        for _ in range(abs(ulps)):
            time = np.nextafter(time, dtype(math.copysign(math.inf, ulps)))
        times.append(time)
    return np.array(times, dtype)


@settings(max_examples=600)
@given(
    DTS,
    st.sampled_from([np.float32, np.float64, np.float16]),
    st.sampled_from([0.0, 0.0, 1e-3, -0.3, 1000.1]),
    st.data(),
)
def test_float_times_fall_where_exact_arithmetic_says(dt, dtype, t0, data):
    times = data.draw(near_edges(dt, dtype, t0, 1000 if dtype is np.float16 else 10**7))
    expected = [exact_step(time, dt, t0) for time in times]
    assert Steps(dt, t0).of(times).tolist() == [step for step, _ in expected]
    assert [Steps(dt, t0).until(time) for time in times] == [step + (not on_edge) for step, on_edge in expected]


@settings(max_examples=300)
@given(
    tick=st.sampled_from([Fraction(1, 10**6), Fraction(1, 10**9), Fraction(1, 30000), Fraction(1, 1000), Fraction(1)]),
    dt=st.sampled_from([Fraction(1, 1000), Fraction(1, 10), Fraction(1, 3), Fraction(7, 10**5), Fraction(1, 10**4)]),
    t0=st.sampled_from([Fraction(0), Fraction(1, 1000), Fraction(-3, 10)]),
    dtype=st.sampled_from(["i2", "u4", "i8", "u8"]),
    data=st.data(),
)
def test_integer_ticks_are_divided_as_integers(tick, dt, t0, dtype, data):
    info = np.iinfo(dtype)
    edges = st.builds(lambda step, off: int((t0 + step * dt) / tick) + off, st.integers(0, 10**9), st.integers(-1, 1))
    ticks = [min(max(n, info.min), info.max) for n in data.draw(st.lists(edges | st.integers(0, 2**64), min_size=1))]
    expected = [min(math.floor((n * tick - t0) / dt), 2**62) for n in ticks]
    if (dt / tick).denominator == 3 and tick < Fraction(1, 10**8):
        expected = pytest.approx(expected, rel=1e-15)  # a float cannot say 1/3 s to within a fraction of a nanosecond
    assert Steps(float(dt), float(t0)).of(np.array(ticks, dtype), float(tick)).tolist() == expected


@settings(max_examples=120)
@given(
    DTS,
    st.sampled_from([np.float32, np.float64, np.int64]),
    st.sampled_from([None, "sum", "mean", "max", "min"]),
    st.data(),
)
def test_binning_is_exact_and_does_not_depend_on_block_size(dt, dtype, rule, data):
    dt, steps, tick = (1e-3, 40, 1e-6) if dtype is np.int64 else (dt, 40, None)
    rows = [
        data.draw(near_edges(1e3 if tick else dt, np.float64 if tick else dtype, last=39)).astype(dtype)
        for _ in range(3)
    ]
    rows = [row[row >= 0] for row in rows]
    times, random = np.concatenate(rows), np.random.default_rng(len(rows[0]))
    idx, values = random.integers(0, 2, len(times)), random.standard_normal(len(times))
    cells = {}
    for sample, time, neuron, value in zip(np.repeat(range(3), list(map(len, rows))), times, idx, values):
        cells.setdefault((sample, time // 1000 if tick else exact_step(time, dt)[0], neuron), []).append(value)
    expected = np.zeros((3, steps, 2))
    for cell, found in cells.items():
        total = np.add.accumulate(found)[-1]
        expected[cell] = {
            None: len(found),
            "sum": total,
            "mean": total / len(found),
            "max": max(found),
            "min": min(found),
        }[rule]
    events = nirflow.Events(
        idx=idx,
        time=times,
        value=values if rule else None,
        offsets=np.cumsum([0, *map(len, rows)]),
        n_neurons=2,
        t_max=steps * dt,
        time_unit=tick,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(event_batches, "AT_ONCE", data.draw(st.sampled_from([1, 3, 2**17])))
        assert np.array_equal(events.grid(dt, reduce=rule or "sum"), expected)
        lazy = events.to_dask(dt, reduce=rule or "sum").rechunk((2, data.draw(st.integers(7, 40)), 1))
        assert np.array_equal(lazy.compute(scheduler="sync"), expected)
        cut = data.draw(st.integers(1, 39))
        halves = [events.grid(dt, time=window, reduce=rule or "sum") for window in ((0, cut * dt), (cut * dt, None))]
        assert np.array_equal(np.concatenate(halves, axis=1), expected)


@pytest.mark.parametrize(
    ("text", "value"),
    [("100us", 1e-4), ("0.3 S", 0.3), ("250ms", 0.25), ("1e-3", 1e-3), ("7µs", 7e-6), (np.float32(0.001), 0.001)],
)
def test_times_as_people_write_them(text, value):
    assert seconds(text) == value


@pytest.mark.parametrize("text", ["", "1,5ms", "3 min", "fast", "nan"])
def test_other_text_is_no_time(text):
    with pytest.raises(nirflow.UsageError, match="is not a time"):
        seconds(text)
