"""One level of torch's pytree registry, so that containers registered there work here too."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils import _pytree

Rebuild = Callable[[Iterable[Any], Any], Any]


def split_registered(node: object) -> tuple[list[Any], Any, Rebuild] | None:
    """Return a registered container's children, context and constructor, or None."""
    entry = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(node))
    if entry is None:
        return None
    children, context = entry.flatten_fn(node)
    return children, context, entry.unflatten_fn
