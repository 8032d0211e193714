"""What the package may touch."""

import ast
import importlib.metadata
import re
import subprocess
import sys

import pytest
import torch

import retape
from retape._torch import support
from tests.support import ROOT

SOURCE = ROOT / "src/retape"
TORCH_TYPES = (torch.Tensor, torch.UntypedStorage, torch.nn.Module(), torch.autograd.graph.Node)
PRIVATE_MEMBERS = {name for kind in TORCH_TYPES for name in dir(kind) if re.match("_[^_]", name)}


def private_torch_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            own = ast.unparse(node.value) in ("self", "super()")
            member = node.attr in PRIVATE_MEMBERS or node.attr.startswith(("_raw_saved", "_saved_"))
            if re.match(r"(torch|nn|F)(\.\w+)*\.(_[^_]|__version__)", text) or (member and not own):
                yield text
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if re.match(r"torch(\.\w+)*\._", path):
                    yield path


def test_private_torch_api_stays_in_one_package():
    files = [
        path for path in SOURCE.rglob("*.py") if "_torch" not in path.relative_to(SOURCE).parts
    ]
    uses = {path.name: list(private_torch_uses(path.read_text(encoding="utf-8"))) for path in files}
    assert {name: found for name, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    "source",
    ["torch._C.x", "t._version", "from torch.utils import _pytree", "import torch._dynamo"],
)
def test_the_search_finds_private_api(source):
    assert list(private_torch_uses(source))


def test_import_loads_nothing_optional():
    script = (
        "import sys, torch; before = set(sys.modules); import retape;"
        "[getattr(retape, name) for name in retape.__all__];"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    packages = {name.partition(".")[0] for name in loaded} - set(sys.stdlib_module_names)
    assert packages <= {"retape", "torch", "filelock", "msgspec", "psutil", "xxhash"}
    assert not {"torch._dynamo", "torch.utils.cpp_extension"} & set(loaded)


def test_the_version_is_the_installed_one(monkeypatch):
    pyproject = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert f'\nversion = "{retape.__version__}"\n' in pyproject

    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    assert retape.__version__ == "0+unknown"


def test_a_torch_that_lacks_something_says_so(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    monkeypatch.delitem(vars(retape), "Tape", raising=False)
    with pytest.raises(retape.RetapeError, match=r"torch .* lacks torch\._C\._storage_Use_Count"):
        _ = retape.Tape


def test_the_list_of_needed_api_is_complete():
    files = [path for path in (SOURCE / "_torch").glob("*.py") if path.name != "support.py"]
    text = "".join(path.read_text(encoding="utf-8") for path in files)
    used = set(re.findall(r"\b_C\.((?:_autograd\.|_functorch\.|_dynamo\.)?\w+)", text))
    assert used - {name.removeprefix("_C.") for name in support.NEEDED} == set()
