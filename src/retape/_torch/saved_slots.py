"""Which packed objects an autograd node holds, and under which names."""

from collections.abc import Iterator
from typing import Any

import torch

_PREFIX = "_raw_saved_"
_attributes: dict[type, tuple[str, ...]] = {}


def node_of(tensor: torch.Tensor) -> Any:
    """Return `tensor.grad_fn`, or None for a view that autograd would refuse to use."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def node_number(node: Any) -> int:
    """Return the position of `node` among those that its thread has made."""
    return int(node._sequence_nr())


def packed_objects(node: Any) -> Iterator[tuple[str, object]]:
    """Yield (slot, what the pack hook returned) for each save of `node`, unpacking nothing."""
    names = _attributes.get(type(node))
    if names is None:
        names = tuple(name for name in dir(type(node)) if name.startswith(_PREFIX))
        if not isinstance(node, torch.autograd.function.BackwardCFunction):
            _attributes[type(node)] = names  # a Function's class may be made per call
    for name in names:
        try:
            saved = getattr(node, name)
        except RuntimeError:  # released by a backward pass
            return
        slot = name.removeprefix(_PREFIX)
        if isinstance(saved, tuple):
            for index, item in enumerate(saved):
                if item is not None:
                    yield f"{slot}[{index}]", item.data
        elif saved is not None:
            yield slot, saved.data
