"""Finds the saved tensors that share a weight's memory, and moves them onto a copy of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def current_hooks() -> Hooks | None:
    """Return the pack and unpack hooks that are in force."""
    hooks: Hooks | None = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def version(tensor: torch.Tensor) -> int:
    """Return the count of writes that autograd has seen."""
    return tensor._version


def trainable_leaf(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the leaf that needs a gradient and that `tensor` is, or is a view of."""
    base = tensor._base
    if base is not None and base.requires_grad:
        tensor = base
    return tensor if tensor.is_leaf and tensor.requires_grad else None


def memory_key(tensor: torch.Tensor) -> int | None:
    """Identify the storage of a plain tensor while it lives. Other tensors give None."""
    if type(tensor) not in _PLAIN or tensor.layout != torch.strided or tensor.is_nested:
        return None
    return int(tensor.untyped_storage()._cdata)


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide the ops of this block, which must be on plain tensors, from dispatch modes."""
    with torch._C._DisableTorchDispatch():  # type: ignore[attr-defined]
        yield


def all_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the whole storage of `tensor` as a vector of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def layout(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return all that tells apart two views of one storage."""
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return *geometry, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def same_view(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """Return the view of `memory` that `tensor` is of its own storage."""
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    view.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        view = view.conj()
    return torch._neg_view(view) if tensor.is_neg() else view
