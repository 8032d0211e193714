"""The code in the README, the guides and the examples runs, and the manual stays short."""

import re
import runpy
import sys
import textwrap
import types
import warnings

import pytest
import torch
import transformers

import retape
from tests.support import ROOT

MOST_WORDS = 12_000
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, *sorted((ROOT / "docs" / "api").glob("*.md"))]
BLOCK = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)
USES_A_TAPE = re.compile(r"Tape|saved_tensors_hooks|chunked_loss")
# What torchrun sets for a single process. Port 0 is any free port.
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def blocks(page):
    """Yield the language and the code of each block. Tracebacks get the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(3))
        yield block[2], lines_before + textwrap.dedent(block[3])


def code_of(page, language):
    return [code for found, code in blocks(page) if found == language]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(autouse=True)
def like_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    yield
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)


def test_the_manual_is_short():
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in MANUAL}
    assert sum(words.values()) <= MOST_WORDS, words


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_program_is_left_out(page):
    """`python` and `diff` blocks are run. Under any other name, such as `py`, code would not be."""
    languages = {language for language, _ in blocks(page)}
    assert languages <= {"python", "diff", "console", "text", "json"}


def run_page(page, monkeypatch):
    """Run the page's `python` blocks in order, as one script."""
    module = types.ModuleType("guide")
    monkeypatch.setitem(sys.modules, "guide", module)
    for code in code_of(page, "python"):
        if "init_process_group" in code:
            for name, value in TORCHRUN.items():
                monkeypatch.setenv(name, value)
        exec(compile(code, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page, "python")], ids=name_of)
def test_page(page, monkeypatch):
    run_page(page, monkeypatch)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if USES_A_TAPE.search("".join(code_of(page, "python")))],
    ids=name_of,
)
def test_page_without_a_compiler(page, monkeypatch, without_engine):
    warnings.filterwarnings("ignore", r"The peak of .* without the C\+\+ engine")
    run_page(page, monkeypatch)


def weights_after(diff, side):
    """Run the "-" or "+" side of a training loop on a small language model."""
    lines = [line[1:] for line in diff.splitlines() if line.startswith((" ", side))]
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    untrained = torch.nn.utils.parameters_to_vector(model.parameters())
    names = {
        "retape": retape,
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "loader": [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (2, 2, 8))],
    }
    exec("\n".join(lines), names)
    trained = torch.nn.utils.parameters_to_vector(model.parameters())
    assert not torch.equal(trained, untrained)
    return trained


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page, "diff")], ids=name_of)
def test_both_sides_of_a_diff_train_to_the_same_weights(page):
    for diff in code_of(page, "diff"):
        assert torch.equal(weights_after(diff, "+"), weights_after(diff, "-"))


# memory_cap.py starts processes, so tests/saved/test_peak.py runs it in one of its own.
EXAMPLES = sorted({*(ROOT / "examples").glob("*.py")} - {ROOT / "examples/memory_cap.py"})


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(example), "--quick"])
    try:
        runpy.run_path(str(example), run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
    assert capsys.readouterr().out.strip()
