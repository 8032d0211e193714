"""`stash`, and the forward that it reports to."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from retape._core import pytree
from retape._core.errors import UsageError
from retape._torch.custom_function import versions
from retape._torch.tracing import untracked_effect
from retape.custom.signature import Forward

Stashed = dict[str, tuple[Any, list[torch.Tensor], list[int]]]
"""By name: the value, its tensors, and their versions when it was stashed."""


class _Running(threading.local):  # torch.compile can trace this, but not a ContextVar
    def __init__(self) -> None:
        # A stack, changed in place: the compiler's guards misread a thread-local's own attributes.
        self.frames: list[tuple[Forward, Sequence[Any], Collection[str], Stashed]] = []


running = _Running()


def run_forward(forward: Forward, values: Sequence[Any], wanted: Any, stashed: Stashed) -> Any:
    """Call `forward` on `values`, and collect in `stashed` those it stashes that are `wanted`."""
    frame = forward, values, wanted, stashed
    try:
        if is_dynamo_compiling():
            untracked_effect(lambda: running.frames.append(frame))
            result = forward.invoke(forward.fn, *values)
            untracked_effect(lambda: running.frames.pop())
        else:
            frames = running.frames
            frames.append(frame)
            result = forward.invoke(forward.fn, *values)
            frames.pop()
    except BaseException:  # Ctrl-C may fall before or after either of those
        if running.frames and running.frames[-1] is frame:
            running.frames.pop()
        raise
    return result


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
    forward, _, wanted, stashed = frames[-1]
    for name, value in values.items():
        if name in forward.taken:
            raise UsageError(
                f"stash({name}=...) uses the name of an argument, or a reserved one, so a rule "
                "that asked for it would be ambiguous. Choose another name; arguments need no "
                "stashing."
            )
        if name in wanted:
            tensors = pytree.tensors(value)
            stashed[name] = value, tensors, versions(tensors)
        else:
            stashed[name] = None, [], []  # for an error to suggest
