"""The weights of a graph, and the copies that let it outlive their update.

Autograd saves a weight by reference. Before weights can change, the C++ extension walks the new
part of the graph and points each saved weight at a copy, which lives as long as those saves do.
A weight is known by its storage, because what is saved is often a view or a detached alias.

A walk misses the nodes that neither the state nor the loss depends on yet, such as those of a loss
that is kept for a later backward pass. If a weight still has other owners after the walk, a spare
copy is therefore kept for a later walk to use.
"""

import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

import torch

from retape._torch import aliases, edges, modes
from retape._torch.edges import Node
from retape._torch.storage import version

Tensor = torch.Tensor


class _Spare(NamedTuple):
    step: int
    key: int
    storage: torch.UntypedStorage  # Held so that no other storage can come to have its key.
    boundary: int  # The nodes numbered below this ran with the copy's value.
    version: int
    memory: Tensor


class Weights:
    """The leaves that have been seen so far, and the latest copy of each."""

    def __init__(self) -> None:
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._versions: dict[int, int] = {}  # By id, as are the leaves.
        self._copies: weakref.WeakValueDictionary[int | None, torch.UntypedStorage]
        self._copies = weakref.WeakValueDictionary()
        self._spares: list[_Spare] = []
        self._in_use: dict[Tensor, tuple[int, Tensor | None]] = {}  # With version and checksum.

    def __contains__(self, leaf: Tensor) -> bool:
        return id(leaf) in self._leaves

    def add(self, leaves: Iterable[Tensor]) -> bool:
        """Regard `leaves` as weights. Return whether any of them is new."""
        new = [leaf for leaf in leaves if leaf not in self]
        for leaf in new:
            self._leaves[id(leaf)], self._versions[id(leaf)] = leaf, version(leaf)
        return bool(new)

    def all(self) -> list[Tensor]:
        return list(self._leaves.values())

    def by_storage(self) -> dict[int, Tensor]:
        """Return a weight for each storage that holds any now."""
        keyed = ((aliases.memory_key(leaf), leaf) for leaf in self.all())
        return {key: leaf for key, leaf in keyed if key is not None}

    def poll_writes(self) -> bool:
        """Tell whether autograd has seen a write to a weight since the last call."""
        before = self._versions
        self._versions = {key: version(leaf) for key, leaf in self._leaves.items()}
        is_written = any(before[key] != count for key, count in self._versions.items())
        if is_written:
            self.expect_change()
        return is_written

    def mark_in_use(self, leaves: Iterable[Tensor], even_unsaved: bool) -> None:
        """Note the values of `leaves`, which a step has run with, and which have no copy yet."""
        for leaf in leaves:
            if leaf in self._in_use or aliases.memory_key(leaf) is None:
                continue
            if even_unsaved or aliases.may_be_saved(leaf):
                self._in_use[leaf] = version(leaf), aliases.checksum(leaf)

    def is_written_in_use(self) -> bool:
        """Tell whether autograd has seen a write to a weight since `mark_in_use`."""
        return any(version(leaf) != count for leaf, (count, _) in self._in_use.items())

    def end_use(self) -> bool:
        """Forget `mark_in_use`. Return whether a weight has changed behind autograd's back."""
        in_use, self._in_use = self._in_use, {}
        return any(
            leaf in self and version(leaf) == count and aliases.differs_from(leaf, checksum)
            for leaf, (count, checksum) in in_use.items()
        )

    def expect_change(self) -> None:
        """Spare `copy` a comparison that would fail, and that makes a GPU wait."""
        self._copies.clear()

    def copy(self, tensor: Tensor) -> Tensor:
        """Return a copy of the whole storage of `tensor`, as bytes."""
        key, memory = aliases.memory_key(tensor), aliases.all_bytes(tensor)
        # Backward passes with no update between them share one copy. Contents decide, since a
        # write through `.data` leaves no other trace.
        storage = self._copies.get(key)
        if storage is not None and storage.device == memory.device and not memory.is_meta:
            previous = memory.new_empty(0).set_(storage)
            if aliases.has_bytes(tensor, previous):
                return previous
        copy = memory.clone()
        self._copies[key] = copy.untyped_storage()
        return copy

    def move_saves(self, cpp: ModuleType, starts: list[Node], stops: list[Node], step: int) -> bool:
        """Point at copies the weights that are saved from `starts` back to `stops`.

        Return whether some node may read a weight in a way that the walk cannot see.
        """
        sweep = cpp.Sweep(starts, stops, edges.describe_saved)
        self.add(sweep.leaves)
        storages = self.by_storage()
        earlier: dict[int, list[tuple[int, int, Tensor]]] = {key: [] for key in storages}
        for spare in self._spares:
            if spare.key in earlier:
                earlier[spare.key].append((spare.boundary, spare.version, spare.memory))
        sweep.move(earlier, self.copy)
        is_opaque: bool = sweep.opaque
        del sweep  # It holds the leaves, which would count as saved.

        boundary = modes.sequence_number()
        for key, leaf in storages.items():
            has_spare = earlier[key] and earlier[key][-1][0] == boundary
            if not has_spare and aliases.may_be_saved(leaf):
                storage, memory = leaf.untyped_storage(), self.copy(leaf)
                self._spares.append(_Spare(step, key, storage, boundary, version(leaf), memory))
        return is_opaque

    def drop_before(self, step: int) -> None:
        """Free the spare copies that only steps before `step` can have run with."""
        while self._spares and self._spares[0].step < step:
            del self._spares[0]
