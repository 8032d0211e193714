"""Calling policies: packing a storage, moving it in the background, and bringing it back."""

import bisect
import math
from dataclasses import dataclass
from typing import Any

import torch

from retape._core import pytree
from retape._core.errors import RetapeError
from retape._core.layout import Layout, flat
from retape._torch.interrupts import grad_mode
from retape._torch.storage import inner_tensors, version
from retape.saved.info import SavedInfo, place
from retape.saved.policies.base import Policy, policy_name
from retape.saved.policies.bits import BITS
from retape.saved.policies.offload import Offload
from retape.saved.runtime.engine import Charge, Storage, Store, Value

_USUAL_WINDOW = 64 * 2**20
_LOOKAHEAD = 16
_ALIGNMENT = 64
"""What every allocator of torch provides. Memory from NumPy may have less."""


@dataclass(eq=False)
class Packed:
    """What a policy made of a tensor."""

    policy: Policy
    payload: Any
    layout: Layout
    charge: Charge
    prefetched: bool = False
    shift: int = 0
    """How far the original storage was from an aligned address."""


class Packer:
    def __init__(self, store: Store, budget: int | None) -> None:
        self._store = store
        self.widest = math.inf if budget is None else budget // 8
        """The most that a limit can spare for the window."""
        self._largest_moved = 0
        self._movers: dict[int, Any] = {}
        """The policies that have moved something in the background."""
        self._masks: set[int] = set()
        """The values that are packed to bits."""
        self.bits_held = 0
        self._away: list[tuple[int, int]] = []
        """The position and id of each value that can be prefetched, in order."""
        self._incoming: list[int] = []
        self._tidy_at = 0

    @property
    def window(self) -> int:
        """How many bytes may be on their way. One transfer hides only while a second can start."""
        return int(min(self.widest, max(_USUAL_WINDOW, 2 * self._largest_moved)))

    def land(self, nbytes: int) -> bool:
        """Wait until outgoing transfers have freed `nbytes`. Return whether any were under way."""
        for policy in self._movers.values():
            if isinstance(policy, Offload) and (under_way := policy._outgoing_bytes()):
                policy.wait(max(under_way - nbytes, 0))
                return True
        return False

    @property
    def moves_in_background(self) -> bool:
        return bool(self._movers)

    def pack(
        self, policy: Policy, storage: Storage, layout: Layout, info: SavedInfo
    ) -> Packed | None:
        payload = call_pack(policy, layout.on(storage), info)
        if payload is NotImplemented:
            return None
        if hasattr(policy, "wait"):
            self._movers[id(policy)] = policy
            self._largest_moved = max(self._largest_moved, layout.nbytes)
            policy.wait(self.window)
        return Packed(policy, payload, layout, self._store.reserve(_size(policy, payload, info)))

    def put_away(self, value: Value, policy: Policy, info: SavedInfo | None = None) -> bool:
        """Replace the whole storage by what a lossless policy makes of it, unless that declines."""
        storage = value.storage
        if storage is None:
            return False
        layout = value.layout._replace(conj=False, neg=False)
        if not layout.covers(value.nbytes):
            uneven = value.nbytes % layout.dtype.itemsize
            layout = flat(value.nbytes, torch.uint8 if uneven else layout.dtype)
        info = info or SavedInfo(
            producer=value.producer,
            shape=tuple(layout.size),
            dtype=layout.dtype,
            device=value.device,
            nbytes=value.nbytes,
        )
        if (packed := self.pack(policy, storage, layout, info)) is None:
            return False
        if value.checksum is None:
            value.checksum = self._store.checksum(storage)
        packed.shift = storage.data_ptr() % _ALIGNMENT
        value.set_packed(packed)
        value.release()
        if policy is BITS:
            self._masks.add(value.id)
            self.bits_held += packed.charge.nbytes
        if (saves := value.saved()) is not None and hasattr(policy, "prefetch"):
            bisect.insort(self._away, (saves.position, value.id))
            self._store.prefetches = True
        return True

    def drop_masks(self, spill: Offload | None) -> None:
        """Recompute or spill the masks that are held as bits. They are small, so this is last."""
        while self._masks:
            value = self._store.value(self._masks.pop())
            if value is None or value.packed is None:
                continue
            if value.recipe is not None:
                value.set_packed(None)
                if value.storage is None:
                    self._store.schedule(value)
            elif spill is not None and spill._accepts(value.device):
                if value.storage is None:
                    value.keep(unpacked(value))
                self.put_away(value, spill)

    def prefetch(self, position: int) -> None:
        """Start to bring back the values that backward will ask for after `position`."""
        store = self._store
        coming = (value for name in self._incoming if (value := store.value(name)) is not None)
        coming_now = [value for value in coming if value.packed and value.packed.prefetched]
        self._incoming = [value.id for value in coming_now]
        nbytes = sum(value.nbytes for value in coming_now)
        end = bisect.bisect_left(self._away, (position + 1, 0))
        for _, name in reversed(self._away[max(0, end - _LOOKAHEAD) : end]):
            value = store.value(name)
            packed = None if value is None or value.storage is not None else value.packed
            if value is None or packed is None or packed.prefetched:
                continue
            if (saves := value.saved()) is None or saves.is_spent(store.backward):
                continue
            if (nbytes := nbytes + value.nbytes) > self.window:
                return
            packed.prefetched = True
            self._incoming.append(name)
            packed.policy.prefetch(packed.payload)

    def end_forward(self) -> None:
        """Wait for transfers, and forget the values that are gone."""
        for policy in self._movers.values():
            policy.wait(0)
        store, self.bits_held = self._store, 0
        if len(self._away) + len(self._masks) >= self._tidy_at:
            self._away = [entry for entry in self._away if store.value(entry[1]) is not None]
            self._masks = {name for name in self._masks if store.value(name) is not None}
            self._tidy_at = 2 * (len(self._away) + len(self._masks))
            store.prefetches = bool(self._away)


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


def call_unpack(packed: Packed) -> torch.Tensor:
    """Return the tensor that was packed, having checked that it could be."""
    packed.prefetched = False
    with grad_mode(False):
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


def unpacked(value: Value) -> Storage:
    packed = value.packed
    storage = as_storage(call_unpack(packed), packed.layout, value.device)
    return (
        storage if storage.data_ptr() % _ALIGNMENT == packed.shift else _copy(storage, packed.shift)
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
    return _copy(storage, storage.data_ptr() % _ALIGNMENT)


def _copy(storage: Storage, shift: int) -> Storage:
    """Kernels split their work by address, so a copy aligned otherwise may give other bits."""
    nbytes = storage.nbytes()
    room = torch.empty(nbytes + shift, dtype=torch.uint8, device=storage.device)
    room[shift:] = flat(nbytes).on(storage)
    return room.untyped_storage()[shift:] if shift else room.untyped_storage()


def _size(policy: Policy, payload: Any, info: SavedInfo) -> int:
    """Count the bytes of `payload` that are on the device that the tensor was on."""
    if hasattr(policy, "nbytes"):
        return int(policy.nbytes(payload))
    parts = (part for tensor in pytree.tensors(payload) for part in inner_tensors(tensor))
    storages = {part.untyped_storage() for part in parts if part.device == info.device}
    return sum(storage.nbytes() for storage in storages)
