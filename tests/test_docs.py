"""The code in the README, the manual and the notebooks runs."""

import os
import re
from pathlib import Path

import nbclient
import nbformat
import pytest
from support import python

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _cpu_only(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", os.environ.get("JAX_PLATFORMS", "cpu"))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_page(page, tmp_path):
    source = "\n".join(BLOCK.findall(page.read_text(encoding="utf-8")))
    assert python(source + "\nprint('reached the end')", cwd=tmp_path).endswith("reached the end\n")


def test_links_between_pages():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.notebook
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert any(cell.get("outputs") for cell in notebook.cells), "it is committed with its outputs"
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=500)


@pytest.mark.notebook
def test_interrupting_a_kernel():
    cells = [
        """
import time, torch, opaque_backend as ob
@ob.opaque
def wait(x):
    time.sleep(x.item())
    return x + 1
run = torch.compile(lambda x: wait(x * 2), backend="opaque_stablehlo", options={"lowerer": "jax"})
run(torch.zeros(()))
""",
        "run(torch.tensor(200.0))",
        "run(torch.zeros(())).item()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    settings = {"interrupt_on_timeout": True, "allow_errors": True}
    nbclient.execute(
        notebook, timeout_func=lambda cell: 2 if "200" in cell.source else 120, **settings
    )
    assert notebook.cells[1].outputs[0].ename == "KeyboardInterrupt"
    assert notebook.cells[2].outputs[0].data["text/plain"] == "1.0"


@pytest.mark.notebook
def test_demo():
    printed = python((ROOT / "examples" / "demo.py").read_text(encoding="utf-8"))
    assert "1 program, 1 island, 0 graph breaks" in printed and "times as fast as eager" in printed
