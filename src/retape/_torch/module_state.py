"""Where an `nn.Module` keeps its attributes."""

from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from retape._torch.tracing import instance_dict

PARAMETERS, BUFFERS, MODULES = TABLES = ("_parameters", "_buffers", "_modules")
ATTRIBUTES = "__dict__"
# A compiled call is bound to the original module, so a copy must not inherit it.
_COMPILED = "_compiled_call_impl"
MACHINERY = frozenset([*vars(nn.Module()), _COMPILED]) - {"training"}


def state_of(module: nn.Module) -> dict[str, Any]:
    """Return a copy of the module's `__dict__`. Its tables are the module's own."""
    state = dict(instance_dict(module).items()) if is_dynamo_compiling() else module.__dict__.copy()
    if _COMPILED in state:
        del state[_COMPILED]
    return state


def build(kind: type[nn.Module], state: dict[str, Any]) -> nn.Module:
    """Return a module with the attributes and hooks in `state`, and with empty tables."""
    module, state = object.__new__(kind), state.copy()
    state[PARAMETERS], state[BUFFERS], state[MODULES] = {}, {}, {}
    if is_dynamo_compiling():
        for name, value in state.items():
            object.__setattr__(module, name, value)
    else:
        object.__setattr__(module, ATTRIBUTES, state)
    return module


def store(module: nn.Module, kind: str) -> dict[str, Any]:
    """Return a table, or the plain attributes, to write to without `nn.Module`'s checks."""
    state = module.__dict__
    return state if kind == ATTRIBUTES else state[kind]


def entries(module: nn.Module) -> dict[str, Any]:
    """Return all that the module holds, by name, whichever store it is in."""
    state = instance_dict(module)
    found = {name: value for name, value in state.items() if name not in MACHINERY}
    return {**found, **{name: value for kind in TABLES for name, value in state[kind].items()}}


def changed_entries(module: nn.Module, before: dict[str, Any], machinery: int) -> list[str]:
    """Return the names that were assigned or deleted since the module's `entries` were `before`.

    Its `__dict__` has `machinery` items that are no entries.
    """
    if not is_dynamo_compiling():
        state = module.__dict__
        parameters, buffers, modules = state[PARAMETERS], state[BUFFERS], state[MODULES]
        if len(state) + len(parameters) + len(buffers) + len(modules) == len(before) + machinery:
            for name, value in before.items():
                store = state if name in state else parameters if name in parameters else buffers
                if name not in store and name in modules:
                    store = modules
                if store.get(name, store) is not value:
                    break
            else:
                return []
    now = entries(module)
    assigned = [name for name in now if name not in before or before[name] is not now[name]]
    return assigned + [name for name in before if name not in now]


def hook_sources(state: dict[str, Any], name: str) -> list[str]:
    """Return the parameters from which a hook remakes the attribute `name` before each call.

    `weight_norm`, `spectral_norm` and `prune` all name them after it: `weight_g`, `weight_orig`.
    """
    for hook in state["_forward_pre_hooks"].values():
        if getattr(hook, "name", getattr(hook, "_tensor_name", None)) == name:
            return [source for source in state[PARAMETERS] if source.startswith(f"{name}_")]
    return []
