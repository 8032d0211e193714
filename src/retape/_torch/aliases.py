"""Who shares a tensor's memory, and whether its bytes have changed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def current_hooks() -> Hooks | None:
    """Return the pack and unpack hooks that are in force."""
    hooks: Hooks | None = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def trainable_leaf(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the leaf that needs a gradient and that `tensor` is, or is a view of."""
    base = tensor._base
    if base is not None and base.requires_grad:
        tensor = base
    return tensor if tensor.is_leaf and tensor.requires_grad else None


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether `tensor` is a view of a storage: not sparse, nested or a wrapper subclass."""
    if tensor.layout != torch.strided or tensor.is_nested or not torch._C._has_storage(tensor):
        return False
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def memory_key(tensor: torch.Tensor) -> int | None:
    """Identify the storage of a plain tensor while it lives. Other tensors give None."""
    if not is_plain(tensor):
        return None
    storage = tensor.untyped_storage()
    # Sharded training shrinks a weight's storage to nothing between uses, and refills it itself.
    return int(storage._cdata) if storage.nbytes() else None


def may_be_saved(leaf: torch.Tensor) -> bool:
    """Tell whether anything but Python and its gradient accumulator holds `leaf` or its memory."""
    storage = leaf.untyped_storage()  # Itself one of the two expected owners.
    owners = leaf._use_count()  # type: ignore[attr-defined]
    return bool(owners > 2 or torch._C._storage_Use_Count(storage._cdata) > 2)


def count_holders(tensor: torch.Tensor) -> int:
    """Count what holds `tensor` besides Python: its views, and the nodes that saved it."""
    return int(tensor._use_count()) - 1  # type: ignore[attr-defined]


def set_version(tensor: torch.Tensor, version: int) -> None:
    """Set the count of writes to `tensor` that autograd has seen."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


@contextmanager
def untracked() -> Iterator[None]:
    """A context for copying weights or writing copies back, unseen by autograd and by modes."""
    # Copies outlive the block, so they must not be inference tensors.
    no_modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), no_modes:
        yield


def all_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the whole storage of `tensor` as a vector of bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def has_bytes(tensor: torch.Tensor, memory: torch.Tensor) -> bool:
    """Tell whether `memory` equals `all_bytes(tensor)`."""
    own = all_bytes(tensor)
    if own.shape != memory.shape or own.device != memory.device:
        return False
    return own.is_meta or torch.equal(_words(own), _words(memory))


def checksum(tensor: torch.Tensor) -> torch.Tensor | None:
    """Summarize the storage of a plain tensor, with no copy and no wait for its device."""
    if memory_key(tensor) is None or tensor.is_meta:
        return None
    with untracked():
        words = _words(all_bytes(tensor))
        return torch.stack([words.sum(), words[::7].sum()])  # The second shows a permutation.


def differs_from(tensor: torch.Tensor, earlier: torch.Tensor | None) -> bool:
    """Tell whether `tensor` is known to have changed since its checksum was `earlier`."""
    now = checksum(tensor)
    return now is not None and earlier is not None and now.tolist() != earlier.tolist()


def _words(memory: torch.Tensor) -> torch.Tensor:
    # torch's kernels take one element at a time, so wide elements are faster.
    return memory if len(memory) % 8 else memory.view(torch.int64)
