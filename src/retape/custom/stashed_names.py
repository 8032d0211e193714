"""Read from a forward's source what it stashes, so that a rule's typo shows at decoration."""

import ast
import inspect
import textwrap
import types
from typing import Any

import torch

from retape.custom.frame import stash

_LIBRARIES = ("builtins", "math", "numpy", "torch")
_DATA = (bool, int, float, complex, str, type(None), torch.Tensor, torch.dtype)
# Tensors have these methods, but so do solvers and modules.
_DOUBTFUL = ("apply_", "backward", "solve")


def stashed_names(fn: Any) -> set[str] | None:
    """Return every name that `fn` can stash, or None if it calls code that might stash more."""
    if not isinstance(fn, types.FunctionType) or hasattr(fn, "__wrapped__"):
        return None
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(fn))).body[0]
        scope = {**fn.__globals__, **inspect.getclosurevars(fn).nonlocals}
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.name != fn.__name__:
        return None
    scope = {**fn.__builtins__, **scope}  # type: ignore[attr-defined, unused-ignore]
    local = {*fn.__code__.co_varnames, *fn.__code__.co_cellvars}
    scope = {name: value for name, value in scope.items() if name not in local}

    names: set[str] = set()
    for node in (node for statement in definition.body for node in ast.walk(statement)):
        if isinstance(node, ast.Name) and node.id in scope:
            value = scope[node.id]  # possibly a callback, as in map(helper, xs)
            if callable(value) and value is not stash and not _from_library(value):
                return None
        elif isinstance(node, ast.Call):
            callee = _resolve(node.func, scope)
            if callee is stash and all(keyword.arg for keyword in node.keywords):
                names.update(keyword.arg for keyword in node.keywords if keyword.arg)
            elif not (_from_library(callee) or (callee is None and _is_tensor_method(node.func))):
                return None
    return names


def _resolve(node: ast.expr, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if isinstance(node, ast.Attribute):
        parent = _resolve(node.value, scope)
        return None if isinstance(parent, _DATA) else getattr(parent, node.attr, None)
    return None


def _from_library(value: Any) -> bool:
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    return package in _LIBRARIES and not isinstance(value, torch.nn.Module)


def _is_tensor_method(node: ast.expr) -> bool:
    return (
        isinstance(node, ast.Attribute)
        and hasattr(torch.Tensor, node.attr)
        and node.attr not in _DOUBTFUL
        and not (isinstance(node.value, ast.Name) and node.value.id == "self")
    )
