"""Recurrent state: nested containers whose leaves are tensors, constants and transformers caches.

A model updates its cache in place, so the tensors of a cache are also replaced in place. Its
attributes are searched, because each kind of layer and each release of transformers has its own.
"""

import enum
import numbers
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import UsageError
from retape._core.pytree import Spec

Tensor = torch.Tensor
_CONSTANTS = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype, torch.device)


def is_cache(node: Any) -> bool:
    # Whoever has a cache has imported its module.
    return isinstance(node, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def flatten_state(tree: Any, what: str) -> tuple[list[Any], Spec | None]:
    """Flatten `tree`, and refuse objects in which a tensor could hide and keep its history."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, what)


def _flatten(node: Any, leaves: list[Any], what: str) -> Spec | None:
    # A cache stays a leaf even after an export has registered it as a container.
    if not (isinstance(node, (Tensor, *_CONSTANTS)) or is_cache(node)):
        parts = pytree.split(node)
        if parts is None:
            raise UsageError(
                f"{what} includes an object of type {type(node).__name__}, and retape cannot see "
                "the tensors inside it. Pass tensors, or tuples, lists, dicts or dataclasses of "
                "them."
            )
        children, context, rebuild = parts
        return Spec(rebuild, context, tuple([_flatten(child, leaves, what) for child in children]))
    leaves.append(node)
    return None


def tensors_in(leaves: list[Any]) -> list[Tensor]:
    """Return the tensors among `leaves`, and then those of the caches among them."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    return tensors + cache_tensors([leaf for leaf in leaves if is_cache(leaf)])


def cache_tensors(cache: Any) -> list[Tensor]:
    """Return the distinct tensors that `cache`, or a list of its parts, holds now."""
    found: list[Tensor] = []
    map_cache(found.append, cache)
    return found


def recurrent_states(cache: Any) -> list[Tensor]:
    """Return the states of the state-space or linear-attention layers of `cache`."""
    layers = getattr(cache, "layers", ())
    return cache_tensors([getattr(layer, "recurrent_states", None) for layer in layers])


def map_cache(fn: Callable[[Tensor], Tensor | None], cache: Any) -> None:
    """Replace each distinct tensor of `cache` by `fn` of it, unless that is None."""
    _map(fn, cache, {})


def _map(fn: Callable[[Tensor], Tensor | None], node: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    # A parameter, such as a learned prefix, is a weight and not state.
    is_code = callable(node) and not is_cache(node)
    if is_code or isinstance(node, (torch.nn.Parameter, *_CONSTANTS)):
        return node
    if id(node) in seen:
        return seen[id(node)][1]
    seen[id(node)] = node, node  # Holding the node keeps its id from being reused.
    if isinstance(node, Tensor):
        result = fn(node)
        if result is not None:
            seen[id(node)] = node, result
    elif isinstance(node, tuple):
        items = [_map(fn, item, seen) for item in node]
        if any(item is not old for item, old in zip(items, node, strict=True)):
            seen[id(node)] = node, getattr(node, "_make", type(node))(items)
    else:
        is_container = isinstance(node, list | MutableMapping)
        table = node if is_container else getattr(node, "__dict__", {})
        for key in range(len(table)) if isinstance(table, list) else list(table):
            item = _map(fn, table[key], seen)
            if item is not table[key]:
                table[key] = item
    return seen[id(node)][1]


def row_mask(rows: Any) -> Tensor:
    """Return `rows` as a vector of bools."""
    try:
        mask = torch.as_tensor(rows)
    except (RuntimeError, TypeError, ValueError):
        found = type(rows).__name__
    else:
        if mask.dtype == torch.bool and mask.ndim == 1:
            return mask
        found = f"{mask.dtype} of shape {tuple(mask.shape)}"
    raise UsageError(f"`rows` must hold one bool for each row of the batch; got {found}.")


def reset_rows(tensor: Any, rows: Tensor, start: Any, dim: int) -> Any:
    """Return `tensor` with its `rows` taken from `start`. Any other leaf is returned as it is."""
    if not isinstance(tensor, Tensor):
        return tensor
    if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != len(rows):
        raise UsageError(
            f"The state holds a tensor of shape {tuple(tensor.shape)}, whose dimension {dim} is "
            f"not the {len(rows)} rows of the batch. Every tensor of the state needs one entry "
            "for each row."
        )
    shape = [1] * tensor.ndim
    shape[dim] = len(rows)
    # A copy, because backward needs the mask long after the caller has reused it.
    mask = rows.to(tensor.device, copy=True).view(shape)
    try:
        start = torch.as_tensor(start, dtype=tensor.dtype, device=tensor.device).expand_as(tensor)
    except (RuntimeError, TypeError, ValueError) as error:
        found = f"shape {tuple(start.shape)}" if isinstance(start, Tensor) else repr(start)
        raise UsageError(
            f"An initial value ({found}) does not fit the state's tensor of shape "
            f"{tuple(tensor.shape)}. Pass a number, or a tensor that broadcasts to that shape."
        ) from error
    # Selecting, unlike multiplying by the mask, lets no NaN or infinity into the next sequence.
    return torch.where(mask, start, tensor)
