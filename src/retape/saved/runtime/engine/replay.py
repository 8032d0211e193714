"""Bringing a value back: from its packed form, or by running recipes, in a loop and in budget.

What a replay makes on its way is kept if backward will come back for it, and dropped otherwise.
Each value that was checksummed when it left is compared before anything reads it.
"""

import heapq
from collections import Counter
from typing import Any

from retape.saved.runtime.engine.graph import Recipe, Storage, Value
from retape.saved.runtime.engine.store import Values


def is_awaited(value: Value, besides: Recipe | None = None) -> bool:
    """Whether a recipe that is yet to run reads `value`."""

    def waits(reader: Recipe) -> bool:
        if reader is besides or not (reader.due or reader.inverse):
            return False
        return any(result.storage is None for result in reader.results())

    return value.any_reader(waits)


class Replay:
    def __init__(self, store: Values, target: Value) -> None:
        self.store, self.target = store, target
        self.pins: Counter[Value] = Counter()
        self.borrowed: dict[Value, Storage] = {}
        """Inputs that the forward code still holds, and the tape does not."""
        self.fresh: set[Value] = set()

    def run(self) -> Storage:
        try:
            for recipe in self._plan():
                self._step(recipe)
            return self._input(self.target)
        finally:
            self._clean_up()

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
            if value.charged:
                value.touch()
            if value.storage is not None or value.packed is not None:
                continue
            if (storage := value.live_storage()) is not None:
                self.borrowed[value] = storage
                continue
            recipe = value.recipe or self.store.owner.refuse("missing", value)
            if recipe not in blockers:
                blockers[recipe], unlocks[recipe] = 0, []
                stack += [(parent, recipe) for parent in recipe.parents]
            if reader is not None:
                blockers[reader] += 1
                unlocks[recipe].append(reader)
        ready = [(recipe.id, recipe) for recipe, count in blockers.items() if not count]
        heapq.heapify(ready)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for reader in unlocks[order[-1]]:
                blockers[reader] -= 1
                if not blockers[reader]:
                    heapq.heappush(ready, (reader.id, reader))
        assert len(order) == len(blockers), "recipes form a cycle"
        return order

    def _step(self, recipe: Recipe) -> None:
        store, action = self.store, recipe.action
        self._make_room(recipe)
        inputs = {parent.id: self._input(parent) for parent in recipe.parents}
        if (scratch := action.overwrites) is not None:
            if scratch in self.fresh and scratch.pins == 1 and not self._is_wanted(scratch, recipe):
                scratch.release()
            else:
                inputs[scratch.id] = store.owner.copy_of(inputs[scratch.id])
        outputs = action(inputs)
        recipe.due = False
        store.replays += 1
        store.replay_flops += action.work[0]
        inexact = not action.exact or any(parent.inexact for parent in recipe.parents)
        for value in recipe.results():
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
        """Meet the limit, but for the inputs of the operator that is about to run."""
        store = self.store
        if store.dial is not None:
            store.dial.before_replay(recipe.name, recipe.action.work[2])
        if store.excess() > 0:
            inputs = sum(p.nbytes for p in recipe.parents if p in self.fresh and p.pins == 1)
            store.in_use += inputs
            try:
                store.owner.make_room()
            finally:
                store.in_use -= inputs

    def _input(self, value: Value) -> Storage:
        owner = self.store.owner
        if value.storage is None and value.packed is not None and value not in self.borrowed:
            self._admit(value, owner.unpacked(value), value.packed)
        storage = self.borrowed[value] if value.storage is None else value.storage
        if storage.nbytes() < value.nbytes:
            owner.refuse("resized", value)
        if not value.restored and value.is_stale():
            owner.refuse("modified", value)
        return storage

    def _admit(self, value: Value, storage: Storage, packed: Any) -> None:
        if value.checksum is not None and not (value.inexact or value.unchecked):
            found = self.store.checksum(storage)
            if type(found) is not int or found != value.checksum:
                self.store.owner.compare(value, found, packed)
        value.storage, value.restored = storage, True
        value.charge()
        self.fresh.add(value)

    def _is_wanted(self, value: Value, besides: Recipe | None = None) -> bool:
        """Whether backward will come back for `value` after this replay."""
        saves = value.saved()
        if saves is not None and not saves.is_spent(self.store.backward):
            return True
        return is_awaited(value, besides)

    def _retire(self, value: Value) -> None:
        """The replay is done with `value`: keep it for later, or let it go."""
        self.borrowed.pop(value, None)
        if value in self.fresh and value.storage is not None:
            self.fresh.remove(value)
            if value is not self.target and not self._is_wanted(value):
                self.store.drop(value)
            elif value.lineage is not None and value.packed is None:
                value.lineage.advance(self.store, value)
        if value.charged:
            value.touch()

    def _clean_up(self) -> None:
        for value, count in self.pins.items():
            value.pins -= count
        left = [value for value, count in self.pins.items() if count]
        for value in sorted({*left, *self.fresh}, key=lambda value: value.id):
            self._retire(value)
