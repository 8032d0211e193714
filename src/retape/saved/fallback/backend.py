"""The fallback's back end: it packs as the rules say, and moves the oldest saves beyond a limit."""

import math
import threading
import weakref
from collections import deque

import torch

from retape._core.layout import Layout
from retape._core.sizes import format_size, size_at_least
from retape._torch.call_stack import weights_of
from retape.saved.backend import Backend, Settings
from retape.saved.errors import BudgetError
from retape.saved.fallback.saves import Charge, Held, Save, Stored
from retape.saved.info import SavedInfo
from retape.saved.memory import meters
from retape.saved.policies import calling
from retape.saved.policies.base import Keep, Policy, Recompute, Undo, is_lossy
from retape.saved.policies.offload import Offload
from retape.saved.report import Report
from retape.saved.store import Packed

_SMALLEST_MOVED = 4096
"""Less than a page is not worth moving, and stays unless `spill=` is given."""
_WORKING_SET = 4
"""Room for this many tensors like the largest save is left for the running operator."""


class Fallback(Backend):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.lock = threading.RLock()
        self._held = Held()
        self._offloads = settings.spill or Offload("cpu"), Offload("disk")
        """The first that accepts a tensor's device moves it."""
        self._movable: deque[weakref.ref[Stored]] = deque()
        """Oldest first, since backward needs those last."""
        self._timeline: list[int] = []
        self._meter: meters.Meter | None = None
        self._peak = self._lasting = self._largest = 0
        """In bytes: the peak, the weights with their gradients and state, and the largest save."""

    def begin_block(self, model: torch.nn.Module | None) -> None:
        self._movable = deque(stored for stored in self._movable if stored() is not None)
        self._timeline = []
        peak = self.settings.peak
        if peak is None:
            return
        weights = [] if model is None else weights_of(model)
        device = meters.device_of(weights)
        if device.type == "cpu":
            meters.check_host_peak(peak, has_model=model is not None)
            level = sum(meters.lasting_bytes(model, device).values())
        else:
            level = torch.accelerator.memory_allocated(device) - self._held.nbytes
        self._meter = self._meter or meters.meter_of(device)
        self._peak = meters.limit_for(peak, self._meter, level, level)
        trained = {weight for weight in weights if weight.requires_grad and weight.is_leaf}
        self._lasting = level + sum(w.numel() * w.itemsize for w in trained if w.grad is None)

    def describe(self, save: Save) -> SavedInfo:
        info = save.update_tags()
        self.matcher.tags_used.update(info.tags, info.consumer_tags, info.derived_from)
        return info

    def settle(self, stored: Stored, is_shared: bool) -> None:
        """Apply hooks and rules to the saves of `stored`, and leave the rest to the limit."""
        described = []
        for save in stored.live_saves():
            if save.hooks is None:
                described.append((save, self.describe(save)))
            else:
                self.run_hooks(save)
        whole, single = self.matcher.split(described)
        if stored.storage is None or not described:
            return
        if whole is not None:
            match, info = whole
            stored.policy = match.policy
            # A copy would be aligned otherwise than NumPy's memory, and may give other bits.
            if not isinstance(match.policy, Keep) and stored.storage.resizable():
                self.pack_storage(stored, match.policy, info)
        elif len(single) == len(described) or not any(is_lossy(match[1]) for match in single):
            self._pack_singly(single)
        if stored.storage is not None and stored.live_saves() and not is_shared:
            stored.charge = Charge(self._held, stored.nbytes)
            if not isinstance(stored.policy, Keep):
                self._movable.append(weakref.ref(stored))

    def _pack(self, policy: Policy, layout: Layout, save: Save, info: SavedInfo) -> Packed | None:
        payload = calling.call_pack(policy, layout.on(save.read().untyped_storage()), info)
        if payload is NotImplemented:
            return None
        if hasattr(policy, "wait"):
            policy.wait(0)
        charge = Charge(self._held, calling.packed_bytes(policy, payload, info.device))
        return Packed(policy, payload, layout, charge)

    def pack_storage(self, stored: Stored, policy: Policy | None, info: SavedInfo) -> None:
        """Pack a whole storage. What the engine would rebuild moves to slower memory instead."""
        if policy is None or isinstance(policy, Recompute | Undo):
            policy = next(offload for offload in self._offloads if offload._accepts(info.device))
        saves = stored.live_saves()
        stored.packed = self._pack(policy, stored.layout, saves[0], info)
        if stored.packed is not None:
            stored.storage, stored.charge = None, stored.packed.charge
            for save in saves:
                save.release_original(force=True)

    def _pack_singly(self, matches: list[tuple[Save, Policy, SavedInfo]]) -> None:
        done: dict[tuple[int, Layout], Packed | None] = {}
        for save, policy, info in matches:
            if save.layout is None or (is_lossy(policy) and save.is_leaf):
                continue  # such a leaf is a weight in all but name
            key = id(policy), save.layout
            if key not in done:
                done[key] = self._pack(policy, save.layout.unexpanded(), save, info)
            save.replace_by(done[key])

    def offer_weight(self, save: Save) -> None:
        """Pack a weight, if a rule asks for weights and its data is there."""
        tensor = save.tensor
        if tensor is None or save.layout is None or not tensor.untyped_storage().nbytes():
            return
        match = self.matcher.first(self.describe(save))
        if match is not None and not isinstance(match.policy, Keep | Recompute | Undo):
            save.replace_by(self._pack(match.policy, save.layout.unexpanded(), save, save.info))

    def run_hooks(self, save: Save) -> None:
        """Give one save to the user's pack hook. What that returns is outside the budget."""
        assert save.hooks is not None
        info = self.describe(save)
        payload = calling.call_pack(save.hooks, save.read().detach(), info)
        layout = save.layout or Layout(info.dtype, info.shape, ())
        save.replace_by(Packed(save.hooks, payload, layout, Charge(self._held, 0)))

    def make_room(self, newest: int = 0) -> None:
        """Move saves until the limit is met. The latest save has `newest` bytes."""
        settings = self.settings
        self._largest = max(self._largest, newest)
        limit = math.inf if settings.budget is None else settings.budget
        if settings.peak is not None:
            # Nothing measures the operators, so saves get only half of what a peak leaves.
            limit = min(limit, (self._peak - self._lasting) // 2 - _WORKING_SET * self._largest)
        while self._held.nbytes > limit and self._movable and settings.may_move:
            stored = self._movable.popleft()()
            if stored is None or stored.storage is None:
                continue
            saves = stored.live_saves()
            if saves and (settings.spill is not None or stored.nbytes >= _SMALLEST_MOVED):
                self.pack_storage(stored, None, saves[0].info)
        self._timeline.append(self._held.nbytes)

    def check_budget(self) -> None:
        budget, held = self.settings.budget, self._held.nbytes
        if budget is None or held <= budget:
            return
        why = "a rule keeps or packs, or that are too small to be worth moving"
        if not self.settings.may_move:
            why = "only the C++ engine could recompute, and spill=False forbids moving"
        raise BudgetError(
            f"The budget of {format_size(budget)} cannot be met: {format_size(held)} is in "
            f'tensors that {why}. Use budget="{size_at_least(held)}" or more, or spill="disk".',
            held,
        )

    def after_block(self) -> None:
        held = max(self._timeline, default=0)
        if self.settings.peak is not None and self._lasting + held > self._peak:
            self.warn_once(
                f"The peak of {format_size(self._peak)} cannot be met: weights, gradients and "
                f"state take {format_size(self._lasting)}, which cannot move without the C++ "
                f"engine, and saved tensors {format_size(held)}. Training goes on.",
                "peak",
            )

    def held_bytes(self) -> int:
        return self._held.nbytes

    def report(self) -> Report:
        points = self._timeline[:: len(self._timeline) // 512 + 1]
        has_peak = self.settings.peak is not None
        around = self._lasting + _WORKING_SET * self._largest
        return Report(
            rows=self.tally.rows(),
            budget=self.settings.budget,
            peak_bytes=max(self._timeline, default=0),
            forward_ops=0,
            replayed_ops=0,
            replayed_flops=0,
            replay_seconds=0.0,
            unmanaged=dict(self.tally.unmanaged),
            timeline=tuple((held, False) for held in points),
            memory_limit=self._peak if has_peak else None,
            memory_timeline=tuple((around + held, False) for held in points if has_peak),
        )
