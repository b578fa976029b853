import re
import shutil

import pytest

import nirflow
import simulate
from nirflow.flows.job import JobFile
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_snippets_run_and_write_sound_stores(page, tmp_path, monkeypatch):
    simulate.main(tmp_path)
    monkeypatch.chdir(tmp_path)
    nirflow.convert("incoming", "archive")
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(snippet, page.name, "exec"), {"__name__": "snippet"})
    assert nirflow.verify(".").ok


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(errors="replace"), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_deployments_are_valid_jobs(tmp_path):
    paths = list((ROOT / "deployments/jobs").glob("*.yaml"))
    assert paths
    for path in paths:
        assert JobFile(shutil.copy(path, tmp_path)).name == path.stem
