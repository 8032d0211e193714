"""Bringing a value back: from its packed form, or by running recipes, in a loop and in budget."""

import functools
import heapq
import weakref
from collections import Counter

from retape._torch.storage import version
from retape.saved import moves, planner
from retape.saved.checksum import checksum
from retape.saved.errors import RestoreError
from retape.saved.info import place
from retape.saved.ledger import Ledger
from retape.saved.policies.base import policy_name
from retape.saved.values import Recipe, Storage, Value

_FIX = "Make such changes after backward, or keep the tensor with a Keep() rule."


def fetch(ledger: Ledger, target: Value) -> Storage:
    """Return the data of `target`. If it had to be restored, the tape now holds it."""
    storage = target.live_storage()
    if storage is not None:
        return storage
    replay = _Replay(ledger, target)
    try:
        return replay.run()
    finally:
        replay.clean_up()


def is_awaited(value: Value, besides: Recipe | None = None) -> bool:
    """Whether a recipe that is yet to run reads `value`."""
    return any(
        reader is not besides and (reader.segment is not None or reader.inverse)
        for reader in value.dependents()
        if any(result.storage is None for result in reader.results())
    )


class _Replay:
    def __init__(self, ledger: Ledger, target: Value) -> None:
        self.ledger, self.target = ledger, target
        self.pins: Counter[Value] = Counter()
        self.borrowed: dict[Value, Storage] = {}
        """Inputs that the forward code still holds, and the tape does not."""
        self.fresh: set[Value] = set()

    def run(self) -> Storage:
        for recipe in self._plan():
            self._step(recipe)
        return self._input(self.target)

    def _plan(self) -> list[Recipe]:
        """Pin all inputs, and order the missing recipes as the forward pass did where possible.

        That order needs no more memory at once than the forward pass needed.
        """
        blockers: dict[Recipe, int] = {}
        unlocks: dict[Recipe, list[Recipe]] = {}
        stack: list[tuple[Value, Recipe | None]] = [(self.target, None)]
        while stack:
            value, reader = stack.pop()
            self.pins[value] += 1
            value.pins += 1
            if value.storage is not None or value.packed is not None:
                continue
            if (storage := value.live_storage()) is not None:
                self.borrowed[value] = storage
                continue
            recipe = value.recipe
            if recipe is None:
                raise RestoreError(f"Its input {_input_name(value)} is no longer stored. {_FIX}")
            if recipe not in blockers:
                blockers[recipe], unlocks[recipe] = 0, []
                stack += [(parent, recipe) for parent in recipe.parents]
                if recipe.segment is not None:
                    recipe.segment.root().dissolved = True
            if reader is not None:
                blockers[reader] += 1
                unlocks[recipe].append(reader)
        ready = [(recipe.index, recipe) for recipe, count in blockers.items() if not count]
        heapq.heapify(ready)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for reader in unlocks[order[-1]]:
                blockers[reader] -= 1
                if not blockers[reader]:
                    heapq.heappush(ready, (reader.index, reader))
        assert len(order) == len(blockers), "recipes form a cycle"
        return order

    def _step(self, recipe: Recipe) -> None:
        self._make_room(recipe)
        inputs = {parent: self._input(parent) for parent in recipe.parents}
        if (scratch := recipe.overwrites) is not None:
            if scratch in self.fresh and scratch.pins == 1 and not self._is_wanted(scratch, recipe):
                scratch.release()
            else:
                inputs[scratch] = moves.copy_of(inputs[scratch])
        outputs = recipe.run(lambda view: view.layout.on(inputs[view.value]))
        recipe.segment = None
        self.ledger.tally.replayed(recipe.flops())
        inexact = not recipe.exact or any(parent.inexact for parent in recipe.parents)
        for value in list(recipe.results()):
            if value.storage is None and (value.pins or self._is_wanted(value)):
                value.inexact = inexact
                self._admit(value, outputs[value.output].untyped_storage(), None)
                if not value.pins:
                    self._retire(value)
        for parent in recipe.parents:
            self.pins[parent] -= 1
            parent.pins -= 1
            if not parent.pins:
                self._retire(parent)

    def _make_room(self, recipe: Recipe) -> None:
        """Meet the budget, but for the inputs of the operator that is about to run."""
        ledger = self.ledger
        if ledger.excess() > 0:
            inputs = sum(p.nbytes for p in recipe.parents if p in self.fresh and p.pins == 1)
            ledger.in_use += inputs
            try:
                planner.make_room(ledger)
            finally:
                ledger.in_use -= inputs

    def _input(self, value: Value) -> Storage:
        if value.storage is None and value.packed is not None and value not in self.borrowed:
            packed = value.packed
            storage = moves.as_storage(moves.call_unpack(packed), packed.layout, value.device)
            self._admit(value, storage, policy_name(packed.policy))
        storage = self.borrowed[value] if value.storage is None else value.storage
        if storage.nbytes() < value.nbytes:
            raise RestoreError(
                f"The storage of its input {_input_name(value)} was freed or resized. {_FIX}"
            )
        watch = None if value.restored else value.watch
        if watch is not None and version(watch) > value.version:
            raise RestoreError(
                f"It is recomputed from {_input_name(value)}, which was modified in place after "
                f"the forward pass used it. {_FIX}"
            )
        return storage

    def _admit(self, value: Value, storage: Storage, policy: str | None) -> None:
        if value.checksum is not None and not value.inexact:
            where = value.record.place() if value.record else place(None, value.producer, None)
            why = functools.partial(_mismatch, where, policy, value.is_inverted())
            self.ledger.checker.check(checksum(storage), value.checksum, why)
        value.storage, value.restored = storage, True
        self.ledger.charge(value)
        self.fresh.add(value)

    def _is_wanted(self, value: Value, besides: Recipe | None = None) -> bool:
        """Whether backward will come back for `value` after this replay."""
        saves = value.saved()
        if saves is not None and not saves.is_spent(self.ledger.backward):
            return True
        return is_awaited(value, besides)

    def _retire(self, value: Value) -> None:
        """The replay is done with `value`: keep it for later, or let it go."""
        self.borrowed.pop(value, None)
        if value in self.fresh and value.storage is not None:
            self.fresh.remove(value)
            if value is not self.target and not self._is_wanted(value):
                moves.drop(value)
            elif value.lineage is not None and value.packed is None:
                _advance(value)
        self.ledger.offer(value)

    def clean_up(self) -> None:
        for value, count in self.pins.items():
            value.pins -= count
        for value, count in self.pins.items():
            if count or value in self.fresh:
                self._retire(value)


def _advance(value: Value) -> None:
    """Make `value` the place that its chain continues from, and drop what is behind it."""
    lineage = value.lineage
    assert lineage is not None
    if _outlives_ancestors(value):
        value.recipe = None
    lineage.recent.append(weakref.ref(value))
    while len(lineage.recent) > lineage.capacity:
        stale = lineage.recent.popleft()()
        if stale is not None and stale is not value and stale.recipe and not stale.pins:
            moves.drop(stale)


def _outlives_ancestors(value: Value) -> bool:
    """Whether the newer buffers that `value` was undone from are needed for nothing else."""
    for _ in range(64):
        if value.recipe is None:
            return True
        newer = [parent for parent in value.recipe.parents if parent.lineage is value.lineage]
        if len(newer) != 1:
            return False
        value = newer[0]
        if value.saved() is not None or sum(1 for _ in value.dependents()) > 1:
            return False
    return False


def _input_name(value: Value) -> str:
    what = "a parameter" if value.parameter else "a tensor"
    origin = f" from {value.producer}" if value.producer else ""
    return f"{what} of shape {tuple(value.layout.size)}{origin}"


def _mismatch(where: str, policy: str | None, inverse: bool) -> str:
    start = f"The checksum of {where} differs from the original's"
    if policy is not None:
        return (
            f"{start}: {policy} claims to be lossless, but its stored copy came back changed. If "
            "it moves tensors in the background, a write through NumPy or .data can do that."
        )
    if inverse:
        return (
            f"{start} after rebuilding. The inverse is not exact (undoing a float addition is "
            "not), or one of its inputs was changed. Use Undo(), or rebuild(..., exact=False) to "
            "allow drift."
        )
    return (
        f"{start} after recomputing. Something that it depends on was changed behind autograd's "
        "back (through .data, NumPy, a raw pointer or a fused optimizer), or a backend setting "
        f"such as the thread count changed. {_FIX}"
    )
