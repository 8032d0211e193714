"""Which packed objects an autograd node holds, and under which names."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

_PREFIX = "_raw_saved_"


def node_of(tensor: torch.Tensor) -> Any:
    """Return `tensor.grad_fn`, or None for a view that autograd would refuse to use."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def node_number(node: Any) -> int:
    """Return the position of `node` among those that its thread has made."""
    return int(node._sequence_nr())


def saved_fields(node: Any) -> dict[str, Any]:
    """Return what `node` has saved, by name: a slot, a tuple of slots, or None."""
    is_function = isinstance(node, torch.autograd.function.BackwardCFunction)
    kind: Any = type(node)
    fields = {}
    for name in ("tensors",) if is_function else _field_names(kind):
        try:
            fields[name] = getattr(node, _PREFIX + name)
        except RuntimeError:  # A list that a backward pass has freed.
            fields[name] = ()
    return fields


@functools.cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(_PREFIX) for name in dir(kind) if name.startswith(_PREFIX))


def packed_objects(node: Any) -> Iterator[tuple[str, object]]:
    """Yield (slot, what the pack hook returned) for each save of `node`, unpacking nothing."""
    for name, saved in saved_fields(node).items():
        if isinstance(saved, tuple):
            for index, item in enumerate(saved):
                if item is not None:
                    yield f"{name}[{index}]", item.data
        elif saved is not None:
            yield name, saved.data
