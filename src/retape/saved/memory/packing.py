"""Calling policies: packing a storage, moving it in the background, and bringing it back."""

import bisect
import math
from typing import Any

import torch

from retape._core.layout import Layout
from retape.saved.info import SavedInfo
from retape.saved.memory.bits import BITS
from retape.saved.policies import calling
from retape.saved.policies.base import Policy, policy_name
from retape.saved.policies.offload import Offload
from retape.saved.store import Handle, Packed, Residence, Storage, Store, Value, engine

_USUAL_WINDOW = 64 * 2**20
_LOOKAHEAD = 16
_ALIGNMENT = 64
"""What every allocator of torch provides. Memory from NumPy may have less."""


class Packer:
    def __init__(self, store: Store, budget: int | None) -> None:
        self._store = store
        self.max_window = math.inf if budget is None else budget // 8
        """The most that a limit can spare for the window."""
        self._largest_moved = 0
        self._movers: dict[int, Any] = {}
        """The policies that have moved something in the background."""
        self._masks: set[int] = set()
        """The values that are packed to bits."""
        self.bits_held = 0
        self._offloaded: list[tuple[int, int]] = []
        """The position and id of each value that can be prefetched, in order."""
        self._incoming: list[int] = []
        self._prune_at = 0

    @property
    def window(self) -> int:
        """How many bytes may be on their way. One transfer hides only while a second can start."""
        return int(min(self.max_window, max(_USUAL_WINDOW, 2 * self._largest_moved)))

    def wait_for_outgoing(self, nbytes: int) -> bool:
        """Wait until outgoing transfers have freed `nbytes`. Return whether any were under way."""
        for policy in self._movers.values():
            under_way = policy._outgoing_bytes() if isinstance(policy, Offload) else 0
            if under_way:
                policy.wait(max(under_way - nbytes, 0))
                return True
        return False

    @property
    def moves_in_background(self) -> bool:
        return bool(self._movers)

    def pack(
        self, policy: Policy, storage: Storage, layout: Layout, info: SavedInfo
    ) -> Packed | None:
        payload = calling.call_pack(policy, layout.on(storage), info)
        if payload is NotImplemented:
            return None
        if hasattr(policy, "wait"):
            self._movers[id(policy)] = policy
            self._largest_moved = max(self._largest_moved, layout.nbytes)
            policy.wait(self.window)
        nbytes = calling.packed_bytes(policy, payload, info.device)
        return Packed(policy, payload, layout, self._store.reserve(nbytes))

    def pack_storage(self, value: Value, policy: Policy, info: SavedInfo | None = None) -> bool:
        """Replace the whole storage by what a lossless policy makes of it, unless that declines."""
        storage = value.storage
        if storage is None:
            return False
        layout = calling.whole_storage(value.layout, value.nbytes)
        info = info or SavedInfo(
            producer=value.producer,
            shape=tuple(layout.size),
            dtype=layout.dtype,
            device=value.device,
            nbytes=value.nbytes,
        )
        packed = self.pack(policy, storage, layout, info)
        if packed is None:
            self._store.explain(value, f"{policy_name(policy)} does not apply")
            return False
        packed.shift = storage.data_ptr() % _ALIGNMENT
        self._store.replace_by_packed(value, packed)
        if policy is BITS:
            self._masks.add(value.id)
            self.bits_held += packed.charge.nbytes
        if value.save_count and hasattr(policy, "prefetch"):
            bisect.insort(self._offloaded, (value.position, value.id))
            self._store.set_prefetching(True)
        return True

    def drop_masks(self, spill: Offload | None) -> None:
        """Recompute or spill the masks that are held as bits. They are small, so this is last."""
        while self._masks:
            value = self._store.value(self._masks.pop())
            if value is None or value.packed is None:
                continue
            if value.recipe is not None:
                self._store.forget_packed(value)
            elif spill is not None and spill._accepts(value.device):
                self._store.forget_packed(value)
                self.pack_storage(value, spill)

    def prefetch(self, position: int) -> None:
        """Start to bring back the values that backward will ask for after `position`."""
        store = self._store
        coming = filter(None, map(store.value, self._incoming))
        coming_now = [value for value in coming if value.packed and value.packed.prefetched]
        self._incoming = [value.id for value in coming_now]
        nbytes = sum(value.nbytes for value in coming_now)
        end = bisect.bisect_left(self._offloaded, (position + 1, 0))
        for _, name in reversed(self._offloaded[max(0, end - _LOOKAHEAD) : end]):
            value = store.value(name)
            if value is None or value.residence is not Residence.PACKED or store.is_spent(value):
                continue
            packed: Any = value.packed
            if packed.prefetched:
                continue
            nbytes += value.nbytes
            if nbytes > self.window:
                return
            packed.prefetched = True
            self._incoming.append(name)
            packed.policy.prefetch(packed.payload)

    def end_forward(self) -> None:
        """Wait for transfers, and forget the values that are gone."""
        for policy in self._movers.values():
            policy.wait(0)
        store, self.bits_held = self._store, 0
        if len(self._offloaded) + len(self._masks) >= self._prune_at:
            self._offloaded = [
                entry for entry in self._offloaded if store.value(entry[1]) is not None
            ]
            self._masks = {name for name in self._masks if store.value(name) is not None}
            self._prune_at = 2 * (len(self._offloaded) + len(self._masks))
            store.set_prefetching(bool(self._offloaded))


def unpack_value(value: Value) -> Storage:
    packed = value.packed
    assert packed is not None
    packed.prefetched = False
    tensor = calling.call_unpack(packed.policy, packed.payload, packed.layout)
    storage = calling.as_storage(tensor, packed.layout, value.device)
    if storage.data_ptr() % _ALIGNMENT == packed.shift:
        return storage
    return engine().copy_of(storage, packed.shift)


def unpack_save(handle: Handle) -> torch.Tensor:
    """Return a save that was packed by itself, or whose shape alone is read."""
    packed, layout = handle.packed, handle.layout
    if packed is not None:
        policy, payload = packed.policy, packed.payload
        return calling.unpack_view(policy, payload, packed.layout, layout, handle.device)
    assert layout is not None
    return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=handle.device)


def copy_of(storage: Storage) -> Storage:
    """Kernels split their work by address, so a copy aligned otherwise may give other bits."""
    return engine().copy_of(storage, storage.data_ptr() % _ALIGNMENT)
