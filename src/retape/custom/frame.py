"""`stash`, and the forward that it reports to."""

import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from retape._core import pytree
from retape._core.errors import UsageError
from retape._torch.custom_function import versions
from retape._torch.tracing import untracked_effect

if TYPE_CHECKING:
    from retape.custom.signature import Forward


class Frame:
    """One run of a forward, as `stash` sees it."""

    __slots__ = ("arguments", "stamps", "stashed", "taken", "wanted")

    def __init__(
        self, wanted: Collection[str], taken: Collection[str], arguments: Sequence[Any]
    ) -> None:
        self.wanted = wanted
        self.taken = taken
        self.arguments = arguments
        self.stashed: dict[str, Any] = {}
        self.stamps: dict[str, tuple[list[torch.Tensor], list[int]]] = {}

    def run(self, forward: "Forward") -> Any:
        """Call `forward` on the arguments, and collect what it stashes."""
        try:
            untracked_effect(_push, self)
            result = forward.invoke(forward.fn, *self.arguments)
            untracked_effect(_pop)
        except BaseException:  # Ctrl-C may fall before or after either of those
            if running.frames and running.frames[-1] is self:
                running.frames.pop()
            raise
        return result


class _Running(threading.local):  # torch.compile can trace this, but not a ContextVar
    def __init__(self) -> None:
        # A stack, changed in place: the compiler's guards misread a thread-local's own attributes.
        self.frames: list[Frame] = []


running = _Running()


def _push(frame: Frame) -> None:
    running.frames.append(frame)


def _pop() -> None:
    running.frames.pop()


def stash(**values: Any) -> None:
    """Offer intermediates of the running forward to its rules, which ask for them by name.

    A value may be a tensor, a container of tensors or any other object. One that no rule names
    is not kept.
    """
    frames = running.frames
    if not frames:
        raise UsageError(
            "stash() was called outside the forward of a retape.function or CustomModule, or on "
            "another thread, so no rule could receive the values. Call it from the forward."
        )
    frame = frames[-1]
    for name, value in values.items():
        if name in frame.taken:
            raise UsageError(
                f"stash({name}=...) uses the name of an argument, or a reserved one, so a rule "
                "that asked for it would be ambiguous. Choose another name; arguments need no "
                "stashing."
            )
        if name in frame.wanted:
            frame.stashed[name] = value
            tensors = [value] if isinstance(value, torch.Tensor) else pytree.tensors(value)
            frame.stamps[name] = tensors, versions(tensors)
