"""Spike tables and traces in CSV and Parquet, as sources and as targets."""

import csv
import gc
import pickle
import tempfile
from dataclasses import replace
from fractions import Fraction

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st

import nirflow
from benchmarks.race import peak_memory
from nirflow.storage.arrays.base import InMemory
from nirflow.storage.files.location import locate
from nirflow.storage.formats.open import open_location
from nirflow.storage.formats.tables import cells, layout, parquet, text
from nirflow.storage.model.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document, leaves
from nirflow.storage.model.kinds import kind_by_name
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.signature import signature
from nirflow.storage.model.time import Steps
from nirflow.storage.model.time_units import in_seconds
from support import NIRFLOW, SOAK, cli

SPIKES = "time_ms,neuron\n0.5,2\n1.25,0\n136.6,11\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **hints):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return nirflow.open(tmp_path / name, **hints)

    return read


@pytest.fixture
def small_parts(monkeypatch):
    """So that a few rows cross every kind of boundary."""
    monkeypatch.setattr(text, "CELLS", 12)
    monkeypatch.setattr(layout, "ROWS", 7)
    monkeypatch.setattr(parquet, "GROUP", 20)


def listed(events, sample=0):
    return list(zip(*(column.tolist() for column in events.events(sample))))


def test_real_spike_tables_convert_with_their_own_counts_and_times(samples, tmp_path):
    for name, node, hints, (time, neuron), per_second, count in [
        ("example_spikes.csv", "neurons", {}, (1, 0), 1, 1454),
        ("spikes.one_pop.csv", "v1", {}, (0, 2), 1000, 124),
        ("spikes.noheader.nopop.csv", "neurons", {"columns": "time,neuron", "time_unit": "ms"}, (0, 1), 1000, 124),
    ]:
        rows = [line.replace(",", " ").split() for line in (samples / "csv" / name).read_text().splitlines()][-count:]
        nirflow.convert(samples / "csv" / name, tmp_path / f"{name}.zarr", verify=True, **hints)
        expected = [(int(row[neuron]), float(Fraction(row[time]) / per_second)) for row in rows]
        found = listed(nirflow.open(tmp_path / f"{name}.zarr")[node]["spikes"])
        np.testing.assert_array_max_ulp(np.array(found), np.array(expected), 2 * (per_second > 1))


def test_real_traces_convert_once_their_columns_and_step_are_given(samples, tmp_path):
    pattern, paths = samples / "csv" / "lif_*.csv", sorted((samples / "csv").glob("lif_*.csv"))
    assert all("`columns" in r.reason for r in nirflow.convert(pattern, tmp_path, check=False).results)
    report = nirflow.convert(pattern, tmp_path, columns="input,v,spikes", dt="0.1ms", verify=True)
    assert report.counts == {"converted": len(paths)} and len(paths) > 10
    for path in paths:
        node = nirflow.open(tmp_path / f"{path.name}.zarr")["neurons"]
        found = np.concatenate([node[name].grid()[0] for name in ("input", "v", "spikes")], 1)
        assert np.array_equal(found, np.loadtxt(path, delimiter=",")) and node["v"].dt == 1e-4


@pytest.mark.parametrize(
    "content",
    [
        SPIKES,
        SPIKES.replace(",", ";").replace(".", ","),
        SPIKES.replace(",", "\t"),
        SPIKES.replace(",", "\t").replace(".", ","),
        SPIKES.replace(",", "   "),
        SPIKES.replace(",", " ").replace(".", ","),
        SPIKES.replace(",", " , "),
        "\ufeff" + SPIKES.replace("\n", "\r\n"),
        SPIKES.replace("\n", "\r"),
        SPIKES.upper(),
        SPIKES.replace("time_ms,neuron", '"Spike Time [ms]","Neuron ID"'),
        "# " + SPIKES.replace("time_ms", "time (ms)").replace(",", " "),
        "Session 3, left hemisphere\n\n" + SPIKES,
        "Session 3\n" + SPIKES.replace(",", " "),
        "2024,\n,\n" + SPIKES,
        SPIKES.replace("\n", "\n\n,\n"),
        SPIKES.replace("\n", ",,\n"),
        'time_ms,neuron\n"0,5",2\n"1,25",0\n"136,6",11',
        ",neuron,time_ms\n0,2.0,5e-1\n1,0.0,1.25\n2,11.0,1.366E+02\n",
    ],
)
@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
def test_a_table_is_the_same_however_it_was_saved(content, name, read):
    spikes = read(content, name)["neurons"]["spikes"]
    assert listed(spikes) == [(2, 0.0005), (0, 0.00125), (11, 0.1366)]
    assert (spikes.n_neurons, spikes.t_max) == (12, 0.136600000001)


@pytest.mark.parametrize(
    ("content", "hints", "message"),
    [
        ("0.5,2\n1.5,3\n", {}, "give `columns`"),
        ("0.5,2\n1.5,3\n", {"columns": "time,neuron"}, "`time_unit`"),
        ("0.5,2\n1.5,3\n", {"columns": "a,b"}, "`dt`"),
        ("0.5,2\n1.5,3\n", {"columns": "a,b,c"}, "names 3 columns, but this table has 2"),
        ("step,neuron\n1,2\n", {}, "`dt`"),
        ("when,neuron\n1,2\n", {"dt": 1}, "none of times"),
        ("time_s,unit,channel\n1,2,3\n", {}, "both 'unit' and 'channel'"),
        ("time_s,ch\n0.1,2\n0.15,1\n0.7,2\n", {}, "even steps.*`columns`"),
        ("time_ms\tneuron\n1,250\t2\n", {}, "line 2 has '1,250'.*decimals or thousands"),
        ("time_ms;neuron\n999;1\n1.250;2\n", {}, "line 3 has '1.250'.*decimals or thousands"),
        ("time_ms;neuron\n0,5;1\n1.250;2\n", {}, "one decimal mark"),
        ("time_ms,neuron\n0,5,1\n1,25,2\n", {}, "line 2 has 3 cells"),
        ("1O.5,2\n11.5,3\n12.5,3\n", {"columns": "time_s,neuron"}, "line 1, column 1 has '1O.5'"),
        (",0\n11.5,3\n", {"columns": "time_s,neuron"}, "line 1, column 1 is empty"),
        (SPIKES + "1_0,3\n", {}, "line 5, column 1"),
        (SPIKES + "140\n", {}, "line 5 has 1 cell"),
        (SPIKES + "140,\n", {}, "line 5, column 2 is empty"),
        (SPIKES + ",3\n", {}, "line 5, column 1 is empty"),
        (SPIKES + "#N/A,3\n", {}, "line 5, column 1"),
        (SPIKES + "140,-1\n", {}, "line 5, column 2 has '-1'"),
        (SPIKES + "140,1.5\n", {}, "line 5, column 2 has '1.5'"),
        (SPIKES + '140,"1\n', {}, "line 5 cannot be split"),
        (SPIKES, {"neurons": 11}, "line 4.*`neurons=11`"),
        ("time_s,neuron\n1700000000.000000001,1\n", {}, "line 2.*exactly"),
        (SPIKES.encode("utf-16"), {}, "not UTF-8"),
        ("0.1,0.2\n\n0.3\n", {"columns": "time...", "time_unit": "s"}, "line 2 is empty.*`neurons=3`.*`neurons=2`"),
        ("trial,v\n0,1\n1,1\n0,2\n", {"dt": 1}, "line 4.*together"),
        ("trial,v\n0,1\n0,1\n1,2\n", {"dt": 1}, "from 1 to 2 rows"),
    ],
)
def test_what_is_unsaid_or_unclear_gets_a_message(content, hints, message, read):
    with pytest.raises(nirflow.DataError, match=message) as error:
        read(content, **hints)
    assert "\n" not in str(error.value)


def test_prose_in_a_folder_is_skipped(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, content in {
        "README.txt": "Recorded on 3 May 2024, with 2 chips.\nEach time, neuron 7 fired.\n\n1. Load\n2. Plot\n",
        "howto.txt": "Columns are time and neuron id, one spike in each row.\nThere are 4 files.\n",
        "notes.txt": "Version\n1.2\n",
        "settings.yaml": "rates:\n- 1.0\n- 2.0\n- 3.0\n",
        "list.json": "[\n" + "1,\n" * 30 + "2\n]\n",
        "model.yaml": "energies: [\n" + "  0.5,\n" * 30 + "]\n",
        "sources.tsv": "file\torigin\na.csv\tlab\n",
        "spikes.txt": SPIKES,
    }.items():
        (folder / name).write_text(content)
    assert nirflow.convert(folder, tmp_path / "out").counts == {"skipped": 7, "converted": 1}


@pytest.mark.parametrize("dt", ["0.1", "0.025", "0.3", "1"])
def test_milliseconds_on_an_edge_stay_in_their_step(dt):
    steps = np.arange(300_000)
    written = steps * Fraction(dt).numerator / Fraction(dt).denominator
    rule = Steps(float(Fraction(dt) / 1000))
    for times in (written, steps * float(dt), np.nextafter(written, 0)):
        assert np.array_equal(rule.of(in_seconds(times, 1e-3)), steps)
    assert np.array_equal(rule.of(in_seconds(written[:9000].astype("f4"), 1e-3)), steps[:9000])
    assert np.array_equal(rule.of(in_seconds(written[1:] - 1e-7, 1e-3)), steps[:-1])


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.sampled_from("ab"), st.integers(0, 9), st.floats(0, 9)), min_size=1, max_size=60
    )
)
def test_rows_in_any_order_reach_their_sample_and_node(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("rows") / "t.csv"
    path.write_text(
        "trial,population,neuron,time_s,label\n" + "".join(f"{s},{p},{n},{t!r},x{s}\n" for s, p, n, t in rows)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CELLS", 35)
        document = nirflow.open(path)
    trials = sorted({row[0] for row in rows})
    assert document.sample_columns["sample_id"].read().tolist() == trials
    assert document.sample_columns["label"].read().tolist() == [f"x{trial}" for trial in trials]
    assert set(document) == {row[1] for row in rows}
    for node in document:
        for position, trial in enumerate(trials):
            assert listed(document[node]["spikes"], position) == [row[2:] for row in rows if row[:2] == (trial, node)]


def test_named_neurons_steps_values_and_what_is_left_out(read):
    document = read("A title\nstep,unit,value,depth\n3,n10,0.5,1\n0,n2,2,7\n", dt="1ms")
    assert document.neuron_columns["neurons"]["name"].read().tolist() == ["n2", "n10"]
    assert document["neurons"]["values"].grid().tolist() == [[[2, 0], [0, 0], [0, 0], [0, 0.5]]]
    assert document.left_out == ["line 1, above the table", "the column depth"]
    assert "--t-max is 0.004 s" in "".join(document.assumed)


def test_a_header_that_is_replaced_is_reported(read):
    assert "'when,who'" in read("when,who\n1,2\n", columns="time_s,neuron").left_out[0]


def test_a_header_outranks_options_meant_for_other_files(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "headed.csv").write_text(SPIKES)
    (folder / "bare.csv").write_text("2,0.5\n")
    report = nirflow.convert(folder, tmp_path, columns="neuron,time", time_unit="s", t_max=1, neurons=20)
    assert ["option-unused" in {f.code for f in result.findings} for result in report.results] == [False, True]
    spikes = nirflow.open(tmp_path / "headed.csv.zarr")["neurons"]["spikes"]
    assert (listed(spikes)[0], spikes.t_max, spikes.n_neurons) == ((2, 0.0005), 1, 20)


def test_wide_tables(read, small_parts):
    values = np.random.default_rng(0).normal(size=(2, 9, 4))
    body = [",".join(map(repr, row)) for row in values.reshape(-1, 4).tolist()]
    timed = [f"{1 - i // 9},{(i % 9 + 1) / 10},{row}" for i, row in enumerate(body)]
    document = read("\n".join(["trial,t (ms),n0,n1,n2,n3", *timed]))
    grid = document["neurons"]["values"]
    assert np.array_equal(grid.data, values[::-1]) and (grid.dt, grid.t0) == (1e-4, 1e-4)
    assert document.neuron_columns["neurons"]["name"].read().tolist() == ["n0", "n1", "n2", "n3"]
    for lines in (body, ["0,1,2,3", *body], [",0,1,2,3", *(f"{i},{row}" for i, row in enumerate(body))]):
        grid = read("\n".join(lines), dt=1, columns="neuron..." if lines is body else None)["neurons"]["values"]
        assert np.array_equal(grid.data, values.reshape(1, -1, 4))
    assert read("N10,n2\n1,2\n", dt=1)["neurons"]["values"].grid().tolist() == [[[2, 1]]]
    node = read("\n".join(["I,v,w,spikes", *body]), dt=1)["neurons"]
    assert list(node) == ["I", "v", "w", "spikes"] and np.array_equal(
        node["w"].data, values.reshape(1, -1, 4)[..., 2:3]
    )


def test_ragged_tables(read, small_parts):
    def spikes(content, columns="time...", **hints):
        events = read(content, columns=columns, time_unit="ms", **hints)["neurons"]["spikes"]
        return listed(events), events.n_neurons

    assert spikes("1 2 3\n4\n") == ([(0, 0.001), (0, 0.002), (0, 0.003), (1, 0.004)], 2)
    assert spikes("1,2\n,\n4,\n", neurons=3) == ([(0, 0.001), (0, 0.002), (2, 0.004)], 3)
    assert spikes("1,2\n,\n4,\n", neurons=2) == ([(0, 0.001), (0, 0.002), (1, 0.004)], 2)
    assert spikes("3;1,5;2\n\n0;4\n7\n", "neuron,time...") == ([(3, 0.0015), (3, 0.002), (0, 0.004)], 8)


def test_parquet_from_other_programs(tmp_path):
    def read(columns, **hints):
        pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=2)
        return nirflow.open(tmp_path / "t.parquet", **hints)

    ticks = [2**60 + 1, 2**60 + 2, 2**60 + 3]
    document = read(
        {"time": pa.array(ticks, pa.duration("ns")), "neuron": pa.array(["b", "a", "b"]).dictionary_encode()}
        | {"trial": [0, 1, 0], "good": [True, False, True]}
    )
    spikes = document["neurons"]["spikes"]
    assert (spikes.time.read().tolist(), spikes.time_unit) == ([ticks[0], ticks[2], ticks[1]], 1e-9)
    assert spikes.idx.read().tolist() == [1, 1, 0] and document.sample_columns["good"].read().tolist() == [True, False]
    spikes = read({"spike_times": [[0.5, 1.5], [], [2.5], None]}, time_unit="ms")["neurons"]["spikes"]
    assert (listed(spikes), spikes.n_neurons) == ([(0, 0.0005), (0, 0.0015), (2, 0.0025)], 4)
    grid = read({"v0": pa.array([1, 2, 3], pa.float32()), "v1": pa.array([4, 5, 6], pa.float32())}, dt=1)["neurons"][
        "values"
    ]
    assert grid.data.dtype == "f4" and grid.grid().tolist() == [[[1, 4], [2, 5], [3, 6]]]
    assert read({"v": [1, 2, None]}, dt=1)["neurons"]["v"].grid()[0, :2, 0].tolist() == [1, 2]
    with pytest.raises(nirflow.DataError, match="row 2, column 2 is empty"):
        read({"time_s": [0.1, 0.2], "neuron": [1, None]})
    (tmp_path / "t.parquet").write_bytes((tmp_path / "t.parquet").read_bytes()[:-9])
    with pytest.raises(nirflow.DataError, match="damaged"):
        nirflow.open(tmp_path / "t.parquet")


def test_parsed_columns_outlive_the_process_that_opened_them_and_leave_nothing(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (path := tmp_path / "t.csv").write_text(SPIKES)
    document = open_location(locate(path), keep_lazy=True).document
    sent = pickle.dumps(document)
    assert any(scratch.iterdir())
    del document
    gc.collect()
    assert not any(scratch.iterdir())
    stale = pickle.loads(sent)
    path.write_text(SPIKES.replace("11", "7"))
    with pytest.raises(nirflow.DataError, match="changed"):
        listed(stale["neurons"]["spikes"])
    sent = pickle.dumps(open_location(locate(path), keep_lazy=True).document)
    gc.collect()
    assert listed(pickle.loads(sent)["neurons"]["spikes"])[-1] == (7, 0.1366)


def mixed(seed=0):
    """Three samples, of which the second is silent."""
    random = np.random.default_rng(seed)
    volts = random.normal(size=(3, 6, 2, 2)).astype("f4")
    volts[0, 0, 0] = -0.0, np.nan
    spikes = random.random((3, 11, 5)) < 0.5
    volts[1], spikes[1] = 0, False
    shared = {"idx": random.integers(0, 5, 50).astype("u2"), "offsets": [0, 45, 45, 50], "n_neurons": 9, "t_max": 2.0}
    tree = {
        "=lif": {"v": Grid(volts, 1e-4, 0.5), "spikes": Grid(spikes, 0.1)},
        "in": {
            "sub": {
                "ticks": Events(time=np.arange(50) * 7, time_unit=1e-6, **shared),
                "valued": Events(time=np.sort(random.random(50)).astype("f2"), value=random.normal(size=50), **shared),
            }
        },
    }
    labels = {"source_file": np.array(["a,b.h5", '=1+"1"', "é;@x"], object), "time": np.array([7, 8, 9], ">i2")}
    labels |= {"-pose": np.array([0.1, 0.2, 0.3]), "box": np.ones((3, 2))}
    extras = {SAMPLE_COLUMNS: {name: InMemory(values) for name, values in labels.items()}}
    return Document("recording", tree, extras | {NEURON_COLUMNS: {"=lif": {"id": InMemory(np.arange(5))}}})


@pytest.mark.parametrize("seed", range(3))
def test_parquet_gives_the_recording_back_with_no_options(seed, tmp_path, small_parts):
    nirflow.write(mixed(seed), tmp_path / "a.zarr")
    (result,) = nirflow.convert(tmp_path / "a.zarr", tmp_path / "t.parquet", verify=True).results
    assert result.verified and result.full_copy and pq.ParquetFile(tmp_path / "t.parquet").num_row_groups > 8
    assert nirflow.diff(tmp_path / "a.zarr", tmp_path / "t.parquet") == []
    back, original = nirflow.open(tmp_path / "t.parquet"), mixed(seed)
    assert np.array_equal(back["=lif"]["spikes"].data[1:, 3:9, 2:4], original["=lif"]["spikes"].data[1:, 3:9, 2:4])
    assert np.array_equal(back["in"]["sub"]["ticks"].time[19:47], np.arange(19, 47) * 7)


def test_a_nir_file_comes_back_from_parquet(recording_file, tmp_path):
    nirflow.convert(recording_file, tmp_path / "t.parquet")
    nirflow.convert(tmp_path / "t.parquet", tmp_path / "back.h5", verify=True)
    assert nirflow.diff(recording_file, tmp_path / "back.h5") == []


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_exported_rows_make_sense_without_nirflow(suffix, tmp_path, small_parts):
    nirflow.write(document := mixed(), path := tmp_path / f"t.{suffix}")
    rows = (pq.read_table(path) if suffix == "parquet" else pyarrow.csv.read_csv(path)).to_pylist()
    spikes = [row for row in rows if row["observable"] == "spikes"]
    cells = [[row["sample"], row["step"], row["neuron"]] for row in spikes]
    assert cells == [*np.argwhere(document["=lif"]["spikes"].grid()).tolist(), [1, None, None]]
    assert all(row["time_s"] == row["step"] / 10 for row in spikes[:-1])
    assert all(row["sample_time"] == 7 + row["sample"] for row in rows)
    valued = [row for row in rows if row["observable"] == "valued"][:-1]
    assert [row["value"] for row in valued] == document["in"]["sub"]["valued"].value.read().tolist()
    volts = [row["value"] for row in rows if row["observable"] == "v" and row["sample"] == 2]
    assert np.array_equal(np.array(volts, "f4"), document["=lif"]["v"].data[2].ravel())
    assert {row["node"] for row in valued} == {"in/sub"} and spikes[0].get("dt", 0.1) == 0.1


def test_a_csv_reads_back_with_its_shapes_silent_samples_and_labels(tmp_path, small_parts):
    result = nirflow.write(document := mixed(), tmp_path / "t.csv")
    assert not result.full_copy and {"sample_columns/box", "neuron_columns"} <= {f.path for f in result.findings}
    back = nirflow.open(tmp_path / "t.csv")
    for path, item in leaves(document.tree):
        found = back["/".join(path[:-1])][path[-1]]
        assert signature(found) == signature(item) | {"kind": kind_by_name(path[-1])}
        for name, column in item.columns.items():
            assert found.columns[name].read().tobytes() == column.read().tobytes()
    assert back["in/sub"]["ticks"].t_max == 2
    assert np.array_equal(back["=lif"]["v"].data[2, 1:4, 1:], document["=lif"]["v"].data[2, 1:4, 1:])
    for name in ("source_file", "-pose"):
        assert np.array_equal(back.sample_columns[name], document.sample_columns[name])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_exported_table_states_its_kinds_and_shapes_and_refuses_other_options(suffix, tmp_path):
    events = Events(idx=[5], time=np.float32([0.7]), offsets=[0, 1], n_neurons=12, neuron_shape=(2, 2, 3), t_max=1.0)
    grid = Grid(np.full((1, 2, 3), 2**60 + 1), 0.5, kind="signal")
    nirflow.write({"n": {"a": replace(events, kind="spikes"), "b": grid}}, path := tmp_path / f"t.{suffix}")
    node = nirflow.open(path, neurons=12, t_max=1)["n"]
    assert (node["a"].kind, node["a"].neuron_shape, node["a"].time.dtype) == ("spikes", (2, 2, 3), "f4")
    assert node["b"].kind == "signal" and node["b"].data.read().tolist() == [[[2**60 + 1] * 3] * 2]
    for name, value in {"neurons": 20, "t_max": 3, "t0": 0.1, "time_unit": "ms", "columns": "time,neuron"}.items():
        with pytest.raises(nirflow.DataError, match=f"`{name}` is not used"):
            nirflow.open(path, **{name: value})


def test_the_csv_parts_of_an_export_are_read_alone_and_together(tmp_path):
    spikes = np.zeros((3, 5, 4), "u1")
    spikes[0, 1, 2] = spikes[2, 4, 0] = 2
    for label, sample in zip(["7", "silent", "x"], spikes):
        nirflow.write({"l": {"spikes": Grid(sample[None], 1e-3)}}, tmp_path / "in" / f"{label}.h5")
    nirflow.export(tmp_path / "in" / "{label}.h5", tmp_path / "parts", to="csv", part_samples=1)
    alone = [nirflow.open(part)["l"]["spikes"].data.read()[0] for part in sorted(tmp_path.glob("parts/*.csv"))]
    assert np.array_equal(alone, spikes)
    together = nirflow.open(tmp_path / "parts")
    assert np.array_equal(together["l"]["spikes"].data, spikes)
    assert together.sample_columns["label"].read().tolist() == ["7", "silent", "x"]


@pytest.mark.parametrize("edit", ["reversed", "doubled", "without about"])
def test_an_edited_or_older_csv_is_read_by_its_rows(edit, tmp_path):
    nirflow.write({"l": {"v": Grid(np.array([[[1.0, 2.0], [0.0, 3.0]]]), 1.0)}}, source := tmp_path / "a.zarr")
    nirflow.convert(source, path := tmp_path / "t.csv")
    header, *rows = path.read_text().splitlines()
    lines = [header, *(rows[::-1] if edit == "reversed" else rows * 2 if edit == "doubled" else rows)]
    path.write_text("".join(f"{line.rpartition(',')[0] if edit == 'without about' else line}\n" for line in lines))
    found = nirflow.open(path)["l"]["v"]
    assert sorted(found.value.read().tolist()) == sorted([1, 2, 3] * (1 + (edit == "doubled")))
    if edit == "without about":
        assert nirflow.convert(source, path).counts == {"unchanged": 1}


def test_no_cell_of_a_csv_is_a_formula(tmp_path):
    nirflow.write(mixed(), tmp_path / "t.csv")
    for separator in ",;\t":
        with open(tmp_path / "t.csv", newline="", encoding="utf-8") as file:
            found = {cell for row in csv.reader(file, delimiter=separator) for cell in row}
        assert not [cell for cell in found if cell.lstrip().startswith(tuple("=+-@")) and not cells.is_number(cell)]


@given(st.text("=+-@'\"; \t\r\na", max_size=6))
def test_guarding_text_can_be_undone(name):
    assert cells.unguarded(safe := cells.guarded(name)) == name and not safe.lstrip().startswith(tuple("=+-@"))


def test_what_a_table_cannot_hold_is_refused(tmp_path):
    large, real = Grid(np.full((1, 1, 1), 2**53 + 1), 1.0), Grid(np.full((1, 1, 1), 0.5), 1.0)
    for node, message in [
        ({"a": large, "b": real}, "n/a exactly"),
        ({"a": Grid(np.ones((1, 1, 1), "c8"), 1.0)}, "complex"),
    ]:
        with pytest.raises(nirflow.DataError, match=message):
            nirflow.write(Document("recording", {"n": node}), tmp_path / "t.parquet")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_rerun_finds_a_table_unchanged_and_verify_finds_it_changed(suffix, place, tmp_path):
    for seed in (0, 1):
        nirflow.write(mixed(seed), tmp_path / f"{seed}.zarr")
    source, target = tmp_path / "0.zarr", f"{place}/t.{suffix}"
    for outcome, memory in (("converted", "1GiB"), ("unchanged", "400MiB")):
        (result,) = nirflow.convert(source, target, verify=True, memory=memory).results
        assert (result.outcome, result.verified, result.full_copy) == (outcome, True, suffix == "parquet")
    output = cli("verify", target, "--against", source, "--allow-partial")
    assert output.exit_code == 0 and ("not a full copy" in output.output) == (suffix == "csv")
    with pytest.raises(nirflow.NirflowError, match=r"differs from its source: (line|row) \d"):
        nirflow.verify(target, tmp_path / "1.zarr")
    with pytest.raises(nirflow.NirflowError, match="holds other values than its source gives"):
        nirflow.convert(tmp_path / "1.zarr", target)
    with fsspec.open(target) as file:
        content = file.read()
    changes = [content[:-20], content + b"0\n", content[:40] + bytes([content[40] ^ 1]) + content[41:]]
    for changed in changes + [content.replace(b'"rows":', b'"rowz":')] * (suffix == "parquet"):
        with fsspec.open(target, "wb") as file:
            file.write(changed)
        assert cli("verify", target, "--against", source, "--allow-partial").exit_code == 1
    assert nirflow.convert(source, target, overwrite=True, verify=True).counts == {"converted": 1}


def test_a_filtered_export_is_read_by_its_rows(tmp_path):
    nirflow.write(document := mixed(), tmp_path / "t.parquet")
    table = pq.read_table(tmp_path / "t.parquet", filters=[("observable", "=", "ticks")])
    pq.write_table(table, tmp_path / "part.parquet")
    back = nirflow.open(tmp_path / "part.parquet")
    assert list(back) == ["in/sub"] and back["in/sub"]["ticks"].n_samples == 3
    assert np.array_equal(back["in/sub"]["ticks"].idx, document["in"]["sub"]["ticks"].idx)


def large_table(path, count):
    order = np.arange(count)
    table = pa.table({"trial": order % 3, "time_ms": order / 8, "neuron": order * 7919 % 1000})
    pq.write_table(table, path) if path.suffix == ".parquet" else pyarrow.csv.write_csv(table, path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_table_streams_from_s3(suffix, s3, tmp_path):
    path = large_table(tmp_path / f"t.{suffix}", count := 150_000 if suffix == "csv" else 500_000)
    assert path.stat().st_size > 2 * 2**20
    fsspec.filesystem("s3").put(str(path), f"{s3}/t.{suffix}")
    idx, times = nirflow.open(f"{s3}/t.{suffix}")["neurons"]["spikes"].events(2)
    order = np.arange(2, count, 3)
    assert np.array_equal(idx, order * 7919 % 1000) and np.array_equal(times, order / 8000)


def test_tables_convert_within_the_memory_limit(tmp_path):
    count, limit = 20_000_000 if SOAK else 300_000, 256 * 2**20
    large_table(tmp_path / "a.csv", count)
    steps = [("a.csv", "b.parquet"), ("b.parquet", "c.csv")]
    if SOAK:
        steps += [(large_table(tmp_path / "d.parquet", count).name, "e.zarr"), ("a.csv", "f.zarr")]
    for source, target in steps:
        assert (
            peak_memory(NIRFLOW, "convert", tmp_path / source, tmp_path / target, "--verify", "--memory", limit) < limit
        )
    assert pq.read_metadata(tmp_path / "b.parquet").num_rows == count
    with pytest.raises(nirflow.DataError, match=r'needs `memory="\d+MiB"`'):
        nirflow.convert(tmp_path / "b.parquet", tmp_path / "g.zarr", memory="144MiB")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_export_of_tables_keeps_each_sample_s_source(suffix, tmp_path):
    for chip, content in {"=a": SPIKES, "b": "time_ms,neuron\n", "c": SPIKES.replace(",2", ",5")}.items():
        (tmp_path / f"run-{chip}.csv").write_text(content)
    call = [
        "export",
        tmp_path / "run-{chip}.csv",
        tmp_path / f"all.{suffix}",
        "--neurons",
        12,
        "--t-max",
        1,
        "--verify",
    ]
    assert [cli(*call).output.split()[0] for _ in range(2)] == ["converted", "unchanged"]
    back = nirflow.open(tmp_path / f"all.{suffix}")
    assert back.sample_columns["chip"].read().tolist() == ["=a", "b", "c"]
    spikes = back["neurons"]["spikes"]
    assert (spikes.starts.tolist(), listed(spikes, 2)[0]) == ([0, 3, 3, 6], (5, 0.0005))
