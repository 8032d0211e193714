"""What the package promises to keep. `released_api.txt` is the list of release 0.1.0."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

PUBLIC = (
    "retape",
    "retape.layers",
    "retape.optim",
    "retape.integrations.transformers",
    "retape.integrations.lightning",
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
                ours = [base for base in item.__mro__ if base.__module__.startswith("retape.saved")]
                members = {k: v for base in (*reversed(ours), item) for k, v in vars(base).items()}
                for member, value in sorted(members.items()):
                    if not member.startswith("_") and inspect.isroutine(value):
                        yield f"{path}.{member}{signature(getattr(item, member))}"
                    elif not member.startswith("_") and isinstance(value, property):
                        yield f"{path}.{member}"
            else:
                yield path


def parameters(line):
    """Read a line back, with each default as its text."""
    listed = re.sub(r"<[^>]*>", lambda match: repr(match[0]), line[line.index("(") :])
    tree = ast.parse(f"def f{listed}: pass")
    for node in (arguments := tree.body[0].args).defaults, arguments.kw_defaults:
        node[:] = [default and ast.Constant(ast.unparse(default)) for default in node]
    exec(ast.unparse(tree), scope := {})
    return inspect.signature(scope["f"])


def accepts_every_call(new, old):
    """Whether the shortest and the longest calls of `old` bind to `new` as they did."""
    named = [p for p in old.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    variadic = {p.kind for p in old.parameters.values()} - {p.kind for p in named}
    if not variadic <= {p.kind for p in new.parameters.values()}:
        return False
    for given in named, [p for p in named if p.default is p.empty]:
        for last in inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD:
            args = [p.name for p in given if p.kind <= last]
            try:
                bound = new.bind(*args, **{p.name: p.name for p in given if p.kind > last})
            except TypeError:
                return False
            bound.apply_defaults()
            for p in named:
                if bound.arguments.get(p.name) != (p.name if p in given else p.default):
                    return False
    return True


def test_public_names_and_signatures():
    """A change to that file is a promise for every later release, so make it on purpose."""
    assert list(public_api()) == (HERE / "public_api.txt").read_text().splitlines()


def test_released_calls_still_work():
    today = {line.partition("(")[0]: line for line in public_api()}
    for old in (HERE / "released_api.txt").read_text().splitlines():
        new = today[old.partition("(")[0]]
        assert new == old or accepts_every_call(parameters(new), parameters(old)), (old, new)


@pytest.mark.parametrize(
    "new",
    [
        "(b, a=1, *c, d=2)",
        "(a, b=3, *c, d=2)",
        "(a, b=1, *, d=2)",
        "(a, b=1, *c, d=2, e)",
        "(a, *c)",
    ],
)
def test_a_break_is_seen(new):
    assert not accepts_every_call(parameters(new), parameters("(a, b=1, *c, d=2)"))
