"""The readers of CSV and Parquet give what pandas does, however pandas has written the file."""

import csv
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings, strategies as st

import nirflow
from nirflow.storage.formats.tables import text

REALS = st.floats(-1e6, 1e6, width=32) | st.sampled_from([0.0, 1.0, 2.0, 1.25, 1e-30])
TIMES = st.floats(0, 1e4) | st.sampled_from([0.0, 1.0, 0.125])
WAYS = st.fixed_dictionaries(
    {
        "sep": st.sampled_from(",;\t| "),
        "decimal": st.sampled_from(".,"),
        "index": st.booleans(),
        "header": st.booleans(),
        "na_rep": st.sampled_from(["", "NaN", "NA", "null", "#N/A", "<NA>"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        "float_format": st.sampled_from([None, "%.3f", "%.18e", "%g"]),
        "lineterminator": st.sampled_from(["\n", "\r\n", "\r"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig"]),
    }
)
PACKINGS = st.sampled_from(["", "", ".gz", ".bz2", ".xz", ".zip"])
TRUE_REASONS = "may mark decimals or thousands|may number the columns or be data"


def column(draw, elements, rows, dtype):
    return pd.Series(draw(st.lists(elements, min_size=rows, max_size=rows)), dtype=dtype)


@st.composite
def traces(draw, dtypes):
    rows, width, dtype = draw(st.integers(1, 6)), draw(st.integers(1, 4)), draw(st.sampled_from(dtypes))
    kind = dtype[0].lower()
    elements = st.booleans() if kind == "b" else REALS if kind == "f" else st.integers(0, 100)
    elements |= st.none() if kind == "f" or dtype[0].isupper() or dtype == "boolean" else st.nothing()
    names = draw(st.sampled_from([range(width), [f"n{at}" for at in range(width)]]))
    frame = pd.DataFrame({name: column(draw, elements, rows, dtype) for name in names})
    assume(frame.notna().any(axis=None))
    return frame


@st.composite
def spikes(draw, neuron_dtypes, time_dtypes):
    rows, dtype = draw(st.integers(1, 8)), draw(st.sampled_from(neuron_dtypes))
    neurons = st.sampled_from(["a", "b c", "d,e", 'f"', "é;"]) if dtype in ("str", "category") else st.integers(0, 99)
    columns = {
        "trial": column(draw, st.integers(0, 2), rows, "int64"),
        "neuron": column(draw, neurons, rows, dtype),
        "time_s": column(draw, TIMES, rows, draw(st.sampled_from(time_dtypes))),
    }
    return pd.DataFrame(columns)[draw(st.permutations(list(columns)))]


def written(frame, way, path):
    """Gives what pandas reads when it is told how it wrote the file."""
    assume(way["sep"] != way["decimal"])
    frame.to_csv(path, **way)
    told = {"header": 0 if way["header"] else None, "index_col": 0 if way["index"] else None}
    found = pd.read_csv(path, sep=way["sep"], decimal=way["decimal"], **told)
    return found.set_axis(frame.columns, axis=1)


def opened(path, reasons=TRUE_REASONS, **hints):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CELLS", 9)
        try:
            return nirflow.open(path, **hints)
        except nirflow.DataError as error:
            if not re.search(reasons, str(error)):
                raise
            assume(False)


def assert_same_spikes(document, frame):
    names = document.neuron_columns.get("neurons", {}).get("name")
    assert document["neurons"]["spikes"].n_samples == frame["trial"].nunique()
    for sample, (_, rows) in enumerate(frame.groupby("trial")):
        idx, times = document["neurons"]["spikes"].events(sample)
        assert (idx if names is None else names.read()[idx]).tolist() == rows["neuron"].tolist()
        assert times.tolist() == rows["time_s"].tolist()


@settings(max_examples=250)
@given(traces(["float64", "float32", "int64", "Int64", "bool"]), WAYS, PACKINGS)
def test_traces_in_csv(tmp_path_factory, frame, way, packing):
    # Nothing shows an empty cell among blanks, or a separator that is never written.
    assume(way["sep"] != " " or way["na_rep"] or frame.notna().all(axis=None))
    assume(way["decimal"] == "." or frame.shape[1] + way["index"] > 1)
    expected = written(frame, way, path := tmp_path_factory.getbasetemp() / f"traces.csv{packing}")
    columns = None if way["header"] else ",".join(["-"] * way["index"] + ["neuron..."])
    # A header of numbers above numbers is read once it is pointed out.
    columns = "0,..." if way["header"] and 0 in frame.columns and not way["index"] else columns
    found = opened(path, dt=1, columns=columns, neurons=frame.shape[1])["neurons"]["values"].data.read()[0]
    np.testing.assert_array_equal(found, expected.to_numpy(float))


@settings(max_examples=200)
@given(spikes(["int64", "float64", "str"], ["float64", "float32"]), WAYS, PACKINGS)
def test_spikes_in_csv(tmp_path_factory, frame, way, packing):
    expected = written(frame, way, path := tmp_path_factory.getbasetemp() / f"spikes.csv{packing}")
    columns = None if way["header"] else ",".join(["-"] * way["index"] + list(frame.columns))
    assert_same_spikes(opened(path, columns=columns), expected)


PARQUET = st.fixed_dictionaries(
    {
        "row_group_size": st.integers(1, 5),
        "compression": st.sampled_from([None, "snappy", "gzip", "zstd", "brotli", "lz4"]),
        "index": st.sampled_from([None, True]),
        "use_dictionary": st.booleans(),
    }
)


@settings(max_examples=80)
@given(
    traces(["float64", "float32", "Float64", "int16", "uint8", "Int64", "UInt8", "bool", "boolean"]),
    PARQUET,
    st.sampled_from(["usual", "sliced", "labels", "named", "time"]),
)
def test_traces_in_parquet(tmp_path_factory, frame, way, index):
    count = len(frame)
    frame.index = {
        "usual": frame.index,
        "sliced": pd.RangeIndex(5, 5 + count),
        "labels": pd.Index([f"r{row}" for row in range(count)]),
        "named": pd.Index(np.arange(count) ** 2, name="frame"),
        "time": pd.RangeIndex(3, 3 + count, name="time_s"),
    }[index]
    frame.to_parquet(path := tmp_path_factory.getbasetemp() / "traces.parquet", **way)
    grid = nirflow.open(path, dt=1)["neurons"]["values"]
    np.testing.assert_array_equal(grid.data.read()[0], pd.read_parquet(path).to_numpy(float, na_value=np.nan))
    assert grid.t0 == 3 * (index == "time")


@settings(max_examples=80)
@given(
    spikes(["int64", "uint8", "Int32", "float64", "str", "category"], ["float64", "float32", "Float64"]),
    PARQUET,
    st.lists(st.sampled_from(["trial", "neuron", "time_s"]), unique=True, max_size=2),
)
def test_spikes_in_parquet(tmp_path_factory, frame, way, index):
    (frame.set_index(index) if index else frame).to_parquet(path := tmp_path_factory.getbasetemp() / "s.parquet", **way)
    assert_same_spikes(nirflow.open(path), pd.read_parquet(path).reset_index())
