"""Which modules a capture covers, and which parameters count as theirs."""

import fnmatch
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from retape._core.errors import UsageError
from retape._torch.module_calls import (
    direct_children,
    direct_parameters,
    is_parametrized,
    is_scripted,
)

Selector = str | type[nn.Module]
Where = Selector | Iterable[Selector] | Callable[[str, nn.Module], bool]

_HOLDERS = (nn.ParameterList, nn.ParameterDict)


def select(model: nn.Module, where: Where | None) -> dict[str, nn.Module]:
    """Return the modules that `where` picks, by name."""
    accepts = _by_default if where is None else _predicate(where)
    modules = {name: module for name, module in model.named_modules() if accepts(name, module)}
    if not modules:
        reason = "owns a parameter" if where is None else f"matches where={where!r}"
        scripted = any(is_scripted(module) for module in model.modules())
        raise UsageError(
            f"No module of this {type(model).__name__} {reason}"
            f"{' outside TorchScript' * scripted}, so there is nothing to capture. "
            "Pass `where` with a class, or with a name from model.named_modules()."
        )
    for name, module in modules.items():
        if is_scripted(module):
            raise UsageError(
                f"Module {name!r} is TorchScript, which runs no hooks, so its calls cannot be "
                "captured. Leave it out of `where`, or use the module that it was made from."
            )
    return modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return a module's parameters, with those in containers that its `forward` reads directly."""
    owned = direct_parameters(module)
    for name, child in direct_children(module).items():
        if isinstance(child, _HOLDERS) or (name == "parametrizations" and is_parametrized(module)):
            owned.update(child.named_parameters(name))  # type: ignore[union-attr]
    return owned


def _by_default(name: str, module: nn.Module) -> bool:
    excluded = isinstance(module, ParametrizationList) or is_scripted(module)
    return not excluded and bool(own_parameters(module))


def _predicate(where: Any) -> Callable[[str, nn.Module], bool]:
    if callable(where) and not isinstance(where, type | nn.Module):
        return where  # type: ignore[no-any-return]
    several = isinstance(where, Iterable) and not isinstance(where, str | nn.Module)
    selectors = list(where) if several else [where]
    patterns = [selector for selector in selectors if isinstance(selector, str)]
    classes = tuple(selector for selector in selectors if isinstance(selector, type))
    if len(patterns) + len(classes) < len(selectors):
        raise UsageError(
            "`where` takes a module class, a name pattern, a list of those, or a function "
            f"(name, module) -> bool; got {where!r}."
        )
    return lambda name, module: (
        isinstance(module, classes) or any(fnmatch.fnmatchcase(name, p) for p in patterns)
    )
