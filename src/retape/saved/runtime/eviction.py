"""Meeting the limit: asking the planner, and carrying out its moves.

A training step repeats. The moves are remembered under the engine's fingerprint of all that has
happened in the step, so that a step like the last one needs no planning at all.
"""

import math

from retape._torch import modes
from retape.saved.plan import Moment, Move, Planner, comfortable_room
from retape.saved.plan.planner import Way
from retape.saved.policies.base import policy_name
from retape.saved.policies.bits import BITS
from retape.saved.policies.offload import Offload
from retape.saved.runtime.engine import Store
from retape.saved.runtime.packing import Packer
from retape.saved.runtime.placement import explain
from retape.saved.runtime.roots import Roots
from retape.saved.trace import News

_REMEMBERED = 2**16
_LARGEST_SLACK = 2**15


class Evictor:
    def __init__(
        self, store: Store, packer: Packer, roots: Roots, budget: int | None, spill: Offload | None
    ) -> None:
        self._store, self._packer, self._roots = store, packer, roots
        self._budget, self._spill = budget, spill
        spills = frozenset() if spill is None else spill._sources()
        self._planner = Planner(spills, frozenset() if spill is None else spill._blocking())
        self._remembered: dict[tuple[int, float], list[Move]] = {}
        self._stream: object = None
        self._planned, self._advise_at = False, 0
        self._unfinished: int | None = None
        """From a plan until its moves are made, the first id of its block."""
        self.floor = 0
        """The most that could not be evicted in this forward pass, if that was over the budget."""
        self.released = 0
        """Roots given up to avoid that. A larger budget would have held on to them for longer."""
        store.limit = self.limit()

    def begin_block(self) -> None:
        self.floor = self.released = 0
        self._stream = modes.current_stream()
        self._evict_the_interrupted()

    def limit(self) -> float:
        """Return the budget, less room for transfers once anything may be moved."""
        return math.inf if self._budget is None else self._budget - self.transfer_room()

    def transfer_room(self) -> int:
        moves = self._spill is not None or self._packer.moves_in_background
        return self._packer.window if moves else 0

    def fit_window(self, room: int) -> None:
        """Transfers may take a share of the `room` that a peak leaves, as of a budget."""
        self._packer.widest = max(room if self._budget is None else min(room, self._budget), 0) // 8

    def is_at_home(self) -> bool:
        """Whether this is the block's stream. From another, a copy or a checksum would race."""
        return self._stream is None or modes.current_stream() == self._stream

    def make_room(self) -> bool:
        """Evict until the limit is met. Return False if too little could be evicted."""
        store, remembered = self._store, self._remembered
        if not self.is_at_home():
            return True
        while (needed := store.excess()) > 0:
            key = store.fingerprint, needed
            if self._carry_out(remembered.get(key, [])):
                continue
            # Small tensors go several at a time, or asking would cost more than replaying them.
            slack = min(store.limit // 32, _LARGEST_SLACK) if store.node is None else 0
            if not (moves := self._plan(needed + slack)):
                return False
            self._carry_out(self._remember(key, moves))
        return True

    def free(self, nbytes: int, coming: int, again: bool = False) -> bool:
        """Evict about `nbytes`, or as much as can go without thrashing. Return whether any did.

        A segment has to fit in backward, beside the gradients that are `coming` by then. With
        `again`, what has been replayed may go a second time.
        """
        store = self._store
        if not self.is_at_home():
            return False
        if self._packer.land(nbytes):
            return True
        if self._spill is not None and not again:
            # A tensor frees nothing until it has arrived, so those for the next call start now.
            nbytes += self._packer.window // 2
        key = store.fingerprint + again, -nbytes
        moves = self._remembered.get(key)
        if moves is None or (moves and not self._carry_out(moves)):
            room = max(store.held - nbytes - coming, store.held // 4)
            moves = self._remember(key, self._plan(nbytes, room, again))
            self._carry_out(moves)
        return bool(moves)

    def _remember(self, key: tuple[int, float], moves: list[Move]) -> list[Move]:
        if len(self._remembered) > _REMEMBERED:
            self._remembered.clear()
        self._remembered[key] = moves
        return moves

    def _plan(self, needed: float, room: float | None = None, again: bool = False) -> list[Move]:
        """Return moves whose ids count from the block's start. A peak gives backward's `room`."""
        store, node = self._store, self._store.node
        self._unfinished = store.first_id
        self._planner.learn(News(*store.news()))
        self._planned = True
        position, backward = (
            (modes.sequence_number(), -1) if node is None else (node, store.backward)
        )
        moment = Moment(needed, store.limit, position, backward, self._packer.bits_held)
        moment = moment._replace(window=self._packer.widest)
        if room is not None:
            left = max(store.held - needed, store.held // 2)
            moment = moment._replace(limit=left, room=room, again=again)
        first = store.first_id
        moves = [Move(name - first, way) for name, way in self._planner.choose(moment)]
        self._unfinished = first if moves else None
        return moves

    def _evict_the_interrupted(self) -> None:
        """After Ctrl-C in a plan, the planner may have lost sight of that block's values."""
        store = self._store
        if self._unfinished is not None:
            found = filter(None, map(store.evictable, range(self._unfinished, store.first_id)))
            ways: dict[int, Way] = {
                v.id: "bits" if v.recipe is None else "drop" for v in found if v.recipe or v.mask
            }
            self._carry_out([Move(name - store.first_id, way) for name, way in ways.items()])

    def _carry_out(self, moves: list[Move]) -> bool:
        store, progress = self._store, False
        for name, way in moves:
            if (value := store.evictable(name + store.first_id)) is None:
                continue
            if way == "drop":
                store.drop(value)
                progress |= not value.charged
                continue
            policy = BITS if way == "bits" else self._spill
            if policy is not None and (value.mask or way != "bits") and value.packed is None:
                with store.working():
                    if not self._packer.put_away(value, policy):
                        value.fix()  # or it would be chosen again and again
                        explain(value, f"{policy_name(policy)} does not apply")
                progress, store.limit = True, self.limit()  # The window may have grown.
        self._unfinished = None
        return progress

    def enforce(self) -> None:
        """Meet the budget in a forward pass, by any means, or note how far off it is."""
        store, budget = self._store, self._budget
        if self.make_room() or budget is None or store.held - store.in_use <= budget:
            return
        with store.working():
            self._packer.drop_masks(self._spill)
            if not self.floor and self._is_over(budget):
                self._give_up_roots()
            if not store.eager and self._is_over(budget):
                self.use_latent_recipes()
                self._try_again()
        if self._is_over(budget):
            self.floor = max(self.floor, store.held - store.in_use)

    def _is_over(self, budget: int) -> bool:
        return self._store.held - self._store.in_use > budget

    def _give_up_roots(self) -> None:
        spare = self._roots.spare()
        for latent in (True, False):
            group = [root for root in spare if (root.latent is not None) == latent]
            if group and self._roots.release(group):
                self.released += sum(root.nbytes for root in group)
                self._try_again()

    def usable_budget(self) -> int:
        """Return about what the live graphs need beyond their floor, to be replayed only once."""
        self._unfinished = self._store.first_id
        self._planner.learn(News(*self._store.news()))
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

    def use_latent_recipes(self) -> None:
        values = self._store.make_eager()
        # A call whose argument is gone cannot run again, nor can what only it could have fed.
        lost = [v for v in values if v.recipe and getattr(v.recipe.action, "is_lost", False)]
        while lost:
            (value := lost.pop()).sever()
            if value.storage is None and value.packed is None:
                lost += [made for reader in value.dependents() for made in reader.results()]
        for value in values:
            if value.charged and value.saved() is None and not value.anchor:
                self._store.drop(value)

    def _try_again(self) -> None:
        if not self.make_room():
            self._packer.drop_masks(self._spill)
