"""Where the fallback keeps its saves: as the rules say, and in slower memory beyond a limit."""

import math
import weakref
from collections import deque
from dataclasses import replace

import torch

from retape._core.layout import Layout
from retape._torch.storage import version, with_counter_of
from retape.saved.backend import Settings
from retape.saved.errors import RestoreError
from retape.saved.fallback import nodes
from retape.saved.fallback.saves import Parcel, Save, Stored
from retape.saved.info import SavedInfo, place, tags_on
from retape.saved.memory import refusals
from retape.saved.policies import calling
from retape.saved.policies.base import Keep, Policy, Recompute, Undo, is_lossy
from retape.saved.policies.offload import Offload
from retape.saved.rules import Matcher, split_matches

_SMALLEST_MOVED = 4096
"""Less than a page is not worth a file, and stays unless `spill=` is given."""


class Shelf:
    def __init__(self, settings: Settings, matcher: Matcher) -> None:
        self._spill, self._may_move, self._matcher = settings.spill, settings.may_move, matcher
        self._movers = {"cpu": Offload("cpu"), "disk": Offload("disk")}
        self._movable: deque[weakref.ref[Stored]] = deque()
        """Oldest first, which is the order in which backward needs them last."""
        self._charges: dict[int, tuple[weakref.ref[object], int]] = {}
        self.held = 0
        self.limit = math.inf if settings.budget is None else settings.budget

    def charge(self, owner: Stored | Parcel, nbytes: int) -> None:
        """Count `nbytes` for as long as `owner` lives, in place of what it counted before."""
        key, shelf = id(owner), weakref.ref(self)

        def release(_: object) -> None:
            found = shelf()
            if found is not None:
                found.held -= found._charges.pop(key, (None, 0))[1]

        release(None)
        self._charges[key] = weakref.ref(owner, release), nbytes
        self.held += nbytes

    def forget_freed(self) -> None:
        self._movable = deque(stored for stored in self._movable if stored() is not None)

    def charged(self, owner: Stored | Parcel) -> int:
        return self._charges.get(id(owner), (None, 0))[1]

    def describe(self, save: Save) -> SavedInfo:
        """Add the tags, which may have come after the save."""
        tags = save.info.tags if save.stored is None else tags_on(save.stored.tagged, save.layout)
        on_result = dict((save.result_tags or {}).get(nodes.TAGS, {}))
        save.info = replace(save.info, tags=tags, consumer_tags=on_result)
        self._matcher.tags_used.update(tags, on_result, save.info.derived_from)
        return save.info

    def settle(self, stored: Stored, is_shared: bool) -> None:
        """Apply hooks and rules to the saves of `stored`, and leave the rest to the limit."""
        described = []
        for save in stored.live_saves():
            info = self.describe(save)
            if save.hooks is None:
                described.append((save, info))
            else:
                self.run_hooks(save)
        whole, single = split_matches(self._matcher, described)
        if stored.storage is None or not described:
            return
        if whole is not None:
            stored.policy = whole[0].policy
            # A copy would be aligned otherwise than NumPy's memory, and may give other bits.
            if not isinstance(stored.policy, Keep) and stored.storage.resizable():
                self.put_away(stored, stored.policy, whole[1])
        elif len(single) == len(described) or not any(is_lossy(match[1]) for match in single):
            self._pack_singly(single)
        if stored.storage is not None and stored.live_saves() and not is_shared:
            self.charge(stored, stored.nbytes)
            if not isinstance(stored.policy, Keep):
                self._movable.append(weakref.ref(stored))

    def put_away(self, stored: Stored, policy: Policy | None, info: SavedInfo) -> None:
        """Without a policy that packs, move it to slower memory."""
        if policy is None or isinstance(policy, Recompute | Undo):
            policy = self._spill or self._movers["cpu"]
            if not policy._accepts(stored.device):
                policy = self._movers["disk"]
        if stored.pack(policy, info):
            assert stored.parcel is not None
            self.charge(stored, stored.parcel.nbytes)

    def _pack_singly(self, matches: list[tuple[Save, Policy, SavedInfo]]) -> None:
        done: dict[tuple[int, Layout | None], Parcel | None] = {}
        for save, policy, info in matches:
            key = id(policy), save.layout
            if is_lossy(policy) and save.is_leaf:
                continue  # a weight in all but name
            if key not in done:
                done[key] = self.pack_view(save, policy, info)
            if done[key] is not None:
                save.loosen(even_if_used=True)
                save.parcel, save.stored = done[key], None

    def pack_view(self, save: Save, policy: Policy, info: SavedInfo) -> Parcel | None:
        assert save.layout is not None
        layout = save.layout.unexpanded()
        payload = calling.call_pack(policy, layout.on(_tensor_of(save).untyped_storage()), info)
        if payload is NotImplemented:
            return None
        parcel = Parcel(policy, payload, layout, calling.packed_bytes(policy, payload, info.device))
        self.charge(parcel, parcel.nbytes)
        return parcel

    def run_hooks(self, save: Save) -> None:
        assert save.hooks is not None
        info = save.info
        payload = calling.call_pack(save.hooks, _tensor_of(save).detach(), info)
        save.loosen(even_if_used=True)
        layout = save.layout or Layout(info.dtype, info.shape, ())
        save.parcel, save.stored, save.tensor = Parcel(save.hooks, payload, layout), None, None

    def make_room(self) -> None:
        while self.held > self.limit and self._movable and self._may_move:
            stored = self._movable.popleft()()
            if stored is None or stored.storage is None:
                continue
            saves = stored.live_saves()
            if saves and (self._spill is not None or stored.nbytes >= _SMALLEST_MOVED):
                self.put_away(stored, None, saves[0].info)


def _tensor_of(save: Save) -> torch.Tensor:
    if save.tensor is not None:
        return save.tensor
    assert save.stored is not None and save.layout is not None
    return save.layout.on(save.stored.data())


def unpack(save: Save) -> torch.Tensor:
    info = save.info
    where = place(info.module, info.producer, info.tag)
    if save.stored is not None and save.stored.is_snapshot:
        return _restored(save, where)
    if save.counter is not None and version(save.counter) != save.version:
        raise refusals.written(where, version(save.counter), save.version)
    save.notice_new_data()
    tensor = _restored(save, where)
    if save.counter is None or save.layout is None or tensor is save.tensor:
        return tensor
    # A backward pass that builds a graph saves it again, and has to notice later writes too.
    return with_counter_of(save.counter, tensor)


def _restored(save: Save, where: str) -> torch.Tensor:
    info = save.info
    try:
        if save.parcel is None:
            return _tensor_of(save)
        policy, payload, layout = save.parcel.policy, save.parcel.payload, save.parcel.layout
        return calling.unpack_view(policy, payload, layout, save.layout, info.device)
    except RestoreError as error:
        raise RestoreError(f"Cannot restore {where}. {error}") from None
