"""`.npy` and `.npz`, judged by NumPy's own reading of them."""

import io
import os
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import nirflow
from benchmarks.race import peak_memory
from nirflow import DataError
from support import NIRFLOW, SOAK, bits, cli, files, filesystem, save_grid

GRID = {"dt": "1ms", "axes": "time,neuron"}


def saved(path, values):
    np.save(path, values)
    return path


def only(document):
    ((_, observable),) = [(path, leaf) for path, leaf in document.leaves() if path[0] == "neurons"]
    return observable


def noise(*shape, dtype="f4", seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * 50).astype(dtype)


@settings(max_examples=60)
@given(st.data())
def test_any_layout_reads_as_numpy_transposes_it(tmp_path_factory, data):
    roles = ["time", *["sample"] * data.draw(st.integers(0, 1)), *["neuron"] * data.draw(st.integers(0, 3))]
    axes = data.draw(st.permutations(roles))
    dtype = data.draw(st.sampled_from(["?", "i1", ">i4", "<u2", ">f8", "f2", "c8"]))
    values = noise(*(data.draw(st.integers(0, 4)) + 1 for _ in axes), dtype="i2").astype(dtype)
    values = np.asfortranarray(values) if data.draw(st.booleans()) else values
    save = data.draw(st.sampled_from([np.save, np.savez, np.savez_compressed]))
    with open(path := tmp_path_factory.mktemp("layout") / "nameless", "wb") as file:
        save(file, values)
    order = [at for role in ("sample", "time", "neuron") for at, name in enumerate(axes) if name == role]
    expected = values.transpose(order)
    expected = expected if "sample" in axes else expected[None]
    expected = expected if "neuron" in axes else expected[..., None]
    found = pickle.loads(pickle.dumps(only(nirflow.open(path, dt=0.5, axes=axes)).data))
    assert bits(found.read()) == bits(expected)
    box = tuple(slice(data.draw(st.integers(0, size - 1)), None) for size in expected.shape)
    assert bits(found[box]) == bits(expected[box])


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_large_arrays_convert_from_disk_and_s3(save, place, tmp_path):
    values = np.asfortranarray(noise(700, 9, 130, dtype=">f4"))
    save(content := io.BytesIO(), values)
    fs, folder = filesystem(place)
    fs.makedirs(folder, exist_ok=True)
    fs.pipe_file(f"{folder}/in", content.getvalue())
    nirflow.convert(f"{place}/in", tmp_path / "t.zarr", dt="1ms", axes="time,batch,neuron", verify=True)
    assert bits(nirflow.open(tmp_path / "t.zarr")["neurons"]["values"].data) == bits(values.transpose(1, 0, 2))


def test_a_compressed_transposed_array_larger_than_memory_goes_through(tmp_path):
    limit, rows = 144 * 2**20, 6000 if SOAK else 600
    row = (np.random.default_rng(0).random(2**16) < 0.002).astype("f4")
    with (
        zipfile.ZipFile(source := tmp_path / "in.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("spikes.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (rows, 2**16)})
        for number in range(rows):
            member.write(np.roll(row, number))
    assert rows * row.nbytes > limit
    options = ["--dt", "1ms", "--axes", "neuron,time", "--memory", limit]
    target = tmp_path / "out.npz"
    assert peak_memory(NIRFLOW, "convert", source, target, *options) < limit
    assert bits(only(nirflow.open(target)).data[0, :, rows - 1]) == bits(np.roll(row, rows - 1))
    target.unlink()


def test_missing_and_wrong_options_are_named(tmp_path):
    path = saved(tmp_path / "a.npy", noise(3, 4, 5))
    result = cli("convert", path, tmp_path / "t.zarr")
    assert result.exit_code == 1
    assert all(word in " ".join(result.output.split()) for word in ("--dt", "--axes", "(3, 4, 5)"))
    for axes, cause in [
        ("time,neuron", r"names 2, but .*\(3, 4, 5\)"),
        ("time,time,neuron", "time once"),
        ("sample,time,cell", "unknown name 'cell'"),
    ]:
        with pytest.raises(DataError, match=cause):
            nirflow.open(path, dt=1, axes=axes)
    assert only(nirflow.open(path, dt=1, axes="neuron...,time", t0="2s")).data.shape == (1, 5, 3, 4)
    with pytest.raises(DataError, match="has to be numbers"):
        nirflow.open(saved(path, np.array([["a"]])), **GRID)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_are_never_loaded(tmp_path):
    objects = np.array([Trap(tmp_path / "ran")])
    with pytest.raises(DataError, match="pickled"):
        nirflow.open(saved(tmp_path / "a.npy", objects), **GRID)
    np.savez(tmp_path / "a.npz", w=noise(2), config=objects)
    result = nirflow.convert(tmp_path / "a.npz", tmp_path / "t.zarr").results[0]
    assert not result.full_copy
    assert [found.path.split()[0] for found in result.findings] == ["config"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("shape", "cause"), [((10**9, 10**9), "truncated"), ((-3, -4), "damaged")])
def test_a_shape_that_disagrees_with_the_bytes_is_refused(shape, cause, tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    (tmp_path / "a.npy").write_bytes(header.getvalue() + bytes(48))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a.npy", "v.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(DataError, match=cause):
            nirflow.open(tmp_path / name, **GRID)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_gives_one_line_or_the_right_values(save, tmp_path):
    save(content := io.BytesIO(), v=(values := noise(6, 5)))
    whole, refused, rng = content.getvalue(), 0, np.random.default_rng(1)
    for at in rng.integers(len(whole), size=150):
        damaged = bytearray(whole[: at if at % 5 == 0 else None])
        damaged[at : at + 1] = [whole[at] ^ 1 << at % 8]
        (tmp_path / "a.npz").write_bytes(damaged)
        try:
            assert bits(only(nirflow.open(tmp_path / "a.npz", **GRID)).data[0]) == bits(values)
        except DataError as error:
            refused += "\n" not in str(error)
    assert refused > 90
    save(content := io.BytesIO(), w=noise(400, 400))
    damaged = bytearray(content.getvalue())
    damaged[300_000] ^= 1
    (tmp_path / "a.npz").write_bytes(damaged)
    with pytest.raises(DataError, match="w.npy is damaged"):
        nirflow.convert(tmp_path / "a.npz", tmp_path / "t.zarr")


@pytest.mark.parametrize(
    "fields",
    [
        [("x", "<i8"), ("y", "<i8"), ("t", "<i8"), ("p", "<i8")],
        [("t", ">u4"), ("p", "?"), ("y", "u1"), ("x", ">u2"), ("größe€", "f4")],
        [("p", "i1"), ("t", "f8"), ("x", "f4"), ("y", "i2")],
    ],
)
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_tonic_events_bin_as_tonic_frames_them(fields, tmp_path):
    rng, events = np.random.default_rng(0), np.zeros(5000, fields)
    t, p, y, x = np.sort(rng.integers(1, 299_999, 5000)), *rng.integers([[2], [20], [30]], size=(3, 5000))
    events["t"], events["y"], events["x"] = t, y, x
    events["p"] = 2 * p - 1 if events.dtype["p"] == "i1" else p
    frames = np.zeros((300, 2, 34, 34), int)
    np.add.at(frames, (t // 1000, p, y, x), 1)
    source = saved(tmp_path / "a.npy", events)
    for target in ("t.zarr", "t.npz", "t.h5"):
        result = nirflow.convert(source, tmp_path / target, verify=True, strict=True).results[0]
        assert result.full_copy == (target == "t.zarr")
    assert np.array_equal(only(nirflow.open(tmp_path / "t.npz")).grid("1ms")[0], frames[:, :, :20, :30])
    for size in ({"neurons": 2 * 34 * 34}, {"sensor": "34x34"}):
        assert np.array_equal(only(nirflow.open(source, **size, t_max=0.3)).grid("1ms")[0], frames)
    with pytest.raises(DataError, match="`neurons=200`"):
        nirflow.open(source, neurons=200)


def test_audio_events_and_other_records(tmp_path):
    events = np.array([(5, 3, 1), (9, 0, 1)], [("t", int), ("x", int), ("p", int)])
    found = only(nirflow.open(saved(tmp_path / "a.npy", events), time_unit="ms", neurons=700))
    assert (found.n_neurons, found.t_max) == (700, 0.009000000001)
    assert (found.idx.read().tolist(), found.time.read().tolist(), found.time_unit) == ([3, 0], [5, 9], 1e-3)
    assert only(nirflow.open(saved(tmp_path / "b.npy", events[:0]))).idx.size == 0
    with pytest.raises(DataError, match="fields t and x"):
        nirflow.open(saved(tmp_path / "c.npy", np.zeros(2, [("when", int)])))


def test_an_npz_is_tensors_until_the_options_say_otherwise(tmp_path):
    arrays = {"lif/spikes": noise(4, 9, 6) > 40, "v": noise(4, 9, 5), "label": np.arange(4), "w": noise(6, 5)}
    np.savez(path := tmp_path / "a.npz", **arrays, ids=np.arange(6))
    result = nirflow.convert(path, tmp_path / "t.zarr").results[0]
    assert (result.kind, result.full_copy) == ("tensors", True)
    assert "`dt` and `axes`" in result.findings[0].message
    with pytest.raises(DataError, match="give `axes"):
        nirflow.open(path, dt="1ms")
    document = nirflow.open(path, dt="1ms", axes="sample,time,neuron")
    assert bits(document["lif"]["spikes"].data) == bits(arrays["lif/spikes"])
    assert bits(document["neurons"]["v"].data) == bits(arrays["v"])
    assert (list(document.sample_columns), list(document.neuron_columns["lif"])) == (["label"], ["ids"])
    assert (document.left_out, bits(document.extras["numpy"]["w"])) == ([], bits(arrays["w"]))


def test_unnamed_parameters_are_tensors_in_the_order_of_their_numbers(tmp_path):
    np.savez(path := tmp_path / "a.npz", **{f"arr_{n}": noise(n + 1, 2) for n in sorted(range(12), key=str)})
    document = nirflow.open(path)
    assert (document.kind, list(document), document.assumed) == ("tensors", [f"arr_{n}" for n in range(12)], [])
    with pytest.raises(DataError, match="`dt` is not used: this is of kind tensors"):
        nirflow.open(path, **GRID)


@pytest.mark.parametrize("compression", [None, "gzip:1"])
def test_a_recording_is_usable_with_np_load_and_comes_back_the_same(compression, place):
    events = nirflow.Events(idx=[0, 5], time=[10, 20], offsets=[0, 2, 2], n_neurons=6, t_max=0.1, time_unit=1e-3)
    padded = nirflow.PaddedEvents(idx=[[1, -1], [0, 2]], time=[[0.1, np.inf], [0, 0.2]], n_neurons=6, t_max=0.3)
    grid = nirflow.Grid(values := noise(2, 7, 2, 3), dt=1e-3, t0=0.5)
    tree = {"conv": {"v": grid, "spikes": events}, "sub": {"../a": {"x": padded}}, "_nirflow": {}}
    columns = {
        "sample_columns": {"word": np.array(["é", "two"], object)},
        "neuron_columns": {"conv": {"id": np.arange(6)}},
    }
    document, target = nirflow.Document("recording", tree, columns), f"{place}/r.npz"
    assert nirflow.write(document, target, verify=True, compression=compression).verified
    assert nirflow.write(document, target).outcome == "unchanged"
    loaded = dict(np.load(io.BytesIO(files(target)[""])))
    assert bits(loaded["conv/v"]) == bits(values)
    assert (loaded["conv/v/dt"], loaded["conv/v/t0"], loaded["conv/spikes/n_neurons"]) == (1e-3, 0.5, 6)
    assert (loaded["conv/spikes/time"] * loaded["conv/spikes/time_unit"]).tolist() == [0.01, 0.02]
    assert loaded["conv/spikes/offsets"].tolist() == [0, 2, 2]
    assert loaded["sample_columns/word"].tolist() == ["é", "two"]
    assert loaded["neuron_columns/conv/id"].tolist() == list(range(6))
    assert not any(".." in name.split("/") for name in loaded)
    assert nirflow.open(target)["conv"]["v"].t0 == 0.5


def test_our_layout_keeps_kinds_and_the_shape_of_neurons(tmp_path):
    events = nirflow.Events(idx=[5], time=[0.01], offsets=[0, 1], n_neurons=6, neuron_shape=(2, 3), t_max=0.1)
    kinds = {"a": "spikes", "b": "signal", "spikes": "unknown", "v": "signal", "c": None}
    tree = {name: nirflow.Grid(noise(1, 2, 6), 1e-3, kind=kind) for name, kind in kinds.items()}
    nirflow.write({"lif": tree | {"out": events}}, tmp_path / "a.npz")
    found = nirflow.open(tmp_path / "a.npz")["lif"]
    assert ({name: found[name].kind for name in kinds}, found["out"].neuron_shape) == (kinds, (2, 3))
    assert nirflow.convert(tmp_path / "a.npz", tmp_path / "t.zarr", verify=True).results[0].proof == "values"


def test_blocks_that_cut_across_rows_and_encoded_values_are_written_plainly(tmp_path):
    source = save_grid(tmp_path / "in.h5", values := noise(8, 1000, 300), chunks=(8, 50, 300))
    nirflow.convert(source, tmp_path / "t.npz", memory="128MiB")
    assert bits(np.load(tmp_path / "t.npz")["lif/x"]) == bits(values)
    small = {"lif": {"x": nirflow.Grid(values[:1, :9], 1.0)}}
    nirflow.write(small, tmp_path / "q.npz", stages=["quantize:max_error=1"], verify=True)
    assert 0 < np.abs(np.load(tmp_path / "q.npz")["lif/x"] - values[:1, :9]).max() <= 1


def test_tensors_stay_tensors_whatever_they_look_like(tmp_path):
    flat = {"t": np.arange(1, 5) / 1000, "dense/w:0": noise(4, 2), "none": noise(0, 3), "one": np.array(7, ">i2")}
    flat |= {"day": np.array(["2020-01-01"], "M8[D]"), "pair": np.ones(2, [("€", "u1"), ("b", "f8")])}
    nirflow.write(flat, tmp_path / "a.npz", verify=True)
    assert [(k, bits(v)) for k, v in np.load(tmp_path / "a.npz").items()] == [(k, bits(v)) for k, v in flat.items()]
    nirflow.write({"layers": [{"w": noise(2)}], 7: None}, tmp_path / "b.npz", verify=True)
    assert bits(np.load(tmp_path / "b.npz")["layers/0/w"]) == bits(noise(2))


def test_a_folder_of_stores_goes_back_under_the_names_of_its_sources(tmp_path):
    (folder := tmp_path / "in").mkdir()
    saved(folder / "grid.npy", noise(5, 7, 3, dtype=">i2"))
    saved(folder / "pulses.npy", np.full((2, 2), 1000.0))
    saved(folder / "events.npy", np.ones(2, [("t", int), ("x", int)]))
    np.savez(folder / "params.npz", noise(3), noise(2, 2))
    np.savez(folder / "activity.npz", v=noise(2, 2))
    nirflow.convert(folder, tmp_path / "stores", dt="1ms", axes="neuron...,time")
    nirflow.convert(tmp_path / "stores", tmp_path / "back", to="source", verify=True)
    for name in ("grid.npy", "pulses.npy", "events.npy"):
        assert (tmp_path / "back" / name).read_bytes() == (folder / name).read_bytes()
    for name in ("params.npz", "activity.npz"):
        before, after = ({k: bits(v) for k, v in np.load(f / name).items()} for f in (folder, tmp_path / "back"))
        assert before == after
    again = nirflow.convert(tmp_path / "stores/grid.npy.zarr", tmp_path / "back/grid.npy", verify=True).results[0]
    assert (again.outcome, again.verified) == ("unchanged", True)


def test_real_activity_has_the_spikes_that_numpy_finds(samples, tmp_path):
    paths = sorted((samples / "npy").glob("*.npy"))
    assert len(paths) > 10
    for path in paths:
        values, target = np.load(path), tmp_path / f"{path.stem}.zarr"
        with pytest.raises(DataError, match="`dt` .*`axes`" if values.ndim else "lacks the time axis"):
            nirflow.open(path)
        if not values.ndim:
            continue
        axes = "sample,time,neuron..." if "speck" in path.name else "time,neuron"
        if path.name.startswith(("lava", "pilotnet")):
            axes, values = "neuron...,time", np.moveaxis(values, -1, 0)
        values = values if "speck" in path.name else values[None]
        nirflow.convert(path, target, dt="1ms", axes=axes, stages=["to-events:on=*/spikes"], verify=True)
        found = nirflow.open(target)["neurons"]["values" if path.stem.endswith("-v") else "spikes"]
        assert np.array_equal(found.grid(), values)
        if not path.stem.endswith("-v"):
            rows = values[0].reshape(values.shape[1], -1).astype(int)
            steps, neurons = (np.repeat(where, rows[rows != 0]) for where in np.nonzero(rows))
            idx, time = found.events(0)
            assert np.array_equal(idx, neurons)
            assert np.allclose(time, steps / 1000, rtol=0, atol=1e-12)
    assert only(nirflow.open(tmp_path / "speck_activity.zarr")).idx.size == 104_661
    lava, norse = (only(nirflow.open(tmp_path / f"{n}_activity_noDelay_bias_zero.zarr")) for n in ("lava", "norse"))
    assert lava.grid().shape == norse.grid().shape == (1, 256, 38)


def test_real_nengo_files_need_no_options(samples, tmp_path):
    nirflow.convert(samples / "nengo", tmp_path, verify=True, strict=True)
    raw, found = np.load(samples / "nengo/nengodl_probes.npz"), nirflow.open(tmp_path / "nengodl_probes.npz.zarr")
    assert (list(found["neurons"]), found.provenance.full_copy) == (raw.files[:4], True)
    for name, times in (("spikes", raw["t"]), ("spikes_every5", raw["t_every5"])):
        for sample, pulses in enumerate(raw[name]):
            (steps, neurons), (idx, time) = np.nonzero(pulses), found["neurons"][name].events(sample)
            assert np.array_equal(idx, neurons)
            assert np.allclose(time, times[steps] - times[0], rtol=0, atol=1e-12)
    assert bits(found["neurons"]["voltage"].data) == bits(raw["voltage"])
    for name in ("nengodl_params.npz", "nengodl_params_state.npz"):
        raw, found = np.load(samples / "nengo" / name), nirflow.open(tmp_path / f"{name}.zarr")
        assert [bits(array) for array in found.values()] == [bits(raw[f"arr_{n}"]) for n in range(len(raw))]
