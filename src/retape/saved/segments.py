"""Connected stretches of dropped tensors, which one replay brings back together.

Union-find keeps their totals, as in Dynamic Tensor Rematerialization (Kirisame et al. 2021,
arXiv 2006.09616), so that scoring a tensor looks at its neighbours and no further.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from retape.saved.values import Recipe, Value

# Masks, position tables and casts of weights feed every layer, and are quick to remake. Letting
# them join their readers would turn the whole model into one segment.
_SHALLOW = 24
_MOST_READERS = 16


class Segment:
    __slots__ = ("cost", "dissolved", "nbytes", "parent")

    def __init__(self) -> None:
        self.cost = 0.0
        self.nbytes = 0
        self.parent: Segment | None = None
        self.dissolved = False
        """A replay has run through it, so its totals no longer mean anything."""

    def root(self) -> Segment:
        node = self
        while node.parent is not None:
            node.parent = node.parent.parent or node.parent
            node = node.parent
        return node


class Survey(NamedTuple):
    """What dropping a value would add to the backward pass."""

    recipes: list[Recipe]
    """Those that nothing else needs so far."""
    cost: float
    neighbours: set[Segment]
    """The segments that it would join."""


def survey(value: Value, limit: float = float("inf")) -> Survey:
    """Look upstream through at most `limit` recipes, and one step downstream."""
    assert value.recipe is not None
    recipes: list[Recipe] = []
    cost = 0.0
    touched: list[Segment] = []
    seen = {value.recipe}
    stack = [value.recipe]
    while stack and len(recipes) < limit:
        recipe = stack.pop()
        if recipe.segment is not None:
            if _joins(recipe):
                touched.append(recipe.segment)
            continue
        recipes.append(recipe)
        cost += recipe.cost()
        for parent in recipe.parents:
            if parent.storage is not None or parent.packed is not None:
                continue
            if (source := parent.recipe) is not None and not source.inverse and source not in seen:
                seen.add(source)
                stack.append(source)
    if value.readers and _joins(value.recipe):
        for reader in itertools.islice(value.dependents(), _MOST_READERS):
            if reader.segment is not None:
                touched.append(reader.segment)
    neighbours = set()
    for segment in touched:
        if not (root := segment.root()).dissolved:
            neighbours.add(root)
    return Survey(recipes, cost, neighbours)


def schedule(value: Value) -> None:
    """Note that `value` has been dropped, and will be replayed."""
    found = survey(value)
    merged = Segment()
    merged.cost, merged.nbytes = found.cost, value.nbytes
    for segment in found.neighbours:
        segment.parent = merged
        merged.cost += segment.cost
        merged.nbytes += segment.nbytes
    for recipe in found.recipes:
        recipe.segment = merged


def _joins(recipe: Recipe) -> bool:
    return recipe.depth > _SHALLOW or sum(1 for _ in _readers(recipe)) <= 3


def _readers(recipe: Recipe) -> itertools.islice[Recipe]:
    return itertools.islice((r for value in recipe.results() for r in value.dependents()), 4)
