"""Files that try to make us read elsewhere, or spend without end, and files that are merely broken."""

import json
import os
import random
import shutil

import h5py
import nir
import numpy as np
import pytest
from mutations import check_clean, mutated

import nirflow
import simulate
from nirflow.storage import limits
from nirflow.storage.parallel import processes
from nirflow.storage.store import manifest
from support import SOAK, cli, files, save_grid


def external_link(file, secret):
    file["node/metadata/x"] = h5py.ExternalLink(secret, "/")


def soft_link_through_an_external_one(file, secret):
    file["node/a"] = h5py.SoftLink("/z/value")
    file["z"] = h5py.ExternalLink(secret, "/")


def external_storage(file, secret):
    file.create_dataset("node/x", (8,), "u1", external=[(secret, 0, 8)])


def virtual_dataset(file, secret):
    layout = h5py.VirtualLayout((3,), "i8")
    layout[:] = h5py.VirtualSource(secret, "value", (3,))
    file.create_virtual_dataset("node/x", layout)


def hard_cycle(file, _):
    file["node/nodes/again"] = file["node"]


def cycle_to_the_root(file, _):
    file["node/up"] = file["/"]


def soft_cycle(file, _):
    file["node/a"], file["node/b"] = h5py.SoftLink("/node/b"), h5py.SoftLink("/node/a")


def dangling_link(file, _):
    file["node/a"] = h5py.SoftLink("/nowhere")


def doubling_links(file, _):
    group = file.create_group("node/metadata")
    for _ in range(60):
        group["b"] = group.create_group("a")
        group = group["a"]


def deep_nesting(file, _):
    file.create_group("node/metadata" + "/a" * 2000)


def huge_dataset(file, _):
    file.create_dataset("node/x", (2**40, 2**20), "f8", chunks=(1, 1024))


def hollow_dataset(file, _):
    file.create_dataset("node/x", (2**20, 2**20), "f4", chunks=(1, 1024))


def huge_text(file, _):
    file.create_dataset("node/x", (2**30,), h5py.string_dtype(), chunks=(1024,))


def huge_chunk(file, _):
    file.create_dataset("node/x", (2**29,), "f4", chunks=(2**29,), compression="gzip")


def unknown_filter(file, _):
    file.create_dataset("node/x", (2**20,), "f4", compression=31999, allow_unknown_filter=True)


REFUSALS = {
    external_link: "/node/metadata/x is an external link",
    soft_link_through_an_external_one: "/z is an external link",
    external_storage: "/node/x has external storage",
    virtual_dataset: "/node/x is a virtual dataset",
    hard_cycle: "makes a cycle",
    cycle_to_the_root: "makes a cycle",
    soft_cycle: "leads nowhere, or in a circle",
    dangling_link: "leads nowhere",
    doubling_links: "with its links followed.*over the limit of 500,000",
    deep_nesting: "nesting.*over the limit of 100",
    huge_dataset: "declared size of /node/x.*over the limit",
    hollow_dataset: "nearly all were never written",
    huge_text: "bytes of text.*over the limit",
    huge_chunk: "one source chunk of x.*needs `memory=",
    unknown_filter: "filter 31999",
}


@pytest.mark.parametrize("spoil", REFUSALS, ids=lambda spoil: spoil.__name__)
def test_hostile_hdf5_is_refused_by_name(spoil, graph_file, tmp_path):
    with h5py.File(secret := str(tmp_path / "secret.h5"), "w") as file:
        file["value"] = [1, 2, 3]
    with h5py.File(graph_file, "r+") as file:
        spoil(file, secret)
    os.unlink(secret)
    os.mkfifo(secret)  # whoever opened it would wait for ever
    with pytest.raises(nirflow.DataError, match=f"net.nir: .*{REFUSALS[spoil]}"):
        nirflow.convert(graph_file, tmp_path / "out/t.zarr")
    assert files(tmp_path / "out") == {}


def test_links_within_the_file_are_followed_and_dots_are_only_a_name(graph_file, tmp_path):
    with h5py.File(graph_file, "r+") as file:
        file["node/nodes/tied"] = file["node/nodes/fc1"]
        file["node/nodes/.."] = h5py.SoftLink("/node/nodes/lif1")
    nirflow.convert(graph_file, tmp_path / "out/t.zarr")
    nodes = nirflow.open(tmp_path / "out/t.zarr").to_nir().nodes
    assert np.array_equal(nodes["tied"].weight, nodes["fc1"].weight)
    assert np.array_equal(nodes[".."].tau, nodes["lif1"].tau)
    assert sorted(os.listdir(tmp_path / "out/t.zarr")) == ["nodes", "zarr.json"]


def test_python_values_past_the_limits_are_refused(tmp_path):
    loop = {}
    loop["again"] = loop
    with pytest.raises(nirflow.DataError, match="nesting"):
        nirflow.write(loop, tmp_path / "t.zarr")
    deep = {"x": np.arange(3)}
    for _ in range(limits.DEPTH - 1):
        deep = {"a": deep}
    nirflow.write(deep, tmp_path / "t.zarr", verify=True)


def resealed(path, change):
    """Edit a store's record, and give it a checksum that fits."""
    root = json.loads((path / "zarr.json").read_bytes())
    body = root["attributes"]["nirflow"]
    del body["checksum"]
    change(body)
    body["checksum"] = manifest._checksum(body)
    (path / "zarr.json").write_text(json.dumps(root))


@pytest.mark.parametrize(
    ("field", "value"),
    [("path", "../secret"), ("path", "/etc"), ("path", "a/../../b"), ("dtype", "O"), ("dtype",
     {"ml_dtypes": "__loader__"}), ("shape", [2**62]), ("chunk", [0]), ("shard", [2**40]), ("objects", [])],
    ids=str,
)  # fmt: skip
def test_a_record_cannot_point_elsewhere_or_ask_too_much(field, value, tmp_path):
    nirflow.write({"w": np.arange(5)}, tmp_path / "t.zarr")
    resealed(tmp_path / "t.zarr", lambda body: body["arrays"][0].update({field: value}))
    with pytest.raises(nirflow.DataError, match="damaged|over the limit"):
        nirflow.open(tmp_path / "t.zarr")


def test_a_later_format_version_is_named(tmp_path):
    nirflow.write({"w": np.arange(5)}, tmp_path / "t.zarr")
    resealed(tmp_path / "t.zarr", lambda body: body.update(version=2))
    with pytest.raises(nirflow.DataError, match="format version 2; upgrade nirflow"):
        nirflow.open(tmp_path / "t.zarr")


def test_a_crash_costs_one_helper(graph_file):
    with pytest.raises(processes.Died):
        processes.call("os:abort")
    assert nirflow.open(graph_file).kind == "graph"


@pytest.mark.parametrize("kind", ["nir", "h5", "h5, read by chunk"])
def test_many_mutations_end_cleanly_in_one_batch(kind, tmp_path):
    original = tmp_path / f"original.{kind[:3].rstrip(',')}"
    if kind == "nir":
        nir.write(original, simulate.network(4))
    elif kind == "h5":
        nir.write_data(original, simulate.recording(2, 40, 4))
    else:
        save_grid(original, np.ones((4, 300, 64), "f4"), chunks=(2, 100, 32), compression="gzip")
    (folder := tmp_path / "in").mkdir()
    data, count = original.read_bytes(), 1000 if SOAK else 200
    for seed in range(count):
        (folder / f"{seed}{original.suffix}").write_bytes(mutated(data, seed))
    shutil.copy(original, folder / f"sound{original.suffix}")
    report = nirflow.convert(folder, tmp_path / "out", check=False, verify=True)
    check_clean(report, count + 1)
    assert report.results[-1].outcome == "converted"
    assert not [result.reason for result in report.failures if "differs" in result.reason]


@pytest.mark.parametrize("suffix", [".zarr", ".zarr.zip"])
def test_mutations_of_a_store_never_give_other_values(suffix, recording_file, tmp_path):
    nirflow.write(simulate.recording(2, 40, 4), store := tmp_path / f"s{suffix}")
    expected = repr(nirflow.open(store).to_nir())
    victims = sorted(store.rglob("zarr.json")) + [store / "zarr.json"] * 10 if store.is_dir() else [store]
    for seed in range(600 if SOAK else 200):
        victim = victims[seed % len(victims)]
        data = victim.read_bytes()
        victim.write_bytes(changed := mutated(data, seed))
        result = nirflow.verify(store, check=False).results[0]
        assert (result.outcome == "failed") == (changed != data), seed
        assert not (result.reason or "").startswith("unexpected"), seed
        try:
            assert repr(nirflow.open(store).to_nir()) == expected
        except nirflow.NirflowError:
            assert changed != data
        victim.write_bytes(data)


def test_a_record_with_a_fitting_checksum_but_any_content_ends_cleanly(tmp_path):
    nirflow.write(simulate.recording(2, 40, 4), original := tmp_path / "s.zarr")
    odd = [None, -1, 0, 2**70, 1.5, "", "x", [], [[]], {}, {"array": 99}, {"dict": 1}, True]

    def spoil(body, chance):
        holder, key = body, chance.choice(["document", "arrays", "arrays", "groups", "provenance"])
        while isinstance(holder[key], list | dict) and holder[key] and chance.random() < 0.88:
            holder = holder[key]
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = chance.choice(odd)

    for seed in range(500):
        shutil.copytree(original, store := tmp_path / f"in/{seed}.zarr")
        resealed(store, lambda body, seed=seed: spoil(body, random.Random(seed)))
    check_clean(nirflow.convert(tmp_path / "in", tmp_path / "out", to="h5", check=False), 500)


def test_names_cannot_steer_the_terminal(tmp_path):
    nirflow.write({"\x1b[2J\nx": np.arange(2)}, tmp_path / "t.zarr")
    assert cli("inspect", tmp_path / "t.zarr").output.splitlines()[1].startswith(r"  \x1b[2J\nx")
