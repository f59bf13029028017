"""The Python blocks of the manual run, each page's in order."""

import re
import runpy
from pathlib import Path

import pytest

from adjoin.core import plugins

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    for package in re.findall(r"^import (adjoin_\w+)", script.read_text("utf-8"), re.MULTILINE):
        pytest.importorskip(package)
    # A package may be on the path without the entry point that offers its device.
    for name in re.findall(r'aj\.device\("(\w+)"', script.read_text("utf-8")):
        if name in plugins.OURS and name not in plugins.installed():
            pytest.skip(f"the plug-in for {name} is not installed")
    runpy.run_path(str(script))


def test_the_api_reference_is_up_to_date():
    builder = runpy.run_path(str(ROOT / "docs/build_api.py"))
    assert builder["PAGE"].read_text("utf-8") == builder["page"](), "run python docs/build_api.py"


def test_the_chart_is_up_to_date():
    chart = runpy.run_path(str(ROOT / "docs/build_chart.py"))["chart"]()
    assert (ROOT / "docs/speed.svg").read_text("utf-8") == chart, "run python docs/build_chart.py"


def test_links_lead_to_files():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
