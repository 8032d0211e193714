"""Notices a Function whose backward writes over what it saved, and so can run only once.

Fused kernels do that to save memory, through pointers that raise no version. A stream runs backward
through a step several times without the user asking for `retain_graph`, so it has to look.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from retape._core.errors import RetapeError
from retape._torch import aliases, edges
from retape._torch.edges import Node
from retape.graph.hooks import held_by
from retape.graph.weights import copying


class Overwrites:
    """Watches the first backward pass, and the later ones only if that found such a Function."""

    def __init__(self) -> None:
        self._has_watched = self._has_found = False

    @contextmanager
    def watching(self, roots: list[Node]) -> Iterator[None]:
        """Make each node that overwrites its tensors in this block raise if it is run again."""
        spoiled: list[Node] = []
        with ExitStack() as stack:
            if self._has_found or not self._has_watched:
                for node in filter(edges.is_python_function, edges.walk(roots)):
                    _watch(node, spoiled, stack)
            yield
        for node in spoiled:
            node.register_prehook(partial(_refuse, node.name()))
        self._has_watched, self._has_found = True, self._has_found or bool(spoiled)


def _watch(node: Node, spoiled: list[Node], stack: ExitStack) -> None:
    before: list[tuple[torch.Tensor, str | None]] = []

    def note(*_: Any) -> None:
        held = [*map(held_by, edges.saved_slots(node)), *edges.attributes(node)]
        before[:] = [(x, _fingerprint(x)) for x in held if isinstance(x, torch.Tensor)]

    def compare(*_: Any) -> None:
        if any(old and _fingerprint(x) not in (old, None) for x, old in before):
            spoiled.append(node)

    stack.enter_context(node.register_prehook(note))
    stack.enter_context(node.register_hook(compare))


def _fingerprint(tensor: torch.Tensor) -> str | None:
    """Summarize the values without copying them, as text so that NaN equals itself."""
    is_real = tensor.is_floating_point() and tensor.element_size() > 1
    if not is_real or tensor.is_meta or aliases.memory_key(tensor) is None:
        return None
    with copying():
        return repr((tensor.sum().item(), torch.linalg.vector_norm(tensor).item()))


def _refuse(name: str, grads: tuple[torch.Tensor | None, ...]) -> None:
    if any(grad is not None and grad.any() for grad in grads):
        raise RetapeError(
            f"Backward reached {name} again, whose earlier run wrote over a tensor that it had "
            "saved, so this gradient would be wrong. Turn off its in-place mode, or run it under "
            "checkpoint, which makes the tensor anew for each pass."
        )
