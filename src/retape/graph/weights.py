"""Saved-tensor hooks under which a graph survives an update of its weights.

Autograd saves a weight by reference. Before weights can change, `freeze` copies each one that was
saved and points its saves at the copy, which then lives exactly as long as they do.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from retape._core.errors import RetapeError
from retape._torch import aliases


class _Saved:
    """A packed tensor. It is detached, since a node that holds its own output is never freed."""

    __slots__ = ("__weakref__", "leaf", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, leaf: torch.Tensor | None) -> None:
        self.tensor = tensor.detach()
        self.version = aliases.version(tensor)
        self.leaf = leaf


class Weights:
    """The leaves that a graph has saved, and the latest copy of each."""

    def __init__(self) -> None:
        self.complete = False  # Whether a graph has been searched for its leaves yet.
        self._known: dict[int, weakref.ref[torch.Tensor]] = {}  # By storage.
        self._unfrozen: list[weakref.ref[_Saved]] = []
        self._prune_at = 1024
        self._versions: list[tuple[weakref.ref[torch.Tensor], int]] = []
        self._copies: weakref.WeakValueDictionary[int, torch.UntypedStorage]
        self._copies = weakref.WeakValueDictionary()

    def add(self, leaves: Iterable[torch.Tensor]) -> None:
        """Regard `leaves` as weights, and so every tensor that shares their memory."""
        for leaf in leaves:
            key = aliases.memory_key(leaf)
            if key is not None:
                self._known[key] = weakref.ref(leaf)

    def may_own(self, tensor: torch.Tensor) -> bool:
        """Tell whether `tensor`, which needs no gradient, could be a detached weight."""
        if not self.complete:
            return tensor.is_floating_point() or tensor.is_complex()
        return aliases.memory_key(tensor) in self._known

    def watch(self, saved: _Saved) -> None:
        """Have the next `freeze` look at `saved`."""
        self._unfrozen.append(weakref.ref(saved))
        if len(self._unfrozen) > self._prune_at:
            self._unfrozen = [ref for ref in self._unfrozen if ref() is not None]
            self._prune_at = 2 * len(self._unfrozen) + 1024

    def written(self) -> bool:
        """Tell whether autograd has seen a write to a weight since the last `freeze`."""
        pairs = ((ref(), version) for ref, version in self._versions)
        return any(leaf is not None and aliases.version(leaf) != old for leaf, old in pairs)

    def freeze(self, updating: bool) -> None:
        """Move all saved weights onto copies. `updating` says that they are about to change."""
        refs, self._unfrozen = self._unfrozen, []
        pending = [saved for ref in refs if (saved := ref()) is not None]
        self.add({id(s.leaf): s.leaf for s in pending if s.leaf is not None}.values())
        alive = [leaf for ref in self._known.values() if (leaf := ref()) is not None]
        self._known = {}
        self.add(alive)  # A weight may have died or moved, and its old key may be reused.
        if self.written():
            self._copies.clear()

        memories: dict[int, torch.Tensor] = {}
        frozen: dict[object, torch.Tensor] = {}
        # Copies outlive this call, so they must not be inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            for saved in pending:
                if aliases.version(saved.tensor) == saved.version:  # Else `unpack` will refuse it.
                    self._freeze_one(saved, memories, frozen)
        self._versions = [(weakref.ref(leaf), aliases.version(leaf)) for leaf in alive]
        if updating:
            self._copies.clear()

    def _freeze_one(
        self, saved: _Saved, memories: dict[int, torch.Tensor], frozen: dict[object, torch.Tensor]
    ) -> None:
        tensor = saved.tensor
        key = aliases.memory_key(tensor)
        if key is None and saved.leaf is not None:  # Sparse, nested or a subclass.
            saved.tensor = tensor.clone()
        elif key is not None and key in self._known:
            view = key, aliases.layout(tensor)
            if view not in frozen:
                with aliases.unobserved():  # A Tape would take `set_` for a write to the weight.
                    if key not in memories:
                        memories[key] = self._copy(key, aliases.all_bytes(tensor))
                    frozen[view] = aliases.same_view(tensor, memories[key])
            saved.tensor = frozen[view]
        saved.version, saved.leaf = aliases.version(saved.tensor), None

    def _copy(self, key: int, memory: torch.Tensor) -> torch.Tensor:
        # Backward passes with no update between them share one copy. Contents decide, since a
        # write through `.data` leaves no other trace.
        storage = self._copies.get(key)
        if storage is not None and storage.device == memory.device and not memory.is_meta:
            previous = memory.new_empty(0).set_(storage)
            if torch.equal(previous, memory):
                return previous
        copy = memory.clone()
        self._copies[key] = copy.untyped_storage()
        return copy


class Hooks:
    """Keeps saved weights for `weights`, and leaves all else to the hooks that were in force."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._outer = aliases.current_hooks()

    def pack(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad:
            leaf = aliases.trainable_leaf(tensor)
            suspect = leaf is not None
        else:  # Compiled code, for one, saves detached weights.
            leaf = None
            suspect = self._outer is None or self._weights.may_own(tensor)
        if not suspect and self._outer is not None:
            return self._outer[0](tensor)
        saved = _Saved(tensor, leaf)
        if suspect:
            self._weights.watch(saved)
        return saved

    def unpack(self, saved: Any) -> torch.Tensor:
        if type(saved) is not _Saved:
            assert self._outer is not None
            return self._outer[1](saved)
        tensor = saved.tensor
        if aliases.version(tensor) != saved.version:
            raise RetapeError(
                f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} that is needed for "
                "gradient computation has been modified by an inplace operation since it was "
                "saved. Write to a clone instead. If it is a weight, update it with an optimizer, "
                "or straight after the backward pass, when its old value has been kept."
            )
        return tensor
