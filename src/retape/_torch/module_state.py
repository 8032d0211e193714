"""Where an `nn.Module` keeps what it holds: its *entries*, each in one of four *stores*."""

import operator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from retape._torch.tracing import instance_dict

PARAMETERS, BUFFERS, MODULES = TABLES = ("_parameters", "_buffers", "_modules")
ATTRIBUTES = "__dict__"
_COMPILED = "_compiled_call_impl"  # is bound to the original module, so no replica may inherit it
INTERNAL = frozenset([*vars(nn.Module()), _COMPILED]) - {"training"}


def state_of(module: nn.Module) -> dict[str, Any]:
    """Return a copy of the module's `__dict__`. The tables in it are the module's own."""
    state = dict(instance_dict(module).items()) if is_dynamo_compiling() else module.__dict__.copy()
    if _COMPILED in state:
        del state[_COMPILED]
    return state


def entries(module: nn.Module) -> dict[str, Any]:
    """Return all that the module holds, by name, whichever store it is in."""
    state = found = module.__dict__
    if is_dynamo_compiling():
        found = {name: x for name, x in instance_dict(module).items() if name not in INTERNAL}
    return {**found, **state[PARAMETERS], **state[BUFFERS], **state[MODULES]}


def changed_entries(module: nn.Module, before: dict[str, Any]) -> list[str]:
    """Return the names that were assigned or deleted since the module's `entries` were `before`."""
    now = entries(module)
    is_comparable = not is_dynamo_compiling() and list(now) == list(before)
    if is_comparable and all(map(operator.is_, now.values(), before.values())):
        return []
    assigned = [name for name in now if name not in before or before[name] is not now[name]]
    deleted = [name for name in before if name not in now]
    return [name for name in assigned + deleted if name not in INTERNAL]


def store(module: nn.Module, kind: str) -> dict[str, Any]:
    """Return one of the four stores, to write to without `nn.Module`'s checks."""
    state = module.__dict__
    return state if kind == ATTRIBUTES else state[kind]


def build(kind: type[nn.Module], state: dict[str, Any]) -> nn.Module:
    """Return a module with the attributes and hooks in `state`, and with empty tables."""
    module = object.__new__(kind)
    state = {**state, PARAMETERS: {}, BUFFERS: {}, MODULES: {}}
    if is_dynamo_compiling():
        for name, value in state.items():
            object.__setattr__(module, name, value)
    else:
        object.__setattr__(module, ATTRIBUTES, state)
    return module


def hook_sources(module: nn.Module, name: str) -> list[str]:
    """Return the parameters from which a hook remakes the attribute `name` before each call.

    `weight_norm`, `spectral_norm` and `prune` all name them after it: `weight_g`, `weight_orig`.
    """
    for hook in module._forward_pre_hooks.values():
        if getattr(hook, "name", getattr(hook, "_tensor_name", None)) == name:
            return [source for source in module._parameters if source.startswith(f"{name}_")]
    return []
