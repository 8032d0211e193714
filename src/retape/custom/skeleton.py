"""Values with their tensors taken out.

Autograd deals in flat lists of tensors. `take` moves the tensors of a value into such a list, the
pool, and returns the value's skeleton; `fill` builds the value again around any other pool. A
skeleton holds no tensor, so keeping one until backward keeps no memory and makes no cycle.

The two commonest skeletons are built-in types, for speed: a tensor's is its index in the pool,
and a constant's is a 1-tuple.
"""

import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import nn

from retape._core import pytree
from retape._torch import module_state
from retape._torch.module_state import ATTRIBUTES, MODULES

ATOMS = frozenset(
    (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
)


class Node:
    """The skeleton of a value with parts."""

    children: "dict[Any, Skeleton]"

    def fill(self, pool: Any, stand_ins: "dict[Any, StandIn]") -> Any:
        raise NotImplementedError


Skeleton: TypeAlias = int | tuple[Any] | Node


class Container(Node):
    def __init__(
        self, children: dict[Any, Skeleton], context: Any, rebuild: Any, is_mapping: bool
    ) -> None:
        self.is_mapping = is_mapping
        self.children = children
        self.context = context
        self.rebuild = rebuild

    def fill(self, pool: Any, stand_ins: "dict[Any, StandIn]") -> Any:
        parts = [fill(child, pool, stand_ins) for child in self.children.values()]
        return self.rebuild(parts, self.context)


class ModuleSkeleton(Node):
    """Filling it gives a stand-in: a module of the same class that shares no store with `real`.

    Swapping tensors into the real module, as `functional_call` does, would show them to every
    other thread that is calling it.
    """

    def __init__(self, real: nn.Module) -> None:
        self.real = real
        self.children = {}
        self.kinds: dict[str, int] = {}
        self.ambiguous: list[str] = []

    def fill(self, pool: Any, stand_ins: "dict[Any, StandIn]") -> Any:
        if self not in stand_ins:
            module = module_state.empty_like(self.real)
            stand_ins[self] = stand_in = StandIn(self.real, module)
            for name, child in self.children.items():
                value = fill(child, pool, stand_ins)
                if isinstance(value, types.MethodType) and value.__self__ is self.real:
                    value = types.MethodType(value.__func__, module)
                stand_in.give(self.kinds[name], name, value)
        return stand_ins[self].module


class StandIn:
    """A module's stand-in, and what it held at first."""

    def __init__(self, real: nn.Module, module: nn.Module) -> None:
        self.real = real
        self.module = module
        self.given: list[dict[str, Any]] = [{}, {}, {}, {}]
        self.contents: dict[str, Any] = {}  # shallow copies of its lists and dicts

    def give(self, kind: int, name: str, value: Any) -> None:
        """Set an attribute of the stand-in alone."""
        module_state.store(self.module, kind)[name] = self.given[kind][name] = value
        if isinstance(value, list):
            self.contents[name] = list(value)
        elif isinstance(value, dict):
            self.contents[name] = dict(value.items())

    def assigned(self, kind: int, name: str, value: Any) -> bool:
        """Return whether an attribute got its `value` from the code that used the stand-in."""
        return name not in self.given[kind] or self.given[kind][name] is not value

    def edited(self, name: str, value: Any) -> bool:
        """Return whether `value` is the list or dict that it was given, with other contents."""
        if name not in self.contents or self.assigned(ATTRIBUTES, name, value):
            return False
        before = self.contents[name]
        if len(value) != len(before):
            return True
        keys = value if isinstance(value, dict) else range(len(value))
        if isinstance(value, dict) and any(key not in before for key in keys):
            return True
        return any(value[key] is not before[key] for key in keys)

    def write_back(self) -> None:
        """Repeat on the real module the assignments and deletions made on the stand-in."""
        for kind, current in enumerate(module_state.stores(self.module)):
            for name in self.given[kind]:
                if name not in current:
                    module_state.store(self.real, kind).pop(name, None)
            for name, value in current.items():
                if self.assigned(kind, name, value):
                    if kind != module_state.PARAMETERS and isinstance(value, torch.Tensor):
                        value = value.detach()
                    module_state.store(self.real, kind)[name] = value


class Taker:
    """Takes values apart into `pool`."""

    def __init__(self, pool: list[torch.Tensor]) -> None:
        self.pool = pool
        self.state: set[int] = set()  # the tensors of modules, other than their parameters
        self.has_modules = False

    def take(self, value: Any) -> Skeleton:
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if type(value) in ATOMS:
            return (value,)
        if isinstance(value, nn.Module):
            return self.module(value, {})
        parts = pytree.split(value)
        if parts is None:
            return self.opaque(value)
        children, context, rebuild = parts
        keys = pytree.child_keys(value, len(children))
        taken = {key: self.take(child) for key, child in zip(keys, children, strict=True)}
        return Container(taken, context, rebuild, isinstance(value, Mapping))

    def tensor(self, tensor: torch.Tensor) -> int:
        self.pool.append(tensor)
        return len(self.pool) - 1

    def opaque(self, value: Any) -> Skeleton:
        return (value,)

    def module(self, module: nn.Module, seen: dict[Any, Skeleton]) -> Skeleton:
        """`seen` keeps tied tensors tied, and shared submodules shared."""
        if module in seen:
            return seen[module]
        self.has_modules = True
        seen[module] = skeleton = ModuleSkeleton(module)
        for kind, attributes in enumerate(module_state.stores(module)):
            for name, value in attributes.items():
                skeleton.kinds[name] = kind
                if kind == MODULES and value is not None:
                    skeleton.children[name] = self.module(value, seen)
                elif isinstance(value, torch.Tensor):
                    if value not in seen:
                        seen[value] = self.module_tensor(value, kind)
                    skeleton.children[name] = seen[value]
                elif kind == ATTRIBUTES:
                    skeleton.children[name] = self.attribute(module, name, value)
                else:
                    skeleton.children[name] = (value,)
        return skeleton

    def module_tensor(self, tensor: torch.Tensor, kind: int) -> int:
        index = self.tensor(tensor)
        if kind != module_state.PARAMETERS:
            self.state.add(index)
        return index

    def attribute(self, module: nn.Module, name: str, value: Any) -> Skeleton:
        return (value,)


def fill(skeleton: Skeleton, pool: Any, stand_ins: dict[Any, StandIn]) -> Any:
    """Build a value around `pool[index]`. Stand-ins for its modules are noted in `stand_ins`."""
    if isinstance(skeleton, int):
        return pool[skeleton]
    if isinstance(skeleton, tuple):
        return skeleton[0]
    return skeleton.fill(pool, stand_ins)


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
