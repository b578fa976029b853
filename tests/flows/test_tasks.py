"""What the public tasks make of a document. They are called through `fn`, so that no server is needed."""

import pickle
import shutil

import numpy as np
import pytest

import nirflow
import simulate
from nirflow.flows import tasks
from nirflow.storage.formats.hdf5.chunked import Hdf5Array
from support import SOAK, files

discover, ingest, validate, transform, write, verify = (
    getattr(tasks, name).fn for name in ("discover", "ingest", "validate", "transform", "write", "verify")
)


def sent(value):
    """As a task on another worker would get it."""
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(
    "stages", [[], ["to-events:on=*/spikes"], ["to-events:on=*/spikes", "quantize:max_error=0.01,on=*/v"]]
)
@pytest.mark.parametrize("suffix", ["zarr", "h5"])
def test_the_tasks_write_the_bytes_that_convert_does(stages, suffix, recording_file, tmp_path):
    stages = stages if suffix == "zarr" else stages[:1]
    (expected,) = nirflow.convert(recording_file, tmp_path / f"a.{suffix}", stages=stages, verify=True).results
    for outcome in ("converted", "unchanged"):
        document = sent(validate(sent(ingest(recording_file))))
        for stage in stages:
            document = sent(transform(document, stage))
        result = verify(sent(write(document, tmp_path / f"b.{suffix}")))
        assert (result.outcome, result.verified, result.proof) == (outcome, True, expected.proof)
    assert files(tmp_path / f"a.{suffix}") == files(tmp_path / f"b.{suffix}")


def test_every_sample_passes_through_the_tasks_as_through_convert(samples, tmp_path):
    folders = [samples / name for name in (("nir", "deepmd") if SOAK else ("deepmd/*.dp", "nir/[a-c]*.nir"))]
    expected = nirflow.convert(folders, tmp_path / "a", check=False)
    converted = [result.source for result in expected.results if result.outcome == "converted"]
    for found in discover(folders):
        if str(found) in converted:
            write(sent(ingest(sent(found))), tmp_path / "b")
    assert len(converted) > 3 and files(tmp_path / "a") == files(tmp_path / "b")


EDITS = {
    "in place": lambda document: (document["lif1"].pop("v"), document)[1],
    "mapped": lambda document: document.mapped(
        lambda path, leaf: nirflow.Grid(leaf[:] * 2, leaf.dt) if path[-1] == "v" else leaf
    ),
    "top": lambda document: (document.pop("output"), document)[1],
    "extras": lambda document: (document.extras.update(sample_columns={"label": np.arange(12)}), document)[1],
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_changed_document_is_neither_up_to_date_nor_a_full_copy(edit, recording_file, tmp_path):
    nirflow.convert(recording_file, tmp_path / "whole.zarr")
    with pytest.raises(nirflow.TargetError, match="other values than the document.*`overwrite=True`"):
        write(edit(sent(ingest(recording_file))), tmp_path / "whole.zarr")
    for outcome in ("converted", "unchanged"):
        result = verify(write(sent(edit(validate(ingest(recording_file)))), tmp_path / "edited.zarr"))
        assert (result.outcome, result.proof, result.shortfall) == (
            outcome,
            "partial",
            "a task of the flow has changed it",
        )
    assert nirflow.diff(tmp_path / "whole.zarr", tmp_path / "edited.zarr")
    with pytest.raises(nirflow.DataError, match="a flow changed the document"):
        nirflow.verify(tmp_path / "edited.zarr", recording_file, allow_partial=True)
    with pytest.raises(nirflow.TargetError, match="a flow that changed"):
        nirflow.convert(recording_file, tmp_path / "edited.zarr")


def test_a_copy_can_be_changed_as_the_manual_shows_and_no_change_is_lost(recording_file, tmp_path):
    original = ingest(recording_file)
    document, v = original.copy(), original["lif1"]["v"]
    document["lif1"]["v"] = v[:] * 1000
    with pytest.raises(nirflow.DataError, match="lif1/v has become a bare array"):
        write(document, tmp_path / "a.zarr")
    document["lif1"]["v"] = nirflow.Grid(v[:] * 1000, v.dt, v.t0)
    with pytest.raises(TypeError, match="assign the columns as a whole"):
        document.sample_columns["label"] = np.arange(12)
    document.sample_columns |= {"label": list(range(12))}
    document.neuron_columns = {"lif1": {"id": np.arange(40) + 7}}
    del document["output"]
    assert verify(write(document, tmp_path / "a.h5")).proof == "partial"
    stored = nirflow.open(tmp_path / "a.h5")
    assert list(stored) == ["lif1"] and np.array_equal(stored["lif1"]["v"], v[:] * 1000)
    assert (stored.sample_columns["label"][11], stored.neuron_columns["lif1"]["id"][0]) == (11, 7)
    assert verify(write(original, tmp_path / "b.zarr")).proof == "values"


def test_a_task_leaves_its_input_as_it_was(recording_file, tmp_path):
    document = ingest(recording_file)
    transform(document, "to-events:on=*/spikes")
    validate(document)["lif1"].clear()
    written = write(document, tmp_path / "a.zarr")
    assert verify(written).proof == "values" and not written.verified and written.stages == []
    assert write(document, tmp_path / "b.zarr").outcome == "converted"


@pytest.mark.parametrize("edit", [lambda document: document, EDITS["extras"]], ids=["as it is", "changed"])
def test_verify_catches_a_fault_in_a_fast_reader(edit, large_file, tmp_path, monkeypatch):
    monkeypatch.setattr(Hdf5Array, "_read_chunks", lambda self, region, out: out.fill(0))
    document = transform(ingest(large_file), "select:samples=0:12")
    with pytest.raises(nirflow.DamageError, match="differs"):
        verify(write(edit(document), tmp_path / "a.zarr"))


def test_a_source_that_changes_between_the_tasks_is_refused(large_file, tmp_path):
    document = ingest(shutil.copy(large_file, tmp_path / "a.h5"))
    with (tmp_path / "a.h5").open("ab") as file:
        file.write(b"more")
    with pytest.raises(nirflow.DataError, match="changed while it was being read"):
        write(document, tmp_path / "a.zarr")
    assert not (tmp_path / "a.zarr/zarr.json").exists()


def test_write_takes_what_a_users_task_has_made_and_keeps_its_findings(tmp_path):
    result = verify(write({"lif": {"v": nirflow.Grid(np.full((1, 3, 2), np.nan), 1e-3)}}, tmp_path / "a.zarr"))
    assert result.verified and result.proof is None
    assert [found.code for found in nirflow.open(tmp_path / "a.zarr").findings] == ["non-finite"]


def test_a_source_is_never_its_own_target(recording_file):
    with pytest.raises(nirflow.TargetError, match="sources are never changed"):
        write(EDITS["in place"](ingest(recording_file)), recording_file, overwrite=True)


@pytest.mark.parametrize("to", ["zarr", "zarr.zip", "h5"])
def test_two_sources_of_one_name_never_share_a_copy(to, tmp_path):
    def save(rig, value):
        nirflow.write({"n": {"v": nirflow.Grid(np.full((1, 2, 3), value), 1)}}, tmp_path / rig / "x.h5", overwrite=True)

    save("a", 1.0)
    save("b", 2.0)
    first, second = discover([tmp_path / "a", tmp_path / "b"])
    kept = write(ingest(first), tmp_path / "out", to=to, overwrite=True).target
    with pytest.raises(nirflow.TargetError, match="may be the only copy of"):
        write(ingest(second), tmp_path / "out", to=to, overwrite=True)
    assert nirflow.diff(kept, tmp_path / "a/x.h5") == []
    save("a", 3.0)
    again = write(ingest(tmp_path / "a/x.h5"), kept if to == "h5" else tmp_path / "out", to=to, overwrite=True)
    assert again.outcome == "converted" and nirflow.diff(kept, tmp_path / "a/x.h5") == []


def test_findings_are_those_of_the_latest_graph(graph_file, recording_file, tmp_path):
    wrong, right = graph_file, simulate.network(40)
    document = validate(validate(ingest(recording_file), graph=wrong), graph=right)
    assert write(document, tmp_path / "task.zarr").findings == []
    for first, then, codes in ((wrong, right, set()), (right, wrong, {"neuron-mismatch"})):
        nirflow.convert(recording_file, target := tmp_path / f"{len(codes)}.zarr", graph=first)
        (result,) = nirflow.convert(recording_file, target, graph=then, strict=not codes).results
        assert (result.outcome, {found.code for found in result.findings}) == ("unchanged", codes)


def test_discover_lists_the_documents_and_a_bad_one_fails_in_ingest(graph_file, recording_file, tmp_path):
    for name in (".hidden.nir", "notes.txt", "bad.nir"):
        (tmp_path / name).write_text("Rig A was warm.")
    bad, net = discover(tmp_path, exclude="*.h5")
    assert (bad.name, net.name, str(net)) == ("bad.nir", "net.nir", str(graph_file))
    with pytest.raises(nirflow.DataError, match="no other known format"):
        ingest(bad)
    with pytest.raises(nirflow.DataError, match="no file matches"):
        discover(tmp_path / "*.npy")


def test_a_wrong_call_says_what_to_do(graph_file, tmp_path):
    calls = {
        r"ingest.map\(discover": lambda: ingest(tmp_path),
        "the task ingest makes one": lambda: validate(graph_file),
        "what the task write returns": lambda: verify(graph_file),
        "has no option 'stages'": lambda: write(ingest(graph_file), tmp_path / "a.zarr", stages=["flatten"]),
        "this call names no URL": lambda: ingest(graph_file, storage_options={"key": "k"}),
    }
    for message, call in calls.items():
        with pytest.raises(nirflow.UsageError, match=message):
            call()
