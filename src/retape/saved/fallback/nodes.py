"""Reading off autograd's graph what the engine learns by watching operators."""

import functools
import gc
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from retape._torch import modes
from retape._torch.call_stack import is_checkpoint_saving
from retape._torch.saved_slots import node_number, node_of, packed_objects
from retape.saved.fallback.saves import Save
from retape.saved.info import Tags

_VIEWS = {
    "Alias",
    "AsStrided",
    "Expand",
    "Permute",
    "ReshapeAlias",
    "Select",
    "Slice",
    "Split",
    "T",
}
_VIEWS |= {"SplitWithSizes", "Squeeze", "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View"}
_COPIES = frozenset({"Clone", "ConstantPadNd", "Repeat", "ToCopy"})
_SCALINGS = frozenset({"Div", "Mul"})
_LONGEST_CHAIN = 16


def _kind(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", type(node).__name__)


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


@functools.cache
def _operator_name(kind: str) -> str:
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind).lower()
    # The underscore comes first, since "softmax" has no node of its own and "_softmax" has.
    hidden = f"_{name}" if name in ("softmax", "log_softmax") else name
    found = (f"aten.{op}" for op in (hidden, f"_{name}") if hasattr(torch.ops.aten, op))
    return next(found, kind)


def producer_of(tensor: torch.Tensor) -> str | None:
    """Name the operator that made the storage, if it left a node."""
    node = node_of(tensor)
    while node is not None and _kind(node) in _VIEWS:
        node = next(iter(_sources(node)), None)
    return None if node is None or hasattr(node, "variable") else _operator_name(_kind(node))


def is_being_made(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is an output of the node whose saves are being packed."""
    node = node_of(tensor)
    is_newest = node is not None and node_number(node) + 1 >= modes.sequence_number()
    return is_newest and not is_checkpoint_saving()


def _tags_of(node: Any) -> Tags:
    """Return the dictionary that holds the tags on the results of `node`."""
    tags: Tags = node.metadata.setdefault("retape tags", {})
    return tags


def note_tag(tensor: torch.Tensor, name: str, fields: dict[str, Any]) -> None:
    node = node_of(tensor)
    if node is not None:
        _tags_of(node)[name] = fields


def inherited_tags(tensor: torch.Tensor) -> Tags:
    """Return the tags of the nearest tensor that `tensor` is a copy of."""
    node, copied = node_of(tensor), False
    for _ in range(_LONGEST_CHAIN):
        if node is None:
            break
        if copied and _tags_of(node):
            return dict(_tags_of(node))
        is_copy = _kind(node) in _COPIES or _scales_by_a_number(node)
        if not (is_copy or _kind(node) in _VIEWS):
            break
        copied |= is_copy
        node = next(iter(_sources(node)), None)
    return {}


def _scales_by_a_number(node: Any) -> bool:
    if _kind(node) not in _SCALINGS or len(_sources(node)) != 1:
        return False
    others = [packed for slot, packed in packed_objects(node) if slot == "other"]
    return not any(getattr(x.info if isinstance(x, Save) else x, "shape", ()) for x in others)


class ConsumerSearch:
    """Fills in the consumer of each save, by walking the nodes that a block has made."""

    def __init__(self) -> None:
        self._first = modes.sequence_number()
        self._seen: set[int] = set()

    def search_from(self, tensors: Iterable[torch.Tensor]) -> None:
        stack = [node_of(tensor) for tensor in tensors]
        while stack:
            node = stack.pop()
            if node is None or hasattr(node, "variable"):
                continue
            number = node_number(node)
            if number < self._first or number in self._seen:
                continue
            self._seen.add(number)
            stack += _sources(node)
            consumer = type(node).__name__
            for slot, save in packed_objects(node):
                if isinstance(save, Save):
                    save.info = replace(save.info, consumer=consumer, slot=slot, node=number)
                    save.consumer_tags = _tags_of(node)

    def search_for(self, saves: list[Save]) -> None:
        """Only tensors that the user's code holds, such as a loss, lead to a block's last nodes."""
        for generation in range(3):
            if any(save.info.node is None for save in saves):
                self.search_from(x for x in gc.get_objects(generation) if type(x) is torch.Tensor)
