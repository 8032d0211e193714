"""Reading off autograd's graph what the engine learns by watching operators."""

import functools
import gc
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from retape._torch.saved_slots import node_number, node_of, packed_objects
from retape.saved.info import Tags

TAGS = "retape tags"
_VIEWS = frozenset(
    [
        "Alias",
        "AsStrided",
        "Expand",
        "Permute",
        "ReshapeAlias",
        "Select",
        "Slice",
        "Split",
        "SplitWithSizes",
        "Squeeze",
        "T",
        "Transpose",
        "Unbind",
        "UnsafeView",
        "Unsqueeze",
        "View",
    ]
)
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


def note_tag(tensor: torch.Tensor, name: str, fields: dict[str, Any]) -> None:
    node = node_of(tensor)
    if node is not None:
        node.metadata.setdefault(TAGS, {})[name] = fields


def tags_of(node: Any) -> Tags:
    """Return the tags on the results of `node`."""
    return {} if node is None else dict(node.metadata.get(TAGS, {}))


def inherited_tags(node: Any) -> Tags:
    """Return the tags of the nearest tensor that the result of `node` is a copy of."""
    copied = False
    for _ in range(_LONGEST_CHAIN):
        if node is None:
            break
        if copied and tags_of(node):
            return tags_of(node)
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
    return not any(getattr(packed, "shape", ()) for packed in others)


class NodeWalker:
    """Finds the nodes that were made since it last looked, from the tensors that lead to them."""

    def __init__(self, first: int, visit: Callable[[Any], None]) -> None:
        self._first, self._visit = first, visit
        self._seen: set[int] = set()

    def walk(self, tensors: Iterable[torch.Tensor]) -> None:
        stack = [node_of(tensor) for tensor in tensors]
        while stack:
            node = stack.pop()
            if node is None or hasattr(node, "variable"):
                continue
            number = node_number(node)
            if number >= self._first and number not in self._seen:
                self._seen.add(number)
                self._visit(node)
                stack += _sources(node)


def live_tensors(generation: int) -> Iterator[torch.Tensor]:
    """The last nodes of a block lead only to tensors that the user's code holds, such as a loss."""
    return (item for item in gc.get_objects(generation) if type(item) is torch.Tensor)
