"""Meeting a limit: asking the planner, and carrying out its moves.

A training step repeats. The moves are remembered under the engine's fingerprint of all that has
happened in the step, so that a step like the last one needs no planning at all.
"""

import torch

from retape._torch import modes
from retape.saved.memory.bits import BITS
from retape.saved.memory.packing import Packer
from retape.saved.plan import Demand, Move, Planner, comfortable_room
from retape.saved.policies.base import Policy
from retape.saved.policies.offload import Offload
from retape.saved.store import Residence, Store, Value
from retape.saved.trace import Changes

_MOST_CACHED = 2**16
_LARGEST_SLACK = 2**15
"""Extra bytes to free in each plan, since planning for one small tensor costs too much."""


class Evictor:
    def __init__(self, store: Store, packer: Packer, budget: int | None, spill: Offload | None):
        self._store, self._packer = store, packer
        self._budget, self._spill, self._given = budget, spill, spill
        self._planner = Planner(None if spill is None else spill.to)
        self._cached_moves: dict[tuple[int, float], list[Move]] = {}
        self._planned, self._advise_at = False, 0
        self._unfinished: int | None = None
        """The block's first id while a plan is under way. It stays set if Ctrl-C ends the plan."""
        self._floor = 0
        self.released = 0
        """Bytes of roots that were freed to meet the budget. A larger one would keep them."""
        self.leave_room_for_transfers()

    def begin_block(self) -> None:
        self._floor = self.released = 0
        self._evict_after_interrupt()

    def take_floor(self) -> int:
        """Return the most that could not be evicted since the last call, or 0 if all fitted."""
        floor, self._floor = self._floor, 0
        return floor

    def leave_to_far_memory(self, place: str) -> None:
        """Far memory does the job of a spill to the same place, unless a budget needs that."""
        if self._budget is None and self._spill is not None and self._spill.to == place:
            self._spill = self._planner.spill = None

    def spill_by_default(self, spill: Offload) -> None:
        if self._budget is None and self._spill is None:
            self._spill = self._given or spill
            self._planner.spill = self._spill.to

    def leave_room_for_transfers(self) -> None:
        if self._budget is not None:
            self._store.set_budget(self._budget - self.transfer_room())

    def transfer_room(self) -> int:
        moves = self._spill is not None or self._packer.moves_in_background
        return self._packer.window if moves else 0

    def fit_window(self, room: int) -> None:
        """Transfers may take a share of the `room` that a peak leaves, as of a budget."""
        self._packer.max_window = (
            max(room if self._budget is None else min(room, self._budget), 0) // 8
        )

    def make_room(self) -> bool:
        """Evict until the budget is met. Return False if too little could be evicted."""
        store = self._store
        while store.held - store.in_use > store.budget:
            needed = store.held - store.in_use - store.budget
            key = store.fingerprint, needed
            if self._execute(self._cached_moves.get(key, [])):
                continue
            slack = min(store.budget // 32, _LARGEST_SLACK) if store.node is None else 0
            moves = self._plan(self._demand(needed + slack))
            if not moves:
                return False
            self._execute(self._cache(key, moves))
        return True

    def free(
        self,
        device: torch.device,
        nbytes: int,
        coming: int,
        again: bool = False,
        only_if_cheap: bool = False,
    ) -> bool:
        """Evict about `nbytes`, or as much as can go without thrashing. Return whether any did.

        A segment has to fit in backward, beside the gradients that are `coming` by then. With
        `again`, what has been replayed may go a second time. With `only_if_cheap`, nothing goes
        that would cost less to move to far memory.
        """
        store = self._store
        if self._packer.wait_for_outgoing(nbytes):
            return True
        key = store.fingerprint + again + 2 * only_if_cheap, -nbytes
        moves = self._cached_moves.get(key)
        if moves is not None and (not moves or self._execute(moves)):
            return bool(moves)
        if self._spill is not None and not again:
            # A tensor frees nothing until it has arrived, so those for the next call start now.
            nbytes += self._packer.window // 2
        if not again:
            nbytes += min(store.held // 32, _LARGEST_SLACK)
        demand = self._demand(nbytes)._replace(
            limit=max(store.held - nbytes, store.held // 2),
            room=max(store.held - nbytes - coming, store.held // 4),
            again=again,
            device=str(device),
            only_if_cheap=only_if_cheap,
        )
        moves = self._cache(key, self._plan(demand))
        self._execute(moves)
        return bool(moves)

    def free_by_any_means(self, device: torch.device, nbytes: int) -> bool:
        """After a failed allocation, evict even if backward may thrash for it."""
        store = self._store
        if self.free(device, nbytes, 0) or self.free(device, nbytes, 0, again=True):
            return True
        demand = self._demand(nbytes)._replace(limit=store.held, device=str(device))
        if self._execute(self._plan(demand)):
            return True
        held = store.held
        self._packer.drop_masks(self._spill)
        return store.held < held

    def _cache(self, key: tuple[int, float], moves: list[Move]) -> list[Move]:
        if len(self._cached_moves) > _MOST_CACHED:
            self._cached_moves.clear()
        self._cached_moves[key] = moves
        return moves

    def _demand(self, needed: float) -> Demand:
        store, packer = self._store, self._packer
        position = modes.sequence_number() if store.node is None else store.node
        backward = -1 if store.node is None else store.backward
        return Demand(
            needed, store.budget, position, backward, packer.bits_held, window=packer.max_window
        )

    def _learn(self) -> None:
        self._unfinished = self._store.first_id
        self._planner.learn(Changes(*self._store.take_changes()))

    def _plan(self, demand: Demand) -> list[Move]:
        """Return moves whose ids count from the block's start."""
        self._learn()
        self._planned, first = True, self._store.first_id
        moves = [Move(name - first, way) for name, way in self._planner.choose(demand)]
        self._unfinished = first if moves else None
        return moves

    def _evict_after_interrupt(self) -> None:
        """An interrupted planner may have missed some values, and would never evict them."""
        store = self._store
        if self._unfinished is None:
            return
        values = filter(None, map(store.evictable, range(self._unfinished, store.first_id)))
        self._execute(
            [Move(v.id - store.first_id, "bits" if v.recipe is None else "drop") for v in values]
        )

    def _execute(self, moves: list[Move]) -> bool:
        store, first, progress = self._store, self._store.first_id, False
        for name, way in moves:
            value = store.evictable(name + first)
            if value is None or (self._budget is None and value.residence is Residence.FAR):
                continue
            if way == "drop":
                store.drop(value)
                progress |= store.evictable(name + first) is None
                continue
            policy = BITS if way == "bits" else self._spill
            if policy is not None and (value.is_mask or way != "bits") and value.packed is None:
                self._pack(value, policy)
                progress = True
                self.leave_room_for_transfers()  # the window may have grown
        self._unfinished = None
        return progress

    def _pack(self, value: Value, policy: Policy) -> None:
        with self._store.working():
            try:
                if self._packer.pack_storage(value, policy):
                    return
            except torch.OutOfMemoryError:
                self._store.explain(value, "no room to pack it")
            self._store.fix(value)  # or it would be chosen again and again

    def enforce(self) -> None:
        """Meet the budget in a forward pass, by any means, or note how far off it is."""
        store = self._store
        if self.make_room() or not self._is_over():
            return
        with store.working():
            self._packer.drop_masks(self._spill)
            if not self._floor and self._is_over():
                released = store.release_spare_roots()
                self.released += released
                if released and not self.make_room():
                    self._packer.drop_masks(self._spill)
        if self._is_over():
            self._floor = max(self._floor, store.held - store.in_use)

    def _is_over(self) -> bool:
        return self._budget is not None and self._store.held - self._store.in_use > self._budget

    def usable_budget(self) -> int:
        """Return about what the live graphs need beyond their floor, to be replayed only once."""
        self._learn()
        self._unfinished = None
        return comfortable_room(self._planner.trace)

    def kept_bytes(self) -> int:
        """Return what the tape holds and cannot recompute, as of the last call of the above."""
        buffers = self._planner.trace.buffers.values()
        return sum(b.nbytes for b in buffers if b.maker < 0 and b.evictable)

    def has_planned(self) -> bool:
        """Whether this block has needed the planner, and is the first in a while to do so."""
        due, self._planned = self._planned, False
        if due and self._store.next_id >= self._advise_at:
            self._advise_at = self._store.next_id + len(self._store) // 2
            return True
        return False
