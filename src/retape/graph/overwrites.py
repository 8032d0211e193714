"""Notices a Function whose backward writes over what it saved, and so can run only once.

Fused kernels do that to save memory, through pointers that raise no version. A stream runs backward
through a step several times without the user asking for `retain_graph`, so it has to look.
"""

from contextlib import ExitStack
from functools import partial

import torch

from retape._core.errors import RetapeError
from retape._torch import aliases, edges
from retape._torch.edges import Grads, Node
from retape.graph.hooks import held_by


def watch_for_overwrites(roots: list[Node], stack: ExitStack) -> list[Node]:
    """Return a list that gains each such node as it runs, until `stack` closes."""
    found: list[Node] = []
    for node in filter(edges.is_python_function, edges.walk(roots)):
        _watch(node, found, stack)
    return found


def _watch(node: Node, found: list[Node], stack: ExitStack) -> None:
    checksums = []

    def note(*_: Grads) -> None:
        saved = map(held_by, edges.saved_slots(node))
        for held in (*saved, *edges.attributes(node)):
            # Integers and bytes may be a kernel's scratch space, which it is free to write to.
            if isinstance(held, torch.Tensor) and held.is_floating_point() and held.itemsize > 1:
                checksums.append((held, aliases.checksum(held)))

    def compare(*_: Grads) -> None:
        if any(aliases.differs_from(tensor, checksum) for tensor, checksum in checksums):
            node.register_prehook(partial(_refuse, node.name()))
            found.append(node)

    stack.enter_context(node.register_prehook(note))
    stack.enter_context(node.register_hook(compare))


def _refuse(name: str, grads: Grads) -> None:
    if edges.any_nonzero(grads):
        raise RetapeError(
            f"Backward reached {name} again, whose earlier run wrote over a tensor that it had "
            "saved, so this gradient would be wrong. Turn off its in-place mode, or run it under "
            "checkpoint, which makes the tensor anew for each pass."
        )
