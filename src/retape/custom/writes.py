"""What a forward or a rule wrote to its copies of the arguments, and passing that on."""

from typing import Any

from torch import Tensor

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._torch import module_state
from retape._torch.custom_function import version
from retape._torch.module_state import ATTRIBUTES, BUFFERS, PARAMETERS, TABLES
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


def copied_buffers(made: Made) -> list[tuple[Tensor, Tensor, int]]:
    """Return each copy of a CustomModule's buffer, with the real one and the copy's version."""
    found = []
    for node, (_, given) in made.items():
        if type(node) is ModuleSkeleton and INTERMEDIATES in given:
            for name, store in node.stores.items():
                twin, real = given[name], module_state.store(node.real, store).get(name)
                if store not in (BUFFERS, ATTRIBUTES) or not isinstance(real, Tensor):
                    continue
                if isinstance(twin, Tensor) and twin is not real and twin.shape == real.shape:
                    found.append((twin, real, version(twin)))
    return found


def pass_on_statistics(buffers: list[tuple[Tensor, Tensor, int]]) -> None:
    """Pass on what a rule wrote into its `copied_buffers`."""
    for twin, real, stamp in buffers:
        if version(twin) != stamp:
            real.detach().copy_(twin.detach())


def was_edited(value: Any, before: Any) -> bool:
    """Return whether `value` has other contents than `before`, a copy of its lists and dicts."""
    if value is before:
        return False
    if isinstance(value, dict) and isinstance(before, dict):
        return list(value) != list(before) or was_edited([*value.values()], [*before.values()])
    if isinstance(value, list) and isinstance(before, list) and len(value) == len(before):
        return any(was_edited(a, b) for a, b in zip(value, before, strict=True))
    return True


def refuse_lost_edits(author: str, named: dict[str, Skeleton], made: Made) -> None:
    """Raise if a container among `named` was edited: it is a copy, so nobody would see that."""
    for node, (value, given) in made.items():
        parts = pytree.split(value) if type(node) is Container else None
        if parts is None or not was_edited(list(parts[0]), given):
            continue
        for name, skeleton in named.items():
            for path in [path for path, part in walk(skeleton, name) if part is node]:
                raise RetapeError(
                    f"{author} changed `{path}`, of which it has only a copy, so the caller would "
                    "not see the change, and a gradient could go to the wrong tensor. Edit a copy "
                    "of your own, return the value as aux, or record it on a plain object."
                )
