"""Calling a policy or a pair of hooks, and checking what comes back."""

from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._core.layout import Layout, flat
from retape._torch.interrupts import grad_mode
from retape._torch.storage import inner_tensors, version
from retape.saved.info import Hooks, SavedInfo, place
from retape.saved.policies.base import Policy, policy_name


def call_pack(policy: Policy, tensor: torch.Tensor, info: SavedInfo) -> Any:
    before = None if tensor.is_inference() else version(tensor)
    with grad_mode(False):
        payload = policy.pack(tensor, info)
    if before is not None and version(tensor) != before:
        raise RetapeError(
            f"The pack function of {policy_name(policy)} ran an in-place operator on "
            f"{place(info.module, info.producer, info.tag)}, whose memory other saves and your "
            "own code may share. Use the out-of-place form, and discard this step."
        )
    return payload


def call_unpack(policy: Policy, payload: object, layout: Layout) -> torch.Tensor:
    """Return the tensor that was packed, having checked that it could be."""
    with grad_mode(False):
        tensor = policy.unpack(payload)
    if not isinstance(tensor, torch.Tensor):
        found = type(tensor).__name__
    elif tensor.dtype != layout.dtype or tensor.shape != layout.size:
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
    else:
        return tensor
    raise RetapeError(
        f"{policy_name(policy)} unpacked {found}, but was given {layout.dtype} of shape "
        f"{tuple(layout.size)}. unpack must return a tensor like the one that pack received."
    )


def unpack_view(
    policy: Policy, payload: object, packed: Layout, saved: Layout | None, device: torch.device
) -> torch.Tensor:
    """Return a save that was packed by itself, with the strides that it was `saved` with."""
    tensor = call_unpack(policy, payload, packed)
    if saved is None or isinstance(policy, Hooks):
        return tensor
    if not packed.is_dense():
        return tensor.to(device).expand(saved.size)
    return saved._replace(offset=0).on(as_storage(tensor, packed, device))


def whole_storage(layout: Layout, nbytes: int) -> Layout:
    """Return a layout for all of a storage: `layout` if that covers it, and else a flat one."""
    if layout.covers(nbytes):
        return layout._replace(conj=False, neg=False)
    return flat(nbytes, torch.uint8 if nbytes % layout.dtype.itemsize else layout.dtype)


def as_storage(tensor: torch.Tensor, layout: Layout, device: torch.device) -> torch.UntypedStorage:
    """Return a storage of exactly the elements of `tensor`, arranged as the dense `layout`."""
    storage = tensor.untyped_storage()
    same = tensor.stride() == layout.stride and tensor.device == device
    bits = tensor.is_conj(), tensor.is_neg()
    if same and storage.nbytes() == layout.nbytes and bits == (layout.conj, layout.neg):
        return storage
    storage = torch.empty(layout.nbytes, dtype=torch.uint8, device=device).untyped_storage()
    layout._replace(offset=0).on(storage).copy_(tensor)
    return storage


def packed_bytes(policy: Policy, payload: object, device: torch.device) -> int:
    """Count the bytes of `payload` that are on the device that the tensor was on."""
    if hasattr(policy, "nbytes"):
        return int(policy.nbytes(payload))
    parts = (part for tensor in pytree.tensors(payload) for part in inner_tensors(tensor))
    storages = {part.untyped_storage() for part in parts if part.device == device}
    return sum(storage.nbytes() for storage in storages)
