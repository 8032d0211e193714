"""Taking a value out of memory, and calling policies."""

import bisect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._core.layout import Layout, flat
from retape._torch.modes import neutral_dispatch
from retape._torch.storage import inner_tensors, version
from retape.saved import segments
from retape.saved.checksum import checksum
from retape.saved.info import SavedInfo, place
from retape.saved.ledger import Charge, Ledger
from retape.saved.policies.base import Policy, policy_name
from retape.saved.policies.bits import BITS
from retape.saved.values import Packed, Storage, Value


@contextmanager
def working(ledger: Ledger) -> Iterator[None]:
    """Run the tape's own tensor code: unrecorded, and free of the caller's autocast or vmap."""
    with ledger.lock:
        if ledger.busy:
            yield
            return
        try:
            ledger.busy = True
            with neutral_dispatch():
                yield
        finally:
            ledger.busy = False


def drop(value: Value) -> None:
    """Let go of the data of `value`, which has a recipe or a packed form."""
    storage = value.storage
    if storage is None:
        return
    if value.packed is None:
        assert value.recipe is not None
        saved = value.saved() is not None
        if value.checksum is None and (saved or value.recipe.inverse):
            value.checksum = checksum(storage)
        if not value.recipe.inverse and (saved or value.is_relied_on()):
            segments.schedule(value)
    value.release()


def store(ledger: Ledger, value: Value, policy: Policy, info: SavedInfo | None = None) -> bool:
    """Replace the whole storage by what a lossless policy makes of it, unless that declines."""
    storage = value.storage
    if storage is None:
        return False
    layout = value.layout._replace(conj=False, neg=False)
    if not layout.covers(value.nbytes):
        uneven = value.nbytes % layout.dtype.itemsize
        layout = flat(value.nbytes, torch.uint8 if uneven else layout.dtype)
    if info is None:
        shape, dtype = tuple(layout.size), layout.dtype
        info = SavedInfo(
            producer=value.producer,
            shape=shape,
            dtype=dtype,
            device=value.device,
            nbytes=value.nbytes,
        )
    packed = pack(ledger, policy, storage, layout, info)
    if packed is None:
        return False
    if value.checksum is None:
        value.checksum = checksum(storage)
    value.packed = packed
    value.release()
    if policy is BITS:
        ledger.masks.add(value)
    saves = value.saved()
    if saves is not None and hasattr(policy, "prefetch"):
        bisect.insort(ledger.stored, (saves.position, id(value), weakref.ref(value)), key=_order)
    return True


def drop_masks(ledger: Ledger) -> None:
    """Recompute or spill the masks that are held as bits. They are small, so this comes last."""
    while ledger.masks:
        value = ledger.masks.pop()
        packed, spill = value.packed, ledger.spill
        if packed is None:
            continue
        if value.recipe is not None:
            value.packed = None
            if value.storage is None:
                segments.schedule(value)
        elif spill is not None and spill._accepts(value.device):
            if value.storage is None:
                value.storage = as_storage(call_unpack(packed), packed.layout, value.device)
            store(ledger, value, spill)


def pack(
    ledger: Ledger, policy: Policy, storage: Storage, layout: Layout, info: SavedInfo
) -> Packed | None:
    payload = call_pack(policy, layout.on(storage), info)
    if payload is NotImplemented:
        return None
    if hasattr(policy, "wait"):
        ledger.note_mover(policy)
        policy.wait(ledger.window)
    return Packed(policy, payload, layout, Charge(ledger.held, _size(policy, payload, info)))


def call_pack(policy: Policy, tensor: torch.Tensor, info: SavedInfo) -> Any:
    before = None if tensor.is_inference() else version(tensor)
    with torch.no_grad():
        payload = policy.pack(tensor, info)
    if before is not None and version(tensor) != before:
        raise RetapeError(
            f"The pack function of {policy_name(policy)} ran an in-place operator on "
            f"{place(info.module, info.producer, info.tag)}, whose memory other saves and your "
            "own code may share. Use the out-of-place form, and discard this step."
        )
    return payload


def call_unpack(packed: Packed) -> torch.Tensor:
    """Return the tensor that was packed, having checked that it could be."""
    packed.prefetched = None
    with torch.no_grad():
        tensor = packed.policy.unpack(packed.payload)
    dtype, size = packed.layout[:2]
    if not isinstance(tensor, torch.Tensor):
        found = type(tensor).__name__
    elif tensor.dtype != dtype or tensor.shape != size:
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
    else:
        return tensor
    raise RetapeError(
        f"{policy_name(packed.policy)} unpacked {found}, but was given {dtype} of shape "
        f"{tuple(size)}. unpack must return a tensor like the one that pack received."
    )


def as_storage(tensor: torch.Tensor, layout: Layout, device: torch.device) -> Storage:
    """Return a storage of exactly the elements of `tensor`, arranged as the dense `layout`."""
    storage = tensor.untyped_storage()
    same = tensor.stride() == layout.stride and tensor.device == device
    bits = tensor.is_conj(), tensor.is_neg()
    if same and storage.nbytes() == layout.nbytes and bits == (layout.conj, layout.neg):
        return storage
    storage = torch.empty(layout.nbytes, dtype=torch.uint8, device=device).untyped_storage()
    layout._replace(offset=0).on(storage).copy_(tensor)
    return storage


def copy_of(storage: Storage) -> Storage:
    return flat(storage.nbytes()).on(storage).clone().untyped_storage()


def prefetch(ledger: Ledger, position: int) -> None:
    """Start to bring back the values that backward will ask for after `position`."""
    end = bisect.bisect_right(ledger.stored, position, key=_order)
    for _, _, reference in reversed(ledger.stored[max(0, end - 16) : end]):
        value = reference()
        packed = None if value is None or value.storage is not None else value.packed
        if value is None or packed is None or packed.prefetched is not None:
            continue
        saves = value.saved()
        if saves is None or saves.is_spent(ledger.backward):
            continue
        if ledger.prefetched.total + value.nbytes > ledger.window:
            return
        packed.prefetched = Charge(ledger.prefetched, value.nbytes)
        packed.policy.prefetch(packed.payload)  # type: ignore[attr-defined]


def _order(entry: tuple[int, int, object]) -> int:
    return entry[0]


def _size(policy: Policy, payload: Any, info: SavedInfo) -> int:
    """Count the bytes of `payload` that are on the device that the tensor was on."""
    if hasattr(policy, "nbytes"):
        return int(policy.nbytes(payload))
    parts = (part for tensor in pytree.tensors(payload) for part in inner_tensors(tensor))
    storages = {part.untyped_storage() for part in parts if part.device == info.device}
    return sum(storage.nbytes() for storage in storages)
