"""Moves saved weights onto copies with saved-tensor hooks, where the C++ walk cannot.

That is without the extension, and under the hooks of an enclosing block such as a Tape, which would
hide the weights from the walk. Hooks cost several microseconds for each saved tensor, so the walk
in weights.py is used everywhere else.
"""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from retape._core.errors import RetapeError
from retape._core.layout import Layout, layout_of
from retape._torch import aliases, edges
from retape._torch.edges import Node
from retape._torch.storage import Kind, version
from retape.graph.weights import Weights

_SEARCHED = "retape.searched"
_PRUNE_EVERY = 1024


class _Saved:
    """A packed tensor. It is detached, since a node that holds its own output is never freed."""

    __slots__ = ("__weakref__", "is_weight", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, is_weight: bool) -> None:
        self.tensor = tensor.detach()
        self.version = version(tensor)
        self.is_weight = is_weight


class WeightHooks:
    """Packs what may be a weight, and leaves all else to the outer hooks, if there are any."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._storages: set[int] | None = None  # Of the weights, once a graph has been searched.
        self._unmoved: list[weakref.ref[_Saved]] = []
        self._prune_at = _PRUNE_EVERY

    def installed(self) -> AbstractContextManager[None]:
        """Return a context in which these hooks are on top of those that are in force now."""
        outer = aliases.current_hooks()
        top = None if outer is None else _layer_of(outer[1])
        if top is not None and top.hooks is self:
            return nullcontext()
        layer = _Layer(self, outer)
        return torch.autograd.graph.saved_tensors_hooks(layer.pack, layer.unpack)

    @property
    def has_searched(self) -> bool:
        return self._storages is not None

    def search(self, starts: list[Node]) -> None:
        """Find the weights behind `starts`, which may be saved only detached or by other hooks."""
        self._weights.add(edges.leaves(edges.walk(starts)))
        self._storages = set(self._weights.by_storage())

    def pack_weight(self, tensor: torch.Tensor) -> _Saved | None:
        """Pack `tensor` if it may be a weight, or share the memory of one."""
        if tensor.grad_fn is not None and edges.in_backward():
            self._search_recomputed(tensor.grad_fn)
        leaf = aliases.trainable_leaf(tensor)
        if leaf is not None:
            self._weights.add([leaf])
        elif not self._may_be_detached_weight(tensor):
            return None
        return self.pack(tensor, is_weight=leaf is not None)

    def pack(self, tensor: torch.Tensor, is_weight: bool = False) -> _Saved:
        """Pack `tensor`, so that `move_saves` can move it if it turns out to be a weight."""
        saved = _Saved(tensor, is_weight)
        if is_weight or not tensor.requires_grad:
            self._unmoved.append(weakref.ref(saved))
        if len(self._unmoved) > self._prune_at:
            self._unmoved = [ref for ref in self._unmoved if ref() is not None]
            self._prune_at = 2 * len(self._unmoved) + _PRUNE_EVERY
        return saved

    def move_saves(self) -> None:
        """Point at copies the weights that have been packed since the last call."""
        refs, self._unmoved = self._unmoved, []
        if not refs:
            return
        storages = set(self._weights.by_storage())
        if self.has_searched:
            self._storages = storages
        copies: dict[int, torch.Tensor] = {}
        views: dict[tuple[int, Layout], torch.Tensor] = {}
        for ref in refs:
            saved = ref()
            if saved is None or version(saved.tensor) != saved.version:
                continue  # Backward will report the write.
            tensor = saved.tensor
            key = aliases.memory_key(tensor)
            if saved.is_weight and not aliases.is_plain(tensor):
                saved.tensor = tensor.clone()
            elif key is not None and key in storages:
                if key not in copies:
                    copies[key] = self._weights.copy(tensor)
                layout = layout_of(tensor, Kind(tensor.is_conj(), tensor.is_neg(), True))
                if (key, layout) not in views:
                    views[key, layout] = layout.on(copies[key].untyped_storage())
                saved.tensor = views[key, layout]
            saved.version = version(saved.tensor)

    def _search_recomputed(self, start: Node) -> None:
        """Find the weights of a reentrant checkpoint, which has no graph until backward."""
        for node in edges.walk([start], lambda node: _SEARCHED in node.metadata):
            if edges.is_accumulator(node):
                self._weights.add([node.variable])
            else:
                node.metadata[_SEARCHED] = True

    def _may_be_detached_weight(self, tensor: torch.Tensor) -> bool:
        if tensor.requires_grad:
            return False
        if self._storages is None:
            return tensor.is_floating_point() or tensor.is_complex()
        return aliases.memory_key(tensor) in self._storages


class _Layer:
    """`WeightHooks` on top of one pair of outer hooks, whose packed objects pass unwrapped."""

    def __init__(self, hooks: WeightHooks, outer: aliases.Hooks | None) -> None:
        self.hooks = hooks
        self._outer = outer

    def pack(self, tensor: torch.Tensor) -> Any:
        saved = self.hooks.pack_weight(tensor)
        if saved is not None:
            return saved
        return self.hooks.pack(tensor) if self._outer is None else self._outer[0](tensor)

    def unpack(self, saved: Any) -> torch.Tensor:
        if type(saved) is not _Saved and self._outer is not None:
            return self._outer[1](saved)
        tensor: torch.Tensor = saved.tensor
        if version(tensor) != saved.version:  # Any hook switches off autograd's own check.
            raise RetapeError(
                f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} that is needed for "
                "gradient computation has been modified by an inplace operation since it was "
                "saved. Write to a clone instead. If it is a weight, update it with an optimizer, "
                "or straight after the backward pass, when its old value has been kept."
            )
        return tensor


def has_other_hooks(slot: Any) -> bool:
    """Tell whether a node's slot was packed by hooks from elsewhere, which may hide a weight."""
    return slot.unpack_hook is not None and _layer_of(slot.unpack_hook) is None


def under_other_hooks() -> bool:
    """Tell whether a tensor that is saved now would go first to hooks from elsewhere."""
    hooks = aliases.current_hooks()
    return hooks is not None and _layer_of(hooks[1]) is None


def held_by(slot: Any) -> object:
    """Return what a node's slot holds, without running a hook. Other hooks give None."""
    if has_other_hooks(slot):
        return None
    return slot.data.tensor if type(slot.data) is _Saved else slot.data


def _layer_of(unpack: object) -> _Layer | None:
    owner = getattr(unpack, "__self__", None)
    return owner if isinstance(owner, _Layer) else None
