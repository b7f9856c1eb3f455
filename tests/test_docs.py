"""The examples in the README and the docs run."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from matweld import FusionDefinition, MatmulParams, cli

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def command(line, monkeypatch, folder=ROOT):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
    with pytest.raises(SystemExit) as stop:
        cli.main()
    return stop.value.code


@pytest.mark.parametrize("block", blocks("python"), ids=range(len(blocks("python"))))
def test_python(block, capsys):
    exec(block, {})
    assert "assert " in block or capsys.readouterr().out


NEEDS_A_GPU = "bench|tune|selftest(?!.*--simulate)"


@pytest.mark.parametrize("line", re.findall(rf"^matweld (?!{NEEDS_A_GPU}).*", "".join(blocks("sh")), re.MULTILINE))
def test_commands(line, monkeypatch):
    assert command(line, monkeypatch) == 0


@pytest.mark.parametrize("block", blocks("console"), ids=range(len(blocks("console"))))
def test_the_reports_are_current(block, monkeypatch, capsys, tmp_path):
    line, report = block.removeprefix("$ ").split("\n", 1)
    assert command(line, monkeypatch, tmp_path) == 1 and capsys.readouterr().out == report
    assert len(list(tmp_path.glob("*.png"))) == line.count("--plot")


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_examples(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "Fused:" in capsys.readouterr().out


def test_every_param_and_op_is_documented():
    assert [name for name in vars(MatmulParams()) if f"| `{name}` |" not in PAGES["params.md"]] == []
    assert [name for name in dir(FusionDefinition().ops) if not re.search(f"`{name}[`(]", PAGES["fusions.md"])] == []
