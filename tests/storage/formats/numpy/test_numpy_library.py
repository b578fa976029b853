"""Both readers of NumPy's files, held against `np.load` over NumPy's ways of writing."""

import io
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import nirflow
from nirflow.storage.errors import DamageError
from nirflow.storage.files.location import locate
from nirflow.storage.formats.numpy.archive import open_archive, open_lone
from nirflow.storage.formats.numpy.numpy_read import inventory
from nirflow.storage.formats.open import open_location
from support import bits, filesystem

pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format", "ignore:Duplicate name")

DTYPES = ["?", "i1", ">i2", "<u4", ">u8", "f2", ">f4", "f8", "c8", ">c16", "S3", ">U2", "M8[ms]", "m8[D]", "V5"]
DTYPES += [[("a", ">i2"), ("b", "f4", (2,))], [("größe€", "u1"), ("in", [("x", "f8")])]]


def source_at(path, plain=False):
    return open_location(locate(path), plain=plain).source


def both(path):
    """Gives the arrays and the other things, as the library finds them and as the usual reader does."""
    source = source_at(path)
    found, usual = inventory(source), (open_archive if source.read(0, 2) == b"PK" else open_lone)(source)
    return [(found.arrays, found.others), (usual.arrays, usual.others)]


def random_bits(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    if dtype.kind == "U":
        return np.random.default_rng(seed).integers(99, size=shape).astype(dtype)
    raw = np.random.default_rng(seed).integers(2 if dtype.kind == "b" else 256, size=size, dtype="u1")
    return raw.view(dtype).reshape(shape)


class Unseekable(io.RawIOBase):
    """Makes `zipfile` put each member's sizes after it, as it does in a pipe."""

    def __init__(self, file):
        self.write = file.write


def save(path, values, way, version):
    if way == "open_memmap":
        fortran = values.ndim > 1 and values.flags.f_contiguous
        mapped = np.lib.format.open_memmap(path, "w+", values.dtype, values.shape, fortran, version)
        mapped[...] = values
        return mapped.flush()
    with open(path, "wb") as file:
        if way == "write_array":
            return np.lib.format.write_array(file, values, version)
        if way in ("save", "savez", "savez_compressed"):
            return getattr(np, way)(file, values)
        with (
            zipfile.ZipFile(Unseekable(file) if way == "pipe" else file, "w") as archive,
            archive.open("arr_0.npy", "w", force_zip64=way == "zip64") as member,
        ):
            return np.lib.format.write_array(member, values, version)


@settings(max_examples=200)
@given(st.data())
def test_every_way_of_saving_reads_as_np_load_does(tmp_path_factory, data):
    dtype = np.dtype(data.draw(st.sampled_from(DTYPES)))
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    if shape and data.draw(st.integers(0, 4)) == 0:
        at = data.draw(st.integers(0, len(shape) - 1))
        shape = (*shape[:at], 300_000 // dtype.itemsize // max(1, int(np.prod(shape))) * shape[at], *shape[at + 1 :])
    values = random_bits(shape, dtype).copy(data.draw(st.sampled_from("CF")))
    ways = ["save", "savez", "savez_compressed", "write_array", "open_memmap", "zip32", "zip64", "pipe"]
    version = data.draw(st.sampled_from([None, (3, 0)] + [(1, 0), (2, 0)] * str(dtype).isascii()))
    save(path := tmp_path_factory.mktemp("ways") / "saved", values, data.draw(st.sampled_from(ways)), version)
    expected = np.load(io.BytesIO(path.read_bytes()))
    expected = expected if isinstance(expected, np.ndarray) else expected["arr_0"]
    box = tuple(slice(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in shape)
    for found, others in both(path):
        (array,) = pickle.loads(pickle.dumps(found)).values()
        assert (bits(array.read()), others) == (bits(expected), [])
        assert bits(array.read(box)) == bits(expected[*box, ...])


@pytest.mark.parametrize("way", [np.save, np.savez, np.savez_compressed])
def test_threads_read_any_region_of_a_large_array(way, place):
    values = random_bits((3, 700, 600), "u1").astype(">u2").T
    way(content := io.BytesIO(), values)
    fs, folder = filesystem(place)
    fs.makedirs(folder, exist_ok=True)
    fs.pipe_file(f"{folder}/in", content.getvalue())
    boxes = [(slice(at, at + 150), slice(5, 690), slice(1, 3)) for at in range(0, 600, 150)]
    for found, _ in both(f"{place}/in"):
        (array,) = found.values()
        with ThreadPoolExecutor(4) as pool:
            assert [bits(part) for part in pool.map(array.read, boxes)] == [bits(values[box]) for box in boxes]


def test_everything_else_in_a_file_is_listed(tmp_path):
    with open(tmp_path / "two.npy", "wb") as file:
        np.save(file, np.ones((3, 2)))
        np.save(file, np.ones(2))
    with open(path := tmp_path / "a.npz", "wb") as file:
        np.savez(file, lost=np.ones(2))
        np.savez(file, w=np.ones(2), config=np.array([{}]))
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"day 3"
        archive.writestr("notes.txt", "hello")
        archive.write(tmp_path / "two.npy", "w.npy")
    path.write_bytes(path.read_bytes() + b"tail")
    expected = ["earlier of two", "144 bytes after w", "pickled", "notes.txt", "comment", "outside", "after the end"]
    for found, others in both(path):
        assert [array.shape for array in found.values()] == [(3, 2)]
        assert len(others) == len(expected)
        assert all(word in phrase for word, phrase in zip(expected, others))
    assert nirflow.open(path).left_out == others
    (phrase,) = nirflow.open(tmp_path / "two.npy", dt=1, axes="time,neuron").left_out
    assert [others for _, others in both(tmp_path / "two.npy")] == [[phrase]] * 2


@pytest.mark.parametrize("size", [2000, 700_000])
@pytest.mark.parametrize("way", [np.savez, np.savez_compressed])
def test_a_flipped_bit_is_damage_to_any_read(way, size, place):
    way(content := io.BytesIO(), w=random_bits((size,), "u4"))
    damaged = bytearray(content.getvalue())
    damaged[-500] ^= 1
    fs, folder = filesystem(place)
    fs.makedirs(folder, exist_ok=True)
    fs.pipe_file(f"{folder}/a.npz", bytes(damaged))
    for found, _ in both(f"{place}/a.npz"):
        with pytest.raises(DamageError, match="w.npy is damaged"):
            found["w"][:1]


def test_a_plain_reading_uses_no_fast_path(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", values := random_bits((50, 3), "u2"))
    np.savez(tmp_path / "a.npz", w=values)
    monkeypatch.setattr("nirflow.storage.formats.numpy.header._parse", None)
    assert bits(open_lone(source_at(tmp_path / "a.npy", plain=True)).arrays[""]) == bits(values)
    assert bits(open_archive(source_at(tmp_path / "a.npz", plain=True)).arrays["w"]) == bits(values)
