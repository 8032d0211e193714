"""Chains of values that are rebuilt from one another."""

from collections import deque

from retape.saved.runtime.engine import Store, Value

_LONGEST_SEARCH = 64


class Lineage:
    """Only the last few values that were rebuilt stay in memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._recent: deque[int] = deque()

    def advance(self, store: Store, value: Value) -> None:
        """Make `value` the place that the chain continues from, and drop what is behind it."""
        if _outlives_ancestors(value):
            value.sever()
        self._recent.append(value.id)
        while len(self._recent) > self.capacity:
            stale = store.value(self._recent.popleft())
            if stale is not None and stale is not value and stale.recipe and not stale.pins:
                store.drop(stale)


def _outlives_ancestors(value: Value) -> bool:
    """Whether the newer buffers that `value` was undone from are needed for nothing else."""
    for _ in range(_LONGEST_SEARCH):
        if value.recipe is None:
            return True
        newer = [parent for parent in value.recipe.parents if parent.lineage is value.lineage]
        if len(newer) != 1:
            return False
        value = newer[0]
        if value.saved() is not None or len(value.dependents()) > 1:
            return False
    return False
