"""Where an `nn.Module` keeps its attributes."""

from typing import Any

from torch import nn

from retape._torch.tracing import instance_dict

PARAMETERS, BUFFERS, MODULES, ATTRIBUTES = range(4)

_STORES = ("_parameters", "_buffers", "_modules")
# A compiled call is bound to the original module, so a copy must not inherit it.
_NOT_COPIED = (*_STORES, "_compiled_call_impl")
_MACHINERY = frozenset(vars(nn.Module())).union(_NOT_COPIED) - {"training"}


def stores(module: nn.Module) -> list[dict[str, Any]]:
    """Return copies of the module's parameters, buffers, submodules and other attributes."""
    state = instance_dict(module)
    found = [dict(state[store].items()) for store in _STORES]
    return [*found, {name: value for name, value in state.items() if name not in _MACHINERY}]


def registered(module: nn.Module) -> list[dict[str, Any]]:
    """Return the module's own tables of parameters, buffers and submodules, to read."""
    return [module.__dict__.get(store, {}) for store in _STORES]


def empty_like(module: nn.Module) -> nn.Module:
    """Return a module of the same class and with the same hooks, but with empty stores."""
    copy = object.__new__(type(module))
    for name, value in instance_dict(module).items():
        if name in _MACHINERY and name not in _NOT_COPIED:
            object.__setattr__(copy, name, value)
    for store in _STORES:
        object.__setattr__(copy, store, {})
    return copy


def store(module: nn.Module, kind: int) -> dict[str, Any]:
    """Return one of the module's stores itself, to write to without `nn.Module`'s checks."""
    state = module.__dict__
    return state if kind == ATTRIBUTES else state[_STORES[kind]]
