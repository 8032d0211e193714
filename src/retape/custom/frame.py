"""`stash`, and the forward that it reports to."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from retape._core import pytree
from retape._core.errors import RetapeError, UsageError
from retape._torch.custom_function import versions
from retape._torch.tracing import untracked_effect
from retape.custom.signature import RESERVED, Forward


class Frame:
    """One run of a forward, which collects the stashed values that are `wanted`."""

    def __init__(self, forward: Forward, values: Sequence[Any], wanted: Collection[str]) -> None:
        self.forward = forward
        self.values = values
        self.wanted = wanted
        # By name: the value, its tensors, and their versions when it was stashed.
        self.stashed: dict[str, tuple[Any, list[torch.Tensor], list[int]]] = {}

    def run(self) -> Any:
        """Call the forward, and return its result."""
        forward, frames = self.forward, running.frames
        try:
            if is_dynamo_compiling():
                return self._run_compiled()
            frames.append(self)
            result = forward.invoke(forward.fn, *self.values)
            frames.pop()
        except BaseException:  # Ctrl-C may fall before or after either of those
            if frames and frames[-1] is self:
                frames.pop()
            raise
        return result

    def _run_compiled(self) -> Any:
        untracked_effect(lambda: running.frames.append(self))
        result = self.forward.invoke(self.forward.fn, *self.values)
        untracked_effect(lambda: running.frames.pop())
        return result

    def value(self, name: str) -> Any:
        """Return what was stashed under `name`."""
        value, tensors, before = self.stashed[name]
        if versions(tensors) != before:
            raise RetapeError(
                f"{self.forward.name} wrote to `{name}` in place after stashing it, so its rule "
                "would see the later value. Stash it after the last write, or stash a clone."
            )
        return value


class _Running(threading.local):  # torch.compile can trace this, but not a ContextVar
    def __init__(self) -> None:
        # A stack, changed in place: the compiler's guards misread a thread-local's own attributes.
        self.frames: list[Frame] = []


running = _Running()


def stash(**values: Any) -> None:
    """Offer intermediates of the running forward to its rules, which ask for them by name.

    It may be called several times, and from helpers on the same thread. The last value for a name
    wins. A rule gives a default to a name that is not always stashed.

    Args:
        **values: Tensors, containers of tensors or any other objects. One that no rule names is
            not kept.

    Example:
        ```python
        @retape.function
        def relu(x):
            retape.stash(positive=x > 0)
            return x.clamp(min=0)

        relu.backward(lambda grad, positive: {"x": grad * positive})
        ```
    """
    frames = running.frames
    if not frames:
        raise UsageError(
            "stash() was called outside the forward of a retape.function or CustomModule, or on "
            "another thread, so no rule could receive the values. Call it from the forward."
        )
    frame = frames[-1]
    for name, value in values.items():
        if name in frame.forward.index or name in RESERVED:
            raise UsageError(
                f"stash({name}=...) uses the name of an argument, or a reserved one, so a rule "
                "that asked for it would be ambiguous. Choose another name; arguments need no "
                "stashing."
            )
        if name in frame.wanted:
            tensors = pytree.tensors(value)
            frame.stashed[name] = value, tensors, versions(tensors)
        else:
            frame.stashed[name] = None, [], []  # for an error to suggest
