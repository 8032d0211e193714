"""Values with their tensors taken out.

Autograd deals in flat lists of tensors. `take` moves the tensors of a value into such a list, the
pool, and returns the value's skeleton; `fill` builds the value again around any other pool. A
skeleton holds no tensor, so keeping one until backward keeps no memory and makes no cycle.

The two commonest skeletons are built-in types, for speed: a tensor's is its index in the pool,
and an atom's is a 1-tuple.
"""

import copy
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from retape._core import pytree
from retape._torch import module_state
from retape._torch.module_state import ATTRIBUTES, BUFFERS, MACHINERY, MODULES, PARAMETERS, TABLES


class Options:
    """Stands for a module whose forward and rules read nothing of it but these atoms."""

    _retape_module: nn.Module  # a rule may still name its other attributes, as constants


_SCALARS = (type(None), bool, int, float, complex, str, bytes)
ATOMS = frozenset((*_SCALARS, torch.dtype, torch.device, torch.Size, Options))
"""The types of values that cannot change, and hold no tensor."""

# On a CustomModule, the names of the attributes that its forward has created.
INTERMEDIATES = "_retape_intermediates"

Made: TypeAlias = dict[Any, tuple[Any, Any]]
"""For each container or module that `fill` has built: the copy, and what it held at first."""


class Node:
    """The skeleton of a value with parts."""

    children: "dict[Any, Skeleton]"

    def fill(self, pool: Any, made: Made) -> Any:
        raise NotImplementedError


class Opaque:
    """The skeleton of an object that is not taken apart. It is filled with that very object."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.before = value  # for a list or dict that a module holds, a copy from before the call

    def fill(self, pool: Any, made: Made) -> Any:
        return made[self][0] if self in made else self.value


Skeleton: TypeAlias = int | tuple[Any] | Opaque | Node


class Container(Node):
    def __init__(self, children: dict[Any, Skeleton], context: Any, rebuild: Any, keyed: bool):
        self.children, self.context, self.rebuild, self.keyed = children, context, rebuild, keyed

    def fill(self, pool: Any, made: Made) -> Any:
        parts = [fill(child, pool, made) for child in self.children.values()]
        made[self] = self.rebuild(parts[:], self.context), parts
        return made[self][0]


class ModuleSkeleton(Node):
    """Filling it gives a stand-in: a module of the same class that shares no store with `real`.

    Swapping tensors into the real module, as `functional_call` does, would show them to every
    other thread that is calling it.
    """

    def __init__(self, real: nn.Module) -> None:
        self.real = real
        self.state = module_state.state_of(real)  # its hooks, and its options
        self.options: dict[str, Any] = {}  # the attributes that are atoms
        self.children = {}  # all the rest
        self.stores: dict[str, str] = {}  # where each child belongs
        self.machinery = 0  # the number of items in `state` that are neither

    def fill(self, pool: Any, made: Made) -> Any:
        if self in made:
            return made[self][0]
        module, given = module_state.build(type(self.real), self.state), self.options
        if self.children:
            given = given.copy()
        made[self] = module, given
        for name, child in self.children.items():
            value = pool[child] if type(child) is int else fill(child, pool, made)
            if type(value) is types.MethodType and value.__self__ is self.real:
                value = types.MethodType(value.__func__, module)
            module_state.store(module, self.stores[name])[name] = given[name] = value
        return module


class Taker:
    """Takes values apart into `pool`."""

    owner: nn.Module | None = None  # the module that is being called, whose hooks have run

    def __init__(self, pool: list[Tensor]) -> None:
        self.pool = pool
        self.objects: list[Opaque] = []
        self.kinds: list[type] = []  # the classes of the modules
        self.optional: list[int] = []  # parameters whose gradient may come through an attribute

    def take(self, value: Any) -> Skeleton:
        if isinstance(value, nn.Module):
            return self.module(value, {})
        if isinstance(value, Tensor):
            return self.tensor(value)
        if type(value) in ATOMS:
            return (value,)
        parts = pytree.split(value)
        if parts is None:
            return self.opaque(value)
        children, context, rebuild = parts
        keys = pytree.child_keys(value, len(children))
        taken = {key: self.take(child) for key, child in zip(keys, children, strict=True)}
        return Container(taken, context, rebuild, isinstance(value, Mapping))

    def tensor(self, tensor: Tensor) -> int:
        self.pool.append(tensor)
        return len(self.pool) - 1

    def opaque(self, value: Any) -> Skeleton:
        self.objects.append(Opaque(value))
        return self.objects[-1]

    def module(self, module: nn.Module, seen: dict[Any, Any]) -> Skeleton:
        """`seen` keeps tied tensors tied, and shared submodules shared."""
        seen[module] = skeleton = ModuleSkeleton(module)
        if type(module) not in self.kinds:
            self.kinds.append(type(module))
        state, options = skeleton.state, skeleton.options
        for name in getattr(type(module), "_class_options", ()):
            if name not in state and not any(name in state[store] for store in TABLES):
                state[name] = getattr(type(module), name)
        held = [(store, name, value) for store in TABLES for name, value in state[store].items()]
        machinery = 0
        for name in state:
            if name in MACHINERY:
                machinery += 1
            elif type(state[name]) in ATOMS or name == INTERMEDIATES:
                options[name] = state[name]
            else:
                held.append((ATTRIBUTES, name, state[name]))
        skeleton.machinery = machinery
        for store, name, value in held:
            skeleton.stores[name] = store
            skeleton.children[name] = self.entry(skeleton, name, value, seen)
            if store == ATTRIBUTES:
                state[name] = None
        state[PARAMETERS] = state[BUFFERS] = state[MODULES] = None  # they hold tensors
        return skeleton

    def entry(self, parent: ModuleSkeleton, name: str, value: Any, seen: dict[Any, Any]) -> Any:
        """Take one of the things that a module holds."""
        store = parent.stores[name]
        if value is None:
            return (None,)
        if store == MODULES:
            return seen[value] if value in seen else self.module(value, seen)
        if not isinstance(value, Tensor):
            self.objects.append(Opaque(value))
            self.objects[-1].before = copy_containers(value)
            return self.objects[-1]
        sources = module_state.hook_sources(parent.state, name) if store == ATTRIBUTES else []
        if sources and parent.real is not self.owner:  # left over from the module's last call
            return (value,)
        for source in sources:
            self.optional += [index for _, index in paths(parent.children[source], source)]
        if value not in seen:
            seen[value] = self.tensor(value)
        return seen[value]


def copy_containers(value: Any, above: tuple[Any, ...] = ()) -> Any:
    """Copy the lists and dicts in `value`, and nothing else."""
    if not isinstance(value, (list, dict)) or any(value is outer for outer in above):
        return value
    # Dynamo cannot trace `copy.copy` of these two.
    twin = value.copy() if type(value) in (list, dict) else copy.copy(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (list, dict)):
            twin[key] = copy_containers(item, (*above, value))
    return twin


def fill(skeleton: Skeleton, pool: Any, made: Made) -> Any:
    """Build a value around `pool[index]`, and note in `made` the copies that it consists of."""
    if isinstance(skeleton, int):
        return pool[skeleton]
    if isinstance(skeleton, tuple):
        return skeleton[0]
    return skeleton.fill(pool, made)


def walk(
    skeleton: Skeleton, path: str, above: tuple[Node, ...] = ()
) -> Iterator[tuple[str, Skeleton]]:
    """Yield `skeleton` and all its parts, each with its dotted path."""
    yield path, skeleton
    if isinstance(skeleton, Node) and not any(skeleton is node for node in above):
        for key, child in skeleton.children.items():
            yield from walk(child, f"{path}.{key}", (*above, skeleton))


def paths(skeleton: Skeleton, path: str) -> list[tuple[str, int]]:
    """Return the dotted path and the index of each tensor."""
    return [(where, part) for where, part in walk(skeleton, path) if isinstance(part, int)]


def objects_in(named: Mapping[str, Skeleton]) -> dict[str, Opaque]:
    """Return the objects in some skeletons, by dotted path."""
    parts = [part for name, skeleton in named.items() for part in walk(skeleton, name)]
    return {path: part for path, part in parts if isinstance(part, Opaque)}


def is_continuous(tensor: Tensor) -> bool:
    """Return whether `tensor` has a dtype that can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def describe(value: Any) -> str:
    """Say what `value` is, for an error message."""
    if isinstance(value, (list, tuple)):
        return f"a {type(value).__name__} of length {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
