"""Finds the tensors of a recurrent state: nested containers, and the caches of transformers.

A model updates its cache in place, so a cache is also put together again in place, and a caller
that holds it sees the new tensors. Its attributes are searched rather than named, because each
kind of layer and each release of transformers has its own.
"""

import enum
import numbers
import sys
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import UsageError
from retape._core.pytree import Spec

_HOLDS_NO_TENSOR = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)


def flatten_state(tree: Any, what: str, by_row: bool = False) -> tuple[list[Any], Spec | None]:
    """Flatten `tree`, refusing objects in which a tensor could hide and keep its history.

    With `by_row`, the caller will restart single rows, so a cache is a leaf, if it can do that.
    """
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, what, by_row)


def caches_in(spec: Spec | None) -> list[Any]:
    """Return the caches in the state that `spec` describes."""
    if spec is None:
        return []
    if spec.rebuild is _refill:
        return [spec.context]
    return [cache for child in spec.children for cache in caches_in(child)]


def tensors_of(cache: Any) -> list[torch.Tensor]:
    """Return the tensors that `cache` holds now."""
    found: list[torch.Tensor] = []
    _replace(cache, found, {}, set())
    return found


def map_tensors(fn: Callable[[torch.Tensor], torch.Tensor], cache: Any) -> None:
    """Replace each tensor that `cache` holds by `fn` of it."""
    _refill([fn(tensor) for tensor in tensors_of(cache)], cache)


def recurrent_states(cache: Any) -> list[torch.Tensor]:
    """Return the states of the state-space or linear-attention layers of `cache`."""
    layers = getattr(cache, "layers", ())
    return tensors_of([getattr(layer, "recurrent_states", None) for layer in layers])


def _flatten(node: Any, leaves: list[Any], what: str, by_row: bool) -> Spec | None:
    if isinstance(node, torch.Tensor):
        leaves.append(node)
        return None
    if _is_cache(node):
        if by_row and not hasattr(node, "reset_rows"):
            raise UsageError(
                f"{what} includes a {type(node).__name__}, whose rows cannot restart one by one. "
                "Use a BoundedCache in a Window, or cache.reset() between texts."
            )
        if by_row:
            leaves.append(node)
            return None
        tensors = tensors_of(node)
        leaves += tensors
        return Spec(_refill, node, (None,) * len(tensors))
    if (parts := pytree.split(node)) is not None:
        children, context, rebuild = parts
        return Spec(rebuild, context, tuple([_flatten(c, leaves, what, by_row) for c in children]))
    if not isinstance(node, _HOLDS_NO_TENSOR):
        raise UsageError(
            f"{what} includes an object of type {type(node).__name__}, and retape cannot see "
            "the tensors inside it. Pass tensors, or tuples, lists, dicts or dataclasses of them."
        )
    leaves.append(node)
    return None


def _is_cache(node: Any) -> bool:
    # Whoever has a cache has imported its module.
    return isinstance(node, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def _refill(tensors: Iterable[Any], cache: Any) -> Any:
    held = tensors_of(cache)
    _replace(cache, [], dict(zip(map(id, held), tensors, strict=True)), set())
    return cache


def _replace(node: Any, found: list[torch.Tensor], new: dict[int, Any], seen: set[int]) -> Any:
    """List the tensors under `node` in `found`. Return it with those in `new`, by id, replaced."""
    if isinstance(node, torch.Tensor):
        if isinstance(node, torch.nn.Parameter):  # A learned prefix, say: a weight, and no state.
            return node
        found.append(node)
        return new.get(id(node), node)
    if isinstance(node, tuple):
        items = [_replace(item, found, new, seen) for item in node]
        if all(item is old for item, old in zip(items, node, strict=True)):
            return node
        return getattr(node, "_make", type(node))(items)
    is_code = callable(node) and not _is_cache(node)
    if is_code or isinstance(node, _HOLDS_NO_TENSOR) or id(node) in seen:
        return node
    seen.add(id(node))
    holder: Any = node if isinstance(node, list | MutableMapping) else getattr(node, "__dict__", {})
    for key in range(len(holder)) if isinstance(holder, list) else list(holder):
        if (item := _replace(holder[key], found, new, seen)) is not holder[key]:
            holder[key] = item
    return node
