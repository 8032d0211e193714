"""Finds saved weights by walking the new part of a graph in C++. The forward pass pays nothing.

A walk misses nodes that neither the state nor the loss depends on yet, such as a loss that is kept
for a later backward. They betray themselves by still holding a weight after the walk. A spare copy
is then kept, with the sequence number below which nodes ran with it, for a later walk to use.
"""

from types import ModuleType
from typing import NamedTuple

import torch

from retape._torch import aliases, edges, modes
from retape._torch.edges import Node
from retape._torch.storage import version
from retape.graph.weights import Weights


class _Spare(NamedTuple):
    step: int
    key: int
    storage: torch.UntypedStorage  # Held so that no other storage can come to have its key.
    boundary: int
    version: int
    memory: torch.Tensor


class Sweeper:
    """Moves the saved weights of a graph onto copies."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._spares: list[_Spare] = []

    def freeze(self, cpp: ModuleType, starts: list[Node], stops: list[Node], step: int) -> bool:
        """Freeze from `starts` back to `stops`. Return whether a weight may have been hidden."""
        sweep = cpp.Sweep(starts, stops, edges.describe_saved)
        self._weights.add(sweep.leaves)
        storages = self._weights.by_storage()
        earlier: dict[int, list[tuple[int, int, torch.Tensor]]] = {key: [] for key in storages}
        for spare in self._spares:
            if spare.key in earlier:
                earlier[spare.key].append((spare.boundary, spare.version, spare.memory))
        sweep.move(earlier, self._weights.copy)
        opaque: bool = sweep.opaque
        del sweep  # It holds the leaves, which would count as saved.

        boundary = modes.sequence_number()
        for key, leaf in storages.items():
            covered = earlier[key] and earlier[key][-1][0] == boundary
            if not covered and aliases.may_be_saved(leaf):
                found = leaf.untyped_storage(), boundary, version(leaf)
                self._spares.append(_Spare(step, key, *found, self._weights.copy(leaf)))
        return opaque

    def drop_before(self, step: int) -> None:
        """Free the spare copies that only steps before `step` can have run with."""
        while self._spares and self._spares[0].step < step:
            del self._spares[0]
