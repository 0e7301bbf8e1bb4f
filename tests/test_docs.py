"""Every code block of the README and the manual is run."""

import json
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from botorch_mocu import Campaign
from botorch_mocu.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_blocks(page, language):
    matches = re.findall(r"```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    assert {tag for tag, _ in matches} <= {"python", "sh", "toml"}, page.name
    return [code for tag, code in matches if tag == language]


def extract_all_blocks(language):
    return [code.strip() for page in PAGES for code in extract_blocks(page, language)]


@pytest.fixture(autouse=True)
def _copy_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_blocks_run(page):
    exec(compile("\n".join(extract_blocks(page, "python")), str(page), "exec"), {})


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_blocks(p, "sh")], ids=lambda p: p.name
)
def test_shell_blocks_run(page):
    for line in "".join(extract_blocks(page, "sh")).splitlines():
        run_command(line)
    if page.name == "screen.md":
        assert extract_blocks(page, "toml") == [Path("examples/screen.toml").read_text("utf-8")]
        table = pd.read_csv("block3.csv")
        assert (table.groupby(table.index // 8)["T (°C)"].nunique() == 1).all() and len(table) == 24
    if page.name == "first-campaign.md":
        results = Campaign("round4.csv", config="examples/coupling.toml").table["Yield (%)"]
        assert len(results) == 32 and results.astype(float).max() > 85
        assert "ligand = XPhos" in Path("report.html").read_text(encoding="utf-8")


def run_command(line):
    if line.startswith("python "):
        _, script, *arguments = shlex.split(line)
        return runpy.run_path(script)["main"](*arguments)
    if line.endswith("pytest"):  # which is running now
        assert line.replace(".venv/bin/", "").partition("&& ")[2] in (
            ROOT / ".ci/run"
        ).read_text().replace("-q ", "")
        return
    arguments = shlex.split(line.partition("botorch-mocu ")[2])
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0


@pytest.mark.parametrize("text", extract_all_blocks("toml"))
def test_toml_blocks_are_valid_settings(text):
    Path("lab.toml").write_text(text, encoding="utf-8")
    columns = ["Ni", "Ti", "Cu", "grain size", "hours", "density", "strength"]
    table = pd.DataFrame(np.random.default_rng(0).uniform(5, 8, (20, 7)), columns=columns)
    table.loc[8:, ["density", "strength"]] = np.nan
    table["sample"] = table.index
    if "ranges" in tomllib.loads(text):
        table = pd.DataFrame(columns=[*tomllib.loads(text)["ranges"], "yield", "Yield (%)"])
    assert len(Campaign(table, config="lab.toml").ask(2)) == 2


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.name)
def test_stored_tutorial_has_figures_and_no_warning(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [out for out in outputs if out.get("name") == "stderr" or "traceback" in out]
