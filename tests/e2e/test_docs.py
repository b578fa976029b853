"""The manual, followed to the letter: its snippets, its commands with their output, its job files and its links."""

import gzip
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import nirflow
import simulate
from benchmarks import heidelberg
from nirflow.flows.jobfile.model import Job
from support import ROOT, cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# These need a server, a cluster or DeePMD-kit, and are run by test_serve, test_cluster and the conformance tests.
ELSEWHERE = re.compile(r"nirflow serve|--scheduler|needs the extra")


def blocks(page):
    return re.findall(r"^```(python|sh|console|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The demo's folder, with a file for each name that the manual uses."""
    folder = tmp_path_factory.mktemp("lab")
    simulate.main(folder)
    nirflow.convert(folder / "incoming", folder / "archive")
    shutil.copy(folder / "incoming/network.nir", folder)
    for chip in ("speck", "loihi"):
        (folder / "runs" / chip).mkdir(parents=True)
        shutil.copy(folder / "incoming/recording.h5", folder / "runs" / chip / "1.h5")
    spikes = simulate.layer(1, 200, 24)[1][0]
    np.save(folder / "spikes.npy", spikes)
    np.save(folder / "conv1.npy", spikes.T.reshape(3, 4, 2, 200))
    (folder / "shd_train.h5.gz").write_bytes(gzip.compress(heidelberg.save(folder / "shd", 4, 100).read_bytes()))
    (folder / "shd").unlink()
    (folder / "spikes.csv").write_text("time_ms,neuron\n1.5,0\n2.5,3\n")
    (folder / "spikes.txt").write_text("1.5 0\n2.5 3\n")
    (folder / "lif.csv").write_text("0.5,0.25,0\n1.5,0.75,1\n")
    (folder / "models").mkdir()
    for name in ("model.yaml", "models/water.yaml"):
        (folder / name).write_text("software: deepmd-kit\nmodel: {'@class': Model}\nmodel_def_script: {}\n")
    return folder


def commands(language, text):
    """Each call of nirflow, and what it is shown to print."""
    if language == "sh":
        found = [(line, None) for line in text.splitlines()]
    else:
        found = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE)
    return [(line, shown) for line, shown in found if line.startswith("nirflow ") and not ELSEWHERE.search(line)]


def test_the_flow_that_is_shown_is_the_example():
    shown = re.search(r"```py\n(.*?)```", (ROOT / "docs/flows.md").read_text(), re.DOTALL)[1]
    assert "@prefect.flow" in shown and shown in (ROOT / "examples/own_flow.py").read_text()


def test_the_architecture_names_only_files_and_functions_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    named = re.findall(r"`((?:nirflow|flows|tasks|storage|tests)/[\w/.]*)(?::(\w+))?`", page)
    assert len(named) > 40
    for path, name in named:
        assert (ROOT / path).exists(), path
        assert not name or re.search(rf"(def|class) {name}\b|^{name}\b", (ROOT / path).read_text(), re.MULTILINE), name


def untimed(output):
    return re.sub(r" in [\d.]+ s$", "", output, flags=re.MULTILINE).split()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_page_works_as_shown(page, lab, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(lab, tmp_path / "demo"))
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), {"__name__": "snippet"})
        elif language == "yaml":
            Path("shown.yaml").write_text(text)
            assert Job("shown.yaml").name
        else:
            for line, shown in commands(language, text):
                result = cli(*shlex.split(line, comments=True)[1:])
                assert result.exit_code == 0, f"{line}\n{result.output}"
                assert shown is None or untimed(result.output) == untimed(shown)
    assert nirflow.verify(".").ok


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_deployments_are_valid_jobs(tmp_path):
    paths = list((ROOT / "deployments/jobs").glob("*.yaml"))
    assert paths
    for path in paths:
        assert Job(shutil.copy(path, tmp_path)).name == path.stem
