"""The weights of a graph that must survive their update.

Autograd saves a weight by reference. Before weights can change, the graph is "frozen": each saved
weight is copied, and its saves are pointed at the copy, which lives exactly as long as they do.
sweep.py and hooks.py are the two ways of finding those saves. Both know a weight by its storage,
because what gets saved is often a view or, in compiled code, a detached alias.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from retape._torch import aliases
from retape._torch.storage import version


@contextmanager
def copying() -> Iterator[None]:
    """A context for copying weights, or writing copies back."""
    # Copies outlive the block, so they must not be inference tensors. A Tape would take the making
    # of them for a write to the weight.
    with torch.inference_mode(False), torch.no_grad(), aliases.without_modes():
        yield


class Weights:
    """The leaves that have been seen so far, and the latest copy of each."""

    def __init__(self) -> None:
        self._leaves: dict[int, weakref.ref[torch.Tensor]] = {}  # By id.
        self._versions: list[tuple[weakref.ref[torch.Tensor], int]] = []
        self._copies: weakref.WeakValueDictionary[int | None, torch.UntypedStorage]
        self._copies = weakref.WeakValueDictionary()
        self._pinned: list[tuple[weakref.ref[torch.Tensor], int, torch.Tensor]] = []

    def __contains__(self, leaf: torch.Tensor) -> bool:
        known = self._leaves.get(id(leaf))
        return known is not None and known() is leaf

    def add(self, leaves: Iterable[torch.Tensor]) -> bool:
        """Regard `leaves` as weights. Return whether any of them is new."""
        new = False
        for leaf in leaves:
            if leaf not in self:
                self._leaves[id(leaf)], new = weakref.ref(leaf), True
        return new

    def all(self) -> list[torch.Tensor]:
        """Return the weights that still exist."""
        alive = [leaf for ref in self._leaves.values() if (leaf := ref()) is not None]
        if len(alive) < len(self._leaves):
            self._leaves = {id(leaf): weakref.ref(leaf) for leaf in alive}
        return alive

    def by_storage(self) -> dict[int, torch.Tensor]:
        """Return a weight for each storage that holds any now."""
        return {key: leaf for leaf in self.all() if (key := aliases.memory_key(leaf)) is not None}

    def written(self) -> bool:
        """Tell whether autograd has seen a write to a weight since `note_versions`."""
        pairs = ((ref(), old) for ref, old in self._versions)
        found = any(leaf is not None and version(leaf) != old for leaf, old in pairs)
        if found:
            self.expect_change()
        return found

    def note_versions(self) -> None:
        """Set the point that `written` compares with."""
        pairs = ((ref, ref()) for ref in self._leaves.values())
        self._versions = [(ref, version(leaf)) for ref, leaf in pairs if leaf is not None]

    def pin(self, hidden: bool) -> None:
        """Copy now the weights that may be saved, or all if steps have `hidden` their use."""
        with copying():
            self._pinned = [
                (weakref.ref(leaf), version(leaf), self.copy(leaf))
                for leaf in self.by_storage().values()
                if hidden or aliases.may_be_saved(leaf)
            ]

    def written_unseen(self) -> bool:
        """Tell whether a weight has changed since `pin` with no trace in its version."""
        with copying():
            for ref, old, memory in self._pinned:
                leaf = ref()
                if leaf is None or version(leaf) != old or aliases.memory_key(leaf) is None:
                    continue
                if not aliases.has_bytes(leaf, memory):
                    return True
        return False

    def unpin(self) -> None:
        self._pinned = []

    def expect_change(self) -> None:
        """Spare `copy` a comparison that would fail, and that makes a GPU wait."""
        self._copies.clear()

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the present bytes of the whole storage of `tensor`, in memory that stays so."""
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
