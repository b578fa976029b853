"""Pictures show what the document holds, as text where it is text, from a bounded part of it."""

import itertools
from xml.etree import ElementTree

import matplotlib
import nir
import numpy as np
import pytest

import nirflow
import simulate
from nirflow.storage.arrays.base import Array
from nirflow.storage.model.document import Document
from nirflow.storage.model.observables import Grid
from nirflow.tasks.plots.draw import picture
from nirflow.tasks.plots.recording import excerpt
from support import cli, one_observable

ODD = {r"$\frac{a$": r"$\frac{a$", "<b>&x</b>": "<b>&x</b>", "a\n\x1b[0m": r"a\n\x1b[0m", "神経": "神経"}


def texts(document, name="n"):
    """Each line of text in the picture."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        root = ElementTree.fromstring(picture(document, name, "svg"))
    return [item.text for item in root.iter("{http://www.w3.org/2000/svg}text")]


def chain(names):
    return Document(
        "graph", {"nodes": {name: {"type": "LIF"} for name in names}, "edges": [*itertools.pairwise(names)]}
    )


class Endless(Array):
    """Ones, of any shape, that count how many of them were read."""

    def __init__(self, shape):
        super().__init__(shape, np.dtype("f4"), (1,) * len(shape))
        self.given = 0

    def read_into(self, region, out):
        self.given += out.size
        out[...] = 1


def test_odd_names_stay_text():
    assert {*ODD.values(), "$x^$: 4 nodes, 3 edges"} <= set(texts(chain(list(ODD)), "$x^$"))
    recording = Document("recording", {name: {"s": Grid(np.ones((1, 2, 3), bool), 1e-3)} for name in ODD})
    assert {f"{name}/s: 6 spikes of 3 neurons" for name in ODD.values()} <= set(texts(recording))


def test_a_huge_graph_shows_its_start():
    shown = texts(chain([f"node {number}" for number in range(5000)]))
    assert "n: the first 60 of 5,000 nodes, 4,999 edges" in shown and "node 59" in shown and "node 60" not in shown


@pytest.mark.parametrize("neurons", [(10**6,), (64, 128, 128)], ids=["dense", "convolutional"])
def test_a_huge_grid_is_read_in_part(neurons):
    data = Endless((1000, 10**6, *neurons))
    shown = texts(Document("recording", {"lif": {"v": Grid(data, 1e-3)}}))
    assert 0 < data.given <= 2**21 and any(text.endswith("neurons, part of the sample") for text in shown)


def test_a_long_sample_of_events_is_read_in_part(tmp_path):
    count = 10**6
    events = nir.EventData(np.arange(count)[None] % 10**5, np.arange(count)[None] * 1e-6, 10**5, 1.0)
    nirflow.write(one_observable(events), tmp_path / "t.zarr")
    part = excerpt(nirflow.open(tmp_path / "t.zarr")["lif"]["x"], 0)
    assert not part.is_whole and part.span[1] < 0.3 and len(part.times) == 3 * 256


def test_every_layout_of_spikes_gives_the_same_raster(recording_file, tmp_path):
    nirflow.convert(recording_file, tmp_path / "t.zarr")
    source, store = nirflow.open(recording_file), nirflow.open(tmp_path / "t.zarr")
    steps, neurons = np.nonzero(simulate.layer(12, 200, 40)[1][3])
    for item in (source["lif1"]["spikes"], source["output"]["spikes"], store["output"]["spikes"]):
        part = excerpt(item, 3)
        assert part.is_whole and part.span == pytest.approx((0, 0.2))
        assert sorted(zip(np.floor(part.times / simulate.DT + 0.01), part.neurons)) == list(zip(steps, neurons))


def test_silence_and_values_that_are_no_numbers_can_be_drawn():
    silent = nir.EventData(np.full((1, 0), -1), np.full((1, 0), np.inf), 3, 1.0)
    observed = {
        "nan": Grid(np.full((1, 4, 2), np.nan), 1e-3),
        "empty": Grid(np.zeros((1, 0, 0)), 1e-3),
        "silent": nirflow.api._document(one_observable(silent))["lif"]["x"],
    }
    titles = {"a/nan: 2 traces (nan to nan) of 2 neurons", "a/empty: 0 spikes of 0 neurons"}
    assert {*titles, "a/silent: 0 spikes of 3 neurons"} <= set(texts(Document("recording", {"a": observed})))


def test_inspect_saves_a_picture_or_says_why_not(recording_file, tmp_path):
    assert cli("inspect", recording_file, "--plot", tmp_path / "new/p.png").exit_code == 0
    assert (tmp_path / "new/p.png").read_bytes().startswith(b"\x89PNG")
    assert "suffix is one of .png" in cli("inspect", recording_file, "--plot", tmp_path / "p.txt").output
    assert "has a sample 12" in cli("inspect", recording_file, "--plot", tmp_path / "p.png", "--sample", 12).output


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_only_a_picture_of_ours_is_replaced(suffix, graph_file, tmp_path):
    plot = tmp_path / f"figure.{suffix}"
    assert [cli("inspect", graph_file, "--plot", plot).exit_code for _ in range(2)] == [0, 0]
    plot.write_text("my own figure")
    assert "no picture of nirflow's" in cli("inspect", graph_file, "--plot", plot).output
    assert plot.read_text() == "my own figure"


def test_a_picture_goes_by_the_kind_and_claims_none_that_is_unknown():
    values = 2 * np.eye(8)[None]
    observed = {str(kind): Grid(values, 1e-3, kind=kind) for kind in ("spikes", "signal", None)}
    titles = ["spikes: 8 spikes", "signal: 5 traces (0 to 2)", "None: values (0 to 2)"]
    assert {f"a/{title} of 8 neurons" for title in titles} <= set(texts(Document("recording", {"a": observed})))
