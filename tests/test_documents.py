"""The manual's links and examples. `make docs` runs the notebooks, and the pages that show their outputs."""

import json
import pkgutil
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from astropy.io import fits
from simlens.scripts.cli import main

import simlens

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_BY_THE_SITE = "---\nfile_format: mystnb\n"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_holds_no_outputs(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert cells and not any(cell["outputs"] or cell["execution_count"] for cell in cells)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_names_and_paths_that_a_page_quotes_exist(page):
    text, packages = page.read_text(), "simlens|detector|sensitivity|inference"
    assert set(re.findall(r"\bsl\.(\w+)", text)) - {"NAME"} <= set(dir(simlens))
    for path in re.findall(rf"`((?:{packages}|scripts|conf|tests|docs|benchmarks)/[\w./]*)`", text):
        assert (ROOT / path).exists(), path
    for name in re.findall(rf"`((?:{packages})(?:\.\w+){{2,}})`", text):
        assert pkgutil.resolve_name(name)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and not page.read_text().startswith(RUN_BY_THE_SITE)],
    ids=lambda path: path.name,
)
def test_examples_run_and_so_do_the_commands_that_name_their_parts(page, tmp_path, monkeypatch, capsys, library):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "my_parts", parts := ModuleType("my_parts"))
    fits.writeto("stamps.fits", library.stamps[0].numpy() + np.random.default_rng(0).normal(0, 1e-6, (96, 96)))
    exec("\n".join(examples(page)), vars(parts))
    for line in re.findall(r"^simlens .*_target_.*", page.read_text(), re.MULTILINE):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
        main()
        assert Path(capsys.readouterr().out.splitlines()[-1]).is_file(), line
