"""Heidelberg, NWB, SONATA and plain HDF5 files, each against what h5py reads from it."""

import gc
import gzip
import os
import pickle
import shutil
import tempfile
import zipfile
from fractions import Fraction

import h5py
import numpy as np
import pytest
from mutations import check_clean, mutated

import nirflow
from benchmarks import heidelberg
from benchmarks.race import peak_memory
from nirflow.storage.formats.hdf5 import sandbox
from support import NIRFLOW, SOAK, cli, files, filesystem, hdf5_content


def save(path, members, attributes=None, **options):
    with h5py.File(path, "w", **options) as file:
        for name, value in members.items():
            file[name] = value
        for name, named in (attributes or {}).items():
            file[name].attrs.update(named)
    return path


def rows(seed, lengths=(40, 0, 3, 70_000, 1, 0, 900, 2100, 0)):
    random = np.random.default_rng(seed)
    return tuple(zip(*(heidelberg.utterance(random, length) for length in lengths)))


def save_shd(path, times, units, dtypes=("f2", "u2"), file_options=None, **storage):
    count = len(times)
    others = {
        "labels": np.arange(count, dtype="u2") % 4,
        "extra/speaker": np.arange(count) * 2,
        "extra/keys": np.array([b"eins"] * count),
        "extra/meta_info/age": [21, 56],
    }
    save(path, others, {"labels": {"CLASS": np.bytes_("EARRAY"), "TITLE": h5py.Empty("S1")}}, **(file_options or {}))
    with h5py.File(path, "r+") as file:
        for name, column, dtype in zip(("times", "units"), (times, units), dtypes):
            dataset = file.create_dataset(f"spikes/{name}", (len(column),), h5py.vlen_dtype(dtype), **storage)
            for number in np.random.default_rng(0).permutation(len(column)):
                if len(column[number]) or number % 2:  # an empty row may be written or not
                    dataset[number] = np.asarray(column[number], dtype)
    return path


def save_nwb(path, ends=(2, 2, 5), **changes):
    table = {
        "id": [70, 11, 5],
        "spike_times": [0.5, 0.75, 0.1, 0.2, 0.3],
        "spike_times_index": np.array(ends, "u1"),
        "quality": ["good", "noise", "güt"],
        "waveform_mean": np.arange(6.0).reshape(3, 2),
        "obs_intervals": np.zeros((3, 2)),
        "obs_intervals_index": [2, 2, 3],
    } | changes
    members = {f"units/{name}": value for name, value in table.items() if value is not None}
    return save(path, members | {"acquisition/raw": np.arange(9)}, {"/": {"nwb_version": np.bytes_("2.7.0")}})


def save_sonata(path, times, ids=None, units="ms"):
    members = {"spikes/v1/timestamps": times, "spikes/v1/node_ids": np.zeros(len(times), "u8") if ids is None else ids}
    return save(path, members, {"spikes/v1/timestamps": {"units": units}})


def check_rows(document, times, units):
    spikes = document["neurons"]["spikes"]
    assert np.array_equal(spikes.starts, np.cumsum([0, *map(len, times)]))
    assert np.array_equal(spikes.time.read(), np.concatenate(times))
    assert np.array_equal(spikes.idx.read(), np.concatenate(units))


def put(path, url):
    fs, name = filesystem(url)
    fs.makedirs(os.path.dirname(name), exist_ok=True)
    fs.put_file(str(path), name)
    return url


LAYOUTS = {
    "contiguous": ({}, True),
    "chunked": ({"chunks": (4,), "maxshape": (None,)}, True),
    "gzip and shuffle": ({"chunks": (4,), "compression": "gzip", "shuffle": True}, True),
    "the latest format": ({"chunks": (2,), "file_options": {"libver": "latest"}}, True),
    "wide types": ({"dtypes": ("f8", "i4")}, True),
    "lzf": ({"chunks": (9,), "compression": "lzf"}, True),
    "a user block": ({"file_options": {"userblock_size": 512}}, False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_heidelberg_rows_in_any_layout_and_any_range(layout, tmp_path, monkeypatch):
    (times, units), (options, direct) = rows(1), LAYOUTS[layout]
    source, call, asked = save_shd(tmp_path / "shd.h5", times, units, **options), sandbox.call, set()
    monkeypatch.setattr(sandbox, "call", lambda *given, **named: asked.add(given[1]) or call(*given, **named))
    check_rows(document := nirflow.open(source), times, units)
    column, flat = document["neurons"]["spikes"].idx, np.concatenate(units)
    for start, stop in np.sort(
        np.random.default_rng(0).choice([0, 1, 39, 40, 43, 44, 70_043, 70_044, 73_044], (20, 2))
    ):
        assert np.array_equal(column[start:stop], flat[start:stop])
    assert ("joined" not in asked) == direct


@pytest.mark.parametrize("packing", ["", ".gz", ".zip"])
def test_heidelberg_converts_with_its_labels(packing, place, tmp_path):
    times, units = rows(2, (600_000, 0, 17, 300_000, 5))
    plain, source = save_shd(tmp_path / "shd.h5", times, units), tmp_path / f"shd.h5{packing}"
    if packing == ".gz":
        source.write_bytes(gzip.compress(plain.read_bytes(), 0))
    elif packing:
        with zipfile.ZipFile(source, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(plain, "data/shd.h5")
    (result,) = nirflow.convert(put(source, f"{place}/in/{source.name}"), f"{place}/t.zarr", verify=True).results
    assert result.verified and [found.code for found in result.findings] == ["assumed"]
    check_rows(stored := nirflow.open(f"{place}/t.zarr"), times, units)
    spikes = stored["neurons"]["spikes"]
    assert (spikes.time.dtype, spikes.n_neurons, spikes.t_max) == ("f2", 700, max(np.concatenate(times)))
    columns = {name: column.read().tolist() for name, column in stored.sample_columns.items()}
    assert columns == {"labels": [0, 1, 2, 3, 0], "speaker": [0, 2, 4, 6, 8]}
    extra = stored.extras["members"]["/extra"]
    assert extra["keys"][0] == b"eins" and extra["meta_info"]["age"].read().tolist() == [21, 56]
    assert list(files(f"{place}/in")) == [source.name]


def test_an_unpacked_copy_follows_its_document(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    times, units = rows(3)
    (source := tmp_path / "shd.h5.gz").write_bytes(gzip.compress(save_shd(tmp_path / "a", times, units).read_bytes()))
    sent = pickle.dumps(nirflow.open(source))
    gc.collect()
    assert not files(scratch)
    check_rows(document := pickle.loads(sent), times, units)
    assert len(files(scratch)) == 1
    del document
    gc.collect()
    assert not files(scratch)


def test_float16_is_taken_at_face_value(tmp_path):
    source = save_shd(tmp_path / "shd.h5", [[0, 0.001833, 0.7007], []], [[1, 2, 3], []])
    found = nirflow.open(source)["neurons"]["spikes"].events(0, unit="us").time
    assert found.round(2).tolist() == [0, 1832.96, 700683.59]


@pytest.mark.filterwarnings("ignore:float16 times")
@pytest.mark.parametrize("seed", range(6))
def test_shuffled_batches_count_as_exact_arithmetic_does(seed, tmp_path):
    random = np.random.default_rng(seed)
    times, units = map(list, rows(seed, [*random.integers(0, 4000, 6), 2**18 + 999 * seed]))
    if seed % 2:  # more in one cell than a byte counts
        times[0], units[0] = np.full(256 * seed, 0.25, "f2"), np.full(256 * seed, 7, "u2")
    dt, t0 = Fraction(1, int(random.choice([8, 100, 1000]))), Fraction(-(seed % 3), 8)
    spikes = nirflow.open(save_shd(tmp_path / "shd.h5", times, units), t0=float(t0))["neurons"]["spikes"]
    expected = np.zeros((7, -((t0 - Fraction(spikes.t_max)) // dt), 700), int)
    for frame, some, channels in zip(expected, times, units):
        steps = ((some.astype(float) - float(t0)) * 2**24).astype(int) * dt.denominator >> 24
        np.add.at(frame, (np.minimum(steps, len(frame) - 1), channels), 1)
    for batch in (random.permutation(7), random.permutation(6), [1, 0]):
        assert np.array_equal(spikes.grid(float(dt), batch), expected[batch])
    with pytest.raises(nirflow.DataError, match="outside the recording"):
        nirflow.open(tmp_path / "shd.h5", t_max=0.3)["neurons"]["spikes"].grid(float(dt))


@pytest.mark.parametrize(("field", "value"), [(0, 41), (0, 2**31), (4, 8), (8, 2**30), (12, 999), (12, 2**16 + 1)])
def test_a_row_that_points_elsewhere_is_damage(field, value, tmp_path):
    source = save_shd(tmp_path / "shd.h5", *rows(4))
    with h5py.File(source) as file:
        offset = file["spikes/times"].id.get_offset()
    with source.open("r+b") as file:
        file.seek(offset + field)
        file.write(value.to_bytes(4, "little"))
    with pytest.raises(nirflow.DataError, match="/spikes/times is damaged: row 0"):
        nirflow.open(source)


def test_an_nwb_table_among_things_that_other_files_are_refused_for(place, tmp_path):
    source = save_nwb(tmp_path / "a.nwb")
    os.mkfifo(outside := tmp_path / "raw.nwb")  # whoever opened it would wait for ever
    with h5py.File(source, "r+") as file:
        file["acquisition/other"] = file["units/far"] = h5py.ExternalLink(str(outside), "/")
        file["acquisition/up"], file["lost"] = file["/"], h5py.SoftLink("/nowhere")
        file.create_dataset("units/group", data=[file["acquisition"].ref] * 3, dtype=h5py.ref_dtype)
        file.create_dataset("acquisition/x", (2**20,), "f4", compression=31999, allow_unknown_filter=True)
        file["units/quality"].attrs["description"] = "by eye"
        file.create_group("analysis")
    (result,) = nirflow.convert(put(source, f"{place}/a.nwb"), f"{place}/t.zarr").results
    stored = nirflow.open(f"{place}/t.zarr")
    idx, time = stored["neurons"]["spikes"].events()
    assert (idx.tolist(), time.tolist()) == ([0, 0, 2, 2, 2], [0.5, 0.75, 0.1, 0.2, 0.3])
    columns = {name: column.read().tolist() for name, column in stored.neuron_columns["neurons"].items()}
    assert columns == {
        "id": [70, 11, 5],
        "quality": ["good", "noise", "güt"],
        "waveform_mean": [[0, 1], [2, 3], [4, 5]],
    }
    assert not result.full_copy
    assert [found.path for found in result.findings if found.code == "left-out"] == [
        "/units/obs_intervals, /units/obs_intervals_index, /acquisition, /lost, /units/far, /units/group",
        "the attributes of /units/quality",
    ]


def test_nwb_trials_become_samples(tmp_path):
    trains = {
        "10/spike_train/3": [7.0],
        "2/spike_train/10": [1.0, 2.0],
        "2/spike_train/9": [5.0],
        "2/spike_train/0": [],
    }
    source = save(tmp_path / "a.nwb", {f"processing/trial_{name}/data": times for name, times in trains.items()})
    with pytest.raises(nirflow.DataError, match="give `time_unit`"):
        nirflow.open(source)
    document = nirflow.open(source, time_unit="ms")
    found = document["neurons"]["spikes"].events()
    assert (found.idx.tolist(), found.offsets.tolist()) == ([9, 10, 10, 3], [0, 3, 4])
    assert found.time.tolist() == [0.005, 0.001, 0.002, 0.007]
    assert document.sample_columns["trial"].read().tolist() == [2, 10]


def test_nwb_trials_are_found_beside_a_version_and_what_cannot_be_read(tmp_path):
    train = "processing/trial_0/spike_train/0/data"
    members = {"nwb_version": "1.0.0", train: [500.0, 600.0], "processing/lfp/x": h5py.SoftLink("/nowhere")}
    document = nirflow.open(save(tmp_path / "a.nwb", members, {train: {"unit": "millisecond"}}, userblock_size=512))
    assert document["neurons"]["spikes"].events().time.tolist() == [0.5, 0.6]
    assert document.left_out == ["/nwb_version, /processing/lfp", "the user block"]


TRIAL = "processing/trial_0/spike_train/2/data"
ONE_SPIKE = {
    "/units/spike_times": lambda p: save_nwb(p, (0, 0, 1), spike_times=[250.0]),
    f"/{TRIAL}": lambda p: save(p, {TRIAL: [250.0]}),
    "/spikes/timestamps": lambda p: save(p, {"spikes/timestamps": [250.0], "spikes/gids": [2]}),
    "/spikes/times": lambda p: save_shd(p, [[250.0]], [[2]]),
}


@pytest.mark.parametrize("times", ONE_SPIKE)
def test_an_option_outranks_a_convention_but_not_what_the_file_states(times, tmp_path):
    source = ONE_SPIKE[times](tmp_path / "a.h5")
    spikes = nirflow.open(source, time_unit="us", t0="100us", t_max="1ms", neurons=3)["neurons"]["spikes"]
    assert (spikes.events().time.tolist(), spikes.t0, spikes.t_max, spikes.n_neurons) == ([0.00025], 1e-4, 1e-3, 3)
    if times == "/units/spike_times":
        with pytest.raises(nirflow.DataError, match="`neurons` is not used: the file states 3"):
            nirflow.open(source, neurons=8)
    else:
        shaped = nirflow.open(source, time_unit="us", neurons=8, sensor="4x2")["neurons"]["spikes"]
        assert shaped.neuron_shape == (2, 4)
    with h5py.File(source, "r+") as file:
        file[times].attrs["unit"] = "ms"
    assert nirflow.open(source, time_unit="ms")["neurons"]["spikes"].events().time.tolist() == [0.25]
    for name, value in {"time_unit": "us", "neurons": 2, "axes": "time,neuron", "columns": "time,neuron"}.items():
        with pytest.raises(nirflow.DataError, match=f"`{name}(=.+)?` is"):
            nirflow.open(source, **{name: value})


def test_sonata_has_a_node_for_each_population(place, tmp_path):
    many = np.arange(200_000)
    members = {
        "spikes/v1/timestamps": many / 8,
        "spikes/v1/node_ids": many % 300,
        "spikes/lgn/timestamps": [30.5],
        "spikes/lgn/node_ids": [4],
        "spikes/lgn/weights": [1.0],
        "spikes/silent/timestamps": [],
        "spikes/silent/node_ids": [],
    }
    source = save(tmp_path / "a.h5", members, {"spikes/lgn/timestamps": {"units": "seconds"}})
    assert nirflow.open(source).left_out == ["/spikes/lgn/weights"]
    nirflow.convert(put(source, f"{place}/a.h5"), f"{place}/t.zarr")
    nodes = {name: node["spikes"] for name, node in nirflow.open(f"{place}/t.zarr").items()}
    sizes = {name: (item.n_neurons, item.idx.size, round(item.t_max, 9)) for name, item in nodes.items()}
    assert sizes == {"lgn": (5, 1, 30.5), "silent": (0, 0, 30.5), "v1": (300, 200_000, 30.5)}
    assert np.array_equal(nodes["v1"].events().time, many / 8000)


@pytest.mark.parametrize(
    ("per_ms", "make"),
    [
        (10, lambda k: k / 10),
        (10, lambda k: k * 0.1),
        (40, lambda k: k * 0.025),
        (100, lambda k: k * 0.01),
        (10, lambda k: (k / 10).astype("f4")),
        (40, lambda k: (k / 40).astype(">f4")),
        (1, lambda k: k.astype("u4")),
    ],
)
def test_milliseconds_on_an_edge_stay_on_it(per_ms, make, tmp_path):
    source = save_sonata(tmp_path / "a.h5", make(np.arange(200_000)))
    grid = nirflow.open(source, t_max=200 / per_ms)["v1"]["spikes"].grid(f"{1000 // per_ms}us")
    assert grid.shape == (1, 200_000, 1) and (grid == 1).all()


def test_milliseconds_just_before_an_edge_stay_before_it(tmp_path):
    for times in (np.arange(1, 5001) - 1e-9, np.nextafter(np.arange(1, 5001, dtype="f4"), 0) - np.float32(0.001)):
        spikes = nirflow.open(save_sonata(tmp_path / "a.h5", times), t_max=5)["v1"]["spikes"]
        assert (spikes.grid("1ms") == 1).all()
        assert np.array_equal((spikes.time.read() * 1000).astype(times.dtype).round(10), times.round(10))


def packed_graph(path):
    path.write_bytes(gzip.compress(save(path, {"node/type": "Input"}).read_bytes()))


def cut_short(path):
    path.write_bytes(gzip.compress(save_shd(path, *rows(0)).read_bytes())[:-2000])


REFUSED = {
    "sample 1 has 2 times in /spikes/times, but 1 units": lambda p: save_shd(p, [[0], [0, 1]], [[0], [0]]),
    "has 2 samples, but /spikes/units has 3": lambda p: save_shd(p, [[0]] * 2, [[0]] * 3),
    "no /spikes/units with a row of integers": lambda p: save_shd(p, [[0]] * 2, [[0]] * 2, ("f2", "f2")),
    "has no /spikes/times; unpack it": packed_graph,
    "archive is truncated or damaged": cut_short,
    "has no units table": lambda p: save(p, {"identifier": "x"}, {"/": {"nwb_version": "2.7.0"}}),
    "/units/spike_times is missing": lambda p: save_nwb(p, spike_times=None),
    "must rise to the number of spikes, 5; it ends with .2, 2, 4": lambda p: save_nwb(p, (2, 2, 4)),
    "must rise to the number of spikes, 5; it ends with .3, 2, 5": lambda p: save_nwb(p, (3, 2, 5)),
    "/units/id does not have one entry": lambda p: save_nwb(p, id=[1]),
    "has 2 spikes, but /spikes/v1/node_ids has 1": lambda p: save_sonata(p, [1.0, 2.0], [0]),
    "node_ids must be a list of integers": lambda p: save_sonata(p, [1.0], [0.5]),
    "has the index -1": lambda p: save_sonata(p, [1.0], [-1]),
    "'ticks'.* give `time_unit`": lambda p: save_sonata(p, [1.0], units="ticks"),
    "/spikes/gids is missing": lambda p: save(p, {"spikes/timestamps": [1.0]}, {"/": {"magic": 2682}}),
    "empty or half-written": lambda p: save(p, {}),
    "graph is half-written": lambda p: save(p, {"version": "1.0.8"}),
    "recording is half-written": lambda p: save(p, {"nodes/lif/observables/x/data": np.zeros((1, 1, 1))}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_wrong_is_named_and_nothing_written(cause, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "out"))
    REFUSED[cause](source := tmp_path / "a.h5")
    with pytest.raises(nirflow.DataError, match=f"a.h5: .*{cause}"):
        nirflow.convert(source, tmp_path / "out/t.zarr")
    assert files(tmp_path / "out") == {}


def test_options_replace_what_is_taken_from_the_data(tmp_path):
    source = save_sonata(tmp_path / "a.h5", [-2.0, 4.0], [0, 6])
    assert nirflow.open(source).assumed == [
        "--t0 is 0 s",
        "--t-max is 0.004000000001 s, just past the last spike",
        "--neurons is 7, from the highest index",
    ]
    assert "time-range" in cli("validate", source).output
    document = nirflow.open(source, t0="-5ms", t_max="5ms", neurons=9)
    assert not document.assumed and document["v1"]["spikes"].grid("1ms").shape == (1, 10, 9)
    with pytest.raises(nirflow.DataError, match="the index 6, but `neurons` is 6"):
        nirflow.open(source, neurons=6)


def save_plain(path):
    members = {
        "z/large": np.random.default_rng(0).normal(size=(600, 500)),
        "z/table": np.array([(1, 2.5)], [("n", ">i2"), ("x", "f4")]),
        "a/text": ["é", ""],
        "a/fixed": np.array([b"ab"]),
        "nodes/v1/node_id": np.arange(3),
        "version": "3",
        "one": np.float16(2),
        "none": np.zeros((0, 3)),
    }
    attributes = {"/": {"title": "x", "n": 3}, "z": {"raw": np.bytes_("y")}, "z/large": {"scale": [1.0, 2.0]}}
    return save(path, members, attributes, track_order=True)


def test_any_other_hdf5_file_comes_back_equal(place, tmp_path):
    source = save_plain(tmp_path / "other.h5")
    put(source, f"{place}/in/other.h5")
    assert nirflow.convert(f"{place}/in", f"{place}/stores", verify=True).results[0].full_copy
    stored = nirflow.open(f"{place}/stores/other.h5.zarr")
    assert stored.kind == "tensors" and stored.extras["attributes"]["/"]["title"] == "x"
    nirflow.convert(f"{place}/stores", tmp_path / "back", to="source", verify=True)
    for outcome in ("converted", "unchanged"):
        assert nirflow.convert(f"{place}/stores/other.h5.zarr", tmp_path / "named.h5").results[0].outcome == outcome
    assert hdf5_content(tmp_path / "back/other.h5") == hdf5_content(tmp_path / "named.h5") == hdf5_content(source)


def test_a_tree_lists_what_it_cannot_carry(tmp_path):
    with h5py.File(source := save(tmp_path / "a.h5", {"x": [1]}), "r+") as file:
        file["x"].attrs["self"] = file["x"].ref
        file.create_dataset("rows", (2,), h5py.vlen_dtype("i4"))
    (result,) = nirflow.convert(source, tmp_path / "t.zarr").results
    assert not result.full_copy and result.findings[0].path.startswith("/rows, attribute self of /x (made of")


def by_h5py(file):
    """By node: its indices, and its times in seconds."""
    if "units" in file:
        counts = np.diff(file["units/spike_times_index"], prepend=0)
        return {"neurons": (np.arange(len(counts)).repeat(counts), file["units/spike_times"][:])}
    if "processing" in file:
        trains = sorted((int(name), group["data"][:]) for name, group in file["processing/trial_0/spike_train"].items())
        return {"neurons": ([n for n, times in trains for _ in times], np.concatenate([t for _, t in trains]) / 1000)}
    if "gids" in file["spikes"]:
        return {"neurons": (file["spikes/gids"][:], file["spikes/timestamps"][:] / 1000)}
    return {name: (group["node_ids"][:], group["timestamps"][:] / 1000) for name, group in file["spikes"].items()}


def test_real_files_have_the_spikes_that_h5py_finds(samples, tmp_path):
    report = nirflow.convert([samples / "sonata", samples / "nwb"], tmp_path, check=False, verify=True)
    assert ["has no units table" in result.reason for result in report.failures] == [True] * 4
    recordings = [r for r in report.results if r.outcome == "converted" and nirflow.open(r.target).kind == "recording"]
    assert (len(report.results), len(recordings)) == (16, 9)
    for result in recordings:
        with h5py.File(result.source) as file:
            expected = by_h5py(file)
        stored = nirflow.open(result.target)
        assert list(stored) == list(expected)
        for node, (idx, time) in expected.items():
            found = stored[node]["spikes"].events()
            assert np.array_equal(found.idx, idx) and (np.abs(found.time - time) <= 4 * np.spacing(time)).all()
        assert {found.severity for found in result.findings} == {"warning"}


def small_shd(path):
    return save_shd(path, *rows(0, (9, 0, 30, 4)), chunks=(2,))


def small_zip(path):
    data = small_shd(path).read_bytes()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("shd.h5"), data, zipfile.ZIP_DEFLATED)


ORIGINALS = {
    "shd.h5": small_shd,
    "shd.h5.gz": lambda path: path.write_bytes(gzip.compress(small_shd(path).read_bytes(), mtime=0)),
    "shd.h5.zip": small_zip,
    "a.nwb": lambda path: save_nwb(path, quality=np.array([b"good"] * 3)),
    "old.nwb": lambda p: save(p, {f"processing/trial_0/spike_train/{n}/data": [1.0, 2.0] for n in range(3)}),
    "sonata.h5": lambda path: save_sonata(path, np.arange(5.0), np.arange(5, dtype="u8")),
    "plain.h5": lambda path: save(path, {"a/b": [1.5], "t": np.bytes_("x")}, {"a": {"n": [1, 2]}}),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_mutations_end_cleanly(name, tmp_path):
    ORIGINALS[name](original := tmp_path / name)
    (folder := tmp_path / "in").mkdir()
    data, count = original.read_bytes(), 1500 if SOAK else 60
    for seed in range(count):
        (folder / f"{seed}{name}").write_bytes(mutated(data, seed))
    shutil.copy(original, folder / f"sound{name}")
    report = nirflow.convert(folder, tmp_path / "out", check=False, verify=True, time_unit="ms")
    check_clean(report, count + 1)
    assert report.results[-1].outcome == "converted"
    assert not [result.reason for result in report.failures if "differs" in result.reason]


@pytest.mark.parametrize("kind", ["heidelberg", "nwb", "sonata"] if SOAK else ["heidelberg"])
def test_more_spikes_than_memory_convert_within_it(kind, tmp_path):
    limit, source, count = 144 * 2**20, tmp_path / "a.h5", 2**26 if SOAK else 5 * 2**23
    if kind == "heidelberg":
        times, units = rows(0, [2**16])
        save_shd(source, times * (count >> 16), units * (count >> 16))
    elif kind == "nwb":
        save_nwb(source, spike_times=np.arange(count) / 3e4, spike_times_index=[9, 99, count])
    else:
        save_sonata(source, np.arange(count, dtype="f4") / 10, np.arange(count, dtype="u4") % 999)
    assert source.stat().st_size > limit
    assert peak_memory(NIRFLOW, "convert", source, tmp_path / "t.zarr", "--memory", limit, "--workers", 8) < limit
    source.unlink()
    shutil.rmtree(tmp_path / "t.zarr")
