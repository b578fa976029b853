"""What the rows and columns of other programs' tables mean, and what the options do to them."""

import gzip
import os
import sys
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nirflow
from benchmarks.race import peak_memory
from nirflow.storage.formats.tables import columnar, row_batches, text

NAN = float("nan")
NEST = "# NEST version: 3.6.0\n# RecordingBackendASCII version: 2\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Opens text, bytes or a frame, a few cells at a time."""
    for module in (text, columnar):
        monkeypatch.setattr(module, "CELLS", 7)

    def read(content, name="t.csv", **hints):
        if isinstance(content, pd.DataFrame):
            content.to_parquet(path := tmp_path / "t.parquet", row_group_size=2)
        else:
            (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return nirflow.open(path, **hints)

    return read


def events(document, name="spikes", sample=0):
    return list(zip(*(column.tolist() for column in document["neurons"][name].events(sample))))


def cells(document, name="values"):
    return document["neurons"][name].data.read()[0]


def neuron_column(document, name):
    return document.neuron_columns["neurons"][name].read().tolist()


@pytest.mark.parametrize(
    ("content", "hints", "expected"),
    [
        ("n0,n1\n,\n1,2\n,\n\n3,\n,\n", {}, [[NAN, NAN], [1, 2], [NAN, NAN], [3, NAN], [NAN, NAN]]),
        ("\t\n1\t2\n", {"columns": "neuron..."}, [[NAN, NAN], [1, 2]]),
        ('n0\n""\n1\n""\n\n', {}, [[NAN], [1], [NAN]]),
        ("n0\n1\n\n2\n", {"t_max": 3}, [[1], [NAN], [2]]),
        ("n0\n1\n\n2\n", {"t_max": 2}, [[1], [2]]),
        ("t_s,n0\n0,1\n,\n1,\n2,3\n", {}, [[1], [NAN], [3]]),
        ("n0,n1\nNA,#N/A\nTRUE,false\n3\n", {}, [[NAN, NAN], [1, 0], [3, NAN]]),
        ("n0,n1\nmV,mV\n1,2\n", {}, [[1, 2]]),
        (",1\n0,\n", {"columns": "neuron..."}, [[NAN, 1], [0, NAN]]),
        ("0,1,2\n0.0,1.0,2.5\n", {}, [[0, 1, 2.5]]),
        ("0,1,2\n0,1,1\n", {"columns": "0,1,..."}, [[0, 1, 1]]),
        ("0,1,2\n0,1,1\n", {"columns": "neuron...", "t_max": 2}, [[0, 1, 2], [0, 1, 1]]),
        (",7,9\n0,5,6\n1,7,8\n", {"columns": "neuron..."}, [[5, 6], [7, 8]]),
        ('"n0" "n1"\n"1" 5 6\n"2" 7 8\n', {}, [[5, 6], [7, 8]]),
    ],
)
def test_every_step_of_a_trace_keeps_its_place(content, hints, expected, read):
    document = read(content, dt=1, **hints)
    np.testing.assert_array_equal(cells(document), expected)
    assert document["neurons"]["values"].kind == "unknown"


@pytest.mark.parametrize(
    ("content", "hints", "message"),
    [
        ("v\n1\n\n2\n", {"dt": 1}, 'line 3 is empty.*`t_max="3s"`.*`t_max="2s"`'),
        ("v\n1\n  \n2\n", {"dt": 1}, "line 3 is empty"),
        ("v\n#DIV/0!\n2\n", {"dt": 1}, "line 2, column 1"),
        ("n0,n1\n(1.5),1\n(2.5),2\n", {"dt": 1}, "line 2, column 1"),
        ("time_s,neuron,v\n0,1,-70 mV\n", {}, "line 2, column 3"),
        ("time,v\nms,mV\n0,1\n1,2\n", {"time_unit": "s"}, "`time_unit` is not used"),
        ("a,b\n1.5,2\n1.", {"dt": 1}, "line 3.*cut short"),
        ("a b\n1 2\n \n3 4\n", {"dt": 1}, "line 3 is empty"),
        ("0,1,2\n0,1,1\n", {"dt": 1, "columns": "neuron..."}, r'`columns="0,1,\.\.\."`.*`t_max="2s"`'),
        ("0,1\n0.5,1.0\n", {"columns": "time_s,neuron"}, "may number the columns or be data"),
        ("time_s,v\n1,0\n2,0\n3,0\n1,0\n2,0\n", {}, "line 5 is at 1 s, no later than the row before"),
        ("time_s,v\n0,0\n1,0\n\n2,0\n4,0\n5,0\n", {}, "line 6 is at 4 s, not at 3 s"),
        ("time_s,v\n0,0\n5,0\n6,0\n7,0\n", {}, "line 3 is at 5 s"),
        ("trial,time_s,v\n0,0,0\n0,1,0\n1,2,0\n1,3,0\n", {}, "line 4 is at 2 s, not at 0 s"),
        ("time_s,neuron,voltage\n0.1,0,-70\n0.2,1,-60\n0.4,1,-65\n", {}, "voltage is taken as a signal.*`spikes="),
        ("time_s,neuron,voltage\n0.1,0,-70\n0.2,1,-60\n", {}, "line 3.*voltage is taken as a signal"),
        ("a,b\n0.1,0.2\n", {"columns": "time_s..."}, 'axes="time,neuron".*axes="neuron,time"'),
        ("time_ns,neuron\n1700000000000000001,1\n" + "1,1\n" * 4 + "0.5,1\n", {}, "line 7.*too long"),
        (gzip.compress(b"time_s,neuron\n" + b"1,2\n" * 99)[:-9], {}, "cut short"),
        ("# dt = 0.1\n# variable = v\n-60\t0\n-61\t1\n", {"columns": "time_ms,neuron"}, "PyNN"),
        ("t\tSpikes\tUnit\n[ms]\t[uV]\n1\t-8\t0\n\nt\tSpikes\tUnit\n2\t-8\t0\n", {"time_unit": "ms"}, "line 5"),
    ],
)
def test_what_may_be_read_in_two_ways_or_in_none_is_refused(content, hints, message, read):
    with pytest.raises(nirflow.DataError, match=message):
        read(content, **hints)


SPIKES, TRACES = "time_ms,neuron\n0.55,2\n", "time_ms,n0,n1\n1,5,6\n2,7,8\n"


@pytest.mark.parametrize(
    ("content", "name", "taken", "refused"),
    [
        (SPIKES, "columns", "t,sender", "neuron,time"),
        (SPIKES, "columns", "time_ms,neuron", "time_s,neuron"),
        (SPIKES, "columns", "time,neuron", "time,neuron,value"),
        (SPIKES, "time_unit", "ms", "s"),
        (SPIKES, "axes", None, "time,neuron"),
        (TRACES, "columns", "time,neuron...", "neuron..."),
        (TRACES, "columns", "time,a,b", "a,time,b"),
        (TRACES, "axes", "time,neuron", "neuron,time"),
        (TRACES, "dt", "1ms", "2ms"),
        (TRACES, "t0", "1ms", 0),
        (TRACES, "t_max", "3ms", "2ms"),
        (TRACES, "neurons", 2, 3),
    ],
)
def test_an_option_agrees_with_the_table_or_is_refused(content, name, taken, refused, read):
    assert not read(content, **{name: taken}).unused
    with pytest.raises(nirflow.DataError, match=f"`{name}` is not used"):
        read(content, **{name: refused})


def test_a_name_under_a_title_is_no_unit(read):
    assert cells(read("Run 1\nV\n0.5\n", dt=1), "V").tolist() == [[0.5]]


def test_the_unit_of_a_sonata_table_is_only_assumed(read):
    content = "timestamps,node_ids\n1.5,0\n"
    assert events(read(content, time_unit="s")) == [(0, 1.5)]
    assert events(document := read(content)) == [(0, 0.0015)] and "--time-unit is ms" in document.assumed[0]


def test_times_that_are_not_even_steps_are_kept(read, tmp_path):
    even = 1_700_000_000.1234 + np.arange(50) * 1e-3
    document = read(pd.DataFrame({"time_s": even, "v": 0.5}).to_csv(index=False))
    assert (document["neurons"]["v"].t0, document["neurons"]["v"].dt, document.extras) == (even[0], 1e-3, {})
    measured = np.arange(50) * 1e-3 + np.random.default_rng(0).uniform(-2e-5, 2e-5, 50)
    read(pd.DataFrame({"time_s": measured, "v": 0.5}).to_csv(index=False))
    (result,) = nirflow.convert(tmp_path / "t.csv", tmp_path / "t.zarr", verify=True).results
    assert any("extras['times']" in finding.message for finding in result.findings) and not result.full_copy
    assert np.array_equal(nirflow.open(tmp_path / "t.zarr").extras["times"]["neurons"][0, :, 0], measured)


@pytest.mark.parametrize("as_text", [True, False])
def test_nanoseconds_since_1970_stay_exact(as_text, read):
    ticks = [5, 6, 7, 8, *(1_700_000_000_000_000_001 + np.arange(5) * 50).tolist()]
    frames = pd.DataFrame({"time_ns": ticks, "neuron": 0}), pd.DataFrame({"time_ns": ticks[4:], "v": 0.5})
    long, wide = (read(frame.to_csv(index=False) if as_text else frame) for frame in frames)
    assert (long["neurons"]["spikes"].time.read().tolist(), long["neurons"]["spikes"].time_unit) == (ticks, 1e-9)
    assert wide.extras["times"]["neurons"].read().ravel().tolist() == ticks[4:]
    assert (wide["neurons"]["v"].dt, wide.extras["time_unit"]) == (5e-8, 1e-9)


@pytest.mark.parametrize(
    ("head", "row", "hints"),
    [
        (NEST + "sender\ttime_ms\tV_m\tw\n", "{n}\t{t}.000\t{v}\t{n}\n", {}),
        (NEST + "# sender\ttime_ms\tV_m\tw\n", "{n}\t{t}.000\t{v}\t{n}\n", {}),
        (NEST + "sender\ttime_step\ttime_offset\tV_m\tw\n", "{n}\t{t}0\t0.000\t{v}\t{n}\n", {"dt": "0.1ms"}),
        ("", "{n}\t{t}.000\t{v}\t{n}\t\n", {"columns": "neuron,time_ms,V_m,w"}),
        ("", "{n}\t{t}0\t{v}\t{n}\t\n", {"columns": "neuron,step,V_m,w", "dt": "0.1ms"}),
        ("V_m,w,senders,times\n", "{v},{n},{n},{t}\n", {"time_unit": "ms"}),
    ],
)
def test_a_multimeter_s_rows_are_voltages(head, row, hints, read):
    order = [(n, t) for times in ((1, 2), (3, 4)) for n in (12, 3, 7) for t in times]
    document = read(head + "".join(row.format(n=n, t=t, v=-70.5 + 10 * n + t) for n, t in order), "m.dat", **hints)
    volts = document["neurons"]["V_m"]
    assert (list(document["neurons"]), volts.kind, volts.dt, volts.t0) == (["V_m", "w"], "signal", 1e-3, 1e-3)
    assert neuron_column(document, "id") == [3, 7, 12] and cells(document, "w").tolist() == [[3, 7, 12]] * 4
    assert cells(document, "V_m").tolist() == [[-70.5 + 10 * n + t for n in (3, 7, 12)] for t in (1, 2, 3, 4)]


def test_nest_s_other_recorders(read):
    precise = read(NEST + "sender\ttime_step\ttime_offset\n4\t10\t0.001\n", "s.dat", dt="0.1ms")
    assert events(precise) == [(4, pytest.approx(0.000999, abs=1e-18))] and not precise.unused
    assert events(read("4\t1.500\t\n", "s.gdf", columns="neuron,time_ms")) == [(4, 0.0015)]
    rows = "1\t2.000\t0.5\t9\t0\t0\n1\t2.000\t0.7\t8\t0\t1\n1\t5.000\t0.6\t9\t0\t0\n"
    weights = read(NEST + "sender\ttime_ms\tweights\ttargets\treceptors\tports\n" + rows, "w.dat")
    found = weights["neurons"]["weights"]
    assert (found.kind, found.idx.read().tolist(), found.value.read().tolist()) == (
        "signal",
        [1, 0, 1],
        [0.5, 0.7, 0.6],
    )
    assert [neuron_column(weights, name) for name in ("id", "target", "port")] == [[1, 1], [8, 9], [1, 0]]
    states = read(NEST + "sender\ttime_ms\tstate\n1\t2.000\t1\n1\t7.000\t0\n", "b.dat")["neurons"]["state"]
    assert (states.kind, states.value.read().tolist()) == ("signal", [1, 0])
    assert read(NEST + "sender\ttime_ms\tV_m\n", "m.dat")["neurons"] == {}


@pytest.mark.parametrize(
    ("suffix", "head", "hints"), [("dat", NEST + "sender\ttime_ms\n", {}), ("gdf", "", {"columns": "neuron,time_ms"})]
)
def test_a_run_without_spikes_is_a_sample(suffix, head, hints, tmp_path):
    for run, rows in enumerate(["1\t1.500\n", "", "2\t2.500\n2\t3.500\n"]):
        (tmp_path / f"{run}.{suffix}").write_text(head + rows)
    nirflow.export(tmp_path / f"*.{suffix}", tmp_path / "all.zarr", neurons=3, t_max=1, **hints)
    assert nirflow.open(tmp_path / "all.zarr")["neurons"]["spikes"].starts.tolist() == [0, 1, 1, 3]


def test_the_names_of_further_columns_say_whether_rows_are_spikes(read):
    dense = "trial,node,time_s,neuron,v,spike\n" + "".join(
        f"{trial},{node},{t},{n},{trial}{t}{n},{t}\n"
        for n, node in enumerate("aab")
        for t in (0, 1)
        for trial in (2, 1)
    )
    document = read(dense)
    assert document["a"]["v"].data.read().tolist() == [[[100, 101], [110, 111]], [[200, 201], [210, 211]]]
    assert (document["b"]["spike"].kind, document["b"]["spike"].data.read().tolist()) == ("spikes", [[[0], [1]]] * 2)
    counted = read("step,neuron,count\n0,0,0\n1,0,2\n", dt=1)["neurons"]["count"]
    assert (counted.kind, counted.grid().tolist()) == ("spikes", [[[0], [2]]])
    for header, hints in {"spike_time_s": {}, "time_s": {"spikes": "spikes"}}.items():
        document = read(f"{header},neuron,peak_voltage\n0.5,1,-40\n", **hints)
        assert (events(document), document.left_out) == ([(1, 0.5)], ["the column peak_voltage"])
    assert cells(read("time_s,neuron,g\n0,1,5\n1,1,6\n", signals="g"), "g").tolist() == [[5], [6]]


def test_one_neuron_s_times_and_a_column_for_each_unit(read):
    assert events(read("0.11\n0.25\n", columns="time", time_unit="s")) == [(0, 0.11), (0, 0.25)]
    assert events(read("trial,spike_time_s\n0,0.5\n1,0.25\n"), sample=1) == [(0, 0.25)]
    frame = pd.DataFrame({"b": [0.1, 0.2, 0.7], "a": [0.15, NAN, NAN], "silent": NAN})
    for content in (frame, frame.to_csv(), frame.to_csv(index=False, na_rep="NaN")):
        document = read(content, columns="time...", axes="time,neuron", time_unit="s")
        assert events(document) == [(0, 0.1), (1, 0.15), (0, 0.2), (0, 0.7)]
        assert neuron_column(document, "name") == ["b", "a", "silent"]


@pytest.mark.parametrize("as_text", [True, False])
def test_ids_too_long_for_an_index_become_a_column(as_text, read):
    ids = [720575940600000003, 5, 5, 5, 5, 720575940600000001, 2**64 - 1]
    frame = pd.DataFrame({"time_s": 0.5, "neuron": np.array(ids, np.uint64)})
    document = read(frame.to_csv(index=False) if as_text else frame)
    assert [neuron_column(document, "id")[idx] for idx, _ in events(document)] == ids
    assert document["neurons"]["spikes"].n_neurons == 4


def test_comments_of_any_number_and_names_that_look_like_them(read):
    for count in (11, 5000):
        content = "".join(f"# setting {line}: the time is on\n" for line in range(count)) + "1.5 0\n2.5 1\n"
        assert events(read(content, "t.txt", columns="time_s,neuron")) == [(0, 1.5), (1, 2.5)]
    with pytest.raises(nirflow.DataError, match="line 5003, column 1"):
        read(content + "x 1\n", columns="time_s,neuron")
    assert neuron_column(read("unit,time_s\n#2,0.5\n#1,0.7\n"), "name") == ["#1", "#2"]


def test_the_index_and_the_attributes_of_a_frame(read):
    frame = pd.DataFrame({"spike_times_s": [[0.1], [], [0.3]]}, pd.RangeIndex(101, 104, name="unit"))
    frame.attrs = {"subject": "mouse7", "depths": [1, 2.5]}
    assert events(document := read(frame)) == [(101, 0.1), (103, 0.3)] and document.extras["attrs"] == frame.attrs
    document = read(frame.rename_axis(None).assign(area=["a", "b", "a"]))
    assert (events(document), document.left_out) == ([(0, 0.1), (2, 0.3)], [])
    assert (neuron_column(document, "index"), neuron_column(document, "area")) == ([101, 102, 103], ["a", "b", "a"])
    for index in (pd.RangeIndex(4, 10, 2, name="time_ms"), pd.to_timedelta([4, 6, 8], "ms")):
        grid = read(pd.DataFrame(np.eye(3), index), columns="neuron...")["neurons"]["values"]
        assert (grid.t0, grid.dt, grid.grid()[0].tolist()) == (0.004, 0.002, np.eye(3).tolist())
    document = read(pd.DataFrame(np.eye(3), pd.Index([3, 1, 7], name="frame")), dt=1)
    assert (cells(document).tolist(), document.left_out) == (np.eye(3).tolist(), ["the column frame"])


def test_lists_of_integers_stay_ticks_and_are_numbered_within_their_trial(read):
    document = read(pd.DataFrame({"trial": [0, 1, 0, 1], "times_ms": [list(range(9)), [], [3], [4]]}))
    assert document["neurons"]["spikes"].time_unit == 1e-3 and events(document, sample=1) == [(1, 0.004)]
    assert events(document) == [*((0, tick / 1000) for tick in range(9)), (1, 0.003)]


def test_many_columns_and_long_lists_are_read_in_pieces(read, monkeypatch):
    monkeypatch.setattr(row_batches, "_SMALL", 0)
    monkeypatch.setattr(row_batches, "_VALUES", 4)
    values = np.arange(200.0).reshape(5, 40)
    frame = pd.DataFrame(values).add_prefix("n").assign(trial=pd.Categorical(["a"] * 5))
    assert np.array_equal(cells(read(frame, dt=1)), values)
    assert events(read(pd.DataFrame({"times_s": list(values)}))) == [(at // 40, at) for at in range(200)]


def test_long_lists_and_many_columns_are_read_within_the_memory_limit(tmp_path):
    lists = pa.ListArray.from_arrays(np.arange(17, dtype="i4") * 300_000, np.zeros(16 * 300_000))
    pq.write_table(pa.table({"spike_times_s": lists}), tmp_path / "lists.parquet")
    column = pa.array(np.arange(40_000.0))
    pq.write_table(pa.table({f"n{at}": column for at in range(300)}), tmp_path / "wide.parquet")
    script = "import nirflow, sys; nirflow.open(sys.argv[1]); nirflow.open(sys.argv[2], dt=1)"
    assert (
        peak_memory(sys.executable, "-c", script, tmp_path / "lists.parquet", tmp_path / "wide.parquet") < 200 * 2**20
    )


def test_many_nodes_take_linear_time(tmp_path):
    def took(nodes):
        rows = "".join(f"p{row % nodes},n{row},0.5\n" for row in range(2 * nodes))
        (tmp_path / "t.csv").write_text(f"node,neuron,time_s\n{rows}")
        start = time.process_time()
        assert len(nirflow.open(tmp_path / "t.csv")) == nodes
        return time.process_time() - start

    assert took(6000) < 25 * took(600)


@pytest.mark.parametrize(("name", "first", "second"), [("spike_count", 2, 1), ("current", 100, 200), ("rate", 20, 40)])
def test_what_describes_a_trial_is_its_label(name, first, second, tmp_path):
    (path := tmp_path / "t.csv").write_text(
        f"time_ms,unit,trial,{name}\n1,0,0,{first}\n2,0,0,{first}\n1,0,1,{second}\n"
    )
    document = nirflow.open(path)
    assert document["neurons"]["spikes"].grid("1ms").sum((1, 2)).tolist() == [2, 1]
    assert document.sample_columns[name][:].tolist() == [first, second]


@pytest.mark.parametrize(
    ("text", "option", "given"),
    [
        ("spike,time_ms,unit\n1,1,0\n2,2,1\n3,3,0\n", '`spikes="spikes"`', {"spikes": "spikes"}),
        ("t_ms,i\n1,0\n2,1\n3,0\n", '`columns="time,neuron"`', {"columns": "time,neuron"}),
    ],
)
def test_a_name_with_two_meanings_is_asked_about(text, option, given, tmp_path):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(nirflow.DataError, match=option):
        nirflow.open(path)
    assert nirflow.open(path, **given)["neurons"]["spikes"].events(0).idx.tolist() == [0, 1, 0]


@pytest.mark.parametrize("way", ["parquet", "with an index", "sorted", "shifted"])
def test_an_exported_signal_means_the_same_after_a_pass_through_pandas(way, tmp_path):
    values, suffix = [5.0, 0, 0, 7], "parquet" if way == "parquet" else "csv"
    nirflow.write({"n": {"v": nirflow.Grid(np.reshape(values, (1, 4, 1)), 1e-3, 0.1)}}, tmp_path / f"a.{suffix}")
    if way == "parquet":
        pd.read_parquet(tmp_path / "a.parquet").to_parquet(tmp_path / "b.parquet")
    else:
        frame = pd.read_csv(tmp_path / "a.csv").sort_values("value", ascending=way != "sorted")
        frame["time_s"] += way == "shifted"
        frame.to_csv(tmp_path / "b.csv", index=way == "with an index")
    signal = nirflow.open(tmp_path / f"b.{suffix}")["n"]["v"]
    assert (signal.t0, signal.grid("1ms").ravel().tolist()) == (1.1 if way == "shifted" else 0.1, values)


def test_a_table_opens_while_another_run_removes_the_folder_of_drafts(tmp_path, monkeypatch):
    make, lost = os.makedirs, []

    def racing(path, **options):
        if not lost:
            lost.append(path)
            raise FileExistsError(path)
        make(path, **options)

    (path := tmp_path / "t.csv").write_text("time_ms,neuron\n1,4\n")
    monkeypatch.setattr(os, "makedirs", racing)
    assert nirflow.open(path)["neurons"]["spikes"].idx[:].tolist() == [4] and lost
