"""The code in the README, the guides and the examples runs."""

import re
import runpy
import sys
import types
import warnings

import pytest
import torch

from tests.support import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
WHICH_ACTION = re.compile(r'^assert .*by\("action"\).*$', re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(autouse=True)
def like_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    yield
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
@pytest.mark.parametrize("engine", [True, False], ids=["engine", "fallback"])
def test_page(page, engine, monkeypatch, request):
    text, module = page.read_text(encoding="utf-8"), types.ModuleType("guide")
    if not engine:
        if not re.search(r"Tape\b|saved_tensors_hooks|chunked_loss", text):
            pytest.skip("it uses no tape")
        request.getfixturevalue("without_engine")
        warnings.filterwarnings("ignore", "The peak of .* without the C\\+\\+ engine")
        text = WHICH_ACTION.sub("", text)
    monkeypatch.setitem(sys.modules, "guide", module)
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), vars(module))


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_example(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), "--quick"])
    try:
        runpy.run_path(str(example), run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
    assert capsys.readouterr().out.strip()
