"""Pytrees that can hold modules, with their tensors taken out.

Autograd deals in flat lists of tensors. `flatten` moves the tensors of a value into such a list,
the *pool*, and returns the value's *skeleton*. `unflatten` builds the value again around any other
pool. A skeleton holds no tensor, so keeping one until backward keeps no memory and makes no cycle.

Containers come from torch's pytree registry. Its TreeSpec cannot serve as the skeleton, because it
describes neither a module nor a dataclass that nobody has registered.
"""

import copy
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from retape._core import pytree
from retape._torch import module_state
from retape._torch.module_state import ATTRIBUTES, MODULES, TABLES


class Options:
    """Stands for a module whose forward and rules read nothing of it but immutable attributes."""

    _retape_module: nn.Module  # a rule may still name its other attributes, as constants


_SCALARS = (type(None), bool, int, float, complex, str, bytes)
IMMUTABLE = frozenset((*_SCALARS, torch.dtype, torch.device, torch.Size, Options))

INTERMEDIATES = "_retape_intermediates"
"""On a CustomModule, the tuple of the names of the attributes that its forward has created."""

Copies: TypeAlias = dict[Any, tuple[Any, Any]]
"""By skeleton, each container or module that `unflatten` has built, and what it held at first."""


class Opaque:
    """The skeleton of an object that is not taken apart."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.before = value  # for a list or dict that a module holds, a copy from before the call


class Container:
    """The skeleton of a list, tuple, dict, dataclass or registered container."""

    def __init__(self, children: dict[Any, Any], context: Any, rebuild: Any, is_mapping: bool):
        self.children: dict[Any, Skeleton] = children
        self.context = context
        self.rebuild = rebuild
        self.is_mapping = is_mapping


class ModuleSkeleton:
    """Unflattening it gives a *replica*: a module of the same class with attributes of its own.

    Swapping tensors into the real module, as `functional_call` does, would show them to every
    other thread that is calling it.
    """

    def __init__(self, real: nn.Module) -> None:
        self.real = real
        self.state = module_state.state_of(real)  # its hooks and its immutable attributes
        self.children: dict[str, Skeleton] = {}
        self.stores: dict[str, str] = {}  # where each child belongs: see module_state.py


Skeleton: TypeAlias = int | tuple[Any] | Opaque | Container | ModuleSkeleton
"""A tensor's skeleton is its index in the pool, and a constant's is a 1-tuple of the constant."""


class Flattener:
    """Takes values apart into `pool`."""

    def __init__(self, pool: list[Tensor], owner: nn.Module | None = None) -> None:
        """`owner` is the module that is being called, whose forward pre-hooks have run."""
        self.pool = pool
        self.owner = owner
        self.objects: list[Opaque] = []
        self.classes: tuple[type, ...] = ()  # of the modules
        self.optional: list[int] = []  # parameters whose gradient may come through an attribute

    def flatten(self, value: Any) -> Skeleton:
        if type(value) in IMMUTABLE:
            return (value,)
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, nn.Module):
            return self.module(value, {})
        parts = pytree.split(value)
        if parts is None:
            return self.opaque(value)
        items, context, rebuild = parts
        keys = pytree.child_keys(value, len(items))
        children = {key: self.flatten(item) for key, item in zip(keys, items, strict=True)}
        return Container(children, context, rebuild, isinstance(value, Mapping))

    def tensor(self, tensor: Tensor) -> int:
        self.pool.append(tensor)
        return len(self.pool) - 1

    def opaque(self, value: Any) -> Skeleton:
        self.objects.append(Opaque(value))
        return self.objects[-1]

    def module(self, module: nn.Module, seen: dict[Any, Any]) -> ModuleSkeleton:
        """`seen` keeps tied tensors tied, and shared submodules shared."""
        seen[module] = skeleton = ModuleSkeleton(module)
        if type(module) not in self.classes:
            self.classes += (type(module),)
        state = skeleton.state
        held = {}
        for store in TABLES:
            for name, value in state.pop(store).items():
                held[name] = store, value
        for name in getattr(type(module), "_class_options", ()):
            if name not in state and name not in held:
                state[name] = getattr(type(module), name)
        for name in [name for name in state if name not in module_state.INTERNAL]:
            if type(state[name]) not in IMMUTABLE and name != INTERMEDIATES:
                held[name] = ATTRIBUTES, state.pop(name)
        for name, (store, value) in held.items():
            skeleton.stores[name] = store
            skeleton.children[name] = self.entry(skeleton, name, value, seen)
        return skeleton

    def entry(self, parent: ModuleSkeleton, name: str, value: Any, seen: dict[Any, Any]) -> Any:
        """Flatten one of the things that a module holds."""
        if value is None:
            return (None,)
        if parent.stores[name] == MODULES:
            return seen[value] if value in seen else self.module(value, seen)
        if not isinstance(value, Tensor):
            self.objects.append(Opaque(value))
            self.objects[-1].before = copy_containers(value)
            return self.objects[-1]
        if parent.stores[name] == ATTRIBUTES:
            for source in module_state.hook_sources(parent.real, name):
                if parent.real is not self.owner:  # the value is left over from its last call
                    return (value,)
                self.optional += [index for _, index in paths(parent.children[source], source)]
        if value not in seen:
            seen[value] = self.tensor(value)
        return seen[value]


def unflatten(skeleton: Skeleton, pool: Any, copies: Copies) -> Any:
    """Build a value around the tensors of `pool`, and add what was built to `copies`.

    An object comes back as itself, unless `copies` has a replacement for it.
    """
    if isinstance(skeleton, tuple):
        return skeleton[0]
    if isinstance(skeleton, int):
        return pool[skeleton]
    if skeleton in copies:
        return copies[skeleton][0]
    if isinstance(skeleton, Opaque):
        return skeleton.value
    if isinstance(skeleton, Container):
        items = [unflatten(child, pool, copies) for child in skeleton.children.values()]
        copies[skeleton] = skeleton.rebuild(items[:], skeleton.context), items
        return copies[skeleton][0]
    replica = module_state.build(type(skeleton.real), skeleton.state)
    entries = module_state.entries(replica)
    copies[skeleton] = replica, entries
    for name, child in skeleton.children.items():
        value = unflatten(child, pool, copies)
        if type(value) is types.MethodType and value.__self__ is skeleton.real:
            value = types.MethodType(value.__func__, replica)
        module_state.store(replica, skeleton.stores[name])[name] = entries[name] = value
    return replica


def walk(
    skeleton: Skeleton, path: str, above: tuple[Skeleton, ...] = ()
) -> Iterator[tuple[str, Skeleton]]:
    """Yield `skeleton` and all its parts, each with its dotted path."""
    yield path, skeleton
    if isinstance(skeleton, (Container, ModuleSkeleton)) and not any(skeleton is x for x in above):
        for key, child in skeleton.children.items():
            yield from walk(child, f"{path}.{key}", (*above, skeleton))


def paths(skeleton: Skeleton, path: str) -> list[tuple[str, int]]:
    """Return the dotted path and the index of each tensor."""
    return [(where, part) for where, part in walk(skeleton, path) if isinstance(part, int)]


def objects_in(named: Mapping[str, Skeleton]) -> dict[str, Opaque]:
    """Return the objects in some skeletons, by dotted path."""
    parts = [part for name, skeleton in named.items() for part in walk(skeleton, name)]
    return {path: part for path, part in parts if isinstance(part, Opaque)}


def copy_containers(value: Any, above: tuple[Any, ...] = ()) -> Any:
    """Copy the lists and dicts in `value`, which may refer to itself, and nothing else."""
    if not isinstance(value, (list, dict)) or any(value is outer for outer in above):
        return value
    # Dynamo cannot trace `copy.copy` of a plain list or dict.
    copied = value.copy() if type(value) in (list, dict) else copy.copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (list, dict)):
            copied[key] = copy_containers(item, (*above, value))
    return copied


def is_continuous(tensor: Tensor) -> bool:
    """Return whether `tensor` has a dtype that can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_number(value: Any) -> bool:
    """Return whether `value` is a float or a floating-point NumPy array."""
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    return isinstance(value, (float, complex)) or kind in ("f", "c")


def describe(value: Any) -> str:
    """Say what `value` is, for an error message."""
    if isinstance(value, (list, tuple)):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
