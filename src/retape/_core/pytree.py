"""Nested containers of tensors: everything that torch registers, and any dataclass."""

import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from retape._torch.pytree import Rebuild, split_registered
from retape._torch.tracing import instance_dict


class Spec(NamedTuple):
    """The structure of a container without its leaves. A leaf's structure is None."""

    rebuild: Rebuild
    context: Any
    children: tuple["Spec | None", ...]


def flatten(tree: Any) -> tuple[list[Any], Spec | None]:
    """Return the leaves of `tree`, depth first, and what `unflatten` needs to restore it."""
    leaves: list[Any] = []
    return leaves, _flatten_into(tree, leaves)


def unflatten(leaves: Iterable[Any], spec: Spec | None) -> Any:
    """Invert `flatten`."""
    return _unflatten_from(iter(leaves), spec)


def tensors(tree: Any) -> list[torch.Tensor]:
    """Return the leaves of `tree` that are tensors."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def map_tensors(fn: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Return a copy of `tree` with `fn` applied to each tensor."""
    leaves, spec = flatten(tree)
    return unflatten([fn(x) if isinstance(x, torch.Tensor) else x for x in leaves], spec)


def split(node: Any) -> tuple[list[Any], Any, Rebuild] | None:
    """Return a container's children, its context and `rebuild(children, context)`, or None."""
    parts = split_registered(node)
    if parts is None and _is_record(node):
        names = _attributes(node)
        return [getattr(node, name) for name in names], (type(node), names), _build_dataclass
    return parts


def child_keys(node: Any, count: int) -> list[Any]:
    """Return the keys or field names of the `count` children of `node`, or else their positions."""
    keys: list[Any] = []
    if isinstance(node, Mapping):
        keys = list(node.keys())
    elif isinstance(node, tuple):
        keys = list(getattr(node, "_fields", ()))
    elif _is_record(node):
        keys = list(_attributes(node))
    return keys if len(keys) == count else list(range(count))


def _flatten_into(node: Any, leaves: list[Any]) -> Spec | None:
    parts = None if isinstance(node, torch.Tensor) else split(node)
    if parts is None:
        leaves.append(node)
        return None
    children, context, rebuild = parts
    return Spec(rebuild, context, tuple([_flatten_into(child, leaves) for child in children]))


def _unflatten_from(leaves: Iterator[Any], spec: Spec | None) -> Any:
    if spec is None:
        return next(leaves)
    return spec.rebuild([_unflatten_from(leaves, child) for child in spec.children], spec.context)


def _is_record(node: Any) -> bool:
    # A module may be declared as a dataclass, but its fields are not its whole state.
    if isinstance(node, (torch.nn.Module, types.FunctionType)):  # old compilers cannot ask these
        return False
    return hasattr(type(node), "__dataclass_fields__")


def _attributes(record: Any) -> tuple[str, ...]:
    """Return the fields that are set, then whatever else `__post_init__` has added."""
    names = [field.name for field in dataclasses.fields(record) if hasattr(record, field.name)]
    added = instance_dict(record) if hasattr(record, "__dict__") else {}
    return (*names, *[name for name in added if name not in names])


def _build_dataclass(children: Iterable[Any], context: Any) -> Any:
    # Not through __init__: __post_init__ has already run on these values.
    cls, names = context
    instance = object.__new__(cls)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(instance, name, child)
    return instance
