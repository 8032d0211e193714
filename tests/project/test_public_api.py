"""What the package promises to keep."""

import importlib
import inspect
import re
from pathlib import Path

PUBLIC = (
    "retape",
    "retape.layers",
    "retape.optim",
    "retape.integrations.transformers",
    "retape.integrations.lightning",
    "retape.integrations.pytorch_lightning",
)

HERE = Path(__file__).parent


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=inspect.Parameter.empty) for p in parameters]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def public_api():
    for module in map(importlib.import_module, PUBLIC):
        for name in sorted(module.__all__):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(item):
                yield path + signature(item)
            elif inspect.isclass(item):
                yield path + (signature(item) if inspect.isfunction(item.__init__) else "")
                packages = ("retape.saved", "retape.optim")
                ours = [base for base in item.__mro__ if base.__module__.startswith(packages)]
                members = {k: v for base in (*reversed(ours), item) for k, v in vars(base).items()}
                for member, value in sorted(members.items()):
                    if not member.startswith("_") and inspect.isroutine(value):
                        yield f"{path}.{member}{signature(getattr(item, member))}"
                    elif not member.startswith("_") and isinstance(value, property):
                        yield f"{path}.{member}"
            else:
                yield path


def test_public_names_and_signatures():
    """A change to that file is a promise for every later release, so make it on purpose."""
    assert list(public_api()) == (HERE / "public_api.txt").read_text().splitlines()
