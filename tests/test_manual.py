"""The code in the manual and the examples runs as written."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

from qcontrol.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def find_code_blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    pyplot.close("all")


@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda path: path.name)
def test_manual_code_runs(page, working_directory):
    namespace = {}
    for block_index, (language, code) in enumerate(find_code_blocks(page)):
        if language == "python":
            (script := working_directory / f"block_{block_index}.py").write_text(
                code, encoding="utf-8"
            )
            namespace = runpy.run_path(str(script), namespace, "__main__")
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("qcontrol "):
                assert not app(shlex.split(line, comments=True)[1:], standalone_mode=False)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_runs_and_reproduces_sample_data(example, working_directory, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example.name])
    runpy.run_path(f"examples/{example.name}", run_name="__main__")
    if not example.name.startswith("simulate_"):
        assert capsys.readouterr().out
    for sample in (ROOT / "examples" / "data").iterdir():  # the scripts reproduce the samples
        regenerated = working_directory / "examples" / "data" / sample.name
        assert regenerated.read_text().split() == sample.read_text().split()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
