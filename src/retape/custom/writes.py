"""What a forward or a rule wrote to its copies of the arguments, and passing that on."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from retape._core import pytree
from retape._core.errors import RetapeWarning
from retape._torch import module_state
from retape._torch.custom_function import version
from retape._torch.module_state import ATTRIBUTES, PARAMETERS, TABLES
from retape._torch.tracing import call_now
from retape.custom.skeleton import INTERMEDIATES, Container, Made, ModuleSkeleton, Skeleton, walk


def assignments(made: Made) -> dict[Any, list[str]]:
    """Return the names that were assigned or deleted, for each stand-in that has any."""
    found = {}
    for node, (module, given) in made.items():
        if type(node) is ModuleSkeleton:
            names = module_state.changed_entries(module, given, node.machinery)
            if names:
                found[node] = names
    return found


def write_back(made: Made, assigned: dict[Any, list[str]]) -> None:
    """Repeat `assignments` on the real modules, without history."""
    for node, names in assigned.items():
        for kind in (*TABLES, ATTRIBUTES):
            source = module_state.store(made[node][0], kind)
            target = module_state.store(node.real, kind)
            for name in names:
                if name in source:
                    detach = kind != PARAMETERS and isinstance(source[name], Tensor)
                    target[name] = source[name].detach() if detach else source[name]
                elif name in target:
                    target.pop(name)


def marks(made: Made) -> dict[Any, dict[str, Any]]:
    """Return what it takes to notice writes into the stand-ins' tensors, lists and dicts."""
    return {
        node: {name: _mark(given[name]) for name in node.children}
        for node, (_, given) in made.items()
        if type(node) is ModuleSkeleton
    }


def _mark(value: Any) -> Any:
    if isinstance(value, (list, dict)):
        return list(value) if isinstance(value, list) else dict(value.items())
    return version(value) if isinstance(value, Tensor) and _eager() else None


def _eager() -> bool:
    return not torch.compiler.is_dynamo_compiling()


def was_edited(value: Any, before: Any) -> bool:
    """Return whether a list or dict has other contents than its copy `before`."""
    if not isinstance(before, (list, dict)):
        return False
    keys = list(value) if isinstance(value, dict) else range(len(value))
    if len(value) != len(before) or (isinstance(value, dict) and keys != list(before)):
        return True
    return any(value[key] is not before[key] for key in keys)


def pass_on_records(made: Made, before: dict[Any, dict[str, Any]]) -> None:
    """Pass on what a rule wrote into its copies of a CustomModule's buffers, lists and dicts."""
    for node, marked in before.items():
        held = module_state.entries(node.real)
        for name, mark in marked.items() if INTERMEDIATES in held else ():
            value, real = made[node][1][name], held.get(name)
            if real is value or node.stores[name] == PARAMETERS:
                continue
            if isinstance(value, Tensor) and isinstance(real, Tensor):
                if version(value) != mark and real.shape == value.shape:
                    real.detach().copy_(value.detach())
            elif isinstance(value, list) and isinstance(real, list):
                real += value[len(mark) :]
            elif isinstance(value, dict) and isinstance(real, dict):
                real.update({k: v for k, v in value.items() if mark.get(k, node) is not v})


def warn_of_lost_edits(author: str, named: dict[str, Skeleton], made: Made) -> None:
    """Warn if a container among `named` was edited: it is a copy, so nobody will see that."""
    for node, (value, given) in made.items():
        if type(node) is Container and was_edited(list(_children(value)), given):
            for name, skeleton in named.items():
                parts = dict(walk(skeleton, name))
                owners = [f"{path}." for path, p in parts.items() if type(p) is ModuleSkeleton]
                for path in [path for path, part in parts.items() if part is node]:
                    if not path.startswith(tuple(owners)):
                        text = f"{author} changed `{path}`"
                        _warn_of_copy(text) if _eager() else call_now(_warn_of_copy, text)


def _warn_of_copy(what_happened: str) -> None:
    warnings.warn(
        f"{what_happened}, of which it has only a copy, so the caller will not see the change. "
        "Return the value as aux, record it on a plain object, or edit a copy of your own.",
        RetapeWarning,
        stacklevel=3,
    )


def with_own_buffers(made: Made) -> None:
    """Give each stand-in copies of its buffers, so that calling it updates no statistics."""
    for module, _ in made.values():
        if isinstance(module, nn.Module):
            buffers = module_state.store(module, module_state.BUFFERS)
            buffers.update(
                {name: b.clone() for name, b in buffers.items() if isinstance(b, Tensor)}
            )


def with_own_logs(made: Made) -> None:
    """Give each stand-in copies of its lists and dicts, so that a second run adds to none."""
    for module, given in made.values():
        for name, value in given.items() if isinstance(module, nn.Module) else ():
            if isinstance(value, (list, dict)):
                given[name] = module.__dict__[name] = copy.copy(value)


def _children(container: Any) -> Any:
    parts = pytree.split(container)
    return parts[0] if parts else ()
