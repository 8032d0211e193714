"""Finds saved weights with saved-tensor hooks.

This way needs no C++, and keeps weights away from the hooks of an enclosing block such as a Tape.
It costs several microseconds for each saved tensor, so sweep.py is used wherever it can be.
"""

import weakref
from typing import Any

import torch

from retape._core.errors import RetapeError
from retape._core.layout import layout_of
from retape._torch import aliases, edges
from retape._torch.edges import Node
from retape._torch.storage import Kind, version
from retape.graph.weights import Weights

_SEARCHED = "retape.searched"


class _Saved:
    """A packed tensor. It is detached, since a node that holds its own output is never freed."""

    __slots__ = ("__weakref__", "is_weight", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, is_weight: bool) -> None:
        self.tensor = tensor.detach()
        self.version = version(tensor)
        self.is_weight = is_weight


class Hooks:
    """Packs what may be a weight, and leaves all else to the outer hooks, if there are any."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._storages: set[int] | None = None  # Unknown until a graph has been searched.
        self._unfrozen: list[weakref.ref[_Saved]] = []
        self._prune_at = 1024

    def install(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Return a context in which these hooks are on top of those that are in force now."""
        layer = _Layer(self, aliases.current_hooks())
        return torch.autograd.graph.saved_tensors_hooks(layer.pack, layer.unpack)

    @property
    def has_searched(self) -> bool:
        return self._storages is not None

    def search(self, starts: list[Node]) -> None:
        """Learn of the weights that are saved only detached, or only under other hooks."""
        self._weights.add(edges.leaves(edges.walk(starts)))
        self._storages = set(self._weights.by_storage())

    def claim(self, tensor: torch.Tensor, anything: bool) -> _Saved | None:
        """Pack `tensor` if it may be a weight. With `anything`, pack it in any case."""
        leaf = aliases.trainable_leaf(tensor)
        if tensor.grad_fn is not None and edges.in_backward():
            self._search_again(tensor.grad_fn)
        if leaf is not None:
            self._weights.add([leaf])
        elif tensor.requires_grad or not (anything or self._may_be_detached_weight(tensor)):
            return _Saved(tensor, False) if anything else None
        saved = _Saved(tensor, leaf is not None)
        self._unfrozen.append(weakref.ref(saved))
        if len(self._unfrozen) > self._prune_at:
            self._unfrozen = [ref for ref in self._unfrozen if ref() is not None]
            self._prune_at = 2 * len(self._unfrozen) + 1024
        return saved

    def _search_again(self, start: Node) -> None:
        """Learn of the weights of a reentrant checkpoint, which has no graph until backward."""
        for node in edges.walk([start], lambda node: _SEARCHED in node.metadata):
            if edges.is_accumulator(node):
                self._weights.add([node.variable])
            else:
                node.metadata[_SEARCHED] = True

    def _may_be_detached_weight(self, tensor: torch.Tensor) -> bool:
        if self._storages is None:
            return tensor.is_floating_point() or tensor.is_complex()
        return aliases.memory_key(tensor) in self._storages

    def freeze(self) -> None:
        """Move onto copies the weights that have been packed since the last call."""
        refs, self._unfrozen = self._unfrozen, []
        if not refs:
            return
        storages = set(self._weights.by_storage())
        if self.has_searched:
            self._storages = storages
        memories: dict[int, torch.Tensor] = {}
        views: dict[object, torch.Tensor] = {}
        for ref in refs:
            saved = ref()
            if saved is None or version(saved.tensor) != saved.version:
                continue  # Backward will report the write.
            tensor = saved.tensor
            key = aliases.memory_key(tensor)
            if saved.is_weight and not aliases.is_plain(tensor):
                saved.tensor = tensor.clone()
            elif key is not None and key in storages:
                if key not in memories:
                    memories[key] = self._weights.copy(tensor)
                layout = layout_of(tensor, Kind(tensor.is_conj(), tensor.is_neg(), True))
                if (key, layout) not in views:
                    views[key, layout] = layout.on(memories[key].untyped_storage())
                saved.tensor = views[key, layout]
            saved.version = version(saved.tensor)


class _Layer:
    """`Hooks` on top of one pair of outer hooks, whose packed objects pass through unwrapped."""

    def __init__(self, hooks: Hooks, outer: aliases.Hooks | None) -> None:
        self._hooks, self._outer = hooks, outer

    def pack(self, tensor: torch.Tensor) -> Any:
        saved = self._hooks.claim(tensor, anything=self._outer is None)
        return self._outer[0](tensor) if saved is None and self._outer else saved

    def unpack(self, saved: Any) -> torch.Tensor:
        if type(saved) is not _Saved and self._outer:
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


def held_by(slot: Any) -> object:
    """Return the tensor in a node's slot, without running a hook. Foreign hooks give None."""
    if is_foreign(slot.unpack_hook):
        return None
    return slot.data.tensor if type(slot.data) is _Saved else slot.data


def is_foreign(unpack: object) -> bool:
    """Tell whether `unpack` is an unpack hook from elsewhere, behind which a weight may hide."""
    return unpack is not None and not isinstance(getattr(unpack, "__self__", None), _Layer)
